"""Notice QAT in which nothing is rounded."""

from __future__ import annotations

from torch.fx import GraphModule

from ..compat.names import QuantizationSpec, pt2e
from ..problems import Problem
from ..sharing.annotations import distinct, read_specs
from ..sharing.specs import unwrap
from ..sites import op_of

_MESSAGE = (
    "prepare_qat_pt2e got a quantizer that asks for observers and no fake quantize, so training "
    "will see no rounding. Configure it for QAT, as with is_qat=True, or use prepare_pt2e."
)


def find_lack_of_rounding(model: GraphModule) -> list[Problem]:
    """A spec with a fixed or a derived scale names no observer, so it tells nothing."""
    classes = {
        site: unwrap(spec.observer_or_fake_quant_ctr)[0]
        for site, spec in distinct(read_specs(model))
        if isinstance(spec, QuantizationSpec)
    }
    only_observe = (
        isinstance(x, type) and issubclass(x, pt2e.ObserverBase) for x in classes.values()
    )
    if not classes or not all(only_observe):
        return []
    return [Problem.at("no-rounding", _MESSAGE, op_of(next(iter(classes))))]
