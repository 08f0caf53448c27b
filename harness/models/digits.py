"""A small CNN, trained here on the handwritten digits that scikit-learn ships."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

BATCH = 100


class Digits(NamedTuple):
    images: Tensor
    labels: Tensor

    @property
    def batches(self) -> list[Tensor]:
        return list(self.images.split(BATCH))

    def accuracy(self, model: Callable[[Tensor], Tensor]) -> float:
        answers = torch.cat([model(batch).argmax(1) for batch in self.batches])
        return int((answers == self.labels).sum()) / len(self.labels)


def digits() -> list[Digits]:
    """900 to train on, 400 to tune with, and 400 for a last check."""
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))[:1700]
    return [
        Digits(images[part].float().view(-1, 1, 8, 8) / 16, labels[part])
        for part in order.split([900, 400, 400])
    ]


@torch.enable_grad()
def trained_cnn(data: Digits) -> nn.Module:
    def block(before: int, after: int, stride: int) -> list[nn.Module]:
        return [nn.Conv2d(before, after, 3, stride, 1), nn.BatchNorm2d(after), nn.ReLU()]

    torch.manual_seed(0)
    convs = [*block(1, 8, 1), *block(8, 8, 2), *block(8, 16, 1), *block(16, 16, 2)]
    net = nn.Sequential(*convs, nn.Flatten(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(net.parameters(), 1e-2)
    for _ in range(10):
        for images, labels in zip(data.batches, data.labels.split(BATCH), strict=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(images), labels).backward()
            optimizer.step()
    return net.eval()
