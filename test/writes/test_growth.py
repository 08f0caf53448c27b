"""The work for writes grows with their number, and not with its square. Calls are counted."""

import cProfile
import pstats

import torch

from harness.judges.sides import export
from harness.models.graphs import every_op, fine_spec
from harness.models.small import Net
from torchao_pt2e_fix import prepare_pt2e


def calls_to_prepare(writes):
    def forward(m, x):
        h = x * 2
        for at in range(writes):
            h[at % 4] = h[(at + 1) % 4].sigmoid()
        return h

    model, profile = export(Net(forward), torch.ones(4, 2)), cProfile.Profile()
    profile.runcall(prepare_pt2e, model, every_op(fine_spec()))
    return pstats.Stats(profile).total_calls


def test_each_further_write_to_a_tensor_costs_the_same():
    calls_to_prepare(8)  # The first call fills caches.
    few, more, most = map(calls_to_prepare, (8, 48, 88))
    assert most - more < 1.03 * (more - few)
