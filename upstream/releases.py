"""Run the tests on each supported set of releases, and tell which of torchao's faults each has.

python -m upstream.releases --work DIR [--main CHECKOUT]

It needs micromamba, because conda-forge has the CPU builds of the older torch releases.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from harness.table import table

from .reproduce import REPRODUCED

ROOT = Path(__file__).resolve().parent.parent


class Releases(NamedTuple):
    torchao: str  # "main" is the checkout
    torch: str
    python: str
    executorch: str | None = None  # With it, the tests with shipped quantizers run too.
    from_pypi: bool = False  # conda-forge has no such torch yet


SETS = [
    Releases("0.13.0", "2.8.0", "3.10"),
    Releases("0.14.0", "2.9.1", "3.11"),
    Releases("0.14.1", "2.9.1", "3.11"),
    Releases("0.15.0", "2.9.1", "3.11"),
    Releases("0.15.0", "2.10.0", "3.12"),
    Releases("0.16.0", "2.10.0", "3.12"),
    Releases("0.17.0", "2.12.1", "3.11"),
    Releases("0.18.0", "2.13.0", "3.11", executorch="1.4.1", from_pypi=True),
    Releases("0.18.0", "2.14.1", "3.13"),
    Releases("0.18.0", "2.16.0", "3.11", from_pypi=True),
    Releases("main", "2.16.0", "3.11", from_pypi=True),
]
TEST_TOOLS = ["pytest", "expecttest", "hypothesis", "numpy", "graphviz", "tqdm", "setuptools"]
BACKEND_TOOLS = ["py-cpuinfo", "transformers>=5,<6"]
# The rest imports no ExecuTorch.
NOT_CORE = ["test/backends", "test/project", "test/runner", "test/report/test_page.py"]
CORE = ["test", *(f"--ignore={path}" for path in NOT_CORE)]


def _once(folder: Path, commands: list[list[str]]) -> None:
    if not (folder / ".complete").exists():
        shutil.rmtree(folder, ignore_errors=True)
        for command in commands:
            subprocess.run(command, check=True)
        (folder / ".complete").touch()


def _install(work: Path, chosen: Releases, main: Path) -> tuple[Path, Path]:
    """An interpreter with torch, and a folder with torchao. Finished steps are not repeated."""
    prefix = work / f"torch-{chosen.torch}-py{chosen.python}"
    interpreter = prefix / "bin" / "python"
    pip = [str(interpreter), "-m", "pip", "install", "-q", "--no-compile"]
    create = ["micromamba", "create", "-qy", "-p", str(prefix), "-c", "conda-forge", "pip"]
    create.append(f"python={chosen.python}")
    tools = [f"torch=={chosen.torch}", *TEST_TOOLS] if chosen.from_pypi else TEST_TOOLS
    if chosen.executorch:
        tools = [*tools, f"executorch[ethos-u]=={chosen.executorch}", *BACKEND_TOOLS]
    if not chosen.from_pypi:
        create.append(f"pytorch-cpu={chosen.torch}")
    _once(prefix, [create, pip + tools])
    target = work / f"torchao-{chosen.torchao}-py{chosen.python}"
    if chosen.torchao == "main":  # Its own test/ would hide ours.
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(main / "torchao", target / "torchao")
    else:
        _once(target, [[*pip, "--no-deps", "--target", str(target), f"torchao=={chosen.torchao}"]])
    return interpreter, target


def _environment(target: Path) -> dict[str, str]:
    return {**os.environ, "PYTHONPATH": os.pathsep.join([str(target), str(ROOT)])}


def faults_gone(interpreter: Path, target: Path) -> str:
    """Name the reproducers that do not show their fault with the torchao in `target`.

    Once every supported release has fixed one, the step of ours that works around it can go.
    """
    command = [str(interpreter), "-m", "upstream.reproduce"]
    output = subprocess.check_output(command, cwd=ROOT, env=_environment(target), text=True)
    outcomes = json.loads(output)
    return "; ".join(f"{name}: {x}" for name, x in outcomes.items() if x != REPRODUCED) or "none"


def _test(interpreter: Path, target: Path, tests: list[str], log: Path) -> tuple[bool, str]:
    with log.open("w", encoding="utf-8") as file:
        status = subprocess.run(
            [str(interpreter), "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests],
            cwd=ROOT,
            env=_environment(target),
            stdout=file,
            stderr=subprocess.STDOUT,
        ).returncode
    lines = log.read_text(encoding="utf-8").splitlines()
    return status == 0, next((line for line in reversed(lines) if " passed" in line), "no result")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m upstream.releases", description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help="keeps environments and logs")
    parser.add_argument("--main", type=Path, help="a checkout of pytorch/ao's main branch")
    parser.add_argument("--only", nargs="+", help="these versions of torchao or of torch")
    parser.add_argument("--slow", action="store_true", help="also the slow ones among the tests")
    args = parser.parse_args()
    if not shutil.which("micromamba"):
        parser.error("micromamba is not on PATH. Install it first.")
    work = args.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    rows, passed = [], True
    for chosen in SETS:
        if args.only and {*args.only}.isdisjoint(chosen[:2]):
            continue
        log = work / f"{chosen.torchao}-{chosen.torch}.log"
        print(f"torchao {chosen.torchao} with torch {chosen.torch}: {log}", file=sys.stderr)
        tests = list(CORE)
        if chosen.executorch:
            tests = ["test/test_quantize_pt2e.py", "test/backends"]
        elif not args.slow:
            tests += ["-m", "not slow"]
        gone = ""
        try:
            if chosen.torchao == "main" and not args.main:
                ok, summary = True, "not run: it needs --main"
            else:
                installed = _install(work, chosen, args.main)
                (ok, summary), gone = _test(*installed, tests, log), faults_gone(*installed)
        except subprocess.CalledProcessError as error:
            ok, summary = False, f"not run: {' '.join(error.cmd)} failed"
        rows.append([*chosen[:3], chosen.executorch or "", summary, gone])
        passed &= ok
    print(table(["torchao", "torch", "Python", "ExecuTorch", "Tests", "Faults gone"], rows))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
