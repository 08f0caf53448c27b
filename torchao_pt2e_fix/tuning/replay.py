"""Run a quantizer once, and give each later trial a copy of what it did.

Most quantizers take longer to annotate a graph than all our steps together, and a recipe changes
nothing that they see.
"""

from __future__ import annotations

import copy
import warnings

from torch.fx import GraphModule, Node

from ..compat.fx import copy_graph
from ..compat.names import Q_ANNOTATION_KEY, Quantizer
from ..graph.ops import graphs_of, nodes_in
from ..graph.storages import find_storages
from ..mixing import copy_metadata
from ..sharing.annotations import read_specs, references

Memo = dict[int, object]  # as `copy.deepcopy` keeps it: each copy by the id of its original


def _transfer_metadata(source: GraphModule, twins: dict[Node, Node], memo: Memo) -> None:
    """Give each twin its node's metadata, with annotations that name the twins."""
    memo |= {id(node): twin for node, twin in twins.items()}
    for site, spec in read_specs(source).items():
        for node in nodes_in([site, list(references(spec))]):
            memo.setdefault(id(node), node)  # One that a pass has erased is not to be copied.
    for node, twin in twins.items():
        twin.meta = dict(node.meta)
        for key in node.meta.keys() & {Q_ANNOTATION_KEY, "custom"}:
            twin.meta[key] = copy.deepcopy(node.meta[key], memo)


def copy_of(model: GraphModule, shares_weights: bool = False) -> GraphModule:
    """Unlike a deep copy, it shares no annotation and no `meta["custom"]` with `model`."""
    memo: Memo = {id(x): x for x in model.parameters()} if shares_weights else {}
    for graph in graphs_of(model):
        twins: dict[Node, Node] = {}
        memo[id(graph.graph)] = copy_graph(graph.graph, twins)
        _transfer_metadata(graph, twins, memo)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # of torch's, on its own calling convention
        return copy.deepcopy(model, memo)


def can_replay(model: GraphModule, quantizer: Quantizer) -> bool:
    """Not if `prepare` goes back to the quantizer: for a subgraph, a write or the observers."""
    callback = getattr(type(quantizer), "prepare_obs_or_fq_callback", None)
    if callback is not Quantizer.prepare_obs_or_fq_callback or len(graphs_of(model)) > 1:
        return False
    return not any(storage.matters for storage in find_storages(model))


class ReplayingQuantizer(Quantizer):
    """Stands for `unused` in all trials of one model. That one never runs, but copies of it do."""

    def __init__(self, unused: Quantizer) -> None:
        super().__init__()
        self.unused = unused
        self.annotated: GraphModule | None = None
        self._metadata_before: dict[str, dict[str, object]] = {}  # by node name
        self._to_annotate: Quantizer | None = None  # the copy that has transformed the model
        self._to_validate: Quantizer | None = None

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        if self.annotated is None:
            self._to_annotate = copy.deepcopy(self.unused)
            return self._to_annotate.transform_for_annotation(model)
        model = copy_of(self.annotated, shares_weights=True)
        for node in model.graph.nodes:
            node.meta = copy_metadata(self._metadata_before.get(node.name, node.meta))
        return model

    def annotate(self, model: GraphModule) -> GraphModule:
        names = [node.name for node in model.graph.nodes]
        if self.annotated and names == [node.name for node in self.annotated.graph.nodes]:
            twins = dict(zip(self.annotated.graph.nodes, model.graph.nodes, strict=True))
            _transfer_metadata(self.annotated, twins, {id(self.annotated.graph): model.graph})
            return model
        self._metadata_before = {node.name: copy_metadata(node.meta) for node in model.graph.nodes}
        self._to_validate = self._to_annotate or copy.deepcopy(self.unused)
        self._to_annotate = None
        self._to_validate.annotate(model)
        self.annotated = copy_of(model, shares_weights=True)
        return model

    def validate(self, model: GraphModule) -> None:
        quantizer, self._to_validate = self._to_validate, None
        if quantizer is not None:
            quantizer.validate(model)
