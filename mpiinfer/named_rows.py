"""What a caller may pass `Engine` for a graph: an array, or columns by name, as a DataFrame has."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpiinfer.arrays import host_rows, shape_problem, torch_of
from mpiinfer.errors import InputError
from mpiinfer.formatting import exported_name, some_of
from mpiinfer.graph import Field, Graph, RowShape
from mpiinfer.typed_rows import Misfit, TypedRows, from_parts, from_side_by_side


def typed_host_rows(graph: Graph, rows: Any) -> TypedRows:
    columns, fields = _columns_of(rows), graph.fields
    try:
        if columns is None or (len(fields) == 1 and _is_unnamed(fields[0], columns, rows)):
            array = _as_array(rows)
            if problem := shape_problem(array.shape, graph.inputs, graph.row_shape):
                raise InputError(f"rows have {problem}")
            return from_side_by_side(fields, array)
        parts = [_part(field, columns, rows) for field in fields]
        if len(counts := sorted({len(part) for part in parts})) > 1:
            raise InputError(
                f"the inputs have {counts[0]:,} and {counts[-1]:,} rows; give all as many"
            )
        return from_parts(fields, parts)
    except Misfit as misfit:
        raise InputError(f"row {misfit.row:,}: {misfit}") from None


def row_shape_of(rows: Any) -> RowShape:
    if hasattr(rows, "shape") and len(rows.shape) > 1:
        return RowShape(tuple(rows.shape[1:]))
    if (columns := _columns_of(rows)) is None:
        return RowShape(_as_array(rows).shape[1:])
    shapes = {str(name): _as_array(rows[name]).shape[1:] for name in columns.values()}
    sizes = {name: math.prod(shape) for name, shape in shapes.items()}
    return RowShape(
        next(iter(shapes.values())) if len(shapes) == 1 else (sum(sizes.values()),), sizes
    )


def _columns_of(rows: Any) -> dict[str, Any] | None:
    """Their keys, under their own names and as an exporter would spell those."""
    names = getattr(rows, "column_names", None) or getattr(getattr(rows, "dtype", 0), "names", None)
    if (
        names := list(rows.keys()) if hasattr(rows, "keys") and not _is_flat(rows) else names
    ) is None:
        return None
    return {exported_name(str(name)): name for name in names} | {str(n): n for n in names}


def _is_flat(rows: Any) -> bool:
    return getattr(rows, "ndim", 2) == 1  # a Series has keys, but they name its rows


def _is_unnamed(field: Field, columns: dict[str, Any], rows: Any) -> bool:
    """Whether a whole table is one input, column by column."""
    is_table = len(getattr(rows, "shape", ())) == 2
    is_all = is_table and rows.shape[1] == field.size > 1
    return is_table and (is_all or not {field.name, exported_name(field.name)} & columns.keys())


def _part(field: Field, columns: dict[str, Any], rows: Any) -> NDArray[Any]:
    key = columns.get(field.name, columns.get(exported_name(field.name)))
    if key is None:
        raise InputError(
            f"rows have no column for the model's input {field.name[:60]!r}; add it to "
            f"{some_of([str(name) for name in dict.fromkeys(columns.values())], 8)}"
        )
    array = _as_array(rows[key])
    if problem := shape_problem(array.shape, field.size, field.shape):
        raise InputError(f"input {field.name[:60]!r} has {problem}")
    return array.reshape(len(array), field.size)


def _as_array(values: Any) -> NDArray[Any]:
    if torch_of(values):
        return host_rows(values)
    array = np.asanyarray(values) if isinstance(values, np.ma.MaskedArray) else np.asarray(values)
    if array.dtype.kind in "US" and not hasattr(values, "dtype"):  # NumPy made text of the numbers
        array = np.asarray(values, object)
    if array.dtype.kind == "O" and array.ndim == 1 and len(array) and np.ndim(array[0]):
        return _as_array(array.tolist())  # a column of lists
    if array.dtype.kind not in "biufOUST":
        return host_rows(array).astype(np.float32)
    return array
