"""Join ops that a model writes out, so that a quantizer does not round their insides.

    0.5 * x * (1 + tanh(c * (x + 0.044715 * x³)))     becomes    gelu(x, approximate="tanh")
    gain * x * rsqrt(mean(x²) + eps)                  becomes    rms_norm(x, gain, eps)
    addmm(bias, x, weight)                            becomes    linear(x, weight.T, bias)
    linear(x, weight, bias) * scale                   becomes    linear(x, scale * weight, ...)

Each is known by its arithmetic and its constants, in whatever order the model writes them.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import TypeAlias

import torch
from torch.fx import Node

from ..compat.fx import is_erased
from ..graph import ops
from ..graph.editing import add_op_like
from ..norms.joined import JOINED
from .editor import Editor, dtype_of, is_precise, readers_of, shape_of

aten = torch.ops.aten

# The coefficient of each term, by its powers of x and of the tanh.
Polynomial: TypeAlias = dict[tuple[int, int], float]

ROOTS = ("rsqrt", "sqrt")  # An RMS norm that is written out has one of these ops.

_GELU_FACTOR = math.sqrt(2 / math.pi)
_INSIDE_GELU: Polynomial = {(1, 0): _GELU_FACTOR, (3, 0): _GELU_FACTOR * 0.044715}
_GELU: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
_LONGEST = 6  # No way to write either has a longer chain of ops.


def _product(first: Polynomial, second: Polynomial) -> Polynomial:
    result: Polynomial = defaultdict(float)
    for (a, b), one in first.items():
        for (c, d), other in second.items():
            result[a + c, b + d] += one * other
    return result


def _polynomial(
    editor: Editor, value: object, variables: dict[Node, Polynomial], depth: int = _LONGEST
) -> Polynomial | None:
    """Return `value` as a polynomial in the `variables`, or None if it is none."""
    if (number := editor.number(value)) is not None:
        return {(0, 0): number}
    if not isinstance(value, Node) or value in variables:
        return variables.get(value)  # type: ignore[call-overload]
    name = ops.name_of(value)
    is_arithmetic = name in ("add", "mul", "pow") and not value.kwargs and len(value.args) == 2
    is_overwritten_inside = depth < _LONGEST and editor.is_written_later(value)
    if not depth or not is_arithmetic or is_overwritten_inside:
        return None
    first, second = (_polynomial(editor, x, variables, depth - 1) for x in value.args)
    if first is None or second is None:
        return None
    if name == "add":
        return {term: first.get(term, 0) + second.get(term, 0) for term in first | second}
    if name == "mul":
        return _product(first, second)
    if second == {(0, 0): 2}:
        return _product(first, first)
    return _product(first, _product(first, first)) if second == {(0, 0): 3} else None


def _equals(found: Polynomial | None, wanted: Polynomial) -> bool:
    """Whether the coefficients agree in the digits of a float32."""
    if found is None or found.keys() != wanted.keys():
        return False
    digits = torch.finfo(torch.float32).eps
    return all(math.isclose(found[term], wanted[term], rel_tol=digits) for term in wanted)


def _nearby(start: Node, neighbours: Callable[[Node], list[Node]]) -> Iterator[Node]:
    """Yield the nodes that a short chain of arithmetic leads to, the nearest first."""
    layer = [start]
    for _ in range(_LONGEST):
        layer = list(dict.fromkeys(x for node in layer for x in neighbours(node)))
        yield from layer
        layer = [node for node in layer if ops.name_of(node) in ("add", "mul", "pow")]


def _join_gelu(editor: Editor, tanh: Node) -> bool:
    for x in _nearby(tanh, lambda node: node.all_input_nodes):
        if _equals(_polynomial(editor, tanh.args[0], {x: {(1, 0): 1}}, _LONGEST - 1), _INSIDE_GELU):
            break
    else:
        return False
    if not is_precise(x) or editor.is_written_later(x) or editor.is_written_later(tanh):
        return False
    for result in _nearby(tanh, lambda node: list(node.users)):
        found = _polynomial(editor, result, {x: {(1, 0): 1}, tanh: {(0, 1): 1}})
        if _equals(found, _GELU) and dtype_of(result) == dtype_of(x):
            with result.graph.inserting_before(result):
                editor.replace(
                    result, add_op_like(result, aten.gelu.default, x, approximate="tanh")
                )
            return True
    return False


def _is_idle_cast(node: Node) -> bool:
    if ops.name_of(node) not in ("to", "type_as"):
        return False
    before, after = node.all_input_nodes[0].meta["val"], node.meta["val"]
    return (before.dtype, before.device) == (after.dtype, after.device)


def _uncast(value: object) -> object:
    while isinstance(value, Node) and _is_idle_cast(value):
        value = value.args[0]
    return value


def _calls(value: object, name: str) -> bool:
    return isinstance(value, Node) and ops.name_of(value) == name


def _squared(editor: Editor, square: Node) -> object:
    """Return the tensor that this op squares, or None."""
    is_power = _calls(square, "pow") and editor.number(square.args[1]) == 2
    is_product = _calls(square, "mul") and square.args[0] is square.args[1]
    return _uncast(square.args[0]) if is_power or is_product or _calls(square, "square") else None


def _mean_square_of(editor: Editor, root: Node) -> tuple[Node, float] | None:
    """If this is a root of `mean(x², -1) + eps`, return x and eps."""
    padded = root.all_input_nodes[0]
    if not _calls(padded, "add") or padded.kwargs or len(padded.args) != 2:
        return None
    mean, eps = padded.args if editor.number(padded.args[0]) is None else padded.args[::-1]
    if not isinstance(mean, Node) or not _calls(mean, "mean") or editor.number(eps) is None:
        return None
    given = ops.arguments(mean)
    square = mean.all_input_nodes[0]
    is_by_row = given.get("dim") in ([-1], [len(shape_of(square)) - 1]) and given.get("keepdim")
    x = _squared(editor, square)
    if not is_by_row or not isinstance(x, Node) or dtype_of(mean) != dtype_of(x):
        return None
    if any(map(editor.is_written_later, (x, square, mean, padded, root))):
        return None
    return x, editor.number(eps) or 0.0


def _vector_times(editor: Editor, tensor: Node) -> tuple[Node, Node] | None:
    """If a constant vector alone multiplies this tensor's channels, return it and the product."""
    readers = readers_of(tensor)
    while len(readers) == 1 and _is_idle_cast(readers[0]) and readers[0].args[0] is tensor:
        tensor = readers[0]
        readers = readers_of(tensor)
    if len(readers) != 1 or not _calls(product := readers[0], "mul"):
        return None
    vector = product.args[1] if product.args[0] is tensor else product.args[0]
    if not isinstance(vector, Node) or not editor.is_constant(vector):
        return None
    fits = shape_of(vector) == shape_of(tensor)[-1:] and dtype_of(vector) == dtype_of(tensor)
    return (vector, product) if fits and vector is not tensor else None


