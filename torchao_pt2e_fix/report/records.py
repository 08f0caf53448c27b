"""The values that a report is made of. They stay valid after the model is converted."""

from __future__ import annotations

import functools
import math
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch

from ..observing.statistics import Range, dtype_of
from ..problems import Problem
from ..sharing.annotations import COMPARED_FIELDS, Spec, references
from ..sites import Site
from .grid import Grid

Finding = Problem  # its public name

LOSSY_BITS = 2.0  # A tensor that loses more bits than this to its group is a finding.
NO_GAIN = 0.5  # dB. A remedy that gives the output no more than this is not worth a word.
_LEAST_SHARE = 0.02  # of the noise. What causes less is not listed first.

MORE_DATA = "calibrate on more data"
FIT_RANGES = "fit_ranges"
FIT_WEIGHTS = "fit_weights"
EQUALIZE = "equalize"
FREE_STEPS = (MORE_DATA, FIT_RANGES, FIT_WEIGHTS)  # They change neither the graph nor its size.
_TABLE = (
    "Most of the file is a table in float, {}. To quantize it, put torchao's EmbeddingQuantizer "
    "before yours in a ComposableQuantizer, lower with do_quant_fusion_and_const_prop=True, and "
    "pass the ids as int64: int32 ids abort the runtime."
)
REASONS = {
    "explicit": "a shared spec ties them",
    "implicit": "one tensor, and their specs agree",
    "adopted": "one tensor, and a ring of shared specs adopted the other's spec",
    "callback": "no annotation explains it, so a callback or a later edit joined them",
}


@dataclass(frozen=True)
class Link:
    """One reason for which two sites share an observer."""

    a: Site
    b: Site
    kind: str  # a key of REASONS

    def __str__(self) -> str:
        return f"{self.a.name} -- {self.b.name}: {self.kind}, {REASONS[self.kind]}"


class Chain(list[Link]):
    """Links that lead from one site to another. Each starts where the last one ended."""

    def __str__(self) -> str:
        if not self:
            return "No links: they do not share an observer, or they are one site."
        steps = [f"  | {link.kind}: {REASONS[link.kind]}\n{link.b}" for link in self]
        return "\n".join([str(self[0].a), *steps])

    __repr__ = __str__


def _if_picklable(value: object) -> object:
    try:
        pickle.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError, ValueError, RuntimeError):
        return None  # It may hold a local function, or a whole graph.
    return value


@dataclass(frozen=True, eq=False)
class Group:
    """The sites that share one observer, in graph order. `links` are enough to connect them."""

    index: int
    sites: tuple[Site, ...]
    owner: Site
    spec: Spec
    observer: torch.nn.Module
    links: tuple[Link, ...]

    @property
    def tensors(self) -> list[str]:
        return list(dict.fromkeys(site.tensor for site in self.sites))

    @functools.cached_property
    def observer_name(self) -> str:
        inner = getattr(self.observer, "activation_post_process", None)
        name = type(self.observer).__name__
        return name if inner is None else f"{name}({type(inner).__name__})"

    @functools.cached_property
    def dtype(self) -> str:
        return str(dtype_of(self.observer) or "").removeprefix("torch.")

    @functools.cached_property
    def grid(self) -> Grid:
        return Grid(self.observer)

    @functools.cached_property
    def spec_fields(self) -> dict[str, object] | None:
        """The spec's class and the fields that links compare, as plain values."""
        if self.spec is None:
            return None
        fields = {k: getattr(self.spec, k) for k in COMPARED_FIELDS if hasattr(self.spec, k)}
        plain = {k: v if isinstance(v, int | float | None) else str(v) for k, v in fields.items()}
        return {"type": type(self.spec).__name__, **plain}

    def __getstate__(self) -> dict[str, object]:
        """All that describes the group. A spec or an observer that pickle cannot take is None."""
        state = {
            key: getattr(self, key) for key in ("observer_name", "dtype", "grid", "spec_fields")
        }
        state = vars(self) | state | {"spec": None if references(self.spec) else self.spec}
        return state | {key: _if_picklable(state[key]) for key in ("spec", "observer")}

    def __deepcopy__(self, memo: dict[int, object]) -> Group:
        return self  # It never changes, and its observer is the model's.

    def __repr__(self) -> str:
        count = f"{len(self.sites)} site{'s' * (len(self.sites) > 1)}"
        observer = f"{self.dtype} {self.observer_name}"
        return f"group {self.index}: {count}, {observer}, owner {self.owner.name}"


