"""A grid whose points are rows, numbered in C order."""

import functools
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from mpiinfer.errors import InputError

Box = tuple[slice, ...]
BOUNDS = ("bounds", "climatology")  # attributes that name a coordinate's cells
# xarray, pandas and zarr import these wherever they are installed, which takes up to a second.
_UNNEEDED = ("cupy", "dask", "pint", "pyarrow", "sparse")


class MovingCoordinate(NamedTuple):
    """A map for each time, as WRF has. It grows with the inputs, so it is copied in pieces."""

    name: str
    sizes: dict[str, int]
    dtype: Any
    attributes: dict[str, Any]
    pieces: Callable[[], Iterator[tuple[Box, Any]]]


class Grid(NamedTuple):
    sizes: dict[str, int]  # of the dimensions that number the rows, in that order
    feature_sizes: dict[str, int]  # of those within a row
    order: tuple[str, ...]  # of all of them, as the inputs have it
    variables: tuple[str, ...]
    row_shapes: tuple[tuple[int, ...], ...]  # of each of them
    rising: dict[str, bool | None]  # by row dimension: whether its coordinates rise, if known
    unlimited: set[str]  # the inputs' record dimensions
    coordinate_files: list[Path]  # in a Zarr store, where they lie apart from the variables
    coordinates: Callable[[], tuple[Any, list[MovingCoordinate]]]  # the former an xarray Dataset

    @property
    def widths(self) -> list[int]:
        return list(map(math.prod, self.row_shapes))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.sizes.values())


def boxes(shape: Sequence[int], start: int, stop: int, most: int) -> Iterator[tuple[int, Box]]:
    """Cut these rows into boxes of at most so many, each with the number of its first row.

    A box has one index on its first axes, a range on the next, and the whole of the rest.
    """
    if not shape:
        yield 0, ()
        return
    steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while start < stop:
        room = min(most, stop - start)
        axis = next(at for at, step in enumerate(steps) if step <= room and start % step == 0)
        index = [start // step % size for step, size in zip(steps, shape, strict=True)]
        count = min(room // steps[axis], shape[axis] - index[axis])
        lengths = [*[1] * axis, count, *shape[axis + 1 :]]
        yield start, tuple(slice(at, at + n) for at, n in zip(index, lengths, strict=True))
        start += count * steps[axis]


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(each.stop - each.start for each in box)


def linked_names(attributes: Mapping[str, Any], *keys: str) -> list[str]:
    """The variables that these attributes name, such as `coordinates` or `bounds`."""
    return " ".join(str(attributes.get(key, "")) for key in keys).replace(":", " ").split()


def import_library(name: str, path: object) -> ModuleType:
    """One of the libraries of the `grid` extra, which the file at `path` needs."""
    try:
        return _import_alone(name)
    except ImportError:
        raise InputError(
            f"{path}: it needs {name}; run `pip install xarray netCDF4 zarr h5py`"
        ) from None


@functools.cache
def _import_alone(name: str) -> ModuleType:
    """Import it while the packages in `_UNNEEDED` seem not to be installed."""
    hidden = [each for each in _UNNEEDED if each not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        library = __import__(name)
        if name == "xarray":  # it looks for them at its first index, and remembers
            library.Dataset(coords={"index": [0]})
        return library
    finally:
        for each in hidden:
            del sys.modules[each]
