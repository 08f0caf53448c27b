"""Run a script, a module or a command as `python` does, and then judge the whole run.

python launch.py (script.py | -m module | -c code | -) [args]
"""

from __future__ import annotations

import atexit
import builtins
import importlib.machinery
import json
import os
import pkgutil
import runpy
import sys
import threading
import types
from typing import Any

_NAME = "torchao-pt2e-fix"
_HERE = os.path.dirname(os.path.abspath(__file__))
_run_module_as_main: Any = vars(runpy)["_run_module_as_main"]  # It is what `python -m` calls.


def _run(command: list[str]) -> None:
    """Run the command in a fresh `__main__`, with the `sys.argv` and `sys.path` of `python`."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    main.__loader__ = importlib.machinery.BuiltinImporter
    first = command[0]
    path = os.path.join(os.getcwd(), command[0])

    def start(argv: list[str], folder: str) -> None:
        sys.argv = argv
        if not getattr(sys.flags, "safe_path", sys.flags.isolated):
            sys.path.insert(0, folder)

    if first == "-m":
        start(["-m", *command[2:]], os.getcwd())
        _run_module_as_main(command[1])
    elif first == "-c":
        start(["-c", *command[2:]], "")
        exec(compile(command[1], "<string>", "exec", dont_inherit=True), vars(main))
    elif first == "-":
        start(command, "")
        exec(compile(sys.stdin.buffer.read(), "<stdin>", "exec", dont_inherit=True), vars(main))
    elif pkgutil.get_importer(path):  # a folder or a zip file
        sys.argv = command
        sys.path.insert(0, path)
        _run_module_as_main("__main__", False)
    else:
        start(command, os.path.dirname(os.path.realpath(path)))
        vars(main).update(__file__=path, __cached__=None)
        if path.endswith(".pyc"):
            loader: Any = importlib.machinery.SourcelessFileLoader("__main__", path)
            code = loader.get_code("__main__")
        else:
            loader = importlib.machinery.SourceFileLoader("__main__", path)
            code = loader.source_to_code(loader.get_data(path), path)
        main.__loader__ = loader
        exec(code, vars(main))


def _hide_our_frames() -> None:
    """Make the traceback of an uncaught error start in the user's program."""
    show = sys.excepthook

    def hook(kind: Any, error: BaseException, frames: Any) -> None:
        while frames and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        show(kind, error.with_traceback(frames), frames)

    sys.excepthook = hook


class _Ledger:
    """The file in which each process's `_PatternLedger` notes the models that it prepares."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings
        self.has_errors = False

    def close(self) -> None:
        """Read and delete the file, and report each pattern that matched no model at all."""
        if os.getpid() != self.settings["pid"]:
            return  # A forked child has inherited this.
        with open(self.settings["ledger"], encoding="utf-8") as file:
            models = [json.loads(line) for line in file]
        os.remove(self.settings["ledger"])
        if self.settings["report"] and not models:
            print(f"{_NAME}: no model was prepared, so there is no report", file=sys.stderr)
        tried = [misses for misses in models if misses is not None]
        for pattern, message in next(iter(tried), {}).items():
            if all(pattern in misses for misses in tried):
                print(f"{_NAME}: error: {message}", file=sys.stderr)
                self.has_errors = True


def main() -> None:
    sys.path.insert(0, _HERE)
    import torchao_pt2e_fix_hook as hook

    hook.watch()  # With -E, -I or -S, our sitecustomize has not run.
    sys.path[:] = [folder for folder in sys.path if folder != _HERE]
    ledger = _Ledger({**json.loads(hook.settings), "pid": os.getpid()})
    os.environ[hook.VARIABLE] = hook.settings = json.dumps(ledger.settings)
    if ledger.settings["ledger"]:
        atexit.register(ledger.close)  # It comes first, and so runs last.
    try:
        _run(sys.argv[1:])
    except SystemExit as leaving:
        if leaving.code not in (None, 0):
            raise
    except BaseException:
        _hide_our_frames()
        raise
    if ledger.settings["isolate"] or ledger.settings["keep_float"]:
        # Threads and exit handlers may yet prepare a model, and no handler can set the status.
        vars(threading)["_shutdown"]()
        atexit._run_exitfuncs()
        sys.exit(1 if ledger.has_errors else 0)


if __name__ == "__main__":
    # This keeps our globals alive once the program has the name.
    launcher = sys.modules["__main__"]
    main()
