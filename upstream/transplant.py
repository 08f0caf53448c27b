"""Turn this package's source and tests into torchao's. Places are found by name."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

REPLACED = [
    "_find_root_edge_or_node",
    "_union",
    "_update_shared_with",
    "_unwrap_shared_qspec",
    "_has_same_attr",
    "_union_input_edge_with",
    "_get_edge_or_node_to_group_id",
    "_get_obs_or_fq_map",
]
_RELIED_ON = ["_create_obs_or_fq_from_qspec", "_get_edge_or_node_to_qspec", "prepare"]
_STAND_INS = {
    "AnnotationError": "ValueError",
    "AnnotationWarning": "UserWarning",
    "describe": "repr",
}
_PT2E = "torchao.quantization.pt2e"
_TEST_IMPORTS = {
    r"from torchao_pt2e_fix import \([^)]*\)": (
        f"from {_PT2E}.quantize_pt2e import prepare_pt2e, prepare_qat_pt2e"
    ),
    r"from torchao_pt2e_fix\.\w+ import": f"from {_PT2E}.prepare import",
}


class Refusal(Exception):
    """The checkout cannot take the change."""


def _lines_of(node: ast.stmt) -> range:
    first = min([node.lineno, *(d.lineno for d in getattr(node, "decorator_list", ()))])
    return range(first - 1, node.end_lineno or first)


def _text_of(source: str, nodes: Iterable[ast.stmt], gap: str) -> str:
    lines = source.splitlines(keepends=True)
    return gap.join("".join(lines[at] for at in _lines_of(node)) for node in nodes)


def _with_stand_ins(text: str) -> str:
    return re.sub(rf"\b({'|'.join(_STAND_INS)})\b", lambda match: _STAND_INS[match[1]], text)


def _is_import(node: ast.stmt) -> bool:
    return isinstance(node, ast.Import | ast.ImportFrom)


def _our_code() -> tuple[str, str, set[str]]:
    """The imports and definitions that go upstream, and the names they need from torchao."""
    sharing, observers = (
        (ROOT / "torchao_pt2e_fix" / name).read_text(encoding="utf-8")
        for name in ("sharing.py", "observers.py")
    )
    body = ast.parse(sharing).body[1:]
    local = [node for node in body if isinstance(node, ast.ImportFrom) and node.level]
    imports = [node for node in body if _is_import(node) and node not in local]
    extra = [n for n in ast.parse(observers).body if getattr(n, "name", "") in REPLACED]
    first = next(node for node in body if not _is_import(node))
    code = "".join(sharing.splitlines(keepends=True)[first.lineno - 1 :])
    code += "\n\n" + _text_of(observers, extra, "\n\n")
    needs = {alias.name for node in local for alias in node.names} - set(_STAND_INS)
    return _text_of(sharing, imports, ""), _with_stand_ins(code), needs


def new_prepare(source: str) -> str:
    """torchao's prepare.py with our grouping in place of its own. It still needs formatting."""
    try:
        body = ast.parse(source).body
    except SyntaxError as error:
        raise Refusal(f"Unknown layout: prepare.py does not parse ({error}).") from None
    functions = {node.name: node for node in body if isinstance(node, ast.FunctionDef)}
    if "_get_ordering_map" in functions:
        raise Refusal("This checkout has the change already.")
    imports, code, needs = _our_code()
    imported = {a.name for node in body if isinstance(node, ast.ImportFrom) for a in node.names}
    if missing := sorted({*REPLACED, *_RELIED_ON} - set(functions) | needs - imported):
        raise Refusal(f"Unknown layout: prepare.py has no {', '.join(missing)}. Try v0.18.0.")
    for name in (getattr(node, "name", "") for node in ast.parse(code).body):
        if name in functions and name not in REPLACED:
            raise Refusal(f"Unknown layout: prepare.py has a {name} of its own. Try v0.18.0.")
    lines = source.splitlines(keepends=True)
    for name in REPLACED:
        for at in _lines_of(functions[name]):
            lines[at] = ""
    lines[_lines_of(functions[REPLACED[-1]]).start] = code
    lines[_lines_of(next(filter(_is_import, body))).stop - 1] += imports
    return "".join(lines)


def new_tests(prepare_source: str) -> str:
    """Our test_quantize_pt2e.py without the tests of `Options`, under torchao's licence header."""
    source = (ROOT / "test" / "test_quantize_pt2e.py").read_text(encoding="utf-8")
    lines = source.splitlines(keepends=True)
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef) and "Options(" in ast.unparse(node):
            for at in _lines_of(node):
                lines[at] = ""
    text = "".join(lines)
    for pattern, replacement in _TEST_IMPORTS.items():
        text = re.sub(pattern, replacement, text)
    header = [line for line in prepare_source.partition("\n\n")[0].splitlines() if line[:1] == "#"]
    # Later copyright lines name contributors to that file only.
    header[1:] = [line for line in header[1:] if "Copyright" not in line]
    return "\n".join([*header, "", _with_stand_ins(text)])
