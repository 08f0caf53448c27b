"""A calibration that was saved before a wrong result was mended still gives what it gave."""

import runpy
from pathlib import Path

import pytest
import torch

from harness.lowering import is_old_executorch
from harness.sides import OURS, warning_kinds

SAVED = runpy.run_path(str(Path(__file__).parents[1] / "compatibility" / "saved_models.py"))


@pytest.mark.skipif(is_old_executorch(), reason="its quantizers put other observers")
@pytest.mark.usefixtures("without_gradients")
@pytest.mark.parametrize("name", SAVED["MENDED"])
def test_a_state_from_before_a_mend(name):
    state, output = torch.load(SAVED["FOLDER"] / "a3f8aa6.pt")[name]
    model, again = SAVED["MENDED"][name](), SAVED["MENDED"][name]()
    with warning_kinds() as kinds:
        again.load_state_dict(model.state_dict())
        model.load_state_dict(state)
    assert kinds == ["older-layout"]
    again.load_state_dict(model.state_dict())
    torch.testing.assert_close(OURS.convert(again)(SAVED["X"]), output)
