"""Records as Arrow columns, for CSV and Parquet. A row with no answer is null in each."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mpiinfer.errors import InputError
from mpiinfer.model.fields import Output
from mpiinfer.rows.arrays import IS_ANSWERED, Results
from mpiinfer.rows.arrow import as_column, text_column


def nested_columns(records: Results, outputs: tuple[Output, ...]) -> list[Any]:
    """One for each output, in which a vector is a list."""
    answered, columns = records[IS_ANSWERED], []
    for place, output in enumerate(outputs):
        column = _column(records[str(place)][answered].ravel(), output)
        for size in reversed(output.shape):
            edges = as_column(np.arange(0, len(column) + 1, size, dtype=np.int32))
            column = pa.ListArray.from_arrays(edges, column)
        columns.append(_with_nulls(column, answered))
    return columns


def flat_columns(records: Results, outputs: tuple[Output, ...]) -> list[Any]:
    """One for each value."""
    answered, columns = records[IS_ANSWERED], []
    for place, output in enumerate(outputs):
        values = records[str(place)][answered].reshape(-1, output.size)
        values = values.astype(np.float32) if values.dtype == np.float16 else values
        columns += [_with_nulls(_column(each, output), answered) for each in values.T]
    return columns


def _column(values: NDArray[Any], output: Output) -> Any:
    if values.dtype.kind in "iuf":
        return as_column(values)
    if values.dtype.kind == "b":
        return as_column(values.view(np.uint8)).cast(pa.bool_())
    if not output.is_text:
        return pa.array(values, output.arrow_type)
    is_there = np.not_equal(values, np.array(None))
    try:
        return _with_nulls(text_column(values[is_there].tolist()), is_there)
    except UnicodeEncodeError as error:
        raise InputError(
            f"the model's output {output.name[:60]!r} holds {error.object[:60]!r}, which is no "
            "valid text; return it as bytes, or decode it with errors='replace'"
        ) from None


def _with_nulls(column: Any, is_there: NDArray[np.bool_]) -> Any:
    """Spread its values over those places."""
    if len(column) == len(is_there):
        return column
    return column.take(as_column(np.maximum(np.cumsum(is_there) - 1, 0), is_there))
