"""Libraries that ask for a state before they load one can resume at another size."""

from itertools import islice

import pytest

from tests.support.frameworks import needs_frameworks, run

pytestmark = [needs_frameworks, pytest.mark.timeout(300)]


def job(queue, stateful_loader, batch_size, steps, resumes):
    import os

    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torchdata.stateful_dataloader import StatefulDataLoader

    from batchfeed.torch import QueueDataset

    if distributed := "RANK" in os.environ:
        dist.init_process_group("gloo")
    dataset = QueueDataset(queue, batch_size, consumer="run", ack="manual", distributed=distributed)
    data = StatefulDataLoader(dataset, batch_size=None) if stateful_loader else dataset
    if resumes:
        dcp.load({"data": data}, checkpoint_id="saved")
    batches = iter(data)
    trained = [x for batch in islice(batches, steps) for x in batch["x"][batch.valid].tolist()]
    dcp.save({"data": data}, checkpoint_id="saved")
    next(batches, None)  # A step that is lost with the process.
    return trained


@pytest.mark.parametrize("stateful_loader", [False, True])
def test_a_distributed_checkpoint_resumes_at_other_sizes(create, tmp_path, stateful_loader):
    queue, trained = create(), []
    queue.enqueue_many({"x": range(50)})
    queue.close()
    for index, (processes, batch_size, steps) in enumerate([(1, 7, 0), (2, 3, 2), (1, 5, 2), (2, 4, None)]):
        for own in run(job, queue, stateful_loader, batch_size, steps, index > 0, folder=tmp_path, processes=processes):
            trained += own
    assert sorted(trained) == list(range(50))
