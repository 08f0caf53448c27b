"""The third change to torchao's prepare.py: count the observers' names.

It needs neither of the others. Its function takes the place of the one of this name that
prepare.py imports from torch. `prepare` removes the counter once all observers are in.
"""

import torch
from torch.fx import Graph, GraphModule, Node
from torchao.quantization.pt2e import ObserverOrFakeQuantize
from torchao.utils import _assert_and_get_unique_device


def _insert_obs_or_fq(
    node: Node,
    obs_or_fq: ObserverOrFakeQuantize,
    model: GraphModule,
    named_modules: dict[str, torch.nn.Module],
    graph: Graph,
) -> Node:
    """Call `obs_or_fq` on the result of `node`, under the lowest name that is free.
    The search goes on from the last name, since starting at 0 each time is quadratic.
    """
    number = model.meta.get("_next_observer_number", 0)
    while hasattr(model, name := f"activation_post_process_{number}"):
        number += 1
    model.meta["_next_observer_number"] = number + 1
    if device := _assert_and_get_unique_device(model):
        obs_or_fq.to(device)
    model.add_module(name, obs_or_fq)
    named_modules[name] = obs_or_fq
    with graph.inserting_after(node):
        return graph.call_module(name, (node,))
