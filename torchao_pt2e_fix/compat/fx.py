"""What torch.fx keeps private about graphs, their modules and their hooks."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

from torch.fx import Graph, GraphModule, Node
from torch.fx.graph import _PyTreeCodeGen
from torch.utils._pytree import tree_flatten, tree_unflatten


def is_erased(node: Node) -> bool:
    return node._erased


def example_arguments(model: GraphModule) -> dict[str, object]:
    """Each parameter of `forward`, with the placeholders in the structure that it takes."""
    placeholders = model.graph.find_nodes(op="placeholder")
    info = getattr(model.graph._codegen, "pytree_info", None)
    if info is None:
        return {str(node.target): node for node in placeholders}
    values = tree_unflatten(placeholders, info.in_spec)
    if len(values) == 2 and isinstance(values[0], tuple) and isinstance(values[1], dict):
        values = (*values[0], *values[1].values())
    names = inspect.signature(model.forward).parameters
    return dict(zip(names, values, strict=False))


def copy_graph(graph: Graph, copies: dict[Node, Node]) -> Graph:
    """Copy a graph, and fill `copies` with each node's copy.

    `copy.deepcopy` would do, but warns about the calling convention that it also copies.
    """
    duplicate = Graph()
    copies[graph.output_node()] = duplicate.output(duplicate.graph_copy(graph, copies))
    duplicate.output_node().meta = dict(graph.output_node().meta)
    duplicate.set_codegen(graph._codegen)
    return duplicate


def add_replace_hook(model: GraphModule, hook: Callable[..., None]) -> None:
    """Call `hook(old, new, user)` before `user` takes the node named `new` for `old`."""
    if hook not in model._replace_hooks:
        model._register_replace_node_hook(hook)


def add_erase_hook(model: GraphModule, hook: Callable[[Node], None]) -> None:
    """Call `hook(node)` before a node is erased."""
    if hook not in model._erase_node_hooks:
        model._register_erase_node_hook(hook)


def remove_erase_hook(model: GraphModule, hook: Callable[[Node], None]) -> None:
    """Remove a hook. This makes a new list, so the hook may call it while it is running."""
    model._erase_node_hooks = [other for other in model._erase_node_hooks if other is not hook]


def add_deepcopy_hook(model: GraphModule, hook: Callable[[GraphModule], None]) -> None:
    if hook not in model._deepcopy_hooks:
        model._register_deepcopy_hook(hook)


def state_keys(model: GraphModule) -> list[str]:
    """Return the keys of the tensors in the model's `state_dict`, without running its hooks."""
    keys = []
    for path, module in model.named_modules(remove_duplicate=False):
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and name not in module._non_persistent_buffers_set:
                keys.append(f"{path}.{name}" if path else name)
    return keys


def add_state_hooks(
    model: GraphModule, saving: Callable[..., None] | None, loading: Callable[..., None]
) -> None:
    """Add hooks for after `state_dict` and before `load_state_dict`. Both get the model first.

    torch's public call for the first would refuse a bound method.
    """
    if saving:
        model._register_state_dict_hook(saving)
    model.register_load_state_dict_pre_hook(loading)
    keep_hooks_in_copies(model)


# A shallow copy shares its graph and its tensors with the original, but has code of its own.
_SHARING_A_GRAPH: weakref.WeakKeyDictionary[Graph, weakref.WeakSet[GraphModule]]
_SHARING_A_GRAPH = weakref.WeakKeyDictionary()


def recompile_with_copies(model: GraphModule) -> None:
    """Generate the code anew, for the model and for the shallow copies that share its graph."""
    for sharer in {model, *_SHARING_A_GRAPH.get(model.graph, ())}:
        if sharer.graph is model.graph:
            sharer.recompile()


def _copy_with_hooks(model: GraphModule) -> GraphModule:
    duplicate = GraphModule.__copy__(model)
    duplicate._replace_hooks = list(model._replace_hooks)
    duplicate._erase_node_hooks = list(model._erase_node_hooks)
    duplicate._state_dict_hooks.update(model._state_dict_hooks)
    loading: dict[int, Any] = model._load_state_dict_pre_hooks
    for number, hook in loading.items():
        if getattr(hook, "with_module", False):  # It is bound to the original.
            hook = type(hook)(hook.hook, duplicate)
        duplicate._load_state_dict_pre_hooks[number] = hook
    _SHARING_A_GRAPH.setdefault(model.graph, weakref.WeakSet()).update((model, duplicate))
    keep_hooks_in_copies(duplicate)
    return duplicate


def keep_hooks_in_copies(model: GraphModule) -> None:
    """Make copies of the model keep its hooks, which `copy.copy` would drop.

    Each GraphModule has a class of its own, so this affects no other model.
    """
    kind: Any = type(model)
    kind.__copy__ = _copy_with_hooks
    add_deepcopy_hook(model, keep_hooks_in_copies)


def has_replace_hooks(model: GraphModule) -> bool:
    return bool(getattr(model, "_replace_hooks", None))


def return_one_tensor(graph: Graph, node: Node) -> None:
    """Make the graph return `node` alone. It keeps the structure of its inputs."""
    info = getattr(graph._codegen, "pytree_info", None)
    if info is not None:
        graph.set_codegen(_PyTreeCodeGen(info._replace(out_spec=tree_flatten(0)[1])))
    graph.output_node().args = (node if info is None else (node,),)
