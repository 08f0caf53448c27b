"""`pytest -p torchao_pt2e_fix.pytest_plugin`: run a test suite with our steps installed."""

from contextlib import ExitStack

import pytest

from .hosting.install import install, is_installed, uninstall, watched_by
from .pipeline import Call, Watcher

_KEY = "torchao_pt2e_fix_calls"


class _CallCounter(Watcher):
    def __init__(self) -> None:
        self.calls = 0

    def preparing(self, call: Call) -> None:
        self.calls += 1

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(session.config, "workeroutput"):  # a worker of pytest-xdist
            session.config.workeroutput[_KEY] = self.calls

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: object) -> None:
        self.calls += getattr(node, "workeroutput", {}).get(_KEY, 0)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        calls = f"{self.calls} call{'s' * (self.calls != 1)}"
        terminalreporter.write_line(f"torchao_pt2e_fix: {calls} reached our prepare")


def pytest_configure(config: pytest.Config) -> None:
    undo = ExitStack()
    counter = _CallCounter()
    config.add_cleanup(undo.close)
    if not is_installed():
        install()
        undo.callback(uninstall)
    undo.enter_context(watched_by(counter))
    config.pluginmanager.register(counter)
