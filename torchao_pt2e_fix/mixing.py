"""`MixedQuantizer`: one quantizer's annotations on some ops, and another's on the rest.

Each of the two annotates the whole graph in turn. Every op then keeps the metadata of one run:

    narrow    x -8-> linear -8-> gelu -8-> linear
    wide      x -16-> linear -16-> gelu -16-> linear
    mixed     x -8-> linear -8-16-> gelu -16-8-> linear      with widen=["gelu"]

A tensor on the border is rounded once for each side.
"""

from __future__ import annotations

import copy
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import torch
from torch.fx import GraphModule, Node

from .compat.names import Q_ANNOTATION_KEY, Quantizer
from .graph.index import GraphIndex
from .observing.keep_float import write_annotations
from .observing.observers import ObserverBySite
from .options import as_patterns
from .problems import AnnotationError
from .sharing import floating
from .sharing.annotations import SpecBySite, checked_specs, is_annotated
from .sharing.fusion import FusedPatterns
from .sharing.patterns import OpIndex
from .sharing.resolution import Resolution, resolve
from .sites import Edge, op_of

WIDENED = "torchao_pt2e_fix_widened"  # in the metadata of each op that has the wide annotation
Metadata: TypeAlias = dict[Node, dict[str, object]]


def ops_to_widen(chosen: set[Node], edges: Iterable[Edge], patterns: FusedPatterns) -> set[Node]:
    """`chosen`, with the rest of each fused pattern, and the tensors that only all those read."""
    ops = patterns.whole(chosen)
    # An input has the width of its readers, and the model's output that of what it returns.
    readers, returned = defaultdict(set), defaultdict(set)
    for tensor, user in edges:
        if not tensor.all_input_nodes and tensor.op != "call_function":
            readers[tensor].add(user)
        if user.op == "output":
            returned[user].add(tensor)
    ops |= {tensor for tensor, users in readers.items() if users <= ops}
    return ops | {output for output, tensors in returned.items() if not ops.isdisjoint(tensors)}


def _specs_on(resolution: Resolution, others: set[Node]) -> SpecBySite:
    """One run's specs on all but the `others`, with no shared spec naming a site of theirs."""
    specs = floating.without_ops(resolution, others)
    # A derived spec whose sources are all on the other side can go on deriving from them.
    specs = resolution.derived | specs
    return {x: specs[x] for x in resolution.specs if x in specs and op_of(x) not in others}


def copy_metadata(meta: dict[str, object]) -> dict[str, object]:
    """A quantizer may change an annotation, or a dict such as `meta["custom"]`, in place."""
    return {k: copy.copy(x) if k in (Q_ANNOTATION_KEY, "custom") else x for k, x in meta.items()}


def _snapshot(model: GraphModule) -> Metadata:
    return {node: copy_metadata(node.meta) for node in model.graph.nodes}


class MixedQuantizer(Quantizer):
    """Quantizes the ops that match `widen` as `wide` does, and all others as `narrow` does.

    `widen` has node names or module paths, with globs, such as `report.suggest_widening` gives.
    Only the graph passes of `narrow` run, so the two should be for one backend.
    """

    def __init__(self, narrow: Quantizer, wide: Quantizer, *, widen: Sequence[str]) -> None:
        super().__init__()
        self.narrow, self.wide, self.widen = narrow, wide, as_patterns("widen", widen)
        self._bodies = weakref.WeakSet[torch.nn.Module]()  # of the last model, which has matched
        self._is_body = False

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        self._is_body = model in self._bodies
        return self.narrow.transform_for_annotation(model)

    def annotate(self, model: GraphModule) -> GraphModule:
        names = OpIndex(model)
        if not self._is_body:
            names.require("widen", self.widen)
            self._bodies = weakref.WeakSet(x for x in model.modules() if x is not model)
        chosen = names.ops(self.widen)
        of_wide, wide_meta, of_narrow = self._annotate_twice(model)
        nodes = list(model.graph.nodes)
        edges = GraphIndex(model).edges()
        widened = ops_to_widen(chosen, edges, FusedPatterns(edges, of_narrow.specs, of_wide.specs))
        specs = _specs_on(of_narrow, widened) | _specs_on(of_wide, set(nodes) - widened)
        for node in widened.intersection(nodes):
            node.meta = wide_meta[node] | {WIDENED: True}
        write_annotations(nodes, specs, set())
        return model

    def _annotate_twice(self, model: GraphModule) -> tuple[Resolution, Metadata, Resolution]:
        """Leaves the narrow metadata on the graph. If one removes dead code, both start again."""
        while True:
            before = _snapshot(model)
            runs: list[tuple[Resolution, Metadata]] = []
            for quantizer in (self.wide, self.narrow):
                quantizer.annotate(model)
                if not (after := _snapshot(model)).keys() <= before.keys():
                    raise AnnotationError(
                        "A quantizer in this MixedQuantizer changed the graph by adding ops while "
                        "it annotated, so the other cannot annotate the same graph. Have it do "
                        "that in transform_for_annotation."
                    )
                if len(after) == len(before):
                    runs.append((resolve(checked_specs(model)), after))
                if len(runs) == 2:
                    (of_wide, wide_meta), (of_narrow, _) = runs
                    return of_wide, wide_meta, of_narrow
                for node in after:
                    node.meta = copy_metadata(before[node])

    def validate(self, model: GraphModule) -> None:
        """Each of the two checks the graph with only its own annotations on it."""
        for quantizer, is_wide in ((self.narrow, False), (self.wide, True)):
            others = [
                x for x in model.graph.nodes if is_annotated(x) and (WIDENED in x.meta) != is_wide
            ]
            hidden = {node: node.meta.pop(Q_ANNOTATION_KEY) for node in others}
            try:
                quantizer.validate(model)
            finally:
                for node, annotation in hidden.items():
                    node.meta[Q_ANNOTATION_KEY] = annotation

    def prepare_obs_or_fq_callback(self, model: GraphModule, observers: ObserverBySite) -> None:
        """Each of the two sees all observers, and may change those of its own ops."""
        for quantizer, is_wide in ((self.narrow, False), (self.wide, True)):
            quantizer.prepare_obs_or_fq_callback(model, changed := dict(observers))
            observers.update(
                {s: x for s, x in changed.items() if (WIDENED in op_of(s).meta) == is_wide}
            )
