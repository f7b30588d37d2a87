"""Read a compressed variable in the order of its rows, and decode each chunk only once.

Rows cut across chunks, so a decoded one is held until its last row has been read.
"""

import heapq
import itertools
import math
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import IO, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from mpiinfer.errors import ReadError
from mpiinfer.rows.grid import Box, shape_of

HELD_BYTES = 96 * 2**20  # past this, tiles wait in a temporary file
TILE_BYTES = 2**22  # smaller chunks are decoded together


class _Spilled(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class TileCache:
    """Holds the tiles of all a shard's variables."""

    def __init__(self) -> None:
        self._tiles: dict[object, NDArray[Any] | _Spilled] = {}
        self._last_rows: list[tuple[int, int, object]] = []  # a heap
        self._order = itertools.count()
        self._held_bytes = 0
        self._file: IO[bytes] | None = None
        self._free: dict[int, list[int]] = defaultdict(list)  # places in the file, by their size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            self._file.close()

    def get(self, key: object) -> NDArray[Any] | None:
        tile = self._tiles.get(key)
        if not isinstance(tile, _Spilled):
            return tile
        assert self._file
        # Mapped anew each time, so that only the pages in use count as memory.
        return np.memmap(self._file, tile.dtype, "r", tile.offset, tile.shape)

    def hold(self, key: object, tile: NDArray[Any], last_row: int) -> None:
        heapq.heappush(self._last_rows, (last_row, next(self._order), key))
        if self._held_bytes + tile.nbytes <= HELD_BYTES or tile.dtype.hasobject:
            self._tiles[key] = tile
            self._held_bytes += tile.nbytes
            return
        try:
            self._file = file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            free = self._free[tile.nbytes]
            offset = file.seek(free.pop()) if free else file.seek(0, 2)
            file.write(np.ascontiguousarray(tile).data)
            file.flush()
        except OSError as error:
            raise ReadError(
                f"a grid whose chunks span many rows needs room in a temporary file ({error}); "
                "point TMPDIR at a larger disk, or save it with one time step to a chunk"
            ) from None
        self._tiles[key] = _Spilled(offset, tile.shape, tile.dtype)

    def drop_before(self, row: int) -> None:
        while self._last_rows and self._last_rows[0][0] < row:
            tile = self._tiles.pop(heapq.heappop(self._last_rows)[2])
            if isinstance(tile, _Spilled):
                self._free[math.prod(tile.shape) * tile.dtype.itemsize].append(tile.offset)
            else:
                self._held_bytes -= tile.nbytes


class TiledVariable(NamedTuple):
    """All boxes here are on the variable's own axes."""

    fetch: Callable[[Box], NDArray[Any]]
    tile: tuple[int, ...]  # its shape: a whole number of chunks
    bounds: Box  # around all that will be read
    last_row_of: Callable[[Box], int]
    cache: TileCache

    def read(self, box: Box, next_row: int) -> NDArray[Any]:
        """`next_row` follows those in the box."""
        each_axis = (
            range(part.start - part.start % size, part.stop, size)
            for part, size in zip(box, self.tile, strict=True)
        )
        values = None
        for corner in itertools.product(*each_axis):
            whole = tuple(slice(at, at + size) for at, size in zip(corner, self.tile, strict=True))
            own, key = _overlap(whole, self.bounds), (self.fetch, corner)
            if (tile := self.cache.get(key)) is None:
                tile = self.fetch(own)
                if (last_row := self.last_row_of(own)) >= next_row:
                    self.cache.hold(key, tile, last_row)
            values = np.empty(shape_of(box), tile.dtype) if values is None else values
            shared = _overlap(own, box)
            values[_within(shared, box)] = tile[_within(shared, own)]
        assert values is not None
        return values


def tile_shape(
    chunks: Sequence[int], shape: Sequence[int], axes: Sequence[int], value_bytes: int
) -> tuple[int, ...]:
    """Join small chunks. `axes` go from the one that rows cross slowest to the fastest."""
    tile = [min(chunk, size) for chunk, size in zip(chunks, shape, strict=True)]
    for axis in reversed(axes):
        factor = max(1, TILE_BYTES // (math.prod(tile) * value_bytes))
        tile[axis] = min(factor * tile[axis], shape[axis])
        if tile[axis] < shape[axis]:
            break
    return tuple(tile)


def _overlap(one: Box, other: Box) -> Box:
    pairs = zip(one, other, strict=True)
    return tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)


def _within(part: Box, whole: Box) -> Box:
    pairs = zip(part, whole, strict=True)
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in pairs)
