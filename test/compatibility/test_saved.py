"""What the released versions saved still opens."""

import copy
import json
import pickle

import pytest
import saved_models
import torch
from saved_models import FOLDER, X, prepared, quantizer, with_a_slice_written, with_norms

from harness.judges.sides import OURS, STOCK, export
from harness.marks import NEEDS_STOCKS_NORM_STEPS
from harness.models.graphs import INT8, QAT_INT8, every_op
from harness.models.small import Net
from torchao_pt2e_fix import Options, install
from torchao_pt2e_fix.prepare import prepare

COMMITS = saved_models.COMMITS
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
    install(Options(writes=WRITES_OF.get(commit, "in-place")))
    model = copy.deepcopy(saved_models.PREPARED[name]())
    model.load_state_dict(dict(state) if bare else state, strict=True)
    torch.testing.assert_close(model(X * 2), output)
    torch.testing.assert_close(model.state_dict(), next_state)
    saved_models.PREPARED[name]().load_state_dict(model.state_dict(), strict=True)


@SAME_EXPORT
@pytest.mark.parametrize("commit", WRITES_OF)
@pytest.mark.parametrize("name", saved_models.PREPARED)
def test_a_state_with_other_writes_goes_on_as_it_was_or_is_refused_with_the_option(name, commit):
    model, (state, output, _) = (
        saved_models.PREPARED[name](),
        torch.load(FOLDER / f"{commit}.pt")[name],
    )
    if (name, commit) == ("a write that stock gets right", "45d909d"):
        model.load_state_dict(state)
        return torch.testing.assert_close(model(X * 2), output)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match=f"nothing was loaded.*writes=.*'{WRITES_OF[commit]}'"):
        model.load_state_dict(state)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("commit", COMMITS)
@pytest.mark.parametrize("name", saved_models.CONVERTED)
def test_a_converted_model(name, commit):
    state, output = torch.load(FOLDER / f"{commit}.pt")[name]
    has_scales = commit in COMMITS[4:]
    model = saved_models.converted(*saved_models.CONVERTED[name], x=X * 9 if has_scales else X)
    model._frozen_param0.zero_()
    model.load_state_dict(state, strict=True)
    torch.testing.assert_close(model(X), output)
    with pytest.raises(RuntimeError, match="Unexpected key.*other"):
        model.load_state_dict({**state, "other": X})


def test_fitted_ranges():
    state, converted, output = torch.load(FOLDER / "60c7424.pt")["fitted ranges"]
    first, second = (prepared(saved_models.plain_norm(), choose=every_op) for _ in range(2))
    first.load_state_dict(state)
    torch.testing.assert_close(OURS.convert(first)(X), output)
    second(X * 9)
    (second := OURS.convert(second)).load_state_dict(converted)
    torch.testing.assert_close(second(X), output)


@pytest.mark.slow
@NEEDS_STOCKS_NORM_STEPS
def test_a_checkpoint_that_stock_converted_and_switched():
    exported = export(saved_models.plain_norm(), X, strict=True)  # torchao 0.13's convert needs it.
    model = STOCK.prepare(exported, quantizer(QAT_INT8), is_qat=True)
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
    for entry in now["noise"] if commit in COMMITS[:5] else ():
        assert entry.pop("is_weight") is None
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


@SAME_EXPORT
def test_a_state_in_which_stock_lost_a_write_loads_with_the_option_that_the_error_names():
    net = with_a_norm_and_a_write()
    (stock := STOCK.prepare(export(net, X), every_op(INT8)))(X)
    with pytest.raises(RuntimeError, match="writes='buffers'"):
        OURS.prepare(export(net, X), every_op(INT8)).load_state_dict(stock.state_dict())
    ours = OURS.prepare_ptq(export(net, X), every_op(INT8), options=Options(writes="buffers"))
    ours.load_state_dict(stock.state_dict())
    assert torch.equal(OURS.convert(ours)(X), STOCK.convert(stock)(X))
