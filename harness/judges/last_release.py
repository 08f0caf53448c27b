"""Run a function of the harness with an earlier commit's package, in another process."""

from __future__ import annotations

import multiprocessing
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, redirect_stdout
from io import StringIO
from typing import Any

import torchao_pt2e_fix
from harness.backends.lowering import stop_worker
from harness.backends.pattern_cache import patterns_cached
from harness.judges.sides import OURS
from harness.processes import ROOT

LAST_RELEASE = "60c7424"


def _folder() -> str:
    return torchao_pt2e_fix.__file__


def _run(function: Callable[..., Any], *arguments: Any) -> Any:
    with patterns_cached(), redirect_stdout(StringIO()):
        return function(*arguments, OURS)


@contextmanager
def release_at(commit: str) -> Iterator[Callable[..., Any]]:
    """Gives `run(function, *arguments)`. That release's flow is added as the last argument."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit, "torchao_pt2e_fix"], cwd=ROOT)
        subprocess.run(["tar", "x", "-C", folder], input=archive, check=True)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
            sys.path.insert(0, folder)  # A spawned process starts with its parent's path.
            try:
                assert worker.submit(_folder).result().startswith(folder)
            finally:
                sys.path.remove(folder)
            try:
                yield lambda *call: worker.submit(_run, *call).result()
            finally:
                worker.submit(stop_worker)
