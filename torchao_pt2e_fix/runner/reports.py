"""`--report`: write a report when a model is prepared, and measure it before it is converted."""

import inspect
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.fx import GraphModule

from ..compat.flow import prepare_record
from ..compat.fx import add_deepcopy_hook
from ..compat.tensors import tree_map_only
from ..pipeline import Call, Watcher
from ..report.report import explain

_BATCHES = 3  # to keep for each model
_WAITING = 8  # So many models are kept for a report at exit.
_PATH = "torchao_pt2e_fix_report"


@dataclass
class _Recording:
    """A model that the program has run, and copies of its first batches."""

    model: GraphModule
    batches: list[tuple[object, ...]] = field(default_factory=list)


# By the report's path, which a model and its deep copies know. A hook that held this table would
# keep the program from saving or copying its model.
_recordings: dict[str, _Recording] = {}


def _path_of(model: GraphModule) -> str | None:
    return getattr(prepare_record(model), _PATH, None)


def _keep_batch(model: GraphModule, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
    """Keep a copy of the arguments, if this is one of the model's first few calls."""
    if torch.compiler.is_compiling() or not (path := _path_of(model)):
        return
    recording = _recordings.setdefault(path, _Recording(model))
    recording.model = model
    if len(recording.batches) < _BATCHES:
        try:
            arguments = inspect.signature(model.forward).bind(*args, **kwargs).args
        except TypeError:
            return  # The call itself is about to say so.
        copies = tree_map_only(torch.Tensor, lambda x: x.detach().clone(), arguments)
        recording.batches.append(copies)


def _record_batches(model: GraphModule) -> None:
    model.register_forward_pre_hook(_keep_batch, with_kwargs=True)
    add_deepcopy_hook(model, _record_batches)


def _write(path: str, model: GraphModule, batches: list[tuple[object, ...]] | None) -> None:
    try:
        report = explain(model, inputs=batches)
        text = report.to_json() if path.lower().endswith(".json") else report.to_html()
        Path(path).write_text(text, encoding="utf-8")
    except Exception as error:  # The program's own work matters more than its report.
        print(f"torchao-pt2e-fix: could not write {path}: {error}", file=sys.stderr)
    else:
        worst = min((report.outputs or {}).values(), default=None)
        measured = "" if worst is None else f", with {worst:.1f} dB at the output"
        print(f"torchao-pt2e-fix: wrote {path}{measured}", file=sys.stderr)


class Reporter(Watcher):
    """Writes a first report when a model is prepared, and a measured one before it is converted."""

    def __init__(self, path: Path, first_pid: int) -> None:
        self.path = path
        self.first_pid = first_pid
        self.paths: dict[int, list[str]] = {}  # by process, since a fork inherits this object

    def prepared(self, call: Call) -> None:
        model = call.model
        pid = os.getpid()
        paths = self.paths.setdefault(pid, [])
        stem = self.path.stem + ("" if pid == self.first_pid else f"-pid{pid}")
        paths.append(str(self.path.with_stem(f"{stem}-{len(paths) + 1}" if paths else stem)))
        setattr(prepare_record(model), _PATH, paths[-1])
        _write(paths[-1], model, None)  # This one survives a later failure.
        _record_batches(model)
        self._complete(list(_recordings)[:-_WAITING])

    def converting(self, call: Call) -> None:
        if (path := _path_of(call.model)) in _recordings:
            _recordings[path].model = call.model
            self._complete([path])

    def complete_all(self) -> None:
        self._complete(list(_recordings))

    def _complete(self, paths: list[str]) -> None:
        for path in paths:
            recording = _recordings.pop(path)
            if recording.batches and path in self.paths.get(os.getpid(), ()):
                _write(path, recording.model, recording.batches)
