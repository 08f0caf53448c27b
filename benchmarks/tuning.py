"""What `tune` ships, beside what one line with no search gives.

python -m benchmarks.tuning [--models NAME ...]

Each score is of the lowered model, on data that neither calibration nor tuning has seen. No NPU
runs: for Ethos-U the score is the TOSA reference model's, and the cycles are Vela's estimate.
"""

from __future__ import annotations

import argparse
import contextlib
import logging
import math
import sys
import time
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from executorch.extension.pybindings import portable_lib
from torch import nn

from examples.tune import Pte, to_pte
from harness.encoders import Batch
from harness.lowering import as_tosa, on_ethos_u
from harness.quantizers import BACKENDS
from harness.table import table
from torchao_pt2e_fix import calibrate, convert_pt2e, prepare_pt2e, tune
from torchao_pt2e_fix.tuning import Tuned

from .machine import machine
from .pretrained import SUBJECTS, Subject

XNNPACK = BACKENDS["xnnpack"]
OF_INT8S_ERROR, OF_PERPLEXITY, OF_COSINE = 0.7, 0.03, 0.01  # how far each score may fall
MOST_SIZE, MOST_TIME = 1.3, 0.8  # for a tuned ResNet: times int8's size, and float's time
_TURNS = 15


class Row(NamedTuple):
    score: float
    size: float  # in bytes
    time: float  # over float's, or in millions of cycles

    def beats(self, other: Row) -> bool:
        """The same file is no better, however the clock falls."""
        return self.score > other.score and self.size < other.size and self.time < other.time


class Result(NamedTuple):
    rows: dict[str, Row]
    tuned: Tuned
    seconds: float  # of CPU time, for all of `tune`


def _converted(subject: Subject, quantizer: Any) -> nn.Module:
    prepared = prepare_pt2e(XNNPACK.export(subject.net, subject.calibration[0]), quantizer)
    return convert_pt2e(calibrate(prepared, subject.calibration))


def _tuned(subject: Subject, quantizer: Any, **settings: Any) -> tuple[float, Tuned]:
    exported = XNNPACK.export(subject.net, subject.calibration[0])
    score, start = subject.score_on(subject.tuning), time.process_time()
    tuned = tune(exported, quantizer, subject.calibration, score=score, **settings)
    print(tuned, file=sys.stderr)
    return time.process_time() - start, tuned


def _least_seconds(files: Mapping[str, Pte], batch: Batch) -> dict[str, float]:
    """The files take turns, so that a slow moment hits all alike."""
    seconds = dict.fromkeys(files, math.inf)
    for name, file in [*files.items()] * _TURNS:
        start = time.process_time()
        file(*batch)
        seconds[name] = min(seconds[name], time.process_time() - start)
    return seconds


def on_xnnpack(name: str, subject: Subject) -> Result:
    """A convnet starts from static int8, and a transformer from dynamic."""
    lower = partial(to_pte, example_inputs=subject.calibration[0])
    score, quantizer = subject.score_on(subject.tuning), XNNPACK.quantizer(is_per_channel=True)
    files = {"float": lower(subject.net), "int8": lower(_converted(subject, quantizer))}
    if name.startswith("resnet"):
        max_drop = -OF_INT8S_ERROR * score(files["int8"])
    else:
        quantizer = XNNPACK.quantizer(is_per_channel=True, is_dynamic=True)
        files["dynamic"] = lower(_converted(subject, quantizer))
        max_drop = OF_COSINE if name == "minilm" else -OF_PERPLEXITY * score(subject.net)
    seconds, tuned = _tuned(subject, quantizer, max_drop=max_drop, lower=lower)
    files["tuned"] = tuned.lowered
    times, last_score = _least_seconds(files, subject.unseen[0]), subject.score_on(subject.unseen)
    rows = {
        k: Row(last_score(x), len(x.buffer), times[k] / times["float"]) for k, x in files.items()
    }
    return Result(rows, tuned, seconds)


def on_ethos(subject: Subject) -> Result:
    example, last_score = subject.calibration[0], subject.score_on(subject.unseen)
    narrow, wide = (BACKENDS[name].quantizer for name in ("ethos-u", "ethos-u-16a8w"))
    lower = partial(as_tosa, inputs=example)
    seconds, tuned = _tuned(subject, narrow(), max_drop=OF_COSINE, wide=wide(), lower=lower)
    models = {"int8": _converted(subject, narrow()), "all 16 bits": _converted(subject, wide())}
    rows = {}
    for variant, model in (models | {"tuned": tuned.model}).items():
        compiled = on_ethos_u(model, example)
        print(variant, compiled, file=sys.stderr)
        in_integers = tuned.lowered if variant == "tuned" else lower(model)
        rows[variant] = Row(last_score(in_integers), compiled.size, compiled.cycles / 1e6)
    return Result(rows, tuned, seconds)


def missed_targets(name: str, result: Result) -> Iterator[str]:
    rows, tuned = result.rows, result.rows["tuned"]
    if not result.tuned.reached:
        yield "it does not reach its score"
    yield from (
        f"{variant} beats it on all three" for variant in rows if rows[variant].beats(tuned)
    )
    if name.startswith("resnet") and tuned.size > MOST_SIZE * rows["int8"].size:
        yield f"it has over {MOST_SIZE} times int8's size"
    # On a CPU with no int8 dot product, plain int8 is hardly faster than float.
    most_time = MOST_TIME if rows["int8"].time <= MOST_TIME else 1
    if name.startswith("resnet") and tuned.time > most_time:
        yield f"it takes over {most_time} of float's time"


def _cells(name: str, result: Result) -> Iterator[list[object]]:
    for variant, row in result.rows.items():
        search = f"{len(result.tuned.trials)} in {result.seconds:.0f} s"
        figures = f"{abs(row.score):.4g}", f"{row.size / 1e6:.1f}", f"{row.time:.2f}"
        yield [name, variant, *figures, search if variant == "tuned" else ""]


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tuning", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(SUBJECTS), default=list(SUBJECTS))
    names = parser.parse_args().models
    logging.disable(logging.WARNING)
    portable_lib._unsafe_reset_threadpool(1)
    cells, misses = list[list[object]](), list[str]()
    for name in names:
        with contextlib.redirect_stdout(sys.stderr):  # Vela prints.
            subject = SUBJECTS[name]()
            result = on_ethos(subject) if name == "minilm-2-layers" else on_xnnpack(name, subject)
            print(*_cells(name, result), sep="\n", flush=True)
        cells += _cells(name, result)
        misses += (f"{name}, tuned: {miss}" for miss in missed_targets(name, result))
        del result
    header = ["Model", "Variant", "Score", "MB", "Time ÷ float's, or M cycles", "Trials"]
    print(machine(), table(header, cells), *misses, sep="\n\n")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
