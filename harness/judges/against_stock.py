"""Put one random program through a shipped quantizer at int8, and judge ours against stock."""

from __future__ import annotations

import copy
import itertools
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from harness.backends.lowering import lowered, on_ethos_u, run_apart
from harness.backends.quantizers import BACKENDS
from harness.judges.sides import Flow, float_operands
from harness.models.random_programs import SHAPE, Program, build, parts_of, random_program

SETTINGS = list(itertools.product(["xnnpack", "ethos-u", "qualcomm-8a8w"], [False, True]))
_LOWERED_EVERY = {"xnnpack": 2, "ethos-u": 4}
RIGHT = 20.0  # Stock gets a part right if it has so many dB.
MARGIN = 3.0
EXACT = 60.0  # More dB than this count as this, since int8 gives them only by luck.


class Case(NamedTuple):
    program: Program
    backend: str
    is_qat: bool
    lowers: bool
    in_place: bool = True

    @classmethod
    def of(cls, seed: int) -> Case:
        """The seeds take turns among the settings. Half of XNNPACK's are lowered, and a quarter
        of Ethos-U's."""
        turn, at = divmod(seed, len(SETTINGS))
        backend, is_qat = SETTINGS[at]
        lowers = backend in _LOWERED_EVERY and turn % _LOWERED_EVERY[backend] == 0
        return cls(random_program(seed), backend, is_qat, lowers)


@dataclass
class Result:
    """What one side made of a case."""

    decibels: dict[str, float] = field(default_factory=dict)  # by "tensor/part"
    error: str = ""
    lowering_error: str | None = None  # "" if the .pte loads and runs; None if it was not tried
    lowered_decibels: dict[str, float] = field(default_factory=dict)  # of the outputs of the .pte
    in_float: int = 0  # inputs and weights of layers. A dead layer that is removed has none.


