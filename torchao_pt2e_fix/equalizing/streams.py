"""Find a residual stream: the tensors that must share a basis, with its sources and its sinks.

    embedding ---> add ---------------------------> add ---> norm ---> linear
                    '-> norm -> linear -> ... -> linear -^
    source          sink: norm and linear        source      sink

A source writes to the stream, and takes the rotation into its weights. A sink reads it, and takes
the inverse. Any other op at either end is a border, which needs a linear of its own. Nothing here
edits the graph.
"""

import math
from dataclasses import dataclass, field

from torch.fx import Node

from ..compat.tensors import example_size
from ..graph import ops
from ..sites import Edge
from .commuting import Channels, axis_after, carriers
from .editor import Editor, is_precise, readers_of, shape_of
from .joining import has_constant_weights, has_plain_shapes

MOST_ADDED_WORK = 0.05  # for the borders, over that of the stream's own layers
NORMS = ("layer_norm", "rms_norm")
_CHANNEL_AXES = {"linear": -1, "embedding": -1, "conv1d": -2, "conv2d": -3, "conv3d": -4}


@dataclass
class Sinks:
    """What reads some tensors of a stream."""

    layers: list[Node] = field(default_factory=list)
    borders: dict[Channels, list[Node]] = field(default_factory=dict)  # with their other readers


@dataclass
class Stream:
    """The connected tensors around one norm's input.

    Attributes:
        axes: Each tensor, with the axis of its channels.
        layers: The sources among those.
        entries: The borders among those. The stream reads a rotated copy of each.
        constants: The edges on which a constant joins the stream, with its channel axis.
        sinks: The readers of the stream itself, but for its norms.
        norms: Each norm that reads the stream, with the readers of its result.
        obstacle: Why it cannot be rotated, if so.
    """

    width: int
    axes: dict[Node, int] = field(default_factory=dict)
    layers: list[Node] = field(default_factory=list)
    entries: dict[Node, list[Node]] = field(default_factory=dict)  # with their readers in it
    constants: dict[Edge, int] = field(default_factory=dict)
    sinks: Sinks = field(default_factory=Sinks)
    norms: dict[Node, Sinks] = field(default_factory=dict)
    normed: set[Node] = field(default_factory=set)  # the norms' results, and their views
    obstacle: str = ""

    @property
    def all_sinks(self) -> list[Sinks]:
        return [self.sinks, *self.norms.values()]

    @property
    def borders(self) -> list[Channels]:
        exits = [channels for sinks in self.all_sinks for channels in sinks.borders]
        return [*((entry, self.axes[entry]) for entry in self.entries), *exits]

    @property
    def can_be_centred(self) -> bool:
        """Whether only layer norms read it, which take the channels' mean away in any case."""
        has_other_sinks = self.sinks.layers or self.sinks.borders
        return not has_other_sinks and all(ops.name_of(x) == "layer_norm" for x in self.norms)


def is_norm(editor: Editor, node: Node) -> bool:
    """Whether it is a norm over the last axis alone, with a constant gain and shift."""
    if ops.name_of(node) not in NORMS:
        return False
    given = ops.arguments(node)
    width = shape_of(node)[-1]
    is_by_row = len(given["normalized_shape"]) == 1 and isinstance(width, int) and width > 1
    is_fixed = editor.is_constant(given["weight"]) and editor.is_constant(given.get("bias"))
    return is_by_row and is_fixed and not editor.is_constant(node)


def _entries(node: Node) -> int:
    return math.prod(example_size(size) or 1 for size in shape_of(node))


def _multiply_adds(layer: Node) -> int:
    if ops.name_of(layer) == "embedding":
        return 0
    return _entries(layer) * math.prod(shape_of(ops.arguments(layer)["weight"])[1:])


def added_work(stream: Stream) -> float:
    """Return the multiply-adds of the borders' linears, over those of the stream's own layers."""
    layers = {*stream.layers, *(x for sinks in stream.all_sinks for x in sinks.layers)}
    added = sum(_entries(tensor) * stream.width for tensor, _ in stream.borders)
    return added / max(sum(map(_multiply_adds, layers)), 1)


def changes_layout(border: Channels) -> bool:
    """Whether a linear at this border gives its tensor another order in memory."""
    tensor, axis = border
    return axis != -1 or not tensor.meta["val"].is_contiguous()


