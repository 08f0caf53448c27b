"""What we know of ExecuTorch's backends, and how to tell them apart without importing them.

Lowering may delete a clip that is fused with the op before it, and leave the clipping to the
integer result, which saturates. That works only if the range ends where the clip does.
XNNPACK and Samsung keep the bounds with the fused op, and Qualcomm keeps the clip. Vulkan's fusion
drops the relu after a quantized add, as in `cat([(a + b).relu(), c * d])`. There is no rule for
that here: `explain(lower=...)` finds such faults by measuring.
"""

from typing import NamedTuple

from torch.fx import GraphModule, Node

from .names import Quantizer

_ARMS_MARK = "_arm_annotation_info"  # in `meta["custom"]`


class Backend(NamedTuple):
    """What one backend needs of us. The defaults describe one that needs nothing."""

    quantizer: str = ""  # the name of the class that its quantizers derive from, or hold
    deleted_clips: tuple[str, ...] = ()
    only_from_zero: bool = False  # It deletes only a clip from zero, and checks the upper bound.
    keeps_clips_after: tuple[str, ...] = ()  # Behind these ops, a clip is safe with any range.
    saturates_at_quant_min: bool = False  # and not only at the least integer of the dtype
    fails_on_guards: bool = False  # Its passes raise on the node that checks the inputs' shapes.
    needs_integer_bias: bool = False  # It leaves a conv with a float bias out of its delegate.
    supports_qat: bool = True
    supports_dynamic: bool = False
    quantizes_by_row: bool = False  # Its runtime gives each row of a dynamic input its own scale.
    export_advice: str = ""  # what its quantizer needs of an export, to annotate the layers


ARM = Backend(
    "TOSAQuantizer",
    ("relu", "hardtanh"),
    only_from_zero=True,
    fails_on_guards=True,
    needs_integer_bias=True,
)
CORTEX_M = Backend(
    "CortexMQuantizer",
    ("relu", "hardtanh", "hardsigmoid", "clamp"),
    keeps_clips_after=("max_pool2d",),
    saturates_at_quant_min=True,
    fails_on_guards=True,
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
BACKENDS = {backend.quantizer: backend for backend in (ARM, CORTEX_M, CADENCE, XNNPACK, X86)}


def backend_of(quantizer: object) -> Backend | None:
    """Find the backend of a quantizer, or of one that it holds, as a `MixedQuantizer` does."""
    # They are told apart by identity, because any two of Cadence's compare equal.
    found, seen = [quantizer], {id(quantizer)}
    for each in found:
        for kind in type(each).mro():
            if kind.__name__ in BACKENDS:
                return BACKENDS[kind.__name__]
        for value in getattr(each, "__dict__", {}).values():
            parts = value if isinstance(value, list | tuple) else [value]
            found += [x for x in parts if isinstance(x, Quantizer) and id(x) not in seen]
            seen.update(map(id, parts))
    return None


def backend_by_marks(model: GraphModule) -> Backend:
    """Tell the backend from the graph alone. Only Arm's quantizers leave a mark on it."""
    marks = (node.meta.get("custom", ()) for node in model.graph.nodes)
    return ARM if any(_ARMS_MARK in mark for mark in marks) else Backend()


def mark_as_float(node: Node) -> None:
    """Clear Arm's mark of a quantized op, so that lowering leaves the op in float.

    Arm's and Cortex-M's passes take the quantize ops around a marked op into that op.
    """
    if (mark := node.meta.get("custom", {}).get(_ARMS_MARK)) is not None:
        node.meta["custom"] = {**node.meta["custom"], _ARMS_MARK: type(mark)(quantized=False)}
