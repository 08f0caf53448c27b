"""What torch keeps private about operators and fake tensors."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeAlias, TypeGuard

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx import Node, map_arg
from torch.fx.passes.shape_prop import _extract_tensor_metadata
from torch.utils import _pytree

Op: TypeAlias = torch._ops.OpOverload
tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only
tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten


def leaves_by_path(tree: object) -> dict[str, object]:
    """Return the leaves of a nested structure, by paths such as `[0]['logits']`."""
    return {_pytree.keystr(path): x for path, x in _pytree.tree_flatten_with_path(tree)[0]}


def higher_order_name(node: Node) -> str | None:
    """Return a name such as "cond" if the node calls an op that takes subgraphs, or else None."""
    target: object = node.target
    return target.name() if isinstance(target, torch._ops.HigherOrderOperator) else None


def is_fake(value: object) -> TypeGuard[FakeTensor]:
    return isinstance(value, FakeTensor)


@contextlib.contextmanager
def fake_mode() -> Iterator[Callable[[torch.Tensor], torch.Tensor]]:
    """Enter a mode in which tensors take no memory, and give a function that fakes a real one."""
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        yield lambda tensor: mode.from_tensor(tensor).detach().clone()


def schema_of(target: object) -> Any:
    return getattr(target, "_schema", None)


def is_composite(target: Any) -> bool:
    """Whether the operator is made of others, and so is not bound by its schema's aliasing."""
    return target.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def memory_of(tensor: torch.Tensor) -> Hashable:
    """Return a key that is equal for living tensors, real or fake, that share their storage."""
    try:
        return tensor.untyped_storage()._cdata
    except RuntimeError:  # It is sparse, or a subclass with no storage.
        return id(tensor)


def run_on_fakes(node: Node, near: Node | None = None) -> Any:
    """Run the node's op on the fake tensors of its operands, and return the fake result.

    An op with no tensor operand takes its fake mode from the node `near`.
    """
    args, kwargs = map_arg((node.args, node.kwargs), lambda operand: operand.meta["val"])
    target: Any = node.target
    values = [other.meta.get("val") for other in (*node.all_input_nodes, near) if other]
    fakes = filter(is_fake, tree_leaves(values))
    # Without the Python dispatcher, torch 2.8 cannot run a linear on symbolic sizes.
    with next(fakes).fake_mode, enable_python_dispatcher(), torch.no_grad():
        return target(*args, **kwargs)


def try_on_fakes(node: Node) -> object:
    """Like `run_on_fakes`, but return None if an operand has no fake or the op needs real data."""
    values = [operand.meta.get("val") for operand in node.all_input_nodes]
    tensors = [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]
    if any(x is None for x in values) or not tensors or not all(map(is_fake, tensors)):
        return None
    if len({x.fake_mode for x in filter(is_fake, tensors)}) > 1:
        return None
    try:
        return run_on_fakes(node)
    except RuntimeError:  # All of torch's errors for data-dependent shapes and values are such.
        return None


def set_value(node: Node, value: object) -> None:
    """Record a node's fake result, as export does."""
    node.meta["val"] = value
    if isinstance(value, torch.Tensor):
        node.meta["tensor_meta"] = _extract_tensor_metadata(value)


def example_size(size: Any) -> Any:
    """A size, or what a dynamic size was at export. None if it depends on the data."""
    return size if isinstance(size, int) else size.node.hint
