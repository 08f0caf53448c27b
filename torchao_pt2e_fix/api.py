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
    """Insert observers into an exported model, for post-training quantization.

    This runs torchao's `prepare_pt2e` with our steps in it, and leaves torchao itself unpatched.

    Args:
        model: The result of `torch.export.export(...).module()`. Its graph is changed in place.
        quantizer: Any PT2E quantizer. It says which tensors are quantized, and how.
        options: See `Options`. By default, those that `install()` was given, if any.
        others: Any further keywords of the installed torchao's function.

    Returns:
        The prepared model. Calibrate it, and then pass it to `convert_pt2e`.

    Raises:
        TypeError: If `model` is no `GraphModule`, or `options` is no `Options`.
        AnnotationError: If the annotations or the options cannot be applied.

    Example::

        exported = torch.export.export(model.eval(), example_inputs).module()
        prepared = prepare_pt2e(exported, quantizer)
    """
    return run_flow("prepare_pt2e", model, quantizer, options=options, **others)


def prepare_qat_pt2e(
    model: GraphModule, quantizer: Quantizer, *, options: Options | None = None, **others: object
) -> GraphModule:
    """Insert fake quantizes into an exported model, for quantization-aware training.

    This runs torchao's `prepare_qat_pt2e` with our steps in it. Each batch norm keeps its own eps,
    momentum and mode.

    Args:
        model: The result of `torch.export.export(...).module()`. Its graph is changed in place.
        quantizer: A PT2E quantizer with a config for QAT.
        options: See `Options`. By default, those that `install()` was given, if any.
        others: Any further keywords of the installed torchao's function.

    Returns:
        The prepared model. Train it, and then pass it to `convert_pt2e`.

    Raises:
        TypeError: If `model` is no `GraphModule`, or `options` is no `Options`.
        AnnotationError: If the annotations or the options cannot be applied.

    Example::

        prepared = prepare_qat_pt2e(torch.export.export(model, example_inputs).module(), quantizer)
        train(prepared)
        converted = convert_pt2e(move_exported_model_to_eval(prepared))
    """
    return run_flow("prepare_qat_pt2e", model, quantizer, options=options, **others)


def convert_pt2e(
    model: GraphModule, *args: Any, fit_weights: Iterable[object] | None = None, **kwargs: Any
) -> GraphModule:
    """Replace each observer by a quantize and a dequantize op, and quantize the weights.

    This runs torchao's `convert_pt2e` with our steps in it, and takes all of its arguments. The
    result saves its per-tensor scales with its `state_dict`.

    Args:
        model: A calibrated or trained model from prepare. Its graph is changed in place.
        fit_weights: Batches as `calibrate` takes them. The weights then get the integers that keep
            each layer's results closest on such data, and not simply the nearest ones. The graph
            and the scales stay the same. A warning names any layer that could not be fitted.

    Returns:
        The converted model, ready to be exported and lowered.

    Raises:
        TypeError: If `model` is no `GraphModule`.
        ValueError: With `fit_weights`, if the model is not calibrated or was prepared for QAT, or
            if a batch holds a NaN or does not fit the model.
        AnnotationError: If the function of a derived spec fails.

    Example::

        converted = convert_pt2e(calibrate(prepared, batches), fit_weights=batches)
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
    """Put the dropouts and the norms of an exported model in eval mode.

    An exported model has no `eval()`. Unlike torchao's function of this name, this keeps each
    norm's eps and momentum, and each dropout's p.

    Args:
        model: An exported, prepared or converted model. It is changed in place.

    Returns:
        `model`.

    Raises:
        TypeError: If `model` is no `GraphModule`.

    Example::

        accuracy = evaluate(move_exported_model_to_eval(prepared))
    """
    return run_flow("_move_exported_model_to_eval", model)


def move_exported_model_to_train(model: GraphModule) -> GraphModule:
    """Put the dropouts and the norms of an exported model in train mode.

    Args:
        model: An exported or prepared model. It is changed in place, and keeps its settings.

    Returns:
        `model`.

    Raises:
        TypeError: If `model` is no `GraphModule`.

    Example::

        train_one_epoch(move_exported_model_to_train(prepared))
    """
    return run_flow("_move_exported_model_to_train", model)
