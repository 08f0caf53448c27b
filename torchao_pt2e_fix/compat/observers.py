"""What torchao keeps private about observers."""

import array
import copy
import functools
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.overrides import TorchFunctionMode

from .names import convert_observer, is_torchaos, pt2e, to_underlying_dtype
from .tensors import schema_of


def is_legacy_observer(module: torch.nn.Module) -> bool:
    return any(base.__module__.startswith("torch.ao.quantization.") for base in type(module).mro())


def integer_limits(dtype: object) -> tuple[int, int] | None:
    """The least and the greatest value that the quantize ops accept for `dtype`."""
    try:
        limits = torch.iinfo(to_underlying_dtype(dtype))
    except (AssertionError, TypeError, KeyError):
        return None
    return limits.min, limits.max


def quant_range_of(dequantize: Node) -> tuple[int | None, int | None]:
    """Return the least and the greatest integer that a dequantize op takes.

    Affine observers emit an op packet, whose schema is that of its only overload.
    """
    schema = schema_of(getattr(dequantize.target, "default", dequantize.target))
    given: Any = dict(zip((x.name for x in schema.arguments), dequantize.args, strict=False))
    return given.get("quant_min"), given.get("quant_max")


def behaves_as_torchaos(observer: object) -> bool:
    """Whether the observer runs and converts by torchao's own code."""
    parts = (observer, getattr(observer, "activation_post_process", observer))
    is_plain = all(is_torchaos(getattr(type(part), "forward", None)) for part in parts)
    return is_plain and not hasattr(observer, "convert")


def as_converted(observer: torch.nn.Module, example: object) -> GraphModule:
    """What `convert_pt2e` puts in the place of `observer`, for tensors like the fake `example`."""
    graph = Graph()
    tensor = graph.placeholder("x")
    if example is not None:
        tensor.meta["val"] = example
    graph.output(call := graph.call_module("observer", (tensor,)))
    model = GraphModule({"observer": observer}, graph)
    convert_observer(model, call, {"observer": observer}, {}, {})
    return GraphModule(model, graph)


def restorer(observer: torch.nn.Module) -> Callable[[], None]:
    """Return a function that gives the observer its present state back, even after a resize."""
    tables = [table for part in observer.modules() for table in (vars(part), part._buffers)]
    saved = [(table, dict(table)) for table in tables]
    tensors = [(x, x.clone()) for t in tables for x in t.values() if isinstance(x, torch.Tensor)]

    def restore() -> None:
        for table, entries in saved:
            table.clear()
            table.update(entries)
        for tensor, value in tensors:
            tensor.resize_(value.shape).copy_(value)

    return restore


def load_as_current_version(observers: Iterable[torch.nn.Module]) -> None:
    """Make the load that is under way read each observer's entries in today's format.

    torch looks up the version of a module's entries by its name, which in a renumbered state is
    another observer's. An observer must be listed once for each of its names.
    """
    loads_left = Counter(part for observer in observers for part in observer.modules())

    def load(part: torch.nn.Module, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        loads_left[part] -= 1
        if not loads_left[part]:
            del part._load_from_state_dict
        metadata = metadata | {"version": part._version}
        type(part)._load_from_state_dict(part, state, prefix, metadata, *rest)

    for part in loads_left:
        vars(part)["_load_from_state_dict"] = functools.partial(load, part)


class _Float32(float):
    """A number that compares as a float32 tensor does, which first rounds the other side."""

    __slots__ = ()

    def __lt__(self, other: float) -> bool:
        return float(self) < array.array("f", [other])[0]

    def __gt__(self, other: float) -> bool:
        return float(self) > array.array("f", [other])[0]


class _SumsAsNumbers(TorchFunctionMode):
    """Makes `torch.cumsum` return a list of numbers.

    A histogram's search for its range reads its running sums one at a time, by the thousand. That
    is nearly all of its time, and is ten times quicker from a list than from a tensor.
    """

    def __torch_function__(
        self,
        func: Callable[..., torch.Tensor],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        is_sums = func is torch.cumsum and result.dtype == torch.float32
        return list(map(_Float32, result.tolist())) if is_sums else result


def nncf_bits(observer: object) -> int | None:
    """Return the bits of one of OpenVINO's weight observers, or None for any other observer.

    Those keep no statistics, and quantize the weight by their own code as they convert.
    """
    parameters = getattr(observer, "_wc_param", None)
    return parameters and parameters.compression_config.num_bits


def override_nncf_integers(observer: Any, integers: torch.Tensor) -> None:
    """Make one of OpenVINO's weight observers pack these integers, and not the nearest ones."""
    own = observer.calculate_qparams

    def calculate_qparams(weight: torch.Tensor) -> tuple[torch.Tensor, ...]:
        nearest, *qparams = own(weight)
        return integers.reshape(nearest.shape).to(nearest), *qparams

    vars(observer)["calculate_qparams"] = calculate_qparams


def override_qparams(observer: object, scale: torch.Tensor, zero: torch.Tensor) -> None:
    """Make convert use this scale and zero point for the observer.

    A derived observer asks its sources in the same way, so a bias follows.
    """
    vars(observer)["calculate_qparams"] = lambda: (scale.clone(), zero.clone())


def qparams_for_range(observer: Any, low: torch.Tensor, high: torch.Tensor) -> Any:
    """Return the scale and the zero point that the observer would find for another range."""
    trial = copy.copy(observer)
    trial._buffers = dict(observer._buffers)
    trial.min_val = low
    trial.max_val = high
    return type(trial).calculate_qparams(trial)


def cache_qparams(observer: torch.nn.Module) -> torch.nn.Module:
    """Make a calibrated histogram compute its scale once, and faster. It must see no more data."""
    if type(observer) is pt2e.HistogramObserver and "calculate_qparams" not in vars(observer):

        @functools.cache
        def calculate_qparams() -> object:
            with _SumsAsNumbers():
                return pt2e.HistogramObserver.calculate_qparams(observer)

        vars(observer)["calculate_qparams"] = calculate_qparams
    return observer


@torch.no_grad()
def set_range(observer: Any, low: float, high: float) -> None:
    """Give an observer the state that it would have after values spread evenly over this range.

    The range is then part of its `state_dict`. A histogram trims at most a few of its 2,048 bins.
    """
    keeper = getattr(observer, "activation_post_process", observer)
    # These are new tensors, since a histogram's old ones may belong to the state that it loaded.
    keeper.min_val = torch.full_like(keeper.min_val, low)
    keeper.max_val = torch.full_like(keeper.max_val, high)
    if isinstance(keeper, pt2e.HistogramObserver):
        keeper.histogram = torch.full_like(keeper.histogram, float(keeper.histogram.mean()))
    vars(observer).pop("calculate_qparams", None)  # It may be cached, or overridden.
    if keeper is not observer:  # A fake quantize keeps a copy of the scale and the zero point.
        for stored, new in zip(
            (observer.scale, observer.zero_point), observer.calculate_qparams(), strict=True
        ):
            stored.copy_(new)
