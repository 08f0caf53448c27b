"""Pause Python's cycle collector while a step edits a graph."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the cycle collector for the block.

    What a graph edit allocates stays alive, so searching it for garbage would only cost time. A
    call that finds the collector paused leaves it alone, so nested calls and other threads end with
    it as it was.
    """
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
