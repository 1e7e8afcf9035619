"""Ranks' tokens are within 5% of each other where the groups' lengths allow it."""

from itertools import product

import numpy as np
import pytest

from batchfeed.batching.updates import balance


def spread(weights, ranks, world_size):
    loads = np.bincount(ranks, weights, world_size)
    return loads.max() / max(loads.min(), 1)


@pytest.mark.parametrize(("groups", "world_size"), [(8, 2), (8, 3), (7, 4)])
def test_against_every_way_of_sharing_a_few_groups(groups, world_size):
    random, ways = np.random.default_rng(0), np.array(list(product(range(world_size), repeat=groups)))
    has, allowed = ways[:, None] == np.arange(world_size)[:, None], 0
    for _ in range(60):
        loads = has @ (weights := random.integers(500, 1500, groups) * random.integers(1, 3, groups))
        if (loads.max(axis=1) <= 1.05 * loads.min(axis=1)).any():
            allowed += 1
            assert spread(weights, balance(weights, world_size), world_size) <= 1.05, weights
    assert allowed


@pytest.mark.parametrize(("groups", "world_size"), [(32, 8), (64, 8), (512, 64), (1024, 256)])
def test_long_tailed_groups_that_are_known_to_allow_it(groups, world_size):
    random = np.random.default_rng(0)
    for _ in range(5):
        shares = random.lognormal(0, 1, (world_size, groups // world_size))
        weights = random.permutation((shares / shares.sum(axis=1, keepdims=True) * 10**5).astype(int).ravel())
        assert spread(weights, balance(weights, world_size), world_size) <= 1.05


def test_every_rank_gets_a_group_even_if_they_weigh_nothing():
    assert sorted(balance(np.array([0, 0, 7, 0]), 4)) == [0, 1, 2, 3]
