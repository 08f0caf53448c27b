"""Refuse now what could only fail later, in calibration or in the converted model.

A doubtful spec with which the model would still run gets a warning instead.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.fx import Node

from ..compat.names import FixedQParamsQuantizationSpec, pt2e
from ..compat.observers import behaves_as_torchaos, integer_limits
from ..graph.index import GraphIndex
from ..graph.ops import is_size, nodes_in
from ..problems import Problem, RefusedError
from ..sharing.annotations import Spec, is_annotated
from ..sharing.groups import Grouping
from ..sites import EdgeOrNode, describe, site_name, tensor_of
from .observers import PER_CHANNEL, Observer
from .statistics import inner


def check_keywords(nodes: list[Node], kept_float: set[Node]) -> None:
    """Refuse a tensor that an annotated op takes by keyword: it would stay in float."""
    for node in nodes:
        if not node.kwargs or not is_annotated(node) or node in kept_float:
            continue
        for keyword, value in node.kwargs.items():
            for producer in nodes_in(value):
                if not is_size(producer.meta.get("val")):
                    raise RefusedError(
                        f"{describe(node)} is annotated and takes the tensor {producer.name} as "
                        f"the keyword argument '{keyword}', where it cannot be observed. Pass it "
                        "by position, or leave this op unannotated."
                    )


def _doubtful_spec(site: EdgeOrNode, problem: str, is_fatal: bool) -> Problem:
    """Describe a doubtful spec. It `is_fatal` if calibration or the model is certain to fail."""
    return Problem.at("doubtful-spec", f"This spec {problem}", site, is_fatal=is_fatal)


def _range_problem(holder: Spec | torch.nn.Module) -> str | None:
    """Describe how a spec's or an observer's integer range exceeds its dtype, if it does."""
    low, high = (getattr(holder, name, None) for name in ("quant_min", "quant_max"))
    limits = integer_limits(dtype := getattr(holder, "dtype", None))
    if limits and isinstance(low, int) and isinstance(high, int):
        if low < limits[0] or high > limits[1]:
            return (
                f"has the range {low} to {high}, outside the {limits[0]} to {limits[1]} of "
                f"{dtype}. Bring quant_min and quant_max within that, or choose another dtype."
            )
    return None


def _shape(site: EdgeOrNode) -> torch.Size | None:
    value = tensor_of(site).meta.get("val")
    return value.shape if isinstance(value, torch.Tensor) else None


class _SpecChecker:
    def __init__(
        self, grouping: Grouping, observers: Mapping[EdgeOrNode, Observer], index: GraphIndex
    ) -> None:
        self.observers = observers
        self.index = index
        self.specs = grouping.resolution.specs
        self.distinct = grouping.resolution.distinct_specs

    def _in_effect(self, site: EdgeOrNode) -> Any:
        """The observer that will run at `site`, if there is one and we know how it behaves."""
        if isinstance(site, tuple):
            writes = self.index.writes
            runs = site[1] in site[0].users and site[0] not in self.index.not_tensors
            runs = runs and site not in writes.direct and site not in writes.skipped
        else:
            runs = site in self.index.observable
        observer = self.observers.get(site)
        if runs and observer is not None and behaves_as_torchaos(observer):
            return inner(observer)
        return None

    def ranges_and_scales(self) -> Iterator[Problem]:
        outside = {id(spec): text for spec in self.distinct if (text := _range_problem(spec))}
        for site, spec in self.specs.items():
            problem = outside.get(id(spec))
            # An observer that converts by its own code, as OpenVINO's does, ignores the range.
            if problem and not hasattr(self.observers.get(site), "convert"):
                yield _doubtful_spec(site, problem, bool(_range_problem(self._in_effect(site))))
            if isinstance(spec, FixedQParamsQuantizationSpec) and not spec.scale > 0:
                # A negative scale mirrors the grid, and runs. Zero is divided by.
                scale = getattr(self._in_effect(site), "scale", None)
                problem = f"has the fixed scale {spec.scale}. Give it a scale above 0."
                yield _doubtful_spec(site, problem, scale is not None and bool(scale == 0))

    def axes(self) -> Iterator[Problem]:
        """Find the channel axes that the tensor lacks, or on which a group's tensors disagree."""
        first: dict[int, tuple[EdgeOrNode, int]] = {}  # by observer: a site and its channels
        for site, spec in self.specs.items():
            axis = getattr(spec, "ch_axis", None)
            if not isinstance(axis, int) or (shape := _shape(site)) is None:
                continue
            if getattr(spec, "qscheme", None) not in PER_CHANNEL and axis in (0, -1):
                continue  # Quantizers write these defaults into per-tensor specs too.
            observer = self._in_effect(site)
            counts = getattr(observer, "qscheme", None) in PER_CHANNEL
            used = getattr(observer, "ch_axis", None) if counts else None
            if not -len(shape) <= axis < len(shape):
                problem = (
                    f"has ch_axis={axis}, but the tensor has {len(shape)} "
                    f"dimension{'s' * (len(shape) != 1)}. Name one of its axes."
                )
                yield _doubtful_spec(site, problem, used == axis)
            elif used == axis and isinstance(channels := shape[axis], int):
                other, theirs = first.setdefault(id(observer), (site, channels))
                if channels != theirs:
                    problem = (
                        f"has {channels} channels, but shares a per-channel observer with "
                        f"{site_name(other)}, which has {theirs}. Give it a spec of its own, "
                        "or a per-tensor one."
                    )
                    # One channel broadcasts, and a derived observer looks at no tensor.
                    is_derived = isinstance(observer, pt2e.DerivedObserverOrFakeQuantize)
                    may_run = is_derived or 1 in (channels, theirs)
                    yield _doubtful_spec(site, problem, not may_run)


def find_doubtful_specs(
    grouping: Grouping, observers: Mapping[EdgeOrNode, Observer], index: GraphIndex
) -> list[Problem]:
    """Find the specs with a range, a scale or an axis that cannot be right."""
    checker = _SpecChecker(grouping, observers, index)
    return [*checker.ranges_and_scales(), *checker.axes()]
