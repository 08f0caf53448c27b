"""Hooks that keep a model right if we prepared it, and torchao's own functions then get it.

Without `install()`, we cannot replace torchao's `convert_pt2e` or `move_exported_model_to_*`. But
both edit the graph, and torch.fx tells a model's hooks about each edit. The hooks are no part of
the graph or the `state_dict`, and a copy of the model has them too. They do nothing unless one of
those functions is running.
"""

from collections import Counter

import torch
from torch.fx import GraphModule, Node

from .compat.flow import prepared_for_qat, running_frame
from .compat.fx import add_erase_hook, add_replace_hook, keep_hooks_in_copies, remove_erase_hook
from .compat.names import is_observer
from .converting.fences import fence_float_ops
from .graph import ops
from .graph.editing import Attributes
from .graph.ops import attribute
from .norms.fold_qat import drop_batch_counters
from .norms.fused import Fused, find_fused
from .norms.modes import carry_settings, is_dropout, is_norm
from .norms.pairs import BATCH_NORM
from .observing.keep_float import KEPT_FLOAT
from .problems import Problem
from .writes.buffers import hide_written_tensors, misfolded

STOCK_EPS = 1e-5


def _keep_settings(old: Node, new: str, user: Node) -> None:
    """Copy the settings of a norm or dropout to the node that torchao puts in its place.

    When torchao changes the mode, it makes a new node that has the default settings.
    """
    if old.target is not BATCH_NORM and not is_dropout(old):
        return
    if not running_frame("_replace_dropout", "_replace_batchnorm"):
        return
    for replacement in list(old.all_input_nodes[0].users):
        if replacement.name == new and replacement.target is old.target and not replacement.users:
            given = ops.arguments(replacement)
            carry_settings(old, replacement, bool(given.get("training") or given.get("train")))


def _move_eps_into_variance(fused: Fused, attributes: Attributes) -> None:
    """Add the norm's extra eps to its variance, since stock's fold assumes the default eps."""
    settings = ops.arguments(fused.norm)
    variance = settings["running_var"]
    eps = settings["eps"]
    if eps != STOCK_EPS and variance.op == "get_attr":
        shifted = attribute(variance) + (eps - STOCK_EPS)
        own = attributes.add(f"{variance.target}_shifted", shifted, fused.padded_variance)
        fused.padded_variance.args = (own, STOCK_EPS)
        fused.norm.args = tuple((settings | {"running_var": own, "eps": STOCK_EPS}).values())


def _copy_shared_weights(fused: Fused, attributes: Attributes, readers: Counter[object]) -> None:
    """Give the conv its own copy of any weight or bias that another op reads too.

    Stock's fold overwrites both in place. `readers` counts the users of each attribute.
    """
    zeros = ops.arguments(fused.conv)["bias"]  # The conv takes zeros that are shaped like its bias.
    while isinstance(zeros, Node) and ops.name_of(zeros) != "zeros_like":
        zeros = next(iter(zeros.all_input_nodes), None)
    bias_users = [node for node in (zeros, fused.bias_shift) if node]
    for old, users in ((fused.weight, [fused.scaled_weight]), (fused.bias, bias_users)):
        if old is not None and old.op == "get_attr" and readers[old.target] > len(users):
            readers[old.target] -= len(users)
            value = attribute(old)
            copy = torch.nn.Parameter(value.detach().clone(), value.requires_grad)
            own = attributes.add(f"{old.target}_folded", copy, min(users))
            for user in users:
                user.replace_input_with(old, own)


def _before_stocks_convert(erased: Node) -> None:
    """Edit the graph so that the rest of torchao's convert gives a right result.

    This runs when convert erases its first node, which is an observer that it has just replaced.
    """
    if not running_frame("_convert_to_reference_decomposed_fx"):
        return
    model = erased.graph.owning_module
    assert model is not None
    remove_erase_hook(model, _before_stocks_convert)
    fused = find_fused(model)
    norms = model.graph.find_nodes(op="call_function", target=BATCH_NORM)
    left = set(norms) - {item.norm for item in fused}
    at_risk = [x for x in norms if x in left and ops.arguments(x)["eps"] != STOCK_EPS]
    if at_risk and prepared_for_qat(model):
        message = (
            "This batch norm stays in the converted model, where torchao's "
            "move_exported_model_to_eval would reset its eps. Use torchao_pt2e_fix.convert_pt2e or "
            "torchao_pt2e_fix.move_exported_model_to_eval, or call torchao_pt2e_fix.install()."
        )
        Problem.at("stock-convert", message, *at_risk).warn()
    readers: Counter[object] = Counter()
    for node in model.graph.find_nodes(op="get_attr"):
        readers[node.target] += len(node.users)
    attributes = Attributes(model)
    for item in fused:
        _move_eps_into_variance(item, attributes)
        _copy_shared_weights(item, attributes, readers)
    if norms:
        drop_batch_counters(model)  # Stock's way fails if a norm is called twice.
    hide_written_tensors(model)
    fence_float_ops(model)


def guard_against_stocks_convert(model: GraphModule, has_writes: bool) -> None:
    """Add the hook for torchao's convert, if the model has writes, norms or ops kept in float."""
    if has_writes or any(x.target is BATCH_NORM or KEPT_FLOAT in x.meta for x in model.graph.nodes):
        add_erase_hook(model, _before_stocks_convert)
        keep_hooks_in_copies(model)
    is_observed = any(map(is_observer, model.children()))
    if has_writes and not is_observed and (storages := misfolded(model)):
        # With no observer to replace, convert calls no hook.
        message = (
            "torchao's convert_pt2e would run this write while it converts. Use "
            "torchao_pt2e_fix.convert_pt2e, or call torchao_pt2e_fix.install()."
        )
        Problem.at("stock-convert", message, *(x.first_write for x in storages)).warn()


def drop_guard_against_stocks_convert(model: GraphModule) -> None:
    remove_erase_hook(model, _before_stocks_convert)


def guard_against_stocks_mode_change(model: GraphModule) -> None:
    """Add the hook for torchao's `move_exported_model_to_*`, if the model has norms or dropouts."""
    if any(is_norm(node) or is_dropout(node) for node in model.graph.nodes):
        add_replace_hook(model, _keep_settings)
        keep_hooks_in_copies(model)
