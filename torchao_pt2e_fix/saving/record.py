"""The record in a state: a sketch of the graph that tells what each numbered key belongs to.

It has one entry for each float tensor, in graph order. For a prepared linear layer:

    0  input
    1  observer  of 0                  group 0, keys ["activation_post_process_0"]
    2  stored                          keys ["fc.weight"]
    3  observer  of 2                  group 1, keys ["activation_post_process_1"]
    4  layer     "fc:linear:0"         operands {"input": 1, "weight": 3}

In a converted model an observer's entry stands for the quantize and dequantize ops that it became.
Its keys are then those of its scale and zero point, if these are tensors. Per-tensor ones are
arguments in the graph, which a state would lack, so the entry holds them.

The record is JSON text. It goes into the metadata that torch keeps beside a state, and onto the
saved tensors as an attribute, which follows them into any other dict. Neither adds a key.
"""

import dataclasses
import enum
import json
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from ..compat.names import PER_TENSOR, former_observer
from ..graph import ops
from ..graph.addresses import find_addresses, gives_floats
from ..graph.index import GraphIndex
from ..observing.keep_float import KEPT_FLOAT, WIDENED
from ..sharing.layout import Flag
from ..writes.views import is_whole

_VERSION = 1
IN_FLOAT, WIDE = "float", "wide"  # the marks of an entry
_MARKS = {KEPT_FLOAT: IN_FLOAT, WIDENED: WIDE}


class Role(str, enum.Enum):
    INPUT = "input"
    STORED = "stored"  # a parameter, a buffer or a frozen tensor
    OBSERVER = "observer"
    VIEW = "view"  # an op that only moves entries. Exports of one model differ in these.
    NO_OP = "no-op"  # a view such as `x[:]`
    OP = "op"
    LAYER = "layer"  # an op with weights
    OUTPUT = "output"


@dataclass
class Entry:
    """One tensor of the graph. Its `operands` are the places of other entries, by argument."""

    role: Role
    address: str = ""
    operands: dict[str, int] = field(default_factory=dict)
    keys: list[str] = field(default_factory=list)  # in the state. A module's stands for all its own
    group: int | None = None  # the same for all calls of one observer
    qparams: list[float] | None = None  # a per-tensor scale and zero point
    kind: str = ""  # of a converted observer: its op and its integers
    marks: list[str] = field(default_factory=list)

    @property
    def operand(self) -> int:
        """The tensor that an observer or a view passes on."""
        return next(iter(self.operands.values()))

    @property
    def passes_on(self) -> bool:
        return self.role in (Role.OBSERVER, Role.VIEW, Role.NO_OP)


