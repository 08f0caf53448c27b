"""`MixedQuantizer`: one quantizer's annotations on some ops, and another's on the rest.

Each of the two annotates the whole graph in turn. Every op then keeps the metadata of one run:

    narrow    x -8-> linear -8-> gelu -8-> linear
    wide      x -16-> linear -16-> gelu -16-> linear
    mixed     x -8-> linear -8-16-> gelu -16-8-> linear      with widen=["gelu"]

A tensor on the border is quantized once for each side.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import torch
from torch.fx import GraphModule, Node

from .compat.names import (
    Q_ANNOTATION_KEY,
    FixedQParamsQuantizationSpec,
    QuantizationAnnotation,
    QuantizationSpec,
    Quantizer,
)
from .graph.index import GraphIndex
from .observing.copying import metadata_of
from .observing.keep_float import WIDENED, write_annotations
from .observing.observers import ObserverBySite
from .options import as_patterns
from .problems import AnnotationError
from .sharing import floating
from .sharing.annotations import SpecBySite, checked_specs, is_annotated
from .sharing.layout import LAYOUT_KEY, Layout
from .sharing.patterns import OpIndex
from .sharing.resolution import Resolution, resolve
from .sites import Edge, op_of, tensor_of

NARROW_IO = "!io"  # Among `widen`, it keeps the narrow types of the inputs and the outputs.
Metadata: TypeAlias = dict[Node, dict[str, object]]


def with_their_tensors(ops: set[Node], edges: Iterable[Edge]) -> set[Node]:
    """Extend the widened ops to the tensors that only they read, and to the output."""
    # An input has the width of its readers, and the model's output that of what it returns.
    readers = defaultdict(set)
    returned = defaultdict(set)
    for tensor, user in edges:
        if not tensor.all_input_nodes and tensor.op != "call_function":
            readers[tensor].add(user)
        if user.op == "output":
            returned[user].add(tensor)
    ops = ops | {tensor for tensor, users in readers.items() if users <= ops}
    return ops | {output for output, tensors in returned.items() if not ops.isdisjoint(tensors)}


def _narrow_borders(narrow: SpecBySite, wide: SpecBySite, widened: set[Node]) -> SpecBySite:
    """Return the specs of `narrow` for the inputs and outputs whose type widening would change."""
    borders: SpecBySite = {}
    for site, spec in narrow.items():
        if not isinstance(spec, QuantizationSpec | FixedQParamsQuantizationSpec) or spec.is_dynamic:
            continue
        if op_of(site) in widened and getattr(wide.get(site), "dtype", spec.dtype) != spec.dtype:
            tensor = tensor_of(site)
            if tensor.op == "placeholder":
                borders[tensor] = spec
            elif site is tensor or op_of(site).op == "output":
                borders |= {(tensor, user): spec for user in tensor.users if user.op == "output"}
    return borders


def _specs_on(resolution: Resolution, others: set[Node]) -> SpecBySite:
    """Return one quantizer's specs without those on the `others`, and with no reference to them."""
    specs = floating.without_ops(resolution, others)
    # A derived spec whose sources are all on the other side can go on deriving from them.
    specs = resolution.derived | specs
    return {x: specs[x] for x in resolution.specs if x in specs and op_of(x) not in others}


def _snapshot(model: GraphModule) -> Metadata:
    return {node: metadata_of(node.meta) for node in model.graph.nodes}


