"""Shares groups among ranks, so that the ranks' tokens are about equal."""

import heapq
from itertools import accumulate

import numpy as np

from batchfeed.records.rows import Ints

_CLOSE_ENOUGH = 1.01  # The heaviest rank's tokens over the lightest's.
_SHARED_AT_ONCE = 12  # Every way of sharing this many groups between two ranks is tried.
_MOST_TRIES = 512
_PROMISED = 1.05  # If trades leave the ranks further apart than this, a search for a better sharing follows.
_MOST_SEARCHED_GROUPS, _MOST_SEARCH_WORK = 64, 200_000  # Its work is counted in looks at a rank.


def balance(weights: Ints, world_size: int) -> Ints:
    """Each group's rank. The heaviest go first, each to the lightest rank, and pairs of ranks then trade groups."""
    ranks = np.zeros(len(weights), np.int64)
    if world_size == 1:
        return ranks
    lightest = [(0, 0, rank) for rank in range(world_size)]
    for group in np.argsort(-weights, kind="stable").tolist():
        load, count, rank = lightest[0]
        heapq.heapreplace(lightest, (load + weights.item(group), count + 1, rank))
        ranks[group] = rank
    loads, random = np.bincount(ranks, weights, world_size), np.random.default_rng(0)
    tries_in_vain = 0
    for _ in range(_MOST_TRIES):
        if loads.max() <= _CLOSE_ENOUGH * loads.min() or tries_in_vain >= 4 * (world_size - 1):
            break
        by_load, distance = np.argsort(loads, kind="stable"), tries_in_vain // 2 % (world_size - 1)
        one, other = by_load[[-1, distance] if tries_in_vain % 2 else [0, -1 - distance]].tolist()
        tries_in_vain = 0 if _trade(weights, ranks, loads, one, other, random) else tries_in_vain + 1
    if loads.max() > _PROMISED * loads.min() and len(weights) <= _MOST_SEARCHED_GROUPS:
        by_weight = np.argsort(-weights, kind="stable")
        if found := _search(weights[by_weight].tolist(), world_size):
            ranks[by_weight] = found
    return ranks


def _search(weights: list[int], world_size: int) -> list[int] | None:
    """Ranks that keep the promise, for weights in falling order. It tries every sharing, unless its work runs out."""
    total, work = sum(weights), 0
    least, most = total / (1 + _PROMISED * (world_size - 1)), _PROMISED * total / (world_size - 1 + _PROMISED)
    left = [total - placed for placed in accumulate(weights, initial=0)]
    loads, ranks = [0] * world_size, [0] * len(weights)

    def place_from(group: int) -> bool:
        nonlocal work
        if group == len(weights):
            return max(loads) <= _PROMISED * min(loads)
        work += world_size
        needed = max(least, max(loads) / _PROMISED) - 1e-6  # The margins keep rounding from ruling a sharing out.
        gaps = [max(needed - load, weights[-1]) for load in loads if load < needed]
        if work > _MOST_SEARCH_WORK or sum(gaps) > left[group] or len(gaps) > len(weights) - group:
            return False
        if any(load < needed and load + weights[-1] > most + 1e-6 for load in loads):
            return False
        for load in sorted(set(loads)):  # Ranks with equal loads are interchangeable.
            if load + weights[group] > most + 1e-6:
                break
            rank = ranks[group] = loads.index(load)
            loads[rank] += weights[group]
            if place_from(group + 1):
                return True
            loads[rank] = load
        return False

    return ranks if place_from(0) else None


def _trade(weights: Ints, ranks: Ints, loads: np.ndarray, one: int, other: int, random: np.random.Generator) -> bool:
    """Move some groups between two ranks, if that brings their loads closer together."""
    groups = random.permutation(np.flatnonzero((ranks == one) | (ranks == other)))[:_SHARED_AT_ONCE]
    gaps = np.array([loads[one] - loads[other]])
    for group in groups.tolist():  # Bit k of an index of `gaps` says whether group k moves.
        gaps = np.concatenate([gaps, gaps + (-2 if ranks[group] == one else 2) * weights[group]])
    best = int(np.abs(gaps).argmin())
    moved = groups[best >> np.arange(len(groups)) & 1 == 1]
    ranks[moved] = one + other - ranks[moved]
    loads[[one, other]] += np.array([1, -1]) * (gaps[best] - gaps[0]) / 2
    return best > 0
