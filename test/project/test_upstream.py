"""The pull request on a copy of the installed torchao, and the suite's comparer."""

import ast
import contextlib
import subprocess
import types
import unittest
from collections import Counter
from importlib.metadata import version
from pathlib import Path

import pytest
from torchao.quantization.pt2e import quantize_pt2e

from harness.judges.fingerprint import describe
from harness.judges.sides import our_prepare, stock_prepare, warning_kinds
from harness.models.graphs import INT8
from harness.models.random_graphs import random_graph
from harness.processes import ROOT, commit_all, copy_torchao, python
from torchao_pt2e_fix import AnnotationError
from torchao_pt2e_fix.compat.names import torchaos_prepare
from torchao_pt2e_fix.prepare import _get_edge_or_node_to_group_id as group_ids
from torchao_pt2e_fix.sharing.annotations import read_specs
from torchao_pt2e_fix.sharing.resolution import resolve
from upstream import added_tests
from upstream.compare import FAULTS, changed_prepare, columns_for
from upstream.journal import Journal
from upstream.pull_request import PREPARE, TESTS
from upstream.transplant import new_prepare
from upstream.verdict import judge

# A stand-in for torchao's test file, with the imports that the added tests use.
TEST_FILE = """
import unittest
import warnings

import torch
from torch.testing._internal.common_quantization import TestHelperModules
from torchao.quantization.pt2e import observer
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e
from torchao.quantization.pt2e.quantizer import DerivedQuantizationSpec
from torchao.quantization.pt2e.quantizer import FixedQParamsQuantizationSpec
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, QuantizationSpec
from torchao.quantization.pt2e.quantizer import Quantizer, SharedQuantizationSpec


class TestQuantizePT2E(unittest.TestCase):
    def test_sharing(self):
        self.assertTrue(torch)

    def test_last(self):
        self.assertTrue(warnings)
"""
pytestmark = pytest.mark.filterwarnings("ignore:.*shares with itself")


@pytest.fixture
def checkout(tmp_path):
    copy_torchao(tmp_path)
    (tmp_path / TESTS).parent.mkdir(parents=True)
    (tmp_path / TESTS).write_text(TEST_FILE)
    (tmp_path / "ruff.toml").write_text('lint.select = ["F", "I"]\n')
    (tmp_path / ".gitignore").write_text("__pycache__\n")
    commit_all(tmp_path)
    return tmp_path


def git(checkout, *arguments):
    return subprocess.check_output(["git", *arguments], cwd=checkout, text=True)


def check_refused(checkout, words):
    before = git(checkout, "status", "--porcelain"), git(checkout, "diff")
    result = python("-m", "upstream.pull_request", checkout)
    assert result.returncode == 1
    assert words in result.stderr
    assert not result.stdout
    assert (git(checkout, "status", "--porcelain"), git(checkout, "diff")) == before


def run_its_tests(checkout):
    tests = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=no", TESTS]
    return python(*tests, "-k", "qspec or names", cwd=checkout, path=[checkout]).stdout


def test_the_changes_can_be_made_one_after_the_other(checkout):
    for change, title in (("ordering", "# Fix"), ("names", "# Make"), ("rings", "# Let")):
        result = python("-m", "upstream.pull_request", checkout, "--change", change)
        assert result.stdout.startswith(title), result.stderr
        assert result.stdout.count("**Test plan.**") == 1
        assert ("adopt" in (checkout / PREPARE).read_text()) == (change == "rings")
        commit_all(checkout)
    assert "20 passed" in run_its_tests(checkout)


@pytest.mark.parametrize(("flag", "tests"), [("--change=rings", 5), ("--change=names", 2)])
def test_the_later_changes_stand_alone(checkout, flag, tests):
    result = python("-m", "upstream.pull_request", checkout, flag)
    assert "**Ordering" not in result.stdout, result.stderr
    assert "ordering_map" not in (checkout / PREPARE).read_text()
    assert f"{tests} passed" in run_its_tests(checkout)


