"""Feed one batch to the observers. If that fails, they are left as they were."""

import contextlib
from collections import Counter
from collections.abc import Container

import torch
from torch.fx import GraphModule, Node

from ..compat.names import pt2e
from ..compat.observers import behaves_as_torchaos, restorer
from ..graph.constants import Constants
from ..graph.index import GraphIndex
from ..graph.ops import graphs_of
from ..observing.statistics import calibrated_range, inner, is_finite, is_waiting_for_calibration
from ..problems import Problem
from ..running.batches import Arguments
from ..running.run import Run
from .floors import Floors

_TAKES_EXTREMES = (pt2e.MinMaxObserver, pt2e.PerChannelMinMaxObserver)
_AVERAGES = (pt2e.MovingAverageMinMaxObserver, pt2e.MovingAveragePerChannelMinMaxObserver)
_HAS_NO_STATE = (
    pt2e.PlaceholderObserver,
    pt2e.FixedQParamsObserver,
    pt2e.DerivedObserverOrFakeQuantize,
)
_NO_DATA = (
    "This tensor's observer has seen no data, so convert gives it a scale of 1. Calibrate on "
    "inputs that reach this part of the model, or keep it in float."
)


class NotFinite(Exception):
    """An observer would get a NaN or an inf."""


def tolerates_non_finite(observer: torch.nn.Module, value: torch.Tensor) -> bool:
    """Whether the observer stays sound on this tensor, which is not finite."""
    if isinstance(inner(observer), pt2e.HistogramObserver):  # It leaves an inf out.
        return not value.isnan().any()
    return isinstance(inner(observer), _HAS_NO_STATE)


def clamp_to_finite(value: torch.Tensor) -> torch.Tensor:
    """Clamp `value` to the range of its finite entries, as a quantize op would."""
    low, high = map(float, value.nan_to_num(0, 0, 0).aminmax())
    return value.nan_to_num(0, high, low)


def _observing_once_is_enough(observer: torch.nn.Module, is_alone: bool) -> bool:
    """Whether observing a constant again would change neither the observer nor its result.

    The observer `is_alone` if nothing else changes it. A histogram counts every call.
    """
    statistics = inner(observer)
    if statistics is not observer and not (is_alone and behaves_as_torchaos(observer)):
        return False
    if type(statistics) in _AVERAGES:
        return is_alone and is_waiting_for_calibration(observer)
    return type(statistics) in (*_TAKES_EXTREMES, *_HAS_NO_STATE)


def _observe(observer: torch.nn.Module, value: torch.Tensor) -> torch.Tensor:
    """Call the observer. A histogram gets half precision as float32."""
    if isinstance(inner(observer), pt2e.HistogramObserver) and value.element_size() == 2:
        # In half precision, a bin stops counting after a few hundred.
        result = observer(value.float())
        return value if inner(observer) is observer else result.to(value.dtype)
    return observer(value)


class ObserverFeeder:
    """Shows batches to the observers. `floored` are the calls that may get a floor."""

    def __init__(self, index: GraphIndex, floored: Container[Node]) -> None:
        self.model = index.model
        self.observers: dict[Node, torch.nn.Module] = {}
        self.constant: set[Node] = set()  # the calls that always get the same tensor
        bodies = graphs_of(self.model)[1:]
        for each in (index, *map(GraphIndex, bodies)):
            constants = Constants(each.model, each.storages)
            for node, observer in each.observer_at.items():
                self.observers[node] = observer
                if node.all_input_nodes[0] in constants and node not in floored:
                    self.constant.add(node)
        calls = Counter(self.observers.values())
        # An observer of another class may change its neighbours, as Qualcomm's for cat does.
        are_plain = all(map(behaves_as_torchaos, calls))
        self.once: set[Node] = set()
        for node in self.constant:
            observer = self.observers[node]
            if _observing_once_is_enough(observer, are_plain and calls[observer] == 1):
                self.once.add(node)
        self.results: dict[Node, torch.Tensor] = {}  # of the calls that run only once
        self.known_finite: set[Node] = set()
        self.lowest: dict[Node, float] = {}  # that each call has got, since its first floor

    def feed(self, arguments: Arguments, floors: Floors, is_checked: bool = False) -> object:
        """Show one batch to the observers, and return the model's outputs.

        It raises `NotFinite` at a NaN or an inf, unless the batch `is_checked` and that does no
        harm. On any error the observers get their earlier state back.
        """
        saved: set[torch.nn.Module] = set()
        lows: dict[Node, float] = {}

        def at_observer(node: Node, value: torch.Tensor) -> torch.Tensor:
            if node in self.results:
                return self.results[node]
            if node in floors:
                value = value.clamp(min=floors[node])
            if (observer := self.observers[node]) not in saved:
                saved.add(observer)
                undo.callback(restorer(observer))
            result = self._observe_if_finite(node, value, is_checked)
            if (node in floors or node in self.lowest) and value.numel():
                lows[node] = float(value.nan_to_num(0, 0, 0).min())
            if node in self.once:
                undo.callback(self.results.pop, node)
                self.results[node] = result
            return result

        with contextlib.ExitStack() as undo:
            outputs = Run(self.model, at_observer).run(*arguments)
            undo.pop_all()
        self._pin_moving_averages(lows)
        return outputs

    def _observe_if_finite(self, node: Node, value: torch.Tensor, is_checked: bool) -> torch.Tensor:
        observer = self.observers[node]
        if node in self.known_finite or is_finite(value):
            if node in self.constant:
                self.known_finite.add(node)
            return _observe(observer, value)
        if not is_checked:
            raise NotFinite
        shown = value if tolerates_non_finite(observer, value) else clamp_to_finite(value)
        result = _observe(observer, shown)
        return value if result is shown else result

    def _pin_moving_averages(self, lows: dict[Node, float]) -> None:
        """Keep each moving average from drifting above its floor in batches with no mask."""
        for node, low in lows.items():
            self.lowest[node] = min(self.lowest.get(node, 0), low)
            observer = self.observers[node]
            is_enabled = getattr(observer, "observer_enabled", True)
            if isinstance(inner(observer), _AVERAGES) and is_enabled:
                inner(observer).min_val.clamp_(max=self.lowest[node])


def _needs_data(observer: torch.nn.Module, tensor: Node) -> bool:
    value = tensor.meta.get("val")
    if isinstance(value, torch.Tensor):
        is_always_empty = any(isinstance(size, int) and not size for size in value.shape)
        if is_always_empty or value.is_meta:
            return False
    is_dynamic = getattr(inner(observer), "is_dynamic", False)
    return not is_dynamic and is_waiting_for_calibration(observer)


def find_observers_without_data(model: GraphModule) -> list[Problem]:
    """Find the observers that calibration never reached, such as those of an unused expert.

    If the model is simply not calibrated yet, none is returned.
    """
    indices = [GraphIndex(x) for x in graphs_of(model)]
    calls = [(x, index.tensor(call)) for index in indices for call, x in index.observer_at.items()]
    tensors = [tensor for observer, tensor in calls if _needs_data(observer, tensor)]
    if not tensors or not any(calibrated_range(observer) for observer, _ in calls):
        return []
    return [Problem.at("no-data", _NO_DATA, *dict.fromkeys(tensors))]
