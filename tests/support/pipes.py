import io


class Pipe:
    """A file that cannot seek, and gives little at a time."""

    def __init__(self, data, step=7):
        self._file, self._step = io.BytesIO(data), step

    def read(self, size):
        return self._file.read(min(size, self._step))
