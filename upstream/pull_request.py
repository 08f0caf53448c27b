"""Leave our changes in a clean pytorch/ao checkout, and print the description of each.

python -m upstream.pull_request CHECKOUT [--change ordering|names|rings]

It commits nothing and submits nothing. CONTRIBUTING.md has the remaining steps.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
from pathlib import Path

from .transplant import CHANGES, REMOVED, Refusal, new_prepare, new_tests

PREPARE = "torchao/quantization/pt2e/prepare.py"
TESTS = "test/quantization/pt2e/test_quantize_pt2e.py"


def _run(checkout: Path, *command: str, text: str = "") -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, cwd=checkout, input=text, capture_output=True, encoding="utf-8"
        )
    except OSError as error:
        raise Refusal(f"Could not run {command[0]}: {error}. Install it.") from None


def _formatted(checkout: Path, ruff: list[str], path: str, text: str) -> str:
    """`text` with its imports sorted and its lines wrapped, by the checkout's own config."""
    for step in (["check", "--fix"], ["format"]):
        result = _run(
            checkout, *ruff, *step, "--no-cache", "--stdin-filename", path, "-", text=text
        )
        if result.returncode:
            raise Refusal(f"ruff {step[0]} failed on the new {path}:\n{result.stderr}")
        text = result.stdout
    return text


def change(checkout: Path, ruff: list[str], changes: tuple[str, ...]) -> dict[str, str]:
    """The new text of each file. It writes nothing."""
    edits = {PREPARE: new_prepare, TESTS: new_tests}
    if missing := [path for path in (*edits, "ruff.toml") if not (checkout / path).is_file()]:
        raise Refusal(
            f"Unknown layout: {checkout} needs {' and '.join(missing)}, as pytorch/ao has."
        )
    files = {
        path: edit((checkout / path).read_text("utf-8"), changes) for path, edit in edits.items()
    }
    status = _run(checkout, "git", "status", "--porcelain")
    if status.returncode:
        raise Refusal(f"{checkout} is not a git checkout. Clone pytorch/ao.")
    if status.stdout:
        raise Refusal(f"The work tree is not clean. Commit or stash these first:\n{status.stdout}")
    gone = "|".join(REMOVED)
    if users := _run(checkout, "git", "grep", "-lwE", gone, "--", "*.py", f":!{PREPARE}").stdout:
        raise Refusal(f"Unknown layout: these files use functions that would go:\n{users}")
    return {path: _formatted(checkout, ruff, path, text) for path, text in files.items()}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m upstream.pull_request", description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--ruff", help="the ruff to format with (default: this environment's)")
    parser.add_argument("--change", choices=CHANGES, help="make only this one (default: all three)")
    args = parser.parse_args()
    changes = (args.change,) if args.change else CHANGES
    ruff = [args.ruff] if args.ruff else [sys.executable, "-m", "ruff"]
    try:
        files = change(args.checkout, ruff, changes)
    except Refusal as refusal:
        print(f"{refusal}\nNothing was changed.", file=sys.stderr)
        return 1
    for path, text in files.items():
        (args.checkout / path).write_text(text, encoding="utf-8")
        print(f"Wrote {args.checkout / path}", file=sys.stderr)
    for name in changes:
        print(Path(__file__).with_name(f"description_{name}.md").read_text("utf-8"))
    return 0


if __name__ == "__main__":
    sys.exit(main())
