"""What one op does to memory: which operands it writes to, and which one its result is a view of.

Schemas mislead both ways. `type_as` and `einsum` can return their operand without saying so, and
`contiguous`, `reshape` and `to` say so but may copy. For such ops the fake tensors decide.
"""

import functools
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node, map_arg

from ..compat.tensors import (
    Op,
    example_size,
    higher_order_name,
    is_composite,
    memory_of,
    schema_of,
    try_on_fakes,
)
from ..sites import Edge

# These ops update their running statistics, though their schemas mark no write.
UPDATES_STATISTICS = {
    *("batch_norm", "native_batch_norm", "_batch_norm_impl_index", "instance_norm"),
    *("cudnn_batch_norm", "miopen_batch_norm", "batch_norm_update_stats"),
    *("batch_norm_gather_stats", "batch_norm_gather_stats_with_counts"),
}
DROPOUTS = {"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"}
WEIGHTED = {
    *("linear", "addmm", "convolution", "conv1d", "conv2d", "conv3d"),
    *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
}
PRODUCTS = {"mm", "matmul"}  # With a constant matrix, these are layers too.
_OTHERS_WITH_WEIGHTS = {"embedding", "embedding_bag", "lstm", "gru", "rnn_tanh", "rnn_relu"}
# These put entries from elsewhere, such as a constant, among those of their operand.
FILLING = {
    *("masked_fill", "where", "triu", "tril", "cat", "concat", "concatenate", "stack", "fill"),
    *("pad", "constant_pad_nd", "copy", "index_put", "index_fill", "scatter", "zero"),
    *("slice_scatter", "select_scatter"),
}
_MOVING = {
    *("repeat", "clone", "lift_fresh_copy", "_to_copy", "detach", "to", "type_as", "contiguous"),
    *("reshape", "flatten", "index", "index_select", "gather", "flip", "roll"),
}
_UNMARKED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk"}
_UNMARKED_MAYBE_VIEWS = {
    *("type_as", "einsum", "broadcast_tensors", "meshgrid", "sum_to_size", "conj_physical"),
    *("atleast_1d", "atleast_2d", "atleast_3d", "cartesian_prod", "to_dense"),
}
# What to call in the place of a view, if its operand may have got other strides.
RESHAPE_FOR_VIEW: dict[Any, Any] = {
    torch.ops.aten.view.default: torch.ops.aten.reshape.default,
    torch.ops.aten.view_as.default: torch.ops.aten.reshape_as.default,
}
GUARDS = "_guards_fn"  # the submodule with which export checks the shapes of the inputs
_READS_NO_VALUES = {"sym_size", "sym_numel", "sym_stride", "_assert_tensor_metadata"}
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
_BLOCKS = ("wrap_with_set_grad_enabled", "wrap_with_autocast")


class _Schema(NamedTuple):
    name: str
    writes: tuple[str, ...]  # the names of the arguments that it writes to
    returns: str | None  # the argument that the schema says the result is a view of
    defaults: dict[str, object]  # for each argument, in order


_NO_OPERATOR = _Schema("", (), None, {})


@functools.lru_cache(maxsize=4096)
def _read_schema(target: Op) -> _Schema:
    schema = schema_of(target)
    name = schema.name.removeprefix("aten::")
    marked = [argument for argument in schema.arguments if argument.alias_info]
    writes = tuple(argument.name for argument in marked if argument.alias_info.is_write)
    if name in UPDATES_STATISTICS:
        writes += ("running_mean", "running_var")
    elif name == "detach_":  # It changes no value.
        writes = ()
    is_view = marked and any(result.alias_info for result in schema.returns)
    defaults = {argument.name: argument.default_value for argument in schema.arguments}
    return _Schema(name, writes, marked[0].name if is_view else None, defaults)


def _schema(node: Node) -> _Schema:
    # Only operators are cached: any other callable might hold on to a model.
    return _read_schema(node.target) if schema_of(node.target) else _NO_OPERATOR


def name_of(node: Node) -> str:
    """`add_` for any overload of `aten.add_`, and "" for what is no operator."""
    return _schema(node).name


def plain_name(node: Node) -> str:
    """`add` for `aten.add_` too."""
    return name_of(node).removesuffix("_")


def arguments(node: Node) -> dict[str, Any]:
    """An operator's arguments by their names in its schema, with the defaults filled in."""
    values = _schema(node).defaults
    return values | dict(zip(values, node.args, strict=False)) | dict(node.kwargs)


def nodes_in(value: Any) -> list[Node]:
    """Return the nodes in an argument, which may be a list or a dict of them."""
    found: list[Node] = []
    map_arg(value, found.append)
    return found


def graphs_of(model: torch.nn.Module) -> list[torch.fx.GraphModule]:
    """Return the model itself, and then its branches, loop bodies and blocks."""
    return [module for module in model.modules() if isinstance(module, torch.fx.GraphModule)]


def is_size(value: object) -> bool:
    """Whether a node's recorded result is a number, or a list of them."""
    items = value if isinstance(value, list | tuple) else (value,)
    return all(isinstance(item, _NUMBERS) for item in items)


def weights_of(node: Node) -> list[Node]:
    """The operands that are a layer's weights, but for a bias of its own."""
    if name_of(node) not in WEIGHTED | _OTHERS_WITH_WEIGHTS:
        return []
    given = arguments(node)
    return nodes_in([given.get(name) for name in ("weight", "mat2", "params")])


