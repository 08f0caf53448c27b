"""The pytest plugin behind `upstream.suite`: it journals outcomes and graphs."""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import sys
import time
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from harness.backends.pattern_cache import patterns_cached
from harness.judges.fingerprint import describe, fingerprint, outline
from upstream.journal import Journal

_SEVERITY = ["passed", "skipped", "failed"]


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--journal", type=Path, required=True)
    parser.addoption("--side", choices=["stock", "ours"], required=True)
    parser.addoption("--sample", type=int)
    parser.addoption("--sample-seed", type=int, default=0)


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Recorder(config))
    undo = contextlib.ExitStack()
    undo.enter_context(patterns_cached())
    config.add_cleanup(undo.close)


class Recorder:
    def __init__(self, config: pytest.Config) -> None:
        self.journal = Journal(config.getoption("journal"))
        self.graphs: list[dict[str, Any]] = []
        self.outcomes: list[str] = []
        if config.getoption("side") == "ours":
            importlib.import_module("torchao_pt2e_fix").install()
        self._watch_pipeline()

    def _watch_pipeline(self) -> None:
        pipeline: Any = importlib.import_module("torchao.quantization.pt2e.quantize_pt2e")
        prepare, last_step = pipeline.prepare, pipeline._disallow_eval_train

        def watched_prepare(*args: Any, **kwargs: Any) -> Any:
            prepared = prepare(*args, **kwargs)
            self.graphs.append({"by": prepare.__module__, "parts": fingerprint(describe(prepared))})
            return prepared

        def watched_last_step(model: Any) -> Any:
            if sys._getframe(1).f_code.co_name == "convert_pt2e":
                self.graphs.append({"by": "convert", "parts": fingerprint(outline(model))})
            return last_step(model)

        pipeline.prepare, pipeline._disallow_eval_train = watched_prepare, watched_last_step

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.journal.add(test=report.nodeid, outcome=report.outcome, graphs=[])

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        self.journal.add(collected=[item.nodeid for item in items])
        yield  # pytest applies -k here.
        chosen = [item.nodeid for item in items]
        if (size := config.getoption("sample")) is not None:
            # Ranking by a hash makes a larger sample contain a smaller one.
            seed = config.getoption("sample_seed")
            chosen.sort(key=lambda test: hashlib.sha256(f"{seed}{test}".encode()).digest())
            del chosen[size:]
        self.journal.add(chosen=chosen)
        to_run = set(chosen) - set(self.journal.results())
        items[:] = [item for item in items if item.nodeid in to_run]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.outcomes.append(report.outcome)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        self.graphs, self.outcomes = [], []
        self.journal.add(started=item.nodeid)
        start = time.monotonic()
        result = yield
        self.journal.add(
            test=item.nodeid,
            outcome=max(self.outcomes, key=_SEVERITY.index),
            graphs=self.graphs,
            seconds=round(time.monotonic() - start, 2),
        )
        return result
