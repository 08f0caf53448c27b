"""Rotate a residual stream, so that a few huge channels are spread over all of them.

A norm without its gain commutes with a rotation R (QuaRot, Ashkboos et al., 2024). So

    linear(norm(x) * gain, W)     with  x = linear(h, V)
    linear(norm(x'), W * gain @ R)      x' = linear(h, R.T @ V)

compute the same. A layer norm also subtracts the mean, which commutes if R keeps the vector of
ones.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import Node

from ..graph import ops
from ..graph.editing import add_op_like
from .commuting import Channels
from .editor import Editor
from .streams import Sinks, Stream, changes_layout

aten = torch.ops.aten

ROTATED = "torchao_pt2e_fix_rotated"  # in the metadata of a norm whose stream is rotated
_ROWS_AT_ONCE = 1024  # This only bounds the memory.


def _hartley(size: int) -> Tensor:
    steps = torch.arange(size, dtype=torch.float64, device="cpu")
    angles = (steps.outer(steps) % size) * (2 * math.pi / size)
    return (angles.cos() + angles.sin()) / math.sqrt(size)


def rotation(width: int) -> Tensor:
    """Return an orthogonal matrix with entries of about one size, which keeps the vector of ones.

    It is Hadamard's matrix for the width's power of two, times Hartley's for the rest, with seeded
    signs. One reflection then turns the image of the ones back. It depends on the width alone.
    """
    power = width & -width
    matrix = _hartley(width // power)
    for _ in range(power.bit_length() - 1):
        matrix = torch.kron(_hartley(2), matrix)
    # The columns need signs too. The first row is all ones, and the reflection would make it peak.
    bits = torch.randint(2, (2, width), generator=torch.Generator().manual_seed(0), device="cpu")
    row_signs, column_signs = bits * 2 - 1
    matrix = matrix * row_signs.outer(column_signs)
    normal = torch.nn.functional.normalize(matrix.sum(0) - 1, dim=0, eps=1e-6)
    return matrix - 2 * (matrix @ normal).outer(normal)


def flattening(matrix: Tensor, row: Tensor) -> Tensor:
    """Add a reflection to the rotation, so that it gives all channels of `row` one magnitude.

    A token with several huge channels sets the range. After the plain rotation their sum is still
    the peak, whereas no row of that length has a lower peak than a flat one. The reflection is at
    right angles to the vector of ones, and so keeps that.
    """
    rotated = (row - row.mean()) @ matrix
    flat = (rotated > rotated.median()).double()
    flat = torch.nn.functional.normalize(flat - flat.mean(), dim=0) * rotated.norm()
    difference = rotated - flat
    if difference.norm() <= 1e-6 * row.norm():  # What is left of it is rounding.
        return matrix
    normal = difference / difference.norm()
    return matrix - 2 * (matrix @ normal).outer(normal)


def _times(matrix: Tensor, axis: int, value: Tensor) -> Tensor:
    """Multiply one axis of `value` by the matrix in float64, and return that in `value`'s dtype.

    It takes a block of rows at a time. A float64 copy of a whole embedding table and of its
    product would be about as large as the rest of a small language model.
    """
    matrix = matrix.to(value.device)
    moved = value.movedim(axis, -1)
    rows = moved.reshape(-1, moved.shape[-1])
    result = rows.new_empty(len(rows), matrix.shape[1])
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        block = slice(start, start + _ROWS_AT_ONCE)
        result[block] = rows[block].double() @ matrix
    return result.view(*moved.shape[:-1], matrix.shape[1]).movedim(-1, axis)


class _Rotator:
    """Folds the rotation into one stream's sources and sinks."""

    def __init__(
        self, editor: Editor, stream: Stream, row: Tensor | None, tick: Callable[[], object]
    ) -> None:
        self.editor = editor
        self.stream = stream
        self.tick = tick
        self.matrix = rotation(stream.width)
        self.identity = None  # of the matrix. Streams with the same one may share weights.
        if row is not None:
            self.matrix = flattening(self.matrix, row)
            self.identity = next(iter(stream.norms))
        self.on_writing = self.matrix
        if stream.can_be_centred:
            self.on_writing = self.matrix - self.matrix.mean(0)
        self.key = "written", self.identity, stream.can_be_centred

    def run(self) -> None:
        stream = self.stream
        has_new_layout = any(map(changes_layout, stream.borders))
        self._read(stream.sinks, gain=None, shift=None)
        for norm, sinks in stream.norms.items():
            given = ops.arguments(norm)
            self._read(sinks, given["weight"], given.get("bias"))
            # The gain stays as ones, since Samsung's quantizer fails on a norm that has none.
            self.editor.change(norm, "weight", "ones", torch.ones_like)
            if given.get("bias") is not None:
                self.editor.set_argument(norm, "bias", None)
            norm.meta[ROTATED] = True
        self._write()
        if has_new_layout:
            self.editor.let_views_copy()

    def _write(self) -> None:
        editor = self.editor
        stream = self.stream

        def along(axis: int) -> Callable[[Tensor], Tensor]:
            return functools.partial(_times, self.on_writing, axis)

        for layer in stream.layers:
            axis = -1 if ops.name_of(layer) == "embedding" else 0
            editor.change(layer, "weight", (self.key, axis), along(axis))
            editor.change(layer, "bias", (self.key, 0), along(0))
            self.tick()
        for (constant, user), axis in stream.constants.items():
            rotated = editor.changed(constant, user, (self.key, axis), along(axis))
            user.replace_input_with(constant, rotated)
            editor.erase_if_unused(constant)
        for entry, readers in stream.entries.items():
            self._add_linear((entry, stream.axes[entry]), readers, self.on_writing.T, None)

    def _read(self, sinks: Sinks, gain: Node | None, shift: Node | None) -> None:
        """Let the sinks undo the rotation, and apply the gain and the shift of their norm."""
        editor = self.editor
        matrix = self.matrix
        if gain is not None:
            matrix = editor.value(gain).cpu().double()[:, None] * matrix
        offset = None if shift is None else editor.value(shift).double()
        for layer in sinks.layers:
            if offset is not None:
                weight = ops.arguments(layer)["weight"]
                added = _times(offset[:, None], -1, editor.value(weight)).squeeze(-1)
                editor.add_to_bias(layer, added, (editor.identity(shift), editor.identity(weight)))
            key = "read", self.identity, editor.identity(gain)
            editor.change(layer, "weight", key, functools.partial(_times, matrix, -1))
            self.tick()
        for channels, readers in sinks.borders.items():
            self._add_linear(channels, readers, matrix, offset)

    def _add_linear(
        self, border: Channels, readers: list[Node], weight: Tensor, bias: Tensor | None
    ) -> None:
        """Give these readers of a tensor the result of a new linear on its channels instead."""
        editor = self.editor
        tensor, axis = border
        like = tensor.meta["val"]
        first = min(readers)
        origin = tensor if tensor.op == "call_function" else first
        constants = []
        for name, value in (("weight", weight), ("bias", bias)):
            if value is not None:
                value = value.to(like.device, like.dtype)
                constants.append(editor.store(f"rotation_{name}", value, first))
        with tensor.graph.inserting_before(first):
            result = tensor
            if axis != -1:
                result = add_op_like(origin, aten.transpose.int, result, axis, -1)
            result = add_op_like(origin, aten.linear.default, result, *constants)
            if axis != -1:
                result = add_op_like(origin, aten.transpose.int, result, axis, -1)
        for reader in readers:
            reader.replace_input_with(tensor, result)


def rotate(editor: Editor, stream: Stream, row: Tensor | None, tick: Callable[[], object]) -> None:
    """Rotate a stream that has no obstacle, and flatten `row` if there is one.

    `tick` is called once for each layer.
    """
    _Rotator(editor, stream, row, tick).run()
