"""Turn batches, as people have them, into the model's arguments."""

import collections
import contextlib
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ..compat.fx import example_arguments
from ..compat.tensors import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from ..graph.devices import input_devices, tensor_devices

_REMEDY = "Pass an iterable of argument tuples or dicts, such as [(x, y)] or a DataLoader."
_CONSTANTS = (bool, int, float, str, type(None))

Arguments = tuple[object, ...]


def _has_structure(value: object, example: object) -> bool:
    """Whether `value` is nested as the placeholders in `example` are."""
    if isinstance(example, Mapping):
        return isinstance(value, Mapping) and all(key in value for key in example)
    if isinstance(example, list | tuple):
        if not isinstance(value, list | tuple) or len(value) != len(example):
            return False
        return all(map(_has_structure, value, example))
    takes_tensor = isinstance(example, Node) and isinstance(example.meta.get("val"), torch.Tensor)
    return not takes_tensor or not isinstance(value, Mapping | list | tuple)


def _structured_like(value: Any, example: Any) -> Any:
    """Return `value` in the containers and the key order of `example`, as export requires."""
    if isinstance(example, Mapping):
        items = {key: _structured_like(value[key], item) for key, item in example.items()}
        is_ordered = isinstance(example, collections.OrderedDict)
        return collections.OrderedDict(items) if is_ordered else items
    if type(example) in (list, tuple):
        return type(example)(map(_structured_like, value, example))
    return value


def _mismatch(value: object, placeholder: Node, is_first: bool = True) -> str | None:
    """Describe how a tensor differs from what the model was exported for, if it does."""
    example = placeholder.meta.get("val") if isinstance(placeholder, Node) else None
    if not isinstance(value, torch.Tensor) or not isinstance(example, torch.Tensor):
        return None
    sizes = zip(value.shape, example.shape, strict=False)
    differing = [at for at, (a, b) in enumerate(sizes) if isinstance(b, int) and a != b]
    if value.dtype == example.dtype and value.ndim == example.ndim and not differing:
        return None
    found = (
        f"its {placeholder.name} is {value.dtype} {tuple(value.shape)}, but the model was "
        f"exported for {example.dtype} {tuple(example.shape)}. "
    )
    if differing == [0] and value.ndim == example.ndim:
        remedy = f"Give each batch {len(example)} samples"
        if not is_first and len(value) < len(example):
            remedy = "If this is a short last batch, pass drop_last=True to the DataLoader"
        return found + f"The batch size is static. {remedy}, or export with a dynamic batch size."
    return found + "Export with dynamic shapes, or pad the batch. If that is a label, leave it out."


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone()


def _devices(model: GraphModule) -> dict[Node, torch.device]:
    """Where each input goes: where it was at export, unless the model has moved since.

    If the user has spread the model over devices, we cannot tell, and move nothing.
    """
    exported = input_devices(model)
    devices = tensor_devices(model).keys()
    if len(devices) > 1:
        return {}
    if devices <= set(exported.values()):
        return exported
    return dict.fromkeys(exported, *devices)


