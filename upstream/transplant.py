"""Apply the `added_*.py` files to torchao's files. Places are found by name."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterator
from pathlib import Path

REMOVED = ["_unwrap_shared_qspec"]
TEST_CLASS = "TestQuantizePT2E"
_RINGS, _READING = "_replace_self_references", "_get_edge_or_node_to_qspec"
_INSERTING = "_insert_obs_or_fq"
_DEVICE, _COUNTER = "model_device", "observer_numbers"
_COUNTING_IMPORTS = "import itertools\nfrom collections.abc import Iterator\n"
_DEVICE_TODO = re.compile(rf"^ *# TODO.*{_DEVICE}.*\n", re.M)  # The change does what it asks.
# Each change in the order in which to submit them, with a function that it adds.
_MARKS = {"ordering": "_get_ordering_map", "names": _INSERTING, "rings": _RINGS}
CHANGES = tuple(_MARKS)
_GROUPING, _IMPLICIT = "_get_edge_or_node_to_group_id", "_union_input_edge_with"
# These took the qspecs only to orient a union. They take the ordering map in their place.
_REORIENTED = ("_union", "_update_shared_with")
_NEW_IMPORTS = {  # of the tests. ruff sorts them in, and drops those that a change does not use.
    "itertools": "import itertools\n",
    "mock": "from unittest import mock\n",
    "prepare": "from torchao.quantization.pt2e import prepare\n",
}
_ORDERING = "ordering_map: dict[EdgeOrNode, int]"
# Comments on which way a pointer goes, or on what this change does, are no longer true.
_OUTDATED = re.compile(r"^ *# (NOTE|we point|TODO: maybe)(.*\n *#)*.*\n|^ *# so we point.*\n", re.M)


class Refusal(Exception):
    """The checkout cannot take the change."""


class _Source:
    """A file's text, with edits at the positions of its syntax tree."""

    def __init__(self, text: str, name: str) -> None:
        try:
            self.tree = ast.parse(text)
        except SyntaxError as error:
            raise Refusal(f"Unknown layout: {name} does not parse ({error}).") from None
        self.name, self.data = name, text.encode()
        self.starts = [0, 0, *(match.end() for match in re.finditer(b"\n", self.data))]
        self.edits: list[tuple[int, int, str]] = []

    @classmethod
    def ours(cls, name: str) -> _Source:
        return cls(Path(__file__).with_name(name).read_text(encoding="utf-8"), name)

    def defined(self) -> dict[str, ast.FunctionDef | ast.ClassDef]:
        return {x.name: x for x in self.tree.body if isinstance(x, ast.FunctionDef | ast.ClassDef)}

    def imported(self) -> set[str]:
        imports = [x for x in self.tree.body if isinstance(x, ast.Import | ast.ImportFrom)]
        return {alias.name for statement in imports for alias in statement.names}

    def require(self, names: set[str]) -> None:
        if missing := sorted(names - self.defined().keys() - self.imported()):
            raise Refusal(f"Unknown layout: {self.name} has no {', '.join(missing)}. Try v0.18.0.")

    def lines(self, first: int, last: int | None) -> str:
        return self.data[self.starts[first] : self.starts[(last or first) + 1]].decode()

    def replace_lines(self, first: int, last: int | None, text: str) -> None:
        """With `last` before `first`, this inserts."""
        self.edits.append((self.starts[first], self.starts[(last or 0) + 1], text))

    def replace(self, node: ast.expr | ast.arg, text: str) -> None:
        end = self.starts[node.end_lineno or 0] + (node.end_col_offset or 0)
        self.edits.append((self.starts[node.lineno] + node.col_offset, end, text))

    def edited(self) -> str:
        data = self.data
        for start, end, text in sorted(self.edits, reverse=True):
            data = data[:start] + text.encode() + data[end:]
        return data.decode()


def _header_end(function: ast.FunctionDef, source: _Source, with_docstring: bool) -> int:
    """The last line of the signature, or of the docstring."""
    if with_docstring and ast.get_docstring(function):
        return function.body[0].end_lineno or 0
    line = function.body[0].lineno - 1
    while source.lines(line, line).strip().startswith("#"):
        line -= 1
    return line


