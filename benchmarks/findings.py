"""What `explain` says of models that nobody here wrote, and whether its figure is the real one.

python -m benchmarks.findings [--models NAME ...] [--quantizers NAME ...]

The models go through XNNPACK's quantizer, and three small traps through every quantizer.
It fails if the report's `sqnr` is not that of the converted model. The findings are for a person to
read: one on a sound model is a fault.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import logging
import sys
from typing import Any

import torch
from torch import Tensor, nn

from harness.backends.pattern_cache import patterns_cached
from harness.backends.quantizers import BACKENDS
from harness.judges.against_a_loop import architecture
from harness.judges.sides import snr
from harness.models.architectures import ARCHITECTURES
from harness.models.small import Net
from harness.table import table
from torchao_pt2e_fix import calibrate, convert_pt2e, explain, prepare_pt2e, prepare_qat_pt2e

from .machine import machine
from .pretrained import SUBJECTS

MODELS = [*ARCHITECTURES, "resnet18-0", "resnet50-0", "minilm", "distilgpt2", "smollm2"]
TOLERANCE = 0.05  # dB


def _state(m: Any, x: Tensor) -> Tensor:
    m.h.copy_(h := m.f(x) + m.h)
    return m.out(h)


def _traps() -> dict[str, tuple[nn.Module, tuple[int, ...]]]:
    """Small models on which a figure or a finding is easily wrong, with their inputs' shapes."""
    torch.manual_seed(0)
    f, out, table = nn.Linear(8, 8), nn.Linear(8, 8), torch.rand(20, 8) * 640
    return {
        "state": (Net(_state, f=f, out=out, h=torch.zeros(4, 8)), (4, 8)),
        "anchors": (Net(lambda m, x: m.f(x) + m.table, f=f, table=table), (1, 8)),
        "gru-cell": (Net(lambda m, x: m.out(m.cell(x)), cell=nn.GRUCell(8, 8), out=out), (4, 8)),
    }


@torch.no_grad()
def measure(name: str, quantizer: str = "xnnpack") -> tuple[list[str], float]:
    """A row, and how far the report is from the converted model."""
    backend, seen, unseen = BACKENDS[quantizer], list[Any](), list[Any]()
    if name in SUBJECTS:
        net, seen[:], _, unseen[:], _ = SUBJECTS[name]()
    elif name in ARCHITECTURES:
        _, net, batch = architecture(name)
        seen, unseen = ([batch(seed) for seed in seeds] for seeds in (range(4), range(4, 6)))
    else:
        net, shape = _traps()[name]
        seen, unseen = ([(torch.randn(shape),) for _ in range(count)] for count in (4, 2))
    settings, unseen = {"is_per_channel": True} if quantizer == "xnnpack" else {}, unseen[:2]
    prepare = prepare_qat_pt2e if backend.is_qat else prepare_pt2e
    prepared = prepare(backend.export(net, seen[0]), backend.quantizer(**settings))
    report = explain(calibrate(prepared, seen), inputs=unseen)
    sides = net, convert_pt2e(prepared)
    truth = snr(*(torch.cat([side(*batch) for batch in unseen]).double() for side in sides))
    assert report.sqnr is not None, report
    figures = [min(x, 100) for x in (truth, report.sqnr, min((report.outputs or {}).values()))]
    kinds = ", ".join(dict.fromkeys(finding.kind for finding in report.findings))
    print(row := [name, quantizer, *(f"{x:.1f}" for x in figures), kinds], flush=True)
    return row, abs(figures[0] - figures[1])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.findings", description=__doc__)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=MODELS)
    available = [name for name, backend in BACKENDS.items() if backend.is_available]
    parser.add_argument("--quantizers", nargs="*", choices=available, default=available)
    args = parser.parse_args()
    cases = [*itertools.product(_traps(), args.quantizers), *((x, "xnnpack") for x in args.models)]
    logging.disable(logging.WARNING)
    with patterns_cached(), contextlib.redirect_stdout(sys.stderr):
        rows, gaps = zip(*itertools.starmap(measure, cases), strict=True)
    header = ["Model", "Quantizer", "Converted (dB)", "sqnr (dB)", "Worst output (dB)", "Findings"]
    print(machine(), table(header, rows), f"The largest gap is {max(gaps):.3f} dB.", sep="\n\n")
    return 0 if max(gaps) <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
