"""What the released versions saved still opens."""

import copy
import gc
import json
import pickle
import weakref

import pytest
import saved_models
import torch
from saved_models import FOLDER, X, prepared, quantizer, with_a_slice_written, with_norms

from harness.graphs import INT8, QAT_INT8, every_op
from harness.marks import NEEDS_STOCKS_NORM_STEPS
from harness.models import Net
from harness.sides import OURS, STOCK, export, warning_kinds
from torchao_pt2e_fix import Options, install, uninstall
from torchao_pt2e_fix.prepare import prepare

COMMITS = ["45d909d", "048e963", "591e56a", "a3f8aa6"]
WRITES_OF = {"45d909d": "buffers", "048e963": "rewrite"}
SAME_EXPORT = pytest.mark.skipif(
    torch.__version__.startswith("2.8"),
    reason="torch 2.8 exports slices as more ops than were saved",
)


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


def test_a_calibration_of_a_model_that_writes_to_a_slice():
    check_goes_on(prepared(with_a_slice_written()), "slice")
    model = quantizer(INT8).annotate(export(with_a_slice_written(), X))
    check_goes_on(prepare(model, {}, is_qat=False), "slice")


@SAME_EXPORT
@pytest.mark.parametrize("commit", COMMITS)
@pytest.mark.parametrize("name", saved_models.PREPARED)
@pytest.mark.parametrize("bare", [False, True], ids=["as saved", "as a plain dict"])
def test_a_prepared_model_with_writes_goes_on_as_it_was_saved(name, commit, bare):
    state, output, next_state = torch.load(FOLDER / f"{commit}.pt")[name]
    if commit in WRITES_OF and name in ("a write that stock loses", "the same in QAT"):
        install(Options(writes=WRITES_OF[commit]))  # Nothing in these states tells the two apart.
    model = copy.deepcopy(saved_models.PREPARED[name]())
    uninstall()
    weight = model.conv.weight
    model.load_state_dict(dict(state) if bare else state, strict=True)
    torch.testing.assert_close(model(X * 2), output)
    if not bare:  # Without torch's metadata, a state that fits is taken for a present one.
        torch.testing.assert_close(model.state_dict(), next_state)
    assert model.conv.weight is weight  # An optimizer may hold it.
    again = saved_models.PREPARED[name]()
    again.load_state_dict(model.state_dict(), strict=True)
    assert again.code == model.code


@SAME_EXPORT
def test_only_an_older_layout_changes_the_graph_and_it_warns():
    name = "a write to an input"
    model, old = saved_models.PREPARED[name](), torch.load(FOLDER / "45d909d.pt")[name][0]
    for state, is_older in ((model.state_dict(), False), (old, True)):
        code = model.code
        with warning_kinds() as kinds:
            model.load_state_dict(state)
        assert (kinds, model.code != code) == (["older-layout"] * is_older, is_older)
    with pytest.raises(RuntimeError, match="Unexpected key.*other"):
        model.load_state_dict({**old, "other": X})


@pytest.mark.parametrize("commit", COMMITS)
@pytest.mark.parametrize("name", saved_models.CONVERTED)
def test_a_converted_model(name, commit):
    state, output = torch.load(FOLDER / f"{commit}.pt")[name]
    model = saved_models.converted(*saved_models.CONVERTED[name])
    model._frozen_param0.zero_()
    model.load_state_dict(state, strict=True)
    torch.testing.assert_close(model(X), output)
    with pytest.raises(RuntimeError, match="Unexpected key.*other"):
        model.load_state_dict({**state, "other": X})


@pytest.mark.slow
@NEEDS_STOCKS_NORM_STEPS
@pytest.mark.usefixtures("cached_patterns")
def test_a_checkpoint_that_stock_converted_and_switched():
    model = STOCK.prepare(export(saved_models.plain_norm(), X), quantizer(QAT_INT8), is_qat=True)
    model(X)
    theirs = STOCK.to_eval(STOCK.convert(model))
    saved_models.converted(True, True).load_state_dict(theirs.state_dict(), strict=True)


@pytest.mark.parametrize("commit", COMMITS[1:])
def test_a_pickled_report(commit):
    report = pickle.loads((FOLDER / f"report_{commit}.pickle").read_bytes())
    saved, now = (
        json.loads((FOLDER / f"report_{commit}.json").read_text()),
        json.loads(report.to_json()),
    )
    assert {key: now[key] for key in saved} == saved
    assert saved["findings"]
    assert saved["noise"]
    assert f"{saved['sqnr']:.1f} dB" in str(report)
    assert "<html" in report.to_html()
    group = max(report.groups, key=lambda group: len(group.sites))
    assert report.why(group.sites[0], group.sites[-1])


def with_a_norm_and_a_write():
    def step(m, x):
        h = m.layers(x)
        h[:, :1] = 0
        return h * 2

    return Net(step, layers=saved_models.plain_norm()[:2]).eval()


def test_a_model_that_can_load_older_states_holds_its_weights_once():
    exported = export(with_a_norm_and_a_write(), X)
    before_folding = weakref.ref(exported.get_parameter("layers.0.weight"))
    model = OURS.prepare(exported, every_op(INT8))
    del exported
    gc.collect()
    assert before_folding() is None
    assert model.state_dict()._metadata[""].keys() > {"version"}


@SAME_EXPORT
def test_a_state_that_stock_saved_loads_and_the_warning_names_its_layout():
    net = with_a_norm_and_a_write()
    net.layers[1].running_var.fill_(9)
    stock, ours = (flow.prepare(export(net, X), every_op(INT8)) for flow in (STOCK, OURS))
    stock(X)
    with pytest.warns(UserWarning, match="older-layout: .* as writes='buffers' does"):
        ours.load_state_dict(stock.state_dict())
    assert torch.equal(OURS.convert(ours)(X), STOCK.convert(stock)(X))


@SAME_EXPORT
@pytest.mark.parametrize("commit", WRITES_OF)
def test_a_state_that_fits_two_layouts_asks_for_the_option_and_changes_nothing(commit):
    name = "a write that stock loses"
    model, state = saved_models.PREPARED[name](), torch.load(FOLDER / f"{commit}.pt")[name][0]
    code, before = model.code, copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=r"writes='rewrite'\) or Options\(writes='buffers'"):
        model.load_state_dict(state)
    assert model.code == code
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
