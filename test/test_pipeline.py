"""`pipeline.py` lists the steps in the order in which they run, and the layers import downwards."""

import ast
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e import quantize_pt2e

import torchao_pt2e_fix as fix
from harness.judges.sides import OURS, STOCK, export
from harness.models.graphs import INT8, QAT_INT8, every_op
from harness.processes import python
from torchao_pt2e_fix import pipeline
from torchao_pt2e_fix.compat.flow import is_called_in

# What torchao calls the steps that we leave to it.
THEIR_NAMES = {
    "_get_node_name_to_scope": "find_scopes",
    "transform_for_annotation": "transform_for_annotation",
    "annotate": "annotate",
    "validate": "validate",
    "_convert_to_reference_decomposed_fx": "replace_observers",
    "constant_fold": "fold_constants",
    "DuplicateDQPass": "duplicate_dequantize_ops",
    "PortNodeMetaForQDQ": "port_metadata",
}
PACKAGE = Path(fix.__file__).parent
# Outside a step, only these may run. They get the call to its steps, and touch no model.
PLUMBING = {"api.py", "hosting", "compat", "options.py", "pipeline.py"}


def steps_run_by(function, *arguments):
    """Also lists, by its file, whatever of ours runs outside a step."""
    seen, inside = [], []

    def profile(frame, event, _):
        code = frame.f_code
        if event == "return" and inside and inside[-1] is frame:
            inside.pop()
        if event != "call":
            return
        name = type(frame.f_locals.get("self")).__name__ if code.co_name == "call" else code.co_name
        if code.co_filename == pipeline.__file__ and code.co_varnames[:1] == ("call",):
            seen.append(name)
            inside.append(frame)
        elif name in THEIR_NAMES and THEIR_NAMES[name] not in seen and not inside:
            seen.append(THEIR_NAMES[name])
        elif not inside and PACKAGE in Path(code.co_filename).parents:
            place = Path(code.co_filename).relative_to(PACKAGE)
            if place.parts[0] not in PLUMBING and not is_bookkeeping(code):
                seen.append(f"{place}: {name}")

    sys.setprofile(profile)
    try:
        return function(*arguments), seen
    finally:
        sys.setprofile(None)


def is_bookkeeping(code):
    return code.co_name in ("collector_paused", "__init__")


def names(steps):
    listed = [getattr(step, "__name__", None) or step.name for step in steps]
    unseen = {pipeline.LOOP_BODIES.name}  # This model has none.
    if not is_called_in(quantize_pt2e, "_fuse_linear_bn_"):
        unseen.add("fold_norms_into_linears")
    return [name for name in listed if name not in unseen]


@pytest.mark.parametrize("is_qat", [False, True])
@pytest.mark.parametrize("installed", [False, True])
def test_the_steps_run_in_the_order_that_is_listed(installed, is_qat):
    flow = STOCK if installed else OURS
    if installed:
        fix.install()
    model = export(nn.Linear(2, 2), torch.ones(2))
    for function, arguments, steps in (
        (
            flow.prepare,
            [every_op(QAT_INT8 if is_qat else INT8), is_qat],
            pipeline.PREPARE_QAT if is_qat else pipeline.PREPARE,
        ),
        (flow.to_eval, [], pipeline.SET_MODE),
        (flow.convert, [], pipeline.CONVERT),
    ):
        model, seen = steps_run_by(function, model, *arguments)
        assert seen == names(steps)
        model(torch.ones(2))


# A module imports only from its own folder, and from the lines below its own.
LAYERS = [
    ["__main__", "pytest_plugin", "runner"],
    ["tuning"],
    ["report"],
    ["api"],
    ["fitting", "equalizing"],
    ["hosting", "judging"],
    ["pipeline"],
    ["prepare", "guarding"],
    ["saving"],
    ["migrating"],
    ["calibrating", "mixing"],
    ["running"],
    ["converting"],
    ["writes", "norms"],
    ["observing"],
    ["sharing"],
    ["graph"],
    ["options", "problems"],
    ["sites"],
    ["compat", "_affinity", "__version__"],
]


def test_the_layers_import_downwards():
    depth = {name: at for at, names in enumerate(LAYERS) for name in names}
    root, checked = Path(fix.__file__).parent, 0

    for path in set(root.rglob("*.py")) - {root / "__init__.py"}:
        parts = path.relative_to(root).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert node.level or not node.module.startswith(fix.__name__), path
            if isinstance(node, ast.ImportFrom) and node.level:
                start = [*parts[: -node.level], *(node.module or "").split(".")]
                for alias in node.names:
                    other, checked = [*filter(None, start), alias.name][0], checked + 1
                    assert other == parts[0] or depth[other] > depth[parts[0]], path
    assert checked > 300


CORE = """
import sys, torch, torchao_pt2e_fix as fix
from harness.models.graphs import INT8, every_op
fix.install()
model = torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),)).module()
prepared = fix.prepare_pt2e(model, every_op(INT8))
prepared.load_state_dict(prepared.state_dict())
converted = fix.convert_pt2e(prepared)
converted.load_state_dict(converted.state_dict())
assert {*fix.__all__} <= {*dir(fix)}
print(*(x.__file__ for name, x in sys.modules.items() if name.startswith(fix.__name__)), sep="\\n")
"""


def test_the_core_loads_alone():
    result = python("-c", CORE)
    files = list(map(Path, result.stdout.splitlines()))
    assert PACKAGE / "prepare.py" in files, result.stderr
    folders = {file.relative_to(PACKAGE).parts[0] for file in files}
    assert folders.isdisjoint(
        {
            "report",
            "tuning",
            "calibrating",
            "fitting",
            "equalizing",
            "judging",
            "running",
            "migrating",
        }
    )


def test_the_log_names_the_steps_that_changed_the_graph(caplog):
    x = torch.randn(2, 4, 4, 4)
    net = torch.nn.Sequential(torch.nn.Conv2d(4, 4, 1), torch.nn.BatchNorm2d(4)).eval()
    with caplog.at_level("DEBUG", logger="torchao_pt2e_fix"):
        fix.prepare_pt2e(export(net, x), every_op(INT8))
    messages = [text for name, _, text in caplog.record_tuples if name == "torchao_pt2e_fix"]
    assert [text.split()[0] for text in messages] == ["fold_norms_into_convs", "insert_observers"]
