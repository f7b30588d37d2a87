"""A column of lists, nested lists or tensors as several features a row."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mpiinfer.rows.arrow import as_rows, as_values, lengths_of


class OddLength(Exception):
    def __init__(self, row: int, found: int, expected: int) -> None:
        self.row, self.found, self.expected = row, found, expected


def is_list(kind: Any) -> bool:
    return hasattr(_storage_of(kind), "value_field")


def declared_shape(kind: Any) -> tuple[tuple[int, ...], Any]:
    """The length at each level, or 0 where that is free, and the type of the values."""
    kind, shape = _storage_of(kind), []
    while is_list(kind):
        shape.append(getattr(kind, "list_size", 0))
        kind = _storage_of(kind.value_type)
    return tuple(shape), kind


def first_shape(column: Any) -> tuple[int, ...]:
    """The first length at each level. A level that has only nulls gives 0."""
    shape = []
    while is_list(column.type):
        column = getattr(column, "storage", column).drop_null()
        shape.append(int(lengths_of(column)[0]) if len(column) else 0)
        column = column.flatten()
    return tuple(shape)


def flattened(column: Any, shape: tuple[int, ...], dtype: np.dtype[Any] | None) -> NDArray[Any]:
    """A row for each list, in C order. A null is NaN, or with no `dtype` it is masked."""
    column = getattr(column, "storage", column)
    if not shape:
        if dtype is None:
            return as_values(column)[:, None]
        return as_rows([column], len(column), dtype) if len(column) else np.empty((0, 1), dtype)
    lengths = lengths_of(column)
    there = np.flatnonzero(as_values(column.is_valid()) if column.null_count else lengths >= 0)
    if (odd := there[lengths[there] != shape[0]]).size:
        raise OddLength(int(odd[0]), int(lengths[odd[0]]), shape[0])
    try:
        inner = flattened(column.flatten(), shape[1:], dtype)
    except OddLength as error:
        error.row = int(there[error.row // shape[0]])
        raise
    found = inner.reshape(len(there), shape[0] * inner.shape[1])
    if len(there) == len(column):
        return found
    size = len(column), found.shape[1]
    if dtype is None:
        rows: NDArray[Any] = np.ma.masked_array(np.zeros(size, found.dtype), mask=True)
    else:
        rows = np.full(size, np.nan, dtype)
    with np.errstate(over="ignore"):
        rows[there] = found
    return rows


def _storage_of(kind: Any) -> Any:
    return kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind
