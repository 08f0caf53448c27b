"""Run a quantizer once, and give each later trial a copy of what it did.

Most quantizers take longer to annotate a graph than all our steps together, and a recipe changes
nothing that they see.
"""

import copy

from torch.fx import GraphModule

from ..compat.names import Quantizer
from ..graph.ops import graphs_of
from ..graph.storages import find_storages
from ..observing.copying import copy_metadata, copy_model, metadata_of


def can_replay(model: GraphModule, quantizer: Quantizer) -> bool:
    """Whether one run of the quantizer can serve all trials.

    It cannot if `prepare` goes back to the quantizer: for a subgraph, a write or the observers.
    """
    callback = getattr(type(quantizer), "prepare_obs_or_fq_callback", None)
    if callback is not Quantizer.prepare_obs_or_fq_callback or len(graphs_of(model)) > 1:
        return False
    return not any(storage.matters for storage in find_storages(model))


class ReplayingQuantizer(Quantizer):
    """Runs a copy of the quantizer `unused` once, and repeats its result in later trials."""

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
        model = copy_model(self.annotated, shares_weights=True)
        for node in model.graph.nodes:
            node.meta = metadata_of(self._metadata_before.get(node.name, node.meta))
        return model

    def annotate(self, model: GraphModule) -> GraphModule:
        names = [node.name for node in model.graph.nodes]
        if self.annotated and names == [node.name for node in self.annotated.graph.nodes]:
            copy_metadata(self.annotated.graph, model.graph, {})
            return model
        self._metadata_before = {node.name: metadata_of(node.meta) for node in model.graph.nodes}
        self._to_validate = self._to_annotate or copy.deepcopy(self.unused)
        self._to_annotate = None
        self._to_validate.annotate(model)
        self.annotated = copy_model(model, shares_weights=True)
        return model

    def validate(self, model: GraphModule) -> None:
        quantizer = self._to_validate
        self._to_validate = None
        if quantizer is not None:
            quantizer.validate(model)
