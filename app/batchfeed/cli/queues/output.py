"""Output that knows how many of its lines are safely out.

A write into a pipe succeeds though nobody may ever read it, and `head` reads more than it uses. So a line in a pipe
counts only once it has been read, and its reader is still there a moment later.
"""

import os
import select
import stat
import sys
import time
from collections import deque
from collections.abc import Sequence

GRACE_SECONDS = 0.25
_LOOK_SECONDS = 0.02


class Outlet:
    def __init__(self, descriptor: int) -> None:
        self.written = self.safe = 0
        self._descriptor = descriptor
        self._is_pipe = sys.platform == "linux" and stat.S_ISFIFO(os.fstat(descriptor).st_mode)
        self._nbytes = 0
        self._unread: deque[tuple[int, int]] = deque()  # After each write: the bytes so far, and the lines.
        self._read: deque[tuple[float, int]] = deque()  # When these lines were seen to be read.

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
            self.safe = self.written

    def look(self) -> None:
        """Bring `safe` up to date. Raises `BrokenPipeError` if the reader has gone."""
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
            self.safe = self._read.popleft()[1]

    def settle(self) -> None:
        while self.safe < self.written:
            time.sleep(_LOOK_SECONDS)
            self.look()
