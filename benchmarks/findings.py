"""What `explain` says of models that nobody here wrote, and whether its figure is the real one.

python -m benchmarks.findings [--models NAME ...]

It fails if the report's `sqnr` is not that of the converted model. The findings are for a person to
read: one on a sound model is a fault.
"""

from __future__ import annotations

import argparse
import logging
import sys

import torch

from harness.against_a_loop import architecture
from harness.architectures import ARCHITECTURES
from harness.pattern_cache import patterns_cached
from harness.quantizers import BACKENDS
from harness.sides import snr
from harness.table import table
from torchao_pt2e_fix import calibrate, convert_pt2e, explain, prepare_pt2e

from .machine import machine
from .pretrained import SUBJECTS

MODELS = [*ARCHITECTURES, "resnet18-0", "resnet50-0", "minilm", "distilgpt2", "smollm2"]
TOLERANCE = 0.05  # dB


@torch.no_grad()
def measure(name: str) -> tuple[list[object], float]:
    """A row, and how far the report is from the converted model."""
    if name in SUBJECTS:
        net, seen, _, unseen, _ = SUBJECTS[name]()
    else:
        _, net, batch = architecture(name)
        seen, unseen = ([batch(seed) for seed in seeds] for seeds in (range(4), range(4, 6)))
    backend, unseen = BACKENDS["xnnpack"], unseen[:2]
    prepared = prepare_pt2e(backend.export(net, seen[0]), backend.quantizer(is_per_channel=True))
    report = explain(calibrate(prepared, seen), inputs=unseen)
    sides = net, convert_pt2e(prepared)
    truth = snr(*(torch.cat([side(*batch) for batch in unseen]).double() for side in sides))
    assert report.sqnr is not None, report
    figures = truth, report.sqnr, min((report.outputs or {}).values())
    kinds = ", ".join(dict.fromkeys(finding.kind for finding in report.findings))
    return [name, *(f"{x:.1f}" for x in figures), kinds], abs(truth - report.sqnr)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.findings", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    logging.disable(logging.WARNING)
    with patterns_cached():
        rows, gaps = zip(*map(measure, parser.parse_args().models), strict=True)
    header = ["Model", "Converted (dB)", "sqnr (dB)", "Worst output (dB)", "Findings"]
    print(machine(), table(header, rows), f"The largest gap is {max(gaps):.3f} dB.", sep="\n\n")
    return 0 if max(gaps) <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
