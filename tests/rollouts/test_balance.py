"""Ranks' tokens are within 5% of each other where the groups' lengths allow it."""

from itertools import product

import numpy as np
import pytest

from batchfeed.batching.balance import balance


def spread(weights, ranks, world_size):
    loads = np.bincount(ranks, weights, world_size)
    return loads.max() / max(loads.min(), 1)


@pytest.mark.parametrize(("groups", "world_size", "cases"), [(8, 2, 60), (9, 3, 400), (9, 4, 60)])
def test_against_every_way_of_sharing_a_few_groups(groups, world_size, cases):
    ways = np.array([(0, *way) for way in product(range(world_size), repeat=groups - 1)])
    has = (ways == np.arange(world_size)[:, None, None]).astype(np.float32)
    random, allowed = np.random.default_rng(0), 0
    for _ in range(cases):
        loads = has @ (weights := random.integers(30, 240, groups)).astype(np.float32)
        if (100 * loads.max(axis=0) < 105 * loads.min(axis=0)).any():
            allowed += 1
            assert spread(weights, balance(weights, world_size), world_size) <= 1.05, weights
    assert allowed > cases // 20


def test_a_sharing_that_no_trade_between_two_ranks_leads_to():
    weights = np.array([37, 51, 65, 114, 119, 145, 155, 172, 236])
    assert spread(weights, balance(weights, 3), 3) <= 1.05


@pytest.mark.parametrize(("groups", "world_size"), [(12, 4), (24, 8), (32, 8), (64, 8), (512, 64), (1024, 256)])
def test_long_tailed_groups_that_are_known_to_allow_it(groups, world_size):
    random = np.random.default_rng(0)
    for _ in range(5):
        shares = random.lognormal(0, 1, (world_size, groups // world_size))
        weights = random.permutation((shares / shares.sum(axis=1, keepdims=True) * 10**5).astype(int).ravel())
        assert spread(weights, balance(weights, world_size), world_size) <= 1.05


def test_every_rank_gets_a_group_even_if_they_weigh_nothing():
    assert sorted(balance(np.array([0, 0, 7, 0]), 4)) == [0, 1, 2, 3]
