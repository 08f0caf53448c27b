"""Run an unmodified script or module, and its child processes, with our steps installed."""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from . import __version__, _affinity  # noqa: I001
from .compat.flow import check_torchao
from .compat.releases import CompatibilityError

_NAME = "torchao-pt2e-fix"
_STARTUP = Path(__file__).resolve().parent / "runner" / "startup"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=_NAME,
        usage="%(prog)s [options] (script.py | -m module | -c code) [args]",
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
    parser.add_argument(
        "--keep-float",
        metavar="PATTERN",
        action="append",
        default=[],
        help="leave these nodes or modules unquantized (repeatable)",
    )
    parser.add_argument("--exact", action="store_true", help="use Options(exact=True)")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    return parser


def _split(argv: list[str]) -> tuple[list[str], list[str]]:
    """Split the command line into our own options and the command to run.

    All that follows the script's name belongs to the script.
    """
    at = 0
    while at < len(argv) and argv[at].startswith("-") and argv[at] != "-":
        if argv[at] == "--":
            return argv[:at], argv[at + 1 :]
        if (flag := argv[at][:2]) in ("-m", "-c"):
            return argv[:at], [flag, *filter(None, [argv[at][2:]]), *argv[at + 1 :]]
        at += 2 if argv[at] in ("--report", "--isolate", "--keep-float") else 1
    return argv[:at], argv[at:]


def _check(parser: argparse.ArgumentParser, report: Path | None, command: list[str]) -> None:
    """Exit with a usage message if the command or the report's path cannot work."""
    if command in ([], ["-m"], ["-c"]):
        parser.error("name a script, a module after -m, or code after -c")
    if report and report.suffix.lower() not in (".html", ".htm", ".json"):
        parser.error(f"--report {report}: the name must end in .html or .json")
    if report and (not report.parent.is_dir() or report.is_dir()):
        parser.error(f"--report {report}: name a file in a folder that exists")
    if command[0] == "-m":
        sys.path.append(os.getcwd())
        top = command[1].partition(".")[0]
        if not top or not importlib.util.find_spec(top):
            parser.error(f"there is no module named {command[1]!r}")
    elif command[0] not in ("-c", "-") and not Path(command[0]).exists():
        parser.error(f"there is no file {command[0]!r}. To run a module, use -m")


def _launch(settings: dict[str, object], command: list[str]) -> NoReturn:
    """Start Python afresh, so that the program is the first to import torch."""
    path = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "TORCHAO_PT2E_FIX_RUN": json.dumps(settings)}
    flags = vars(subprocess)["_args_from_interpreter_flags"]()
    for name, value in sys._xoptions.items():  # That function knows only some of them.
        flags += ["-X", name if value is True else f"{name}={value}"]
    if _affinity.CPUS:
        os.sched_setaffinity(0, _affinity.CPUS)
    if getattr(sys.stdout, "write_through", False):
        flags.append("-u")
    arguments = [sys.executable, *flags, str(_STARTUP / "launch.py"), *command]
    if os.name == "nt":  # There, exec would return to the shell at once.
        sys.exit(subprocess.call(arguments, env=environment))
    os.execve(sys.executable, arguments, environment)


def main() -> None:
    """Check the arguments, and replace this process by one that runs the user's program."""
    parser = _parser()
    ours, command = _split(sys.argv[1:])
    args = parser.parse_args(ours)
    _check(parser, args.report, command)
    try:
        check_torchao()
    except CompatibilityError as error:
        sys.exit(f"{_NAME}: {error}")
    ledger = None
    if args.report or args.isolate or args.keep_float:
        descriptor, ledger = tempfile.mkstemp(prefix=f"{_NAME}-")
        os.close(descriptor)
    report = args.report and str(args.report.absolute())  # The script may change directory.
    _launch({**vars(args), "report": report, "ledger": ledger}, command)


if __name__ == "__main__":
    main()
