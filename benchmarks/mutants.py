"""Mutate the grouping code and the pull request, and list the mutants that their tests miss.

pip install cosmic-ray; python -m benchmarks.mutants [FILE ...]

A FILE is one of sharing/, or prepare.py for torchao's with the pull request applied. Of that, the
changed lines are mutated, and the pull request's own tests judge. It works on copies. torch is
imported once, and each mutant is tested in a fork.
"""

from __future__ import annotations

import ast
import difflib
import gc
import importlib
import inspect
import itertools
import os
import re
import shutil
import signal
import sys
import tempfile
import textwrap
import unittest
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import pytest
import torch
from cosmic_ray import plugins
from cosmic_ray.mutating import mutate_code

from harness.processes import ROOT
from upstream.transplant import new_prepare

FILES = ["forest.py", "resolution.py", "implicit.py", "groups.py", "derived.py"]
TESTS = ["torchao_pt2e_fix/sharing", "test/sharing/test_grouping.py"]
PATCHED = "prepare.py"
# Faults in statements and arguments, which cosmic-ray has no operator for. Each changes a result.
REWRITES = [
    (r"input_edge_root_qspec = resolved\[input_edge\]", "input_edge_root_qspec = qspec"),
    (r"arg_to_user_edge,(\s+)resolved,", r"arg_to_user_edge,\1edge_or_node_to_qspec,"),
    (r"arg,(\s+)resolved,", r"arg,\1edge_or_node_to_qspec,"),
    (r"while \(parent :=", "if (parent :="),
    (r"shared_with_map\[later\] = earlier", "shared_with_map[child] = earlier"),
    (r"dict.fromkeys\(path, ends\[key\]\)", "dict.fromkeys(path[-2:], ends[key])"),
    (r"dict.fromkeys\(path, ends\[key\]\)", "dict.fromkeys(path, key)"),
    ("if key not in made and not", "if not"),
    (
        r"(    for key, qspec in )(edge_or_node_to_qspec)(.items\(\):\n +if key not in made)",
        r"\1_resolve_shared_qspecs(\2)\3",
    ),
    (
        r"made.update\(dict.fromkeys\(group, obs_or_fq\)\)",
        "made.update(dict.fromkeys(group[group.index(key):], obs_or_fq))",
    ),
    (r"return \{key: made\[key\] for key in edge_or_node_to_qspec\}", "return made"),
    (r"\(qspec, made, is_qat\)", "(qspec, made, True)"),
    (r"\(qspec, made, is_qat\)", "(qspec, made, False)"),
    ("if key not in made and not", "if qspec is not None and key not in made and not"),
    (r"key\) in edge:", "key) in edge[:1]:"),
    (r"key\) in edge:", "key) in edge[1:]:"),
    (r"\(key\[0\] if", "(key[1] if"),
    (r"(qspecs.items\(\))(:\n +if \(key)", r"reversed(\1)\2"),
    (r"while (isinstance\(qspec, SharedQuantizationSpec\) and)", r"if \1"),
    (
        r"isinstance\(qspec, \(QuantizationSpec, FixedQParamsQuantizationSpec\)\)",
        "isinstance(qspec, QuantizationSpec)",
    ),
    (
        r"(can_serve = .*FixedQParamsQuantizationSpec)",
        r"\1, DerivedQuantizationSpec",
    ),
    (r"( +)return qspec\n", r"\1return qspecs[key]\n"),
    (r"\[_find_root_edge_or_node\(key, shared_with_map\) for", "[shared_with_map[key] for"),
    (r"= _qspec_to_adopt\(key, qspecs\)", "= _qspec_to_adopt(key, qspecs); break"),
    (r"if isinstance\(key, tuple\) and qspec ==", "if qspec =="),
]
SECONDS = 30  # of CPU time, several times what the tests need. An endless loop counts as caught.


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


def _changed_lines(old: str, new: str) -> set[int]:
    """The numbers of those in `new`, from 1."""
    matcher = difflib.SequenceMatcher(None, old.splitlines(), new.splitlines(), autojunk=False)
    changes = (change for change in matcher.get_opcodes() if change[0] != "equal")
    return {at + 1 for *_, start, end in changes for at in range(start, max(end, start + 1))}


