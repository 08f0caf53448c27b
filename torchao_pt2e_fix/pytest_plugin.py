"""`pytest -p torchao_pt2e_fix.pytest_plugin`: run a test suite with our `prepare` installed."""

from __future__ import annotations

from typing import Any

import pytest

from . import prepare
from .patch import install, is_installed, uninstall

_KEY = "torchao_pt2e_fix_calls"


class _CallCounter:
    def __init__(self) -> None:
        self.calls = 0

    def count(self) -> None:
        self.calls += 1

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(session.config, "workeroutput"):  # a worker of pytest-xdist
            session.config.workeroutput[_KEY] = self.calls

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self.calls += getattr(node, "workeroutput", {}).get(_KEY, 0)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        calls = f"{self.calls} call{'s' * (self.calls != 1)}"
        terminalreporter.write_line(f"torchao_pt2e_fix: {calls} reached our prepare")


def pytest_configure(config: pytest.Config) -> None:
    if not is_installed():
        install()
        config.add_cleanup(uninstall)
    counter = _CallCounter()
    prepare._on_call.append(counter.count)
    config.add_cleanup(lambda: prepare._on_call.remove(counter.count))
    config.pluginmanager.register(counter)
