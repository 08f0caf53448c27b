"""Every public call with one shipped quantizer and one small model, judged against the float model.

Each figure is in dB on batches that calibration has not seen, and is taken after the backend's
lowering wherever that can run without its SDK.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import disable_observer
from torchao.quantization.pt2e.quantizer import SharedQuantizationSpec

import torchao_pt2e_fix as fix
from harness.backends.lowering import lowering_for
from harness.backends.quantizers import BACKENDS
from harness.judges.sides import (
    OURS,
    STOCK,
    Flow,
    layers_in,
    observers_of,
    quantized_operands,
    snr,
    warning_kinds,
)
from harness.models.matrix import small_model
from torchao_pt2e_fix.compat.names import PER_TENSOR
from torchao_pt2e_fix.graph.index import GraphIndex
from torchao_pt2e_fix.graph.ops import GUARDS, attribute
from torchao_pt2e_fix.mixing import WIDENED
from torchao_pt2e_fix.norms.modes import ops_in_train_mode
from torchao_pt2e_fix.observing.copying import copy_model
from torchao_pt2e_fix.observing.rounding import has_one_static_range
from torchao_pt2e_fix.sharing.annotations import read_specs
from torchao_pt2e_fix.sites import module_paths

MARGIN = 3.0  # A call may cost so many dB against the plain conversion in Python.
LEAST = 10.0  # A plain conversion with fewer dB is ruined.
IN_FLOAT = 100.0  # A model with more dB has nothing quantized.


CALLS = [
    "export",
    "prepare",
    "calibrate",
    "qat",
    "keep_float",
    "isolate",
    "mixed",
    "fit_ranges",
    "fit_weights",
    "load",
    "explain",
    "tune",
]
_WIDE = {
    "xnnpack": "xnnpack-by-channel",
    "ethos-u": "ethos-u-16a8w",
    "qualcomm-8a8w": "qualcomm-16a8w",
    "vulkan-4-bits": "vulkan-weights",
}


class Cell(NamedTuple):
    decibels: float | None  # None if the call does not apply, or raises
    fault: str = ""


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise AssertionError(fault)


def _layer(model: GraphModule, name: str) -> Node:
    return next(x for x in layers_in(model) if name in module_paths(x)[-1].split("."))


def _observers_before(prepared: GraphModule, name: str, position: int) -> list[nn.Module]:
    """Those that an operand of the layer `name` goes through, the last one first."""
    operand: Any = _layer(prepared, name).args[position]
    found = []
    while operand.op == "call_module":
        found.append(attribute(operand))
        operand = operand.args[0]
    return found


def _has_observed_layers(prepared: GraphModule) -> bool:
    return any(op.all_input_nodes[1].op == "call_module" for op in layers_in(prepared))


def _types(prepared: GraphModule, name: str) -> list[object]:
    """How the layer's input and weight are quantized."""
    observers = [x for at in range(2) for x in _observers_before(prepared, name, at)[:1]]
    return [(type(x), getattr(x, "dtype", None), getattr(x, "quant_max", None)) for x in observers]


def _scales(converted: GraphModule) -> dict[str, object]:
    return {x.name: x.args[1:3] for x in converted.graph.nodes if x.target in PER_TENSOR}


def _identity(converted: GraphModule) -> object:
    """Equal for models with the same ops, marks for the backend, and tensors."""
    nodes = [node for node in converted.graph.nodes if node.target != GUARDS]
    calls = [(x.name, x.target, x.args, x.kwargs, x.meta.get("custom")) for x in nodes]
    values = [attribute(x).tolist() for x in nodes if x.op == "get_attr"]
    return str(calls), str(values)


