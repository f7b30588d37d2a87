"""Results as NetCDF-4. The root lays out the file, and each piece goes straight to its places."""

import math
import os
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpiinfer.grid import Box, boxes, import_library, shape_of
from mpiinfer.results.base import Batch, Extent
from mpiinfer.results.grid import GridWriter, OutputVariable

_CACHED_VALUES = 2**14  # transposed at a time


class NetcdfWriter(GridWriter):
    writes_in_place = True

    def prepare(self) -> None:
        self._netcdf4, self._h5py = (import_library(n, "NetCDF") for n in ("netCDF4", "h5py"))
        super().prepare()

    def lay_out(self, path: Path) -> None:
        with suppress(OSError, KeyError, TypeError):  # as an interrupted job left it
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
        for variable, first, box in self._blocks(batch.start, len(batch.results)):
            count = math.prod(shape_of(box))
            rows = batch.results[first - batch.start :][:count].reshape(count, -1)
            block = piece[filled : filled + count * variable.width]
            plane = variable.plane_size(shape_of(box))
            _transpose(rows[:, variable.columns], block.reshape(-1, variable.width, plane))
            filled += len(block)
        return piece.data.cast("B")

    def extents(self, start: int, rows: int) -> list[Extent]:
        found, unit = [], self._dtype.itemsize
        for variable, first, box in self._blocks(start, rows):
            count, width = math.prod(shape_of(box)), variable.width
            plane = variable.plane_size(self._grid.shape)
            at = (first - first % plane) * width + first % plane
            # Whole planes adjoin. Part of a plane recurs at each level.
            runs = [(at, count * width)]
            if count < plane:
                runs = [(at + level * plane, count) for level in range(width)]
            place = self.places[self._variables.index(variable)]
            found += [Extent(place + unit * at, unit * size) for at, size in runs]
        return found

    def _blocks(self, start: int, rows: int) -> Iterator[tuple[OutputVariable, int, Box]]:
        for variable in self._variables:
            for first, box in boxes(self._grid.shape, start, start + rows, rows):
                yield variable, first, box

    def _create(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        with warnings.catch_warnings(action="ignore"):  # that joined times need to be floats
            self._coords.to_netcdf(path, engine="netcdf4")
        with self._netcdf4.Dataset(path, "a") as file:
            file.set_fill_off()  # every value will be written
            for name, sizes, attributes in self._declarations:
                for dim in (dim for dim in sizes if dim not in file.dimensions):
                    file.createDimension(dim, sizes[dim])
                variable = file.createVariable(
                    name,
                    self._dtype,
                    tuple(sizes),
                    contiguous=True,
                    fill_value=self._fill,
                    endian="little",
                )
                variable.setncatts(attributes)
                variable[(0,) * len(sizes)] = self._fill  # which reserves its room

    def _places_in(self, path: Path) -> tuple[int, ...]:
        """Where each variable's values begin. netCDF4 does not tell."""
        with self._h5py.File(path, "r") as file:
            return tuple(int(file[each.name].id.get_offset()) for each in self._declarations)


def _transpose(rows: NDArray[Any], planes: NDArray[Any]) -> None:
    """Fill an array shaped (planes, values of a row, rows of a plane), a cacheful at a time."""
    _, width, size = planes.shape
    source = rows.reshape(-1, size, width).transpose(0, 2, 1)
    step = max(16, _CACHED_VALUES // width)
    for at in range(0, size, step):
        planes[:, :, at : at + step] = source[:, :, at : at + step]
