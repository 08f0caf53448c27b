"""Run stock and ours on the same input, and judge the results."""

from __future__ import annotations

import copy
import importlib
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torchao.quantization import pt2e
from torchao.quantization.pt2e import quantize_pt2e

import torchao_pt2e_fix as fix
from harness.judges.fingerprint import describe
from torchao_pt2e_fix import AnnotationWarning
from torchao_pt2e_fix.compat.flow import with_steps
from torchao_pt2e_fix.compat.names import torchaos_flow
from torchao_pt2e_fix.prepare import prepare as our_prepare

stock_prepare = importlib.import_module("torchao.quantization.pt2e.prepare").prepare
PREPARE = {"stock": stock_prepare, "ours": our_prepare}


class Flow(NamedTuple):
    """One side's entry points."""

    prepare_ptq: Callable[..., GraphModule]
    prepare_qat: Callable[..., GraphModule]
    convert: Callable[..., GraphModule]
    to_eval: Callable[..., GraphModule]
    to_train: Callable[..., GraphModule]

    def prepare(self, model: GraphModule, quantizer: Any, is_qat: bool = False) -> GraphModule:
        return (self.prepare_qat if is_qat else self.prepare_ptq)(model, quantizer)


STOCK = Flow(
    quantize_pt2e.prepare_pt2e,
    quantize_pt2e.prepare_qat_pt2e,
    quantize_pt2e.convert_pt2e,
    pt2e.move_exported_model_to_eval,
    pt2e.move_exported_model_to_train,
)
OURS = Flow(
    fix.prepare_pt2e,
    fix.prepare_qat_pt2e,
    fix.convert_pt2e,
    fix.move_exported_model_to_eval,
    fix.move_exported_model_to_train,
)
# A program that prepares with ours, and does the rest with torchao's, without `install()`.
MIXED = STOCK._replace(prepare_ptq=OURS.prepare_ptq, prepare_qat=OURS.prepare_qat)
FLOWS = {"stock": STOCK, "ours": OURS}


def pipeline(prepare: Callable[..., Any], is_qat: bool = False) -> Callable[..., GraphModule]:
    """torchao's `prepare_pt2e` or `prepare_qat_pt2e` around the given `prepare`."""
    name = "prepare_qat_pt2e" if is_qat else "prepare_pt2e"
    return with_steps(torchaos_flow, name, {"prepare": prepare})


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


def verdict(is_right: Callable[[], bool]) -> str:
    """One of "right", "wrong" and "warned" (wrong, but a warning said so)."""
    with warning_kinds() as kinds:
        if is_right():
            return "right"
    return "warned" if {"write-lost", "stock-convert"} & set(kinds) else "wrong"


def verdict_or_crash(is_right: Callable[[], bool]) -> str:
    """For tallies. A test of one model should name the error that it expects."""
    try:
        return verdict(is_right)
    except Exception:
        return "crash"


def observers_of(prepared: GraphModule) -> list[torch.nn.Module]:
    """The distinct observers, in the order of their first nodes."""
    return [prepared.get_submodule(name) for name in describe(prepared)["observers"]]


def _is_dequantized(operand: object) -> bool:
    return "dequantize" in str(getattr(operand, "target", "")) or "decompress" in str(operand)


def layers_in(model: GraphModule) -> list[Node]:
    """The convs and linears of a model, at any stage."""
    names = ("aten.conv", "aten.linear")
    return [node for node in model.graph.nodes if str(node.target).startswith(names)]


def quantized_operands(converted: GraphModule) -> int:
    """How many inputs and weights of its convs and linears are quantized."""
    return sum(_is_dequantized(x) for layer in layers_in(converted) for x in layer.args[:2])


def float_operands(converted: GraphModule) -> int:
    """How many of those are not."""
    return 2 * len(layers_in(converted)) - quantized_operands(converted)


def snr(reference: torch.Tensor, result: torch.Tensor) -> float:
    """Signal to noise, in decibels."""
    return float(20 * torch.log10(reference.detach().norm() / (reference - result).detach().norm()))


def centred_snr(reference: torch.Tensor, result: torch.Tensor) -> float:
    """The same, where the signal is only how the rows of `reference` differ from each other."""
    reference, result = reference.detach().double(), result.detach().double()
    return float(10 * torch.log10(reference.var(0).mean() / (reference - result).square().mean()))
