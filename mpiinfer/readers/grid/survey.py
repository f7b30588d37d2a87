"""What one NetCDF file or Zarr store holds of a row's variables. One rank looks, and tells all."""

import functools
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mpiinfer.errors import InputError, unreadable
from mpiinfer.readers.base import ReadSpec, require_decodable
from mpiinfer.readers.conventions import Coding
from mpiinfer.readers.grid import files
from mpiinfer.readers.grid.groups import Groups, data_names
from mpiinfer.readers.grid.times import time_units
from mpiinfer.rows.grid import linked_names
from mpiinfer.support.formatting import exported_name, some_of

# Along an axis of a coordinate. Of a longer one, only the ends are read.
_COMPARED_VALUES, _MAX_TIMES = 2**16, 2**24
_COMPARED_ON_A_MAP = 16  # along each axis


class Coordinate(NamedTuple):
    dims: tuple[str, ...]
    values: NDArray[Any]  # or a sample of them. Dates are seconds since 1970.
    calendar: str | None = None  # of dates
    slack: float = 0.0  # how far the type that stores a date may have moved it

    def is_like(self, other: "Coordinate") -> bool:
        if set(self.dims) != set(other.dims) or self.calendar != other.calendar:
            return False
        own, theirs = self.values, other.values.transpose(list(map(other.dims.index, self.dims)))
        if own.shape != theirs.shape or {own.dtype.kind, theirs.dtype.kind} - set("fiu"):
            return bool(np.array_equal(own, theirs))
        if self.calendar:
            return bool(np.allclose(own, theirs, 0, self.slack + other.slack, equal_nan=True))
        if "f" not in (own.dtype.kind, theirs.dtype.kind):
            return bool(np.array_equal(own, theirs))
        # One file may hold in float32 what another holds in float64, or 1e-15 for 0.
        noise = 1e-12 * np.abs(own[np.isfinite(own)]).max(initial=0)
        return bool(np.allclose(own, theirs, 1e-6, noise, equal_nan=True))


class Variable(NamedTuple):
    path: Path
    name: str  # after any groups, as in forecast/t
    sizes: dict[str, int]  # of its dimensions, in its own order
    chunks: tuple[int, ...] | None  # if it is compressed
    coding: Coding
    units: str
    coordinates: dict[str, Coordinate]
    time: Coordinate | None  # the one of those that gives its time, along at most one dimension
    is_data: bool  # and not there to describe another variable
    is_zarr: bool
    coordinate_files: list[Path]  # in a Zarr store


class GridFile(NamedTuple):
    path: Path
    size: int
    names: list[str]  # of the row's variables, as they were asked for
    variables: list[Variable | None]  # None for one that the file lacks
    choices: list[str]  # its own variables, for a message
    unlimited: set[str]  # its record dimensions
    are_names_given: bool


def survey(path: Path, spec: ReadSpec, is_alone: bool) -> GridFile:
    try:
        with ExitStack() as stack, files.quietly():
            groups = Groups(path, stack)
            top, choices = groups[""], data_names(groups[""])
            if not path.is_dir():
                files.require_whole_classic(path, top)
            names = [name.strip().strip("/") for name in spec.dataset.split(",") if name.strip()]
            names = names or _only_choice(path, top, spec, is_alone)
            spelled = map(groups.spelled, names)
            found = [_described(groups, name, is_alone) if name else None for name in spelled]
            unlimited = set(top.encoding.get("unlimited_dims", ()))
        size = path.stat().st_size
        return GridFile(path, size, names, found, choices, unlimited, bool(spec.dataset))
    except OSError as error:
        raise unreadable(path, error) from None