def mutants_of_the_patch(stock: str, patched: str) -> Iterator[str]:
    """Within its changed lines: cosmic-ray's, and each plain statement left out."""
    ours, lines = _changed_lines(stock, patched), patched.splitlines(keepends=True)

    def with_lines(node: ast.stmt, text: str) -> str:
        return "".join([*lines[: node.lineno - 1], text, *lines[node.end_lineno :]])

    for node in ast.walk(ast.parse(patched)):
        if not isinstance(node, ast.stmt):
            continue
        span = range(node.lineno, (node.end_lineno or 0) + 1)
        if isinstance(node, ast.FunctionDef) and not ours.isdisjoint(span):
            whole = (with_lines(node, x) for x in mutants("".join(lines[at - 1] for at in span)))
            yield from (mutant for mutant in whole if _changed_lines(patched, mutant) <= ours)
        elif isinstance(node, ast.Assign | ast.Raise | ast.Break | ast.Continue | ast.Expr):
            if node.lineno in ours and not isinstance(getattr(node, "value", None), ast.Constant):
                yield with_lines(node, textwrap.indent("pass\n", " " * node.col_offset))


def rewritten_mutants(patched: str) -> Iterator[str]:
    for old, new in REWRITES:
        mutant, count = re.subn(old, new, patched)
        assert count == 1, old
        yield mutant


def _in_a_fork(run: Callable[[], int]) -> bool:
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == 0
    status = 1
    try:
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS)
        status = run()
    finally:
        os._exit(status)


def _test_the_package(folder: Path, path: Path, source: str) -> int:
    path.write_text(source)
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    for name in [x for x in sys.modules if x.partition(".")[0] in ("harness", "benchmarks")]:
        del sys.modules[name]
    return pytest.main(["-xq", "--assert=plain", "--tb=no", "-p", "no:cacheprovider", *TESTS])


def _test_the_patch(source: str) -> int:
    exec(source, patched := vars(sys.modules["torchao.quantization.pt2e.prepare"]))
    vars(sys.modules["torchao.quantization.pt2e.quantize_pt2e"])["prepare"] = patched["prepare"]
    added = sys.modules["upstream.added_tests"].TestQuantizePT2E
    case = type("Tests", (added, unittest.TestCase), {})
    tests = unittest.defaultTestLoader.loadTestsFromTestCase(case)
    return not unittest.TextTestRunner(failfast=True).run(tests).wasSuccessful()


def judge(name: str, source: str, all_mutants: Iterable[str], test: Callable[[str], int]) -> None:
    if not _in_a_fork(partial(test, source)):
        sys.exit(f"The tests fail without any mutation of {name}.")
    survived = []
    for mutant in all_mutants:
        survived.append(_in_a_fork(partial(test, mutant)))
        if survived[-1]:
            changes = difflib.unified_diff(source.split("\n"), mutant.split("\n"), n=0)
            print(*list(changes)[3:], sep="\n", flush=True)
    print(f"{name}: {len(survived)} mutants, {sum(survived)} survived\n", flush=True)


def main() -> None:
    for name in ("upstream.added_tests", "networkx", "tqdm"):
        importlib.import_module(name)
    torch.export.export(torch.nn.ReLU(), (torch.ones(1),))  # The first export imports much more.
    gc.freeze()
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    sys.dont_write_bytecode = True
    for name in sys.argv[1:] or [*FILES, PATCHED]:
        if name == PATCHED:
            stock = inspect.getsource(sys.modules["torchao.quantization.pt2e.prepare"])
            patched = new_prepare(stock)
            judge(f"{name}, rewritten", patched, rewritten_mutants(patched), _test_the_patch)
            judge(name, patched, mutants_of_the_patch(stock, patched), _test_the_patch)
            continue
        with tempfile.TemporaryDirectory() as scratch:
            folder, ignored = Path(scratch) / "copy", (".*", "build", "__pycache__")
            shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(*ignored))
            source = (path := folder / "torchao_pt2e_fix" / "sharing" / name).read_text()
            judge(name, source, mutants(source), partial(_test_the_package, folder, path))


if __name__ == "__main__":
    main()
