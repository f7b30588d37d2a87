"""Rows that a caller passes `Engine` by name, as a dict or a DataFrame has them."""

import math
import numbers
import sys
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpiinfer.arrays import host_rows, shape_problem, torch_of
from mpiinfer.errors import InputError
from mpiinfer.formatting import exported_name, some_of
from mpiinfer.graph import Graph, RowShape, value_names
from mpiinfer.network import Network
from mpiinfer.typed_rows import Misfit, TypedRows, find_gaps, from_parts, from_side_by_side


def network_rows(network: Network, rows: Any) -> NDArray[Any]:
    """By name if every input has its columns there, and else as they lie."""
    if type(rows) is np.ndarray and rows.dtype.kind in "biuf":
        return host_rows(rows)
    parts = list(_parts(network.tensor_sizes, rows).values())
    if not parts or len(parts) < len(network.tensor_sizes):
        if isinstance(rows, Mapping) and network.tensor_sizes:
            names = some_of(list(network.tensor_sizes), 8)
            raise InputError(f"rows lack an input of the model; pass a dict of {names}")
        return _unnamed_rows(rows)
    shapes = [network.row_shape] * len(parts)  # it is empty where there are several
    flat = _flattened(network.tensor_sizes, shapes, parts)
    return np.hstack([host_rows(_as_floats(part)) for part in flat])


def _unnamed_rows(rows: Any) -> NDArray[Any]:
    """Numbers of any kind, with NaN for a missing one."""
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(rows, pandas.DataFrame):
        types = set(rows.dtypes)
        if not all(getattr(each, "kind", "O") in "biuf" for each in types):
            return host_rows(_as_floats(rows.to_numpy(object)))
        if any(not isinstance(each, np.dtype) or each.kind == "b" for each in types):
            return np.asarray(rows.to_numpy(float, na_value=np.nan))  # and not as Python's objects
    return host_rows(_as_floats(_as_array(rows)))


def graph_rows(graph: Graph, rows: Any) -> TypedRows:
    sizes, columns = graph.tensor_sizes, _columns_of(rows)
    parts = _parts(sizes, rows)
    try:
        if len(parts) == len(sizes):
            shapes = [field.shape for field in graph.fields]
            return from_parts(graph.fields, _flattened(sizes, shapes, list(parts.values())))
        if columns and (len(sizes) > 1 or isinstance(rows, Mapping)):
            lacking = next(name for name in sizes if name not in parts)
            raise InputError(
                f"rows have no column for the model's input {lacking[:60]!r}; add it to "
                f"{some_of([str(name) for name in dict.fromkeys(columns.values())], 8)}"
            )
        array = _as_array(rows)
        if problem := shape_problem(array.shape, graph.inputs, graph.row_shape):
            raise InputError(f"rows have {problem}")
        return from_side_by_side(graph.fields, array)
    except Misfit as misfit:
        raise InputError(f"row {misfit.row:,}: {misfit}") from None


def row_shape_of(sizes: dict[str, int], rows: Any) -> RowShape:
    """For a model in which some of these inputs have a size of 0, which means any."""
    parts = _parts(sizes, rows)
    if len(parts) < len(sizes):
        return RowShape(tuple(rows.shape if hasattr(rows, "shape") else _as_array(rows).shape)[1:])
    widths = {name: math.prod(part.shape[1:]) for name, part in parts.items()}
    first, *others = parts.values()
    return RowShape((sum(widths.values()),) if others else first.shape[1:], widths)


def _columns_of(rows: Any) -> dict[str, Any]:
    """Their keys, under their own names and as an exporter would spell those."""
    names = getattr(rows, "column_names", None) or getattr(getattr(rows, "dtype", 0), "names", ())
    if hasattr(rows, "keys") and getattr(rows, "ndim", 2) > 1:  # a Series' keys name its rows
        names = list(rows.keys())
    return {exported_name(str(name)): name for name in names or ()} | {
        str(name): name for name in names or ()
    }


def _parts(sizes: dict[str, int], rows: Any) -> dict[str, NDArray[Any]]:
    """For each input that has them: the column of its name, or those of its values' names."""
    if isinstance(rows, tuple) and len(sizes) > 1 and len(rows) and np.ndim(rows[0]) > 1:
        raise InputError(f"rows are a tuple of arrays; pass a dict of {some_of(list(sizes), 8)}")
    if not (columns := _columns_of(rows)):
        return {}

    def column(name: str) -> NDArray[Any] | None:
        key = columns.get(name, columns.get(exported_name(name)))
        return None if key is None else _as_array(rows[key])

    parts = {}
    for name, size in sizes.items():
        whole = column(name)
        # Among a table's x, y and z, the x is not the whole of a wide input that is called so.
        if whole is not None and (whole.ndim > 1 or size == 1 or isinstance(rows, Mapping)):
            parts[name] = whole
        elif 1 < size <= len(columns):
            values = [each for n in value_names(name, size) if (each := column(n)) is not None]
            if len(values) == size:
                parts[name] = np.column_stack(values)
    return parts


def _flattened(
    sizes: dict[str, int], shapes: list[tuple[int, ...]], parts: list[NDArray[Any]]
) -> list[NDArray[Any]]:
    for (name, size), shape, part in zip(sizes.items(), shapes, parts, strict=True):
        if problem := shape_problem(part.shape, size, shape):
            raise InputError(f"input {name[:60]!r} has {problem}")
    if len(counts := sorted({len(part) for part in parts})) > 1:
        raise InputError(f"the inputs have {counts[0]:,} and {counts[-1]:,} rows; give all as many")
    return [part.reshape(len(part), size) for part, size in zip(parts, sizes.values(), strict=True)]


def _as_floats(part: NDArray[Any]) -> NDArray[Any]:
    if part.dtype.kind != "O":
        return part
    values = np.where(find_gaps(np.asarray(part)) | np.ma.getmaskarray(part), np.nan, part)
    for kind in set(map(type, values.flat)):
        if kind is np.timedelta64 or not issubclass(kind, numbers.Real | np.bool_ | Decimal):
            raise InputError(f"rows hold {kind.__name__} values; pass real numbers")
    try:
        return values.astype(float)
    except (OverflowError, ValueError) as error:
        raise InputError(f"rows hold a value that is no float ({error}); replace it") from None


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or np.ndim(value) > 0


def _as_array(values: Any) -> NDArray[Any]:
    if torch_of(values):
        return host_rows(values)
    try:
        array: NDArray[Any] = np.asanyarray(values)
    except ValueError:
        raise InputError("the rows differ in length; give each the same number of values") from None
    is_whole = "int" in str(getattr(values, "dtype", getattr(values, "type", ""))).lower()
    if is_whole and array.dtype.kind == "f":  # a null made floats of them, which would round
        method = next(name for name in ("to_pylist", "to_list", "tolist") if hasattr(values, name))
        array = np.array(getattr(values, method)(), object)
    if array.dtype.kind in "US" and not hasattr(values, "dtype"):  # NumPy made text of the numbers
        array = np.asarray(values, object)
    if array.dtype.kind == "O" and array.ndim == 1 and len(array) and _is_list(array[0]):
        return _as_array(array.tolist())  # a column of lists
    if array.dtype.kind not in "biufOUST":
        return host_rows(array).astype(np.float32)
    return array
