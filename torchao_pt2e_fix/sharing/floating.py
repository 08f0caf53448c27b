"""What `Options.keep_float` does to the specs: those ops lose theirs, and the rest stay valid."""

from collections import defaultdict
from collections.abc import Iterable

from torch.fx import Node

from ..compat.names import SharedQuantizationSpec
from ..sites import Edge, EdgeOrNode, op_of, tensor_of
from .annotations import Spec, SpecBySite, redirected, sources
from .resolution import Resolution


def with_their_weights(ops: set[Node], edges: Iterable[Edge]) -> set[Node]:
    """`ops`, and the attributes that only they read."""
    readers = defaultdict(set)
    for tensor, user in edges:
        if tensor.op == "get_attr":
            readers[tensor].add(user)
    return ops | {tensor for tensor, users in readers.items() if users <= ops}


def _removed_sites(
    resolution: Resolution, ops: set[Node], other_sites: dict[Node, list[EdgeOrNode]]
) -> set[EdgeOrNode]:
    """Return the sites of `ops`, and those that derive from a tensor that has no spec left."""
    removed = {site for site in resolution.specs if op_of(site) in ops}
    # An output can share with a None spec, but cannot own one.
    removed |= {x for x, spec in resolution.specs.items() if spec is None and isinstance(x, Node)}
    dependents = defaultdict(list)
    for site, spec in resolution.specs.items():
        for source in sources(spec):
            dependents[source].append(site)
    # A derived spec goes if its source tensor has no other site left. It may be the source of
    # further derived specs in turn.
    worklist = list(removed)
    while worklist:
        source = worklist.pop()
        if not other_sites[tensor_of(source)]:
            lost = set(dependents.pop(source, ())) - removed
            removed |= lost
            worklist += lost
    return removed


def without_ops(resolution: Resolution, ops: set[Node]) -> SpecBySite:
    """Return the specs as they would be written if `ops` were not annotated.

    The sites that shared with one site of those ops now share with each other, under the spec that
    they had. A spec that derived from such a site derives from another site on the same tensor. If
    there is none, that tensor is in float, and the spec goes too.
    """
    other_sites: dict[Node, list[EdgeOrNode]] = defaultdict(list)
    for site, spec in resolution.specs.items():
        if op_of(site) not in ops and spec is not None and not sources(spec):
            other_sites[tensor_of(site)].append(site)
    removed = _removed_sites(resolution, ops, other_sites)

    def own_spec(site: EdgeOrNode) -> Spec:
        def surviving(source: EdgeOrNode) -> EdgeOrNode:
            if source not in removed:
                return source
            others = other_sites[tensor_of(source)]
            edge = (tensor_of(source), op_of(site))
            return edge if edge in others else others[0]

        return redirected(resolution.specs[site], surviving)

    written: SpecBySite = {}
    # For a site that is removed, the first that shared with it.
    first_sharer: dict[EdgeOrNode, EdgeOrNode] = {}
    for site, spec in resolution.written.items():
        if site in removed:
            continue
        target = resolution.shared.get(site)
        if target in first_sharer:
            written[site] = SharedQuantizationSpec(first_sharer[target])
        elif target in removed:
            first_sharer[target] = site
            written[site] = own_spec(site)
        else:
            written[site] = spec if target is not None else own_spec(site)
    for ring in resolution.donors:
        if removed.isdisjoint(resolution.cycle(ring)):
            written[ring] = resolution.specs[ring]  # What it adopted may now be out of its reach.
    return written
