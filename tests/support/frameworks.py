"""Runs jobs on real training frameworks, in processes forked from one that has imported them."""

import gc
import importlib.util
import multiprocessing
import os
import signal
import socket
import traceback
from multiprocessing.connection import wait

import psutil
import pytest

RECORDS = 5003  # The most that the models count. It leaves a last step that is not full.
PRELOADED = ["batchfeed.torch", "lightning", "pytest", "pytorch_lightning", "torchdata.nodes", "transformers.trainer"]
PRELOADED += ["tests.support.adapters", "gcsfs", "s3fs"]  # Lightning imports the last two at its first checkpoint.
needs_frameworks = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["accelerate", "lightning", "torchdata", "transformers"])),
    reason="needs the training frameworks: run `make torch`",
)


class Killed(Exception):
    pass


def _main(job, arguments, environment, folder, results):
    gc.freeze()  # Trainer collects garbage as it starts, which would walk through every preloaded module.
    os.environ.update(environment)
    os.chdir(folder)
    import torch

    torch.set_num_threads(1)
    try:
        outcome = job(*arguments), None
    except Exception as error:
        traceback.print_exc()
        outcome = None, error
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # PyTorch would report the end of a worker as an error.
    for worker in multiprocessing.active_children():  # A DataLoader's, which would outlive this process's kill.
        worker.kill()
    results.send(outcome)


def run(job, *arguments, folder, processes=1):
    """Each process's result of `job(*arguments)`. As under torchrun, the first failure ends them all."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    loopback = next(name for name in psutil.net_if_addrs() if name.startswith("lo"))
    shared = {
        "ACCELERATE_USE_CPU": "true",
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": loopback,
    }
    children, results = {}, {}
    try:
        for rank in range(processes):
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": processes, "LOCAL_WORLD_SIZE": processes}
            place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
            environment = shared | {name: str(value) for name, value in place.items() if processes > 1}
            receiver, sender = context.Pipe(duplex=False)
            children[receiver] = context.Process(target=_main, args=(job, arguments, environment, folder, sender))
            children[receiver].start()
            sender.close()
        while pending := children.keys() - results.keys():
            errors = []
            for receiver in wait(pending):
                try:
                    results[receiver], error = receiver.recv()
                except EOFError:
                    raise Killed from None
                if error:
                    errors.append(error)
            if errors:  # A process that loses its peer raises a RuntimeError, which is not the cause.
                raise min(errors, key=lambda error: isinstance(error, RuntimeError))
        return [results[receiver] for receiver in children]
    finally:
        for receiver, child in children.items():
            child.kill()
            child.join()
            receiver.close()


def run_to_its_death(job, *arguments, **options):
    with pytest.raises((Killed, RuntimeError)) as raised:
        run(job, *arguments, **options)
    assert raised.type is Killed or "Connection" in str(raised.value)  # A rank may see the other's death first.
