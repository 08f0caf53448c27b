"""What releases 0.4 to 0.6 saved with shipped quantizers gives the bits that it gave then."""

import copy
import runpy
from pathlib import Path

import pytest
import torch

from harness.backends.lowering import is_old_executorch
from harness.judges.sides import OURS
from torchao_pt2e_fix import calibrate

SAVED = runpy.run_path(str(Path(__file__).parents[1] / "compatibility" / "saved_models.py"))
X, COMMITS = SAVED["X"], {"0.4": "a3f8aa6", "0.5": "1513612", "0.6": "40fe9e3", "0.7": "60c7424"}

pytestmark = [
    pytest.mark.skipif(is_old_executorch(), reason="its quantizers put other observers"),
    pytest.mark.usefixtures("without_gradients"),
    pytest.mark.filterwarnings("ignore:scales-missing"),
]


def check_opens(model, prepared_state, converted_state, output, release):
    """The tensors have the saved bits. The last bit of a float sum depends on the CPU."""
    other = copy.deepcopy(model)
    model.load_state_dict(prepared_state)
    model = OURS.convert(model)
    assert all(torch.equal(x, converted_state[key]) for key, x in model.state_dict().items())
    torch.testing.assert_close(copy.deepcopy(model)(X.clone()), output, atol=1e-6, rtol=0)
    if release != "0.4":  # That saved no scales, and so needs the same calibration.
        model = OURS.convert(calibrate(other, [X * 9]))
    next(iter(model.state_dict().values())).zero_()
    model.load_state_dict(converted_state)
    torch.testing.assert_close(model(X.clone()), output, atol=1e-6, rtol=0)


def check_refused(model, state, release):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match=f"(?i)nothing was loaded.*layout=[^)]*'{release}'"):
        model.load_state_dict(state, strict=False)
    torch.testing.assert_close(dict(model.state_dict()), dict(before), atol=0, rtol=0)


@pytest.mark.parametrize("name", SAVED["SHIPPED"])
def test_a_state_needs_the_layout_of_its_release_only_if_observers_have_moved(name):
    make, moved_since = SAVED["SHIPPED"][name]
    present = make()
    for release, commit in COMMITS.items():
        if (saved := torch.load(SAVED["FOLDER"] / f"{commit}.pt").get(name)) is None:
            assert release < "0.6"  # The earlier ones were saved before this case was known.
        elif release in moved_since:
            if name == "only weights":  # It had no observer at all, so its state is the float one.
                assert copy.deepcopy(present).load_state_dict(saved[0], strict=False).missing_keys
            else:
                check_refused(present, saved[0], release)
            check_opens(make(layout=release), *saved, release)
        else:
            check_opens(copy.deepcopy(present), *saved, release)


@pytest.mark.parametrize(
    ("name", "release"),
    [("a split pattern", "0.4"), ("Arm's relu", "0.4"), ("Cortex-M's relu", "0.5")],
)
def test_a_converted_state_of_another_layout_is_refused(name, release):
    model = OURS.convert(calibrate(SAVED["SHIPPED"][name][0](), [X]))
    check_refused(model, torch.load(SAVED["FOLDER"] / f"{COMMITS[release]}.pt")[name][1], release)


def test_a_state_records_its_layout_and_other_tensors_load_freely():
    make = SAVED["SHIPPED"]["Cadence's relu"][0]
    old, present = make(layout="0.5"), make()
    with pytest.raises(RuntimeError, match=r"Nothing was loaded.*Options\(layout='0.5'\)"):
        present.load_state_dict(old.state_dict())
    with pytest.raises(RuntimeError, match=r"Nothing was loaded.*Options\(\)"):
        old.load_state_dict(present.state_dict())
    make(layout=old.state_dict()).load_state_dict(old.state_dict())
    for state in (present.state_dict(), dict(present.state_dict())):
        make().load_state_dict(state)
    present.load_state_dict({"a.bias": torch.ones(2)}, strict=False)
    assert present.a.bias.tolist() == [1, 1]


@pytest.mark.parametrize("name", SAVED["TRAINED"])
def test_what_qat_saved_in_0_6_opens(name):
    make, has_other_keys = SAVED["TRAINED"][name]
    trained, converted, output = torch.load(SAVED["FOLDER"] / "40fe9e3.pt")[name]
    models = [make(), make(layout="0.6")]
    for model in models:
        model.load_state_dict(trained)
    present, old = map(OURS.convert, models)
    if has_other_keys:
        check_refused(present, converted, "0.6")
    for model in [old] if has_other_keys else [old, present]:
        model.load_state_dict(converted)
        torch.testing.assert_close(SAVED["in_eval"](model)(X.clone()), output, atol=1e-6, rtol=0)


@pytest.mark.parametrize("name", SAVED["TRAINED"])
def test_what_qat_saved_in_0_7_opens(name):
    _, converted, output = torch.load(SAVED["FOLDER"] / "60c7424.pt")[name]
    (model := SAVED["TRAINED"][name][0]())(X * 9)
    (model := OURS.convert(model)).load_state_dict(converted)
    torch.testing.assert_close(SAVED["in_eval"](model)(X.clone()), output, atol=1e-6, rtol=0)
