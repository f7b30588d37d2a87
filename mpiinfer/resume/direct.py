"""Large writes to a local disk, past the page cache.

Results must be on the disk at exit anyway. Filling the cache first takes a third of a core.
"""

import mmap
import os
from pathlib import Path

_BLOCK = 4096
_ROOM_BYTES = 2**22
WORTHWHILE_BYTES = 2**17


class DirectFile:
    def __init__(self, path: Path) -> None:
        self._file = os.fdopen(os.open(path, os.O_WRONLY | os.O_DIRECT), "wb", buffering=0)
        self._room = memoryview(mmap.mmap(-1, _ROOM_BYTES))  # which starts at a block's edge

    @classmethod
    def open(cls, path: Path) -> "DirectFile | None":
        """None on a network's file system, where waiting for each write would be slower."""
        device = path.stat().st_dev
        try:
            Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}").stat()
            return cls(path)
        except OSError:
            return None

    def write_blocks(self, payload: memoryview, offset: int) -> tuple[int, int]:
        """Write the whole blocks within it, and return where in the payload those lie."""
        start = done = -offset % _BLOCK
        while size := min(len(payload) - done, _ROOM_BYTES) // _BLOCK * _BLOCK:
            self._room[:size] = payload[done : done + size]
            try:
                done += os.pwrite(self._file.fileno(), self._room[:size], offset + done)
            except OSError:  # an ordinary write of the rest will work, or say why not
                break
        return start, done

    def close(self) -> None:
        self._file.close()
