"""A state goes to its own tensors, or is refused."""

import copy
import dataclasses
import io
import json

import pytest
import torch
from torch import nn
from torchao.quantization import pt2e

import torchao_pt2e_fix as fix
from harness.judges.fingerprint import describe
from harness.judges.sides import export, layers_in, warning_kinds
from harness.models.graphs import INT8, INT16, QAT_INT8, ByFunction, annotate, built_by, every_op
from harness.models.small import Net
from torchao_pt2e_fix import Options
from torchao_pt2e_fix.options import RECORD_KEY
from torchao_pt2e_fix.sharing.implicit import Rule
from torchao_pt2e_fix.sharing.layout import Flag, Layout

pytestmark = pytest.mark.usefixtures("without_gradients")

X = torch.randn(16, 8, generator=torch.Generator().manual_seed(0))
HISTOGRAM = built_by(pt2e.HistogramObserver.with_args(eps=2**-12))
BY_CHANNEL = built_by(pt2e.PerChannelMinMaxObserver, qscheme=torch.per_channel_symmetric, ch_axis=0)
STAGES = pytest.mark.parametrize("converts", [False, True], ids=["prepared", "converted"])


def layers(activations=HISTOGRAM):
    """Quantizes each linear, with a weight that is observed where it is fetched."""

    def annotator(nodes):
        for node in nodes.values():
            if node.target is torch.ops.aten.linear.default:
                annotate(node, {node.args[0]: activations}, activations)
                annotate(node.args[1], output=BY_CHANNEL)

    return ByFunction(annotator)


def linears(step, names="abc"):
    torch.manual_seed(0)
    return Net(step, **{name: nn.Linear(8, 8) for name in names})


def chain(m, x):
    return m.c(m.b(m.a(x).sin() * 9).sin())


def made(net, batch=X, converts=False, quantizer=None, strict=False, **options):
    exported = export(net, batch, strict=strict)
    model = fix.prepare_pt2e(exported, quantizer or layers(), options=Options(**options))
    model(batch.clone())
    model = fix.convert_pt2e(model) if converts else model
    if converts and batch.abs().max() < 0.1:  # One that is to be loaded gets other weights too.
        for name, tensor in model.named_buffers():
            if name.startswith(("_frozen", "_scale")) and len(tensor) == 8:
                tensor.copy_(tensor.flip(0))
    return model


def result(model, x=X):
    is_prepared = any(isinstance(m, pt2e.ObserverBase) for m in model.children())
    return (fix.convert_pt2e(copy.deepcopy(model)) if is_prepared else model)(x.clone())


def stored(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def check_refused(model, state, words):
    before = result(model)
    with pytest.raises(RuntimeError, match=words):
        model.load_state_dict(state, strict=False)
    assert torch.equal(result(model), before)


@STAGES
@pytest.mark.parametrize("as_dict", [False, True])
def test_other_layers_in_float_are_refused_and_the_error_says_which(converts, as_dict):
    state = stored(made(linears(chain), converts=converts, keep_float=["a"]).state_dict())
    model = made(linears(chain), converts=converts, keep_float=["c"])
    words = r"input of a:linear:0 is quantized here.*Nothing was loaded.*keep_float=\['a'\]"
    check_refused(model, dict(state) if as_dict else state, words)


@STAGES
@pytest.mark.parametrize("as_dict", [False, True])
def test_a_state_fits_an_export_that_numbers_its_tensors_otherwise(converts, as_dict):
    net = linears(chain, names="cba")
    saved, model = made(net, converts=converts), made(net, X / 50, converts, strict=True)
    if torch.__version__ >= "2.15":  # Its strict export fetches the weights in the order of use.
        fetched = [[x.target for x in m.graph.nodes] for m in (saved, model)]
        assert fetched[0] != fetched[1]
    state = stored(saved.state_dict())
    with warning_kinds() as kinds:
        model.load_state_dict(dict(state) if as_dict else state)
    assert kinds == []
    assert torch.equal(result(model), result(saved))


@STAGES
def test_a_state_fits_a_model_that_calls_its_branches_in_another_order(converts):
    def step(m, x):
        first, second = (m.a, m.b) if m.flip else (m.b, m.a)
        found = {first: first(x), second: second(x * 1)} if m.flip else {}
        found = found or {first: first(x * 1), second: second(x)}
        return found[m.a] - found[m.b] * 9

    net = linears(step, "ab")
    net.flip = False
    saved = made(net, converts=converts)
    net.flip = True
    model = made(net, X / 50, converts)
    model.load_state_dict(saved.state_dict())
    assert torch.equal(result(model), result(saved))


def test_a_converted_state_fits_the_same_model_inside_a_wrapper():
    net = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Tanh(), nn.Linear(8, 8, bias=False))
    saved, model = made(net, converts=True), made(nn.Sequential(net), X / 50, converts=True)
    model.load_state_dict(saved.state_dict())
    assert torch.equal(model(X), saved(X))


