"""Today's PyTorch example. While it is the released one, byte for byte, tests/promises makes this very run."""

import filecmp
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.server import clean_environment

torch = pytest.importorskip("torch", reason="needs PyTorch: run `make torch`")

EXAMPLES = Path(__file__).parents[2] / "examples"
SENTENCES, EPOCHS = 32, 2500  # More than the queue and a window hold, so the producers are still at work at the kill.
FILES = ["sentences.csv", "text_data.py", "text_producer.py", "torch_trainer.py"]
RELEASED = Path(__file__).parents[1] / "promises/manual/examples"

__test__ = not all(filecmp.cmp(EXAMPLES / name, RELEASED / name, shallow=False) for name in FILES)


@contextmanager
def running(server, *arguments):
    loopback = next(name for name in psutil.net_if_addrs() if name.startswith("lo"))
    environment = clean_environment(BATCHFEED_URL=server.url, GLOO_SOCKET_IFNAME=loopback, OMP_NUM_THREADS="1")
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)], env=environment, stdout=subprocess.PIPE, text=True
    ) as job:
        try:
            yield job
        finally:
            if job.poll() is None:
                for process in [root := psutil.Process(job.pid), *root.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()


@pytest.mark.timeout(300)
def test_a_job_killed_with_two_ranks_and_resumed_with_one_trains_on_each_record_once(
    server, client, container, tmp_path
):
    data, checkpoint, shared = (
        EXAMPLES / "sentences.csv",
        tmp_path / "checkpoint.pt",
        ["--queue", container, "--producers", 2],
    )

    def torchrun(processes):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        launch = [
            "-m",
            "torch.distributed.run",
            "--nproc-per-node",
            processes,
            "--master-addr",
            "127.0.0.1",
            "--master-port",
            port,
        ]
        return running(
            server, *launch, EXAMPLES / "torch_trainer.py", data, *shared, "--checkpoint", checkpoint, "--every", 50
        )

    with ExitStack() as stack:
        producers = [
            stack.enter_context(
                running(server, EXAMPLES / "text_producer.py", data, *shared, "--index", index, "--epochs", EPOCHS)
            )
            for index in range(2)
        ]
        with torchrun(2) as job:
            assert job.stdout.readline().startswith("step 49")
        assert not client.queue(container).is_closed()
        assert 0 < len(torch.load(checkpoint)["trained"]) < SENTENCES * EPOCHS / 2
        with torchrun(1) as job:
            assert "test accuracy 1.0000" in job.communicate()[0]
        assert [process.wait() for process in (job, *producers)] == [0, 0, 0]
    assert sorted(torch.load(checkpoint)["trained"]) == list(range(SENTENCES * EPOCHS))
    assert client.queue(container).info().bytes == 0
