import pytest

import batchfeed as bf


@pytest.fixture
def texts(client, container):
    """Makes a closed queue whose record number x, from 1, has the token x once. All its other tokens are 0."""

    def texts(count, name="texts", close=True, **spec):
        components = [bf.Component("input_ids", "int16", [-1])]
        queue = client.create_queue(name, container=container, components=components, capacity=999, **spec)
        queue.enqueue_many({"input_ids": [[0, x, *[0] * (x % 5)] for x in range(1, count + 1)]})
        if close:
            queue.close()
        return queue

    return texts
