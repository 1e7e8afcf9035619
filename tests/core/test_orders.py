import numpy as np
import pytest

from batchfeed.core.orders import RandomOrder
from batchfeed.core.philox import Philox
from tests.support.model import draw, philox


@pytest.mark.parametrize("counts", [[3000], [1, 511, 512, 700, 1276], [2999, 1], [600, 0, 600]])
def test_large_and_small_draws_give_tensorflows_order(counts):
    order, items, samples = RandomOrder(Philox(9, 4)), list(range(3000)), philox(9, 4)
    order.add(np.arange(3000))
    for count in counts:
        assert order.take(count).tolist() == draw(items, samples, count)
        assert order.slots().tolist() == items