@STAGES
def test_another_head_of_the_same_shape_is_no_renaming(converts):
    saved = made(linears(lambda m, x: m.b(m.a(x))), converts=converts)
    model = made(linears(lambda m, x: m.c(m.a(x))), X / 50, converts)
    with pytest.raises(RuntimeError, match="no layer c:linear:0|Missing key"):
        model.load_state_dict(saved.state_dict())


def test_a_new_head_on_a_calibrated_trunk_loads_if_that_is_not_strict():
    saved = made(linears(lambda m, x: m.a(x)))
    model = made(linears(lambda m, x: m.c(m.a(x).sin())), X / 50)
    assert model.load_state_dict(saved.state_dict(), strict=False).missing_keys
    observers = [layers_in(m)[0].args[0].target for m in (saved, model)]
    assert saved.get_submodule(observers[0]).max_val == model.get_submodule(observers[1]).max_val


def test_a_layer_that_only_the_state_has_is_unexpected():
    saved = made(linears(lambda m, x: m.b(m.a(x))), converts=True)
    model = made(linears(lambda m, x: m.a(x)), X / 50, converts=True)
    with pytest.raises(RuntimeError, match="Unexpected key.*_frozen_param1 of b:linear:0"):
        model.load_state_dict(saved.state_dict())


@STAGES
def test_an_op_that_only_the_model_has_keeps_its_range_and_shifts_no_other(converts):
    def step(m, x):
        h = m.a(x).sin()
        h = (h + 50 if m.is_masked else h).cos()
        return h + x

    net = linears(step, "a")
    net.is_masked = False
    saved = made(net, X * 3, converts, every_op(INT8))
    net.is_masked = True
    model = made(net, X / 9, converts, every_op(INT8))
    with warning_kinds() as kinds:
        model.load_state_dict(saved.state_dict())
    assert kinds == ["not-in-state"]
    assert (result(model, X * 3) - net(X * 3)).abs().max() < 0.9  # The sum has the saved range.


@STAGES
def test_a_constant_that_depends_on_the_shapes_stays(converts):
    def step(m, x):
        return m.a(x) + m.table[: len(x)]

    def annotator(nodes):
        layers(INT8).function(nodes)
        annotate(nodes["add"], dict.fromkeys(nodes["add"].args, INT8), INT8)

    net = Net(step, a=nn.Linear(8, 8), table=X.flip(0))
    saved, model = (made(net, x, converts, ByFunction(annotator)) for x in (X, X[:4] / 50))
    model.load_state_dict(saved.state_dict())
    torch.testing.assert_close(result(model, X[:4]), net(X[:4]), atol=0.08, rtol=0)


def test_tensors_that_share_here_and_did_not_there_are_refused():
    def step(m, x):
        return m.a(x) + m.b(x)

    def annotator(nodes):
        for name in ("linear", "linear_1"):
            annotate(nodes[name], {nodes["x" if "x" in nodes else "inputs_0"]: INT8})

    net, quantizer = linears(step, "ab"), ByFunction(annotator)
    state = made(net, quantizer=quantizer, isolate=["b"]).state_dict()
    check_refused(made(net, quantizer=quantizer), state, "share a scale here.*isolate")


