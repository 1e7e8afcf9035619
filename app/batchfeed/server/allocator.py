"""Has the C library keep freed memory for the next records.

By default glibc hands it back to the system at once, and taking it again costs more than the copy that fills it.
"""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # glibc's numbers for these settings.
_KEPT_BYTES = 64 * 2**20
_LARGEST_KEPT_BLOCK = 8 * 2**20  # A larger array has a mapping of its own, which grows without being copied.


def keep_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        library = ctypes.CDLL(None)
        library.mallopt(_TRIM_THRESHOLD, _KEPT_BYTES)
        library.mallopt(_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK)