class _Search:
    """Spreads from a norm's input over the ops that commute, forwards and backwards."""

    def __init__(self, editor: Editor, norm: Node) -> None:
        self.editor = editor
        self.stream = Stream(shape_of(norm)[-1])
        self.passing: dict[Node, list[Channels]] = {}  # the ops that commute, with their carriers
        self.worklist: list[Channels] = [(norm.all_input_nodes[0], -1)]

    def run(self) -> Stream:
        stream = self.stream
        while self.worklist:
            tensor, axis = self.worklist.pop()
            if tensor not in stream.axes:
                stream.axes[tensor] = axis
                self._follow_back(tensor, axis)
                self._follow_on(tensor, axis)
            elif stream.axes[tensor] != axis:
                stream.obstacle = f"it runs along two axes of {tensor.name}"
        for tensor, axis in stream.axes.items():
            self._sort_readers(tensor, axis)
        stream.obstacle = stream.obstacle or self._obstacle()
        return stream

    def _is_layer(self, node: Node, axis: int) -> bool:
        if _CHANNEL_AXES.get(ops.name_of(node)) != axis:
            return False
        is_dense = ops.arguments(node).get("groups", 1) == 1
        return is_dense and has_plain_shapes(node) and has_constant_weights(self.editor, node)

    def _is_a_constant(self, node: Node, axis: int) -> bool:
        """Whether it is a constant that the search cannot follow any further back."""
        is_an_end = not carriers(node, axis) and not self._is_layer(node, axis)
        return is_an_end and self.editor.is_constant(node)

    def _is_the_better_entry(self, node: Node, axis: int) -> bool:
        """Whether it has its channels last, and is only a view of a border that has them not."""
        tensor = node
        old = axis
        while len(found := carriers(tensor, old)) == 1:
            ((tensor, old),) = found
            if old == -1:
                return False
        is_border = not (found or self._is_layer(tensor, old) or self.editor.is_constant(tensor))
        return axis == -1 and is_border

    def _follow_back(self, tensor: Node, axis: int) -> None:
        if self._is_layer(tensor, axis):
            self.stream.layers.append(tensor)
        elif (found := carriers(tensor, axis)) and not self._is_the_better_entry(tensor, axis):
            self.passing[tensor] = found
            for operand, old in found:
                if self._is_a_constant(operand, old):
                    self.stream.constants[operand, tensor] = old
                else:
                    self.worklist.append((operand, old))
        else:
            self.stream.entries[tensor] = []

    def _follow_on(self, tensor: Node, axis: int) -> None:
        for user in readers_of(tensor):
            if (new := axis_after(user, (tensor, axis))) is not None:
                self.worklist.append((user, new))

    def _sort_readers(self, tensor: Node, axis: int) -> None:
        stream = self.stream
        for user in readers_of(tensor):
            is_a_norm = axis == -1 and is_norm(self.editor, user)
            if is_a_norm:
                stream.norms[user] = self._sinks_behind(user)
            is_inside = is_a_norm or (tensor, axis) in self.passing.get(user, ())
            if tensor in stream.entries:  # Its other readers keep the tensor as it is.
                if is_inside:
                    stream.entries[tensor].append(user)
            elif not is_inside:
                self._add_sink(stream.sinks, (tensor, axis), user)

    def _add_sink(self, sinks: Sinks, channels: Channels, user: Node) -> None:
        tensor, axis = channels
        if ops.name_of(user) == "linear" and self._is_layer(user, axis) and user.args[0] is tensor:
            sinks.layers.append(user)
        else:
            sinks.borders.setdefault(channels, []).append(user)

    def _sinks_behind(self, norm: Node) -> Sinks:
        """Follow a norm's result through the ops that its gain and its shift can move past."""
        sinks = Sinks()
        has_shift = ops.arguments(norm).get("bias") is not None
        worklist = [(norm, -1)]
        while worklist:
            tensor, axis = worklist.pop()
            self.stream.normed.add(tensor)
            for user in readers_of(tensor):
                name = ops.name_of(user)
                is_view = ops.only_rearranges(user) or name in ops.DROPOUTS or name == "mean"
                can_move = is_view or (name in ("mul", "div") and not has_shift)
                if can_move and (new := axis_after(user, (tensor, axis))) is not None:
                    worklist.append((user, new))
                else:
                    self._add_sink(sinks, (tensor, axis), user)
        return sinks

    def _obstacle(self) -> str:
        stream = self.stream
        storage_of = self.editor.storage_of
        tensors = [*stream.axes, *stream.normed]
        if not all(map(is_precise, tensors)):
            return "it is in half precision. Export model.float()"
        for tensor in tensors:
            if tensor in storage_of and storage_of[tensor].matters:
                return f"the model writes to {tensor.name} in place"
        if added_work(stream) > MOST_ADDED_WORK:
            return f"its borders would add over {MOST_ADDED_WORK:.0%} to its layers' work"
        if any(constant in stream.axes for constant, _ in stream.constants):
            return "it runs along two axes of a constant"
        if not stream.normed.isdisjoint(stream.axes):
            return "one of its norms writes back to it"
        if any(map(changes_layout, stream.borders)) and self.editor.depends_on_layout:
            return "a border would change a layout in memory that the model relies on"
        return ""


def stream_at(editor: Editor, norm: Node) -> Stream:
    """Return the stream that this norm reads."""
    return _Search(editor, norm).run()
