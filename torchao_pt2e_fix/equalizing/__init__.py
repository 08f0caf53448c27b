"""`equalize`: exact rewrites of the float graph, after which one static scale suits a tensor.

    joining.py     1. joins the ops that a model writes out
    streams.py     2. finds each residual stream, with its sources and sinks
    commuting.py      which ops a stream runs through
    rotating.py       folds a rotation into the stream's layers
    scaling.py     3. with batches, scales the channels between two linears
    centring.py    4. with batches, takes the mean out of attention's keys
    measuring.py      what the batches show to steps 2 to 4
    editor.py      how all of them change constants and ops

Only what is known to be exact is rewritten. Everything else is a border, or is left.
"""

import sys
from collections.abc import Iterable, Iterator

import torch
from torch.fx import GraphModule, Node

from ..compat.flow import prepared_for_qat, require_graph_module
from ..compat.tensors import memory_of
from ..converting.dropped import delete_unread_tensors
from ..graph import ops
from ..graph.editing import Attributes, as_parameter_like, tensors_of
from ..graph.index import GraphIndex
from ..judging.reference import outputs_by_path
from ..observing.copying import copy_model
from ..observing.statistics import are_alike
from ..running.batches import Batches
from ..running.passes import Passes, progress
from .centring import centre_keys, find_key_layers
from .editor import Editor
from .joining import ROOTS, join_ops
from .measuring import measure
from .rotating import ROTATED, rotate
from .scaling import find_pairs, scale_channels
from .streams import NORMS, Stream, is_norm, stream_at
from .summary import Summary

_MAY_BE_NORMS = {*NORMS, *ROOTS}


def _streams(editor: Editor) -> Iterator[tuple[Node, Stream]]:
    """Yield each stream with its first norm. The caller may edit the graph between two."""
    done: set[Node] = set()
    for node in list(editor.model.graph.nodes):
        if node not in done and is_norm(editor, node):
            stream = stream_at(editor, node)
            done.update(stream.norms)
            yield node, stream


def _bytes_of(model: GraphModule) -> int:
    return sum({memory_of(x): x.nbytes for x in tensors_of(model).values()}.values())


def _unshare(model: GraphModule, original: GraphModule) -> None:
    """Copy the tensors that are still the original's, so that training one leaves the other."""
    theirs = set(map(memory_of, tensors_of(original).values()))
    copies: dict[int, torch.Tensor] = {}
    for name, tensor in tensors_of(model).items():
        if memory_of(tensor) in theirs:
            if id(tensor) not in copies:
                copies[id(tensor)] = as_parameter_like(tensor, tensor.detach().clone())
            Attributes(model).set(name, copies[id(tensor)])


def _compare(original: GraphModule, equalized: GraphModule, batches: Batches) -> None:
    """Raise if the outputs differ by more than float rounding explains."""
    reference = copy_model(original, shares_weights=True)  # It may have a state.
    passes = Passes(GraphIndex(equalized), batches)

    def compare(batch: tuple[object, ...]) -> None:
        expected, given = (outputs_by_path(passes.call(x, batch)) for x in (reference, equalized))
        # A label may flip at a tie, so integers count only if there is nothing else.
        floats = [path for path, output in expected.items() if output.is_floating_point()]
        for path in floats or expected:
            if not are_alike(expected[path], given[path]):
                raise RuntimeError(
                    f"equalize changed {path} on batch {passes.number}, by more than rounding "
                    "should. Your model is untouched, so quantize it as it is, and report this."
                )

    passes.run_each("Comparing the outputs", compare)


