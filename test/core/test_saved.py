"""What the released version saved still opens."""

import pytest
import torch
from saved_models import FOLDER, X, prepared, quantizer, with_a_slice_written, with_norms

from harness.graphs import INT8
from harness.sides import export
from torchao_pt2e_fix.prepare import prepare


def check_goes_on(model, name):
    saved = torch.load(FOLDER / f"{name}.pt")
    model.load_state_dict(saved["state"], strict=True)
    torch.testing.assert_close(model(X * 2), saved["next_output"])
    torch.testing.assert_close(dict(model.state_dict()), saved["next_state"])


def test_a_calibration():
    check_goes_on(prepared(with_norms()), "ptq")


def test_a_qat_checkpoint_goes_on_with_the_settings_that_trained_it():
    net = with_norms(eps=0.05, momentum=0.03)
    with pytest.raises(AssertionError, match="not close"):  # It loads, but now has its own eps.
        check_goes_on(prepared(net, is_qat=True), "qat")
    for norm in (net.first, net.second):
        norm.eps, norm.momentum = 1e-5, 0.1
    check_goes_on(prepared(net, is_qat=True), "qat")


def test_a_calibration_of_a_model_that_is_now_rewritten_loads_through_prepare_alone():
    model = quantizer(INT8).annotate(export(with_a_slice_written(), X))
    check_goes_on(prepare(model, {}, is_qat=False), "slice")
