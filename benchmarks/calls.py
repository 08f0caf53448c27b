"""Time the whole calls that a user makes, beside stock, with the quantizer's own time apart.

python -m benchmarks.calls [--quick] [--repeats N] [--json FILE]
"""

from __future__ import annotations

import argparse
import json
import logging
import statistics
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from harness.backends.quantizers import BACKENDS
from harness.judges.sides import FLOWS, OURS, Flow, export, our_prepare
from harness.models.graphs import every_op, fine_spec
from harness.models.random_norms import layer_quantizer
from harness.models.small import Net, architecture
from harness.table import table
from torchao_pt2e_fix import Options, explain

from .machine import machine
from .measure import ONCE, Schedule, cpu_seconds, exponent
from .workloads import conv_norm_chain, forward_derived, shared_chain, two_scales, widely_derived

Row = dict[str, Any]
Model = tuple[nn.Module, tuple[torch.Tensor]]
QAT_TARGETS = {"prepare and convert": 20, "switch to eval": 10}


def _timed_prepare(
    flow: Flow, model: Any, quantizer: Any, is_qat: bool
) -> tuple[Any, float, float]:
    """The prepared model, the call's time without the quantizer's, and the quantizer's."""
    own = 0.0

    def timed(method: Callable[..., Any], *args: Any) -> Any:
        nonlocal own
        start = time.process_time()
        result = method(*args)
        own += time.process_time() - start
        return result

    for name in ("transform_for_annotation", "annotate", "validate"):
        setattr(quantizer, name, partial(timed, getattr(quantizer, name)))
    seconds, prepared = cpu_seconds(flow.prepare, model, quantizer, is_qat)
    return prepared, seconds - own, own


def _calls(title: str, build: Callable[[], Model], is_qat: bool, *, turns: int) -> Iterator[Row]:
    (net, inputs), backend = build(), BACKENDS["xnnpack"]
    times: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    first = "prepare_qat_pt2e" if is_qat else "prepare_pt2e"
    for _ in range(turns):
        outputs = []
        for side, flow in FLOWS.items():
            quantizer = backend.quantizer(is_qat=is_qat, is_per_channel=True)
            model = backend.export(net.train(is_qat), inputs)
            model, seconds, own = _timed_prepare(flow, model, quantizer, is_qat)
            times[first][side].append(seconds)
            times[first]["quantizer"].append(own)
            if is_qat:
                model(*inputs)
                times["switch to eval"][side].append(cpu_seconds(flow.to_eval, model)[0])
                converting, model = cpu_seconds(flow.convert, model)
                times["convert_pt2e"][side].append(converting)
                times["prepare and convert"][side].append(seconds + converting)
            outputs.append(model(*inputs)[0])
        if not torch.equal(*outputs):
            raise AssertionError(f"stock and ours give different outputs for {title}")
    for call, sides in times.items():
        wanted = QAT_TARGETS.get(call) if title == "ResNet-50" else None
        yield {"model": title, "call": call, "wanted": wanted} | {
            k: statistics.fmean(v) for k, v in sides.items()
        }


def _pairs(count: int) -> Model:
    layers = [layer for _ in range(count) for layer in (nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2))]
    return nn.Sequential(*layers), (torch.randn(2, 2, 2, 2),)


def _with_norms(is_qat: bool, count: int) -> Callable[[], float]:
    model = partial(conv_norm_chain, count, is_qat)
    return lambda: _timed_prepare(OURS, model(), layer_quantizer(is_qat), is_qat)[1]


def _with_writes(count: int) -> Callable[[], float]:
    def step(m: Any, x: torch.Tensor) -> torch.Tensor:
        h = x * 2
        for at in range(count):
            h[at % 64] = h[(at + 1) % 64].sigmoid()
        return h

    model = partial(export, Net(step), torch.ones(64, 2))
    return lambda: _timed_prepare(OURS, model(), every_op(fine_spec()), False)[1]


