"""Make room for a bias that would not fit its integers.

A derived bias gets the input's scale times the weight's. That can be so fine that an ordinary bias
overflows an int32, which ruins the model. There are three remedies, and each has its case:

    clamp the bias            it saturates the output anyway, as the -inf of a banned class does
    raise the input's scale   the input is all zeros, as in the first step of a recurrence
    raise the weight's scale  a channel is nearly dead, so its weights hardly count beside its bias

A scale serves every reader of its observer, such as the other calls of the same layer. So the
factor that is needed is split between the two scales in the way that adds the least noise to all
those readers, and nothing is raised if that would cost more than the overflow.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn import Module

from ..compat.names import is_torchaos, pt2e
from ..compat.observers import override_qparams, qparams_for_range
from ..graph import ops
from ..graph.bounds import ANY, Bounds, clip_bounds
from ..graph.constants import Constants
from ..graph.editing import Attributes, as_parameter_like
from ..graph.index import GraphIndex
from ..norms.folding import Fold
from ..norms.fused import find_fused
from ..norms.pairs import BATCH_NORM, Pair
from ..observing.derived_scales import derived_scale
from ..observing.statistics import calibrated_range, inner, limits_of, qparams_of, range_of_grid
from ..problems import Problem
from .clip_ranges import widest_ranges

_ROOM = 0.5  # A bias that overflowed gets so much of its range. The layer's sum needs the rest.
_MESSAGE = (
    "This bias does not fit its integer type at its derived scale, which ruins some channels of "
    "the layer. Give that 8-bit activations, or keep it in float."
)

Factors: TypeAlias = Mapping[Module, Tensor]  # by which to raise some observers' scales


def _peak(observer: Module) -> Tensor:
    """Return the largest magnitude that the observer has seen, by channel if it has channels."""
    if not calibrated_range(observer):
        return torch.tensor([max(map(abs, range_of_grid(observer)))], dtype=torch.float64)
    ends = inner(observer).min_val.abs(), inner(observer).max_val.abs()
    return torch.maximum(*ends).detach().flatten().cpu().double()


def _step(observer: Module) -> Tensor:
    return qparams_of(observer)[0].detach().flatten().cpu().double()


def _relative_error(step: Tensor, peak: Tensor) -> Tensor:
    """Estimate a tensor's squared quantization error over its mean square.

    Values that are spread evenly up to `peak` have a mean square of peak² / 3, and an error of
    step² / 12. At worst they are lost altogether, and zeros are always exact.
    """
    return (step / peak / 2).square().clamp(max=1).where(peak > 0, 0)


@dataclass(eq=False)
class _Layer:
    """One call of a conv or linear whose bias derives its scale. The modules are observers."""

    index: GraphIndex
    node: Node
    result: Node  # the node itself, or the norm that convert will fold into it
    bias: Tensor  # with any such norm in it

    def __post_init__(self) -> None:
        given = ops.arguments(self.node)
        calls: list[Any] = [self.node.args[0], given.get("weight"), given["bias"]]
        observers: list[Any] = [self.index.observer_at.get(call) for call in calls]
        self.input, self.weight, self.derived = observers
        self.bias_tensor = self.index.tensor(given["bias"])

    @property
    def has_plain_scales(self) -> bool:
        """Whether the bias derives from the input's one scale and the weight's, as is usual."""
        sources = vars(self.derived)["obs_or_fqs"]
        if self.input not in sources or self.weight not in sources:
            return False
        return len(_step(self.input)) == 1 and len(_step(self.weight)) in (1, len(self.bias))

    def most(self) -> Tensor:
        """Return the largest bias that fits, by channel. It is infinite before calibration."""
        scale = derived_scale(self.derived, self.bias_tensor)
        if scale is None:
            return torch.tensor([math.inf])
        return scale.detach().flatten().cpu().double() * limits_of(self.derived)[1]

    def overflows(self) -> Tensor:
        return self.bias.abs() > self.most()

    def terms(self) -> int:
        """Count the products that are summed for one entry of the result."""
        weight = self.index.tensor(ops.arguments(self.node)["weight"]).meta.get("val")
        return 2**31 if weight is None else weight.numel() // len(self.bias)

    def _unsaturated(self) -> Bounds:
        """Return the results beyond which the layer's quantized output no longer changes."""
        reader, *others = self.result.users or [self.result]
        if not others and ops.plain_name(reader) == "hardsigmoid":
            return -3, 3
        if not others and clip_bounds(reader) and reader.users:
            reader, *others = reader.users
        observer = None if others else self.index.observer_at.get(reader)
        return ANY if observer is None else range_of_grid(observer)

    def clamped_bias(self) -> Tensor:
        """Return the bias, with each entry that overflows no larger than it takes to saturate."""
        if not self.has_plain_scales:
            return self.bias
        low, high = self._unsaturated()
        largest_input = max(map(abs, range_of_grid(self.input)))
        reach = self.terms() * _peak(self.weight) * largest_input  # of the sum, for any input
        return self.bias.clamp(low - reach, high + reach).where(self.overflows(), self.bias)


