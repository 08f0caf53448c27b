"""Each reproducer shows its fault with torchao, and passes with our steps."""

import ast
import json
import sys
from pathlib import Path

from harness.processes import ROOT, copy_torchao, python
from upstream.releases import faults_gone

SCRIPTS = sorted((ROOT / "upstream" / "reproducers").glob("*.py"))


def test_a_release_that_has_fixed_one_fault_is_reported_and_the_others_reproduce(tmp_path):
    copy_torchao(tmp_path)
    with (tmp_path / "torchao/quantization/pt2e/prepare.py").open("a") as file:
        file.write(
            "_union_input_edge_with = lambda *arguments: None\n"
        )  # Nothing links implicitly.
    assert faults_gone(Path(sys.executable), tmp_path) == "one_bias_scale_for_two_calls: fixed"


def test_all_fail_with_torchao_and_pass_under_the_runner():
    names = [script.stem for script in SCRIPTS]
    assert len(names) == 8
    for runner, outcome in (([], "reproduced"), (["-m", "torchao_pt2e_fix"], "fixed")):
        result = python(*runner, "-m", "upstream.reproduce")
        assert json.loads(result.stdout) == dict.fromkeys(names, outcome), result.stderr


def test_each_can_be_pasted_into_a_bug_report_and_is_listed():
    for script in SCRIPTS:
        tree = ast.parse(script.read_text())
        imported = [x.module for x in tree.body if isinstance(x, ast.ImportFrom)]
        imported += [y.name for x in tree.body if isinstance(x, ast.Import) for y in x.names]
        assert {name.partition(".")[0] for name in imported} == {"torch", "torchao"}
        assert all(x in ast.get_docstring(tree) for x in ("Expected:", "Actual:", "At fault:"))
        assert script.name in (ROOT / "CONTRIBUTING.md").read_text()
