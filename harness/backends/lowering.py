"""Run a converted model in the ExecuTorch runtime."""

from __future__ import annotations

import csv
import functools
import importlib
import multiprocessing
import signal
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch
from packaging.version import Version

from harness.backends.quantizers import BACKENDS


def is_old_executorch() -> bool:
    """Whether it may have the faults that docs/releases.md lists for ExecuTorch 1.4.1."""
    return Version(version("executorch")) < Version("1.6")


def _partitioned(converted: torch.nn.Module, inputs: tuple[Any, ...]) -> Any:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    program = torch.export.export(converted, inputs)
    return to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])


def lowered(
    converted: torch.nn.Module, inputs: tuple[Any, ...], fuses_look_ups: bool = False
) -> bytes:
    """The model's .pte, through XNNPACK. An int8 embedding needs its look-up fused."""
    from executorch.exir import ExecutorchBackendConfig
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

    if fuses_look_ups:
        import executorch.kernels.quantized  # noqa: F401
    config = ExecutorchBackendConfig(
        do_quant_fusion_and_const_prop=fuses_look_ups,
        passes=[InitializedMutableBufferPass([""])],  # Or else a written buffer starts unset.
    )
    return _partitioned(converted, inputs).to_executorch(config).buffer


def _cpu_ops(edge: Any) -> list[str]:
    """Those outside the delegates, but for the quantize ops at their borders."""
    names = [x.target.__name__ for x in edge.exported_program().graph.nodes if callable(x.target)]
    return [name.split(".")[1] for name in names if "." in name and "quantize" not in name]


def outside_xnnpack(converted: torch.nn.Module, inputs: tuple[Any, ...]) -> list[str]:
    return _cpu_ops(_partitioned(converted, inputs))


def _run_once(pte: bytes, inputs: tuple[Any, ...], seconds: float) -> list[torch.Tensor]:
    # An alarm with no handler ends the process, even if that waits for a lock in native code.
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        return _loaded(pte)(*inputs)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


@functools.cache
def _worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def run_apart(pte: bytes, inputs: tuple[Any, ...], seconds: float = 60) -> list[torch.Tensor]:
    """Load and run a .pte in another process, and raise if it fails or takes over `seconds`.

    A faulty .pte can overwrite the heap, and then crash or wait for ever on a lock that it has
    damaged. So the process is replaced after any failure.
    """
    # torch would move the caller's own tensors to shared memory, where a write reaches them.
    inputs = tuple(x.clone() for x in inputs)
    try:
        return _worker().submit(_run_once, pte, inputs, seconds).result()
    except Exception:
        stop_worker()
        raise


def stop_worker() -> None:
    """A process that is itself a worker must call this. Or else it waits for ever as it ends."""
    _worker().shutdown()
    _worker.cache_clear()


def as_pte(
    converted: torch.nn.Module, inputs: tuple[Any, ...]
) -> Callable[..., list[torch.Tensor]]:
    """Lower the model through XNNPACK to a .pte, and load that."""
    return _loaded(lowered(converted, inputs))


def _loaded(pte: bytes) -> Callable[..., list[torch.Tensor]]:
    from executorch.runtime import Runtime

    loaded = Runtime.get().load_program(pte)
    method = loaded.load_method("forward")

    def run(*arguments: Any, _keep_alive: object = loaded) -> list[torch.Tensor]:
        return [output.clone() for output in method.execute(arguments)]

    return run


class Delegation(NamedTuple):
    delegates: int
    cpu_ops: list[str]  # but for the quantize ops at the borders
    cycles: int  # by Vela's estimate, for all the delegates
    size: int  # of their command streams and weights, in bytes


def on_ethos_u(converted: torch.nn.Module, inputs: tuple[Any, ...]) -> Delegation:
    """Lower the model for an Ethos-U85, which compiles each delegate with Vela."""
    from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

    with tempfile.TemporaryDirectory() as folder:
        spec = EthosUCompileSpec("ethos-u85-128").dump_intermediate_artifacts_to(folder)
        edge = to_edge_transform_and_lower(
            torch.export.export(converted, inputs),
            partitioner=[EthosUPartitioner(spec)],
            compile_config=EdgeCompileConfig(_check_ir_validity=False),
        )
        summaries = [path.read_text().splitlines() for path in Path(folder).rglob("*summary*.csv")]
    cycles = sum(float(row["cycles_total"]) for x in summaries for row in csv.DictReader(x))
    delegates = [
        x for x in edge.exported_program().graph_module.children() if hasattr(x, "backend_id")
    ]
    size = sum(len(delegate.processed_bytes) for delegate in delegates)
    return Delegation(len(delegates), _cpu_ops(edge), int(cycles), size)


def as_tosa(converted: torch.nn.Module, inputs: tuple[Any, ...]) -> Callable[..., Any]:
    """Lower the model to the TOSA of an Ethos-U85, which Arm's reference model runs in integers."""
    return importlib.import_module("examples.ethos_u").lower(converted, inputs)


def after_cortex_m(converted: torch.nn.Module, inputs: tuple[Any, ...]) -> Callable[..., Any]:
    """Run Cortex-M's passes. Their ops have Python versions that work in integers."""
    return importlib.import_module("examples.cortex_m").lower(converted, inputs)


def after_cadence(
    converted: torch.nn.Module, inputs: tuple[Any, ...], quantizer: Any
) -> Callable[..., Any]:
    """Run Cadence's passes, whose fused ops run as their reference versions."""
    return importlib.import_module("examples.cadence").lower(converted, inputs, quantizer)


def lowering_for(name: str) -> Callable[..., Callable[..., Any]] | None:
    """How far this machine can take a model for the quantizer `name`, if beyond its conversion."""
    if name.startswith("cadence"):
        return functools.partial(after_cadence, quantizer=BACKENDS[name].quantizer())
    if name.startswith(("ethos-u", "tosa")):
        return as_tosa
    return as_pte if name.startswith("xnnpack") else {"cortex-m": after_cortex_m}.get(name)
