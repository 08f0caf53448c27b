"""What `explain` costs, in float passes and in memory. Each model runs in a process of its own.

python -m benchmarks.report_cost [--models NAME ...] [--page FILE] [--quick]
"""

from __future__ import annotations

import argparse
import logging
import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from harness.backends.quantizers import BACKENDS
from harness.models.small import architecture
from harness.table import table
from torchao_pt2e_fix import calibrate, explain, prepare_pt2e

from .machine import machine
from .measure import cpu_seconds
from .prose import SMOL, logits_of, passages

MODELS = ["large-output", "smollm2", "resnet-50"]
MOST_PASSES, MOST_OUTPUTS = 130, 12  # for the large output


class Cost(NamedTuple):
    seconds: float
    float_seconds: float  # on the same batches
    peak: int  # bytes above the start
    float_peak: int
    output: int  # bytes of one batch's


def _case(name: str, quick: bool) -> tuple[nn.Module, list[torch.Tensor], list[torch.Tensor]]:
    """The model, the batches to calibrate with, and those to explain on."""
    torch.manual_seed(0)
    if name == "smollm2":
        text = passages(SMOL, 6)
        return logits_of(SMOL), text[:4], text[4:]
    if name == "resnet-50":
        images = [torch.randn(32, 3, 224, 224)]
        return architecture(name)[0], images, images
    layers = (
        nn.Linear(64, 256),
        nn.ReLU(),
        nn.Linear(256, 64),
        nn.Linear(64, 320 if quick else 32000),
    )
    batches = list(torch.randn(4, 4, 64, 64))
    return nn.Sequential(*layers), batches[:2], batches[2:]


def _resident(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


def _restart_the_peak() -> int:
    Path("/proc/self/clear_refs").write_text("5")
    return _resident("VmRSS")


def measure(name: str, quick: bool, page: Path | None) -> Cost:
    logging.disable(logging.WARNING)
    (net, seen, unseen), backend = _case(name, quick), BACKENDS["xnnpack"]
    prepared = prepare_pt2e(backend.export(net, (seen[0],)), backend.quantizer(is_per_channel=True))
    calibrate(prepared, seen)

    @torch.no_grad()
    def in_float() -> int:
        results = (net(batch) for batch in unseen)
        return max((x[0] if isinstance(x, tuple) else x).nbytes for x in results)

    start, output = _restart_the_peak(), in_float()
    float_peak, turns = _resident("VmHWM") - start, 1 if name == "resnet-50" else 5
    float_seconds = sum(cpu_seconds(in_float)[0] for _ in range(turns)) / turns
    start = _restart_the_peak()
    seconds, report = cpu_seconds(lambda: explain(prepared, inputs=unseen))
    cost = Cost(seconds, float_seconds, _resident("VmHWM") - start, float_peak, output)
    if report.sqnr is None:
        raise RuntimeError(f"Nothing was measured:\n{report}")
    if page and name == "smollm2":
        page.write_text(report.to_html(), "utf-8")
        print(report, file=sys.stderr)
    return cost


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report_cost", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS[:2])
    parser.add_argument("--page", type=Path, help="for SmolLM2's report")
    parser.add_argument("--quick", action="store_true", help="one tiny model, and no target")
    args = parser.parse_args()
    costs = {}
    for name in MODELS[:1] if args.quick else args.models:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            costs[name] = pool.submit(measure, name, args.quick, args.page).result()
    rows = [
        [name, f"{x.seconds:.1f}", f"{x.seconds / x.float_seconds:.0f}"]
        + [f"{size / 1e6:.0f}" for size in (x.peak, x.float_peak, x.output)]
        for name, x in costs.items()
    ]
    header = [
        "Model",
        "explain (s)",
        "Float passes",
        "Peak (MB)",
        "Float's (MB)",
        "One output (MB)",
    ]
    print(machine(), table(header, rows), sep="\n\n")
    if args.quick or not (x := costs.get(MODELS[0])):
        return 0
    return int(x.seconds > MOST_PASSES * x.float_seconds or x.peak > MOST_OUTPUTS * x.output)


if __name__ == "__main__":
    sys.exit(main())
