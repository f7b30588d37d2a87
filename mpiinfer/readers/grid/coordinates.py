"""The coordinates of the inputs' grid, for results on that grid. They are copied as stored."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mpiinfer.errors import InputError
from mpiinfer.grid import BOUNDS, linked_names
from mpiinfer.readers.grid.files import load_libraries, open_group, quietly, refusing_damage

NO_ONE_GRID = (
    "so the results would have no one grid; write .parquet or .npy, or run the files one at a time"
)
_TIME_CODING = ("units", "calendar")
_CODING = (*_TIME_CODING, "scale_factor", "add_offset", "_FillValue", "missing_value")


def read_coordinates(shards: Sequence[tuple[Path, str]], dims: Sequence[str]) -> Any:
    """A Dataset of them. Each shard is a file and its first variable, and they join on dims[0]."""
    with quietly():
        parts = {path: _coordinates_of(path, name, dims) for path, name in shards}
        if len(parts) < len(shards):
            raise InputError(f"{shards[0][0]}: a file is among the shards twice, {NO_ONE_GRID}")
        dataset = _joined(parts, dims[0]) if len(parts) > 1 else parts[shards[0][0]]
    for variable in dataset.variables.values():
        # xarray would give each one of floats a fill value.
        is_whole = "_FillValue" not in variable.attrs and not variable.isnull().any()
        kept = {key: variable.encoding[key] for key in _TIME_CODING if key in variable.encoding}
        variable.encoding = kept | ({"_FillValue": None} if is_whole else {})
    return dataset


def _coordinates_of(path: Path, name: str, dims: Sequence[str]) -> Any:
    xarray, (*groups, own_name) = load_libraries(path), name.split("/")
    found: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for depth in range(len(groups), -1, -1):  # a group inherits the coordinates of its parents
        with open_group(path, "/".join(groups[:depth])) as group, refusing_damage(path):
            own = group[own_name].attrs if depth == len(groups) else own
            lists = (own, group.attrs, *(each.attrs for each in group.variables.values()))
            wanted = [*dims, *(key for each in lists for key in linked_names(each, "coordinates"))]
            wanted = [key for key in wanted if _lies_on(group.variables.get(key), dims)]
            wanted += [key for n in wanted for key in linked_names(group[n].attrs, *BOUNDS)]
            for key in (*wanted, *linked_names(own, "grid_mapping")):
                if key in group.variables and key not in found:
                    found[key] = group.variables[key].load()
                    found[key].attrs = _portable(found[key].attrs, path.is_dir())
    # This only joins characters into texts.
    undecoded = dict.fromkeys(("mask_and_scale", "decode_times", "decode_timedelta"), False)
    dataset = xarray.decode_cf(xarray.Dataset(found), **undecoded)
    return dataset.assign_attrs({key: own[key] for key in ("grid_mapping",) if key in own})


def _lies_on(variable: Any, dims: Sequence[str]) -> bool:
    """Classic NetCDF stores a text as characters along one more dimension."""
    if variable is None:
        return False
    return set(variable.dims[:-1] if variable.dtype == "S1" else variable.dims) <= set(dims)


def _portable(attributes: dict[str, Any], is_zarr: bool) -> dict[str, Any]:
    """Those that hold in the results, in a form that either format takes."""
    kept = {key: v for key, v in attributes.items() if key not in ("coordinates", "formula_terms")}
    if not is_zarr:
        return kept
    if kept.get("_FillValue") == 0:  # Zarr 2's default, which marks nothing in a coordinate
        del kept["_FillValue"]

    def is_plain(value: Any) -> bool:
        items = value if isinstance(value, list) else [value]
        kinds = {type(item) for item in items}
        return kinds <= {int, float} or kinds == {str} or isinstance(value, np.generic)

    return {key: value if is_plain(value) else json.dumps(value) for key, value in kept.items()}


def _joined(parts: dict[Path, Any], dim: str) -> Any:
    first_path = next(iter(parts))
    xarray = load_libraries(first_path)
    if len({_coding_of(part) for part in parts.values()}) > 1:  # as when times count from each file
        for path, part in parts.items():
            try:
                parts[path] = xarray.decode_cf(part, decode_timedelta=True).load()
            except (ValueError, OverflowError):
                raise InputError(
                    f"{path}: its times have units that cannot be converted, {NO_ONE_GRID}"
                ) from None
    first, joined = parts[first_path], {}
    for name, own in first.variables.items():
        each = {path: part.variables.get(name) for path, part in parts.items()}
        odd = next((path for path, v in each.items() if not _agree(own, v, dim)), None)
        if odd and own.ndim:  # a single value, such as a forecast's start, is just left out
            raise InputError(f"{odd}: its {name} is not that of {first_path}, {NO_ONE_GRID}")
        if not odd:
            joined[name] = xarray.Variable.concat(each.values(), dim) if dim in own.dims else own
            joined[name].attrs.pop("actual_range", None)
    dataset = xarray.Dataset(joined, attrs=first.attrs)
    if _repeats(dataset, list(parts.values()), dim):
        raise InputError(
            f"{first_path}: shards are joined along {dim}, but some have the same coordinates "
            f"there, {NO_ONE_GRID}"
        )
    return dataset


def _coding_of(part: Any) -> str:
    codings = ((name, *map(v.attrs.get, _CODING)) for name, v in part.variables.items())
    return repr(sorted(codings, key=lambda coding: coding[0]))


def _agree(own: Any, other: Any, dim: str) -> bool:
    """Whether two shards' coordinates are the same or, if they run along `dim`, can be joined."""
    if other is None or own.attrs.get("units") != other.attrs.get("units"):
        return False
    if own.dtype.kind in "MmO" and (
        own.dtype.kind != other.dtype.kind
        or type(own.values.flat[0]) is not type(other.values.flat[0])
    ):  # another calendar
        return False
    return set(own.dims) == set(other.dims) and (
        dim in own.dims or bool(own.equals(other.transpose(*own.dims)))
    )


def _repeats(joined: Any, parts: list[Any], dim: str) -> bool:
    """Whether shards share coordinates along `dim`, as time steps with no time dimension do."""
    if dim in joined.indexes:
        labels = joined.indexes[dim].dropna()
        return not labels.is_unique and all(part.indexes[dim].is_unique for part in parts)
    first, second = (part.variables for part in parts[:2])
    along = [name for name, variable in joined.variables.items() if dim in variable.dims]
    is_same = bool(along) and all(first[name].equals(second[name]) for name in along)
    return is_same and "time" not in dim.casefold()  # WRF repeats its latitudes for each time
