"""Convert with the scales that QAT trained, where the observers would give quite other ones.

A fused fake quantize computes its scale in its kernel, but convert asks its observer, which has
another formula and no scale below `eps`. At 8 bits that is as if each value were rounded afresh,
which any QAT model bears, and we stay with stock. With fewer bits it can undo the training.
"""

import copy

import torch
from torch.fx import GraphModule

from ..compat.names import pt2e
from ..compat.observers import behaves_as_torchaos, override_qparams
from ..graph.index import GraphIndex
from ..observing.statistics import calibrated_range, inner, limits_of, rounded
from ..problems import Problem

_PROBES = 101  # evenly spread over each channel's range
_MESSAGE = (
    "Training gave this symmetric tensor another zero point than convert may use, because {}. So "
    "convert quantizes it afresh. Train with FakeQuantize in the place of "
    "FusedMovingAvgObsFakeQuantize in this spec."
)
_ONE_SIGN = "all the values of a channel have one sign"
_UNSIGNED = "the two take different integers for the middle of an unsigned range"

QParams = tuple[torch.Tensor, torch.Tensor]  # the scale and the zero point


def _has_trained_scale(module: torch.nn.Module) -> bool:
    """Whether it is a fake quantize that is enabled, and that stores a scale for each range."""
    if not isinstance(module, pt2e.FakeQuantize) or not behaves_as_torchaos(module):
        return False
    if module.is_dynamic or not calibrated_range(module) or not module.fake_quant_enabled:
        return False
    # Otherwise it has never run, or has a scale for each block.
    return module.scale.numel() == inner(module).min_val.numel()


def _is_up_to_date(module: pt2e.FakeQuantize) -> bool:
    """Whether the stored scale belongs to the present range.

    A fused kernel that runs while it is disabled moves its range, but leaves its scale behind.
    """
    # Run a copy once with its observer off. If that changes the scale, the stored one was stale.
    trial = copy.deepcopy(module)
    trial.disable_observer()
    shape = [1] * (abs(module.ch_axis) + 2)
    shape[module.ch_axis] = module.scale.numel()
    trial(module.scale.new_zeros(shape))
    return torch.equal(trial.scale, module.scale)


def _are_far_apart(module: pt2e.FakeQuantize, first: QParams, second: QParams) -> bool:
    """Whether the two roundings lie, on average, over one step of an int8 apart."""
    observer = inner(module)
    low, high = (x.detach().reshape(-1, 1).float() for x in (observer.min_val, observer.max_val))
    values = low + (high - low) * torch.linspace(0, 1, _PROBES, device=low.device)
    results = [
        rounded(values, scale.view(-1, 1).to(low), zero.view(-1, 1).to(low), limits_of(module))
        for scale, zero in (first, second)
    ]
    step = values.abs().amax(1) / torch.iinfo(torch.int8).max
    return bool((results[0] - results[1]).square().mean() > step.square().mean())


def _keep_trained_scale(module: pt2e.FakeQuantize) -> bool:
    """Make convert use the trained scale if it is far from the observer's.

    Return whether convert will then quantize as training did, or else has no scale to keep.
    """
    scale, zero = module.calculate_qparams()
    trained = module.scale.to(scale).view_as(scale), module.zero_point.to(zero).view_as(zero)
    if not _are_far_apart(module, trained, (scale, zero)) or not _is_up_to_date(module):
        return True
    # Backends fix the zero point of a symmetric spec, so a channel whose trained one differs keeps
    # the observer's.
    can_ship = trained[1] == zero if "symmetric" in str(module.qscheme) else scale > 0
    kept = trained[0].where(can_ship, scale), trained[1].where(can_ship, zero)
    override_qparams(module, *kept)
    return not _are_far_apart(module, trained, kept)


def keep_trained_scales(model: GraphModule) -> list[Problem]:
    """Keep each fake quantize's trained scale, and return the tensors for which that fails."""
    if not any(isinstance(module, pt2e.FakeQuantize) for module in model.children()):
        return []
    index = GraphIndex(model)
    problems = []
    first_calls = {module: node for node, module in reversed(index.observer_at.items())}
    for module, node in first_calls.items():
        if _has_trained_scale(module) and not _keep_trained_scale(module):
            tensor = index.tensor(node)
            site = (tensor, min(node.users)) if tensor.op == "get_attr" and node.users else tensor
            has_both_signs = (inner(module).min_val < 0) & (inner(module).max_val > 0)
            cause = _UNSIGNED if has_both_signs.all() or limits_of(module)[0] >= 0 else _ONE_SIGN
            problems.append(Problem.at("scale-changed", _MESSAGE.format(cause), site))
    return problems[::-1]