@torch.inference_mode(False)
@torch.no_grad()
def equalized(exported: GraphModule, batches: Batches | None) -> tuple[GraphModule, Summary]:
    """Return the rewritten model, and what was done to it."""
    model = copy_model(exported, shares_weights=True)
    size = _bytes_of(model)
    editor = Editor(model)
    for fetch in model.graph.find_nodes(op="get_attr"):
        editor.erase_if_unused(fetch)  # Export leaves one name of a tied weight unread.
    summary = Summary(join_ops(editor))
    longest_rows = {}  # of each norm's input
    if batches:
        inputs = {x: x.all_input_nodes[0] for x in model.graph.nodes if is_norm(editor, x)}
        pairs = find_pairs(editor)
        products = [pair.product for pair in pairs]
        key_layers = find_key_layers(editor)
        statistics = measure(model, [*inputs.values(), *products, *key_layers], batches)
        longest_rows = {norm: statistics.longest_rows[x] for norm, x in inputs.items()}
        # A linear may make keys from a product. Scaling leaves its result, and so its mean, alone.
        scale_channels(editor, pairs, statistics.peaks)
        centre_keys(editor, key_layers, statistics.means)
        summary.scaled = len(pairs)
        summary.centred = len(key_layers)
    with progress("Rotating", None, "layer") as tick:
        for norm, stream in _streams(editor):
            summary.note(stream, norm)
            if not stream.obstacle:
                rows = [longest_rows[x] for x in stream.norms if x in longest_rows]
                rotate(editor, stream, max(rows, key=torch.norm, default=None), tick)
    delete_unread_tensors(model)
    _unshare(model, exported)
    model.recompile()
    summary.added_bytes = _bytes_of(model) - size
    if batches:
        _compare(exported, model, batches)
    return model, summary


def equalize(exported: GraphModule, batches: Iterable[object] | None = None) -> GraphModule:
    """Rewrite a float model so that static quantization suits it, and return the result.

    A few huge channels in the residual stream ruin static int8 for pre-norm transformers. This
    joins ops that are written out, folds the norms' gains into the layers, and rotates each stream
    so that no channel stands out. The float outputs stay the same but for rounding. It prints on
    stderr what it did, what it left and why, and what it added in bytes.

    It is not always a gain, as with 4-bit weights. `tune(..., equalize=True)` lets a score decide.

    Args:
        exported: What `prepare_pt2e` takes. It is left unchanged.
        batches: Batches as `calibrate` takes them. With them it also flattens each stream's largest
            token, scales the channels between two linears, centres attention's keys, and checks
            the outputs. Without them, two exports of a model get the same weights.

    Returns:
        A float model with the same inputs and outputs, for `prepare_pt2e`.

    Raises:
        TypeError: If `exported` is no `GraphModule`, or `batches` is not an iterable of batches.
        ValueError: If the model is prepared or converted, has no real weights, or if a batch does
            not fit it.
        RuntimeError: If the outputs on `batches` differ from those of `exported`.

    Example::

        prepared = prepare_pt2e(equalize(torch.export.export(model, inputs).module()), quantizer)
    """
    require_graph_module(exported, "equalize")
    if prepared_for_qat(exported) is not None or any(map(ops.is_dequantize, exported.graph.nodes)):
        raise ValueError("This model is prepared or converted. Give equalize a fresh export.")
    if any(tensor.is_meta for tensor in tensors_of(exported).values()):
        raise ValueError("This model is on the meta device. equalize needs its real weights.")
    if batches is not None:
        batches = Batches(exported, batches, once=False, name="batches")
    model, summary = equalized(exported, batches)
    for line in summary.lines():
        print(f"equalize: {line}", file=sys.stderr)
    return model


def tensors_it_would_change(prepared: GraphModule) -> set[str]:
    """Name the tensors of a prepared model that lie in a stream which `equalize` would rotate.

    Those inside the ops that it would join count too.
    """
    if _MAY_BE_NORMS.isdisjoint(map(ops.name_of, prepared.graph.nodes)):
        return set()
    model = copy_model(prepared, shares_weights=True, copy_observer=lambda observer, _: observer)
    for call in GraphIndex(model).observer_at:
        call.replace_all_uses_with(call.all_input_nodes[0])
        model.graph.erase_node(call)
    before = {node.name for node in model.graph.nodes}
    editor = Editor(model)
    join_ops(editor)
    names = set()
    for _, stream in _streams(editor):
        if not stream.obstacle and not any(ROTATED in norm.meta for norm in stream.norms):
            names |= {tensor.name for tensor in (*stream.axes, *stream.normed)}
    joined = before - {node.name for node in model.graph.nodes}
    return names | joined if names else names
