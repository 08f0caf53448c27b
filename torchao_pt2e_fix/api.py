"""The entry points. Each is torchao's own function, with the steps of `pipeline.py` in it."""

import inspect
from collections.abc import Iterable
from typing import Any

from torch.fx import GraphModule

from .compat.names import Quantizer, torchaos_flow
from .hosting.install import run_flow
from .options import Options


def prepare_pt2e(
    model: GraphModule, quantizer: Quantizer, *, options: Options | None = None, **others: object
) -> GraphModule:
    """torchao's `prepare_pt2e` with our steps. It patches nothing.

    Without `options`, it uses those that `install()` was given, if any. Any `others` are torchao's.
    """
    return run_flow("prepare_pt2e", model, quantizer, options=options, **others)


def prepare_qat_pt2e(
    model: GraphModule, quantizer: Quantizer, *, options: Options | None = None, **others: object
) -> GraphModule:
    """torchao's `prepare_qat_pt2e` with our steps. See `prepare_pt2e`."""
    return run_flow("prepare_qat_pt2e", model, quantizer, options=options, **others)


def convert_pt2e(
    model: GraphModule, *args: Any, fit_weights: Iterable[object] | None = None, **kwargs: Any
) -> GraphModule:
    """torchao's `convert_pt2e` with our steps, and with its arguments. It patches nothing.

    With `fit_weights`, batches as `calibrate` takes them, the weights get the integers that keep
    each layer's results closest on such data. The graph and the scales stay the same.
    """

    def convert(prepared: GraphModule) -> GraphModule:
        return run_flow("convert_pt2e", prepared, *args, **kwargs)

    if fit_weights is None:
        return convert(model)
    from .fitting.weights import convert_fitted, fit

    _STOCKS.bind(model, *args, **kwargs)  # A wrong argument must not cost minutes.
    return convert_fitted(model, fit(model, fit_weights), convert)


_STOCKS = inspect.signature(torchaos_flow.convert_pt2e)
_OURS = inspect.signature(convert_pt2e).parameters["fit_weights"]
vars(convert_pt2e)["__signature__"] = _STOCKS.replace(
    parameters=[*_STOCKS.parameters.values(), _OURS]
)


def move_exported_model_to_eval(model: GraphModule) -> GraphModule:
    """torchao's function of this name with our steps, which keep eps, momentum and p."""
    return run_flow("_move_exported_model_to_eval", model)


def move_exported_model_to_train(model: GraphModule) -> GraphModule:
    """The reverse of `move_exported_model_to_eval`."""
    return run_flow("_move_exported_model_to_train", model)
