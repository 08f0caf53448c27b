"""The part of `benchmarks.tuning` that holds `equalize` to its targets, in static int8."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import nn
from torch.fx import GraphModule

from examples.tune import Pte, to_pte
from harness.backends.lowering import as_tosa, on_ethos_u
from harness.backends.quantizers import BACKENDS
from torchao_pt2e_fix import Options, calibrate, convert_pt2e, equalize, fit_ranges, prepare_pt2e

from . import pretrained
from .files import Row, rows_of
from .pretrained import Subject
from .prose import DISTILGPT2, SMOL

STATIC = "xnnpack-by-channel"
SAME_TIME = 1.1  # Two runs of one file differ by up to so much.
MOST_SECONDS = 60  # for `equalize` itself


class Outcome(NamedTuple):
    rows: dict[str, Row]
    misses: list[str]


def _outcome(rows: dict[str, Row], targets: dict[str, bool]) -> Outcome:
    return Outcome(
        rows, [f"it misses {target}" for target, is_met in targets.items() if not is_met]
    )


def _exported(subject: Subject) -> GraphModule:
    return BACKENDS[STATIC].export(subject.net, subject.calibration[0])


def _equalized(subject: Subject) -> GraphModule:
    exported = _exported(subject)
    start = time.process_time()
    model = equalize(exported, subject.calibration)
    seconds = time.process_time() - start
    print(f"equalize took {seconds:.0f} s", file=sys.stderr)
    assert seconds < MOST_SECONDS
    return model


def _converted(
    subject: Subject,
    model: GraphModule,
    name: str,
    fits: bool = False,
    in_float: Sequence[str] = (),
) -> nn.Module:
    prepared = prepare_pt2e(model, BACKENDS[name].quantizer(), options=Options(keep_float=in_float))
    batches = [*subject.calibration, *subject.tuning]
    calibrate(prepared, batches)
    if fits:
        return convert_pt2e(fit_ranges(prepared, batches), fit_weights=batches)
    return convert_pt2e(prepared)


def _files(
    subject: Subject, for_equalize: Subject | None = None, in_float: Sequence[str] = ()
) -> dict[str, Pte]:
    """The float file, one line of stock in two ways, and the equalized model in static int8."""
    example = subject.calibration[0]
    files = {"float": to_pte(subject.net, example)}
    for variant, name in (("int8", STATIC), ("dynamic", "xnnpack-dynamic")):
        files[variant] = to_pte(_converted(subject, _exported(subject), name), example)
    equalized = _equalized(for_equalize or subject)
    files["equalized"] = to_pte(_converted(subject, equalized, STATIC, in_float=in_float), example)
    return files


def distilgpt2() -> Outcome:
    """The others get its layers rewritten as linears, and `equalize` gets it as it is loaded."""
    subject, as_loaded = (pretrained.language_model(DISTILGPT2, x) for x in (False, True))
    rows = rows_of(subject, _files(subject, as_loaded))
    targets = {
        "1.15 times float's perplexity": rows["equalized"].score >= 1.15 * rows["float"].score,
        "plain int8's time": rows["equalized"].time <= SAME_TIME * rows["int8"].time,
    }
    return _outcome(rows, targets)


def vit() -> Outcome:
    rows = rows_of(subject := pretrained.vit(), _files(subject))
    return _outcome(rows, {"an error of 0.22": rows["equalized"].score >= -0.22})


def whisper() -> Outcome:
    files = _files(subject := pretrained.whisper_encoder())
    rows = rows_of(subject, files, turns=2)  # One run takes seconds.
    tokens = {name: pretrained.matching_tokens(subject, file) for name, file in files.items()}
    print("Matching tokens:", tokens, file=sys.stderr)
    targets = {
        "6 dB more than int8": rows["equalized"].score >= rows["int8"].score + 6,
        "int8's matching tokens": tokens["equalized"] >= tokens["int8"],
    }
    return _outcome(rows, targets)


def dinov2() -> Outcome:
    """An Ethos-U has no dynamic quantization to compare with."""
    subject = pretrained.dinov2_layers()
    example, score = subject.calibration[0], subject.score_on(subject.unseen)
    models = {
        "int8": _converted(subject, _exported(subject), "ethos-u"),
        "equalized and fitted": _converted(subject, _equalized(subject), "ethos-u", fits=True),
    }
    rows = {}
    for variant, model in models.items():
        compiled = on_ethos_u(model, example)
        print(variant, compiled, file=sys.stderr)
        rows[variant] = Row(score(as_tosa(model, example)), compiled.size, compiled.cycles / 1e6)
    ours = rows["equalized and fitted"]
    targets = {
        "25 dB": ours.score >= 25,
        "1.05 times int8's cycles": ours.time <= 1.05 * rows["int8"].time,
    }
    return _outcome(rows, targets)


def smollm2() -> Outcome:
    subject = pretrained.language_model(SMOL)
    blocks = subject.net.get_submodule("lm.model.layers").named_children()
    residual_adds = [f"lm.model.layers.{name}:add:*" for name, _ in blocks]
    rows = rows_of(subject, _files(subject, in_float=residual_adds))
    is_met = rows["equalized"].score >= 1.4 * rows["float"].score
    return _outcome(rows, {"1.4 times float's perplexity": is_met})


CASES: dict[str, Callable[[], Outcome]] = {
    f"equalized-{case.__name__}": case for case in (distilgpt2, vit, whisper, dinov2, smollm2)
}
