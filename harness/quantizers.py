"""The shipped quantizers, unmodified, each with the way its backend exports a model."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule


def _xnnpack(**config: bool) -> Any:
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

    return xnnpack.XNNPACKQuantizer().set_global(
        xnnpack.get_symmetric_quantization_config(**config)
    )


def _ethos_u(**settings: bool) -> Any:
    from executorch.backends.arm import quantizer as arm
    from executorch.backends.arm.ethosu import EthosUCompileSpec

    quantizer = arm.EthosUQuantizer(EthosUCompileSpec("ethos-u85-128"), **settings)
    quantizer.set_global(arm.get_symmetric_quantization_config())
    return quantizer


def _tosa() -> Any:
    from executorch.backends.arm import quantizer as arm
    from executorch.backends.arm.tosa import TosaSpecification

    quantizer = arm.TOSAQuantizer(TosaSpecification.create_from_string("TOSA-1.0+INT"))
    quantizer.set_global(arm.get_symmetric_quantization_config())
    return quantizer


def _cortex_m() -> Any:
    from executorch.backends.cortex_m.quantizer.quantizer import CortexMQuantizer

    return CortexMQuantizer()


def _cadence(name: str) -> Any:
    from executorch.backends.cadence.aot.quantizer import quantizer as cadence

    return getattr(cadence, name)()


def _samsung() -> Any:
    from executorch.backends.samsung.quantizer import EnnQuantizer, Precision

    quantizer = EnnQuantizer()
    quantizer.setup_quant_params(Precision.A8W8)
    return quantizer


def _x86_inductor() -> Any:
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    return x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())


def _coreml() -> Any:
    from coremltools.optimize.torch.quantization import LinearQuantizerConfig
    from executorch.backends.apple.coreml.quantizer import CoreMLQuantizer

    settings = {"quantization_scheme": "symmetric", "activation_dtype": torch.quint8}
    return CoreMLQuantizer(LinearQuantizerConfig.from_dict({"global_config": settings}))


@dataclass(frozen=True)
class Backend:
    quantizer: Callable[..., Any]
    strict: bool = False

    def export(self, model: torch.nn.Module, inputs: tuple[Any, ...]) -> GraphModule:
        """A graph with weights of its own: preparing folds batch norm into them in place."""
        program = torch.export.export(copy.deepcopy(model), inputs, strict=self.strict)
        return program.module(check_guards=False)


BACKENDS = {
    "xnnpack": Backend(_xnnpack),
    "ethos-u": Backend(_ethos_u),
    "ethos-u-legacy": Backend(lambda: _ethos_u(use_composable_quantizer=False)),
    "tosa": Backend(_tosa),
    "cortex-m": Backend(_cortex_m),
    "cadence": Backend(lambda: _cadence("CadenceDefaultQuantizer"), strict=True),
    "cadence-wakeword": Backend(lambda: _cadence("CadenceWakeWordQuantizer"), strict=True),
    "samsung": Backend(_samsung),
    "x86-inductor": Backend(_x86_inductor),
    "coreml": Backend(_coreml),
}
