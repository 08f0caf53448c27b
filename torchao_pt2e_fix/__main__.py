"""Run an unmodified script or module with our `prepare` installed."""

from __future__ import annotations

import argparse
import importlib.util
import os
import runpy
import sys
from pathlib import Path

from torch.fx import GraphModule

from . import __version__, prepare
from ._compat import CompatibilityError
from .options import Options
from .patch import install
from .report import explain

_NAME = "torchao-pt2e-fix"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=_NAME,
        usage="%(prog)s [options] (script.py | -m module) [args]",
        description=__doc__,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--report",
        metavar="FILE",
        type=Path,
        help="explain each prepared model in FILE (.html or .json), then FILE-2 and so on",
    )
    parser.add_argument(
        "--isolate",
        metavar="PATTERN",
        action="append",
        default=[],
        help="cut the implicit links at the inputs of these nodes or modules (repeatable)",
    )
    parser.add_argument("--exact", action="store_true", help="use Options(exact=True)")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    return parser


def _split(argv: list[str]) -> tuple[list[str], list[str]]:
    """Our own arguments, and the command. All that follows the script is the script's."""
    at = 0
    while at < len(argv) and argv[at].startswith("-") and argv[at] != "-m":
        if argv[at] == "--":
            return argv[:at], argv[at + 1 :]
        at += 2 if argv[at] in ("--report", "--isolate") else 1
    return argv[:at], argv[at:]


class _ReportWriter:
    """Writes each report as its model is prepared: converting takes the observers away."""

    def __init__(self, path: Path) -> None:
        self.path, self.count = path.absolute(), 0  # The script may change directory.

    def __call__(self, prepared: GraphModule) -> None:
        self.count += 1
        path = (
            self.path if self.count == 1 else self.path.with_stem(f"{self.path.stem}-{self.count}")
        )
        try:
            report = explain(prepared)
            text = report.to_json() if path.suffix.lower() == ".json" else report.to_html()
            path.write_text(text, encoding="utf-8")
        except Exception as error:  # The script's own work matters more than its report.
            print(f"{_NAME}: could not write {path}: {error}", file=sys.stderr)
        else:
            print(f"{_NAME}: wrote {path}", file=sys.stderr)


def _set_first_path(folder: str | None) -> None:
    if not getattr(sys.flags, "safe_path", False):
        sys.path[:1] = [] if folder is None else [folder]


def _run(parser: argparse.ArgumentParser, command: list[str]) -> None:
    if command[0] == "-m":
        _set_first_path(os.getcwd())
        sys.argv = ["-m", *command[2:]]
        top = command[1].partition(".")[0]
        if not top or not importlib.util.find_spec(top):
            parser.error(f"there is no module named {command[1]!r}")
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
    else:
        script = Path(command[0])
        if not script.exists():
            parser.error(f"there is no file {command[0]!r}. To run a module, use -m")
        _set_first_path(str(script.resolve().parent) if script.is_file() else None)
        sys.argv = command
        runpy.run_path(command[0], run_name="__main__")


def main() -> None:
    parser = _parser()
    ours, command = _split(sys.argv[1:])
    args = parser.parse_args(ours)
    if command in ([], ["-m"]):
        parser.error("name a script, or a module after -m")
    writer = None
    if args.report:
        if args.report.suffix.lower() not in (".html", ".htm", ".json"):
            parser.error(f"--report {args.report}: the name must end in .html or .json")
        if not args.report.parent.is_dir() or args.report.is_dir():
            parser.error(f"--report {args.report}: name a file in a folder that exists")
        prepare._on_result.append(writer := _ReportWriter(args.report))
    try:
        install(Options(isolate=args.isolate, exact=args.exact))
    except CompatibilityError as error:
        sys.exit(f"{_NAME}: {error}")
    try:
        _run(parser, command)
    finally:
        if writer and not writer.count:
            print(f"{_NAME}: no model was prepared, so there is no report", file=sys.stderr)


if __name__ == "__main__":
    main()