class MixedQuantizer(Quantizer):
    """Quantizes some ops as one quantizer does, and all others as another does.

    The usual use is 16-bit activations for a few sensitive ops of an int8 model. Only the graph
    passes of `narrow` run, so the two should be for the same backend.

    Args:
        narrow: The quantizer for most ops, usually the one with fewer bits.
        wide: The quantizer for the ops that match `widen`, with the rest of their fused kernels.
        widen: Node names, module paths or addresses, with globs. The entry "!io" keeps the model's
            inputs and outputs in the types that `narrow` gives them.

    Raises:
        TypeError: If an entry of `widen` is no string.
        AnnotationError: In prepare, if an entry matches nothing, or if one of the two quantizers
            adds ops while it annotates.

    Example::

        quantizer = MixedQuantizer(int8_quantizer, int16_quantizer, widen=["encoder.*.norm"])
        prepared = prepare_pt2e(exported, quantizer)
    """

    def __init__(self, narrow: Quantizer, wide: Quantizer, *, widen: Sequence[str]) -> None:
        super().__init__()
        self.narrow = narrow
        self.wide = wide
        self.widen = as_patterns("widen", widen)
        self._bodies = weakref.WeakSet[torch.nn.Module]()  # of the last model, which has matched
        self._is_body = False
        self._layout: Layout | None = None
        self.keeps_io = False  # whether "!io" has changed anything

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        self._is_body = model in self._bodies
        self._layout = model.meta.get(LAYOUT_KEY)  # The passes may give a new module without it.
        return self.narrow.transform_for_annotation(model)

    def annotate(self, model: GraphModule) -> GraphModule:
        names = OpIndex(model)
        patterns = [x for x in self.widen if x != NARROW_IO]
        if not self._is_body:
            names.require("widen", patterns)
            self._bodies = weakref.WeakSet(x for x in model.modules() if x is not model)
        chosen = names.ops(patterns)
        of_wide, wide_meta, of_narrow = self._annotate_twice(model)
        nodes = list(model.graph.nodes)
        index = GraphIndex(model)
        layout = self._layout or model.meta.get(LAYOUT_KEY) or Layout()
        self._layout = None
        kernels = layout.wide_ops(index, chosen, of_narrow.specs, of_wide.specs)
        widened = with_their_tensors(kernels, index.edges())
        borders: SpecBySite = {}
        if NARROW_IO in self.widen and not self._is_body:
            borders = _narrow_borders(of_narrow.specs, of_wide.specs, widened)
            self.keeps_io |= bool(borders)
        widened -= set(map(op_of, borders))
        # Each op keeps the specs of its own quantizer. No shared spec may cross the border.
        specs = _specs_on(of_narrow, widened) | _specs_on(of_wide, set(nodes) - widened)
        for site, spec in borders.items():
            op_of(site).meta.setdefault(Q_ANNOTATION_KEY, QuantizationAnnotation(_annotated=True))
            specs[site] = specs.get(site) or spec
        for node in widened.intersection(nodes):
            node.meta = wide_meta[node] | {WIDENED: True}
        write_annotations(nodes, specs, set())
        return model

    def _annotate_twice(self, model: GraphModule) -> tuple[Resolution, Metadata, Resolution]:
        """Let each quantizer annotate the graph, and leave the annotations of `narrow` on it.

        Return the specs of `wide`, its metadata, and the specs of `narrow`. If a
        quantizer adds a tensor or removes dead code while it annotates, both start again, so that
        they see the same graph.
        """
        may_add_tensors = True  # Qualcomm's for QAT gives a conv a bias of zeros, but only once.
        while True:
            before = _snapshot(model)
            runs: list[tuple[Resolution, Metadata]] = []
            for quantizer in (self.wide, self.narrow):
                quantizer.annotate(model)
                added = (after := _snapshot(model)).keys() - before.keys()
                if any(node.op != "get_attr" or not may_add_tensors for node in added):
                    raise AnnotationError(
                        "A quantizer in this MixedQuantizer changed the graph by adding ops while "
                        "it annotated, so the other cannot annotate the same graph. Have it do "
                        "that in transform_for_annotation."
                    )
                if after.keys() == before.keys():
                    runs.append((resolve(checked_specs(model)), after))
                if len(runs) == 2:
                    (of_wide, wide_meta), (of_narrow, _) = runs
                    return of_wide, wide_meta, of_narrow
                for node in after:
                    node.meta = metadata_of(before.get(node, node.meta))
                for node in added:
                    node.meta.pop(Q_ANNOTATION_KEY, None)
                if added:
                    may_add_tensors = False
                    break

    def validate(self, model: GraphModule) -> None:
        """Let each quantizer check the graph, with only its own annotations on it."""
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
        """Show all observers to each quantizer, and keep its changes to those of its own ops."""
        for quantizer, is_wide in ((self.narrow, False), (self.wide, True)):
            quantizer.prepare_obs_or_fq_callback(model, changed := dict(observers))
            observers.update(
                {s: x for s, x in changed.items() if (WIDENED in op_of(s).meta) == is_wide}
            )
