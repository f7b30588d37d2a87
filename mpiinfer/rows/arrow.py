"""Conversions between Arrow's columns and NumPy's arrays.

pyarrow's own conversions import pandas where it is installed, which takes longer than a small job.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

pa.enable_signal_handlers(False)  # the command has its own

_NUMBERS = {
    pa.from_numpy_dtype(np.dtype(code))
    for code in ["u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8"]
}
_BAD_MIXERS = {pa.float16(), pa.uint64()}  # a tensor refuses the one, and wraps the other round


def as_rows(columns: Sequence[Any], count: int, dtype: DTypeLike) -> NDArray[Any]:
    """Put the columns side by side, with NaN for a null.

    They get a type that holds them all, or `dtype` if there is none.
    """
    if not columns:
        return np.empty((count, 0), dtype)
    types = {column.type for column in columns}
    has_nulls = any(column.null_count for column in columns)
    is_plain = len(types) == 1 and not has_nulls
    if not types <= _NUMBERS or (types & _BAD_MIXERS and not is_plain):
        columns = [as_floats(column, pa.from_numpy_dtype(dtype)) for column in columns]
    batch = pa.RecordBatch.from_arrays(columns, [""] * len(columns))
    return np.asarray(batch.to_tensor(null_to_nan=has_nulls, row_major=False).to_numpy())


def as_floats(column: Any, kind: Any) -> Any:
    """The nearest floats. Arrow's own cast of a decimal may be a step off, so parse its digits."""
    if pa.types.is_decimal(getattr(column.type, "value_type", column.type)):
        column = column.cast(pa.string())
    return column.cast(kind, safe=False)


def as_values(column: Any, cleaned: Callable[[str], str | None] | None = None) -> NDArray[Any]:
    """A column in its own type, masked where it is null. `cleaned` may change or null a text."""
    if pa.types.is_dictionary(column.type) or "string" in str(column.type):
        is_coded = pa.types.is_dictionary(column.type)
        if is_coded and len(column.dictionary) > len(column):  # most of them are of other rows
            return as_values(column.dictionary.take(column.indices), cleaned)
        coded = column if is_coded else column.dictionary_encode()
        distinct = coded.dictionary.to_pylist()  # so that a category is one Python object
        distinct = [*(map(cleaned, distinct) if cleaned else distinct), None]
        codes = as_values(coded.indices.cast(pa.int32()))
        codes = np.ma.filled(codes, -1) if column.null_count else codes
        is_null = np.array([value is None for value in distinct])
        kind = object if "string" in str(coded.dictionary.type) else None
        values = np.array([0 if value is None else value for value in distinct], kind).take(codes)
        has_nulls = column.null_count or is_null[:-1].any()
        return np.ma.array(values, mask=is_null[codes]) if has_nulls else values
    if column.type not in _NUMBERS:
        is_whole = pa.types.is_boolean(column.type) or getattr(column.type, "scale", 1) == 0
        column = column.cast(pa.int64()) if is_whole else as_floats(column, pa.float64())
    valid, data = column.buffers()
    dtype, end = np.dtype(column.type.to_pandas_dtype()), column.offset + len(column)
    values = np.frombuffer(data or b"", dtype, end)[column.offset :]
    if not column.null_count:
        return values
    bits = np.unpackbits(np.frombuffer(valid, np.uint8), count=end, bitorder="little")
    return np.ma.array(values, mask=bits[column.offset :] == 0)


def as_column(values: NDArray[Any], is_valid: NDArray[np.bool_] | None = None) -> Any:
    mask = None if is_valid is None else pa.py_buffer(np.packbits(is_valid, bitorder="little"))
    buffers = [mask, pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def as_text(column: Any) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
    """A column as text: where each cell starts, and all their bytes. A null is empty."""
    text = column.cast(pa.large_string())
    if text.null_count:
        text = text.fill_null(text_column([""])[0])
    _, offsets, data = text.buffers()
    edges = np.frombuffer(offsets, np.int64, len(text) + 1, 8 * text.offset)
    return edges, np.frombuffer(data or b"", np.uint8)


def row_bytes(column: Any) -> NDArray[np.int64]:
    """About what each row takes in memory. It depends on the row's values alone."""
    column = getattr(column, "storage", column)
    if pa.types.is_struct(column.type):
        return sum(map(row_bytes, column.flatten()), np.zeros(len(column), np.int64))
    if isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        if pa.types.is_map(column.type):
            column = column.view(pa.list_(column.type.field(0)))
        before = np.cumsum(np.append(0, row_bytes(column.flatten())))
        return np.asarray(np.diff(before[np.cumsum(np.append(0, lengths_of(column)))]))
    if is_text_or_bytes(column.type):
        import pyarrow.compute

        lengths = as_values(pyarrow.compute.binary_length(column.cast(pa.large_binary())))
        return np.asarray(np.ma.filled(lengths + 4, 4) if column.null_count else lengths + 4)
    is_plain = pa.types.is_primitive(column.type) and not pa.types.is_null(column.type)
    return np.full(len(column), -(-column.type.bit_width // 8) if is_plain else 16)


def lengths_of(lists: Any) -> NDArray[np.int64]:
    """A null has none."""
    lengths = as_values(lists.value_lengths())
    return np.asarray(np.ma.filled(lengths, 0) if lists.null_count else lengths, np.int64)


def is_text_or_bytes(kind: Any) -> bool:
    return not kind.num_fields and ("string" in str(kind) or "binary" in str(kind))


def text_column(texts: Sequence[str]) -> Any:
    cells = [text.encode() for text in texts]
    edges = np.cumsum([0, *map(len, cells)], dtype=np.int32)
    buffers = [None, pa.py_buffer(edges), pa.py_buffer(b"".join(cells))]
    return pa.Array.from_buffers(pa.string(), len(cells), buffers)