RECURSIVE = """
def _resolve_shared_qspecs(qspecs):
    def follow(qspec):
        is_shared = isinstance(qspec, SharedQuantizationSpec)
        return follow(qspecs[qspec.edge_or_node]) if is_shared else qspec
    _iterative(qspecs)
    return {key: follow(qspec) for key, qspec in qspecs.items()}
def _iterative("""
MUTANTS = [
    ("def _resolve_shared_qspecs(", RECURSIVE),
    ("{ends[key]} leads", "{key} leads"),
    ("sorted(roots, key=ordering_map.__getitem__)", "roots"),
    ("shared_with_map[later] = earlier", "shared_with_map[earlier] = later"),
    ("shared_with_map[later] = earlier", "shared_with_map[child] = earlier"),
    ("dict.fromkeys(path, ends[key])", "dict.fromkeys(path, key)"),
    ("resolved_qspecs.get(edge_or_node)", "None"),
    ("resolved[input_edge]", "qspec"),
    ("if key not in made and not", "if not"),
    ("qspec, made, is_qat", "qspec, made, False"),
    ("qspec, made, is_qat", "qspec, {}, is_qat"),
    ("return {key: made[key] for key in edge_or_node_to_qspec}", "return made"),
    ("(QuantizationSpec, FixedQParamsQuantizationSpec))\n", "QuantizationSpec)\n"),
    ("(QuantizationSpec, FixedQParamsQuantizationSpec))\n", "QuantizationSpecBase)\n"),
    ("if (key[0] if isinstance(key, tuple) else key) in edge:", "if True:"),
    ("qspec = qspecs[qspec.edge_or_node]", "pass"),
    ("while (parent :=", "if (parent :="),
    ("[_find_root_edge_or_node(key, shared_with_map) for", "[shared_with_map[key] for"),
    ("arg_to_user_edge,\n" + " " * 24 + "resolved", "arg_to_user_edge, edge_or_node_to_qspec"),
    (" and not qspec.is_dynamic", ""),
    ("= _qspec_to_adopt(key, qspecs)", "= _qspec_to_adopt(key, qspecs); break"),
    ("number in observer_numbers", "number in itertools.count()"),
    (" if not hasattr(model, name)", ""),
    ("obs_or_fq.to(model_device)", "pass"),
]


def fails_its_tests(source, monkeypatch):
    """Run the added tests in this process, with `source` as torchao's prepare.py."""
    module = types.ModuleType("changed_prepare")
    exec(source, vars(module))
    monkeypatch.setattr(added_tests, "prepare", module)
    monkeypatch.setattr(quantize_pt2e, "prepare", module.prepare)
    case = type("Case", (added_tests.TestQuantizePT2E, unittest.TestCase), {})
    result = unittest.TestResult()
    result.failfast = True
    return not unittest.defaultTestLoader.loadTestsFromTestCase(case).run(result).wasSuccessful()


def test_the_named_cases_catch_each_mutant(monkeypatch):
    source = new_prepare(Path(torchaos_prepare.__file__).read_text())
    assert not fails_its_tests(source, monkeypatch)
    assert all(old in source for old, _ in MUTANTS)
    mutants = [(new, source.replace(old, new)) for old, new in MUTANTS]
    assert [new for new, mutant in mutants if not fails_its_tests(mutant, monkeypatch)] == []


def test_the_pull_request(checkout):
    result = python("-m", "upstream.pull_request", checkout)
    assert "> **Resolving.**" in result.stdout, result.stderr
    assert result.stdout.count("**Test plan.**") == 3
    assert int(git(checkout, "diff", "--numstat", PREPARE).split()[0]) <= 155
    text = (checkout / PREPARE).read_text()
    assert "_unwrap_shared_qspec" not in text
    assert "resolved_qspecs.get(edge_or_node)" in text
    assert "torchao_pt2e_fix" not in text
    before, after = (
        {x.name: ast.get_docstring(x) for x in ast.parse(source).body if hasattr(x, "name")}
        for source in (git(checkout, "show", f"HEAD:{PREPARE}"), text)
    )
    changed = [name for name in before if after.get(name, "gone") != before[name]]
    assert changed == ["_union", "_unwrap_shared_qspec"]
    check_refused(checkout, "has the change already")
    git(checkout, "checkout", PREPARE)
    assert "17 failed, 3 passed" in run_its_tests(checkout)  # Three pin what torchao gets right.


@pytest.mark.parametrize("change", ["ordering", "rings"])
def test_the_descriptions_example_fails_as_pasted_and_its_change_mends_it(checkout, change):
    description = python("-m", "upstream.pull_request", checkout, "--change", change).stdout
    quoted = description.split("> ```python\n")[1].split("> ```")[0]
    example = "".join(line[2:] + "\n" for line in quoted.splitlines())
    with pytest.raises(RecursionError):
        exec(example, {"__name__": "example"})
    result = python("-c", example, cwd=checkout, path=[checkout])
    assert result.returncode == 0, result.stderr


def test_the_pull_request_gives_the_packages_graphs():
    changed, tally = changed_prepare(), Counter()
    for seed in range(1500):
        if resolve(read_specs(graph := random_graph(seed)), INT8).donors:
            continue  # Its rule for rings is smaller. upstream.compare has shipped quantizers'.
        specs = changed._get_edge_or_node_to_qspec(graph)
        try:
            with warning_kinds() as kinds:
                ours = describe(our_prepare(random_graph(seed), {}, False))
        except AnnotationError:
            continue
        if "derived-split" in kinds:  # That is left for a later change.
            continue
        assert changed._get_edge_or_node_to_group_id(specs) == group_ids(specs), seed
        has_derived = any(hasattr(spec, "derived_from") for spec in specs.values())
        if not has_derived and "output-ignored" not in kinds:
            assert describe(changed.prepare(graph, {}, False)) == ours, seed
            tally["plain"] += 1
    assert tally["plain"] > 100, tally


