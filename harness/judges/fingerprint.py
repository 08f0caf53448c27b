"""Everything that the drop-in promise covers about a prepared model, as comparable values."""

from __future__ import annotations

import hashlib
from typing import Any

import torch
from torch.fx import GraphModule

_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.qscheme)


def _settings(observer: torch.nn.Module) -> list[Any]:
    """The class and the arguments of an observer and of the modules inside it."""
    rows: list[Any] = []
    for name, module in observer.named_modules():
        plain = sorted((k, repr(v)) for k, v in vars(module).items() if isinstance(v, _PLAIN))
        tensors = [
            (
                k,
                str(v.dtype),
                str(v.device),
                repr(v.flatten()[:4].tolist()) if not v.is_meta else "",
            )
            for k, v in (
                *module.named_buffers(recurse=False),
                *module.named_parameters(recurse=False),
            )
        ]
        rows.append((name, type(module).__module__, type(module).__qualname__, plain, tensors))
    return rows


def describe(prepared: GraphModule) -> dict[str, Any]:
    """Describe a model that has just been prepared, one entry for each part of the promise."""
    nodes = list(prepared.graph.nodes)
    modules = dict(prepared.named_modules(remove_duplicate=False))
    observers = {
        str(node.target): modules[str(node.target)]
        for node in nodes
        if node.op == "call_module" and hasattr(modules[str(node.target)], "calculate_qparams")
    }
    first_name: dict[int, str] = {}
    for name, observer in observers.items():
        first_name.setdefault(id(observer), name)
    return {
        "code": prepared.code,
        "state_dict": list(prepared.state_dict()),
        "observers": {name: _settings(observers[name]) for name in first_name.values()},
        "sharing": {name: first_name[id(observer)] for name, observer in observers.items()},
        "sources": {
            name: [first_name.get(id(source)) for source in observer.obs_or_fqs]
            for name, observer in observers.items()
            if hasattr(observer, "obs_or_fqs")
        },
        "users": {node.name: [user.name for user in node.users] for node in nodes},
        "meta": (sorted(prepared.meta), {node.name: sorted(node.meta) for node in nodes}),
    }


def loadable_keys(model: GraphModule) -> list[str]:
    """The keys of its `state_dict`, and those of the unread tensors that our convert dropped."""
    hooks = [getattr(hook, "hook", hook) for hook in model._load_state_dict_pre_hooks.values()]
    keys = max(
        [*(hook.keys for hook in hooks if hasattr(hook, "keys")), model.state_dict()], key=len
    )
    modules = dict(model.named_modules(remove_duplicate=False))
    return [key for key in keys if key.rpartition(".")[0] in modules]


def outline(model: GraphModule) -> dict[str, Any]:
    """Describe a converted model without its numbers, which depend on the calibration."""
    nodes = list(model.graph.nodes)
    targets = {node: str(node.target).partition(" at 0x")[0] for node in nodes}
    return {
        "code": [(n.name, targets[n], [x.name for x in n.all_input_nodes]) for n in nodes],
        "state_dict": loadable_keys(model),
        "meta": {node.name: sorted(node.meta) for node in nodes},
    }


def fingerprint(description: dict[str, Any]) -> dict[str, str]:
    """A description with each part cut down to a short digest."""
    return {
        part: hashlib.sha256(repr(value).encode()).hexdigest()[:12]
        for part, value in description.items()
    }


def differing_parts(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    """The parts in which two descriptions, or two fingerprints, disagree."""
    return [part for part in first if first[part] != second[part]]