def _graft(theirs: ast.FunctionDef, prepare: _Source, ours: ast.FunctionDef, code: _Source) -> None:
    kept = _header_end(theirs, prepare, with_docstring=not ast.get_docstring(ours))
    first = _header_end(ours, code, with_docstring=False) + 1
    if ast.unparse(ours.body[-1]) != "...":
        prepare.replace_lines(kept + 1, theirs.end_lineno, code.lines(first, ours.end_lineno))
        return
    # The implicit link's opening stands for the statements that looked up a root's qspec.
    last = theirs.body[-2].end_lineno if theirs.name == _IMPLICIT else kept
    prepare.replace_lines(kept + 1, last, code.lines(first, ours.body[-2].end_lineno))


def _calls(function: ast.AST, *names: str) -> Iterator[ast.Call]:
    for node in ast.walk(function):
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) in names:
            yield node


def _pass_ordering(prepare: _Source, functions: dict[str, ast.FunctionDef]) -> None:
    for name in _REORIENTED:
        prepare.replace(functions[name].args.args[-1], _ORDERING)
    *_, qspecs, last = functions[_IMPLICIT].args.args
    prepare.replace(qspecs, "resolved_qspecs")
    prepare.replace(last, f"{ast.unparse(last)}, ordering_map")
    for name in ("_update_shared_with", _IMPLICIT, _GROUPING):
        for call in _calls(functions[name], *_REORIENTED):
            prepare.replace(call.args[-1], "ordering_map")
    for call in _calls(functions[_GROUPING], _IMPLICIT):
        prepare.replace(call.args[-2], "resolved")
        prepare.replace(call.args[-1], f"{ast.unparse(call.args[-1])}, ordering_map")
    for call in _calls(functions[_GROUPING], *REMOVED):
        prepare.replace(call, "resolved[input_edge]")


def _drop_the_shared_branch(prepare: _Source, function: ast.FunctionDef) -> None:
    """No shared qspec reaches the function that makes an observer any more."""
    branches = (x for x in function.body if isinstance(x, ast.If) and x.orelse)
    branch = next((x for x in branches if "SharedQuantizationSpec" in ast.unparse(x.test)), None)
    if branch is None:
        raise Refusal(f"Unknown layout: {function.name} takes no shared qspec. Try v0.18.0.")
    following = branch.orelse[0].lineno
    opening = prepare.lines(following, following).replace("elif", "if", 1)
    prepare.replace_lines(branch.lineno, following, opening)


def _with_ordering(text: str) -> str:
    prepare, code = _Source(text, "prepare.py"), _Source.ours("added_code.py")
    theirs, ours = (
        {name: x for name, x in source.defined().items() if isinstance(x, ast.FunctionDef)}
        for source in (prepare, code)
    )
    new = list(ours)[: list(ours).index("_find_root_edge_or_node")]
    prepare.require({*REMOVED, *_REORIENTED, *ours, *code.imported()} - {*new})
    if clashes := sorted(theirs.keys() & new):
        raise Refusal(f"Unknown layout: prepare.py has a {clashes[0]} of its own. Try v0.18.0.")
    for name in ours.keys() - new:
        _graft(theirs[name], prepare, ours[name], code)
    _pass_ordering(prepare, theirs)
    _drop_the_shared_branch(prepare, theirs["_create_obs_or_fq_from_qspec"])
    added = "\n\n".join(code.lines(ours[name].lineno, ours[name].end_lineno) for name in new)
    prepare.replace_lines(theirs[REMOVED[0]].lineno, theirs[REMOVED[0]].end_lineno, added)
    return _OUTDATED.sub("", prepare.edited())


def _with_rings(text: str) -> str:
    prepare, code = _Source(text, "prepare.py"), _Source.ours("added_rings.py")
    prepare.require({_READING, *code.imported()} - {"warnings"})
    reader, (helper, *_) = prepare.defined()[_READING], code.defined().values()
    added = code.lines(helper.lineno, code.tree.body[-1].end_lineno)
    prepare.replace_lines(reader.lineno, reader.lineno - 1, f"{added}\n\n")
    if not isinstance(end := reader.body[-1], ast.Return) or not end.value:
        raise Refusal(f"Unknown layout: {_READING} does not end in a return. Try v0.18.0.")
    prepare.replace(end.value, f"{_RINGS}({ast.unparse(end.value)})")
    first = next(x.lineno for x in prepare.tree.body if isinstance(x, ast.Import | ast.ImportFrom))
    missing = sorted(code.imported() - prepare.imported())
    prepare.replace_lines(first + 1, first, "".join(f"import {name}\n" for name in missing))
    return prepare.edited()