@dataclass(frozen=True)
class Loss:
    """What one tensor pays for sharing one observer. A tensor can be in several groups."""

    tensor: str
    group: Group
    range: Range | None  # of its finite values; None if it had none
    group_range: Range | None  # None if the observer has no one range, as with a dynamic spec
    bits: float
    set_by: str | None  # the tensor that sets the group's range
    clipped: bool  # it does not fit a fixed range
    non_finite: bool
    _find_chain: Callable[[], Chain] = field(repr=False, compare=False)
    share: float | None = None  # of the noise at the output, if that was measured
    non_finite_values: str = "a value that is not finite"  # such as "-inf and NaN"

    @property
    def chain(self) -> Chain:
        """The links from `tensor` to `set_by`."""
        return self._find_chain()

    def __str__(self) -> str:
        if not self.bits:
            return f"{self.tensor} loses nothing in group {self.group.index}"
        return (
            f"{self.tensor} loses {self.bits:.1f} bits: {show_range(self.range)} "
            f"{'clipped to' if self.clipped else 'in'} {show_range(self.group_range)}, "
            f"set by {self.set_by} (group {self.group.index})"
        )


@dataclass(frozen=True)
class Noise:
    """What quantizing one group does to the model's output."""

    group: Group
    share: float  # of the sum of all groups' noise
    cause: str  # "rounding" or "clipping"
    sqnr: float  # in dB with only this group quantized, each output on its own scale; -inf for NaN
    measured: bool  # by running the model so; otherwise estimated from gradients
    site: Site  # of the group's widest tensor
    range: Range | None  # of the group's tensors on the inputs
    is_weight: bool | None = None  # None in a report that an earlier release pickled
    next_step: str = ""

    @property
    def layer(self) -> str:
        return self.site.module or self.site.consumer or self.site.tensor

    @property
    def part(self) -> str:
        return {True: "weight", False: "activation", None: "tensor"}[self.is_weight]

    def __str__(self) -> str:
        return (
            f"{self.share:.0%} from {self.cause} of the {self.part} {self.site.name}, "
            f"{show_range(self.range)}, alone {show_decibels(self.sqnr)} (group {self.group.index})"
        )


@dataclass(frozen=True)
class Weights:
    """The bytes that the converted model's tensors will take, but for their scales."""

    by_dtype: dict[str, int]  # most first
    largest_in_float: dict[str, int]  # by attribute
    table: str = ""  # the largest embedding in float, if those take most of the bytes

    def __str__(self) -> str:
        def listed(table: dict[str, int]) -> list[str]:
            return [f"{name} {show_bytes(size)}" for name, size in table.items()]

        sizes = ", ".join(listed(self.by_dtype))
        largest = ", ".join(listed(self.largest_in_float)[:3])
        text = f"Weights: {sizes or 'none'}."
        return f"{text} Largest in float: {largest}." if largest else text


