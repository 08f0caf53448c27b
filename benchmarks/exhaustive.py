"""Check the grouping against the oracle: on all small annotated graphs, and on random ones.

python -m benchmarks.exhaustive [--sites N] [--random N]

A graph's size is its number of annotated sites, since grouping looks at nothing else. Every graph
of up to --sites is annotated in every way. A site gets either of two plain specs, None if it is an
edge, or a spec that shares with or derives from any one site. Each op may opt out of sharing.
"""

from __future__ import annotations

import argparse
import gc
import itertools
import random
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.fx import GraphModule, Node
from tqdm import tqdm

from harness.judges.oracle import Oracle, Unresolvable
from harness.models.graphs import INT8, KEY, UINT8, Builder, Shared, annotate, aten, derived
from harness.models.random_graphs import annotate_randomly, random_graph
from harness.table import table
from torchao_pt2e_fix import AnnotationError
from torchao_pt2e_fix.observing.observers import creation_order
from torchao_pt2e_fix.sharing.annotations import read_specs
from torchao_pt2e_fix.sharing.groups import group_sites
from torchao_pt2e_fix.sharing.implicit import Rule
from torchao_pt2e_fix.sharing.resolution import resolve

OUTCOMES = ["same groups", "both refuse", "different"]
_ANNOTATIONS_A_GRAPH = 100


def _ours(model: GraphModule) -> dict[frozenset[Any], int] | None:
    try:
        grouping = group_sites(resolve(read_specs(model)), Rule())
        creation_order(grouping)
    except AnnotationError:
        return None
    members = defaultdict(list)
    for site, group in grouping.group_of.items():
        members[group].append(site)
    return {frozenset(sites): id(grouping.spec(group)) for group, sites in members.items()}


def compare(model: GraphModule) -> str:
    """The groups must be the oracle's, each with the same spec for its observer."""
    try:
        oracle = Oracle(model)
    except Unresolvable:
        return "both refuse" if _ours(model) is None else "different"
    expected = {group: id(oracle.spec_of(group)) for group in oracle.groups}
    return "same groups" if _ours(model) == expected else "different"


def _annotations(model: GraphModule, sites: list[Any]) -> Iterator[GraphModule]:
    specs = [INT8, UINT8, *map(Shared, sites), *map(derived, sites)]
    choices = [[*specs, None] if isinstance(site, tuple) else specs for site in sites]
    consumers = list({site[1]: None for site in sites if isinstance(site, tuple)})
    for flags in itertools.product([True, False], repeat=len(consumers)):
        allows = dict(zip(consumers, flags, strict=True))
        for chosen in itertools.product(*choices):
            for node in model.graph.nodes:
                annotate(node, implicit=allows.get(node, True))
            for site, spec in zip(sites, chosen, strict=True):
                if isinstance(site, tuple):
                    site[1].meta[KEY].input_qspec_map[site[0]] = spec
                else:
                    site.meta[KEY].output_qspec = spec
            yield model


class _Op(NamedTuple):
    """A node of a small graph. One with no site of its own is an input."""

    operands: tuple[int, ...] = ()  # the earlier nodes whose edges into it are sites, in order
    has_output_site: bool = False

    @property
    def size(self) -> int:
        return len(self.operands) + self.has_output_site


def _next_ops(nodes: int, most_sites: int) -> Iterator[list[_Op]]:
    """Each op that can follow so many nodes, after the new inputs that it reads."""
    for count, has_output_site in itertools.product(range(most_sites + 1), (False, True)):
        if 0 < count + has_output_site <= most_sites:
            for operands in itertools.permutations(range(nodes + count), count):
                new = [at for at in operands if at >= nodes]
                if new == list(range(nodes, nodes + len(new))):  # New inputs are all alike.
                    yield [*(_Op() for _ in new), _Op(operands, has_output_site)]


def layouts(most_sites: int) -> Iterator[list[_Op]]:
    """Every graph with 1 to `most_sites` sites, each once."""
    worklist: list[list[_Op]] = [[]]
    while worklist:
        layout = worklist.pop()
        for ops in _next_ops(len(layout), most_sites - sum(op.size for op in layout)):
            worklist.append(layout + ops)
            yield worklist[-1]


def small_graphs(most_sites: int) -> Iterator[GraphModule]:
    for layout in layouts(most_sites):
        b, nodes, sites = Builder(), list[Node](), list[Any]()
        for op in layout:
            operands = [nodes[at] for at in op.operands]
            node = b.call(aten.cat.default, operands) if operands else b.input(f"x{len(nodes)}")
            nodes.append(node)
            sites += [(operand, node) for operand in operands] + [node] * op.has_output_site
        yield from _annotations(b.finish(*nodes), sites)


def random_graphs(count: int) -> Iterator[GraphModule]:
    for seed in range(count):
        if seed % _ANNOTATIONS_A_GRAPH == 0:
            model = random_graph(seed)
        yield annotate_randomly(model, random.Random(seed))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.exhaustive", description=__doc__)
    parser.add_argument("--sites", type=int, default=3)
    parser.add_argument("--random", type=int, default=1_000_000)
    args = parser.parse_args()
    gc.freeze()  # Otherwise each full collection goes through all of torch.
    rows = []
    for title, models in [
        (f"all with up to {args.sites} sites", small_graphs(args.sites)),
        ("random", random_graphs(args.random)),
    ]:
        counts = Counter[str]()
        for model in tqdm(models, title, unit="graph", mininterval=5):
            counts[outcome := compare(model)] += 1
            if outcome == "different" and counts[outcome] <= 3:
                print(f"Different:\n{model.graph}\n{read_specs(model)}")
        rows.append([title, counts.total(), *(counts[outcome] for outcome in OUTCOMES)])
    print(table(["Annotated graphs", "Checked", *map(str.capitalize, OUTCOMES)], rows))
    return 1 if any(row[-1] for row in rows) else 0


if __name__ == "__main__":
    sys.exit(main())