def test_the_pull_request_changes_nothing_where_stock_succeeds():
    """That includes the one bias scale of a layer that is called twice, which the package fixes."""
    changed, tally = changed_prepare(), Counter()
    for seed in range(1000):
        try:
            stock = describe(stock_prepare(random_graph(seed), {}, False))
        except (RecursionError, KeyError, AssertionError, AttributeError):
            continue
        assert describe(changed.prepare(random_graph(seed), {}, False)) == stock, seed
        with warning_kinds() as kinds, contextlib.suppress(AnnotationError):
            our_prepare(random_graph(seed), {}, False)
        tally["fixed" if "derived-split" in kinds else "plain"] += 1
    assert tally["plain"] > 300, tally
    assert tally["fixed"] > 5, tally


@pytest.mark.parametrize(
    ("stock", "changed", "ours", "faults"),
    [
        (RecursionError(), "a", "a", []),
        (KeyError(), KeyError(), AnnotationError(), []),
        (KeyError(), KeyError(), KeyError(), ["unlike the package"]),
        (RecursionError(), ValueError(), "a", ["unlike the package"]),
        (RecursionError(), RecursionError(), AnnotationError(), ["pull request recursed"]),
        ("a", "b", "b", ["unlike stock"]),
    ],
)
def test_what_the_comparison_counts_as_a_fault(stock, changed, ours, faults):
    assert [column for column in columns_for(stock, changed, ours) if column in FAULTS] == faults


def test_the_comparison_with_shipped_quantizers():
    result = python("-m", "upstream.compare", "--models", "2")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "| cortex-m | 2 | 0 | 2 | 0 | 0 | 0 | 0 |" in " ".join(result.stdout.split())


def test_checkouts_that_cannot_take_the_change(checkout):
    (checkout / "tool.py").write_text("from somewhere import _unwrap_shared_qspec\n")
    check_refused(checkout, "not clean")
    commit_all(checkout)
    check_refused(checkout, "tool.py")
    (checkout / PREPARE).write_text("def prepare(): ...\n")
    commit_all(checkout)
    check_refused(checkout, "Unknown layout: prepare.py has no")


SUITE = """
import os
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e
from harness.models.graphs import ByFunction, annotate_all
from harness.models.small import Net, image
from harness.judges.sides import export

def prepare(step, name):
    model = export(Net(step, mem=image()), image())
    prepare_pt2e(model, ByFunction(lambda nodes: annotate_all(nodes[name])))

def test_alike():
    prepare(lambda m, x: -x, "neg")

def test_unlike():
    prepare(lambda m, x: [m.mem.add_(x), m.mem.mul_(2)], "mul_")

def test_broken():
    assert os.sep == ""
"""


def test_the_suite_compares_and_resumes(tmp_path):
    folder = tmp_path / "ao" / "test" / "quantization"
    folder.mkdir(parents=True)
    (folder / "test_own.py").write_text(SUITE)
    (tmp_path / "ao" / "version.txt").write_text(version("torchao").partition("+")[0])
    command = ["-m", "upstream.suite", tmp_path / "ao", "--work", tmp_path / "work"]
    first = python(*command, "-k", "broken")
    assert first.returncode == 1, first.stderr
    assert "Our prepare never ran" in first.stdout, first.stderr
    second = python(*command, "test_own.py")
    assert second.returncode == 1
    assert "test_unlike: graph 0 differs in code" in second.stdout
    assert "| Total | 1 | 0 | 1 | 1 | 0 | 2 |" in " ".join(second.stdout.split())
    (journal,) = (tmp_path / "work" / "stock").glob("*.jsonl")
    assert journal.read_text().count('"test": "test/quantization/test_own.py::test_broken"') == 1


@pytest.mark.parametrize(
    ("outcome", "listed", "problems"),
    [("passed", "`A::test`", 0), ("passed", "", 1), ("failed", "`A::test`", 1)],
)
def test_a_listed_difference_is_allowed_but_a_new_failure_never(
    outcome, listed, problems, tmp_path
):
    stock, ours = Journal(tmp_path / "stock"), Journal(tmp_path / "ours")
    for journal, result, code in ((stock, "passed", "a"), (ours, outcome, "b")):
        graph = {"by": "", "parts": {"code": code}}
        journal.add(test="f.py::A::test", outcome=result, graphs=[graph])
    assert len(judge(stock, ours, listed).problems) == problems


def test_each_difference_names_a_test_that_exists():
    tests = "".join(path.read_text() for path in (ROOT / "test").rglob("test_*.py"))
    rows = (ROOT / "docs" / "differences.md").read_text().splitlines()
    names = [row.split("|")[-2].strip(" `") for row in rows if row.startswith("| ")]
    names = [name for name in names if name not in ("Test", "---")]
    assert names
    assert [name for name in names if f"def {name}(" not in tests] == []
