"""Make nodes and attributes as export would have made them, erase them, or set them aside."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import Argument

from ..compat.tensors import is_fake, run_on_fakes, set_value
from . import ops

_WHERE = ("stack_trace", "nn_module_stack", "from_node", "custom")


def add_op(origin: Node, target: Any, *args: Argument, **kwargs: Argument) -> Node:
    """Add a call where the graph is inserting, with its fake result and the line of `origin`."""
    node = origin.graph.call_function(target, args, kwargs)
    node.meta = {key: origin.meta[key] for key in _WHERE if key in origin.meta}
    set_value(node, run_on_fakes(node, near=origin))
    return node


def add_op_as_stock(
    origin: Node, name: str, target: Any, args: tuple[Argument, ...], value: object
) -> Node:
    """Add a call that stock copies from a small exported model, with its name and metadata.

    Stock's entries describe that model. Ours describe the user's: `origin`'s line, and real shapes.
    """
    node = origin.graph.create_node("call_function", target, args, name=name)
    op = target.overloadpacket.__name__
    node.meta = {
        "stack_trace": origin.meta.get("stack_trace", ""),
        "nn_module_stack": origin.meta.get("nn_module_stack", {}),
        "source_fn_stack": [(node.name, target)],
        "from_node": origin.meta.get("from_node", []),
        "torch_fn": (node.name, f"builtin_function_or_method.{op}"),
        "original_aten": target,
        "seq_nr": origin.meta.get("seq_nr", -1),
    }
    if value is not None:
        set_value(node, value)
    return node


def add_op_like(origin: Node, target: Any, *args: Argument, **kwargs: Argument) -> Node:
    """Add a call where the graph is inserting, with the module path and line of `origin`."""
    node = add_op_as_stock(origin, target.overloadpacket.__name__, target, args, None)
    node.kwargs = kwargs
    set_value(node, run_on_fakes(node))
    return node


def with_ancestors(nodes: Iterable[Node]) -> set[Node]:
    """`nodes`, and all that they are computed from."""
    found = set(nodes)
    worklist = list(found)
    while worklist:
        new = set(worklist.pop().all_input_nodes) - found
        found |= new
        worklist += new
    return found


def erase_unused(nodes: Iterable[Node]) -> None:
    """Erase those of `nodes` that nothing else uses. `nodes` must be in graph order."""
    for node in reversed(list(nodes)):
        if not node.users:
            node.graph.erase_node(node)


def tidy(model: GraphModule) -> None:
    """Remove dead code, and generate the model's `forward` anew."""
    model.graph.eliminate_dead_code()
    model.recompile()


def tensors_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Its parameters and buffers, under all their names."""
    parameters = model.named_parameters(remove_duplicate=False)
    return dict([*parameters, *model.named_buffers(remove_duplicate=False)])


def as_parameter_like(old: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """`value`, as a parameter if `old` is one."""
    is_parameter = isinstance(old, torch.nn.Parameter)
    return torch.nn.Parameter(value, old.requires_grad) if is_parameter else value


class Attributes:
    """Sets a model's tensors by their dotted names. No tensor is ever changed in place."""

    def __init__(self, model: GraphModule) -> None:
        self.model = model
        self.numbers: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))

    def _owner(self, target: str) -> tuple[torch.nn.Module, str]:
        path, _, name = target.rpartition(".")
        return self.model.get_submodule(path), name

    def unused_name(self, wanted: str) -> str:
        """`wanted`, with a number after it if need be."""
        name = wanted
        while hasattr(*self._owner(name)):
            name = f"{wanted}_{next(self.numbers[wanted])}"
        return name

    def set(self, target: str, value: torch.Tensor) -> None:
        owner, name = self._owner(target)
        if isinstance(value, torch.nn.Parameter):
            setattr(owner, name, value)
        else:
            owner.register_buffer(name, value)

    def fetch(self, target: str, before: Node) -> Node:
        """Add a node that fetches the attribute, with a fake value in the same mode as `before`."""
        with before.graph.inserting_before(before):
            node = before.graph.get_attr(target)
        if is_fake(value := before.meta.get("val")):
            real = getattr(*self._owner(target))
            node.meta["val"] = value.fake_mode.from_tensor(real, static_shapes=True)
        return node

    def add(self, wanted: str, value: torch.Tensor, before: Node) -> Node:
        """Store a new attribute under a free name, and return a node that fetches it."""
        self.set(name := self.unused_name(wanted), value)
        return self.fetch(name, before)


class SetAside:
    """Takes ops out of a graph while a quantizer's passes run, and puts them back afterwards.

    The `nodes` may read the model's inputs and each other. No other op may read them.
    """

    def __init__(self, model: GraphModule, nodes: Iterable[Node]) -> None:
        nodes = sorted(nodes)
        self.graph = Graph()
        copies = {
            x: self.graph.placeholder(x.name) for x in model.graph.find_nodes(op="placeholder")
        }
        for node in nodes:
            copies[node] = self.graph.node_copy(node, copies.__getitem__)
        self.parts = {str(x.target): ops.attribute(x) for x in nodes if x.op != "call_function"}
        erase_unused(nodes)
        model.recompile()

    def put_back(self, model: GraphModule) -> None:
        """Insert the ops at the start of the graph, under their old names.

        The inputs are matched by position, since passes may rename them.
        """
        for name, part in self.parts.items():
            path = name.rpartition(".")[0]
            if path not in dict(model.named_modules(remove_duplicate=False)):
                model.add_submodule(path, torch.nn.Module())
            if isinstance(part, torch.Tensor):
                Attributes(model).set(name, part)
            else:
                model.add_submodule(name, part)
        inputs = model.graph.find_nodes(op="placeholder")
        copies = dict(zip(self.graph.find_nodes(op="placeholder"), inputs, strict=True))
        with model.graph.inserting_before(inputs[-1].next):
            model.graph.graph_copy(self.graph, copies)
        # Restore what stock would have: the old names, and the copies as the inputs' first users.
        taken = {node.name for node in model.graph.nodes}
        for old, new in copies.items():
            if old.op == "placeholder":
                new.users = dict.fromkeys(sorted(new.users, key=lambda x: x not in copies.values()))
            elif old.name not in taken:
                new.name = old.name
        model.recompile()
