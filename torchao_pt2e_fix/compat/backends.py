"""What we know of ExecuTorch's backends, and how to tell them apart without importing them.

Lowering may delete a clip that is fused with the op before it, and leave the clipping to the
integer result, which saturates. That works only if the range ends where the clip does.
XNNPACK and Samsung keep the bounds with the fused op, and Qualcomm keeps the clip. Vulkan's fusion
drops the relu after a quantized add, as in `cat([(a + b).relu(), c * d])`. There is no rule for
that here: `explain(lower=...)` finds such faults by measuring.
"""

import sys
from typing import NamedTuple

from torch.fx import GraphModule, Node

from .names import Q_ANNOTATION_KEY, Quantizer
from .tensors import tree_leaves

_ARMS_MARK = "_arm_annotation_info"  # in `meta["custom"]`
_CORTEX_M_SPECS = "executorch.backends.cortex_m.quantizer.quantization_configs"


class Backend(NamedTuple):
    """What one backend needs of us. The defaults describe one that needs nothing."""

    quantizer: str = ""  # the name of the class that its quantizers derive from, or hold
    deleted_clips: tuple[str, ...] = ()
    only_from_zero: bool = False  # It deletes only a clip from zero, and checks the upper bound.
    keeps_clips_after: tuple[str, ...] = ()  # Behind these ops, a clip is safe with any range.
    saturates_at_quant_min: bool = False  # and not only at the least integer of the dtype
    fails_on_guards: bool = False  # Its passes raise on the node that checks the inputs' shapes.
    needs_integer_bias: bool = False  # It leaves a conv with a float bias out of its delegate.
    needs_channels_last: bool = False  # It leaves any other conv in float.
    lacks_rms_norm: bool = False  # It delegates such a norm only if that is written out.
    supports_qat: bool = True
    supports_dynamic: bool = False
    has_16_bits: bool = False  # It has a config for 16-bit activations.
    quantizes_by_row: bool = False  # Its runtime gives each row of a dynamic input its own scale.
    export_advice: str = ""  # what its quantizer needs of an export, to annotate the layers


ARM = Backend(
    "TOSAQuantizer",
    ("relu", "hardtanh"),
    only_from_zero=True,
    fails_on_guards=True,
    needs_integer_bias=True,
    lacks_rms_norm=True,
    has_16_bits=True,
)
CORTEX_M = Backend(
    "CortexMQuantizer",
    ("relu", "hardtanh", "hardsigmoid", "clamp"),
    keeps_clips_after=("max_pool2d",),
    saturates_at_quant_min=True,
    fails_on_guards=True,
    needs_channels_last=True,
    supports_qat=False,
    export_advice="Cortex-M quantizes a conv only if its input is channels-last, so export with "
    "inputs from x.to(memory_format=torch.channels_last).",
)
CADENCE = Backend(
    "CadenceAtenQuantizer",
    ("relu",),
    keeps_clips_after=("add",),
    export_advice="Cadence finds its patterns only in a strict export, so pass strict=True to "
    "torch.export.export.",
)
XNNPACK = Backend("XNNPACKQuantizer", supports_dynamic=True, quantizes_by_row=True)
X86 = Backend("X86InductorQuantizer", supports_dynamic=True)
QUALCOMM = Backend("QnnQuantizer", has_16_bits=True)
BACKENDS = {x.quantizer: x for x in (ARM, CORTEX_M, CADENCE, XNNPACK, X86, QUALCOMM)}


def backend_of(quantizer: object) -> Backend | None:
    """Find the backend of a quantizer, or of one that it holds, as a `MixedQuantizer` does."""
    # They are told apart by identity, because any two of Cadence's compare equal.
    found = [quantizer]
    seen = {id(quantizer)}
    for each in found:
        for kind in type(each).mro():
            if kind.__name__ in BACKENDS:
                return BACKENDS[kind.__name__]
        for value in getattr(each, "__dict__", {}).values():
            parts = tree_leaves(value)  # It may be a list or a dict of them.
            found += [x for x in parts if isinstance(x, Quantizer) and id(x) not in seen]
            seen.update(map(id, parts))
    return None


def backend_by_marks(model: GraphModule) -> Backend:
    """Tell the backend from an annotated graph, for a quantizer that hides what it holds.

    Only Arm's quantizers leave a mark, and Cortex-M's, which is built from their parts. The latter
    takes its specs from a module of its own.
    """
    if not any(_ARMS_MARK in node.meta.get("custom", ()) for node in model.graph.nodes):
        return Backend()
    of_cortex_m = set(map(id, getattr(sys.modules.get(_CORTEX_M_SPECS), "__dict__", {}).values()))
    for node in model.graph.nodes:
        if annotation := node.meta.get(Q_ANNOTATION_KEY):
            specs = [*annotation.input_qspec_map.values(), annotation.output_qspec]
            if any(spec and id(spec) in of_cortex_m for spec in specs):
                return CORTEX_M
    return ARM


def mark_as_float(node: Node) -> None:
    """Clear Arm's mark of a quantized op, so that lowering leaves the op in float.

    Arm's and Cortex-M's passes take the quantize ops around a marked op into that op.
    """
    if (mark := node.meta.get("custom", {}).get(_ARMS_MARK)) is not None:
        node.meta["custom"] = {**node.meta["custom"], _ARMS_MARK: type(mark)(quantized=False)}
