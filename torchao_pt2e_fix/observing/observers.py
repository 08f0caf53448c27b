"""Make the observer or the fake quantize for each group, from its spec.

Another library may have put helpers into stock's `prepare` module, to make observers for spec
classes of its own. Those are honoured.
"""

import copy
import dataclasses
import graphlib
from collections.abc import Hashable
from typing import TypeAlias

import torch

from ..compat.flow import replaced_helpers
from ..compat.names import (
    IMMUTABLE,
    DerivedQuantizationSpec,
    FixedQParamsQuantizationSpec,
    QuantizationSpec,
    pt2e,
)
from ..problems import AnnotationError, Problem
from ..sharing.annotations import Spec, sources, unwrap
from ..sharing.groups import Grouping
from ..sites import EdgeOrNode, describe, describe_cycle

Observer: TypeAlias = torch.nn.Module | None
ObserverBySite: TypeAlias = dict[EdgeOrNode, Observer]

PER_CHANNEL = (
    torch.per_channel_affine,
    torch.per_channel_symmetric,
    torch.per_channel_affine_float_qparams,
)
_MAP = "_get_obs_or_fq_map"
_CREATE = "_create_obs_or_fq_from_qspec"


def _arguments(spec: QuantizationSpec | FixedQParamsQuantizationSpec) -> dict[str, object]:
    """Return a copy of each field of the spec but its constructor.

    The constructor is called as it is, as in stock, since a quantizer may bind the live graph to
    it.
    """
    names = [field.name for field in dataclasses.fields(spec)]
    fields = {name: getattr(spec, name) for name in names if name != "observer_or_fake_quant_ctr"}
    return {k: v if isinstance(v, IMMUTABLE) else copy.deepcopy(v) for k, v in fields.items()}


def _named_per_channel(constructor: object) -> bool:
    return "PerChannel" in getattr(unwrap(constructor)[0], "__name__", "")


def _sets_axis(constructor: object) -> bool:
    keywords = unwrap(constructor)[1]
    inner = unwrap(keywords.get("observer"))[1]
    return "ch_axis" in {**keywords, **inner, **getattr(constructor, "callable_args", {})}


def stock_drops_axis(spec: Spec) -> bool:
    """Whether the spec has a channel axis that stock never hands to the constructor."""
    return (
        isinstance(spec, QuantizationSpec)
        and spec.ch_axis is not None
        and spec.qscheme in PER_CHANNEL
        and not _named_per_channel(spec.observer_or_fake_quant_ctr)
    )


def axis_is_ours_to_set(spec: QuantizationSpec) -> bool:
    return stock_drops_axis(spec) and not _sets_axis(spec.observer_or_fake_quant_ctr)


def _create_plain(spec: QuantizationSpec) -> torch.nn.Module:
    """Make the observer of a `QuantizationSpec` as stock does, but with the spec's own axis."""
    arguments = _arguments(spec)
    constructor = spec.observer_or_fake_quant_ctr
    if isinstance(unwrap(constructor)[0], torch.nn.Module):
        raise TypeError(
            "observer_or_fake_quant_ctr is an instance, whose settings would be lost. Pass its "
            "class, with any settings in with_args(...)"
        )
    if not _named_per_channel(constructor):
        del arguments["ch_axis"]
    observer = constructor.with_args(**arguments)()
    if not axis_is_ours_to_set(spec) or getattr(observer, "ch_axis", spec.ch_axis) == spec.ch_axis:
        return observer
    if isinstance(observer, pt2e.FusedMovingAvgObsFakeQuantize):
        # The fused kernel knows only axis 0. Its base class has the same arguments and state.
        if type(observer) is not pt2e.FusedMovingAvgObsFakeQuantize:
            return observer
        constructor = pt2e.FakeQuantize.with_args(**unwrap(constructor)[1])
    try:
        return constructor.with_args(**arguments, ch_axis=spec.ch_axis)()
    except TypeError:
        return observer  # The class fixes its own axis. A warning says so.


