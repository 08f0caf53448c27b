"""What `fit_weights` costs, and that it does no harm. `benchmarks.tuning` has what it gains.

python -m benchmarks.fitting [--parts PART ...]
"""

from __future__ import annotations

import argparse
import logging
import resource
import sys
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from harness.backends.lowering import as_tosa
from harness.backends.pattern_cache import patterns_cached
from harness.backends.quantizers import BACKENDS
from harness.judges.against_a_loop import architecture
from harness.judges.sides import snr
from harness.models.architectures import ARCHITECTURES
from harness.models.digits import digits, trained_cnn
from torchao_pt2e_fix import calibrate, convert_pt2e, fit_ranges, prepare_pt2e
from torchao_pt2e_fix.observing.copying import copy_model

from .machine import machine
from .pretrained import SUBJECTS

MOST_SECONDS, MOST_MEMORY = 600, 3  # of CPU, and times the float model's bytes
MOST_LOSS = 0.5  # dB. So much is chance, on a few batches.


def _prepared(net: nn.Module, name: str, seen: Sequence[Any]) -> torch.fx.GraphModule:
    return calibrate(
        prepare_pt2e(BACKENDS[name].export(net, seen[0]), BACKENDS[name].quantizer()), seen
    )


def _gain(net: nn.Module, name: str, seen: Sequence[Any], unseen: Sequence[Any]) -> float:
    prepared = _prepared(net, name, seen)
    models: list[Any] = [convert_pt2e(copy_model(prepared), fit_weights=x) for x in (None, seen)]
    if name == "ethos-u":
        models = [as_tosa(model, seen[0]) for model in models]
    expected, plain, fitted = (torch.cat([x(*batch) for batch in unseen]) for x in (net, *models))
    return min(snr(expected, fitted), 100) - min(snr(expected, plain), 100)  # GPT-2 stays in float.


def cost() -> bool:
    """SmolLM2-135M with 4-bit weights. It goes first, since a process has one peak of memory."""
    net, seen, more, unseen, score_on = SUBJECTS["smollm2"]()
    prepared, size = _prepared(net, "vulkan-4-bits", seen), sum(x.nbytes for x in net.parameters())
    figures = []
    for batches in (None, [*seen, *more]):
        start = time.process_time()
        converted = convert_pt2e(copy_model(prepared, shares_weights=True), fit_weights=batches)
        seconds, peak = (
            time.process_time() - start,
            resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
        )
        figures.append((seconds, peak * 1024 / size, -score_on(unseen)(converted)))
        del converted
    (_, before, nearest), (seconds, after, fitted) = figures
    print(
        f"SmolLM2: {seconds:.0f} s, and {after - before:.1f} times its size beyond the plain peak."
    )
    print(f"Its perplexity goes from {nearest:.1f} to {fitted:.1f}.", flush=True)
    return seconds < MOST_SECONDS and after - before < MOST_MEMORY


def tosa() -> bool:
    train, tuning, last = digits()
    gain = _gain(
        trained_cnn(train), "ethos-u", *([(x,) for x in data.batches] for data in (tuning, last))
    )
    print(f"A CNN for digits gains {gain:.1f} dB in the TOSA reference model.", flush=True)
    return gain > 0


def architectures() -> bool:
    gains = {}
    for name in ARCHITECTURES:
        _, net, batch = architecture(name)
        seen, unseen = ([batch(seed) for seed in seeds] for seeds in (range(4), range(4, 12)))
        gains[name] = _gain(net, "xnnpack-dynamic", seen, unseen)
    print(
        "Gains in dB:", ", ".join(f"{name} {gain:.1f}" for name, gain in gains.items()), flush=True
    )
    return min(gains.values()) > -MOST_LOSS


def ranges() -> bool:
    """`fit_ranges` on the tiny architectures, in static int8. None may lose on unseen data."""
    gains = {}
    for name in ARCHITECTURES:
        _, net, batch = architecture(name)
        seen, unseen = ([batch(seed) for seed in seeds] for seeds in (range(8), range(8, 24)))
        prepared = _prepared(net, "xnnpack-by-channel", seen)
        models = net, convert_pt2e(copy_model(prepared)), convert_pt2e(fit_ranges(prepared, seen))
        expected, plain, fitted = (torch.cat([x(*batch) for batch in unseen]) for x in models)
        gains[name] = min(snr(expected, fitted), 100) - min(snr(expected, plain), 100)
        print(f"With fitted ranges, {name} gains {gains[name]:.1f} dB.", flush=True)
    return min(gains.values()) > -MOST_LOSS


@torch.no_grad()
def main() -> int:
    parts = {part.__name__: part for part in (cost, tosa, architectures, ranges)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fitting", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    chosen = parser.parse_args().parts
    logging.disable(logging.WARNING)
    print(machine(), end="\n\n")
    with patterns_cached():
        passed = [part() for name, part in parts.items() if name in chosen]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
