"""The floor: a relay that stores and forwards whole batches over bare TCP, one connection to each side.

The producer chooses the batches and writes its arrays without joining them, and the trainer pads. There are no
requests, answers, checks or shuffling.
"""

import queue
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

import numpy as np

from benchmarks.comparison.drivers import Batches, Job, Send, pad


def _read(connection: socket.socket, size: int) -> np.ndarray:
    data = np.empty(size, np.uint8)
    return data[: connection.recv_into(data, size, socket.MSG_WAITALL)]


def _frames(connection: socket.socket) -> Iterator[np.ndarray]:
    while len(size := _read(connection, 8)):
        yield _read(connection, int(size.view(np.int64)[0]))


def _write(connection: socket.socket, *parts: np.ndarray) -> None:
    size = sum([part.nbytes for part in parts])
    sent = connection.sendmsg([np.int64([size]), *parts])
    assert sent == 8 + size


def serve(port: int) -> None:
    listener = socket.create_server(("127.0.0.1", port))

    def forward(connection: socket.socket, frames: queue.SimpleQueue) -> None:
        with connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            connection.recv(1)
            while (frame := frames.get()) is not None:
                _write(connection, frame)

    def relay() -> None:
        while True:
            (source, _), (sink, _), frames = listener.accept(), listener.accept(), queue.SimpleQueue()
            threading.Thread(target=forward, args=[sink, frames], daemon=True).start()
            with source:
                for frame in _frames(source):
                    frames.put(frame)
            frames.put(None)

    threading.Thread(target=relay, daemon=True).start()


@contextmanager
def producer(job: Job) -> Iterator[Send]:
    size, rows, labels = job.work.batch_size, [], []

    def send(arrays: list[np.ndarray], numbers: np.ndarray) -> None:
        rows.extend(arrays)
        labels.extend(numbers.tolist())
        while len(rows) >= size:
            _write(connection, np.int64([labels[:size], list(map(len, rows[:size]))]), *rows[:size])
            del rows[:size], labels[:size]

    with socket.create_connection(("127.0.0.1", job.port)) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        yield send


@contextmanager
def trainer(job: Job) -> Iterator[Batches]:
    work, table_bytes = job.work, 16 * job.work.batch_size

    def batches() -> Batches:
        connection.sendall(b"!")
        for frame in _frames(connection):
            numbers, lengths = frame[:table_bytes].view(np.int64).reshape(2, -1)
            values = frame[table_bytes:].view(work.dtype).reshape(-1, *work.shape[1:])
            if not work.is_ragged:
                yield values.reshape(-1, *work.shape), numbers
            elif values.ndim > 1:
                yield pad(np.split(values, lengths.cumsum()[:-1])), numbers
            else:
                data, ends = values.tobytes(), [0, *(lengths.cumsum() * values.itemsize).tolist()]
                width = int(lengths.max()) * values.itemsize
                padded = bytearray().join([data[start:end].ljust(width, b"\0") for start, end in pairwise(ends)])
                yield np.frombuffer(padded, work.dtype).reshape(len(lengths), -1), numbers

    with socket.create_connection(("127.0.0.1", job.port)) as connection:
        yield batches()
