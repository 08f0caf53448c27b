"""The tutorial's code runs, and prints what the page shows, but for the figures."""

import re

import pytest

from harness.processes import ROOT


@pytest.mark.usefixtures("without_gradients")  # It also restores the mode that the tutorial sets.
def test_the_tutorial(tmp_path, monkeypatch, capsys):
    blocks = re.findall(r"```(\w*)\n(.*?)```", (ROOT / "docs" / "tutorial.md").read_text(), re.S)
    monkeypatch.chdir(tmp_path)
    exec("\n".join(code for language, code in blocks if language), {"__name__": "tutorial"})
    printed = "".join(capsys.readouterr())
    shown = [line for language, text in blocks if not language for line in text.splitlines()]
    assert len(shown) > 5
    for line in (line for line in shown if not line[0].isdigit()):  # Kinds of op may trade places.
        assert re.sub(r"-?[\d.]*\d", "", line) in re.sub(r"-?[\d.]*\d", "", printed)
    assert float(re.search(r"a cosine of ([\d.]+)", printed)[1]) >= 0.96
    assert (tmp_path / "minilm.pte").stat().st_size > 1e7