def _alone(shape: Callable[[int], Any], count: int) -> Callable[[], float]:
    return lambda: cpu_seconds(our_prepare, shape(count), {}, False)[0]


def _with_globs(count: int) -> Callable[[], float]:
    options = Options(isolate=[f"view_*_{at}" for at in range(1, count)])
    run = partial(our_prepare, options=options)
    return lambda: cpu_seconds(run, shared_chain(count), {}, False)[0]


def _advising(count: int) -> Callable[[], float]:
    ramp = torch.linspace(-1, 1, 8).view(2, 4)
    report = explain(
        our_prepare(two_scales(count), {}, False), inputs=[(ramp * 64, ramp)], noise=False
    )
    return lambda: cpu_seconds(report.suggest_isolation)[0]


GROWING: dict[str, Callable[[int], Callable[[], float]]] = {
    "`prepare_pt2e`, conv and norm pairs": partial(_with_norms, False),
    "`prepare_qat_pt2e`, conv and norm pairs": partial(_with_norms, True),
    "`prepare_pt2e`, writes to slices": _with_writes,
    "`prepare`, derived specs that point forwards": partial(_alone, forward_derived),
    "`prepare`, one derived spec with n sources on n sites": partial(_alone, widely_derived),
    "`prepare`, n `isolate` globs": _with_globs,
    "`suggest_isolation`, n cuts": _advising,
}


def _growth(title: str, sizes: list[int], schedule: Schedule) -> Row:
    times = schedule.mean_seconds({size: GROWING[title](size) for size in sizes})
    return {"work": title, "times": times, "exponent": exponent(times)}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calls", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny sizes; times are not judged")
    parser.add_argument("--repeats", type=int, default=3, choices=range(1, 21), metavar="N")
    parser.add_argument("--only", choices=["calls", "growth"])
    parser.add_argument("--json", type=Path, default=Path("build/calls.json"))
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    named = {"ResNet-50": "resnet-50", "MobileNetV2": "mobilenet-v2", "BERT-base": "bert-base"}
    cases: list[Any] = [
        (title, partial(architecture, name), False) for title, name in named.items()
    ]
    cases += [("ResNet-50", cases[0][1], True), ("7 convs", partial(_pairs, 7), True)]
    schedule, sizes = Schedule(args.repeats), [200, 400, 800, 1600]
    if args.quick:
        cases, schedule, sizes = [("2 convs", partial(_pairs, 2), False)], ONCE, [4, 8]
    calls, growth = [], []
    if args.only != "growth":
        calls = [
            row for case in tqdm(cases, unit="model") for row in _calls(*case, turns=schedule.turns)
        ]
    if args.only != "calls":
        growth = [_growth(title, sizes, schedule) for title in tqdm(GROWING, unit="shape")]
    args.json.parent.mkdir(parents=True, exist_ok=True)
    args.json.write_text(json.dumps({"machine": machine(), "calls": calls, "growth": growth}))
    header = ["Model", "Call", "Stock (s)", "Ours (s)", "Times faster", "Target", "Quantizer (s)"]
    rows = [
        [
            r["model"],
            r["call"],
            f"{r['stock']:.2f}",
            f"{r['ours']:.2f}",
            f"{r['stock'] / r['ours']:.1f}",
        ]
        + [r["wanted"] or "", f"{r['quantizer']:.2f}" if "quantizer" in r else ""]
        for r in calls
    ]
    print(machine(), table(header, rows), sep="\n\n", end="\n\n")
    rows = [
        [r["work"], *(f"{x:.2f}" for x in (*r["times"].values(), r["exponent"]))] for r in growth
    ]
    print(table(["Work", *(f"n = {size} (s)" for size in sizes), "Exponent"], rows))
    misses = [r["call"] for r in calls if r["stock"] / r["ours"] < (r["wanted"] or 0)]
    misses += [r["work"] for r in growth if r["exponent"] > 1.2 and not args.quick]
    print(*(f"Target missed: {miss}" for miss in misses), sep="\n")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