class _NoiseModel:
    """Estimates the noise that raising the two scales of `layer` adds to all that read them."""

    def __init__(self, layer: _Layer, readers: Mapping[Module, list[_Layer | None]]) -> None:
        own = [(x, reader) for x in (layer.input, layer.weight) for reader in readers[x]]
        self.layers = {reader for _, reader in own if reader}
        self.other_readers = Counter(x for x, reader in own if not reader)
        observers = {x for each in self.layers for x in (each.input, each.weight)}
        self.steps = {x: _step(x) for x in observers}
        self.peaks = {x: _peak(x) for x in observers}
        # The mean square of each layer's sum by channel, and that of its whole result.
        self.sums = {
            x: x.terms() * (_peak(x.input) * _peak(x.weight) / 3) ** 2 for x in self.layers
        }
        biases = {x: x.clamped_bias().nan_to_num(0, 0, 0) for x in self.layers}
        self.signals = {x: (self.sums[x] + biases[x] ** 2).mean() for x in self.layers}

    def noise(self, factors: Factors) -> float:
        """Sum each reader's noise over its own signal."""
        steps = {x: step * factors.get(x, 1) for x, step in self.steps.items()}
        errors = {x: _relative_error(step, self.peaks[x]) for x, step in steps.items()}
        total = sum(count * float(errors[x].mean()) for x, count in self.other_readers.items())
        for x in self.layers:
            # A layer's error has two parts: that of its bias on the grid of the product of the
            # scales, and that of its sum, where the input's and the weight's relative errors add.
            of_bias = (steps[x.input] * steps[x.weight]) ** 2 / 12
            of_sum = self.sums[x] * (errors[x.input] + errors[x.weight])
            total += float(((of_sum + of_bias).mean() / self.signals[x]).nan_to_num(0, 0))
        return total


def _ways_to_split(layer: _Layer, needed: Tensor, widest: Bounds) -> Iterator[Factors]:
    """Yield pairs of factors that give each channel what it needs. The input's doubles each time.

    A fixed range cannot be raised, and one behind a fused clip must stay within `widest`.
    """
    low, high = range_of_grid(layer.input)
    of_input = 1
    while True:
        of_weight = (needed / of_input).clamp(min=1)
        if len(_step(layer.weight)) == 1:
            of_weight = of_weight.max()
        if of_weight.max() == 1 or calibrated_range(layer.weight):
            yield {layer.input: torch.tensor(float(of_input)), layer.weight: of_weight}
        of_input *= 2
        stays_within = widest[0] <= low * of_input and high * of_input <= widest[1]
        if of_weight.max() == 1 or not stays_within or not calibrated_range(layer.input):
            return


def _raised(observer: Module, factor: Tensor) -> tuple[Tensor, Tensor]:
    """Return the observer's scale and zero point for a range that is `factor` times as wide.

    An observer with a formula of its own is asked, since it may guarantee a power of two or the
    like.
    """
    scale, zero = qparams_of(observer)
    factor = factor.to(scale).expand(scale.numel()).view_as(scale)
    keeper = inner(observer)
    if is_torchaos(type(keeper).calculate_qparams) or keeper.min_val.numel() != scale.numel():
        return scale * factor, zero
    ends = [
        ((limit - zero) * scale * factor).view_as(keeper.min_val) for limit in limits_of(keeper)
    ]
    new_scale, new_zero = qparams_for_range(keeper, *ends)
    return new_scale.where(factor > 1, scale), new_zero.where(factor > 1, zero)