class Row:
    """The methods that `CALLS` names each give a figure, or None if the call has none.

    Each raises if its call did not have the effect that it is made for.
    """

    def __init__(self, name: str, model: str) -> None:
        self.name, self.model, self.backend = name, model, BACKENDS[name]
        if model == "decoder":
            self.backend = dataclasses.replace(self.backend, strict=True)
        self.net, shape = small_model(model)
        batches = [self.backend.laid_out((torch.randn(shape),)) for _ in range(10)]
        # The unseen ones are smaller, so that no figure depends on whether an outlier is clipped.
        self.seen, self.unseen = batches[:8], [(x * 0.75,) for (x,) in batches[8:]]
        self.expected = self._outputs(copy.deepcopy(self.net))
        self._stocks: dict[bool, tuple[Cell, int]] = {}
        self._lowered: dict[object, float] = {}
        self._stocks_scales: dict[bool, dict[str, object]] = {}

    def _outputs(self, model: Callable[..., Any]) -> Tensor:
        results = (model(*batch) for batch in self.unseen)
        return torch.cat([(x[0] if isinstance(x, list | tuple) else x).clone() for x in results])

    def in_python(self, converted: GraphModule) -> float:
        return snr(self.expected, self._outputs(copy_model(converted)))

    def shipped(self, converted: GraphModule) -> float:
        if not (lower := lowering_for(self.name)):
            return self.in_python(converted)
        key = _identity(converted)  # Several calls give one model, and lowering is slow.
        if key not in self._lowered:
            self._lowered[key] = snr(self.expected, self._outputs(lower(converted, self.seen[0])))
        return self._lowered[key]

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

    def _finished(self, prepared: GraphModule) -> float:
        return self.shipped(fix.convert_pt2e(fix.calibrate(prepared, self.seen)))

    @functools.cached_property
    def _new(self) -> GraphModule:
        return self._prepared()

    @functools.cached_property
    def _calibrated(self) -> GraphModule:
        return fix.calibrate(copy_model(self._new), self.seen)

    def _converted(self, **settings: Any) -> GraphModule:
        return fix.convert_pt2e(copy_model(self._calibrated), **settings)

    @functools.cached_property
    def plain(self) -> float:
        return self.in_python(self._converted())

    def _with_a_loop(self, flow: Flow, is_qat: bool) -> GraphModule:
        return flow.convert(self._trained(flow, is_qat))

    def _trained(self, flow: Flow, is_qat: bool) -> GraphModule:
        """All that stock can do too."""
        quantizer = self.backend.quantizer(
            **{"is_qat": True} if is_qat > self.backend.is_qat else {}
        )
        model = flow.prepare(self.backend.export(self.net, self.seen[0]), quantizer, is_qat)
        for batch in self.seen * (20 if is_qat else 1):  # QAT's ranges are moving averages.
            model(*batch)
        for storage in GraphIndex(model).storages:
            if storage.base.op == "get_attr" and "running_" not in str(storage.base.target):
                attribute(storage.base).zero_()
        return model

    def _as_trained(self, trained: GraphModule) -> float:
        simulated = fix.move_exported_model_to_eval(copy_model(trained)).apply(disable_observer)
        return snr(self.expected, self._outputs(simulated))

    def stocks(self, is_qat: bool) -> tuple[Cell, int]:
        """Stock's own result with a plain loop, and how many operands of layers it quantizes."""
        is_qat, quantized = is_qat or self.backend.is_qat, []

        def run() -> tuple[float, float]:
            trained = self._trained(STOCK, is_qat)
            as_trained = self._as_trained(trained) if is_qat else None
            quantized.append(quantized_operands(model := STOCK.convert(trained)))
            self._stocks_scales[is_qat] = _scales(model)
            return self.shipped(model), _least_beside(as_trained or self.in_python(model))

        if is_qat not in self._stocks:
            self._stocks[is_qat] = _judged(run), sum(quantized)
        return self._stocks[is_qat]

    def _held_to_stock(self, converted: GraphModule, is_qat: bool) -> float:
        (stock, theirs), ours = self.stocks(is_qat), quantized_operands(converted)
        _require(ours >= theirs, f"it quantizes {ours} operands of layers, and stock {theirs}")
        figure, least = self.shipped(converted), _least_beside(stock.decibels or 0)
        _require(figure >= least, f"it has {figure:.1f} dB, and stock {stock.decibels or 0:.1f}")
        return figure

    def export(self) -> None:
        """The manual's plain export must warn if it loses all the layers that the backend's has."""
        example = tuple(x.contiguous() for x in self.seen[0])
        exported = torch.export.export(copy.deepcopy(self.net), example).module()
        with warning_kinds() as kinds:
            prepared = OURS.prepare(exported, self.backend.quantizer(), self.backend.is_qat)
        if _has_observed_layers(prepared):
            _require("nothing-annotated" not in kinds, "it warns, although layers are quantized")
        elif _has_observed_layers(self._new):
            _require("nothing-annotated" in kinds, "no layer is quantized, and it does not warn")

    def prepare(self) -> float:
        """Where stock is right and makes the same ops, they must also have stock's scales."""
        converted = self._with_a_loop(OURS, self.backend.is_qat)
        figure = self._held_to_stock(converted, is_qat=False)
        ours, theirs = _scales(converted), self._stocks_scales.get(self.backend.is_qat, {})
        is_stock_right = not self.stocks(False)[0].fault and not GraphIndex(converted).storages
        if is_stock_right and ours.keys() == theirs.keys():
            _require(ours == theirs, "it has other scales than stock")
        return figure

    def calibrate(self) -> float:
        converted = self._converted()
        return self.plain if self.backend.is_qat else self._held_to_stock(converted, is_qat=False)

    def qat(self) -> float | None:
        if not self.backend.trains:
            return None
        trained = self._trained(OURS, is_qat=True)
        least = _least_beside(self._as_trained(trained))
        converted = fix.convert_pt2e(trained)
        _require(not ops_in_train_mode(converted), "a norm is left in train mode")
        for layer in layers_in(converted) if self.name.startswith("ethos-u") else ():
            _require("dequantize" in str(layer.args[2]), f"the bias of {layer} is in float")
        figure = self._held_to_stock(converted, is_qat=True)
        _require(figure >= least, f"it has {figure:.1f} dB, for {least:.1f} as it was trained")
        return figure

    def keep_float(self) -> float:
        prepared = self._prepared(keep_float=["second"])
        _require(not _observers_before(prepared, "second", 1), "the layer is still quantized")
        # OpenVINO puts the spec for a layer's input on the op before it, which may now be in float.
        own = slice(-1 if self.name == "nncf-openvino" else None, None)
        now, before = (_types(model, "last")[own] for model in (prepared, self._new))
        _require(now == before, "another layer changed")
        return self._finished(prepared)

    def isolate(self) -> float:
        """An input that only happened to share its producer's observer gets a second one."""
        prepared, layer = self._prepared(isolate=["last"]), _layer(self._new, "last")
        tensor, specs = (
            GraphIndex(self._new).tensor(layer.all_input_nodes[0]),
            read_specs(self._new),
        )
        own = specs.get((tensor, layer))
        if specs.get(tensor) and own and not isinstance(own, SharedQuantizationSpec):
            _require(len(_observers_before(prepared, "last", 0)) == 2, "the input still shares")
        return self._finished(prepared)

    def mixed(self) -> float:
        """A backend with no wider config gets a second quantizer like its first."""
        wide = BACKENDS[_WIDE.get(self.name, self.name)].quantizer
        mixed = fix.MixedQuantizer(self.backend.quantizer(), wide(), widen=["second"])
        prepared = self._prepared(mixed)
        for name, alone in (("second", self._prepared(wide())), ("last", self._new)):
            _require(_types(prepared, name) == _types(alone, name), f"{name} has the other's types")
            is_marked = WIDENED in _layer(prepared, name).meta
            _require(is_marked == (name == "second"), f"{name} has the other's annotation")
        return self._finished(prepared)

    def fit_ranges(self) -> float | None:
        """Calibration on larger inputs has made the ranges too wide, which the fit must undo."""
        if self.backend.is_qat or not any(map(has_one_static_range, observers_of(self._new))):
            return None
        spoiled = fix.calibrate(copy_model(self._calibrated), [(x * 8,) for (x,) in self.seen])
        plain = fix.convert_pt2e(copy_model(spoiled))
        fitted = fix.convert_pt2e(fix.fit_ranges(spoiled, self.seen))
        targets = [[node.target for node in model.graph.nodes] for model in (plain, fitted)]
        _require(targets[0] == targets[1], "the graph changed")
        before, after = self.in_python(plain), self.in_python(fitted)
        # Only the model with a state has enough samples, and no observer that cannot be fitted.
        # With 16 bits the wide ranges cost nothing, so there is nothing to gain.
        least = min(before + 1, self.plain - 1) if self.model == "state" else before - 0.5
        _require(after >= least, f"it gains nothing on {before:.1f} dB")
        figure = self.shipped(fitted)
        # Lowering may already harm the model with the wide ranges, as Arm's table for exp does.
        is_kept = figure >= min(after, 60) - MARGIN or figure >= self.shipped(plain)
        _require(is_kept, f"it has {figure:.1f} dB, for {after:.1f}")
        return figure

    def fit_weights(self) -> float | None:
        if self.backend.is_qat:
            return None
        plain, fitted = self._converted(), self._converted(fit_weights=self.seen)
        _require(fitted.code == plain.code, "the graph changed")
        pairs = zip(plain.state_dict().values(), fitted.state_dict().values(), strict=True)
        is_same = all(torch.equal(*pair) for pair in pairs)
        _require(not is_same or not quantized_operands(plain), "no weight changed")
        return self.shipped(fitted)

    def load(self) -> float:
        """Another calibration takes the converted state, as it is and with its layout."""
        state = self._converted().state_dict()
        for prepared in (copy_model(self._new), self._prepared(layout=state)):
            other = fix.convert_pt2e(fix.calibrate(prepared, [(self.seen[0][0] / 9,)]))
            other.load_state_dict(state)
            figure = self.in_python(other)
            _require(figure == self.plain, f"it has {figure:.2f} dB, and had {self.plain:.2f}")
        return figure

    def explain(self) -> float:
        """A sound model must have a lowered figure, and no finding about its lowering."""
        lowering = lowering_for(self.name)
        lower = lowering and functools.partial(lowering, inputs=self.seen[0])
        report = fix.explain(self._calibrated, inputs=self.unseen, lower=lower)
        findings = [x for x in report.findings if x.kind.startswith("lowering")]
        _require(not findings and bool(report.lowered) == bool(lower), f"it finds {findings}")
        figure = -torch.inf if report.sqnr is None else report.sqnr
        is_true = abs(min(figure, IN_FLOAT) - min(self.plain, IN_FLOAT)) <= 0.05
        _require(is_true, f"it says {report.sqnr} dB, for {self.plain:.2f}: {report.findings}")
        return figure

    def tune(self) -> float | None:
        """It is asked for 1 dB more than the plain model has, and must at least gain."""
        if self.backend.is_qat or self.plain > IN_FLOAT:  # `tune` refuses if nothing is quantized.
            return None

        def score(model: Callable[..., Any]) -> float:
            return min(snr(self.expected, self._outputs(model)), IN_FLOAT)

        settings: dict[str, Any] = {"max_trials": 6, "progress": False, "score": score}
        arguments = self._exported(), self.backend.quantizer(), self.seen
        tuned = fix.tune(*arguments, max_drop=IN_FLOAT - 1 - self.plain, **settings)
        _require(self.in_python(tuned.model) > self.plain, "it is no better than the plain model")
        return self.shipped(tuned.model)

    def cell(self, call: str) -> Cell:
        def run() -> tuple[float | None, float]:
            # These two do not begin with the plain model.
            least = {"qat": LEAST, "fit_ranges": -math.inf}.get(call)
            return getattr(self, call)(), least or _least_beside(self.plain)

        return _judged(run)


def _least_beside(figure: float) -> float:
    return max(min(figure, 60) - MARGIN, LEAST)


@torch.no_grad()
def _judged(run: Callable[[], tuple[float | None, float]]) -> Cell:
    """`run` gives a figure, and the least that it may be."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            figure, least = run()
        except Exception as error:
            return Cell(None, repr(error.__cause__ or error)[:200])
    is_poor = figure is not None and not figure >= least
    return Cell(figure, f"it has {figure:.1f} dB, for {least:.1f}" if is_poor else "")
