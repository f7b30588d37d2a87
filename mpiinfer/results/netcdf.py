"""Results as NetCDF-4. The root lays out the file, and each piece goes straight to its places."""

import math
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mpiinfer.results.base import Batch, Extent
from mpiinfer.results.grid import GridWriter, OutputVariable
from mpiinfer.rows.arrays import transpose_into
from mpiinfer.rows.grid import Box, boxes, import_library, shape_of

CHUNK_BYTES = 2**24  # of a variable with an unlimited dimension, which HDF5 cannot keep in one run


class Place(NamedTuple):
    """Where a variable lies in the file. Each of its chunks holds values that adjoin in C order."""

    variable: OutputVariable
    slab: int  # the values from one chunk that starts at an index of 0 to the next such
    chunk: int  # the values in one
    offsets: NDArray[np.int64]

    def extents(self, start: int, count: int, unit: int) -> Iterator[Extent]:
        while count:
            slabs, rest = divmod(start, self.slab)
            index, inner = divmod(rest, self.chunk)
            size = min(count, self.chunk - inner, self.slab - rest)
            offset = self.offsets[slabs * -(-self.slab // self.chunk) + index]
            yield Extent(int(offset) + unit * inner, unit * size)
            start, count = start + size, count - size


class NetcdfWriter(GridWriter):
    writes_in_place = True

    def prepare(self) -> None:
        self._netcdf4, self._h5py = (import_library(n, "NetCDF") for n in ("netCDF4", "h5py"))
        super().prepare()

    def lay_out(self, path: Path) -> None:
        with suppress(
            OSError, KeyError, TypeError, IndexError, ValueError
        ):  # as an interrupted job left it
            self.places = self._places_in(path)
            return
        try:
            self._create(path)
        except RuntimeError as error:  # which is how the library reports a full disk
            raise OSError(str(error)) from None
        with path.open("rb") as file:
            os.fsync(file.fileno())
        self.places = self._places_in(path)

    def encode(self, batch: Batch) -> memoryview:
        piece, filled = np.empty(batch.results.size, self._dtype), 0
        variables = [each.variable for each in self.places] or self._variables
        for variable, (first, box) in product(
            variables, self._boxes(batch.start, len(batch.results))
        ):
            count = math.prod(shape_of(box))
            rows = batch.results[first - batch.start :][:count].reshape(count, -1)
            block = piece[filled : filled + count * variable.width]
            plane = variable.plane_size(shape_of(box))
            planes = rows[:, variable.columns].reshape(-1, plane, variable.width)
            transpose_into(block.reshape(-1, variable.width, plane), planes)
            filled += len(block)
        return piece.data.cast("B")

    def extents(self, start: int, rows: int) -> list[Extent]:
        found, unit = [], self._dtype.itemsize
        for place, (first, box) in product(self.places, self._boxes(start, rows)):
            count, width = math.prod(shape_of(box)), place.variable.width
            plane = place.variable.plane_size(self._grid.shape)
            at = (first - first % plane) * width + first % plane
            # Whole planes adjoin. Part of a plane recurs at each level.
            runs = [(at, count * width)]
            if count < plane:
                runs = [(at + level * plane, count) for level in range(width)]
            found += [extent for run in runs for extent in place.extents(*run, unit)]
        return found

    def _boxes(self, start: int, rows: int) -> Iterator[tuple[int, Box]]:
        return boxes(self._grid.shape, start, start + rows, rows)

    def _create(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        unlimited = self._grid.unlimited & self._grid.sizes.keys()
        with warnings.catch_warnings(action="ignore"):
            own = unlimited & self._coords.sizes.keys()
            self._coords.to_netcdf(path, engine="netcdf4", unlimited_dims=own)
        with self._netcdf4.Dataset(path, "a") as file:

            def declare(name: str, sizes: dict[str, int], dtype: Any, fill: Any) -> Any:
                for dim in (dim for dim in sizes if dim not in file.dimensions):
                    file.createDimension(dim, None if dim in unlimited else sizes[dim])
                layout: dict[str, Any] = {"contiguous": True}
                if not unlimited.isdisjoint(sizes):
                    layout = {"chunksizes": _chunk_shape(list(sizes.values()), dtype.itemsize)}
                return file.createVariable(
                    name, dtype, tuple(sizes), fill_value=fill, endian="little", **layout
                )

            file.set_fill_off()  # every value will be written
            for each in self._moving:
                attributes = dict(each.attributes)
                dtype = each.dtype.newbyteorder("<")
                copy = declare(each.name, each.sizes, dtype, attributes.pop("_FillValue", None))
                copy.setncatts(attributes)
                copy.set_auto_maskandscale(False)
                for box, values in each.pieces():
                    copy[box] = values
            for name, sizes, attributes in self._declarations:
                variable = declare(name, sizes, self._dtype, self._fill)
                variable.setncatts(attributes)
                shape = tuple(sizes.values())
                chunk = shape if variable.chunking() == "contiguous" else variable.chunking()
                # One value reserves a chunk's room, and the last sets an unlimited length.
                for corner in (*_corners(shape, chunk), tuple(size - 1 for size in shape)):
                    variable[corner] = self._fill

    def _places_in(self, path: Path) -> tuple[Place, ...]:
        """From the file itself, since an earlier release may have begun it with other axes."""
        with self._netcdf4.Dataset(path) as file:
            each_dims = [file[each.name].dimensions for each in self._declarations]
        places = []
        with self._h5py.File(path, "r") as file:
            for variable, each, dims in zip(
                self._variables, self._declarations, each_dims, strict=True
            ):
                axis = next((at for at, d in enumerate(dims) if d not in self._grid.sizes), None)
                places.append(_place_of(variable._replace(axis=axis), file[each.name]))
        return tuple(places)


def _chunk_shape(shape: list[int], value_bytes: int) -> tuple[int, ...]:
    """Ones, then part of an axis, then whole axes. The parts are even, to waste no room."""
    _, box = next(boxes(shape, 0, math.prod(shape), CHUNK_BYTES // value_bytes))
    return tuple(
        -(-size // -(-size // most)) for size, most in zip(shape, shape_of(box), strict=True)
    )


def _corners(shape: Sequence[int], chunk: Sequence[int]) -> Iterator[tuple[int, ...]]:
    return product(*(range(0, size, step) for size, step in zip(shape, chunk, strict=True)))


def _place_of(variable: OutputVariable, stored: Any) -> Place:
    """netCDF4 does not tell where values lie, so this takes h5py's dataset."""
    if not stored.chunks:
        return Place(variable, stored.size, stored.size, np.array([int(stored.id.get_offset())]))
    found: dict[tuple[int, ...], int] = {}
    stored.id.chunk_iter(lambda chunk: found.update({chunk.chunk_offset: chunk.byte_offset}))
    offsets = np.array([found[corner] for corner in _corners(stored.shape, stored.chunks)])
    cut = [axis for axis, size in enumerate(stored.shape) if stored.chunks[axis] < size]
    slab = math.prod(stored.shape[max(cut, default=0) :])
    return Place(variable, slab, math.prod(stored.chunks), offsets)
