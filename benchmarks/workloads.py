"""The annotated graphs that the speed benchmark prepares. Each call makes a new one."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch._subclasses import FakeTensorMode
from torch.fx import GraphModule

from harness.models.graphs import (
    INT8,
    Builder,
    Shared,
    annotate,
    annotate_all,
    annotate_sharing,
    aten,
    derived,
)


def linear_chain(ops: int) -> GraphModule:
    b = Builder()
    node = b.input()
    for at in range(ops // 2):
        weight = b.buffer(f"weight{at}", torch.eye(4))
        linear = annotate(b.call(aten.linear.default, node, weight), {node: INT8, weight: INT8})
        node = annotate(b.call(aten.relu.default, linear), output=INT8)
    return b.finish(node)


def shared_chain(ops: int) -> GraphModule:
    b = Builder()
    node = annotate(b.input(), output=INT8)
    for _ in range(ops):
        node = annotate(b.call(aten.view.default, node, [2, 4]), {node: Shared(node)}, Shared(node))
    return b.finish(node)


def wide_cat(ops: int) -> GraphModule:
    b = Builder()
    nodes = [b.input()]
    for _ in range(ops):
        nodes.append(annotate_all(b.call(aten.relu.default, nodes[-1])))
    return b.finish(annotate_sharing(b.call(aten.cat.default, nodes[1:])))


def fan_out(ops: int) -> GraphModule:
    """One tensor with `ops` consumers, all of them outputs of the graph."""
    b = Builder()
    hub = annotate_all(b.call(aten.relu.default, b.input()))
    return b.finish(*(annotate_sharing(b.call(aten.neg.default, hub)) for _ in range(ops)))


def in_place_blocks(blocks: int) -> GraphModule:
    """A cat, then blocks of `o = silu(conv(x)); o += x`."""
    b = Builder()
    x = annotate_sharing(b.call(aten.cat.default, [b.input("x"), b.input("y")]))
    for at in range(blocks):
        weight = b.buffer(f"weight{at}", torch.ones(1))
        conv = annotate_all(b.call(aten.conv2d.default, x, weight))
        x = annotate_all(b.call(aten.add_.Tensor, b.call(aten.silu.default, conv), x))
    return b.finish(x)


def conv_norm_chain(pairs: int, training: bool) -> GraphModule:
    """Not annotated. It is built by hand, because export itself takes minutes for 1,600 pairs."""
    b, fake = Builder(), FakeTensorMode().from_tensor
    shapes = {"weight": (2, 2, 1, 1)} | dict.fromkeys(
        ["bias", "gain", "shift", "mean", "var"], (2,)
    )
    values = {name: fake(torch.ones(shape)) for name, shape in shapes.items()}
    node = b.input()
    image = node.meta["val"] = fake(torch.ones(2, 2, 2, 2))
    for at in range(pairs):
        tensors = [b.buffer(f"{name}{at}", torch.ones(shape)) for name, shape in shapes.items()]
        conv = b.call(aten.conv2d.default, node, *tensors[:2])
        node = b.call(aten.batch_norm.default, conv, *tensors[2:], training, 0.1, 1e-5, False)
        for each, value in zip(
            [*tensors, conv, node], [*values.values(), image, image], strict=True
        ):
            each.meta["val"] = value
    return b.finish(node)


def forward_derived(ops: int) -> GraphModule:
    """Two derived specs on each tensor, which can link only once the next tensor's have."""
    b = Builder()
    tensors = [b.input(f"x{at}") for at in range(ops // 2)]
    readers = [[b.call(aten.neg.default, x) for _ in "ab"] for x in tensors]
    for at, x in enumerate(tensors[:-1]):
        for reader, following in zip(readers[at], readers[at + 1], strict=True):
            annotate(reader, {x: derived((tensors[at + 1], following))})
    for reader in readers[-1]:
        annotate(reader, {tensors[-1]: INT8})
    return b.finish(*readers[0])


def widely_derived(ops: int) -> GraphModule:
    """One derived spec with many sources, on as many sites."""
    b = Builder()
    sources = [annotate(b.input(f"x{at}"), output=INT8) for at in range(ops // 2)]
    spec, bias = derived(*sources), b.input("bias")
    return b.finish(*(annotate(b.call(aten.neg.default, bias), {bias: spec}) for _ in sources))


def two_scales(ops: int) -> GraphModule:
    """Cats of one input with many tensors made from another, each of which has a second reader."""
    b = Builder()
    wide, narrow, outputs = b.input("wide"), b.input("narrow"), []
    for _ in range(ops):
        part = annotate(b.call(aten.neg.default, narrow), output=INT8)
        outputs.append(annotate_sharing(b.call(aten.cat.default, [wide, part])))
        outputs.append(annotate_all(b.call(aten.relu.default, part)))
    return b.finish(*outputs)


SHAPES: dict[str, Callable[[int], GraphModule]] = {
    "linear+relu chain": linear_chain,
    "shared chain": shared_chain,
    "one cat of all": wide_cat,
    "one tensor, many consumers": fan_out,
    "in-place blocks": lambda ops: in_place_blocks(ops // 3),
}
