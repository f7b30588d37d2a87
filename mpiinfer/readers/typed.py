"""A table's columns as the inputs of a graph."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mpiinfer.model.fields import Field
from mpiinfer.rows.arrow import as_floats, as_rows, as_values
from mpiinfer.rows.block import Rows
from mpiinfer.rows.typed import from_parts
from mpiinfer.support.textfiles import MISSING


def field_of_each_value(fields: Sequence[Field]) -> list[Field]:
    return [field for field in fields for _ in range(field.size)]


def typed_rows(
    fields: Sequence[Field], columns: Sequence[Any], count: int, is_csv: bool = False
) -> Rows:
    """Each column is an Arrow array, or an array of rows that a list column gave.

    `is_csv` is for CSV, where a gap, a stray space and "NA" are all just text.
    """
    pending, parts = list(reversed(columns)), []
    for field in fields:
        own = list(_take(pending, field.size))
        if field.dtype.kind == "f" and all(map(_is_plain_float, own)):
            parts.append(as_rows(own, count, field.dtype))
            continue
        blocks, first = [], 0
        for column in own:
            if isinstance(column, pa.Array):
                if pa.types.is_decimal(column.type) and field.dtype == np.float32:
                    column = as_floats(column, pa.float32())  # and not by way of float64
                cleaned = _cleaner(field, first, is_csv) if field.is_text else None
                column = as_values(column, cleaned)[:, None]
            blocks.append(column)
            first += column.shape[1]
        parts.append(_side_by_side(blocks))
    return from_parts(fields, parts, are_texts_checked=True)


def _take(pending: list[Any], size: int) -> Iterator[Any]:
    """Yield the next `size` values of a row. One list may serve several inputs."""
    while size:
        column = pending.pop()
        if isinstance(column, np.ndarray) and column.shape[1] > size:
            pending.append(column[:, size:])
            column = column[:, :size]
        size -= column.shape[1] if isinstance(column, np.ndarray) else 1
        yield column


def _is_plain_float(column: Any) -> bool:
    return isinstance(column, pa.Array) and column.type in (pa.float32(), pa.float64())


def _side_by_side(blocks: list[NDArray[Any]]) -> NDArray[Any]:
    if len(blocks) == 1:
        return blocks[0]
    values = np.concatenate([np.asarray(block) for block in blocks], axis=1)
    if not any(hasattr(block, "mask") for block in blocks):
        return values
    return np.ma.array(values, mask=np.hstack([np.ma.getmaskarray(block) for block in blocks]))


def _cleaner(field: Field, place: int, is_csv: bool) -> Callable[[str], str | None]:
    """A text stays as it is, unless the model's categories show that it means another, or none."""
    known = set(field.categories.get(place, ()))

    def cleaned(text: str | None) -> str | None:
        if text is None or text in known:
            return text
        bare = text.strip() if is_csv else text
        if (category := field.spelled(place, bare)) in known:
            return category
        return None if is_csv and bare in (MISSING if known else [""]) else text

    return cleaned
