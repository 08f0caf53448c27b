"""The shipped quantizers, unmodified, each with the way its backend exports a model."""

from __future__ import annotations

import copy
import importlib.util
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule


def _xnnpack(**config: int) -> Any:
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

    return xnnpack.XNNPACKQuantizer().set_global(
        xnnpack.get_symmetric_quantization_config(**config)
    )


def _ethos_u(is_qat: bool = False, **settings: bool) -> Any:
    from executorch.backends.arm import quantizer as arm
    from executorch.backends.arm.ethosu import EthosUCompileSpec

    quantizer = arm.EthosUQuantizer(EthosUCompileSpec("ethos-u85-128"), **settings)
    quantizer.set_global(arm.get_symmetric_quantization_config(is_qat=is_qat))
    return quantizer


def _ethos_u_16(epsilon: float = 2**-24, is_qat: bool = False) -> Any:
    from executorch.backends.arm.quantizer import arm_quantizer as arm

    config = arm.get_symmetric_a16w8_quantization_config(is_qat=is_qat, epsilon=epsilon)
    return _ethos_u().set_global(config)


def _tosa() -> Any:
    from executorch.backends.arm import quantizer as arm
    from executorch.backends.arm.tosa import TosaSpecification

    quantizer = arm.TOSAQuantizer(TosaSpecification.create_from_string("TOSA-1.0+INT"))
    quantizer.set_global(arm.get_symmetric_quantization_config())
    return quantizer


def _cortex_m() -> Any:
    from executorch.backends.cortex_m.quantizer.quantizer import CortexMQuantizer

    return CortexMQuantizer()


def _cadence(name: str, **settings: bool) -> Any:
    from executorch.backends.cadence.aot.quantizer import quantizer as cadence

    return getattr(cadence, f"Cadence{name}Quantizer")(**settings)


def _samsung(is_qat: bool = False) -> Any:
    from executorch.backends.samsung.quantizer import EnnQuantizer, Precision

    quantizer = EnnQuantizer()
    quantizer.setup_quant_params(Precision.A8W8, is_qat=is_qat)
    return quantizer


def _x86_inductor(**config: bool) -> Any:
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    settings = x86.get_default_x86_inductor_quantization_config(**config)
    return x86.X86InductorQuantizer().set_global(settings)


def _coreml() -> Any:
    from coremltools.optimize.torch.quantization import LinearQuantizerConfig
    from executorch.backends.apple.coreml.quantizer import CoreMLQuantizer

    settings = {"quantization_scheme": "symmetric", "activation_dtype": torch.quint8}
    return CoreMLQuantizer(LinearQuantizerConfig.from_dict({"global_config": settings}))


def _qualcomm(dtype: str = "use_8a8w", is_qat: bool = False) -> Any:
    os.environ["EXECUTORCH_BUILDING_WHEEL"] = "1"  # Without it, the import downloads an SDK.
    # In ExecuTorch 1.4.1 it also sets a flag that torch's test helpers have frozen.
    with torch.backends.__allow_nonbracketed_mutation():
        from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype

    quantizer = QnnQuantizer()
    quantizer.set_default_quant_config(
        QuantDtype[dtype], is_qat, is_conv_per_channel=True, is_linear_per_channel=True
    )
    if dtype.endswith("block"):
        # It takes node names, and keeps one block size for all. So linears stay per channel.
        names = ["conv2d", *(f"conv2d_{at}" for at in range(1, 100))]
        quantizer.set_block_size_map(dict.fromkeys(names, (1, 2, 1, 1)))
    return quantizer


def _vulkan(**settings: int) -> Any:
    from executorch.backends.vulkan.quantizer import vulkan_quantizer as vulkan

    config = vulkan.get_symmetric_quantization_config(**settings)
    return vulkan.VulkanQuantizer().set_global(config)


def _embedding() -> Any:
    from torchao.quantization.pt2e.quantizer.embedding_quantizer import EmbeddingQuantizer

    return EmbeddingQuantizer()


