"""Time `calibrate` beside a plain loop and beside the float model's own passes.

python -m benchmarks.calibration [--quick]
"""

from __future__ import annotations

import argparse
import copy
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

from harness.backends.quantizers import BACKENDS
from harness.models.small import Net, architecture
from harness.table import table
from torchao_pt2e_fix import calibrate, prepare_pt2e

from .machine import machine
from .measure import cpu_seconds

Batches = list[tuple[torch.Tensor, ...]]
TARGET = 2  # times faster than the loop, for the language model


def _language_model(quick: bool, attention: str = "sdpa") -> tuple[torch.nn.Module, Batches]:
    """A Llama of 4 layers and 60 million weights, which gets one token at a time."""
    width = 32 if quick else 1024
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=1 if quick else 4,
        num_attention_heads=8,
        vocab_size=4096,
        use_cache=False,
        attn_implementation=attention,
    )
    net = Net(lambda m, x: m.body(x).logits, body=transformers.LlamaForCausalLM(config))
    return net.eval(), [(token,) for token in torch.randint(4096, (48, 1, 1))]


def _resnet(quick: bool) -> tuple[torch.nn.Module, Batches]:
    size = 32 if quick else 224
    net, _ = architecture("resnet" if quick else "resnet-50")
    return net, [(image,) for image in torch.randn(8, 1, 3, size, size)]


def _loop(model: Any, batches: Batches) -> None:
    for batch in batches:
        model(*batch)


@torch.no_grad()
def _seconds(net: torch.nn.Module, batches: Batches) -> list[float]:
    backend = BACKENDS["xnnpack"]
    looped = prepare_pt2e(backend.export(net, batches[0]), backend.quantizer(is_per_channel=True))
    ours = copy.deepcopy(looped)
    runs = (_loop, net), (_loop, looped), (calibrate, ours)
    seconds = [cpu_seconds(run, model, batches)[0] for run, model in runs]
    torch.testing.assert_close(ours.state_dict(), looped.state_dict(), atol=0, rtol=0)
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibration", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny models, and no target")
    quick = parser.parse_args().quick
    torch.manual_seed(0)
    models: dict[str, Callable[[bool], tuple[torch.nn.Module, Batches]]] = {
        "Llama, 48 tokens": _language_model,
        "The same with eager attention": partial(_language_model, attention="eager"),
        "ResNet-50, 8 images": _resnet,
    }
    times = {name: _seconds(*make(quick)) for name, make in models.items()}
    rows = [
        [name, *(f"{x:.2f}" for x in (in_float, loop, ours, loop / ours, ours / in_float))]
        for name, (in_float, loop, ours) in times.items()
    ]
    header = ["Model", "Float (s)", "Loop (s)", "calibrate (s)", "Times faster", "Float passes"]
    print(machine(), table(header, rows), sep="\n\n")
    _, loop, ours = times["Llama, 48 tokens"]
    return int(not quick and loop / ours < TARGET)


if __name__ == "__main__":
    sys.exit(main())
