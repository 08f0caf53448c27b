"""The change "names" to torchao's prepare.py: count the observers' names.

It needs neither of the others. Its function takes the place of the one of this name that
prepare.py imports from torch. `prepare` makes the counter, and passes it down beside the device.
"""

from collections.abc import Iterator

import torch
from torch.fx import Graph, GraphModule, Node
from torchao.quantization.pt2e import ObserverOrFakeQuantize


def _insert_obs_or_fq(
    node: Node,
    obs_or_fq: ObserverOrFakeQuantize,
    model: GraphModule,
    named_modules: dict[str, torch.nn.Module],
    graph: Graph,
    observer_numbers: Iterator[int],
    model_device: torch.device | None,
) -> Node:
    """Call `obs_or_fq` on the result of `node`, under the lowest name that is free.
    The search goes on from the last name, since starting at 0 each time is quadratic.
    """
    names = (f"activation_post_process_{number}" for number in observer_numbers)
    name = next(name for name in names if not hasattr(model, name))
    if model_device is not None:
        obs_or_fq.to(model_device)
    model.add_module(name, obs_or_fq)
    named_modules[name] = obs_or_fq
    with graph.inserting_after(node):
        return graph.call_module(name, (node,))