def _batch(seed: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(SHAPE, generator=torch.Generator().manual_seed(seed)).to(dtype)


@torch.no_grad()
def _call(model: Any, program: Program, state: Tensor, seed: int) -> list[Tensor]:
    """The outputs, and the input and the buffer if the program writes to them."""
    x, buffer = _batch(seed, program.dtype), getattr(model, "state", state.clone())
    buffer.copy_(state)
    torch.manual_seed(seed)
    outputs = model(x)
    written = [
        (x, buffer)[at] for at in program.written_state[len(outputs) - len(program.results) :]
    ]
    return [tensor.double().clone() for tensor in (*outputs, *written)]


def _scores(program: Program, expected: list[Tensor], given: list[Tensor]) -> dict[str, float]:
    scores = {}
    for number, (x, y) in enumerate(zip(expected, given, strict=True)):
        for part, mask in enumerate(parts_of(program)):
            if x[mask].isfinite().all():
                # A part that is all zeros is judged on the scale of the inputs.
                signal = x[mask].norm() if x[mask].any() else mask.sum().sqrt()
                ratio = (signal / (x - y)[mask].norm()).log10() * 20
                scores[f"{number}/{part}"] = float(ratio.nan_to_num(-EXACT).clamp(-EXACT, EXACT))
    return scores


def _quantized(case: Case, flow: Flow) -> tuple[Any, list[Tensor], list[Tensor]]:
    """The converted model in its first state, the float model's results, and its own."""
    program, backend = case.program, BACKENDS[case.backend]
    net = build(program, case.in_place).train(case.is_qat)
    state, quantizer = net.get_buffer("state").clone(), backend.quantizer(is_qat=case.is_qat)
    model = flow.prepare(backend.export(net, (_batch(0, program.dtype),)), quantizer, case.is_qat)
    for seed, each in itertools.product(range(2), (net, model)):
        _call(each, program, state, seed)
    if case.is_qat and program.has_norms:
        flow.to_eval(model)
    converted = flow.convert(model)
    # The range has seen this batch, so that rounding is scored and no chance clipping.
    expected, given = (_call(each, program, state, 0) for each in (net.eval(), converted))
    getattr(converted, "state", state).detach().copy_(state)
    return converted, expected, given


def try_lowering(model: nn.Module, x: Tensor, backend: str) -> tuple[str | None, list[Tensor]]:
    """The error, as in `Result`, and the outputs of the .pte if there is one.

    XNNPACK's .pte must load and run, and Vela must compile. Other backends are not tried.
    """
    try:
        if backend == "xnnpack":
            return "", run_apart(lowered(copy.deepcopy(model), (x.clone(),)), (x,))
        if backend == "ethos-u":
            on_ethos_u(copy.deepcopy(model), (x.clone(),))
            return "", []
    except Exception as error:
        return repr(error)[:300], []
    return None, []


def _try_lowering(model: nn.Module, case: Case) -> tuple[str | None, list[Tensor]]:
    return try_lowering(model, _batch(0, case.program.dtype), case.backend)


def attempt(case: Case, flow: Flow) -> Result:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            converted, expected, given = _quantized(case, flow)
        except Exception as error:
            return Result(error=repr(error)[:300])
        result = Result(_scores(case.program, expected, given))
        result.in_float = float_operands(converted)
        if case.lowers:
            result.lowering_error, outputs = _try_lowering(converted, case)
            # A .pte draws other random numbers, and returns a written input before its outputs.
            if outputs and not case.program.is_random:
                count = len(case.program.results)
                result.lowered_decibels = _scores(case.program, expected[:count], outputs[-count:])
        return result


def _parts_below(theirs: dict[str, float], ours: dict[str, float]) -> list[str]:
    """The parts that they get right, and on which ours is too far below them."""
    return [x for x in ours if theirs.get(x, 0) >= RIGHT and ours[x] < theirs[x] - MARGIN]


def faults_against(other: str, theirs: Result, ours: Result) -> list[str]:
    """All in which ours is worse than a side that has run."""
    if theirs.error or ours.error:
        return [] if theirs.error else [f"fails with {ours.error}, unlike {other}"]
    faults = [
        f"part {x}{where} has {own[x]:.0f} dB, and {others[x]:.0f} with {other}"
        for where, others, own in (
            ("", theirs.decibels, ours.decibels),
            (" of the .pte", theirs.lowered_decibels, ours.lowered_decibels),
        )
        for x in _parts_below(others, own)
    ]
    if ours.in_float > theirs.in_float:
        faults.append(f"it leaves {ours.in_float} operands in float, and {other} {theirs.in_float}")
    if ours.lowering_error and theirs.lowering_error == "":
        faults.append(f"its lowering fails with {ours.lowering_error}, unlike {other}")
    return faults


@dataclass
class Verdict:
    stock_ran: bool
    ours_ran: bool = True
    lowered: bool = False  # ours, to a .pte that loads and runs
    parts: int = 0  # that stock gets right
    pays_for_a_write: bool = False
    faults: list[str] = field(default_factory=list)


def judge(
    case: Case,
    ours: Flow,
    run_stock: Callable[[Case], Result],
    run_release: Callable[[Case], Result] | None = None,
) -> Verdict:
    """Hold ours to stock and to the last release, each wherever it runs.

    Stock or the last release can be too good on one part because it lost a write to another, and
    so needed less range for the ops that follow. No right result can match that. Such a part is
    held to what stock makes of the same program with its writes out of place, and the case
    `pays_for_a_write`. So does one whose float model cannot be lowered, if stock's can only because
    it lost the write.
    """
    result = attempt(case, ours)
    # The others are lowered only to tell whether a fault in our lowering is theirs too.
    is_suspect = result.lowering_error or _parts_below(result.decibels, result.lowered_decibels)
    case = case._replace(lowers=bool(is_suspect))
    theirs = run_stock(case)
    right = sum(decibels >= RIGHT for decibels in theirs.decibels.values())
    verdict = Verdict(not theirs.error, not result.error, result.lowering_error == "", right)

    def attainable(other: Result) -> Result:
        parts = _parts_below(other.decibels, result.decibels)
        if not parts or min(other.decibels.values()) >= RIGHT:
            return other
        fair = run_stock(case._replace(lowers=False, in_place=False)).decibels
        paid = {x: fair[x] for x in parts if result.decibels[x] >= fair.get(x, math.inf) - MARGIN}
        verdict.pays_for_a_write |= len(paid) == len(parts)
        in_pte = {x: paid.get(x, figure) for x, figure in other.lowered_decibels.items()}
        return replace(other, decibels=other.decibels | paid, lowered_decibels=in_pte)

    if result.lowering_error and theirs.lowering_error == "" and right < len(theirs.decibels):
        if _try_lowering(build(case.program).eval(), case)[0]:
            verdict.pays_for_a_write, theirs = True, replace(theirs, lowering_error=None)
    verdict.faults += faults_against("stock", attainable(theirs), result)
    if run_release:
        verdict.faults += faults_against("the last release", attainable(run_release(case)), result)
    return verdict
