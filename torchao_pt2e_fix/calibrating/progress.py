"""A progress bar, if tqdm is installed and there is a terminal to show it on."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress(title: str, total: int | None, unit: str) -> Iterator[Callable[[], object]]:
    """Gives the function that counts one more."""
    try:
        from tqdm.auto import tqdm
    except ImportError:
        yield lambda: None
    else:
        with tqdm(desc=title, total=total, unit=unit, leave=False, disable=None) as bar:
            yield bar.update