def _pass_the_counter(prepare: _Source) -> None:
    """Make the counter where `prepare` finds the device, and pass it wherever that goes."""
    for node in ast.walk(prepare.tree):
        if isinstance(node, ast.arg) and node.arg == _DEVICE:
            prepare.replace(node, f"{_COUNTER}: Iterator[int], {ast.unparse(node)}")
        elif isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == _DEVICE:
            prepare.replace_lines(
                node.lineno, node.lineno - 1, f"    {_COUNTER} = itertools.count()\n"
            )
        elif isinstance(node, ast.Call) and node.args:
            last = ast.unparse(node.args[-1])
            if last == _DEVICE:
                prepare.replace(node.args[-1], f"{_COUNTER}, {_DEVICE}")
            elif ast.unparse(node.func) == _INSERTING:
                prepare.replace(node.args[-1], f"{last}, {_COUNTER}, {_DEVICE}")


def _with_names(text: str) -> str:
    prepare, code = _Source(text, "prepare.py"), _Source.ours("added_names.py")
    prepare.require({_INSERTING, *code.imported()} - {"Iterator"})
    if f"{_DEVICE} =" not in ast.unparse(prepare.defined()["prepare"]):
        raise Refusal(f"Unknown layout: prepare finds no {_DEVICE}. Try v0.18.0.")
    imports = (x for x in prepare.tree.body if isinstance(x, ast.ImportFrom))
    statement = next(x for x in imports if _INSERTING in (alias.name for alias in x.names))
    statement.names = [alias for alias in statement.names if alias.name != _INSERTING]
    rest = f"{ast.unparse(statement)}\n" if statement.names else ""
    prepare.replace_lines(statement.lineno, statement.end_lineno, _COUNTING_IMPORTS + rest)
    functions = prepare.defined().values()
    first = next(x.lineno for x in functions if any(_calls(x, _INSERTING)))
    ours = code.defined()[_INSERTING]
    prepare.replace_lines(first, first - 1, f"{code.lines(ours.lineno, ours.end_lineno)}\n\n")
    _pass_the_counter(prepare)
    return _DEVICE_TODO.sub("", prepare.edited())


def new_prepare(text: str, changes: Collection[str] = CHANGES) -> str:
    """torchao's prepare.py with those of the `changes` that it lacks. It still needs formatting."""
    defined = _Source(text, "prepare.py").defined()
    if not (missing := [name for name in changes if _MARKS[name] not in defined]):
        raise Refusal("This checkout has the change already.")
    edits = {"ordering": _with_ordering, "rings": _with_rings, "names": _with_names}
    for name in missing:
        text = edits[name](text)
    return text


def _goes_with(test: str, changes: Collection[str]) -> bool:
    """Whether a test belongs to one of the changes, by its name. A helper belongs to none."""
    if "observer_names" in test:
        return "names" in changes
    change = "rings" if "self_reference" in test else "ordering"
    return test.startswith("test_") and change in changes


def new_tests(text: str, changes: Collection[str] = CHANGES) -> str:
    """torchao's test_quantize_pt2e.py with the tests that it lacks, after its last on sharing."""
    tests, added = _Source(text, "test_quantize_pt2e.py"), _Source.ours("added_tests.py")
    tests.require({TEST_CLASS, *added.imported()} - _NEW_IMPORTS.keys())
    first = next(x.lineno for x in tests.tree.body if isinstance(x, ast.Import | ast.ImportFrom))
    imports = [line for name, line in _NEW_IMPORTS.items() if name not in tests.imported()]
    tests.replace_lines(first, first - 1, "".join(imports))
    theirs, ours = (
        {x.name: x for x in source.defined()[TEST_CLASS].body if isinstance(x, ast.FunctionDef)}
        for source in (tests, added)
    )
    on_sharing = [x for name, x in theirs.items() if re.match("test_.*shar", name)]
    after = (on_sharing or list(theirs.values()))[-1].end_lineno or 0
    wanted = {name for name in ours if _goes_with(name, changes)}
    for name in reversed(ours):  # A helper comes before all that use it.
        if name in wanted:
            wanted |= {x.attr for x in ast.walk(ours[name]) if isinstance(x, ast.Attribute)}
    missing = [x for name, x in ours.items() if name in wanted and name not in theirs]
    lines = "".join("\n" + added.lines(x.lineno, x.end_lineno) for x in missing)
    tests.replace_lines(after + 1, after, lines)
    return tests.edited()
