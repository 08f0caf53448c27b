"""The examples run as scripts, in this process, which has ExecuTorch loaded already."""

import re
import runpy

import pytest

from harness.processes import ROOT


@pytest.fixture
def output_of(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_isolation_example(output_of):
    output = output_of("isolate.py")
    before, after = map(float, re.findall(r"output has (-?[\d.]+) dB", output))
    assert before < 10
    assert after > 35
    assert "isolate=['cat']" in output


def test_the_qat_example(output_of):
    output = output_of("qat.py")
    first, last = map(float, re.findall(r"loss ([\d.]+)", output))
    assert last < first / 2
    assert "0 batch norms left" in output
    assert float(re.search(r"([\d.]+) dB", output)[1]) > 25


def test_the_minilm_example(output_of, tmp_path):
    output = output_of("minilm_to_pte.py", tmp_path / "minilm.pte")
    assert (tmp_path / "minilm.pte").stat().st_size < 25e6
    assert float(re.search(r"([\d.]+) at worst", output)[1]) > 0.995


def test_the_gpt2_example(output_of, tmp_path):
    output = output_of("gpt2_to_pte.py", tmp_path / "gpt2.pte")
    assert (tmp_path / "gpt2.pte").stat().st_size < 250e6
    assert int(re.search(r"(\d+)% of its tokens", output)[1]) >= 85


def test_the_example_that_tunes(output_of):
    output = output_of("tune.py")
    assert "Reached: " in output
    assert float(re.search(r"On other digits: ([\d.]+)%", output)[1]) > 90


@pytest.mark.parametrize("backend", ["ethos_u", "cortex_m", "cadence"])
def test_the_examples_for_microcontrollers(output_of, backend):
    output = output_of(f"{backend}.py")
    assert float(re.search(r"Lowered: output has ([\d.]+) dB", output)[1]) > 25
    assert "lowering-" not in output
