"""`install`, the entry points that patch nothing, and releases that we cannot serve."""

import dataclasses
import gc
import sys
import threading
import types
import warnings

import pytest
import torch
from torchao.quantization.pt2e import HistogramObserver
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e, prepare_qat_pt2e
from torchao.quantization.pt2e.quantizer import QuantizationSpecBase

import torchao_pt2e_fix as fix
from harness.judges.sides import (
    export,
    observers_of,
    our_prepare,
    stock_prepare,
    warning_kinds,
)
from harness.models.graphs import (
    INT8,
    Builder,
    ByFunction,
    Shared,
    annotate,
    annotate_all,
    aten,
    every_op,
)
from harness.models.small import Net
from torchao_pt2e_fix.compat.flow import legacy_pipeline
from torchao_pt2e_fix.compat.names import torchaos_export_utils, torchaos_flow, torchaos_prepare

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
    assert fix.is_installed()
    assert capsys.readouterr() == ("", "")
    assert len(observers_of(attempt(entry_point))) == 1
    assert len(observers_of(attempt(fix.prepare_pt2e))) == 1
    fix.uninstall()
    assert not fix.is_installed()
    assert torchaos_flow.prepare is stock_prepare
    with pytest.raises(RecursionError):
        attempt(entry_point)


def test_a_second_install_replaces_the_options():
    fix.install(fix.Options(fallback_spec=INT8))
    assert observers_of(attempt(prepare_pt2e))
    fix.install(fix.Options())
    assert not observers_of(attempt(prepare_pt2e))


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
    assert failures == [RecursionError]
    assert torchaos_flow.prepare is stock_prepare


def test_uninstall_restores_everything():
    modules = torchaos_flow, torchaos_prepare, torchaos_export_utils
    before = [dict(vars(module)) for module in modules]
    fix.install()
    assert all(vars(module) != old for module, old in zip(modules, before, strict=True))
    fix.uninstall()
    assert [vars(module) for module in modules] == before


@pytest.mark.parametrize("imports_first", [False, True])
def test_a_project_that_imports_stocks_grouping_gets_ours(imports_first, monkeypatch):
    monkeypatch.setitem(sys.modules, "project", project := types.ModuleType("project"))
    b = Builder()
    x = annotate(b.input(), output=INT8)
    add = b.call(aten.add.Tensor, x, x)
    specs = torchaos_prepare._get_edge_or_node_to_qspec(
        b.finish(annotate(add, {x: Shared((x, add))}))
    )
    if not imports_first:
        fix.install()
    exec(
        "from torchao.quantization.pt2e.prepare import _get_edge_or_node_to_group_id", vars(project)
    )
    fix.install()
    groups = project._get_edge_or_node_to_group_id(specs)
    assert len(set(torchaos_prepare._get_obs_or_fq_map(groups, specs, False).values())) == 1
    fix.uninstall()
    with pytest.raises(RecursionError):
        project._get_edge_or_node_to_group_id(specs)


@pytest.mark.parametrize("wraps_first", [False, True])
@pytest.mark.parametrize(
    ("module", "name"),
    [(torchaos_flow, "prepare_pt2e"), (torchaos_flow, "prepare"), (torchaos_prepare, "prepare")],
)
def test_a_function_that_another_library_wrapped(module, name, wraps_first, monkeypatch):
    options = fix.Options(fallback_spec=INT8)
    monkeypatch.setattr(module, name, getattr(module, name))  # to be restored
    if not wraps_first:
        fix.install(options)
    inner = getattr(module, name)
    setattr(module, name, wrapper := lambda *args, **kwargs: inner(*args, **kwargs))
    assert len(observers_of(attempt(fix.prepare_pt2e, options=options))) == 1
    fix.install(options)
    assert fix.is_installed()
    assert len(observers_of(attempt(torchaos_flow.prepare_pt2e))) == 1
    fix.uninstall()
    assert getattr(module, name) is wrapper
    with pytest.raises(RecursionError):
        attempt(torchaos_flow.prepare_pt2e)


