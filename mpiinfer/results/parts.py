"""Results as a folder of Parquet parts. Each rank writes its own, and the root only names them."""

import os
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from mpiinfer.results.base import Batch
from mpiinfer.results.parquet import ParquetWriter
from mpiinfer.support.folders import listing_digest

_MARK = "_mpiinfer-"  # readers skip an empty file whose name starts with _


class PartsWriter(ParquetWriter):
    writes_in_place = True

    @staticmethod
    def is_own(folder: Path) -> bool:
        """Whether it holds the very files that a job left there, and no others."""
        with suppress(OSError):
            return (folder / _mark_of(folder)).exists()
        return False

    def join_folder(self, folder: Path, pieces: Any) -> None:
        (folder / _mark_of(folder)).touch()


class Part:
    """A part that is being written."""

    def __init__(self, writer: PartsWriter, path: Path) -> None:
        self._writer, self.file = writer, _CheckedFile(path)
        self._groups = writer.open(self.file)

    def add(self, batch: Batch) -> None:
        size = self.file.size
        self._groups.add(self._writer.table_of(batch))
        if self.file.size > size:
            self.file.start_flushing()

    def close(self) -> None:
        """Afterwards it is on the disk."""
        self._groups.flush()
        self._groups.parquet.close()
        self.file.sync_and_close()

    def discard(self) -> None:
        with suppress(OSError):
            self._groups.parquet.close()
        with suppress(OSError):
            self.file.close()


class _CheckedFile:
    """A file for pyarrow to write to, which keeps its size and its CRC."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("xb")
        self.size, self.crc = 0, 0

    @property
    def closed(self) -> bool:
        return self._file.closed

    def write(self, content: Any) -> None:
        self.size += self._file.write(content)
        self.crc = zlib.crc32(content, self.crc)

    def start_flushing(self) -> None:
        os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def sync_and_close(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        self.close()

    def close(self) -> None:
        self._file.close()


def _mark_of(folder: Path) -> str:
    """The name of the file that marks a folder as results. It holds a digest of all the others."""
    return _MARK + listing_digest(folder, lambda name: name.startswith(_MARK))
