"""The coordinates of the inputs' grid, for results on that grid. They are copied as stored."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mpiinfer.errors import InputError
from mpiinfer.readers.base import require_decodable
from mpiinfer.readers.conventions import Coding
from mpiinfer.readers.grid.files import load_libraries, open_group, quietly, refusing_damage
from mpiinfer.readers.grid.times import on_one_scale, time_units
from mpiinfer.rows.grid import BOUNDS, Box, MovingCoordinate, linked_names

NO_ONE_GRID = (
    "so the results would have no one grid; write .parquet or .npy, or run the files one at a time"
)
_TIME_CODING = ("units", "calendar")
_PACKING = ("scale_factor", "add_offset", "_FillValue", "missing_value")
_RANGES = ("actual_range", "valid_range", "valid_min", "valid_max")  # true of one shard alone

Source = tuple[Path, str]  # a file, and a variable in it


def read_coordinates(
    shards: Sequence[Source], others: Sequence[Source], dims: Sequence[str]
) -> tuple[Any, list[MovingCoordinate]]:
    """Those of the shards, joined on dims[0], and any further ones of `others`."""
    if len({path for path, _ in shards}) < len(shards):
        raise InputError(f"{shards[0][0]}: a file is among the shards twice, {NO_ONE_GRID}")
    xarray, first_path = load_libraries(shards[0][0]), shards[0][0]
    with quietly():
        first = _coordinates_of(*shards[0], dims)
        found = dict(first.variables)
        along = {name: [own] for name, own in found.items() if dims and dims[0] in own.dims}
        for path, name in shards[1:]:  # one at a time, since each may repeat a large map
            later = _coordinates_of(path, name, dims).variables
            for key, own in list(found.items()):
                if _agree(own, later.get(key), dims[0]):
                    along.get(key, []).append(later[key])
                elif own.ndim:
                    raise InputError(
                        f"{path}: its {key} is not that of {first_path}, {NO_ONE_GRID}"
                    )
                else:  # a single value, such as a forecast's start, is just left out
                    del found[key]
        moving = [_moving(key, each) for key, each in along.items() if "place" in each[0].encoding]
        for each in moving:
            del found[each.name], along[each.name]
        if len(shards) > 1:
            found |= {key: _joined(parts, dims[0]) for key, parts in along.items()}
            _refuse_repeats(first_path, found, along, dims[0])
        for source in others:
            for key, own in _coordinates_of(*source, dims).variables.items():
                if own.ndim and dims[0] not in own.dims:
                    found.setdefault(key, own)
        dataset = xarray.Dataset(found, attrs=first.attrs)
    for variable in dataset.variables.values():
        # xarray would give each one of floats a fill value.
        is_whole = "_FillValue" not in variable.attrs and not variable.isnull().any()
        variable.encoding = {"_FillValue": None} if is_whole else {}
    return dataset, moving


def _coordinates_of(path: Path, name: str, dims: Sequence[str]) -> Any:
    """A Dataset. A moving coordinate has only its shape there, and its place in `encoding`."""
    xarray, (*groups, own_name) = load_libraries(path), name.split("/")
    found: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for depth in range(len(groups), -1, -1):  # a group inherits the coordinates of its parents
        inner = "/".join(groups[:depth])
        with open_group(path, inner) as group, refusing_damage(path):
            own = group[own_name].attrs if depth == len(groups) else own
            lists = (own, group.attrs, *(each.attrs for each in group.variables.values()))
            wanted = [*dims, *(key for each in lists for key in linked_names(each, "coordinates"))]
            wanted = [key for key in wanted if _lies_on(group.variables.get(key), dims)]
            bounds = {key: n for n in wanted for key in linked_names(group[n].attrs, *BOUNDS)}
            for key in (*wanted, *bounds, *linked_names(own, "grid_mapping")):
                if key in group.variables and key not in found:
                    found[key] = _loaded(path, inner, key, group.variables[key], dims)
                    # Bounds have the units of their coordinate.
                    facts = group.variables[bounds.get(key, key)].attrs | found[key].attrs
                    found[key].encoding["dates"] = time_units(facts)
    # This only joins characters into texts.
    undecoded = dict.fromkeys(("mask_and_scale", "decode_times", "decode_timedelta"), False)
    dataset = xarray.decode_cf(xarray.Dataset(found), decode_coords=False, **undecoded)
    return dataset.assign_attrs({key: own[key] for key in ("grid_mapping",) if key in own})


def _loaded(path: Path, group: str, name: str, stored: Any, dims: Sequence[str]) -> Any:
    is_moving = stored.ndim > 2 and stored.dims[0] == dims[0] and set(stored.dims) <= set(dims)
    require_decodable(f"{path}:{name}", stored.shape[is_moving:], stored.dtype)
    values = np.broadcast_to(stored.dtype.type(), stored.shape) if is_moving else stored.values
    attributes = _portable(stored.attrs, path.is_dir())
    encoding = {"place": (path, group)} if is_moving else {}
    return load_libraries(path).Variable(stored.dims, values, attributes, encoding)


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


def _coding_of(variable: Any) -> str:
    stated = [variable.attrs.get(key) for key in (*_TIME_CODING, *_PACKING)]
    return repr([*stated, variable.encoding.get("dates")])


def _decoded(variable: Any) -> Any:
    return Coding("a coordinate", variable.attrs, variable.dtype, False).decode(variable.values)


def _agree(own: Any, other: Any, dim: str) -> bool:
    """Whether two shards' coordinates are the same or, if they run along `dim`, can be joined."""
    if other is None or set(own.dims) != set(other.dims):
        return False
    if "place" in own.encoding:
        return bool(_coding_of(own) == _coding_of(other) and own.dims == other.dims)
    dates = [each.encoding.get("dates") for each in (own, other)]
    if all(dates) and dates[0].calendar == dates[1].calendar:
        if dim in own.dims:
            return True
        pair = [_decoded(each.transpose(*own.dims)) for each in (own, other)]
        (one, another), _ = on_one_scale(pair, dates)
        return bool(np.array_equal(one, another))
    if any(dates) or own.attrs.get("units") != other.attrs.get("units"):
        return False
    if dim in own.dims:
        return True
    if _coding_of(own) != _coding_of(other):
        own, other = (each.copy(data=_decoded(each)) for each in (own, other))
    return bool(own.equals(other.transpose(*own.dims)))


