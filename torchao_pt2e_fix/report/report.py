"""`explain`, and the report that it returns."""

import contextlib
import html
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch.fx import GraphModule, Node

from ..calibrating import require_prepared
from ..norms.fused import find_fused
from ..sites import Site, nearest
from . import sums
from .advising.advice import FloatSuggestion, WideningSuggestion, suggest_float, suggest_widening
from .advising.isolation import Suggestion, suggest
from .advising.plans import plan_with
from .findings import find_findings
from .findings.losses import find_losses, range_findings
from .links import Links
from .lowering import Lower
from .measuring import measure
from .prepared_graph import PreparedGraph
from .records import LOSSY_BITS, NO_GAIN, Chain, Contents, Group, Noise, show_decibels
from .rendering import dot, page, serial, summary
from .simulating.probing import Ranges, record_ranges
from .simulating.replica import Replica
from .simulating.simulation import Simulation
from .weights import weigh

SiteLike = Node | str | Site | tuple[Node | str, Node | str]


class Report(Contents):
    """The result of `explain`. Print it for a summary.

    The figures need `inputs`, and are None without them. It stays valid after the model is
    converted, and can be pickled.

    Attributes:
        groups: One for each observer, in graph order.
        findings: What deserves a look, each with its `kind`, `message` and `sites`.
        outputs: The signal to noise of each floating-point output in dB, by its path. Only what
            varies between inputs counts as signal.
        agreement: For each other output, the share of its entries that equal float's.
        lowered: Like `outputs`, for the model that `lower` made.
        lowered_agreement: Like `agreement`, for that model.
        sqnr: The signal to noise of all outputs together in Python, with their offsets.
        noise: Each group's share of the noise, worst first.
        losses: The bits that each tensor loses by sharing an observer, worst first.
        weights: The bytes of the converted model's weights by dtype, and the largest in float.
        batches: How many batches were used.
        samples: How many inputs they held, along their first axis.
        was_uncalibrated: Whether the model had seen no data, so that a copy was calibrated.

    Example::

        report = explain(prepared, inputs=batches)
        print(report.outputs, report.noise[0])
    """

    def __init__(
        self,
        prepared: PreparedGraph,
        replica: Replica | None = None,
        noise: bool = True,
        lower: Lower | None = None,
    ) -> None:
        self._links = Links(prepared)
        super().__init__(self._links.groups, findings=[], weights=weigh(prepared.index))
        self._simulation: Simulation | None = None
        self._isolation_sqnr: dict[tuple[str, ...], float] = {}
        ranges: Ranges = {}
        if replica:
            ranges = record_ranges(replica, calibrate=noise and not replica.obstacle)
            self.batches = replica.batches.count
            self.samples = replica.batches.samples
            self.losses = find_losses(self._links, ranges)
            if noise:
                self._simulation = measure(self, replica, ranges, lower)
            self.findings += range_findings(self.losses, self._links, ranges)
        floors = replica.floors if replica else None
        self.findings += find_findings(prepared, ranges, floors, self.noise)
        self._nodes = {node.name: prepared.index.tensor(node).name for node in prepared.index.nodes}
        self._edges = {(tensor.name, user.name) for tensor, user in prepared.edges}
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
        """Tell why two sites share an observer.

        Args:
            a: A node, its name, or a `(producer, consumer)` pair. A node with no output spec,
                such as a bare input, stands for its annotated edges.
            b: The same.

        Returns:
            The shortest chain of links from `a` to `b`. It is empty if they do not share.

        Raises:
            TypeError: If an argument is no site.
            ValueError: If the model has no such node or edge.

        Example::

            print(report.why("conv2d", ("relu", "cat")))
        """
        return self._links.chain(self._find(a), self._find(b))

    def suggest_isolation(self, threshold: float = LOSSY_BITS) -> Suggestion:
        """Find the ops to isolate, so that tensors with small ranges get their own observers.

        Args:
            threshold: How many bits a tensor may lose to its group's range.

        Returns:
            A list for `Options.isolate`. Each entry has its `gain` in bits.

        Raises:
            ValueError: If the report was made without `inputs`, or `threshold` is negative.

        Example::

            options = Options(isolate=report.suggest_isolation())
        """
        if self.losses is None:
            raise ValueError("This report has no ranges. Call explain(prepared, inputs=batches).")
        if not threshold >= 0:
            raise ValueError(f"threshold is a number of bits, 0 or more, not {threshold!r}.")
        suggestion = suggest(self.losses, self._links, threshold)
        if cuts := tuple(map(str, suggestion)):
            if self._simulation and cuts not in self._isolation_sqnr:
                plan = plan_with(self._simulation, isolate=cuts)
                self._isolation_sqnr[cuts] = self._simulation.score(plan).sqnr
                self._simulation.forget_weights()
            suggestion.sqnr = self._isolation_sqnr.get(cuts)
            verdict = _verdict(self.sqnr, suggestion.sqnr)
            suggestion.note = f"{verdict}\n{suggestion.note}".strip()
        return suggestion

    def suggest_float(self, target_db: float) -> FloatSuggestion:
        """Find the ops to keep in float, so that each output reaches a target.

        This is simulated, and runs the batches a few dozen times.

        Args:
            target_db: The signal to noise that the worst output should have.

        Returns:
            A list for `Options.keep_float`, with its `sqnr`, its `added_bytes`, and whether it
            `reached` the target. If none does, it is the list that comes nearest.

        Raises:
            ValueError: If the report measured no noise, or was unpickled.

        Example::

            options = Options(keep_float=report.suggest_float(target_db=25))
        """
        with self._running(target_db) as (simulation, noise):
            return suggest_float(simulation, noise, target_db)

    def suggest_widening(self, target_db: float) -> WideningSuggestion:
        """Find the ops that need 16-bit activations, so that each output reaches a target.

        This is simulated, and runs the batches a few dozen times.

        Args:
            target_db: The signal to noise that the worst output should have.

        Returns:
            A list for `MixedQuantizer`'s `widen`, with its `sqnr` and whether it `reached` the
            target. `ceiling` is the figure with all activations in 16 bits.

        Raises:
            ValueError: If the report measured no noise, was unpickled, or is of a model whose
                convs QAT has fused with norms.

        Example::

            quantizer = MixedQuantizer(narrow, wide, widen=report.suggest_widening(25))
        """
        with self._running(target_db) as (simulation, noise):
            if find_fused(simulation.prepared.model):
                raise ValueError(
                    "QAT's fusing has renamed this model's convs, and MixedQuantizer goes by their "
                    "names from before. Ask a report on the same model from prepare_pt2e."
                )
            return suggest_widening(simulation, noise, target_db)

    @contextlib.contextmanager
    def _running(self, target_db: float) -> Iterator[tuple[Simulation, list[Noise]]]:
        if not isinstance(target_db, int | float) or math.isnan(target_db):
            raise ValueError(f"target_db is a number of decibels, such as 25, not {target_db!r}.")
        if self._simulation is None or self.noise is None:
            raise ValueError(
                "This report cannot run the model: it measured no noise, or it was unpickled. "
                "Call explain(prepared, inputs=batches)."
            )
        yield self._simulation, self.noise
        self._simulation.forget_weights()

    def noise_by_module(self, depth: int | None = None) -> list[sums.Share]:
        """Sum the noise by module.

        Args:
            depth: How many names of each module path count. By default a path ends at its first
                number, which gives the model's repeated layers.

        Returns:
            Each module's share, the largest first.

        Raises:
            ValueError: If `depth` is not a whole number of 1 or more.

        Example::

            print(*report.noise_by_module(depth=2), sep="\\n")
        """
        return sums.by_module(self.noise or [], depth)

    def noise_by_kind(self) -> list[sums.Share]:
        """Sum the noise by kind of op, with the model's repeated layers taken together.

        Returns:
            Each kind's share, the largest first, such as "40% linear in layers.*.mlp.down".
        """
        return sums.by_kind(self.noise or [])

    def to_text(self, depth: int | None = None) -> str:
        """Return the summary that `print` shows. `depth` is as for `noise_by_module`."""
        return summary.to_text(self, depth)

    def to_json(self, depth: int | None = None) -> str:
        """Return the report as JSON text, in the format of docs/report-format.md."""
        return serial.to_json(self, depth)

    def to_dot(self, group: Group | int) -> str:
        """Return a picture of one group, given as itself or by its index, for Graphviz."""
        if not isinstance(group, Group):
            if group not in range(len(self.groups)):
                raise ValueError(
                    f"There is no group {group!r}. Pass one of the {len(self.groups)} in "
                    "report.groups, or its index."
                )
            group = self.groups[group]
        return dot.to_dot(group)

    def to_html(self, depth: int | None = None) -> str:
        """Return the report as one self-contained web page."""
        isolation = None if self.losses is None else str(self.suggest_isolation())
        return page.to_html(self, isolation, depth)

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and script apart from the notebook's.
        return (
            f'<iframe sandbox="allow-scripts" srcdoc="{html.escape(self.to_html())}" '
            'style="width: 100%; height: 640px; border: 0"></iframe>'
        )

    def __repr__(self) -> str:
        return self.to_text()


