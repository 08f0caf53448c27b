"""`python -m torchao_pt2e_fix`, the pytest plugin and the quickstart, each in a new process."""

import json
import re
import runpy
import socket
import sys

import pytest

from harness.processes import ROOT, python
from torchao_pt2e_fix.__main__ import main

QUANTIZE = """
def quantize(step=lambda m, x: -x.relu(), convert=True):
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from harness.models.graphs import ByFunction, annotate_sharing
    import copy, torch

    class Model(torch.nn.Module):
        forward = step

    ops = lambda nodes: [annotate_sharing(n) for n in nodes.values() if n.op == "call_function"]
    model = torch.export.export(Model(), (torch.ones(4),)).module()
    prepared = copy.deepcopy(prepare_pt2e(model, ByFunction(ops)))
    for seed in range(5):
        prepared(torch.linspace(-1, 1 + seed, 4))
    return convert_pt2e(prepared) if convert else None
"""

# What a program can tell about how it was started.
WITNESS = """
import atexit, json, os, pickle, sys

class Own:
    pass

names = [globals().get(key) for key in ("__file__", "__name__", "__package__")]
spec = __spec__ and __spec__.name
is_main = sys.modules["__main__"].__dict__ is globals()
print(json.dumps([sys.argv, sys.path, names, spec, is_main, "torch" in sys.modules, sys.flags]))
atexit.register(lambda: print(pickle.loads(pickle.dumps(Own())).__class__))
os.chdir(os.sep)
if "raise" in sys.argv:
    raise RuntimeError("the script's own")
sys.exit(7)
"""


def runner(*arguments, **settings):
    return python("-m", "torchao_pt2e_fix", *arguments, **settings)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the CPU affinity")
def test_the_program_keeps_its_cpus_and_its_x_options(monkeypatch):
    monkeypatch.setenv("OMP_PROC_BIND", "true")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    flags = "-X", "int_max_str_digits=700", "-X", "own"
    code = "-c", "import os, sys; print(os.sched_getaffinity(0), sorted(sys._xoptions.items()))"
    plain, ours = python(*flags, *code), python(*flags, "-m", "torchao_pt2e_fix", *code)
    assert ours.stdout == plain.stdout, ours.stderr
    assert "own" in plain.stdout, ours.stderr


@pytest.mark.parametrize(
    ("flags", "command"),
    [
        ([], ["jobs/job.py", "--report", "-m", "--", "-h", "raise"]),
        (["-b"], ["-mjobs.job", "-c"]),
        ([], ["-c", WITNESS, "x"]),
        ([], ["jobs"]),
    ],
    ids=["script", "module", "code", "folder"],
)
def test_the_runner_is_python(flags, command, tmp_path):
    (tmp_path / "jobs").mkdir()
    for name in ("job.py", "__main__.py"):
        (tmp_path / "jobs" / name).write_text(WITNESS)
    plain = python(*flags, *command, cwd=tmp_path)
    ours = python(*flags, "-m", "torchao_pt2e_fix", "--exact", *command, cwd=tmp_path)
    assert (ours.stdout, ours.returncode) == (plain.stdout, plain.returncode), ours.stderr
    assert ours.stderr.endswith(plain.stderr)
    assert "__main__.Own" in ours.stdout


def read_reports(folder):
    return {path.name: json.loads(path.read_text()) for path in sorted(folder.glob("out*.json"))}


def test_reports_are_measured_and_a_pattern_needs_only_one_model(tmp_path):
    script = QUANTIZE + "quantize(); quantize(lambda m, x: x.tanh().sin(), convert=False)"
    ours = ["--report", "out.json", "--isolate=ne*", "--isolate", "tanh", "--keep-float", ":sin:0"]
    result = runner(*ours, "-c", script, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    reports = read_reports(tmp_path)
    assert [len(reports[name]["groups"]) for name in ("out.json", "out-2.json")] == [2, 1]
    assert all(report["batches"] == 3 and report["sqnr"] > 25 for report in reports.values())


def test_a_pattern_that_no_model_matches_fails_the_run_at_its_end(tmp_path):
    result = runner("--isolate", "rleu", "-c", QUANTIZE + "quantize(); print('done')")
    assert (result.returncode, result.stdout) == (1, "done\n")
    assert "'rleu' matches no node name and no module path. The nearest" in result.stderr


FAMILY = """
import multiprocessing, subprocess, sys

def child():
    import torchao_pt2e_fix  # before torchao itself
    quantize()

if __name__ == "__main__":
    if sys.argv[1:]:
        quantize()
        sys.exit()
    idle = "import sys, builtins; print('torch' in sys.modules, builtins.customized)"
    subprocess.run([sys.executable, "-c", idle], check=True)
    torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={PORT}"]
    subprocess.run([sys.executable, *torchrun, __file__, "worker"], check=True)
    process = multiprocessing.get_context("spawn").Process(target=child)
    process.start()
    process.join()
    raise RuntimeError("the script's own")
"""


def test_children_inherit_our_steps_and_write_their_own_reports(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (tmp_path / "job.py").write_text(f"PORT = {port}\n{QUANTIZE}{FAMILY}")
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.customized = 'yes'")
    ours = ["--report", "out.json", "--isolate", "neg"]
    result = runner(*ours, "job.py", cwd=tmp_path, path=[tmp_path, ROOT])
    assert result.stdout == "False yes\n", result.stderr
    assert "the script's own" in result.stderr, result.stderr
    reports = read_reports(tmp_path)
    assert [bool(re.fullmatch(r"out-pid\d+\.json", name)) for name in reports] == [True, True]
    assert all(len(report["groups"]) == 2 and report["sqnr"] for report in reports.values())
    assert "error:" not in result.stderr
    assert "no model was prepared" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "name a script"),
        (["-c"], "code after -c"),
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
    assert caught.value.code == 2
    assert words in capsys.readouterr().err


A_BACKENDS_TEST = """
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e
from harness.models.small import conv_net, image, pooling_block
from harness.backends.quantizers import BACKENDS

def test_a_model_on_which_stock_recurses():
    backend = BACKENDS["cortex-m"]
    prepare_pt2e(backend.export(conv_net(pooling_block), (image(),)), backend.quantizer())
"""


def test_a_backends_own_test_passes_only_under_the_plugin(tmp_path):
    (tmp_path / "test_backend.py").write_text(A_BACKENDS_TEST)
    with pytest.raises(RecursionError):
        runpy.run_path(tmp_path / "test_backend.py")["test_a_model_on_which_stock_recurses"]()
    result = python("-m", "pytest", "-q", "-p", "torchao_pt2e_fix.pytest_plugin", cwd=tmp_path)
    assert "1 passed" in result.stdout
    assert "1 call reached our prepare" in result.stdout


def test_the_quickstart():
    result = python("examples/quickstart.py")
    assert "RecursionError" in result.stdout, result.stderr
    assert "explicit" in result.stdout, result.stderr
    assert "left-in-float" not in result.stdout
    assert float(re.search(r"([\d.]+) dB", result.stdout)[1]) > 30
