"""Hold a rewritten float model to the original one."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from harness.judges.sides import snr

ROUNDING = 90  # dB. float32 leaves over 100, and a mistake in one channel of one layer under 60.


def assert_same(
    net: Callable[..., Any], model: Callable[..., Any], inputs: Sequence[object]
) -> None:
    for _ in range(2):  # The second call shows the state.
        expected, given = net(*inputs), model(*inputs)
        if isinstance(expected, Tensor):
            expected, given = [expected], [given]
        for one, other in zip(expected, given, strict=True):
            assert (one.shape, one.dtype) == (other.shape, other.dtype)
            assert snr(one, other) > ROUNDING
