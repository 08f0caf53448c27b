"""Lose at most one point of accuracy in the .pte, with as many layers as possible in 3 bits.

    python examples/tune.py

It trains a small CNN on scikit-learn's handwritten digits, and needs ExecuTorch. Copy `to_pte` for
your own model.
"""

from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from sklearn.datasets import load_digits
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from torchao_pt2e_fix import tune

Batches = list[tuple[torch.Tensor, torch.Tensor]]


class Pte(nn.Module):
    """A loaded .pte, to be called like the model. `buffer` is the file's content."""

    def __init__(self, buffer: bytes) -> None:
        super().__init__()
        self.buffer, self.program = buffer, Runtime.get().load_program(buffer)
        self.method = self.program.load_method("forward")

    def forward(self, *inputs: Any) -> Any:
        """Beside tensors, an input or an output may be a number or None."""
        inputs = tree_map_only(torch.Tensor, torch.Tensor.contiguous, inputs)
        outputs = tree_map_only(torch.Tensor, torch.clone, self.method.execute(tree_leaves(inputs)))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def to_pte(model: nn.Module, example_inputs: tuple[torch.Tensor, ...]) -> Pte:
    """Lower a converted model for XNNPACK, and load it."""
    program = torch.export.export(model, example_inputs)
    edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    return Pte(edge.to_executorch().buffer)


def accuracy(model: nn.Module, batches: Batches) -> float:
    return float(torch.cat([model(x).argmax(1) == y for x, y in batches]).double().mean())


def trained(batches: Batches) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after, stride in [(1, 8, 1), (8, 8, 2), (8, 16, 1), (16, 16, 2)]:
        layers += [nn.Conv2d(before, after, 3, stride, 1), nn.BatchNorm2d(after), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for x, y in batches * 10:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model.eval()


def quantizer(bits: int) -> xnnpack.XNNPACKQuantizer:
    limit = 2 ** (bits - 1) - 1
    config = xnnpack.get_symmetric_quantization_config(weight_qmin=-limit, weight_qmax=limit)
    return xnnpack.XNNPACKQuantizer().set_global(config)


def main() -> None:
    torch.manual_seed(0)
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = pixels.float().view(-1, 1, 8, 8) / 16
    batches = [(images[x], labels[x]) for x in torch.randperm(len(labels))[:1700].split(100)]
    training, tuning, last_check = batches[:9], batches[9:13], batches[13:]
    model = trained(training)

    tuned = tune(
        torch.export.export(model, training[0][:1]).module(),
        quantizer(bits=3),
        training[:4],
        score=lambda candidate: accuracy(candidate, tuning),
        max_drop=0.01,
        wide=quantizer(bits=8),
        lower=lambda converted: to_pte(converted, training[0][:1]),
    )
    print(tuned)
    in_float, quantized = (accuracy(x, last_check) for x in (model, tuned.lowered))
    print(f"On other digits: {quantized:.1%}, and {in_float:.1%} in float")


if __name__ == "__main__":
    main()
