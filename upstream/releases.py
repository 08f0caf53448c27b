"""Run the core tests on each supported torchao release, with the torch of its time.

python -m upstream.releases --work DIR

It needs micromamba, because conda-forge has the CPU builds of the older torch releases.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from harness.table import table

ROOT = Path(__file__).resolve().parent.parent
PAIRS = [  # torchao, torch, Python
    ("0.13.0", "2.8.0", "3.10"),
    ("0.14.0", "2.9.1", "3.11"),
    ("0.14.1", "2.9.1", "3.11"),
    ("0.15.0", "2.9.1", "3.11"),
    ("0.15.0", "2.10.0", "3.12"),
    ("0.16.0", "2.10.0", "3.12"),
    ("0.17.0", "2.12.1", "3.11"),
    ("0.18.0", "2.14.1", "3.13"),
]
CORE = ["test/test_quantize_pt2e.py", "test/core"]
TEST_TOOLS = ["pytest", "expecttest", "hypothesis", "numpy", "graphviz", "tqdm", "setuptools"]


def _install(work: Path, torchao: str, torch: str, python: str) -> tuple[Path, Path]:
    """An interpreter with torch, and a folder with torchao. Finished steps are not repeated."""
    prefix, target = work / f"torch-{torch}-py{python}", work / f"torchao-{torchao}-py{python}"
    interpreter = prefix / "bin" / "python"
    pip = [str(interpreter), "-m", "pip", "install", "-q"]
    create = ["micromamba", "create", "-qy", "-p", str(prefix), "-c", "conda-forge"]
    steps = {
        prefix: [[*create, f"python={python}", f"pytorch-cpu={torch}", "pip"], pip + TEST_TOOLS],
        target: [[*pip, "--no-deps", "--target", str(target), f"torchao=={torchao}"]],
    }
    for folder, commands in steps.items():
        if not (folder / ".complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            for command in commands:
                subprocess.run(command, check=True)
            (folder / ".complete").touch()
    return interpreter, target


def _test(interpreter: Path, target: Path, log: Path) -> tuple[bool, str]:
    with log.open("w", encoding="utf-8") as file:
        status = subprocess.run(
            [str(interpreter), "-m", "pytest", "-q", "-p", "no:cacheprovider", *CORE],
            cwd=ROOT,
            env={**os.environ, "PYTHONPATH": os.pathsep.join([str(target), str(ROOT)])},
            stdout=file,
            stderr=subprocess.STDOUT,
        ).returncode
    lines = log.read_text(encoding="utf-8").splitlines()
    return status == 0, next((line for line in reversed(lines) if " in " in line), "no result")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m upstream.releases", description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help="keeps environments and logs")
    parser.add_argument("--only", nargs="+", choices=[pair[0] for pair in PAIRS])
    args = parser.parse_args()
    if not shutil.which("micromamba"):
        parser.error("micromamba is not on PATH. Install it first.")
    work = args.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    rows, passed = [], True
    for pair in PAIRS:
        if args.only and pair[0] not in args.only:
            continue
        log = work / f"{pair[0]}-{pair[1]}.log"
        print(f"torchao {pair[0]} with torch {pair[1]}: {log}", file=sys.stderr)
        try:
            ok, summary = _test(*_install(work, *pair), log)
        except subprocess.CalledProcessError as error:
            ok, summary = False, f"not run: {' '.join(error.cmd)} failed"
        rows.append([*pair, summary])
        passed &= ok
    print(table(["torchao", "torch", "Python", "Core tests"], rows))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
