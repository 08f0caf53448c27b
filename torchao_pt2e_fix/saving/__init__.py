"""Make a saved state say which tensors it belongs to, and load it by what it says.

torchao numbers observers and frozen weights by their place in the graph. So a state can have all
the right keys, and fit the wrong tensors. Its keys and values stay stock's, but it gets a record.

    record.py     what the record holds, and how it is made from a graph
    matching.py   finds each observer and stored tensor of a model in a record
    loading.py    from those twins to the keys and the scales that are to be loaded
    hooks.py      the `state_dict` hooks, which run all that
    layout.py     `Options(layout=state)`: prepare takes its groups from a record

A state with no record goes to `migrating/`.
"""

from collections.abc import Mapping

from torch.fx import GraphModule

from ..compat.backends import Backend
from ..compat.fx import add_state_hooks
from ..compat.names import is_observer
from ..options import Options, SavedLayout
from ..sharing.layout import Flag, Layout
from .hooks import StateHooks
from .layout import RecordedLayout
from .record import Record


def layout_for(options: Options) -> Layout:
    """Return the rules that `Options.layout` asks for."""
    if isinstance(options.layout, SavedLayout):
        return RecordedLayout(Record.from_json(options.layout.record))
    if isinstance(options.layout, str):
        from ..migrating.layouts import ReleaseLayout

        return ReleaseLayout(options.layout)
    return Layout()


def observer_names(prepared: GraphModule) -> dict[str, str]:
    """Map each name of an observer to its first name. A shared one has a name for each call."""
    first: dict[int, str] = {}
    modules = prepared.named_modules(remove_duplicate=False)
    return {name: first.setdefault(id(x), name) for name, x in modules if is_observer(x)}


def add_record_hooks(
    model: GraphModule,
    options: Options,
    flags: frozenset[Flag],
    backend: Backend,
    former_observers: Mapping[str, str] | None = None,
) -> None:
    """Make the model save its record and load by one. A converted one has `former_observers`."""
    options = Options(**options.chosen())  # A spec may not pickle.
    hooks = StateHooks(options, flags, backend, former_observers)
    add_state_hooks(model, hooks.saving, hooks.loading)
