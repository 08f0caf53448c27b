"""The benchmarks' quick modes. Times are not judged."""

import json

import pytest

from benchmarks.measure import ONCE, Contest, Schedule
from benchmarks.never_worse import KNOWN_FAULTS, is_known
from benchmarks.tuning import Result, Row, missed_targets
from benchmarks.workloads import shared_chain
from harness.models.random_models import random_steps, shrink
from harness.processes import python


def test_speed(tmp_path):
    files = ["--json", tmp_path / "speed.json", "--plot", tmp_path / "speed.png"]
    result = python("-m", "benchmarks.speed", "--quick", *files)
    assert result.returncode == 0, result.stderr
    assert "Times faster" in result.stdout, result.stderr
    rows = json.loads((tmp_path / "speed.json").read_text())["rows"]
    assert {row["table"] for row in rows} == {"versus", "growth", "huge"}
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")


def test_runs_take_turns_and_get_their_means():
    times = iter([1, 10, 2, 20, 6, 60])
    means = Schedule(3, 0).mean_seconds({"a": times.__next__, "b": times.__next__})
    assert means == {"a": 3, "b": 30}


def test_a_contest_fails_if_the_graphs_differ():
    sizes = iter([3, 4])
    contest = Contest(lambda: shared_chain(next(sizes)), ["stock", "ours"])
    with pytest.raises(AssertionError, match="different graphs"):
        ONCE.mean_seconds(contest.runs)


def test_robustness(tmp_path):
    result = python("-m", "benchmarks.robustness", "--quick", "--json", tmp_path / "out.json")
    assert result.returncode == 0, result.stdout + result.stderr
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    against_float = [results.pop(part) for part in ("writes", "norms", "norms-qat")]
    assert {trial["ours"] for trials in against_float for trial in trials} == {"right"}
    assert {trial["ours"] for trials in results.values() for trial in trials} == {"ran"}
    assert len(results) >= 15


def test_calls(tmp_path):
    result = python("-m", "benchmarks.calls", "--quick", "--json", tmp_path / "out.json")
    assert result.returncode == 0, result.stderr
    assert "Exponent" in result.stdout, result.stderr
    assert len(json.loads((tmp_path / "out.json").read_text())["growth"]) == 7


def test_a_failing_model_shrinks_to_its_cause():
    def has_cat(steps):
        return any(name == "cat" for name, _ in steps)

    failing = list(filter(has_cat, map(random_steps, range(20))))
    assert len(failing) > 5
    for steps in failing:
        ((name, operands),) = shrink(steps, has_cat)
        assert name == "cat"
        assert set(operands) <= {0, 1}


def test_never_worse(tmp_path):
    sizes = (
        "--first=2",
        "--programs=2",
        "--softmaxes=1",
        "--architectures=resnet",
        "--convnets=1",
        "--variants=1",
    )
    result = python(
        "-m", "benchmarks.never_worse", *sizes, "--quantizers=xnnpack", "--keep", tmp_path
    )
    assert result.stdout.count("Least gain") == 2
    assert result.returncode == 0, result.stdout + result.stderr
    assert "| Total" in result.stdout, result.stdout + result.stderr
    assert len(list(tmp_path.iterdir())) >= 2


@pytest.mark.parametrize(("seed", "fault"), KNOWN_FAULTS.items())
def test_only_the_known_fault_of_a_seed_is_let_through(seed, fault):
    assert is_known(seed, f"{fault}('It failed.')")
    assert not is_known(seed, "part 0/0 has 3 dB, and 40 with stock")
    assert not is_known(seed + 1, fault)


def test_calibration():
    result = python("-m", "benchmarks.calibration", "--quick")
    assert result.returncode == 0, result.stderr
    assert "| ResNet-50" in result.stdout, result.stderr


def test_report_cost():
    result = python("-m", "benchmarks.report_cost", "--quick")
    assert result.returncode == 0, result.stderr
    assert "| large-output" in result.stdout, result.stderr


def test_a_tuned_row_misses_its_targets_if_it_is_beaten_large_or_slow():
    def misses(tuned):
        rows = {"float": Row(0, 40, 1), "int8": Row(-2, 10, 0.4), "tuned": tuned}
        return len(list(missed_targets("resnet18-0", Result(rows, Reached, 0))))

    class Reached:
        reached = True

    rows = [Row(-1, 12, 0.6), Row(-3, 12, 0.6), Row(-1, 14, 0.6), Row(-1, 12, 0.9)]
    assert list(map(misses, rows)) == [0, 1, 1, 1]
