"""Run stock's `prepare` and ours on the same input, and judge the results."""

from __future__ import annotations

import copy
import importlib
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import GraphModule

from torchao_pt2e_fix import AnnotationWarning, _compat
from torchao_pt2e_fix.prepare import prepare as our_prepare

from .fingerprint import describe

stock_prepare = importlib.import_module("torchao.quantization.pt2e.prepare").prepare
PREPARE = {"stock": stock_prepare, "ours": our_prepare}


def pipeline(prepare: Callable[..., Any], is_qat: bool = False) -> Callable[..., GraphModule]:
    """torchao's `prepare_pt2e` or `prepare_qat_pt2e` around the given `prepare`."""
    return _compat.entry_point("prepare_qat_pt2e" if is_qat else "prepare_pt2e", prepare)


def export(model: torch.nn.Module, *inputs: Any, **settings: Any) -> GraphModule:
    return torch.export.export(copy.deepcopy(model), inputs, **settings).module()


@contextmanager
def warning_kinds() -> Iterator[list[str]]:
    """Gives a list that holds, after the block, the kind of each `AnnotationWarning`."""
    kinds: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield kinds
    kinds += [str(w.message).split(":")[0] for w in caught if w.category is AnnotationWarning]


def observers_of(prepared: GraphModule) -> list[torch.nn.Module]:
    """The distinct observers, in the order of their first nodes."""
    return [prepared.get_submodule(name) for name in describe(prepared)["observers"]]


def snr(reference: torch.Tensor, result: torch.Tensor) -> float:
    """Signal to noise, in decibels."""
    return float(20 * torch.log10(reference.detach().norm() / (reference - result).detach().norm()))
