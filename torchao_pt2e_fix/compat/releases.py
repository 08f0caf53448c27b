"""Which torch and torchao are installed, and the error for a pair that we cannot work with."""

import re
import sys
from importlib import metadata

import torch

OLDEST = (0, 13)
NEWEST = (0, 18)
# The torchao that goes with each torch.
_TORCHAO_FOR = {
    (2, 8): "0.13.0",
    (2, 9): "0.15.0",
    (2, 10): "0.16.0",
    (2, 11): "0.17.0",
    (2, 12): "0.17.0",
    (2, 13): "0.18.0",
}


def torchao_version() -> str:
    try:
        return sys.modules["torchao"].__version__
    except (KeyError, AttributeError):  # It did not import.
        found = metadata.distributions(name="torchao")
        return next((distribution.version for distribution in found), "(not installed)")


def release_of(version: str) -> tuple[int, ...]:
    """(major, minor), or () for a source tree that was never installed."""
    match = re.match(r"(\d+)\.(\d+)", version)
    return tuple(map(int, match.groups())) if match else ()


def is_at_least(release: tuple[int, int]) -> bool:
    return (release_of(torchao_version()) or NEWEST) >= release


def _remedy() -> str:
    fitting = [ao for torch_, ao in _TORCHAO_FOR.items() if torch_ <= release_of(torch.__version__)]
    if not fitting:
        return "Install torch 2.8 or later"
    return f"Install torchao {fitting[-1]}, which fits this torch"


class CompatibilityError(ImportError):
    """The installed torch and torchao are not a pair that this package can work with."""

    def __init__(self, problem: str) -> None:
        super().__init__(
            f"torchao_pt2e_fix cannot use torchao {torchao_version()} with torch "
            f"{torch.__version__}: {problem}. Nothing was patched. {_remedy()}; "
            "docs/releases.md lists the tested pairs."
        )
