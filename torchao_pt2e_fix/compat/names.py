"""All that we import from torchao. If torch and torchao do not fit, this fails with a remedy."""
# ruff: noqa: F401

import importlib
import os
import types
from typing import Any

import torch

from .releases import CompatibilityError

try:
    from torch.ao.quantization import QConfigMapping
    from torch.ao.quantization.fx._equalize import is_equalization_observer
    from torch.ao.quantization.fx.custom_config import PrepareCustomConfig
    from torch.ao.quantization.fx.prepare import _save_state as save_state
    from torchao.quantization import pt2e
    from torchao.quantization.pt2e.constant_fold import ConstantFolder
    from torchao.quantization.pt2e.convert import (
        _replace_observer_with_quantize_dequantize_node_decomposed as convert_observer,
    )
    from torchao.quantization.pt2e.observer import PartialWrapper
    from torchao.quantization.pt2e.observer import _is_activation_post_process as is_observer
    from torchao.quantization.pt2e.quantizer import (
        DerivedQuantizationSpec,
        FixedQParamsQuantizationSpec,
        QuantizationAnnotation,
        QuantizationSpec,
        QuantizationSpecBase,
        Quantizer,
        SharedQuantizationSpec,
    )
    from torchao.quantization.pt2e.utils import fold_bn_weights_into_conv_node, to_underlying_dtype

    torchaos_flow: Any = importlib.import_module("torchao.quantization.pt2e.quantize_pt2e")
    torchaos_prepare: Any = importlib.import_module("torchao.quantization.pt2e.prepare")
    torchaos_export_utils: Any = importlib.import_module("torchao.quantization.pt2e.export_utils")
except Exception as error:  # A mismatched pair fails in many ways, AttributeError among them.
    raise CompatibilityError(f"importing its PT2E flow failed with {error!r}") from error


Q_ANNOTATION_KEY = "quantization_annotation"
FROM_NODE_KEY = "from_node"
IMMUTABLE = (int, float, type(None), torch.dtype, torch.qscheme)
PER_TENSOR = (  # the ops that have their scale and zero point as plain arguments
    torch.ops.quantized_decomposed.quantize_per_tensor.default,
    torch.ops.quantized_decomposed.dequantize_per_tensor.default,
)
TORCHAO_FOLDER = os.path.dirname(torchaos_flow.__file__) + os.sep


def former_observer(op: torch.fx.Node) -> str:
    """Return the name of the observer that convert made this quantize or dequantize op of."""
    origin = next(iter(op.meta.get(FROM_NODE_KEY, ())), None)
    return getattr(origin, "target", "")


def is_torchaos(function: object) -> bool:
    """Whether torchao's own code runs. `functools.wraps` can fake the module, but not the file."""
    return isinstance(function, types.FunctionType) and function.__code__.co_filename.startswith(
        TORCHAO_FOLDER
    )