def _verdict(before: float | None, after: float | None) -> str:
    """Say whether the isolation helps the output."""
    if before is None or after is None:
        return "This was not checked against the output."
    change = f"it goes from {show_decibels(before)} to {show_decibels(after)}"
    if after > before + NO_GAIN:
        return f"This helps the output: {change}."
    return (
        f"This gains nothing at the output: {change}. Try tune, or report.suggest_float(target_db)."
    )


def explain(
    prepared: GraphModule,
    *,
    inputs: Iterable[object] | None = None,
    noise: bool = True,
    lower: Lower | None = None,
) -> Report:
    """Report which tensors of a prepared model share an observer, and where quantizing hurts.

    The model is only read. Call this after calibration and before `convert_pt2e`.

    Args:
        prepared: The result of our `prepare_pt2e` or `prepare_qat_pt2e`, or of torchao's.
        inputs: Batches as `calibrate` takes them, best ones that calibration has not seen. Without
            them, the report has the groups and the findings, but measures nothing.
        noise: Whether to measure the outputs and rank the groups. If false, only the tensors'
            ranges are recorded, which takes one pass.
        lower: Takes a converted model, and returns a callable that runs it as it will ship. The
            report then has the lowered model's figures too. If lowering harms an output or fails,
            `lower` is also called on about log2(layers) models that have the same inputs, and one
            inner tensor as their only output. That finds the layer.

    Returns:
        A `Report`. Print it for a summary, or write `report.to_html()` to a file.

    Raises:
        TypeError: If `prepared` is no `GraphModule`, or `lower` or `inputs` has the wrong type.
        ValueError: If the model is not prepared or is already converted, if a batch does not fit
            it, or if `lower` is given without `inputs` or with `noise=False`.

    Example::

        report = explain(prepared, inputs=unseen_batches, lower=to_pte)
        print(report)
    """
    require_prepared(prepared, "explain")
    if lower is not None and not callable(lower):
        raise TypeError(f"lower must be a function of a converted model, not {lower!r}.")
    if lower and (inputs is None or not noise):
        raise ValueError("To measure the lowered model, pass inputs too, and leave noise=True.")
    if inputs is None:
        return Report(PreparedGraph(prepared))
    with torch.inference_mode(False):
        replica = Replica(prepared, inputs, once=not noise)
        return Report(replica.prepared, replica, noise, lower)
