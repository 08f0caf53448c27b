"""The device that a model runs on."""

import itertools

import torch
from torch.fx import GraphModule, Node

from ..problems import RefusedError
from .editing import Attributes, as_parameter_like, tensors_of


def _is_cpu_scalar(tensor: torch.Tensor) -> bool:
    """Whether it is a 0-d CPU tensor, which torch accepts beside tensors on any device.

    XNNPACK's passes make such tensors of scalars.
    """
    return tensor.ndim == 0 and tensor.device.type == "cpu"


def input_devices(model: GraphModule) -> dict[Node, torch.device]:
    """Where each tensor among the inputs was at export."""
    values = {x: x.meta.get("val") for x in model.graph.find_nodes(op="placeholder")}
    return {node: x.device for node, x in values.items() if isinstance(x, torch.Tensor)}


def tensor_devices(model: GraphModule) -> dict[torch.device, str]:
    """The devices of the model's tensors, each with the name of one that is there."""
    return {x.device: name for name, x in tensors_of(model).items() if not _is_cpu_scalar(x)}


def device_of(model: GraphModule) -> torch.device | None:
    """The one device of the model's tensors. For a model with none, that of its inputs."""
    devices = tensor_devices(model)
    if len(devices) > 1:
        places = ", ".join(f"{name} on {device}" for device, name in devices.items())
        raise RefusedError(
            f"The model is on more than one device: {places}. Move it to one before exporting."
        )
    elsewhere = (x for x in input_devices(model).values() if x.type != "cpu")
    return next(itertools.chain(devices, elsewhere), None)


def move_scalars(model: GraphModule, device: torch.device) -> None:
    """Move the model's 0-d tensors to its device.

    An observer must be where its tensor is, and one observer may serve a scalar and an activation.
    """
    for name, tensor in tensors_of(model).items():
        if tensor.device != device:
            Attributes(model).set(name, as_parameter_like(tensor, tensor.detach().to(device)))
