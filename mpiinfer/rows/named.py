"""Rows that a caller passes `Engine` by name, as a dict or a table has them."""

import functools
import math
import numbers
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpiinfer.errors import InputError
from mpiinfer.model.base import Model, RowShape
from mpiinfer.model.network import float_type
from mpiinfer.rows.arrays import host_rows, shape_problem, torch_of
from mpiinfer.rows.block import Rows
from mpiinfer.rows.matching import NoMatch, match_columns
from mpiinfer.rows.typed import Misfit, as_array, find_gaps, from_parts, from_side_by_side
from mpiinfer.support.formatting import some_of


def rows_for(model: Model, given: Any) -> Rows:
    """A caller's rows on the host, in the form that this model takes."""
    if model.keeps_types:
        return _typed_rows(model, given)
    array = _numbers(model, given)
    if problem := shape_problem(array.shape, model.inputs, model.row_shape):
        raise InputError(f"rows have {problem}")
    return Rows.of(array)


def _numbers(model: Model, rows: Any) -> NDArray[Any]:
    if model.fields:
        return as_array(_typed_rows(model, rows), float_type(model.precision))
    if type(rows) is np.ndarray and rows.dtype.kind in "biuf":
        return host_rows(rows)
    if not (parts := _parts(model.tensor_sizes, model.feature_names, rows)):
        return _unnamed_rows(rows)
    shapes = [model.row_shape] * len(parts)  # it is empty where there are several
    flat = _flattened(model.tensor_sizes, shapes, parts)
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


def _typed_rows(model: Model, rows: Any) -> Rows:
    sizes, fields = model.tensor_sizes, model.fields
    try:
        if parts := _parts(sizes, model.feature_names, rows):
            return from_parts(fields, _flattened(sizes, [each.shape for each in fields], parts))
        array = _as_array(rows)
        if problem := shape_problem(array.shape, model.inputs, model.row_shape):
            raise InputError(f"rows have {problem}")
        return from_side_by_side(fields, array)
    except Misfit as misfit:
        raise InputError(f"row {misfit.row:,}: {misfit}") from None


def row_shape_of(sizes: dict[str, int], rows: Any) -> RowShape:
    """For a model in which some of these inputs have a size of 0, which means any."""
    if not (parts := _parts(sizes, (), rows)):
        return RowShape(tuple(rows.shape if hasattr(rows, "shape") else _as_array(rows).shape)[1:])
    widths = {name: math.prod(part.shape[1:]) for name, part in zip(sizes, parts, strict=True)}
    return RowShape((sum(widths.values()),) if len(parts) > 1 else parts[0].shape[1:], widths)


def feature_columns(model: Model, rows: Any) -> list[tuple[str, int]]:
    """The columns of a table that feed the model, in its order, if each is one value."""
    names = list(map(str, column_keys(rows)))
    with suppress(NoMatch):  # reading the rows has the message
        found = match_columns(model.tensor_sizes, model.feature_names, names, lambda _: False)
        names = [names[place] for places in found for place in places] if found else names
    return [(name, 1) for name in names]


def column_keys(rows: Any) -> list[Any]:
    """Of a dict, a structured array, or a table of Arrow, pandas, polars or their like."""
    if isinstance(rows, Mapping):
        return list(rows)
    names = getattr(rows, "column_names", None) or getattr(getattr(rows, "dtype", 0), "names", ())
    return list(names or getattr(rows, "columns", ()))


def _parts(sizes: dict[str, int], feature_names: Sequence[str], rows: Any) -> list[NDArray[Any]]:
    """Each input's values, if the rows go by name."""
    if isinstance(rows, tuple) and len(sizes) > 1 and len(rows) and np.ndim(rows[0]) > 1:
        raise InputError(f"rows are a tuple of arrays; pass a dict of {some_of(list(sizes), 8)}")
    if not (sizes and (keys := column_keys(rows))):
        return []
    is_dict = isinstance(rows, Mapping)

    @functools.cache
    def column(place: int) -> NDArray[Any]:
        return _as_array(rows[keys[place]])

    try:
        found = match_columns(
            sizes, feature_names, list(map(str, keys)), lambda at: is_dict or column(at).ndim > 1
        )
    except NoMatch as error:
        raise InputError(f"in the rows, {error}; rename the columns, or pass an array") from None
    if is_dict and not found:
        names = some_of(feature_names or list(sizes), 8)
        raise InputError(f"rows lack an input of the model; pass a dict of {names}")
    return [
        column(places[0]) if len(places) == 1 else _side_by_side(list(map(column, places)))
        for places in found or ()
    ]


def _side_by_side(columns: list[NDArray[Any]]) -> NDArray[Any]:
    if len(counts := sorted(set(map(len, columns)))) > 1:
        raise InputError(
            f"the columns have {counts[0]:,} and {counts[-1]:,} rows; give all as many"
        )
    is_masked = any(hasattr(each, "mask") for each in columns)
    return (np.ma if is_masked else np).column_stack(columns)  # type: ignore[no-any-return]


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
