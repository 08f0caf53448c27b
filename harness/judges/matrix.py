"""Every public call with one shipped quantizer and one small model, judged against the float model.

Each figure is in dB on batches that calibration has not seen, and is taken after the backend's
lowering wherever that can run without its SDK.
"""

from __future__ import annotations

import copy
import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

import torchao_pt2e_fix as fix
from harness.backends.lowering import lowering_for
from harness.backends.quantizers import BACKENDS
from harness.judges.sides import OURS, STOCK, Flow, snr
from harness.models.random_norms import with_statistics
from harness.models.small import Net
from torchao_pt2e_fix.graph.index import GraphIndex
from torchao_pt2e_fix.graph.ops import attribute
from torchao_pt2e_fix.observing.copying import copy_model

MARGIN = 3.0  # A call may cost so many dB against the plain conversion in Python.
LEAST = 10.0  # A plain conversion with fewer dB is ruined.


def _convnet(m: Any, x: Tensor) -> Tensor:
    h = m.first(x)
    h = (m.second(h) + h).relu()
    return m.last(torch.cat([m.third(h).relu(), m.side(h)], 1))


def _encoder(m: Any, x: Tensor) -> Tensor:
    weights = (m.first(x) @ m.side(x).transpose(1, 2) * 0.25).softmax(-1)
    h = m.norm(x + weights @ m.third(x))
    return m.last(m.second(h).relu())


def _with_state(m: Any, x: Tensor) -> Tensor:
    h = m.first(x) + m.state * 0.5
    m.state.copy_(h.detach())
    return m.last(m.second(h).relu())


