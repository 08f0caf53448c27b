"""`python -m torchao_pt2e_fix`, the pytest plugin and the examples, each in a new process."""

import json
import re
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from harness.processes import python
from torchao_pt2e_fix.__main__ import main

SCRIPT = """
import json, os, sys
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from harness.graphs import ByFunction, annotate_sharing
from harness.models import Net, image
from harness.sides import export

print(json.dumps([sys.argv, __name__, sys.path[0], sys.modules["__main__"].__dict__ is globals()]))
os.chdir(os.sep)
quantizer = ByFunction(lambda nodes: [annotate_sharing(nodes[n]) for n in ("relu", "neg")])
for _ in range(2):
    prepared = prepare_pt2e(export(Net(lambda m, x: -x.relu()), image()), quantizer)
    prepared(image())
    convert_pt2e(prepared)
if "raise" in sys.argv:
    raise RuntimeError("the script's own")
sys.exit(7)
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs" / "job.py").write_text(SCRIPT)
    return tmp_path / "jobs" / "job.py"


def test_a_script_keeps_its_arguments_and_exit_status(script, tmp_path):
    command = ["jobs/job.py", "--report", "-m", "--", "-h"]
    ours = ["--report", "out.json", "--isolate=ne*"]
    result = python("-m", "torchao_pt2e_fix", *ours, *command, cwd=tmp_path)
    assert result.returncode == 7, result.stderr
    assert json.loads(result.stdout) == [command, "__main__", str(script.parent.resolve()), True]
    for name in ("out.json", "out-2.json"):
        assert len(json.loads((tmp_path / name).read_text())["groups"]) == 2


def test_a_module_that_fails_still_leaves_its_reports(script, tmp_path):
    command = ["--report", "out.html", "-m", "jobs.job", "raise"]
    result = python("-m", "torchao_pt2e_fix", *command, cwd=tmp_path)
    assert result.returncode == 1 and "the script's own" in result.stderr
    assert json.loads(result.stdout) == [[str(script), "raise"], "__main__", str(tmp_path), True]
    assert "Observer sharing" in (tmp_path / "out-2.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "name a script"),
        (["missing.py"], "no file 'missing.py'"),
        (["-m", "missing_module"], "no module named"),
        (["--report", "job.py", "job.py"], "must end in .html or .json"),
        (["--report", "missing/out.html", "job.py"], "a folder that exists"),
    ],
)
def test_a_wrong_command_line(arguments, words, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["torchao-pt2e-fix", *arguments])
    monkeypatch.setattr("sys.path", list(sys.path))
    with pytest.raises(SystemExit) as caught:
        main()
    assert caught.value.code == 2 and words in capsys.readouterr().err


def test_executorchs_quantizer_tests_pass_under_the_plugin(tmp_path):
    folder = Path(*find_spec("executorch").submodule_search_locations)
    folder /= "backends/xnnpack/test/quantizer"
    for name in ("test_pt2e_quantization.py", "test_xnnpack_quantizer.py"):
        (tmp_path / name).write_bytes((folder / name).read_bytes())
    quick = " or ".join("same_node inplace_add obs_sharing propagate multi_users save".split())
    result = python(
        "-m", "pytest", "-q", "-p", "torchao_pt2e_fix.pytest_plugin", "-k", quick, cwd=tmp_path
    )
    assert result.returncode == 0 and "6 passed" in result.stdout, result.stdout
    assert int(re.search(r"torchao_pt2e_fix: (\d+) calls reached", result.stdout)[1]) >= 6


def test_the_quickstart():
    result = python("examples/quickstart.py")
    assert "RecursionError" in result.stdout and "explicit" in result.stdout, result.stderr
    assert float(re.search(r"([\d.]+) dB", result.stdout)[1]) > 30


def test_the_isolation_example():
    result = python("examples/isolate.py")
    before, after = map(float, re.findall(r"(-?[\d.]+) dB", result.stdout))
    assert before < 10 and after > 35 and "isolate=['cat']" in result.stdout
