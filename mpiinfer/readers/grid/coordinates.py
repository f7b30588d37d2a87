"""The coordinates of the inputs' grid, for results on that grid."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mpiinfer.errors import InputError
from mpiinfer.readers.grid.files import load_libraries, open_group, quietly, refusing_damage

OTHER_OUTPUT = "write .parquet or .npy, or run the files one at a time"


def read_coordinates(shards: Sequence[tuple[Path, str]], dims: Sequence[str]) -> Any:
    """A Dataset of them. Each shard is a file and its first variable, and they join on dims[0]."""
    with quietly():
        parts = {path: _coordinates_of(path, name, dims) for path, name in shards}
        if len(parts) < len(shards):
            raise InputError(f"{shards[0][0]}: a file is among the shards twice; {OTHER_OUTPUT}")
        dataset = _joined(parts, dims[0]) if len(parts) > 1 else parts[shards[0][0]]
    for variable in dataset.variables.values():
        variable.encoding = {} if variable.isnull().any() else {"_FillValue": None}
    return dataset


def linked_names(attributes: Mapping[str, Any], *keys: str) -> list[str]:
    """The variables that these attributes name, such as `coordinates` or `bounds`."""
    return " ".join(str(attributes.get(key, "")) for key in keys).replace(":", " ").split()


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
            wanted += [key for n in wanted for key in linked_names(group[n].attrs, "bounds")]
            for key in (*wanted, *linked_names(own, "grid_mapping")):
                if key in group.variables and key not in found:
                    found[key] = group.variables[key].load()
                    found[key].attrs.pop("coordinates", None)
    # Times stay numbers, with their units.
    dataset = xarray.decode_cf(xarray.Dataset(found), decode_times=False, decode_timedelta=False)
    return dataset.assign_attrs({key: own[key] for key in ("grid_mapping",) if key in own})


def _lies_on(variable: Any, dims: Sequence[str]) -> bool:
    """Classic NetCDF stores a text as characters along one more dimension."""
    if variable is None:
        return False
    return set(variable.dims[:-1] if variable.dtype == "S1" else variable.dims) <= set(dims)


def _joined(parts: dict[Path, Any], dim: str) -> Any:
    (first_path, first), *_ = parts.items()
    xarray = load_libraries(first_path)
    joined: dict[str, Any] = {}
    for name, own in first.variables.items():
        odd = next(
            (p for p, part in parts.items() if not own.equals(part.variables.get(name))), None
        )
        if dim in own.dims and all(name in part.variables for part in parts.values()):
            # Bounds have the units of their coordinate.
            owner = next((n for n in first.variables if first[n].attrs.get("bounds") == name), name)
            each = [
                _converted(part.variables[name], part[owner].attrs, first[owner].attrs, path)
                for path, part in parts.items()
            ]
            joined[name] = xarray.Variable.concat(each, dim)
            joined[name].attrs.pop("actual_range", None)
            if name == dim and each[0].equals(each[1]):
                raise InputError(
                    f"{first_path}: the next shard has the same {dim}, along which shards are "
                    f"joined, so the results would have no one grid; {OTHER_OUTPUT}"
                )
        elif not odd:
            joined[name] = own
        elif own.ndim:  # a single value, such as a forecast's start, is just left out
            raise InputError(
                f"{odd}: its {name} is not that of {first_path}, so the results would have no "
                f"one grid; {OTHER_OUTPUT}"
            )
    return xarray.Dataset(joined, attrs=first.attrs)


def _converted(values: Any, own: dict[str, Any], first: dict[str, Any], path: Path) -> Any:
    """In the first shard's units. Many data sets count each file's times from that file's start."""
    calendar, first_calendar = (each.get("calendar", "standard") for each in (own, first))
    if calendar == first_calendar:
        if own.get("units") == first.get("units"):
            return values
        with suppress(KeyError, ValueError):
            import cftime

            dates = cftime.num2date(values.values, own["units"], calendar)
            return values.copy(data=cftime.date2num(dates, first["units"], calendar))
    raise InputError(
        f"{path}: a coordinate's units or calendar ({own.get('units')}, {calendar}) cannot be "
        f"converted to the first shard's ({first.get('units')}, {first_calendar}); {OTHER_OUTPUT}"
    )
