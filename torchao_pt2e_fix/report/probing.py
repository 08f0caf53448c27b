"""Record float ranges, on a twin of the model whose observers are replaced by probes."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .._compat import copy_graph, tree_map_only
from ..wiring import Wiring
from .records import Range


class Probe(torch.nn.Module):
    """Passes its input on, and keeps two numbers about it."""

    def __init__(self) -> None:
        super().__init__()
        self.range: Range | None = None
        self.non_finite = False

    def forward(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.numel():
            finite = value.detach() if value.element_size() > 1 else value.float()
            if not (mask := finite.isfinite()).all():
                self.non_finite, finite = True, finite[mask]
            if finite.numel():
                low, high = map(float, finite.aminmax())
                old = self.range or (low, high)
                self.range = min(low, old[0]), max(high, old[1])
        return value


def _twin(model: GraphModule, probe_at: Callable[[Node], torch.nn.Module | None]) -> GraphModule:
    """A float copy that shares with `model` only the parameters that it never writes to."""
    wiring = Wiring(model, list(model.graph.nodes))
    written = {tensor.target for tensor, _ in wiring.writes.direct}
    parts: dict[str, Any] = {}
    for node in wiring.nodes:
        if node.op not in ("get_attr", "call_module") or (name := str(node.target)) in parts:
            continue
        part = attrgetter(name)(model)
        if node in wiring.observer_at:
            part = probe_at(node) or torch.nn.Identity()
        elif isinstance(part, GraphModule):
            part = _twin(part, lambda _: None)
        elif isinstance(part, torch.nn.Module):
            part = copy.deepcopy(part)
        elif isinstance(part, torch.Tensor):
            if node.target in written or not isinstance(part, torch.nn.Parameter):
                part = part.detach().clone()
        parts[name] = part
    return GraphModule(parts, copy_graph(model.graph))


def _with_progress(batches: Iterable[Any]) -> Iterable[Any]:
    try:
        from tqdm.auto import tqdm
    except ImportError:
        return batches
    return tqdm(batches, desc="Recording ranges", unit="batch", leave=False)


def run_probes(model: GraphModule, probes: dict[Node, Probe], batches: Iterable[Any]) -> None:
    """Run the batches in float. Each of `probes` sees what the observer at its node would."""
    remedy = "Pass an iterable of argument tuples, such as inputs=[(x, y)] or a DataLoader."
    if (
        isinstance(batches, torch.Tensor | dict)
        or not isinstance(batches, Iterable)
        and not hasattr(batches, "__getitem__")
    ):
        raise TypeError(f"inputs is a {type(batches).__name__}. {remedy}")
    twin, count = _twin(model, probes.get), 0
    for count, batch in enumerate(_with_progress(batches), start=1):
        arguments = (batch,) if isinstance(batch, torch.Tensor) else batch
        if not isinstance(arguments, tuple | list):
            raise TypeError(f"Batch {count} of inputs is a {type(batch).__name__}. {remedy}")
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                twin(*tree_map_only(torch.Tensor, torch.clone, tuple(arguments)))
        except Exception as error:
            if hasattr(error, "add_note"):
                error.add_note(f"The model failed on batch {count} of inputs. {remedy}")
            raise
    if not count:
        raise ValueError(f"inputs gave no batches; a generator may be used up. {remedy}")
