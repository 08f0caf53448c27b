"""What quantizing costs pretrained models, and what the report's advice wins back.

python -m benchmarks.precision [--models NAME ...] [--quantizers NAME ...] [--json FILE]

The weights come from the Hugging Face Hub. One set of inputs calibrates, a second goes to
`explain`, and a third is scored.
"""

from __future__ import annotations

import argparse
import json
import logging
import math
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from matplotlib.cbook import get_sample_data
from PIL import Image, ImageOps

from examples.resnet50_to_pte import to_tensor
from harness.lowering import as_pte
from harness.models import Net
from harness.quantizers import BACKENDS
from harness.sides import snr
from harness.sweep import sweep
from harness.table import table
from torchao_pt2e_fix import Options, convert_pt2e, explain, prepare_pt2e

from .machine import machine
from .prose import language_model
from .sentences import PROSE, REVIEWS

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MODELS = [DISTILBERT, "microsoft/resnet-50", "google/vit-base-patch16-224", "distilbert/distilgpt2"]
TOKENS, TARGET_DB = 16, 25
Batch = tuple[torch.Tensor, ...]


class Case(NamedTuple):
    net: torch.nn.Module
    calibration: list[Batch]
    advice: list[Batch]
    scored: list[Batch]


def image_classifier(name: str) -> Case:
    body = transformers.AutoModelForImageClassification.from_pretrained(name)
    photo = Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)).convert("RGB")
    crops: list[Batch] = [
        (to_tensor(ImageOps.crop(photo, border)),) for border in (0, 40, 80, 120, 20, 90)
    ]
    return Case(Net(lambda m, x: m.body(x).logits, body=body), crops[:4], crops[4:5], crops[5:])


def _language_model(name: str) -> Case:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    # With a ready mask and positions, the graph is the same on every release of ExecuTorch.
    net = Net(
        lambda m, x: m.body(x, attention_mask=m.mask, position_ids=m.at, use_cache=False).logits,
        body=language_model(name, attn_implementation="eager"),
        mask=torch.full((1, 1, TOKENS, TOKENS), -100.0).triu(1),
        at=torch.arange(TOKENS)[None],
    )
    texts = torch.tensor([tokenizer(text).input_ids[:TOKENS] for text in PROSE])
    batches: list[Batch] = [(pair,) for pair in texts.split(2)]
    return Case(net, batches[:2], batches[2:3], batches[3:])


def text_classifier(name: str) -> Case:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    body = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    encoded = tokenizer(REVIEWS, padding=True, return_tensors="pt")
    masks = (encoded.attention_mask[:, None, None, :] - 1) * 100.0
    first, second, third = zip(encoded.input_ids.split(16), masks.split(16), strict=True)
    net = Net(lambda m, x, mask: m.body(x, attention_mask=mask).logits, body=body)
    return Case(net, [first], [second], [third])


def _against_a_sweep(model: Any, case: Case) -> dict[str, Any]:
    """How much of the true top 10 the ranking has, and what each of the two costs."""
    times = [time.process_time()]
    report = explain(model, inputs=case.advice)
    times.append(time.process_time())
    truth = sweep(model, case.advice)
    times.append(time.process_time())
    top = sorted(report.groups, key=lambda group: -truth.get(group.observer, 0))[:10]
    return {
        "found": len(set(top) & {entry.group for entry in (report.noise or [])[:10]}),
        "explain_seconds": times[1] - times[0],
        "sweep_seconds": times[2] - times[1],
    }


@torch.no_grad()
def measure(name: str, backend: str, pages: Path) -> dict[str, Any]:
    load = text_classifier if name == DISTILBERT else image_classifier
    case = (_language_model if "gpt" in name else load)(name)
    expected = torch.cat([case.net.eval()(*batch) for batch in case.scored])

    def calibrated(**options: Any) -> Any:
        config = {"is_per_channel": True} if backend == "xnnpack" else {}
        model = BACKENDS[backend].export(case.net, case.scored[0])
        model = prepare_pt2e(
            model, BACKENDS[backend].quantizer(**config), options=Options(**options)
        )
        for batch in case.calibration:
            model(*batch)
        return model

    def decibels(run: Any) -> float:
        return snr(expected, torch.cat([run(*batch) for batch in case.scored]))

    model = calibrated()
    report = explain(model, inputs=case.advice)
    (pages / f"{name.split('/')[-1]}-{backend}.html").write_text(report.to_html(), "utf-8")
    cuts, floats = report.suggest_isolation(), report.suggest_float(TARGET_DB)
    result = {
        "model": name,
        "quantizer": backend,
        "report": str(report),
        "groups": len(report.groups),
    }
    result |= {"top_three": sum(entry.share for entry in (report.noise or [])[:3])}
    result |= {"cuts": cuts, "keep_float": floats, "note": floats.note, "promised": floats.sqnr}
    if name == DISTILBERT:
        result |= _against_a_sweep(model, case)
    result |= {"before": decibels(convert_pt2e(model)), "after": math.nan, "in_int8": ""}
    if floats:
        converted = convert_pt2e(calibrated(keep_float=floats))
        layers = [
            x
            for x in converted.graph.nodes
            if str(x.target).startswith(("aten.linear", "aten.conv"))
        ]
        in_int8 = sum("dequantize" in str(layer.args[1].target) for layer in layers)
        result |= {"after": decibels(converted), "in_int8": f"{in_int8} of {len(layers)}"}
        if name == DISTILBERT and backend == "xnnpack":
            program = as_pte(converted, case.scored[0])
            result["pte"] = decibels(lambda *batch: program(*batch)[0])
    return result


def _row(r: dict[str, Any]) -> list[Any]:
    figures = [
        "" if math.isnan(r[key]) else f"{r[key]:.1f}" for key in ("before", "promised", "after")
    ]
    counts = [r["groups"], f"{r['top_three']:.0%}", len(r["cuts"]), len(r["keep_float"])]
    return [r["model"].split("/")[-1], r["quantizer"], *counts, *figures, r["in_int8"]]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.precision", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument(
        "--quantizers", nargs="+", choices=list(BACKENDS), default=["xnnpack", "ethos-u"]
    )
    parser.add_argument(
        "--json",
        type=Path,
        default=Path("build/precision.json"),
        help="each report's page goes beside it",
    )
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    args.json.parent.mkdir(parents=True, exist_ok=True)
    results = []
    for name in args.models:
        for backend in args.quantizers:
            results.append(measure(name, backend, args.json.parent))
            args.json.write_text(json.dumps({"machine": machine(), "results": results}, indent=1))
    header = ["Model", "Quantizer", "Groups", "Top 3", "Cuts", "Ops in float"]
    header += ["Before (dB)", "Promised (dB)", "After (dB)", "Layers in int8"]
    print(machine(), table(header, list(map(_row, results))), sep="\n\n")
    for r in results:
        if "found" in r:
            cost = r["explain_seconds"] / r["sweep_seconds"]
            print(f"{r['quantizer']}: {r['found']} of a sweep's top 10, at {cost:.2f} of its cost")
        if "pte" in r:
            print(f"{r['quantizer']}: the .pte has {r['pte']:.1f} dB")


if __name__ == "__main__":
    main()