def test_other_integers_are_refused_once_converted_but_their_statistics_load():
    wide = built_by(HISTOGRAM.observer_or_fake_quant_ctr, INT16)
    made(linears(chain), quantizer=layers(wide)).load_state_dict(made(linears(chain)).state_dict())
    model = made(linears(chain), converts=True, quantizer=layers(wide))
    check_refused(model, made(linears(chain), converts=True).state_dict(), "int16.* here")


def test_only_the_float_weights_of_a_state_load_into_any_preparation():
    state = made(linears(chain), keep_float=["a"]).state_dict()
    for key in [key for key in state if key.startswith("activation")]:
        del state[key]
    state["a.bias"] = torch.ones(8)
    model = made(linears(chain), keep_float=["c"])
    model.load_state_dict(state, strict=False)
    assert model.a.bias.tolist() == [1] * 8


def test_a_buffer_of_integers_loads_though_its_name_looks_numbered():
    def net(order):
        return Net(lambda m, x: m.a(x[:, m._order0]), a=nn.Linear(8, 8), _order0=order)

    saved, model = (made(net(x), converts=True) for x in (torch.randperm(8), torch.arange(8)))
    model.load_state_dict(saved.state_dict())
    assert torch.equal(model(X), saved(X))


def test_a_shallow_copy_takes_the_scales_and_so_does_its_original():
    saved, original = (made(linears(chain), x, converts=True) for x in (X, X / 50))
    duplicate = copy.copy(original)
    duplicate.load_state_dict(saved.state_dict())
    assert torch.equal(duplicate(X), saved(X))
    assert torch.equal(original(X), saved(X))  # It shares the tensors, and so needs their scales.


def test_a_shallow_copy_of_a_prepared_model_checks_a_state_too():
    model = copy.copy(made(linears(chain), keep_float=["c"]))
    check_refused(model, made(linears(chain), keep_float=["a"]).state_dict(), "Nothing was")


@pytest.mark.parametrize("change", ["fit_ranges", "calibrate", "a loop"])
@pytest.mark.parametrize("has_record", [False, True])
def test_a_loaded_model_leaves_its_checkpoint_alone(change, has_record):
    net = linears(lambda m, x: m.b(m.a(x).relu()))
    state = stored(made(net, X * 40).state_dict())
    state = state if has_record else {key: x.clone() for key, x in state.items()}
    before, model = copy.deepcopy(state), made(net)
    model.load_state_dict(state)
    if change == "fit_ranges":
        fix.fit_ranges(model, [X * (1 + at / 9) for at in range(4)])
    elif change == "calibrate":
        fix.calibrate(model, [X * 99])
    else:
        model(X * 99)
    assert model.activation_post_process_3.max_val != before["activation_post_process_3.max_val"]
    torch.testing.assert_close(dict(state), dict(before), atol=0, rtol=0)


def test_a_deep_copy_with_dynamic_quantization_converts_as_its_original():
    dynamic = built_by(pt2e.PlaceholderObserver, is_dynamic=True)
    quantizer = ByFunction(lambda x: annotate(x["linear"], {x["linear"].args[0]: dynamic}))
    prepared = made(linears(chain), quantizer=quantizer)
    duplicate = fix.convert_pt2e(copy.deepcopy(prepared))
    original = fix.convert_pt2e(prepared)
    assert torch.equal(duplicate(X), original(X))
    stacks = [[x.meta.get("stack_trace") for x in m.graph.nodes] for m in (duplicate, original)]
    assert stacks[0] == stacks[1]


def with_a_write(m, x):
    h = m.a(x).relu()
    h[:, :2] = h[:, :2] * 3
    return m.c(torch.cat([m.b(h).view(-1, 4), x.view(-1, 4)], 1))


def change_the_rules(monkeypatch):
    """A later release might link other sites, and take other ops for one kernel."""

    def sides(self, index, resolution, rule, backend):
        return {site: at for at, site in enumerate(resolution.specs)}

    monkeypatch.setattr(Layout, "sides", sides)
    monkeypatch.setattr(Layout, "ops_in_float", lambda self, index, ops, specs: set())