@dataclasses.dataclass
class OwnSpec(QuantizationSpecBase):
    bins: int


@pytest.mark.parametrize("installed", [False, True])
@pytest.mark.parametrize("helper", ["_get_obs_or_fq_map", "_create_obs_or_fq_from_qspec"])
def test_a_librarys_own_way_to_make_observers_is_honoured(helper, installed, monkeypatch):
    def create(spec, *_):
        return HistogramObserver(spec.bins)

    def make_all(groups, specs, is_qat):
        return {site: create(spec) for site, spec in specs.items()}

    monkeypatch.setattr(torchaos_prepare, helper, make_all if "map" in helper else create)
    if installed:
        fix.install()
    for entry_point in (prepare_pt2e, fix.prepare_pt2e):
        prepared = attempt(entry_point, lambda nodes: annotate_all(nodes["add"], OwnSpec(7)))
        assert [observer.bins for observer in observers_of(prepared)] == [7, 7]


def test_any_other_replaced_helper_is_named(monkeypatch):
    monkeypatch.setattr(torchaos_prepare, "_has_same_attr", lambda *_: True)
    with pytest.warns(fix.AnnotationWarning, match="(?s)helper-ignored.*_has_same_attr"):
        attempt(fix.prepare_pt2e, len)


def test_a_librarys_own_step_is_kept(monkeypatch):
    calls = []
    monkeypatch.setattr(torchaos_flow, "_fuse_conv_bn_", calls.append)
    attempt(fix.prepare_pt2e, len)
    fix.install()
    attempt(prepare_pt2e, len)
    assert len(calls) == 2


@pytest.mark.skipif(not legacy_pipeline(), reason="this torchao has no such detour")
@pytest.mark.parametrize("entry_point", [prepare_pt2e, fix.prepare_pt2e])
def test_a_torch_ao_quantizer_bypasses_us_with_one_warning(entry_point):
    from torch.ao.quantization.quantizer.x86_inductor_quantizer import X86InductorQuantizer

    sys.modules["torchao_pt2e_fix.hosting.install"].warn_of_legacy_flow.cache_clear()
    if entry_point is prepare_pt2e:
        fix.install(fix.Options(isolate=["a name that our prepare would refuse"]))
    with pytest.warns(UserWarning) as caught:
        for _ in range(2):
            entry_point(export(torch.nn.ReLU(), torch.ones(2)), X86InductorQuantizer())
    assert sum("bypassed: " in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize("was_enabled", [True, False])
def test_overlapping_calls_leave_the_collector_as_it_was(was_enabled):
    """The first call to start is the first to end."""
    second_started, first_ended = threading.Event(), threading.Event()

    def run(callback):
        b = Builder()
        our_prepare(b.finish(b.input()), {}, False, callback)

    def in_second(*_):
        second_started.set()
        first_ended.wait(30)

    second = threading.Thread(target=run, args=[in_second])
    (gc.enable if was_enabled else gc.disable)()
    try:
        run(lambda *_: (second.start(), second_started.wait(30)))
        first_ended.set()
        second.join()
        assert gc.isenabled() is was_enabled
    finally:
        gc.enable()


def test_an_installed_pattern_need_not_fit_every_model():
    def layers_in_float(name, **settings):
        net = Net(lambda m, x: getattr(m, name)(x), **{name: torch.nn.Linear(2, 2)})
        return not observers_of(
            fix.prepare_pt2e(export(net, torch.ones(2)), every_op(INT8), **settings)
        )

    fix.install(fix.Options(keep_float=["enc"]))
    with warning_kinds() as kinds:
        assert [layers_in_float(name) for name in ("enc", "dec")] == [True, False]
    assert kinds == []
    with pytest.raises(fix.AnnotationError, match="'enc' matches no"):
        layers_in_float("dec", options=fix.Options(keep_float=["enc"]))
    fix.install(fix.Options(keep_float=["ecn"]))
    with pytest.warns(fix.AnnotationWarning, match="pattern-unused.*'ecn'.*'enc'"):
        layers_in_float("enc")
