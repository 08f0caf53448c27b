"""Bound what a backward pass holds: run the graph in segments, each recomputed when it is needed.

With A bytes of activations, of which the largest has L, a segment gets about sqrt(A * L). So the
tensors between the segments come to about as much as one segment holds.
"""

import functools
import math
from collections.abc import Callable, Container, Sequence

import torch
from torch.fx import GraphModule, Interpreter, Node
from torch.utils.checkpoint import checkpoint

from ...compat.tensors import memory_of, tree_leaves
from ...graph.editing import tensors_of

FREE_BYTES = 2**29  # Activations up to this, plus the size of the weights, make one segment.


class SizeRecorder(Interpreter):
    """A pass that notes how many new bytes each node makes."""

    def __init__(self, model: GraphModule) -> None:
        super().__init__(model)
        self.sizes: dict[Node, int] = {}

    def run_node(self, node: Node) -> object:
        result = super().run_node(node)
        given = tree_leaves([self.env[x] for x in node.all_input_nodes])
        old = {memory_of(x) for x in given if isinstance(x, torch.Tensor)}
        tensors = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        is_op = node.op == "call_function"
        self.sizes[node] = sum(x.nbytes for x in tensors if is_op and memory_of(x) not in old)
        return result


def plan_segments(
    model: GraphModule, sizes: dict[Node, int], before_a_write: Container[Node]
) -> list[list[Node]]:
    """Split the graph into segments of about equal memory.

    No segment ends `before_a_write` to a tensor that it holds, since recomputing would repeat it.
    """
    nodes = [x for x in model.graph.nodes if x.op != "placeholder"]
    total = sum(sizes.values())
    if total <= FREE_BYTES + sum(x.nbytes for x in tensors_of(model).values()):
        return [nodes]
    most = math.sqrt(total * max(sizes.values()))
    held = 0
    segments: list[list[Node]] = [[]]
    for node in nodes:
        segments[-1].append(node)
        held += sizes[node]
        if held >= most and node not in before_a_write and node.op != "output":
            segments.append([])
            held = 0
    return segments


def _run_segment(
    runner: Interpreter, nodes: list[Node], values: dict[Node, object]
) -> dict[Node, object]:
    runner.env = values = dict(values)
    try:
        for node in nodes:
            values[node] = runner.run_node(node)
            for used in runner.user_to_last_uses.get(node, ()):
                del values[used]
    finally:
        runner.env = {}
    return values


def run_in_segments(runner: Interpreter, segments: Sequence[list[Node]], *inputs: object) -> object:
    graph = runner.graph
    values = dict(zip(graph.find_nodes(op="placeholder"), tree_leaves(inputs), strict=True))
    # The last is recomputed too. Or else it would be held beside each other, for the next pass.
    recomputed = functools.partial(checkpoint, _run_segment, use_reentrant=False)
    run: Callable[..., dict[Node, object]] = recomputed if len(segments) > 1 else _run_segment
    for nodes in segments:
        values = run(runner, nodes, values)
    return graph.process_outputs(values[graph.output_node()])
