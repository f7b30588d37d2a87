"""Conversions between Arrow's columns and NumPy's arrays.

pyarrow's own conversions import pandas where it is installed, which takes longer than a small job.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

pa.enable_signal_handlers(False)  # the command has its own

_NUMBERS = {
    pa.from_numpy_dtype(np.dtype(code))
    for code in ["u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8"]
}
_BAD_MIXERS = {pa.float16(), pa.uint64()}  # a tensor refuses the one, and wraps the other round


def as_rows(columns: Sequence[Any], count: int) -> NDArray[Any]:
    """Put the columns side by side, in a type that holds them all, and with NaN for a null."""
    if not columns:
        return np.empty((count, 0), np.float32)
    types = {column.type for column in columns}
    has_nulls = any(column.null_count for column in columns)
    is_plain = len(types) == 1 and not has_nulls
    if not types <= _NUMBERS or (types & _BAD_MIXERS and not is_plain):
        columns = [column.cast(pa.float32(), safe=False) for column in columns]
    batch = pa.RecordBatch.from_arrays(columns, [""] * len(columns))
    return np.asarray(batch.to_tensor(null_to_nan=has_nulls, row_major=False).to_numpy())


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


def text_column(texts: Sequence[str]) -> Any:
    cells = [text.encode() for text in texts]
    edges = np.cumsum([0, *map(len, cells)], dtype=np.int32)
    buffers = [None, pa.py_buffer(edges), pa.py_buffer(b"".join(cells))]
    return pa.Array.from_buffers(pa.string(), len(cells), buffers)