def _only_choice(path: Path, dataset: Any, spec: ReadSpec, is_alone: bool) -> list[str]:
    """With no names given: the model's inputs by name, or the only variable."""
    names = data_names(dataset)
    by_input = {exported_name(name): name for name in dataset.variables}
    inputs = list(map(exported_name, spec.feature_names or spec.tensor_sizes))
    has_some = not is_alone and not set(inputs).isdisjoint(map(exported_name, names))
    if len(inputs) > 1 and (has_some or set(inputs) <= by_input.keys()):
        return [by_input.get(name, name) for name in inputs]
    if len(names) == 1:
        return names
    if not names:
        raise InputError(
            f"{path}: holds no variable outside any groups; name one as in {path}:group/name"
        )
    raise InputError(
        f"{path}: has several variables; name those of a row among {some_of(names, 8)}, "
        f"in the model's order, as in {path}:{names[0]},{names[1]}"
    )


def _described(groups: Groups, name: str, is_alone: bool) -> Variable:
    path, stored = groups.path, groups.variable(name)
    group, _, own = name.rpartition("/")
    place = f"{path}:{name}"
    if len(set(stored.dims)) < stored.ndim:
        raise InputError(f"{place}: has one dimension twice; give each axis its own")
    chunks = files.compressed_chunks(stored)
    require_decodable(place, chunks, stored.dtype)
    wanted = [*stored.dims, *(() if is_alone else linked_names(stored.attrs, "coordinates"))]
    beside = {key: found for key in wanted if (found := groups.coordinate(key, group)) is not None}
    coordinates = {key: _coordinate(path, key, each, is_alone) for key, each in beside.items()}
    times = [
        each
        for key, each in coordinates.items()
        if (each.calendar or key.casefold() == "time")
        and each.values.dtype.kind in "fiu"
        and each.values.shape == beside[key].shape
        and len(each.dims) < 2
    ]
    units = " ".join(str(stored.attrs.get("units", "")).split())
    if dates := time_units(stored.attrs):
        units += f", on the {dates.calendar} calendar"
    return Variable(
        path,
        name,
        dict(stored.sizes),
        chunks,
        Coding(place, stored.attrs, stored.dtype, is_netcdf=not path.is_dir()),
        units,
        coordinates,
        next(iter(times), None),
        own in data_names(groups[group], "formula_terms"),
        path.is_dir(),
        _coordinate_files(groups, group) if path.is_dir() else [],
    )


def _coordinate_files(groups: Groups, group: str) -> list[Path]:
    return [
        groups.path / each / name
        for each in dict.fromkeys(["", group])
        for name in sorted(groups[each].variables.keys() - set(data_names(groups[each])))
    ]


def _coordinate(path: Path, name: str, stored: Any, is_alone: bool) -> Coordinate:
    place, dates = f"{path}:{name}", time_units(stored.attrs)
    require_decodable(place, files.compressed_chunks(stored), stored.dtype)
    most = _MAX_TIMES if dates and not is_alone else _COMPARED_VALUES
    each_axis = _COMPARED_ON_A_MAP if stored.ndim > 1 else most
    sample = tuple(slice(None, None, -(-size // each_axis) or 1) for size in stored.shape)
    with files.refusing_damage(path):
        if max(stored.shape, default=0) > most:
            values = np.stack([stored[(end,) * stored.ndim].values for end in (0, -1)])
            values = values.reshape(2, *[1] * (stored.ndim - 1))
        else:
            values = np.asarray(stored[sample])
    if values.dtype.kind not in "fiu":
        return Coordinate(stored.dims, values)
    if "scale_factor" in stored.attrs or "add_offset" in stored.attrs:
        values = Coding(place, stored.attrs, values.dtype, is_netcdf=False).decode(values)
    if not dates:
        return Coordinate(stored.dims, _shared(values.tobytes(), values.dtype, values.shape))
    largest = np.abs(values[np.isfinite(values)]).max(initial=0)
    rounding = float(np.spacing(largest)) if values.dtype.kind == "f" else 0.0
    slack = 1e-4 + rounding * float(dates.step)
    return Coordinate(stored.dims, dates.seconds(values), dates.calendar, slack)


@functools.lru_cache(64)
def _shared(content: bytes, dtype: np.dtype[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """Thousands of files may have one grid, which is then held, and sent to each rank, once."""
    return np.frombuffer(content, dtype).reshape(shape)
