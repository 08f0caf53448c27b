"""Every public call against every shipped quantizer that imports, on small models.

python -m benchmarks.matrix [--quantizers NAME ...] [--models NAME ...] [--calls NAME ...]

A cell has the least dB of the models. It fails on any fault that `EXCEPTIONS` does not list, and
on a listed one if stock, judged by its own run, does not fail there too.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import logging
import sys

from harness.backends.lowering import lowering_for
from harness.backends.pattern_cache import patterns_cached
from harness.backends.quantizers import BACKENDS
from harness.judges.matrix import CALLS, Cell, Row
from harness.models.matrix import MODELS, ONLY_SHIPPED
from harness.table import table

from .machine import machine

# By quantizer and model: words of the fault that is let through. docs/benchmarks.md explains them.
_NORM_BY_CHANNEL = "Dimension out of range"  # The quantizer observes a norm's vector by channel.
EXCEPTIONS = {
    ("nncf-openvino", "encoder"): _NORM_BY_CHANNEL,
    ("nncf-openvino", "pooled"): _NORM_BY_CHANNEL,
    ("cadence", "convnet"): "as it was trained",
    ("ethos-u-16a8w", "encoder"): "as it was trained",
    ("samsung", "pooled"): _NORM_BY_CHANNEL,
}
FOR_DECODERS = ["xnnpack", "xnnpack-dynamic", "ethos-u-16a8w", "qualcomm-8a8w", "qualcomm-16a8w"]


def is_excused(row: Row, model: str, call: str, fault: str) -> bool:
    words = EXCEPTIONS.get((row.name, model))
    return bool(words and words in fault and row.stocks(call == "qat")[0].fault)


def _shown(cells: list[Cell]) -> str:
    figures = [cell.decibels for cell in cells if cell.decibels is not None and not cell.fault]
    least = "float" if figures and min(figures) > 100 else f"{min(figures):.0f}" if figures else "-"
    return least + "!" * any(cell.fault for cell in cells)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.matrix", description=__doc__)
    available = [name for name, backend in BACKENDS.items() if backend.is_available]
    parser.add_argument("--quantizers", nargs="+", choices=available, default=available)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--calls", nargs="+", choices=CALLS, default=CALLS)
    args = parser.parse_args()
    gc.freeze()  # Otherwise each full collection goes through all of torch.
    logging.disable(logging.CRITICAL)
    rows, notes, faults = [], [], 0
    with patterns_cached(), contextlib.redirect_stdout(sys.stderr):
        for name in args.quantizers:
            cells: dict[str, list[Cell]] = {call: [] for call in args.calls}
            for model in args.models:
                if model == "decoder" and name not in FOR_DECODERS:
                    continue
                row = Row(name, model)
                for call in (
                    x for x in args.calls if model not in ONLY_SHIPPED or x == "calibrate"
                ):
                    cells[call].append(cell := row.cell(call))
                    if cell.fault:
                        excused = is_excused(row, model, call, cell.fault)
                        faults += not excused
                        whose = "That is listed, and stock fails too." if excused else "A fault."
                        notes.append(f"{name}, {model}, {call}: {cell.fault}. {whose}")
                        print(notes[-1], flush=True)
            rows.append([name, "yes" if lowering_for(name) else "no", *map(_shown, cells.values())])
            print("Row:", *rows[-1], flush=True)
    print(
        machine(), table(["Quantizer", "Lowered", *args.calls], rows), "\n".join(notes), sep="\n\n"
    )
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
