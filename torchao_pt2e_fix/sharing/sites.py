"""Where the reports that version 0.2 pickled look for these two classes."""

from ..sites import Site, Source

__all__ = ["Site", "Source"]