@dataclass
class Record:
    """What a state says of itself."""

    graphs: list[list[Entry]]  # the model's own, and then its subgraphs that have observers
    is_converted: bool
    options: dict[str, Any]  # those that differ from the defaults
    flags: frozenset[Flag]

    def to_json(self) -> str:
        graphs = []
        for entries in self.graphs:
            graphs.append([_without_defaults(entry) for entry in entries])
        fields = vars(self) | {"graphs": graphs, "flags": sorted(self.flags)}
        return json.dumps({"version": _VERSION, **fields}, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> "Record":
        fields = json.loads(text)
        is_known = set(fields["flags"]) <= {flag.value for flag in Flag}
        if fields.pop("version") > _VERSION or not is_known:
            raise RuntimeError(
                "This state was saved by a later release of torchao_pt2e_fix. Upgrade to that one."
            )
        graphs = []
        for entries in fields["graphs"]:
            graphs.append([Entry(**entry | {"role": Role(entry["role"])}) for entry in entries])
        return cls(**fields | {"graphs": graphs, "flags": frozenset(map(Flag, fields["flags"]))})


_DEFAULTS = dataclasses.asdict(Entry(Role.OP)) | {"role": None}


def _without_defaults(entry: Entry) -> dict[str, object]:
    return {name: value for name, value in vars(entry).items() if value != _DEFAULTS[name]}


class Sketch(NamedTuple):
    """The entries of a live graph, and the place of each node's entry."""

    entries: list[Entry]
    place_of: dict[Node, int]


def _is_float(node: Node) -> bool:
    """Convert's new nodes have no example value, nor has any node of an unpickled model."""
    return "val" not in node.meta or gives_floats(node)


def _tensor_arguments(node: Node) -> dict[str, Node]:
    """Return the op's operands by the names of its arguments, such as `tensors.1`."""
    given = ops.arguments(node) or {str(at): x for at, x in enumerate(node.args)}
    found = {}
    for name, value in given.items():
        for at, operand in enumerate(ops.nodes_in(value)):
            found[f"{name}.{at}" if at else str(name)] = operand
    return found


class _Sketcher:
    """Makes the entries of one graph, whose keys in the state start with `prefix`."""

    def __init__(self, index: GraphIndex, prefix: str, observer_names: Mapping[str, str]) -> None:
        self.index = index
        self.prefix = prefix
        self.observer_names = observer_names
        self.addresses = find_addresses(index, _is_float)
        self.sketch = Sketch([], {})
        self.groups: dict[Hashable, int] = {}

    def run(self) -> Sketch:
        entries, place_of = self.sketch
        for node in self.index.nodes:
            if ops.is_dequantize(node) and ops.is_quantize(node.all_input_nodes[0]):
                place_of[node] = place_of[node.all_input_nodes[0]]  # The two are one observer.
            elif entry := self._entry(node):
                entry.marks = [mark for key, mark in _MARKS.items() if key in node.meta]
                place_of[node] = len(entries)
                entries.append(entry)
        return self.sketch

    def _entry(self, node: Node) -> Entry | None:
        if node in self.index.observer_at:
            group = self._group(id(self.index.observer_at[node]))
            keys = [self.prefix + str(node.target)]
            return Entry(Role.OBSERVER, "", self._first_operand(node), keys, group)
        if ops.is_quantize(node) or ops.is_dequantize(node):
            return self._converted_observer(node)
        if node.op == "placeholder":
            return Entry(Role.INPUT)
        if node.op == "get_attr":
            if not isinstance(ops.attribute(node), torch.Tensor) or _is_a_qparam(node):
                return None
            return Entry(Role.STORED, keys=[self.prefix + str(node.target)])
        if node.op == "output":
            return Entry(Role.OUTPUT, "output", self._operands(node))
        if not ops.reads_values(node) or _chooses_qparams(node):
            return None
        address = self.addresses.get(node, "")
        is_view = ops.only_rearranges(node) or ops.plain_name(node) in ops.DROPOUTS
        if (is_view or node.op == "call_module") and node.all_input_nodes:
            is_no_op = is_view and is_whole(node, (node.all_input_nodes[0], node))
            return Entry(Role.NO_OP if is_no_op else Role.VIEW, address, self._first_operand(node))
        if not address:
            return None
        return Entry(Role.LAYER if ops.weights_of(node) else Role.OP, address, self._operands(node))

    def _converted_observer(self, node: Node) -> Entry:
        """Return the entry for a quantize op, or for the dequantize op of a frozen tensor."""
        group = self._group(self.observer_names.get(former_observer(node), node))
        stored = [x for x in node.all_input_nodes[1:] if x.op == "get_attr"]
        keys = [self.prefix + str(x.target) for x in stored]
        entry = Entry(Role.OBSERVER, "", self._first_operand(node), keys, group)
        settings = node.args[1:]
        if node.target in PER_TENSOR:
            entry.qparams = [*map(_as_number, settings[:2])]
            settings = settings[2:]
        # A block size is a list, and depends on the export's shapes.
        fixed = [str(x) for x in settings if isinstance(x, int | torch.dtype)]
        entry.kind = " ".join([str(node.target).split(".")[1].removeprefix("de"), *fixed])
        return entry

    def _group(self, observer: Hashable) -> int:
        return self.groups.setdefault(observer, len(self.groups))

    def _first_operand(self, node: Node) -> dict[str, int]:
        entries, place_of = self.sketch
        operand = node.all_input_nodes[0]
        if operand not in place_of:  # It is made from sizes and indices alone.
            place_of[operand] = len(entries)
            entries.append(Entry(Role.INPUT))
        return {"": place_of[operand]}

    def _operands(self, node: Node) -> dict[str, int]:
        found = {}
        for name, operand in _tensor_arguments(node).items():
            if operand in self.sketch.place_of and self.index.carries_floats(operand):
                found[name] = self.sketch.place_of[operand]
        return found


def _as_number(value: Any) -> float:
    return value if isinstance(value, int) else float(value)


def _is_a_qparam(stored: Node) -> bool:
    """Whether it is a scale or a zero point, and so belongs to its observer's entry."""
    for user in stored.users:
        if (ops.is_quantize(user) or ops.is_dequantize(user)) and user.args[0] is not stored:
            return True
    return False


def _chooses_qparams(node: Node) -> bool:
    """Whether it finds the scale of a dynamic quantize op, or takes that from its result."""
    return "choose_qparams" in getattr(ops.producer_of(node)[0].target, "__name__", "")


def sketch_of(index: GraphIndex) -> Sketch:
    """Return the entries of a graph that is still being prepared."""
    return _Sketcher(index, "", {}).run()


def sketches_of(model: GraphModule, observer_names: Mapping[str, str]) -> list[Sketch]:
    """Return the entries of a model, and those of each of its subgraphs that has observers.

    For a converted model, `observer_names` tells which of its former observers were one.
    """
    found = []
    for path, graph in model.named_modules():
        if isinstance(graph, GraphModule):
            sketch = _Sketcher(GraphIndex(graph), path and f"{path}.", observer_names).run()
            if graph is model or any(x.role is Role.OBSERVER for x in sketch.entries):
                found.append(sketch)
    return found