def reads_values(node: Node) -> bool:
    """False for an op that looks only at its operand's shape or dtype, as export's guards do."""
    return name_of(node) not in _READS_NO_VALUES and node.target != GUARDS


def is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) and not is_random(node)


def moves_entries(node: Node) -> bool:
    """Whether each entry of its result is one of an operand's, or a constant."""
    if plain_name(node) in FILLING | _MOVING:
        return True
    return node.op == "call_function" and not written_operands(node) and bool(view_edge(node))


def only_rearranges(node: Node) -> bool:
    """Whether all its entries are its first operand's. Unlike `moves_entries`, it runs no op."""
    is_view = bool(_schema(node).returns) and not _schema(node).writes
    names = _MOVING | _UNMARKED_VIEWS
    return is_view or plain_name(node) in names or node.target is operator.getitem


def reshapes_in_place(target: object) -> bool:
    """True for `t_`, `unsqueeze_` and the like."""
    return torch.Tag.inplace_view in getattr(target, "tags", ())


def may_copy(node: Node) -> bool:
    """Whether it depends on the operand's strides or dtype if the op gives a view or a copy."""
    schema = _schema(node)
    is_marked = bool(schema.returns) and not schema.writes and is_composite(node.target)
    return is_marked or schema.name in _UNMARKED_MAYBE_VIEWS


def may_overlap(view: Node) -> bool:
    """Whether two of the view's elements may be one piece of memory."""
    value = view.meta.get("val")
    if not isinstance(value, torch.Tensor) or name_of(view) in ("unfold", "as_strided"):
        return True
    return 0 in map(example_size, value.stride())


def _quantization_op(node: Node) -> str:
    """Return the name of what the node calls, also for the op packets of affine observers."""
    return getattr(node.target, "__name__", "") if node.op == "call_function" else ""


def is_quantize(node: Node) -> bool:
    return _quantization_op(node).startswith("quantize_")


def is_dequantize(node: Node) -> bool:
    return _quantization_op(node).startswith("dequantize_")


def writes_first_argument(node: Node) -> bool:
    """Whether the op's schema says that it writes to its first argument."""
    schema = schema_of(node.target)
    marks = schema.arguments[0].alias_info if schema and schema.arguments else None
    return bool(marks and marks.is_write)


def written_operands(node: Node) -> list[Node]:
    """Return the operands that the op changes in place, given its mode."""
    schema = _schema(node)
    if not schema.writes:
        return []
    given = arguments(node)
    if schema.name in UPDATES_STATISTICS:
        if given.get("training") is False or given.get("use_input_stats") is False:
            return []
    elif schema.name.removesuffix("_") in DROPOUTS and given["train"] is False:
        return []
    return nodes_in([given.get(name) for name in schema.writes])


def attribute(node: Node) -> Any:
    """What a `get_attr` node fetches, or a `call_module` node calls."""
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


class Block(NamedTuple):
    """A `no_grad` or autocast block, which export keeps as a subgraph."""

    body: GraphModule
    operands: dict[Node, Any]  # what each placeholder of the body is given


def block_of(node: Node) -> Block | None:
    """Return the `no_grad` or autocast block that the node calls, if it calls one."""
    if higher_order_name(node) not in _BLOCKS:
        return None
    at, subgraph = next((at, x) for at, x in enumerate(node.args) if isinstance(x, Node))
    body = attribute(subgraph)
    placeholders = body.graph.find_nodes(op="placeholder")
    return Block(body, dict(zip(placeholders, node.args[at + 1 :], strict=False)))


def _sharing_operand(op: Node, result: object, index: int | None) -> Node | None:
    """Return the operand whose fake tensor shares memory with the op's fake `result`, if any."""
    if index is not None:
        result = result[index] if isinstance(result, list | tuple) else None
    if isinstance(result, torch.Tensor):
        memory = memory_of(result)
        for operand in op.all_input_nodes:
            value = operand.meta.get("val")
            if isinstance(value, torch.Tensor) and memory_of(value) == memory:
                return operand
    return None


def _viewed_operand(op: Node, index: int | None) -> Node | None:
    """Return the operand of which the op's result, or its result at `index`, is a view."""
    schema = _schema(op)
    if schema.name in DROPOUTS:
        given = arguments(op)
        return op.all_input_nodes[0] if given["train"] is False or given["p"] == 0 else None
    if may_copy(op):
        # The recorded results lose their sharing when a program is saved, so run the op again.
        result = try_on_fakes(op)
        return op.all_input_nodes[0] if result is None else _sharing_operand(op, result, index)
    if schema.name in _UNMARKED_VIEWS:
        return op.all_input_nodes[0]
    return next(iter(nodes_in(arguments(op)[schema.returns])), None) if schema.returns else None


def producer_of(node: Node) -> tuple[Node, int | None]:
    """The op that computes `node`, and which of its results that is if it has several."""
    if node.target is operator.getitem and isinstance(op := node.args[0], Node):
        return op, node.args[1] if isinstance(node.args[1], int) else None
    return node, None


def view_edge(node: Node) -> Edge | None:
    """Return the edge from the operand that `node` shares memory with, if there is one."""
    if isinstance(node.meta.get("val"), list | tuple):
        return None  # Its elements are the views.
    op, index = producer_of(node)
    operand = _viewed_operand(op, index)
    return None if operand is None else (operand, op)
