"""`explain`, and the report that it returns."""

from __future__ import annotations

import html
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch.fx import GraphModule, Node

from .. import _compat
from ..errors import nearest
from . import dot, page, serial, summary
from .findings import find_findings
from .isolation import Suggestion, suggest
from .links import Links
from .losses import THRESHOLD, loss_findings, measure_losses
from .records import Chain, Group, Site
from .survey import Survey

SiteLike = Node | str | Site | tuple[Node | str, Node | str]


class Report:
    """Which sites of a prepared model share an observer, why, and at what cost.

    Attributes:
        groups: One for each observer, in graph order.
        findings: What deserves a look.
        losses: With `inputs`, what each shared tensor loses, worst first. Otherwise None.
    """

    def __init__(self, survey: Survey, inputs: Iterable[Any] | None) -> None:
        self._links = Links(survey)
        self.groups = self._links.groups
        self.findings = find_findings(survey, self._links)
        self.losses = None if inputs is None else measure_losses(survey, self._links, inputs)
        self.findings[:0] = loss_findings(self.losses or [], self._links)
        self._nodes = {node.name: survey.wiring.tensor(node).name for node in survey.wiring.nodes}
        self._edges = {(tensor.name, user.name) for tensor, user in survey.edges}
        self._sites = {site.name: site for group in self.groups for site in group.sites}
        self._on_tensor = defaultdict(list)
        for site in self._sites.values():
            self._on_tensor[site.tensor].append(site)

    def _node_name(self, node: object) -> str:
        name = node.name if isinstance(node, Node) else node
        if not isinstance(name, str):
            raise TypeError(
                f"{node!r} is no site. Pass a node, its name, or a (producer, consumer) pair."
            )
        if name not in self._nodes:
            raise ValueError(f"There is no node {name!r}. {nearest(name, self._nodes)}")
        return self._nodes[name]

    def _find(self, site: SiteLike) -> list[Site]:
        if isinstance(site, Site):
            site = site.name
        if isinstance(site, str) and site in self._sites:
            return [self._sites[site]]
        if isinstance(site, tuple | list) and len(site) == 2:
            producer, consumer = map(self._node_name, site)
            if found := self._sites.get(Site(producer, consumer).name):
                return [found]
            if (producer, consumer) not in self._edges:
                inputs = sorted(tensor for tensor, user in self._edges if user == consumer)
                raise ValueError(f"{producer} is not an input of {consumer}, which takes {inputs}.")
            return []
        name = self._node_name(site)
        return [self._sites[name]] if name in self._sites else self._on_tensor.get(name, [])

    def why(self, a: SiteLike, b: SiteLike) -> Chain:
        """The shortest chain of links from `a` to `b`, or an empty one if they do not share.

        A node with no output spec, such as a bare input, stands for its annotated edges.
        """
        return self._links.chain(self._find(a), self._find(b))

    def suggest_isolation(self, threshold: float = THRESHOLD) -> Suggestion:
        """Entries for `Options.isolate` that free the tensors losing over `threshold` bits."""
        if self.losses is None:
            raise ValueError("This report has no ranges. Call explain(prepared, inputs=batches).")
        if not threshold >= 0:
            raise ValueError(f"threshold is a number of bits, 0 or more, not {threshold!r}.")
        return suggest(self.losses, self._links, threshold)

    def to_json(self) -> str:
        """The report as JSON text, in the format of docs/report-format.md."""
        return serial.to_json(self)

    def to_dot(self, group: Group | int) -> str:
        """One group, or the group with that index, in Graphviz's DOT language."""
        if not isinstance(group, Group):
            if group not in range(len(self.groups)):
                raise ValueError(
                    f"There is no group {group!r}. Pass one of the {len(self.groups)} in "
                    "report.groups, or its index."
                )
            group = self.groups[group]
        return dot.to_dot(group)

    def to_html(self) -> str:
        """One self-contained page."""
        return page.to_html(self)

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and script apart from the notebook's.
        return (
            f'<iframe sandbox="allow-scripts" srcdoc="{html.escape(self.to_html())}" '
            'style="width: 100%; height: 640px; border: 0"></iframe>'
        )

    def __repr__(self) -> str:
        return summary.to_text(self)


def explain(prepared: GraphModule, *, inputs: Iterable[Any] | None = None) -> Report:
    """Report on a model that our `prepare` or stock's has prepared. The model is only read.

    With `inputs`, an iterable of argument tuples, it also measures what sharing costs.
    """
    if not isinstance(prepared, GraphModule):
        raise TypeError(
            f"explain takes the result of prepare_pt2e, not a {type(prepared).__name__}."
        )
    called = (str(node.target) for node in prepared.graph.find_nodes(op="call_module"))
    if not any(_compat.is_observer(prepared.get_submodule(name)) for name in called):
        namespaces = {getattr(node.target, "namespace", None) for node in prepared.graph.nodes}
        if "quantized_decomposed" in namespaces:
            raise ValueError(
                "This model has been converted, which removes its observers in place. "
                "Call explain before convert_pt2e."
            )
        if _compat.prepared_for_qat(prepared) is None:
            raise ValueError("This model is not prepared. Pass the result of prepare_pt2e.")
    return Report(Survey(prepared), inputs)
