"""Honour the helpers that another library has put into stock's `prepare` module.

Libraries do that to make observers for spec classes of their own.
"""

from __future__ import annotations

from ..compat.flow import replaced_helpers
from ..problems import Problem
from ..sharing.groups import Grouping
from .observers import ObserverBySite, create_observer, make_observers

_MAP, _CREATE = "_get_obs_or_fq_map", "_create_obs_or_fq_from_qspec"


def makes_own_observers() -> bool:
    return not replaced_helpers().keys().isdisjoint((_MAP, _CREATE))


def observers_one_by_one(grouping: Grouping, is_qat: bool) -> ObserverBySite:
    create = replaced_helpers().get(_CREATE, create_observer)
    return make_observers(grouping, is_qat, create)


def observers_for(grouping: Grouping, is_qat: bool) -> ObserverBySite:
    """Each site's observer, made by the other library if there is one."""
    replaced = replaced_helpers()
    if ignored := [f"{name}: {f!r}" for name, f in replaced.items() if name not in (_MAP, _CREATE)]:
        message = (
            "Another library has replaced a helper of torchao's prepare that torchao_pt2e_fix "
            "does not call. Use torchao's own prepare if you need what it does."
        )
        Problem("helper-ignored", "\n  ".join([message, *ignored])).warn()
    if _MAP not in replaced:
        return observers_one_by_one(grouping, is_qat)
    # Such a function makes a group's observer from its first site, which need not be the owner.
    specs = dict(grouping.resolution.written)
    first_sites = {group: site for site, group in reversed(grouping.group_of.items())}
    specs |= {site: grouping.spec(group) for group, site in first_sites.items()}
    return replaced[_MAP](grouping.group_of, specs, is_qat)
