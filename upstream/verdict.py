"""Compare what stock and ours did on one of torchao's test files."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from harness.judges.fingerprint import differing_parts

from .journal import Journal

COLUMNS = ["passed", "skipped", "failing with stock too", "different", "not run", "graphs"]


@dataclass
class Verdict:
    counts: Counter[str] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)
    our_calls: int = 0


def _difference(stock: dict[str, Any], ours: dict[str, Any]) -> str | None:
    if stock["outcome"] != ours["outcome"]:
        return f"{stock['outcome']} with stock, {ours['outcome']} with ours"
    if len(stock["graphs"]) != len(ours["graphs"]):
        return f"{len(stock['graphs'])} graphs prepared with stock, {len(ours['graphs'])} with ours"
    for at, (first, second) in enumerate(zip(stock["graphs"], ours["graphs"], strict=True)):
        if parts := differing_parts(first["parts"], second["parts"]):
            return f"graph {at} differs in {', '.join(parts)}"
    return None


def judge(stock: Journal, ours: Journal, differences: str) -> Verdict:
    """A test may differ if `differences` names it as `Class::test`, unless it stops passing."""
    verdict, before, after = Verdict(), stock.results(), ours.results()
    tests = dict.fromkeys([*(stock.latest("collected") or ()), *before, *after])
    chosen = {*(stock.latest("chosen") or ()), *(ours.latest("chosen") or ())}
    for test in tests:
        if test not in before or test not in after:
            verdict.counts["not run"] += 1
            if test in chosen or "::" not in test:  # The latter is a file that did not import.
                verdict.problems.append(
                    f"{test}: no result with {'ours' if test in before else 'stock'}"
                )
            continue
        graphs = after[test]["graphs"]
        verdict.counts["graphs"] += len(graphs)
        verdict.our_calls += sum(graph["by"].startswith("torchao_pt2e_fix") for graph in graphs)
        outcome = before[test]["outcome"]
        if difference := _difference(before[test], after[test]):
            verdict.counts["different"] += 1
            broken = outcome == "passed" != after[test]["outcome"]
            if broken or f"`{test.partition('::')[2]}`" not in differences:
                verdict.problems.append(f"{test}: {difference}")
        else:
            verdict.counts["failing with stock too" if outcome == "failed" else outcome] += 1
    return verdict
