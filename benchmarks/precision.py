"""What sharing costs pretrained models, and what following `suggest_isolation` gives back.

python -m benchmarks.precision [--models NAME ...] [--quantizers NAME ...] [--json FILE]

The weights come from the Hugging Face Hub. Three inputs calibrate and a fourth is scored.
"""

from __future__ import annotations

import argparse
import json
import logging
from pathlib import Path
from typing import Any

import torch
import transformers
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e
from tqdm import tqdm

from examples.resnet50_to_pte import load_images
from harness.models import Net
from harness.quantizers import BACKENDS
from harness.sides import snr
from harness.table import table
from torchao_pt2e_fix import Options, explain, prepare_pt2e

from .machine import machine

MODELS = ["microsoft/resnet-50", "google/vit-base-patch16-224", "distilbert/distilgpt2"]
TOKENS = 16
TEXTS = [
    "The ferry left the harbour at dawn, and by noon the islands had risen out of the fog ahead.",
    "To bake the bread, heat the oven first, then shape the dough and let it rest for an hour.",
    "Prices fell for a third month in a row, according to figures that were published on Monday.",
    "She opened the old letter slowly, because she already knew what it was going to say to her.",
]


def _with_linears(model: torch.nn.Module) -> torch.nn.Module:
    """GPT-2 spells its linear layers as addmm, which these quantizers do not take."""
    for path, module in list(model.named_modules()):
        if isinstance(module, transformers.pytorch_utils.Conv1D):
            linear = torch.nn.Linear(module.nx, module.nf)
            linear.load_state_dict({"weight": module.weight.T, "bias": module.bias})
            model.set_submodule(path, linear)
    return model


def _load(name: str) -> tuple[torch.nn.Module, list[tuple[torch.Tensor]]]:
    if "gpt" not in name:
        body = transformers.AutoModelForImageClassification.from_pretrained(name)
        net = Net(lambda m, x: m.body(x).logits, body=body)
        return net.eval(), [(image,) for image in load_images([])]
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    # A ready mask keeps integer arithmetic out of the graph, which XNNPACK's quantizer breaks.
    net = Net(
        lambda m, x: m.body(x, attention_mask=m.mask, position_ids=m.at, use_cache=False).logits,
        body=_with_linears(
            transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")
        ),
        mask=torch.full((1, 1, TOKENS, TOKENS), -100.0).triu(1),
        at=torch.arange(TOKENS)[None],
    )
    return net.eval(), [(torch.tensor([tokenizer(text).input_ids[:TOKENS]]),) for text in TEXTS]


@torch.no_grad()
def measure(name: str, backend: str, pages: Path) -> dict[str, Any]:
    net, (*batches, held_out) = _load(name)

    def prepared(isolate: list[Any]) -> Any:
        config = {"is_per_channel": True} if backend == "xnnpack" else {}
        quantizer = BACKENDS[backend].quantizer(**config)
        model = BACKENDS[backend].export(net, held_out)
        return prepare_pt2e(model, quantizer, options=Options(isolate=isolate))

    def decibels(model: Any) -> float:
        for batch in batches:
            model(*batch)
        return snr(net(*held_out), convert_pt2e(model)(*held_out))

    model = prepared([])
    report = explain(model, inputs=batches)
    (pages / f"{name.split('/')[-1]}-{backend}.html").write_text(report.to_html(), "utf-8")
    suggestion, losses = report.suggest_isolation(), report.losses or []
    return {
        "model": name,
        "quantizer": backend,
        "largest_group": max(len(group.sites) for group in report.groups),
        "worst_bits": losses[0].bits if losses else 0.0,
        "worst": list(map(str, losses[:5])),
        "cuts": suggestion,
        "note": suggestion.note,
        "findings": [finding.kind for finding in report.findings],
        "before": decibels(model),
        "after": decibels(prepared(suggestion)) if suggestion else None,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.precision", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument(
        "--quantizers", nargs="+", choices=list(BACKENDS), default=["ethos-u", "xnnpack"]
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
    results, rows = [], []
    for name, backend in tqdm([(m, q) for m in args.models for q in args.quantizers], unit="case"):
        results.append(r := measure(name, backend, args.json.parent))
        args.json.write_text(json.dumps({"machine": machine(), "results": results}, indent=1))
        after = "no cut" if r["after"] is None else f"{r['after']:.1f}"
        sizes = [r["largest_group"], f"{r['worst_bits']:.1f}", len(r["cuts"])]
        rows.append([name, backend, *sizes, f"{r['before']:.1f}", after])
    header = ["Model", "Quantizer", "Largest group", "Worst loss (bits)", "Cuts"]
    print(machine(), table([*header, "Before (dB)", "After (dB)"], rows), sep="\n\n")


if __name__ == "__main__":
    main()
