import pytest

import batchfeed as bf


@pytest.mark.parametrize("layout", ["padded", "ragged", "sparse"])
def test_a_batch_without_its_fillers_is_the_short_batch(create, layout):
    queue = create([bf.Component("tokens", "int32", [-1]), bf.Component("name", "text")], keep=True)
    queue.enqueue_many({"tokens": [[1, 2], [3]], "name": ["a", "b"]})
    queue.close()
    [full], [short] = (list(queue.subscribe(last).batches(5, last=last, layout=layout)) for last in ("pad", "partial"))

    def contents(batch):
        return repr((dict(batch), batch.ids, batch.lengths, batch.mask("tokens"), batch.rows("tokens"), batch.step))

    assert (full.count, contents(full.without_fillers())) == (5, contents(short))
