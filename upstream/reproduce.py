"""Run every script in reproducers/ in one process, and print what each shows.

python -m upstream.reproduce

Under `python -m torchao_pt2e_fix -m upstream.reproduce`, none reproduces its fault.
"""

import contextlib
import json
import runpy
import sys
from pathlib import Path

import torch

REPRODUCED, FIXED = "reproduced", "fixed"


def outcome_of(script: Path) -> str:
    """Return `REPRODUCED`, `FIXED`, or the error with which the script failed otherwise."""
    torch.manual_seed(0)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            runpy.run_path(str(script), run_name="__main__")
    except Exception as error:  # An older torchao may fail in any way, and that is the outcome.
        is_the_fault = isinstance(error, AssertionError) and str(error).startswith("Reproduced")
        return REPRODUCED if is_the_fault else f"fails with {error!r:.100}"
    return FIXED


if __name__ == "__main__":
    scripts = sorted(Path(__file__).with_name("reproducers").glob("*.py"))
    print(json.dumps({script.stem: outcome_of(script) for script in scripts}, indent=1))