def _make_room(layer: _Layer, model: _NoiseModel, widest: Bounds) -> None:
    # `excess` is how far each overflowing bias lies beyond its share of the range. The product of
    # the two scales must grow by `1 + excess / allowed`.
    size = layer.clamped_bias().abs()
    allowed = layer.most() * _ROOM
    excess = (size - allowed).clamp(min=0).where(layer.overflows() & size.isfinite(), 0)
    best = min(_ways_to_split(layer, 1 + excess / allowed, widest), key=model.noise, default={})
    # Take the cheapest split only if it adds less noise than cutting off the excess would.
    if model.noise(best) - model.noise({}) < excess.square().mean() / model.signals[layer]:
        for observer, factor in best.items():
            if factor.max() > 1:
                override_qparams(observer, *_raised(observer, factor))


def _find_layers(model: GraphModule) -> list[_Layer]:
    """Find the layers whose bias is a constant and has a derived observer."""
    if not any(isinstance(x, pt2e.DerivedObserverOrFakeQuantize) for x in model.children()):
        return []
    index = GraphIndex(model)
    changing = [x for x in index.storages if not x.is_written_only_by(BATCH_NORM)]
    constants = Constants(model, changing)
    layers = []
    fused = {x.conv: x for x in find_fused(model)}
    for call, observer in index.observer_at.items():
        node = next((x for x in call.users if ops.arguments(x).get("bias") is call), None)
        if node is None or not isinstance(observer, pt2e.DerivedObserverOrFakeQuantize):
            continue
        result = node
        bias = None
        if node in fused and (found := fused[node]).bias is not None:
            fold = Fold(Pair(node, found.norm), found.weight, found.bias)
            result = found.norm
            if all(x in constants for x in (fold.weight, fold.bias, *fold.pair.norm_tensors)):
                bias = fold.compute(constants)[1]
        elif index.tensor(call) in constants:
            bias = constants.value(index.tensor(call))
        if bias is not None and not bias.is_meta:
            layers.append(_Layer(index, node, result, bias.detach().flatten().cpu().double()))
    return layers


def make_room_for_biases(model: GraphModule, may_raise_scales: bool) -> list[Problem]:
    """Raise the scales under which a bias overflows, and return the biases that still do."""
    layers = _find_layers(model)
    if not (overflowing := [layer for layer in layers if layer.overflows().any()]):
        return []
    index = layers[0].index
    problems = []
    plain = {layer.node: layer for layer in layers if layer.has_plain_scales}
    readers = defaultdict[Module, list[_Layer | None]](list)
    widest = widest_ranges(index)
    for call, observer in index.observer_at.items():
        readers[observer] += map(plain.get, filter(ops.reads_values, call.users))
    for layer in overflowing:
        if may_raise_scales and layer.node in plain:
            _make_room(layer, _NoiseModel(layer, readers), widest.get(layer.input, ANY))
        if (layer.clamped_bias().abs() > layer.most()).any():
            problems.append(Problem.at("bias-overflow", _MESSAGE, (layer.bias_tensor, layer.node)))
    return problems


def clamp_saturating_biases(model: GraphModule) -> None:
    """Replace a bias that still overflows by its clamped copy, if only one layer reads it.

    The quantize op would clamp it to the very end of the int32 range, where adding the layer's sum
    wraps around. The quantized output stays the same, and the float model keeps its own tensor.
    """
    readers = Counter(x.target for x in model.graph.find_nodes(op="get_attr") for _ in x.users)
    for layer in _find_layers(model):
        tensor = layer.bias_tensor
        if tensor.op == "get_attr" and readers[tensor.target] == 1 and layer.overflows().any():
            old = ops.attribute(tensor)
            new = layer.clamped_bias().to(old).view_as(old)
            Attributes(model).set(str(tensor.target), as_parameter_like(old, new))