def small_model(name: str) -> tuple[nn.Module, tuple[int, ...]]:
    """With the shape of its input. Each has layers named `second` and `last`."""
    torch.manual_seed(0)
    if name == "convnet":
        first = nn.Sequential(nn.Conv2d(4, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        convs = {x: nn.Conv2d(8, 8, 3, padding=1) for x in ("second", "third", "side")}
        return with_statistics(
            Net(_convnet, first=first, last=nn.Conv2d(16, 4, 1), **convs)
        ).eval(), (2, 4, 8, 8)
    linears = {x: nn.Linear(16, 16) for x in ("first", "second", "last")}
    if name == "encoder":
        others = {"side": nn.Linear(16, 16), "third": nn.Linear(16, 16), "norm": nn.LayerNorm(16)}
        return Net(_encoder, **linears, **others).eval(), (2, 8, 16)
    return Net(_with_state, **linears, state=torch.zeros(16, 16)).eval(), (16, 16)


MODELS = ["convnet", "encoder", "state"]
CALLS = [
    "prepare",
    "calibrate",
    "qat",
    "keep_float",
    "isolate",
    "mixed",
    "fit_weights",
    "load",
    "explain",
    "tune",
]
_WIDE = {
    "ethos-u": "ethos-u-16a8w",
    "qualcomm-8a8w": "qualcomm-16a8w",
    "vulkan-4-bits": "vulkan-weights",
}


class Cell(NamedTuple):
    decibels: float | None  # None if the call does not apply, or raises
    fault: str = ""


class Row:
    """The methods that `CALLS` names each give a figure, or None if the call does not apply."""

    def __init__(self, name: str, model: str) -> None:
        self.name, self.backend = name, BACKENDS[name]
        self.net, shape = small_model(model)
        batches = [self.backend.laid_out((torch.randn(shape),)) for _ in range(10)]
        self.seen, self.unseen = batches[:8], batches[8:]
        self.expected = self._outputs(copy.deepcopy(self.net))

    def _outputs(self, model: Callable[..., Any]) -> Tensor:
        results = (model(*batch) for batch in self.unseen)
        return torch.cat([(x[0] if isinstance(x, list | tuple) else x).clone() for x in results])

    def in_python(self, converted: GraphModule) -> float:
        return snr(self.expected, self._outputs(copy_model(converted)))

    def shipped(self, converted: GraphModule) -> float:
        if not (lower := lowering_for(self.name)):
            return self.in_python(converted)
        return snr(self.expected, self._outputs(lower(converted, self.seen[0])))

    def _exported(self) -> GraphModule:
        """As a new user exports it, with the guards."""
        return torch.export.export(
            copy.deepcopy(self.net), self.seen[0], strict=self.backend.strict
        ).module()

    def _prepared(self, quantizer: Any = None, **options: Any) -> GraphModule:
        prepare = fix.prepare_qat_pt2e if self.backend.is_qat else fix.prepare_pt2e
        return prepare(
            self._exported(), quantizer or self.backend.quantizer(), options=fix.Options(**options)
        )

    def _cured(self, quantizer: Any = None, **options: Any) -> float:
        return self.shipped(
            fix.convert_pt2e(fix.calibrate(self._prepared(quantizer, **options), self.seen))
        )

    @functools.cached_property
    def _new(self) -> GraphModule:
        return self._prepared()

    @functools.cached_property
    def _calibrated(self) -> GraphModule:
        return fix.calibrate(copy_model(self._new), self.seen)

    @functools.cached_property
    def plain(self) -> float:
        return self.in_python(fix.convert_pt2e(copy_model(self._calibrated)))

    def with_a_loop(self, flow: Flow, is_qat: bool) -> float:
        """All that stock can do too."""
        quantizer = self.backend.quantizer(
            **{"is_qat": True} if is_qat > self.backend.is_qat else {}
        )
        model = flow.prepare(self.backend.export(self.net, self.seen[0]), quantizer, is_qat)
        for batch in self.seen * (20 if is_qat else 1):  # QAT's ranges are moving averages.
            model(*batch)
        for storage in GraphIndex(model).storages:
            if storage.base.op == "get_attr":
                attribute(storage.base).zero_()
        return self.shipped(flow.convert(model))

    def prepare(self) -> float:
        return self.with_a_loop(OURS, self.backend.is_qat)

    def calibrate(self) -> float:
        return self.shipped(fix.convert_pt2e(copy_model(self._calibrated)))

    def qat(self) -> float | None:
        return self.with_a_loop(OURS, is_qat=True) if self.backend.trains else None

    def keep_float(self) -> float:
        return self._cured(keep_float=["second"])

    def isolate(self) -> float:
        return self._cured(isolate=["last"])

    def mixed(self) -> float:
        wide = BACKENDS[_WIDE.get(self.name, self.name)].quantizer()
        return self._cured(fix.MixedQuantizer(self.backend.quantizer(), wide, widen=["second"]))

    def fit_weights(self) -> float | None:
        if self.backend.is_qat:
            return None
        return self.shipped(fix.convert_pt2e(copy_model(self._calibrated), fit_weights=self.seen))

    def load(self) -> float:
        other = fix.convert_pt2e(fix.calibrate(copy_model(self._new), [(self.seen[0][0] / 9,)]))
        other.load_state_dict(fix.convert_pt2e(copy_model(self._calibrated)).state_dict())
        if (figure := self.in_python(other)) != self.plain:
            raise AssertionError(f"it has {figure:.2f} dB, and the saved one had {self.plain:.2f}")
        return figure

    def explain(self) -> float:
        report = fix.explain(self._calibrated, inputs=self.unseen)
        if report.sqnr is None or abs(min(report.sqnr, 100) - min(self.plain, 100)) > 0.05:
            raise AssertionError(
                f"it says {report.sqnr} dB, for {self.plain:.2f}: {report.findings}"
            )
        return report.sqnr

    def tune(self) -> float | None:
        """It is asked for 1 dB more than the plain model has."""
        if self.backend.is_qat or self.plain > 100:  # `tune` refuses if nothing is rounded.
            return None

        def score(model: Callable[..., Any]) -> float:
            return min(snr(self.expected, self._outputs(model)), 100)

        settings: dict[str, Any] = {"max_drop": 99 - self.plain, "max_trials": 4, "progress": False}
        return self.shipped(
            fix.tune(
                self._exported(), self.backend.quantizer(), self.seen, score=score, **settings
            ).model
        )

    @torch.no_grad()
    def cell(self, call: str, flow: Flow = OURS) -> Cell:
        """With stock's flow, it is the nearest thing that stock can do."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                if flow is STOCK:
                    figure = self.with_a_loop(STOCK, call == "qat" or self.backend.is_qat)
                else:
                    figure = getattr(self, call)()
                least = LEAST if call == "qat" else max(min(self.plain, 60) - MARGIN, LEAST)
            except Exception as error:
                return Cell(None, repr(error.__cause__ or error)[:200])
        is_poor = figure is not None and not figure >= least
        return Cell(figure, f"it has {figure:.1f} dB, for {least:.1f}" if is_poor else "")