def _replace_with_rms_norm(editor: Editor, result: Node, x: Node, eps: float) -> None:
    like = x.meta["val"]
    if scaled := _vector_times(editor, result):
        gain, result = scaled
    else:  # Samsung's quantizer fails on a norm with no gain.
        ones = torch.ones(like.shape[-1], dtype=like.dtype, device=like.device)
        gain = editor.store("norm_weight", ones, before=result)
    with result.graph.inserting_before(result):
        norm = add_op_like(result, aten.rms_norm.default, x, [like.shape[-1]], gain, eps)
    norm.meta[JOINED] = True
    editor.replace(result, norm)


def _join_rms_norm(editor: Editor, root: Node) -> bool:
    if not (found := _mean_square_of(editor, root)):
        return False
    x, eps = found
    if not is_precise(x) or not isinstance(shape_of(x)[-1], int):
        return False
    for result in root.users:
        operands = list(map(_uncast, result.args))
        if ops.name_of(root) == "rsqrt":
            is_norm = _calls(result, "mul") and operands in ([x, root], [root, x])
        else:
            is_norm = _calls(result, "div") and operands == [x, root] and not result.kwargs
        if is_norm:
            _replace_with_rms_norm(editor, result, x, eps)
            return True
    return False


def _join_addmm(editor: Editor, addmm: Node) -> bool:
    given = ops.arguments(addmm)
    bias = given["self"]
    x = given["mat1"]
    weight = given["mat2"]
    is_plain = given["alpha"] == given["beta"] == 1 and shape_of(bias) == shape_of(weight)[1:]
    if not is_plain or not editor.is_constant(weight) or x is weight:
        return False
    transposed = editor.changed(weight, addmm, "transposed", lambda value: value.T)
    with addmm.graph.inserting_before(addmm):
        editor.replace(addmm, add_op_like(addmm, aten.linear.default, x, transposed, bias))
    return True


def has_constant_weights(editor: Editor, layer: Node) -> bool:
    """Whether a layer's weight and bias are the same in every call, and its input is not one."""
    given = ops.arguments(layer)
    constants = given["weight"], given.get("bias")
    reads_its_own_weight = given.get("input") in filter(None, constants)
    return all(map(editor.is_constant, constants)) and not reads_its_own_weight


def has_plain_shapes(layer: Node) -> bool:
    """Whether the weight has rows, and a bias has one entry for each. A linear allows others."""
    given = ops.arguments(layer)
    shape = shape_of(given["weight"])
    bias = given.get("bias")
    return len(shape) > 1 and (bias is None or shape_of(bias) == shape[:1])


def is_plain_linear(editor: Editor, node: Node) -> bool:
    """Whether it is a linear in full precision, with a constant matrix and a bias for each row."""
    if ops.name_of(node) != "linear" or not is_precise(node):
        return False
    return has_constant_weights(editor, node) and has_plain_shapes(node)


def _fold_layer_scale(editor: Editor, linear: Node) -> bool:
    if not is_plain_linear(editor, linear) or linear in editor.storage_of:
        return False
    if not (found := _vector_times(editor, linear)) or found[1] in editor.storage_of:
        return False
    vector, product = found
    scale = editor.value(vector).double()
    key = "scaled", editor.identity(vector)
    editor.change(linear, "weight", key, lambda weight: weight * scale[:, None])
    editor.change(linear, "bias", key, lambda bias: bias * scale)
    editor.replace(product, linear)
    return True


# By the op that each starts from: what it is called in the summary, and the function that joins it.
_JOINS: dict[str, tuple[str, Callable[[Editor, Node], bool]]] = {
    "tanh": ("tanh GELU", _join_gelu),
    **dict.fromkeys(ROOTS, ("RMS norm", _join_rms_norm)),
    "addmm": ("addmm as a linear", _join_addmm),
    "linear": ("layer scale", _fold_layer_scale),
}


def join_ops(editor: Editor) -> Counter[str]:
    """Join all that can be joined, and count each kind."""
    counts = Counter[str]()
    for node in list(editor.model.graph.nodes):
        if not is_erased(node) and (join := _JOINS.get(ops.name_of(node))):
            counts[join[0]] += join[1](editor, node)
    return +counts
