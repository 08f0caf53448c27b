"""`python -m torchao_pt2e_fix`: run an unmodified program, and its children, with our steps.

`__main__` checks the arguments, puts them in the environment, and starts `startup/launch.py` in
its own place. The files in `startup/` import neither torch nor this package. They wait for the
program to import torchao's PT2E flow, and then call `start` in this file.
"""

import atexit
import contextlib
import json
import os
from pathlib import Path

from ..hosting.install import install, watched_by
from ..options import PATTERN_OPTIONS, Options
from ..pipeline import Call, Watcher
from .reports import Reporter

_until_exit = contextlib.ExitStack()


class _PatternLedger(Watcher):
    """Notes in a file which of the runner's patterns each model does not match.

    `startup/launch.py` reads the notes of all processes when the run ends.
    """

    def __init__(self, options: Options, ledger: str) -> None:
        self.options = options
        self.ledger = ledger

    def preparing(self, call: Call) -> None:
        if call.host.options is not self.options:  # The program chose its own.
            return self._note(None)
        self._note({" ".join(key): message for key, message in call.unmatched_patterns.items()})
        call.unmatched_patterns = {}  # Another process may match them, so nobody is to warn.

    def _note(self, misses: dict[str, str] | None) -> None:
        with contextlib.suppress(FileNotFoundError):  # A child may outlive the run.
            with open(os.open(self.ledger, os.O_WRONLY | os.O_APPEND), "wb", buffering=0) as file:
                file.write(json.dumps(misses).encode() + b"\n")


def start(settings_json: str) -> None:
    """Install our steps in this process, with the settings that `__main__` has passed on."""
    settings = json.loads(settings_json)
    options = Options(**{name: settings[name] for name in (*PATTERN_OPTIONS, "exact")})
    install(options)
    if settings["ledger"]:
        _until_exit.enter_context(watched_by(_PatternLedger(options, settings["ledger"])))
    if settings["report"]:
        reporter = Reporter(Path(settings["report"]), settings["pid"])
        _until_exit.enter_context(watched_by(reporter))
        atexit.register(reporter.complete_all)