def _joined(parts: list[Any], dim: str) -> Any:
    first = parts[0]
    attributes = {key: value for key, value in first.attrs.items() if key not in _RANGES}
    values = [each.transpose(*first.dims).values for each in parts]
    if len(set(map(_coding_of, parts))) > 1:  # as when each file counts from its own first day
        values = [_decoded(each.transpose(*first.dims)) for each in parts]
        attributes = {key: value for key, value in attributes.items() if key not in _PACKING}
        if first.encoding.get("dates"):
            values, units = on_one_scale(values, [each.encoding["dates"] for each in parts])
            attributes |= {"units": units} if "units" in attributes else {}
    return type(first)(first.dims, np.concatenate(values, first.dims.index(dim)), attributes)


def _refuse_repeats(
    path: Path, joined: dict[str, Any], along: dict[str, list[Any]], dim: str
) -> None:
    """Shards must not share coordinates along `dim`, as time steps with no time dimension do."""
    if dim in joined:
        labels = joined[dim].to_index().dropna()
        repeats = not labels.is_unique and all(each.to_index().is_unique for each in along[dim])
    else:  # WRF repeats its latitudes for each time
        is_same = bool(along) and all(parts[0].equals(parts[1]) for parts in along.values())
        repeats = is_same and "time" not in dim.casefold()
    if repeats:
        raise InputError(
            f"{path}: shards are joined along {dim}, but some have the same coordinates there, "
            + NO_ONE_GRID
        )


def _moving(name: str, parts: list[Any]) -> MovingCoordinate:
    first = parts[0]
    sizes = dict(first.sizes) | {first.dims[0]: sum(map(len, parts))}
    attributes = {key: value for key, value in first.attrs.items() if key not in _RANGES}
    pieces = partial(_maps, name, [each.encoding["place"] for each in parts])
    return MovingCoordinate(name, sizes, first.dtype, attributes, pieces)


def _maps(name: str, places: list[Source]) -> Iterator[tuple[Box, Any]]:
    step = 0
    for path, group in places:
        with quietly(), open_group(path, group) as dataset:
            for each in dataset.variables[name]:
                with refusing_damage(path):
                    values = each.values[None]
                yield (slice(step, step + 1),), values
                step += 1
