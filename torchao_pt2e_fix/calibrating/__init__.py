"""`calibrate`: run batches through a prepared model, as a plain loop does, but with more care.

Each batch goes through up to three phases. The model's graph and observers stay where they are.

    floors.py       a float pass finds how far masked entries can be raised, if there is a softmax
    feeder.py       the observers see the batch, with those entries raised
    non_finite.py   only if one would meet a NaN or an inf: does that matter?
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator

import torch
from torch.fx import GraphModule

from ..compat.flow import prepared_for_qat
from ..compat.names import is_observer
from ..graph.index import GraphIndex
from ..observing.records import has_fitted_ranges, record_fitted_ranges
from ..problems import warn_of
from ..running.batches import Arguments, Batches
from ..running.passes import Passes
from .feeder import NotFinite, ObserverFeeder, find_observers_without_data
from .floors import FloorFinder
from .non_finite import find_harm


def require_prepared(model: object, function: str) -> None:
    """Raise unless `model` is prepared and not yet converted. `function` is for the message."""
    if not isinstance(model, GraphModule):
        raise TypeError(
            f"{function} takes the result of prepare_pt2e, not a {type(model).__name__}."
        )
    called = (str(node.target) for node in model.graph.find_nodes(op="call_module"))
    if not any(is_observer(model.get_submodule(name)) for name in called):
        namespaces = {getattr(node.target, "namespace", None) for node in model.graph.nodes}
        if "quantized_decomposed" in namespaces:
            raise ValueError(
                "This model has been converted, which removes its observers in place. "
                f"Call {function} before convert_pt2e."
            )
        if prepared_for_qat(model) is None:
            raise ValueError("This model is not prepared. Pass the result of prepare_pt2e.")


class Calibration:
    """Shows batches to the observers of one prepared model."""

    def __init__(self, model: GraphModule, batches: Batches, masks: bool = True) -> None:
        self.model = model
        self.index = GraphIndex(model)
        self.passes = Passes(self.index, batches)
        self.restorer = self.passes.restorer
        self.finder = FloorFinder(self.index, self.restorer) if masks else None
        self.feeder = ObserverFeeder(self.index, self.finder.candidates if self.finder else ())

    @torch.no_grad()
    def run(self) -> None:
        with self._as_forward():
            self.passes.run_each("Calibrating", self._call)

    def _call(self, batch: Arguments) -> None:
        self.passes.call_unseeded(self.model, self.restorer.own_inputs(batch))

    @contextlib.contextmanager
    def _as_forward(self) -> Iterator[None]:
        """Make our phases the model's `forward`, so that its hooks run once a batch."""
        vars(self.model)["forward"] = functools.wraps(self.model.forward)(
            lambda *arguments: self._feed(arguments)
        )
        try:
            yield
        finally:
            del vars(self.model)["forward"]

    def _feed(self, arguments: tuple[object, ...]) -> object:
        """Run the three phases on one batch."""
        floors = self.finder.floors_for(arguments) if self.finder else {}
        try:
            with self.restorer.undone_on_error(arguments) as inputs:
                return self.feeder.feed(inputs, floors)
        except NotFinite:
            if harm := find_harm(self.feeder.observers, self.restorer, arguments, floors):
                raise ValueError(f"Batch {self.passes.number} {harm}") from None
        return self.feeder.feed(arguments, floors, is_checked=True)


def calibrate(
    prepared: GraphModule, batches: Iterable[object], *, masks: bool = True
) -> GraphModule:
    """Run batches through a prepared model, so that its observers learn the tensors' ranges.

    Unlike a plain loop, it keeps attention masks out of the ranges, refuses a batch that would put
    a NaN into them, and restores the buffers that the model writes to. It runs without gradients.

    Args:
        prepared: The result of `prepare_pt2e`. Only its observers' statistics change.
        batches: Any iterable, such as a `DataLoader`. A batch is a tensor, a tuple of arguments or
            a dict of keywords, and may be followed by a label.
        masks: Whether an entry that a softmax turns into zero is shown to the observers just below
            the other scores. Otherwise a mask of -1e4 sets the range, and the scores are lost.

    Returns:
        `prepared`.

    Raises:
        TypeError: If `prepared` is no `GraphModule`, or a batch cannot be matched to its arguments.
        ValueError: If the model is not prepared, if there are no batches, or if a batch has the
            wrong shape or leads to a NaN or an inf that does harm.

    Example::

        prepared = calibrate(prepare_pt2e(exported, quantizer), data_loader)
    """
    require_prepared(prepared, "calibrate")
    Calibration(prepared, Batches(prepared, batches, once=True, name="batches"), masks).run()
    if has_fitted_ranges(prepared):
        record_fitted_ranges(prepared, False)
    warn_of(find_observers_without_data(prepared))
    return prepared