def create_observer(spec: Spec, of_sources: ObserverBySite, is_qat: bool) -> Observer:
    """The observer for a spec that is not shared. `of_sources` serves derived specs."""
    if spec is None:
        return None
    if isinstance(spec, DerivedQuantizationSpec):
        names = ("dtype", "derive_qparams_fn", "quant_min", "quant_max", "qscheme", "ch_axis")
        return pt2e.DerivedObserverOrFakeQuantize(
            obs_or_fqs=list(map(of_sources.__getitem__, spec.derived_from)),
            **{name: getattr(spec, name) for name in names},
        )
    if isinstance(spec, FixedQParamsQuantizationSpec):
        fixed = pt2e.FixedQParamsObserver.with_args(**_arguments(spec))
        return pt2e.FixedQParamsFakeQuantize(observer=fixed) if is_qat else fixed()
    if not isinstance(spec, QuantizationSpec):
        raise TypeError(f"torchao has no observer for a {type(spec).__name__}")
    return _create_plain(spec)


def creation_order(grouping: Grouping) -> list[int]:
    """Return the groups in an order in which each derived one comes after its sources."""
    # A spec stands between its groups and its sources, so that n of each make 2n arcs.
    needs: dict[Hashable, list[Hashable]] = {}
    for group in grouping.owners:
        if sites := sources(spec := grouping.spec(group)):
            needs[group] = [hub := ("spec", id(spec))]
            if hub not in needs:
                needs[hub] = [grouping.group_of[site] for site in sites]
    try:
        order = list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        cycle = [grouping.owners[g] for g in reversed(error.args[1][1:]) if isinstance(g, int)]
        raise AnnotationError(
            "A derived spec depends on itself. Each site here needs the observer of "
            f"the next:{describe_cycle(cycle)}Derive one from sites outside these groups."
        ) from None
    plain = [group for group in grouping.owners if group not in needs]
    return plain + [group for group in order if isinstance(group, int) and group in needs]


def observers_one_by_one(grouping: Grouping, is_qat: bool) -> ObserverBySite:
    """Make one observer for each group. If a constructor fails, the error names its site."""
    create = replaced_helpers().get(_CREATE, create_observer)
    made: dict[int, Observer] = {}
    of_sources: ObserverBySite = {}
    served: set[int] = set()  # the specs whose sources are in `of_sources`
    for group in creation_order(grouping):
        spec = grouping.spec(group)
        if id(spec) not in served:
            served.add(id(spec))
            of_sources |= {site: made[grouping.group_of[site]] for site in sources(spec)}
        try:
            made[group] = create(spec, of_sources, is_qat)
        except (TypeError, ValueError, AttributeError, AssertionError, RuntimeError) as error:
            raise AnnotationError(
                f"No observer can be made for {describe(grouping.owners[group])}: {error!r}. "
                f"Give it a spec whose fields suit its observer class. The spec is {spec!r}."
            ) from error
    return {site: made[grouping.group_of[site]] for site in grouping.resolution.written}


def makes_own_observers() -> bool:
    return not replaced_helpers().keys().isdisjoint((_MAP, _CREATE))


def observers_for(grouping: Grouping, is_qat: bool) -> ObserverBySite:
    """Each site's observer, made by the other library if there is one."""
    replaced = replaced_helpers()
    if ignored := [f"{name}: {f!r}" for name, f in replaced.items() if name not in (_MAP, _CREATE)]:
        message = (
            "Another library has replaced a helper of torchao's prepare that torchao_pt2e_fix "
            "does not call. Use torchao's own prepare if you need what it does."
        )
        Problem("helper-ignored", "\n  ".join([message, *ignored])).warn()
    if _MAP not in replaced:
        return observers_one_by_one(grouping, is_qat)
    # Such a function makes a group's observer from its first site, which need not be the owner.
    specs = dict(grouping.resolution.written)
    first_sites = {group: site for site, group in reversed(grouping.group_of.items())}
    specs |= {site: grouping.spec(group) for group, site in first_sites.items()}
    return replaced[_MAP](grouping.group_of, specs, is_qat)
