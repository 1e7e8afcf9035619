"""Output that knows how many of its lines have reached their reader.

A write into a pipe succeeds though nobody may ever read it, and `head` reads more than it uses. So a line in a pipe
is confirmed only when it has been read, and its reader is still there a moment later.
"""

import os
import select
import stat
import sys
import time
from collections import deque
from collections.abc import Sequence

GRACE_SECONDS = 0.25
_POLL_SECONDS = 0.02


class TrackedOutput:
    def __init__(self, descriptor: int) -> None:
        self.written = self.confirmed = 0
        self._descriptor = descriptor
        self._is_pipe = sys.platform == "linux" and stat.S_ISFIFO(os.fstat(descriptor).st_mode)
        self._nbytes = 0
        self._unread: deque[tuple[int, int]] = deque()  # After each write: the bytes so far, and the lines.
        self._read: deque[tuple[float, int]] = deque()  # When a count of lines was seen to have been read.

    def write(self, lines: Sequence[bytes]) -> None:
        data = memoryview(b"".join(lines))
        self._nbytes += len(data)
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:
                select.select([], [self._descriptor], [])
        self.written += len(lines)
        if self._is_pipe:
            self._unread.append((self._nbytes, self.written))
        else:
            self.confirmed = self.written

    def poll(self) -> None:
        """Bring `confirmed` up to date. Raises `BrokenPipeError` if the reader has gone."""
        if not self._is_pipe:
            return
        import fcntl
        import termios

        now, watch = time.monotonic(), select.poll()
        watch.register(self._descriptor, select.POLLERR)
        if watch.poll(0):
            raise BrokenPipeError(0, "its reader has gone")
        in_pipe = int.from_bytes(fcntl.ioctl(self._descriptor, termios.FIONREAD, bytes(4)), sys.byteorder)
        while self._unread and self._unread[0][0] <= self._nbytes - in_pipe:
            self._read.append((now, self._unread.popleft()[1]))
        while self._read and now - self._read[0][0] >= GRACE_SECONDS:
            self.confirmed = self._read.popleft()[1]

    def wait_until_confirmed(self) -> None:
        while self.confirmed < self.written:
            time.sleep(_POLL_SECONDS)
            self.poll()
