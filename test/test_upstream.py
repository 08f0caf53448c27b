"""The pull request on a copy of the installed torchao, and the suite's comparer."""

import subprocess
from importlib.metadata import version

import pytest

from harness.processes import ROOT, commit_all, copy_torchao, python
from upstream.journal import Journal
from upstream.pull_request import PREPARE, TESTS
from upstream.verdict import judge


@pytest.fixture
def checkout(tmp_path):
    copy_torchao(tmp_path)
    (tmp_path / "ruff.toml").write_text('lint.select = ["F", "I"]\n')
    (tmp_path / ".gitignore").write_text("__pycache__\n")
    commit_all(tmp_path)
    return tmp_path


def git(checkout, *arguments):
    return subprocess.check_output(["git", *arguments], cwd=checkout, text=True)


def check_refused(checkout, words):
    before = git(checkout, "status", "--porcelain"), git(checkout, "diff")
    result = python("-m", "upstream.pull_request", checkout)
    assert result.returncode == 1 and words in result.stderr and not result.stdout
    assert (git(checkout, "status", "--porcelain"), git(checkout, "diff")) == before


def test_the_pull_request(checkout):
    result = python("-m", "upstream.pull_request", checkout)
    assert "## Why this always ends" in result.stdout, result.stderr
    assert int(git(checkout, "diff", "--numstat").split()[0]) < 330
    for path in (PREPARE, TESTS):
        text = (checkout / path).read_text()
        assert "torchao_pt2e_fix" not in text and "_unwrap_shared_qspec" not in text
    check_refused(checkout, "has the change already")
    tests = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=no", "-k", "False", TESTS]
    assert "8 passed" in python(*tests, cwd=checkout, path=[checkout]).stdout
    git(checkout, "checkout", PREPARE)
    assert "6 failed, 2 passed" in python(*tests, cwd=checkout, path=[checkout]).stdout


def test_checkouts_that_cannot_take_the_change(checkout):
    (checkout / "tool.py").write_text("from somewhere import _has_same_attr\n")
    check_refused(checkout, "not clean")
    commit_all(checkout)
    check_refused(checkout, "tool.py")
    (checkout / PREPARE).write_text("def prepare(): ...\n")
    commit_all(checkout)
    check_refused(checkout, "Unknown layout: prepare.py has no")


SUITE = """
import os
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e
from harness.graphs import ByFunction, annotate_all
from harness.models import Net, image
from harness.sides import export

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
    assert first.returncode == 1 and "Our prepare never ran" in first.stdout, first.stderr
    second = python(*command, "test_own.py")
    assert second.returncode == 1 and "test_unlike: graph 0 differs in code" in second.stdout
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
    assert names and [name for name in names if f"def {name}(" not in tests] == []
