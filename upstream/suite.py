"""Run torchao's test/quantization with stock and with our steps, and compare.

python -m upstream.suite CHECKOUT [FILE ...] [-k EXPRESSION]

Outcomes and prepared graphs are kept in the work folder, so a second run goes on where the
first stopped. Our side starts afresh when the code of our steps has changed.
"""

from __future__ import annotations

import argparse
import ast
import hashlib
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from harness.table import table

from .journal import Journal
from .verdict import COLUMNS, Verdict, judge

ROOT = Path(__file__).resolve().parent.parent
SUITE = Path("test/quantization")
_NO_STEPS = {"report", "runner", "tuning", "calibrating"}
_NO_STEPS |= {"mixing.py", "__main__.py", "pytest_plugin.py"}


def _code_digest() -> str:
    """Changes with the code of our steps, but not with its comments or docstrings."""
    digest = hashlib.sha256()
    for path in sorted((ROOT / "torchao_pt2e_fix").rglob("*.py")):
        if _NO_STEPS.isdisjoint(path.relative_to(ROOT).parts):
            tree = ast.parse(path.read_text(encoding="utf-8"))
            for node in ast.walk(tree):
                if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                    node.value.value = ""
            digest.update(ast.dump(tree).encode())
    return digest.hexdigest()[:10]


def _copy_tests(checkout: Path, tree: Path) -> None:
    """Run from the checkout, the tests would import its torchao and not the installed one."""
    if not (tree / "pytest.ini").exists():
        shutil.copytree(checkout / "test", tree / "test", dirs_exist_ok=True)
        (tree / "pytest.ini").touch()


def _run(tree: Path, file: Path, side: str, journal: Journal, filters: list[str]) -> None:
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    command += ["-p", "upstream.recorder", f"--side={side}", f"--journal={journal.path}"]
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    log = journal.path.with_suffix(".log")
    log.parent.mkdir(parents=True, exist_ok=True)
    while True:
        journal.add(started=None, chosen=None)
        with log.open("a", encoding="utf-8") as output:
            status = subprocess.run(
                [*command, *filters, str(SUITE / file)],
                cwd=tree,
                env={**os.environ, "PYTHONHASHSEED": "0", "PYTHONPATH": paths},
                stdout=output,
                stderr=subprocess.STDOUT,
            ).returncode
        if journal.latest("chosen") is None:
            sys.exit(f"pytest did not start on {file}. See {log}")
        last = journal.latest("started")
        if last is None or last in journal.results():
            return
        if status in (2, -2, -9, -15):
            sys.exit(f"Interrupted in {last}. Run the same command to go on.")
        journal.add(test=last, outcome="failed", graphs=[])  # It took the interpreter down.


def _files(parser: argparse.ArgumentParser, args: argparse.Namespace) -> list[Path]:
    folder = args.checkout / SUITE
    found = sorted(path.relative_to(folder) for path in folder.rglob("test_*.py"))
    if not args.files:
        return [f for f in found if args.all or "pt2e" in (folder / f).read_text(encoding="utf-8")]
    chosen = []
    for name in args.files:
        matches = [f for f in found if (folder / f).resolve().match(name)]
        if not matches:
            parser.error(f"{folder} has no test file {name}")
        chosen += matches
    return list(dict.fromkeys(chosen))


def _arguments() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(prog="python -m upstream.suite", description=__doc__)
    parser.add_argument("checkout", type=Path, help="pytorch/ao at the installed release's tag")
    parser.add_argument("files", nargs="*", help="by default, each file that mentions pt2e")
    parser.add_argument("--all", action="store_true", help="also the files that do not")
    parser.add_argument("-k", help="as in pytest")
    parser.add_argument("--sample", type=int, help="at most this many tests of each file")
    parser.add_argument("--seed", type=int, default=0, help="chooses the sample")
    parser.add_argument("--work", type=Path, help="default: a folder under ~/.cache")
    args = parser.parse_intermixed_args()
    marker, installed = args.checkout / "version.txt", version("torchao").partition("+")[0]
    if not marker.is_file() or not (args.checkout / SUITE).is_dir():
        parser.error(
            f"{args.checkout} is no checkout of pytorch/ao: it needs version.txt and {SUITE}"
        )
    if (release := marker.read_text().strip()) != installed:
        parser.error(
            f"the checkout is at {release}, not {installed}. Run git checkout v{installed}"
        )
    cache = Path.home() / ".cache" / "torchao_pt2e_fix" / f"suite-{installed}-{version('torch')}"
    args.work = (args.work or cache).resolve()
    return parser, args


def main() -> int:
    parser, args = _arguments()
    files, tree = _files(parser, args), args.work / "tree"
    filters = ["-k", args.k] if args.k else []
    filters += [f"--sample={args.sample}", f"--sample-seed={args.seed}"] if args.sample else []
    _copy_tests(args.checkout, tree)
    differences = (ROOT / "docs" / "differences.md").read_text(encoding="utf-8")
    folders = {"stock": args.work / "stock", "ours": args.work / f"ours-{_code_digest()}"}
    rows, total = [], Verdict()
    for file in files:
        journals = {side: Journal(folder / f"{file}.jsonl") for side, folder in folders.items()}
        for side, journal in journals.items():
            print(f"{file} with {side}", file=sys.stderr)
            _run(tree, file, side, journal, filters)
        verdict = judge(journals["stock"], journals["ours"], differences)
        rows.append([file, *(verdict.counts[column] for column in COLUMNS)])
        total.counts += verdict.counts
        total.problems += verdict.problems
        total.our_calls += verdict.our_calls
    rows.append(["Total", *(total.counts[column] for column in COLUMNS)])
    print(table(["File", *map(str.capitalize, COLUMNS)], rows))
    if not total.our_calls:
        total.problems.append("Our prepare never ran, so this compared nothing.")
    print(
        *total.problems, f"Our prepare made {total.our_calls} graphs. Logs: {args.work}", sep="\n"
    )
    return 1 if total.problems else 0


if __name__ == "__main__":
    sys.exit(main())
