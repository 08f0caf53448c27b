"""`install`, the entry points that patch nothing, and releases that we cannot serve."""

import threading
import warnings

import pytest
import torch
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e, prepare_qat_pt2e

import torchao_pt2e_fix as fix
from harness.graphs import INT8, ByFunction, Shared, annotate
from harness.models import Net
from harness.sides import export, observers_of, stock_prepare
from torchao_pt2e_fix import _compat

pytestmark = pytest.mark.filterwarnings("ignore::torchao_pt2e_fix.AnnotationWarning")


def ring(nodes):
    add = nodes["add"]
    annotate(add, {add.args[0]: Shared((add.args[0], add))})


def attempt(entry_point, annotator=ring, **settings):
    model = export(Net(lambda m, x: x + x), torch.ones(2))
    return entry_point(model, ByFunction(annotator), **settings)


@pytest.mark.parametrize("entry_point", [prepare_pt2e, prepare_qat_pt2e])
def test_install_reaches_names_imported_earlier(entry_point, capsys):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fix.install(fix.Options(fallback_spec=INT8))
        fix.install()
    assert fix.is_installed() and capsys.readouterr() == ("", "")
    assert len(observers_of(attempt(entry_point))) == 1
    assert len(observers_of(attempt(fix.prepare_pt2e))) == 1
    fix.uninstall()
    assert not fix.is_installed() and _compat.pipeline.prepare is stock_prepare
    with pytest.raises(RecursionError):
        attempt(entry_point)


def test_a_second_install_replaces_the_options():
    fix.install(fix.Options(fallback_spec=INT8))
    fix.install(fix.Options())
    with pytest.raises(fix.AnnotationError):
        attempt(prepare_pt2e)


def test_another_thread_keeps_stock_during_our_call():
    failures = []

    def use_stock():
        with pytest.raises(RecursionError) as caught:
            attempt(prepare_pt2e)
        failures.append(caught.type)

    def annotator(nodes):
        thread = threading.Thread(target=use_stock)
        thread.start()
        thread.join()
        ring(nodes)

    attempt(fix.prepare_pt2e, annotator, options=fix.Options(fallback_spec=INT8))
    assert failures == [RecursionError] and _compat.pipeline.prepare is stock_prepare
