"""Train with fake quantization, checkpoint, resume and convert. The norms keep YOLO's settings.

python examples/qat.py
"""

import tempfile
from pathlib import Path

import torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from torch import nn
from torchao.quantization.utils import compute_error

from torchao_pt2e_fix import convert_pt2e, move_exported_model_to_eval, prepare_qat_pt2e


def batch() -> tuple[torch.Tensor, torch.Tensor]:
    """The task is to blur an image and take its magnitude."""
    x = torch.randn(16, 1, 12, 12)
    return x, nn.functional.avg_pool2d(x, 3, 1, 1).abs() * 3


def start() -> tuple[torch.fx.GraphModule, torch.optim.Optimizer]:
    model = nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1, bias=False),
        nn.BatchNorm2d(8, eps=1e-3, momentum=0.03),
        nn.ReLU(),
        nn.Conv2d(8, 1, 1),
    )
    config = xnnpack.get_symmetric_quantization_config(is_qat=True, is_per_channel=True)
    exported = torch.export.export(model.train(), batch()[:1]).module()
    prepared = prepare_qat_pt2e(exported, xnnpack.XNNPACKQuantizer().set_global(config))
    return prepared, torch.optim.Adam(prepared.parameters(), 0.02)


def train(model: nn.Module, optimizer: torch.optim.Optimizer, steps: int) -> float:
    for _ in range(steps):
        x, y = batch()
        loss = nn.functional.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


torch.manual_seed(0)
with tempfile.TemporaryDirectory() as folder:
    path = Path(folder) / "checkpoint.pt"
    model, optimizer = start()
    print(f"At the checkpoint: loss {train(model, optimizer, 10):.4f}")
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)

    # To resume, prepare the same model again and load the checkpoint into it.
    (model, optimizer), checkpoint = start(), torch.load(path)
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    print(f"After resuming:    loss {train(model, optimizer, 200):.4f}")

x, _ = batch()
expected = move_exported_model_to_eval(model)(x)
converted = convert_pt2e(model)
norms = sum("batch_norm" in str(node.target) for node in converted.graph.nodes)
decibels = compute_error(expected, converted(x))
print(f"Converted: {norms} batch norms left, and {decibels:.1f} dB against the trained model")
