"""What `tune` gives, on data that neither calibration nor tuning has seen.

python -m benchmarks.tuning [--models NAME ...]

No NPU runs. For Ethos-U the last score is in real integers, by the TOSA reference model.
"""

from __future__ import annotations

import argparse
import logging
import math
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from harness.digits import digits, trained_cnn
from harness.encoders import cosine_to, sentence_encoder
from harness.lowering import as_pte, as_tosa, on_ethos_u
from harness.quantizers import BACKENDS
from harness.sides import snr
from harness.table import table
from torchao_pt2e_fix import calibrate, convert_pt2e, prepare_pt2e, tune

from .machine import machine
from .prose import DISTILGPT2, SMOL, logits_of, passages
from .sentences import REVIEWS
from .widening import minilm

Model = Callable[..., Tensor]
Score = Callable[[Model], float]
XNNPACK = BACKENDS["xnnpack"]


@dataclass
class Task:
    net: nn.Module
    batches: Sequence[tuple[Tensor, ...]]
    quantizer: Any
    score: Score  # for tuning
    max_drop: float
    last_score: Score  # on other data
    wide: Any = None
    shipped: Callable[[nn.Module], Model] = lambda model: model  # what the last score gets
    remark: Callable[[nn.Module], str] = lambda model: ""
    max_trials: int = 20


def _digits() -> Task:
    training, tuning, held_out = digits()
    batches = [(batch,) for batch in training.batches[:4]]

    def shipped(model: nn.Module) -> Model:
        program = as_pte(model, batches[0])
        return lambda x: program(x)[0]

    narrow, wide = XNNPACK.quantizer(weight_qmin=-3, weight_qmax=3), XNNPACK.quantizer()
    net = trained_cnn(training)
    return Task(net, batches, narrow, tuning.accuracy, 0.01, held_out.accuracy, wide, shipped)


def _encoder() -> Task:
    net, batches = sentence_encoder(REVIEWS)
    scores = [cosine_to(net, part) for part in (batches[4:8], batches[8:])]
    return Task(
        net, batches[:4], XNNPACK.quantizer(is_per_channel=True), scores[0], 0.01, scores[1]
    )


def _perplexity(text: list[Tensor], model: Model) -> float:
    losses = [nn.functional.cross_entropy(model(x)[0, :-1], x[0, 1:]) for x in text]
    return float(torch.stack(losses).mean().exp())


def _language_model(name: str) -> Task:
    """It aims at 3%, to keep 5% on other text."""
    net, text = logits_of(name), passages(name, 40)
    tuning, held_out = partial(_perplexity, text[8:24]), partial(_perplexity, text[24:])
    quantizer, batches = XNNPACK.quantizer(is_per_channel=True), [(x,) for x in text[:4]]
    max_drop = 0.03 * tuning(net)
    return Task(net, batches, quantizer, lambda x: -tuning(x), max_drop, held_out, max_trials=10)


def _ethos_u() -> Task:
    net, batches, tuning, held_out = minilm(2)
    example = batches[0]

    def remark(model: nn.Module) -> str:
        delegates, cpu_ops, cycles = on_ethos_u(model, example)
        sides = net, model, as_tosa(model, example)
        in_float, *results = (torch.cat([side(*batch) for batch in held_out]) for side in sides)
        in_python, in_integers = (snr(in_float, result) for result in results)
        return (
            f"{delegates} delegates, {len(cpu_ops)} CPU ops, {cycles / 1e6:.1f} M cycles; "
            f"{in_python:.1f} dB in Python, {in_integers:.1f} in integers"
        )

    narrow, wide = (BACKENDS[name].quantizer() for name in ("ethos-u", "ethos-u-16a8w"))
    scores = [cosine_to(net.eval(), part) for part in (tuning, held_out)]
    shipped = partial(as_tosa, inputs=example)
    return Task(net, batches, narrow, scores[0], 0.01, scores[1], wide, shipped, remark, 10)


TASKS: dict[str, Callable[[], Task]] = {
    "digits": _digits,
    "minilm": _encoder,
    "minilm-2-ethos-u": _ethos_u,
    "distilgpt2": partial(_language_model, DISTILGPT2),
    "smollm2": partial(_language_model, SMOL),
}


@torch.no_grad()
def measure(name: str) -> list[object]:
    task = TASKS[name]()
    export = partial(XNNPACK.export, task.net, task.batches[0])
    plain = convert_pt2e(calibrate(prepare_pt2e(export(), task.quantizer), task.batches))
    before = [task.last_score(task.net), task.last_score(task.shipped(plain))]
    del plain
    exported, start = export(), time.perf_counter()
    settings: dict[str, Any] = {
        k: getattr(task, k) for k in ("score", "max_drop", "wide", "max_trials")
    }
    tuned = tune(exported, task.quantizer, task.batches, **settings)
    seconds, scoring = time.perf_counter() - start, sum(x.scoring_seconds for x in tuned.trials)
    scores = [*before, task.last_score(task.shipped(tuned.model))]
    print(tuned, task.remark(tuned.model), sep="\n", file=sys.stderr)
    in_float = sum(x.nbytes for x in task.net.parameters())
    sizes = in_float, tuned.trials[0].cost.weight_bytes, tuned.cost.weight_bytes
    return [
        name,
        *(f"{x:.4g}" if math.isfinite(x) else "NaN" for x in scores),
        "yes" if tuned.reached else "no",
        len(tuned.trials),
        f"{seconds:.0f} / {scoring:.1f}",
        " / ".join(f"{size / 1e6:.3g}" for size in sizes),
        f"{tuned.cost.narrow_layers} of {tuned.cost.layers}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tuning", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(TASKS), default=list(TASKS))
    logging.disable(logging.WARNING)
    rows = []
    for name in parser.parse_args().models:
        rows.append(measure(name))
        print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    header = ["Model", "Float", "Plain", "Tuned", "Reached", "Trials", "All / scoring (s)"]
    print(machine(), table([*header, "Float / plain / tuned (MB)", "Narrow"], rows), sep="\n\n")


if __name__ == "__main__":
    main()