class Batches:
    """The user's batches, as tuples of the model's arguments on the model's device.

    Unless they are needed only `once`, or come in a list or a tuple, we keep copies. Any other
    iterable may be used up, refill one buffer, or give other batches the next time.
    """

    def __init__(
        self, model: GraphModule, inputs: Iterable[object], once: bool, name: str = "inputs"
    ) -> None:
        self.name = name  # of the parameter that they were passed as
        is_iterable = isinstance(inputs, Iterable) or hasattr(inputs, "__getitem__")
        if isinstance(inputs, torch.Tensor | Mapping | str) or not is_iterable:
            raise TypeError(f"{name} is a {type(inputs).__name__}. {_REMEDY}")
        self.inputs = inputs
        self.parameters = example_arguments(model)
        self.examples = list(self.parameters.values())
        # Export fixes arguments such as use_cache=False, so a batch need not repeat them.
        self.constants = {
            name: example.meta["val"]
            for name, example in self.parameters.items()
            if isinstance(example, Node) and isinstance(example.meta.get("val", ...), _CONSTANTS)
        }
        self.devices = _devices(model)
        self.expected = operator.length_hint(self.inputs) or None
        self.count = self.samples = 0  # known after the first time through
        self.kept: list[Arguments] | None = None
        if not once and not isinstance(inputs, list | tuple):
            self.kept = [tree_map_only(torch.Tensor, _copy, batch) for batch in self._read()]

    def __iter__(self) -> Iterator[Arguments]:
        return map(self._on_device, self.kept or self._read())

    def _on_device(self, arguments: Arguments) -> Arguments:
        values, structure = tree_flatten(arguments)
        moved = [
            x.to(self.devices[at]) if isinstance(x, torch.Tensor) and at in self.devices else x
            for x, at in zip(values, tree_leaves(self.examples), strict=False)
        ]
        # A batch with another number of tensors is left for the model to refuse.
        return tree_unflatten(moved, structure) if len(moved) == len(values) else arguments

    def _read(self) -> Iterator[Arguments]:
        count = samples = 0
        for count, batch in enumerate(self.inputs, start=1):
            arguments = tuple(map(_structured_like, self._arguments(batch, count), self.examples))
            tensors = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
            samples += len(tensors[0]) if tensors and tensors[0].ndim > 1 else 1
            yield arguments
        if not count:
            raise ValueError(f"{self.name} gave no batches; a generator may be used up. {_REMEDY}")
        self.count = count
        self.samples = samples

    def refuse_nans(self) -> None:
        for number, batch in enumerate(self, start=1):
            if any(isinstance(x, torch.Tensor) and x.isnan().any() for x in tree_leaves(batch)):
                raise ValueError(
                    f"Batch {number} of {self.name} holds a NaN. Leave it out, or fix it."
                )

    @contextlib.contextmanager
    def failure_explained(self, arguments: Arguments, number: int) -> Iterator[None]:
        """Name the batch in any error of the block. One that does not fit gives a `ValueError`."""
        try:
            yield
        except Exception as error:
            failed = f"The model failed on batch {number} of {self.name}"
            for value, example in zip(*map(tree_leaves, (arguments, self.examples)), strict=False):
                if cause := _mismatch(value, example, is_first=number == 1):
                    raise ValueError(f"{failed}: {cause}") from error
            if hasattr(error, "add_note"):  # Python has notes from 3.11 on.
                error.add_note(f"{failed}.")
            raise

    def _with_keywords(self, args: Sequence[object], keywords: Mapping[str, object]) -> object:
        rest = list(self.parameters)[len(args) :]
        keywords = {**self.constants, **keywords}
        if all(name in keywords for name in rest):
            arguments = [*args, *(keywords[name] for name in rest)]
            return arguments if _has_structure(arguments, self.examples) else None
        return None

    def _as_arguments(self, batch: object) -> object:
        """The arguments, if all of `batch` is meant for the model."""
        # Try in turn: keywords, a tuple of arguments, a pair of both, and a single argument.
        if isinstance(batch, Mapping) and (arguments := self._with_keywords((), batch)):
            return arguments
        if _has_structure(batch, self.examples):
            return batch
        if isinstance(batch, list | tuple) and len(batch) == 2 and isinstance(batch[1], Mapping):
            if isinstance(batch[0], list | tuple) and (found := self._with_keywords(*batch)):
                return found
        is_argument = isinstance(batch, torch.Tensor | Mapping | list | tuple)
        return [batch] if is_argument and _has_structure([batch], self.examples) else None

    def _arguments(self, batch: object, number: int) -> Any:
        """Return the model's arguments in this batch, without any label, or raise."""
        if (arguments := self._as_arguments(batch)) is not None:
            return arguments
        takes = f"the model takes {', '.join(self.parameters)}"
        if isinstance(batch, Mapping):
            raise TypeError(
                f"Batch {number} of {self.name} is a {type(batch).__name__} with the keys "
                f"{list(batch)}, but {takes}. Give it those keys, or pass tuples."
            )
        if not isinstance(batch, list | tuple):
            raise TypeError(f"Batch {number} of {self.name} is a {type(batch).__name__}. {_REMEDY}")
        # The last item may be a label.
        arguments = self._as_arguments(batch[0]) if len(batch) == 2 else None
        if arguments is None and _has_structure(batch[:-1], self.examples):
            arguments = batch[:-1]
        is_like_an_input = isinstance(batch[-1] if batch else None, torch.Tensor) and (
            len(self.examples) == 1
            and isinstance(self.examples[0], Node)
            and _mismatch(batch[-1], self.examples[0]) is None
        )
        if arguments is None or is_like_an_input:
            raise TypeError(
                f"Batch {number} of {self.name} is ambiguous: it has {len(batch)} items, "
                f"{takes}, and it is not clear which items are labels. Pass only the "
                "model's arguments."
            )
        return arguments
