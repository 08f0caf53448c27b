"""What the runner does in each process that uses torchao's PT2E flow."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
from pathlib import Path

from ..hosting.install import install, watched_by
from ..options import PATTERN_OPTIONS, Options
from ..pipeline import Call, Watcher
from ..sharing.patterns import OpIndex
from .reports import Reporter

_until_exit = contextlib.ExitStack()


class _PatternKeeper(Watcher):
    """Gives each model the runner's patterns that it matches, and notes those that it does not.

    `startup/launch.py` reads the notes when the run ends.
    """

    def __init__(self, options: Options, ledger: str) -> None:
        self.options, self.ledger = options, ledger

    def preparing(self, call: Call) -> None:
        if call.options is not self.options:  # The program chose its own.
            return self._note(None)
        names, misses = OpIndex(call.model), {}
        for option in PATTERN_OPTIONS:
            for pattern in getattr(self.options, option):
                if miss := names.miss(option, pattern):
                    misses[f"{option} {pattern}"] = miss
        self._note(misses)
        call.options = names.with_matching_patterns(self.options)

    def _note(self, misses: dict[str, str] | None) -> None:
        with contextlib.suppress(FileNotFoundError):  # A child may outlive the run.
            with open(os.open(self.ledger, os.O_WRONLY | os.O_APPEND), "wb", buffering=0) as file:
                file.write(json.dumps(misses).encode() + b"\n")


def start(settings_json: str) -> None:
    settings = json.loads(settings_json)
    options = Options(**{name: settings[name] for name in (*PATTERN_OPTIONS, "exact")})
    install(options)
    if settings["ledger"]:
        _until_exit.enter_context(watched_by(_PatternKeeper(options, settings["ledger"])))
    if settings["report"]:
        reporter = Reporter(Path(settings["report"]), settings["pid"])
        _until_exit.enter_context(watched_by(reporter))
        atexit.register(reporter.complete_all)
