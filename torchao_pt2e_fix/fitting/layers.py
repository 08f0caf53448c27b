"""Find the weights that can be fitted, and see each layer as a product of matrices."""

import hashlib
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.fx import Node

from ..compat.observers import as_converted, nncf_bits
from ..graph import ops
from ..graph.constants import Constants
from ..graph.index import GraphIndex
from ..observing.grids import WeightGrid, weight_grid
from ..observing.rounding import is_roundable
from ..observing.statistics import dtype_of, inner, is_waiting_for_calibration
from ..sites import describe

# For each kind of layer, the position of its input. The weight comes next.
_PRODUCTS = {"linear": 0, "addmm": 1, "mm": 0, "matmul": 0}
_CONVS = {"conv1d", "conv2d", "conv3d", "convolution"}


def digest_of(integers: Tensor) -> str:
    """Return a digest that is equal for equal values and shapes, whatever the dtype."""
    values = integers.to("cpu", torch.int16).contiguous().numpy()
    return f"{tuple(integers.shape)} {hashlib.sha256(values.data).hexdigest()}"


def input_of(layer: Node) -> Node:
    return ops.nodes_in(layer.args[_PRODUCTS.get(ops.name_of(layer), 0)])[0]


def _form(layer: Node, call: Node) -> tuple[int, bool] | None:
    """Return the layer's groups and whether its weight is transposed, if `call` is that weight."""
    name = ops.name_of(layer)
    given = ops.arguments(layer)
    if name in _CONVS and given["weight"] is call and not given.get("transposed"):
        return given["groups"], False
    if name in _PRODUCTS and layer.args[_PRODUCTS[name] + 1] is call:
        return None if input_of(layer) is call else (1, name != "linear")
    return None


@dataclass(eq=False)
class Weight:
    """One weight to fit. Weights with the same integers count as one, as a file may store them."""

    value: Tensor
    grid: WeightGrid
    groups: int
    is_transposed: bool  # whether the outputs' axis is its last
    calls: list[Node] = field(default_factory=list)  # of its observers

    @property
    def layers(self) -> list[Node]:
        return [layer for call in self.calls for layer in call.users if ops.reads_values(layer)]

    @property
    def width(self) -> int:
        """The channels of its layers' inputs."""
        return self.value.shape[0 if self.is_transposed else 1] * self.groups

    def as_matrix(self, like_the_weight: Tensor) -> Tensor:
        by_output = like_the_weight.mT if self.is_transposed else like_the_weight
        return by_output.unflatten(0, (self.groups, -1)).flatten(2)

    def from_matrix(self, matrix: Tensor) -> Tensor:
        return matrix[0].mT if self.is_transposed else matrix.reshape(self.value.shape)

    def samples(self, layer: Node, x: Tensor) -> Tensor:
        """A layer's input, with a first axis for its samples even if it had none."""
        rank_of_a_batch = 2 if ops.name_of(layer) in _PRODUCTS else self.value.ndim
        return x[None] if x.ndim < rank_of_a_batch else x

    def channels_second(self, layer: Node, x: Tensor) -> Tensor:
        """Return a layer's input as (samples, channels, positions)."""
        samples = self.samples(layer, x)
        if ops.name_of(layer) in _PRODUCTS:
            return samples.reshape(len(samples), -1, self.width).mT
        return samples.flatten(2)

    def rows(self, layer: Node, samples: Tensor) -> Tensor:
        """What the matrix is multiplied with, as (groups, rows, columns): a conv's patches."""
        if ops.name_of(layer) in _PRODUCTS:
            return samples.reshape(1, -1, self.width)
        given = ops.arguments(layer)
        kernel = self.value.shape[2:]

        def setting(name: str, axis: int) -> int:
            return given[name][axis % len(given[name])]

        # Pad as the conv does, and then slide a window along each axis. Dilation keeps every so
        # many entries of a window.
        spans = [setting("dilation", axis) * (size - 1) + 1 for axis, size in enumerate(kernel)]
        if isinstance(given["padding"], str):
            ends = [((x - 1) // 2, x // 2) if given["padding"] == "same" else (0, 0) for x in spans]
        else:
            ends = [(setting("padding", axis),) * 2 for axis in range(len(kernel))]
        x = torch.nn.functional.pad(samples, [end for pair in reversed(ends) for end in pair])
        for axis, span in enumerate(spans):
            x = x.unfold(axis + 2, span, setting("stride", axis))[..., :: setting("dilation", axis)]
        # From (samples, groups, channels, *positions, *kernel) to the order of the result.
        x = x.unflatten(1, (self.groups, -1)).movedim((1, 2), (0, len(kernel) + 2))
        return x.flatten(1, len(kernel) + 1).flatten(2)


def _grid_of(call: Node, observer: torch.nn.Module, value: Tensor) -> WeightGrid | None:
    """Return the weight's grid, if convert will store it as small integers on just that grid."""
    if nncf_bits(observer):
        return weight_grid(observer, value)
    is_dynamic = getattr(inner(observer), "is_dynamic", False)
    if is_dynamic or dtype_of(observer) not in (torch.int8, torch.uint8, torch.int16):
        return None
    if is_waiting_for_calibration(observer):
        raise ValueError(
            f"The observer of {describe(call.all_input_nodes[0])} has seen no data, so there is "
            "no scale to fit to. Calibrate the model before you convert it."
        )
    grid = weight_grid(observer, value)
    rounded = as_converted(observer, None)(value)
    is_same = torch.allclose(grid.dequantized(grid.nearest(value)), rounded.float(), atol=0)
    return grid if is_same else None


def _weight_at(call: Node, value: Tensor, grid: WeightGrid) -> Weight | None:
    """Return the weight that this observer call quantizes, if only layers of one form read it."""
    forms = {_form(layer, call) for layer in call.users if ops.reads_values(layer)}
    if len(forms) != 1 or not (form := forms.pop()):
        return None
    weight = Weight(value, grid, *form, [call])
    return None if weight.is_transposed and value.ndim > 2 else weight


def _merged(first: Weight | None, second: Weight | None) -> Weight | None:
    """Return one weight for two with the same integers, unless they need different fits."""
    if not first or not second or not torch.equal(first.grid.scale, second.grid.scale):
        return None
    first.calls += second.calls
    has_same_form = (first.groups, first.is_transposed) == (second.groups, second.is_transposed)
    return first if has_same_form else None


def find_weights(index: GraphIndex) -> dict[str, Weight]:
    """Find the weights that can be fitted, by the digest of their nearest integers.

    A weight is left out if another kind of op reads its integers too, as a tied embedding may.
    """
    constants = Constants(index.model, index.storages)
    found = dict[str, Weight | None]()
    for call, observer in index.observer_at.items():
        tensor = call.all_input_nodes[0]
        value = constants.value(tensor) if tensor in constants else None
        if (
            value is not None
            and is_roundable(value)
            and value.ndim > 1
            and (grid := _grid_of(call, observer, value))
        ):
            key = digest_of(grid.nearest(value))
            weight = _weight_at(call, value.detach(), grid)
            found[key] = _merged(found[key], weight) if key in found else weight
    return {key: weight for key, weight in found.items() if weight}