@dataclass(eq=False)
class Contents:
    """All that a report says. An older pickle has the defaults for the fields that it lacks."""

    groups: list[Group]
    findings: list[Finding]
    losses: list[Loss] | None = None
    sqnr: float | None = None
    noise: list[Noise] | None = None
    batches: int = 0
    samples: int = 0
    weights: Weights | None = None
    outputs: dict[str, float] | None = None
    agreement: dict[str, float] | None = None
    was_uncalibrated: bool = False
    lowered: dict[str, float] | None = None
    lowered_agreement: dict[str, float] | None = None
    can_be_dynamic: bool = False  # Most layers are static linears, which this backend can change.
    can_be_wide: bool = False  # Activations in 8 bits make noise, and this backend also offers 16.

    def _about_lowering(self) -> list[str]:
        """Return the sentences that lead the headline if the model was lowered."""
        if any(finding.kind == "lowering-fails" for finding in self.findings):
            return ["Lowering fails.", "Before lowering:"]
        figures = [f"{path} has {show_decibels(x)}" for path, x in _worst(self.lowered)]
        for path, share in _worst(self.lowered_agreement):
            figures.append(f"{path} agrees with float in {share:.1%} of its entries")
        return [f"Lowered: {', and '.join(figures)}.", "Before lowering:"] if figures else []

    @property
    def headline(self) -> str:
        """The first sentences of the summary and of the page: the worst output's figure."""
        if self.sqnr is None and self.batches:
            return "Precision was not measured at the output."
        if self.sqnr is None:
            return "Precision was not measured. Give explain inputs that calibration has not seen."
        count = show_count(self.samples, self.batches)
        sentences = self._about_lowering()
        outputs = {"": self.sqnr} if self.outputs is None else self.outputs
        if outputs:
            path = min(outputs, key=outputs.__getitem__)
            which = f"Worst output, {path}" if len(outputs) > 1 else "Output"
            sentences.append(f"{which}: {show_decibels(outputs[path])}, on {count}.")
        if self.agreement:
            path = min(self.agreement, key=self.agreement.__getitem__)
            share = f"{path} agrees with float in {self.agreement[path]:.1%} of its entries"
            sentences.append(f"{share}." if outputs else f"{share}, on {count}.")
        if any(finding.kind == "erased" for finding in self.findings):
            sentences.append("A part is erased.")
        if self.was_uncalibrated:
            sentences.append(
                "The model had seen no data, so a copy was calibrated on these inputs."
            )
        return " ".join(sentences)

    @property
    def caption(self) -> str:
        """What the headline's figure means."""
        if self.sqnr is None:
            return ""
        counts = (
            "That counts only what varies between inputs. With offsets, as report.sqnr, it is "
            f"{show_decibels(self.sqnr)}. "
        )
        caution = "Few inputs, or ones that calibration has seen, give too good a figure."
        return counts + caution if self.outputs else caution

    @property
    def advice(self) -> str:
        """Say what to try, against the noise and against the size."""
        advice = self._against_noise()
        if self.weights and self.weights.table:
            advice += " " + _TABLE.format(self.weights.table)
        return advice.strip()

    def _against_noise(self) -> str:
        """Say what makes the noise, and what to try. The steps that cost nothing come first."""
        noise = [entry for entry in self.noise or () if entry.share and entry.next_step]
        if not noise:
            return ""
        shares: dict[str, float] = defaultdict(float)
        for entry in noise:
            shares[entry.next_step] += entry.share
        steps = sorted(shares, key=lambda step: -shares[step])
        steps = [step for step in steps if are_worth_fixing([shares[step]])] or steps[:1]
        free = [step for step in steps if step in FREE_STEPS]
        advice = []
        if EQUALIZE in steps:  # It goes first, since all the rest must be done again after it.
            steps.remove(EQUALIZE)
            advice.append("equalize, before prepare")
        if free:
            advice.append(f"{' and '.join(free)}, at the same size")
        weights = share_of_weights(noise)
        if self.can_be_dynamic and are_worth_fixing([1 - weights]):
            advice.append("dynamic quantization (is_dynamic=True), at about the same size")
        if self.can_be_wide:
            advice.append("16-bit activations throughout, at the same size but more time")
        advice.append(next((step for step in steps if step not in free), "tune"))
        return (
            f"Weights make {weights:.0%} of the noise, and activations {max(1 - weights, 0):.0%}. "
            f"Next: {'; then '.join(advice)}."
        )

    def noisiest(self, most: int) -> list[Noise]:
        """Return the groups that ruin the output, or that make 2% of the noise."""
        noise = self.noise or []
        others = sum(entry.share for entry in noise if entry.sqnr > 0)
        return [
            x for x in noise[:most] if x.sqnr <= 0 or x.share and x.share >= _LEAST_SHARE * others
        ]

    def losses_that(self, cost: bool) -> list[Loss]:
        """Return the losses that cost the output something, or with `cost=False` the others.

        If the noise was not measured, any loss may cost something.
        """
        losses = [loss for loss in self.losses or () if loss.bits >= 0.05]
        return [x for x in losses if (x.share is None or x.share >= _LEAST_SHARE) == cost]


def _worst(figures: dict[str, float] | None) -> list[tuple[str, float]]:
    """Return the output with the lowest figure, in a list that is empty if there is none."""
    return sorted((figures or {}).items(), key=lambda item: item[1])[:1]


def share_of_weights(noise: Iterable[Noise]) -> float:
    return sum(entry.share for entry in noise if entry.is_weight)


def are_worth_fixing(shares: Iterable[float | None]) -> bool:
    """Whether these parts of the noise come to more than `NO_GAIN`, or one is not known."""
    return sum(1 if share is None else share for share in shares) > 1 - 10 ** (-NO_GAIN / 10)


def show_bytes(size: int) -> str:
    return f"{size / 1e6:.1f} MB" if size >= 1e5 else f"{size / 1e3:.1f} kB"


def show_count(samples: int, batches: int) -> str:
    return f"{samples} input{'s' * (samples != 1)} in {batches} batch{'es' * (batches != 1)}"


def show_decibels(sqnr: float) -> str:
    if math.isinf(sqnr):
        return "no noise" if sqnr > 0 else "no signal left"
    return f"{sqnr:.1f} dB"


def show_range(span: Range | None) -> str:
    return "no range" if span is None else f"[{span[0]:.3g}, {span[1]:.3g}]"