@STAGES
@pytest.mark.parametrize(
    "options",
    [{}, {"keep_float": ["b"]}, {"isolate": ["c"]}, {"writes": "rewrite"}],
    ids=lambda options: "".join(options) or "plain",
)
def test_a_state_opens_in_a_release_with_other_rules(monkeypatch, converts, options):
    net, quantizer = linears(with_a_write), every_op(INT8)
    saved = made(net, X, converts, quantizer, **options)
    expected, state = result(saved), stored(saved.state_dict())
    change_the_rules(monkeypatch)
    if not converts:
        check_refused(made(net, X / 50, converts, quantizer, **options), state, "layout=state")
    model = made(net, X / 50, converts, quantizer, layout=state)
    model.load_state_dict(state)
    assert model.code == saved.code
    assert torch.equal(result(model), expected)


def test_a_state_keeps_its_groups_in_a_release_that_shares_more(monkeypatch):
    net, quantizer = linears(chain), every_op(INT8)
    with monkeypatch.context() as earlier:
        earlier.setattr(Rule, "takes_part", lambda self, site: "linear" not in str(site))
        saved = made(net, quantizer=quantizer)
    assert describe(made(net, quantizer=quantizer)) != describe(saved)
    assert describe(made(net, quantizer=quantizer, layout=saved.state_dict())) == describe(saved)


@STAGES
def test_the_widened_ops_come_from_the_state(converts):
    def mixed(name):
        return fix.MixedQuantizer(every_op(INT8), every_op(INT16), widen=[name])

    saved = made(linears(chain), X, converts, mixed("a"))
    model = made(linears(chain), X / 50, converts, mixed("c"), layout=saved.state_dict())
    model.load_state_dict(saved.state_dict())
    assert torch.equal(result(model), result(saved))
    assert not any("layout" in key for key in model.meta)


@STAGES
def test_a_qat_state_with_a_folded_norm_gives_the_layout(monkeypatch, converts):
    def trained(x, **options):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.Conv2d(2, 2, 1))
        model = fix.prepare_qat_pt2e(export(net, x), quantizer, options=Options(**options))
        model(x)
        fix.move_exported_model_to_eval(model)
        return fix.convert_pt2e(model) if converts else model.apply(pt2e.disable_observer)

    def annotator(nodes):
        for name in ("conv2d", "conv2d_1"):
            annotate(nodes[name], dict.fromkeys(nodes[name].args[:2], QAT_INT8))
        annotate(nodes["batch_norm"], output=QAT_INT8)

    x, quantizer = X.view(4, 2, 4, 4), ByFunction(annotator)
    saved = trained(x)
    change_the_rules(monkeypatch)
    model = trained(x / 50, layout=saved.state_dict())
    model.load_state_dict(saved.state_dict())
    assert model.code == saved.code
    assert torch.equal(model(x), saved(x))


def rewritten(state, **fields):
    record = json.loads(state._metadata[""][RECORD_KEY]) | fields
    state = copy.deepcopy(state)
    for tensor in state.values():
        setattr(tensor, RECORD_KEY, json.dumps(record))
    return state


def test_a_step_that_the_state_does_not_name_is_off():
    state = made(linears(chain)).state_dict()
    assert len(json.loads(state._metadata[""][RECORD_KEY])["flags"]) == len(Flag)
    earlier = rewritten(state, flags=["assigned-writes"])
    again = made(linears(chain), converts=True, layout=earlier).state_dict()
    assert json.loads(again._metadata[""][RECORD_KEY])["flags"] == ["assigned-writes"]


@pytest.mark.parametrize("fields", [{"version": 99}, {"flags": ["unheard-of"]}])
def test_a_state_of_a_later_release_asks_for_that(fields):
    model = made(linears(chain))
    check_refused(model, rewritten(model.state_dict(), **fields), "later release")


def test_a_state_that_cannot_give_a_layout_says_why():
    model = made(linears(chain))
    with pytest.raises(ValueError, match="no record.*'0.7'"):
        Options(layout={key: x.clone() for key, x in model.state_dict().items()})
    with pytest.raises(ValueError, match="several quantized models"):
        Options(layout=nn.ModuleList([model, made(linears(chain), exact=True)]).state_dict())
    options = Options(layout=nn.ModuleList([model]).state_dict())
    assert dataclasses.replace(options, exact=True).layout == options.layout
