"""Mutate the grouping code with cosmic-ray's operators, and list the mutants that tests miss.

pip install cosmic-ray; python -m benchmarks.mutants [FILE ...]

It works on a copy of the checkout. torch is imported once, and each mutant is tested in a fork.
"""

from __future__ import annotations

import ast
import difflib
import gc
import importlib
import itertools
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest
from cosmic_ray import plugins
from cosmic_ray.mutating import mutate_code

from harness.processes import ROOT

FILES = ["forest.py", "resolution.py", "implicit.py", "specs.py", "groups.py", "derived.py"]
TESTS = ["torchao_pt2e_fix/sharing", "test/sharing/test_grouping.py"]
SECONDS = 12  # of CPU time, several times what the tests need. An endless loop counts as caught.


def _without_types(source: str) -> str:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        for field in ("annotation", "returns"):
            if getattr(node, field, None):
                setattr(node, field, ast.Constant(None))
    return ast.dump(tree)


def mutants(source: str) -> Iterator[str]:
    seen = {_without_types(source)}
    for operator in map(plugins.get_operator, plugins.operator_names()):
        if operator.arguments():
            continue
        for occurrence in itertools.count():
            if (mutant := mutate_code(source, operator(), occurrence)) is None:
                break
            try:
                key = _without_types(mutant)
            except SyntaxError:  # It took the `**` of a dict for an operator.
                continue
            if key not in seen:
                seen.add(key)
                yield mutant


def passes(folder: Path) -> bool:
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == 0
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    for name in [x for x in sys.modules if x.partition(".")[0] in ("harness", "benchmarks")]:
        del sys.modules[name]
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS)
    os._exit(pytest.main(["-xq", "--assert=plain", "--tb=no", "-p", "no:cacheprovider", *TESTS]))


def main() -> None:
    for name in ("torchao.quantization.pt2e.quantize_pt2e", "networkx", "tqdm"):
        importlib.import_module(name)
    gc.freeze()
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    sys.dont_write_bytecode = True
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "copy"
        shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "build", "__pycache__"))
        if not passes(folder):
            sys.exit("The tests fail without any mutation.")
        for name in sys.argv[1:] or FILES:
            path = folder / "torchao_pt2e_fix" / "sharing" / name
            source, count, survivors = path.read_text(), 0, 0
            for mutant in mutants(source):
                path.write_text(mutant)
                count += 1
                if passes(folder):
                    survivors += 1
                    changes = difflib.unified_diff(source.split("\n"), mutant.split("\n"), n=0)
                    print(*list(changes)[3:], sep="\n", flush=True)
            path.write_text(source)
            print(f"{name}: {count} mutants, {survivors} survived\n", flush=True)


if __name__ == "__main__":
    main()
