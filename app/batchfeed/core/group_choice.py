"""Which ready groups make the next update, and which are too stale for it."""

from typing import NamedTuple

import numpy as np

from batchfeed.core.gate import Gate
from batchfeed.core.subscription import Subscription
from batchfeed.records.groups import Group
from batchfeed.records.rows import Ints


class Choice(NamedTuple):
    """Some ready groups in the order of their ids, and their records' places in the subscription's order."""

    groups: list[Group]
    places: Ints
    looked_at: int  # About how many records it took to find them.


def next_groups(subscription: Subscription, count: int) -> Choice:
    """Up to `count` of them: on a paced queue those of the oldest versions, and otherwise as the queue's kind says."""
    if subscription.source.gate is not None:
        return _choice(subscription, _oldest_versions(subscription, count), subscription.ready)
    if subscription.spec.kind == "random_shuffle":
        places = subscription.group_shuffle().next_places(count)
    else:
        places = _first_in_order(subscription, count)
    return _choice(subscription, places, len(places))


def stale_groups(subscription: Subscription, gate: Gate) -> Choice:
    groups, ids = subscription.source.groups, _ids_at(subscription, slice(None))
    stale = [group.first_id for group in groups.of(ids) if group.version < gate.oldest_fresh]
    return _choice(subscription, np.flatnonzero(np.isin(groups.firsts_of(ids), stale)), len(ids))


def _first_in_order(subscription: Subscription, count: int) -> Ints:
    """A group's records follow each other in the order, since they have consecutive ids and one priority."""
    order, groups, wanted = subscription.epochs.order, subscription.source.groups, count + 1
    while True:
        places = order.first_places(wanted)
        ids = _ids_at(subscription, places)
        if len(starts := np.flatnonzero(ids == groups.firsts_of(ids))) > count:
            return places[: starts[count]]
        if len(places) == len(order):
            return places
        wanted *= 4


def _oldest_versions(subscription: Subscription, count: int) -> Ints:
    """It reads all that is ready, which the gate keeps to about `max_lag` + 1 updates."""
    source, ids = subscription.source, _ids_at(subscription, slice(None))
    firsts = source.groups.firsts_of(ids)
    leaders = np.flatnonzero(ids == firsts)
    leaders = leaders[np.argsort(ids[leaders], kind="stable")]
    ranks = np.arange(len(leaders))
    if subscription.spec.kind == "priority":
        ranks = source.index.entries["priority"][subscription.epochs.order.slots.view[leaders]]
    elif subscription.spec.kind == "random_shuffle":
        ranks = np.random.default_rng([*subscription.seed, len(ids), int(ids.max(initial=0))]).permutation(ranks)
    versions = np.array([group.version for group in source.groups.of(ids[leaders])], np.int64)
    return np.flatnonzero(np.isin(firsts, ids[leaders[np.lexsort([ranks, versions])[:count]]]))


def _ids_at(subscription: Subscription, places: Ints | slice) -> Ints:
    ids: Ints = subscription.source.index.ids[subscription.epochs.order.slots.view[places]]
    return ids


def _choice(subscription: Subscription, places: Ints, looked_at: int) -> Choice:
    ids = _ids_at(subscription, places)
    return Choice(subscription.source.groups.of(ids), places[np.argsort(ids, kind="stable")], looked_at)
