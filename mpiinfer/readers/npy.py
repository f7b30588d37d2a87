"""NumPy's `.npy` files."""

import math
import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpiinfer.errors import InputError
from mpiinfer.model.network import Floats
from mpiinfer.readers.base import ChunkLimits, ReadSpec, Shard, cut_short
from mpiinfer.rows.arrays import spans
from mpiinfer.rows.block import Rows
from mpiinfer.support.threads import in_order

_MAX_THREADS = 3  # each holds a whole chunk


class NpyShard(Shard):
    def __init__(self, path: Path, spec: ReadSpec) -> None:
        super().__init__(path, spec)
        try:
            array = np.lib.format.open_memmap(path, mode="r")  # never unpickles
        except OSError:
            raise
        except Exception as error:  # a damaged header raises whatever its parser does
            raise InputError(
                f"{path}: not a whole .npy file of numbers ({error}); "
                f"save {'a float array' if spec.width else 'labels.astype(str)'} with numpy.save"
            ) from None
        self._check_end(array.offset + array.nbytes, array.itemsize * math.prod(array.shape[1:]))
        self.check_array(array.shape, array.dtype, spec)
        self.count = len(array)
        self.can_be_mapped = array.dtype == spec.dtype and array.flags.c_contiguous
        self._offset, self._dtype, self._row_shape = array.offset, array.dtype, array.shape[1:]
        self._is_by_column = not array.flags.c_contiguous

    def read(self, start: int, stop: int, limits: ChunkLimits) -> Iterator[Rows]:
        with self.path.open("rb", buffering=0) as file:
            # Chunks start at round numbers, where ONNX Runtime can take batches with no copy.
            chunks = spans(start - start % limits.rows, stop, limits.rows)
            tasks = (partial(self._chunk, file.fileno(), max(a, start), b) for a, b in chunks)
            yield from in_order(tasks, min(limits.threads, _MAX_THREADS))

    def mapped(self, start: int, stop: int) -> Floats:
        rows = np.lib.format.open_memmap(self.path, mode="r")[start:stop].reshape(stop - start, -1)
        # Touch each page, so that the disk's time counts as reading.
        rows.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE].sum()
        return np.asarray(rows)

    def _check_end(self, end: int, row_bytes: int) -> None:
        """numpy.load takes the first array, and says nothing of any that follow."""
        if end == self.size:
            return
        with self.path.open("rb") as file:
            file.seek(end)
            if file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX:
                raise InputError(
                    f"{self.path}: holds several arrays, the second from byte {end:,}, as from "
                    "several calls of numpy.save; save them as one array, or each as a shard"
                )
        if self.size - end >= row_bytes:
            raise InputError(
                f"{self.path}: {self.size - end:,} bytes follow the rows that its header counts, "
                "and may be more rows; save all the rows again with numpy.save"
            )
        self.notes.append(f"skipped {self.size - end:,} bytes after the array's end")

    def _chunk(self, descriptor: int, start: int, stop: int) -> Rows:
        count, size = stop - start, self._dtype.itemsize
        if not self._is_by_column and (cached := self._cached(descriptor, start, stop)) is not None:
            return Rows.of(cached.reshape(count, -1))
        rows = np.empty((count, *self._row_shape), self._dtype, "F" if self._is_by_column else "C")
        if self._is_by_column:
            for index, column in enumerate(rows.T.reshape(-1, count)):
                self._fill(column, descriptor, (index * self.count + start) * size)
        else:
            self._fill(rows, descriptor, start * (rows.nbytes // count))
        return Rows.of(rows.reshape(count, -1))

    def _cached(self, descriptor: int, start: int, stop: int) -> NDArray[Any] | None:
        """Map the rows if they are in the page cache. From a disk, reading them is faster."""
        row_bytes = self._dtype.itemsize * math.prod(self._row_shape)
        first, end = (self._offset + row * row_bytes for row in (start, stop))
        base, flags = first - first % mmap.PAGESIZE, mmap.MAP_SHARED | mmap.MAP_POPULATE
        with suppress(OSError):
            if os.preadv(descriptor, [bytearray(1)], end - 1, os.RWF_NOWAIT):
                pages = mmap.mmap(descriptor, end - base, flags, mmap.PROT_READ, offset=base)
                return np.frombuffer(pages, self._dtype, offset=first - base)
        return None

    def _fill(self, array: NDArray[Any], descriptor: int, place: int) -> None:
        room = array.reshape(-1).view(np.uint8).data
        while room:
            if not (done := os.preadv(descriptor, [room], self._offset + place)):
                raise cut_short(self.path)
            room, place = room[done:], place + done