def _composable() -> Any:
    from torchao.quantization.pt2e.quantizer.composable_quantizer import ComposableQuantizer

    return ComposableQuantizer([_embedding(), _x86_inductor()])


def _openvino(mode: str = "INT8_SYM", **settings: int) -> Any:
    from executorch.backends.openvino.quantizer import OpenVINOQuantizer, QuantizationMode

    return OpenVINOQuantizer(mode=QuantizationMode[mode], **settings)


def _litert(**config: bool) -> Any:
    from litert_torch.quantize import pt2e_quantizer as litert

    return litert.PT2EQuantizer().set_global(litert.get_symmetric_quantization_config(**config))


@dataclass(frozen=True)
class Backend:
    quantizer: Callable[..., Any]
    strict: bool = False
    is_qat: bool = False
    trains: bool = False  # Its quantizer takes `is_qat=True`.
    embeds: bool = False  # Its random models start with an embedding.
    channels_last: bool = False  # Its quantizer leaves a conv on any other input in float.
    needs: tuple[str, ...] = ()  # packages that the project does not install

    @property
    def is_available(self) -> bool:
        return all(map(importlib.util.find_spec, self.needs))

    def laid_out(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """The inputs as this backend's users pass them."""
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        return tuple(x.clone(memory_format=layout) if x.ndim == 4 else x.clone() for x in inputs)

    def export(self, model: torch.nn.Module, inputs: tuple[Any, ...]) -> GraphModule:
        """A graph with tensors of its own, since running it may write to them."""
        program = torch.export.export(copy.deepcopy(model), inputs, strict=self.strict)
        return program.module(check_guards=False)


BACKENDS = {
    "xnnpack": Backend(_xnnpack, trains=True),
    "xnnpack-by-channel": Backend(partial(_xnnpack, is_per_channel=True), trains=True),
    "xnnpack-dynamic": Backend(partial(_xnnpack, is_per_channel=True, is_dynamic=True)),
    "ethos-u": Backend(_ethos_u, trains=True),
    "ethos-u-16a8w": Backend(_ethos_u_16, trains=True),
    "ethos-u-legacy": Backend(partial(_ethos_u, use_composable_quantizer=False), trains=True),
    "tosa": Backend(_tosa),
    "cortex-m": Backend(_cortex_m, channels_last=True),
    "cadence": Backend(partial(_cadence, "Default"), strict=True, trains=True),
    "cadence-wakeword": Backend(partial(_cadence, "WakeWord"), strict=True, trains=True),
    "cadence-fused": Backend(partial(_cadence, "FusedConvRelu"), strict=True, trains=True),
    "samsung": Backend(_samsung, trains=True),
    "x86-inductor": Backend(_x86_inductor, trains=True),
    "coreml": Backend(_coreml),
    "qualcomm-8a8w": Backend(_qualcomm, trains=True),
    "qualcomm-16a8w": Backend(partial(_qualcomm, "use_16a8w"), trains=True),
    "qualcomm-16a4w-block": Backend(lambda: _qualcomm("use_16a4w_block")),
    "qualcomm-qat": Backend(lambda: _qualcomm(is_qat=True), is_qat=True),
    "vulkan": Backend(partial(_vulkan, is_dynamic=True)),
    "vulkan-weights": Backend(_vulkan),
    "vulkan-4-bits": Backend(partial(_vulkan, weight_bits=4)),
    "embedding": Backend(_embedding, embeds=True),
    "composable": Backend(_composable, embeds=True),
    "nncf-openvino": Backend(_openvino, needs=("nncf", "openvino")),
    "openvino-weights": Backend(partial(_openvino, "INT8WO_ASYM"), needs=("nncf", "openvino")),
    "openvino-4-bits": Backend(
        partial(_openvino, "INT4WO_SYM", group_size=4, all_layers=True), needs=("nncf", "openvino")
    ),
    "litert": Backend(_litert, needs=("litert_torch",)),
    "litert-dynamic": Backend(partial(_litert, is_dynamic=True), needs=("litert_torch",)),
}
