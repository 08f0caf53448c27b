"""Our convert takes whatever the installed torchao's takes."""

import inspect

import pytest
import torch

from harness.judges.sides import FLOWS, MIXED, OURS, STOCK, export, snr
from harness.models.graphs import INT8, ByFunction, annotate, annotate_all
from harness.models.small import Net

X = torch.linspace(0, 1, 4)
FOLDS_BUFFERS = pytest.mark.skipif(
    "fold_quantize_into_mutable_buffers" not in inspect.signature(STOCK.convert).parameters,
    reason="this torchao has no such option",
)


def test_the_signature_is_torchaos():
    ours, theirs = (list(inspect.signature(x.convert).parameters.values()) for x in (OURS, STOCK))
    assert (ours[:-1], ours[-1].name) == (theirs, "fit_weights")
    with pytest.raises(TypeError, match="unexpected keyword argument 'fold'"):
        OURS.convert(export(torch.nn.ReLU(), X), fold=True)


def accumulating(m, x):
    m.total.copy_(total := m.total + x)
    return total * 1


def read_again(m, x):
    m.total.copy_(m.total + x)
    return m.total * 1


def converted(step, flow):
    def annotator(nodes):
        annotate_all(nodes["add"])
        annotate(nodes["mul"], {nodes["mul"].args[0]: INT8})

    model = flow.prepare(export(Net(step, total=torch.zeros(4)), X), ByFunction(annotator))
    for _ in range(3):
        model(X)
    model.total.zero_()
    return flow.convert(model, fold_quantize_into_mutable_buffers=True)


@FOLDS_BUFFERS
def test_a_buffer_is_folded_to_int8_as_with_stock():
    stock, ours = (converted(accumulating, flow) for flow in FLOWS.values())
    assert ours.code == stock.code
    assert ours.total.dtype == torch.int8
    assert all(snr(X * count, ours(X)) > 30 for count in (1, 2, 3))


@FOLDS_BUFFERS
@pytest.mark.filterwarnings("ignore::torchao_pt2e_fix.AnnotationWarning")
@pytest.mark.parametrize("flow", [OURS, MIXED])
def test_a_buffer_that_is_read_after_its_write_stays_in_float_and_right(flow):
    model = converted(read_again, flow)
    assert model.total.dtype == torch.float32
    assert all(snr(X * count, model(X)) > 30 for count in (1, 2, 3))
