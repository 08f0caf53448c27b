"""Where older pickled reports look for these two classes."""

from ..sites import Site, Source

__all__ = ["Site", "Source"]
