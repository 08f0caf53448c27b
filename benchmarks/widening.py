"""What 16 bits on the ops that `suggest_widening` names win back on pretrained models.

python -m benchmarks.widening [--models NAME ...] [--backends NAME ...] [--lower]

One set of inputs calibrates, a second goes to `explain`, and a third is scored. No NPU runs: the
dB are the converted model's in Python, and the cycles are Vela's estimates.
"""

from __future__ import annotations

import argparse
import bisect
import itertools
import logging
import math
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
import transformers
from torch.fx import GraphModule

from harness.encoders import MINILM
from harness.lowering import on_ethos_u
from harness.models import Net
from harness.quantizers import BACKENDS
from harness.sides import snr
from harness.table import table
from torchao_pt2e_fix import MixedQuantizer, calibrate, convert_pt2e, explain, prepare_pt2e
from torchao_pt2e_fix.report import Report, WideningSuggestion

from .machine import machine
from .precision import DISTILBERT, Batch, Case, image_classifier, text_classifier
from .sentences import REVIEWS

PAIRS = {"ethos-u": ("ethos-u", "ethos-u-16a8w"), "qualcomm": ("qualcomm-8a8w", "qualcomm-16a8w")}
SHORT_OF_ALL = 1.0  # The target is so many dB under what the report measures for all 16 bits.
MOST_WIDE = 0.5  # of the activations


def minilm(layers: int) -> Case:
    """The encoder from its embeddings on, which an accelerator gets, and the mean over tokens."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MINILM)
    body = transformers.AutoModel.from_pretrained(MINILM, num_hidden_layers=layers)
    encoded = tokenizer(REVIEWS, padding=True, return_tensors="pt")
    masks = (encoded.attention_mask[:, None, None, :] - 1) * 1e4
    batches = zip(body.embeddings(encoded.input_ids).split(4), masks.split(4), strict=True)
    sets: list[Any] = list(batches)
    net = Net(lambda m, x, mask: m.encoder(x, mask).last_hidden_state.mean(1), encoder=body.encoder)
    return Case(net, sets[:4], sets[4:8], sets[8:])


MODELS: dict[str, Callable[[], Case]] = {
    "minilm-2": partial(minilm, 2),
    "minilm": partial(minilm, 6),
    "distilbert": partial(text_classifier, DISTILBERT),
    "vit": partial(image_classifier, "google/vit-base-patch16-224"),
}


def wide_share(converted: GraphModule) -> float:
    """The part of the activations that are rounded to 16 bits, for one reader or more."""
    tensors: dict[Any, bool] = {}
    for node in converted.graph.nodes:
        if str(node.target).startswith("quantized_decomposed.quantize_per_tensor"):
            tensor = node.all_input_nodes[0]
            while "quantize" in str(tensor.target):
                tensor = tensor.all_input_nodes[0]
            tensors[tensor] = tensors.get(tensor, False) or node.args[4] - node.args[3] > 255
    return sum(tensors.values()) / len(tensors)


def _lowered(converted: GraphModule, case: Case) -> str:
    try:
        delegates, cpu_ops, cycles = on_ethos_u(converted, case.scored[0])
    except Exception as error:
        return f"fails: {str(error.__cause__ or error)[:200]!r}"
    return f"{delegates} delegates, {len(cpu_ops)} CPU ops, {cycles / 1e6:.1f} M cycles"


def lists_to_try(report: Report) -> Iterator[WideningSuggestion]:
    """The list for nearly all that 16 bits give. If that is long, also the best short one."""
    advise = cache(report.suggest_widening)
    target = advise(-math.inf).ceiling - SHORT_OF_ALL
    yield advise(target)
    if advise(target).share > MOST_WIDE:
        targets = [target - step / 2 for step in range(1, 64)]
        at = bisect.bisect_left(targets, True, key=lambda x: advise(x).share <= MOST_WIDE)
        yield advise(targets[at])


@torch.no_grad()
def measure(name: str, backend: str, lower: bool) -> Iterator[list[Any]]:
    case, (narrow, wide) = MODELS[name](), (BACKENDS[x] for x in PAIRS[backend])
    case.net.eval()

    def calibrated(quantizer: Any) -> GraphModule:
        model = prepare_pt2e(narrow.export(case.net, case.scored[0]), quantizer)
        return calibrate(model, case.calibration)

    def decibels(converted: GraphModule, batches: list[Batch]) -> float:
        return snr(*(torch.cat([x(*batch) for batch in batches]) for x in (case.net, converted)))

    def row(recipe: str, prepared: GraphModule, promised: float) -> list[Any]:
        model = convert_pt2e(prepared)
        figures = decibels(model, case.scored), promised, decibels(model, case.advice)
        cells = [name, backend, recipe, f"{wide_share(model):.0%}", *(f"{x:.1f}" for x in figures)]
        cells.append(_lowered(model, case) if lower and backend == "ethos-u" else "")
        print(*cells, file=sys.stderr, flush=True)
        return cells

    int8 = calibrated(narrow.quantizer())
    report = explain(int8, inputs=case.advice)
    lists = list(lists_to_try(report))
    yield row("int8", int8, report.sqnr or 0)
    for advice in reversed(lists):
        mixed = MixedQuantizer(narrow.quantizer(), wide.quantizer(), widen=advice)
        yield row(f"{len(advice)} ops", calibrated(mixed), advice.sqnr)
    yield row("16 bits", calibrated(wide.quantizer()), lists[0].ceiling)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.widening", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--backends", nargs="+", choices=list(PAIRS), default=list(PAIRS))
    parser.add_argument("--lower", action="store_true", help="also through Vela, for Ethos-U")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    runs = itertools.product(args.models, args.backends)
    rows = [row for name, backend in runs for row in measure(name, backend, args.lower)]
    header = ["Model", "Backend", "Recipe", "Wide", "Scored", "Promised", "Kept", "Through Vela"]
    print(machine(), table(header, rows), sep="\n\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
