"""For an in-place op, compute the value that it would leave in its destination."""

import functools
from collections.abc import Callable

import torch
from torch.fx import Node
from torch.fx.node import Argument

from ..compat.tensors import Op, is_fake, schema_of
from ..graph import ops

aten = torch.ops.aten

Emit = Callable[..., Node]  # adds a call of an op, with these arguments, to the graph

_ZEROS = {
    **dict.fromkeys(("empty", "empty_strided", "empty_permuted"), aten.zeros.default),
    **dict.fromkeys(("new_empty", "new_empty_strided"), aten.new_zeros.default),
    "empty_like": aten.zeros_like.default,
}

ASSIGNMENTS = (aten.copy_.default, aten.fill_.Tensor)  # They take the value from a tensor.
FILLS = {aten.fill_.Scalar: aten.full_like.default, aten.zero_.default: aten.zeros_like.default}


def _signature(target: Op) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in schema_of(target).arguments]


@functools.cache
def counterpart_of(target: Op) -> object:
    """The op that takes the same arguments and writes to none of them, or None."""
    if target in FILLS:
        return FILLS[target]
    if getattr(target, "namespace", None) != "aten" or ops.reshapes_in_place(target):
        return None
    name = target.overloadpacket.__name__
    packet = getattr(aten, name.removesuffix("_"), None) if name.endswith("_") else None
    if packet is None:
        return None
    for overload in packet.overloads():
        counterpart = getattr(packet, overload)
        if _signature(counterpart) == _signature(target) and not schema_of(counterpart).is_mutable:
            return counterpart
    return None


def counterpart_arguments(write: Node) -> tuple[Argument, ...]:
    """The write's positional arguments, and any defaults that its counterpart lacks."""
    given = ops.arguments(write)
    needed = schema_of(counterpart_of(write.target)).arguments
    missing = [x.name for x in needed[len(write.args) :] if not x.has_default_value()]
    return (*write.args, *(given[name] for name in missing if name not in write.kwargs))


def has_counterpart(write: Node) -> bool:
    """Whether the value that this op writes can be computed out of place."""
    if not ops.writes_first_argument(write) or not isinstance(write.meta.get("val"), torch.Tensor):
        return False
    if write.target in ASSIGNMENTS:
        return isinstance(write.args[1], Node) and is_fake(write.args[1].meta.get("val"))
    return counterpart_of(write.target) is not None


def fitted(value: Node, like: torch.Tensor, current: Callable[[], Node], emit: Emit) -> Node:
    """Give `value` the dtype and the shape of the destination, as a write would."""
    if value.meta["val"].dtype != like.dtype:
        value = emit(aten.to.dtype, value, like.dtype)
    shape = value.meta["val"].shape
    if list(map(str, shape)) == list(map(str, like.shape)):  # Dynamic sizes compare by name.
        return value
    for _ in range(len(shape) - like.ndim):
        value = emit(aten.squeeze.dim, value, 0)
    if all(isinstance(size, int) for size in like.shape):
        return emit(aten.expand.default, value, list(like.shape))
    return emit(aten.expand_as.default, value, current())


def is_unset(node: Node) -> bool:
    """Whether it is `torch.empty` or the like, whose result holds what was in memory before."""
    return ops.name_of(node) in _ZEROS


def zeros_if_unset(node: Node, emit: Emit) -> Node:
    """Return `node`, or new zeros if it is `torch.empty`, in which an observer could meet a NaN."""
    if not is_unset(node):
        return node
    given = ops.arguments(node)
    args = [given[name] for name in ("self", "size") if name in given]
    settings = {name: given[name] for name in ("dtype", "device") if given[name] is not None}
    return emit(_ZEROS[ops.name_of(node)], *args, **settings)
