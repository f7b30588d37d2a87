"""A table's Arrow columns as NumPy arrays for a Python model. CSV's get their types here."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mpiinfer.errors import InputError
from mpiinfer.readers import lists
from mpiinfer.readers.base import ChunkLimits, Shard, ShareOut
from mpiinfer.readers.csv.layout import FALSE, TRUE
from mpiinfer.rows.arrays import spans
from mpiinfer.rows.arrow import as_column, as_floats, as_values, lengths_of, text_column
from mpiinfer.support.textfiles import MISSING

_CELL_TYPES = (pa.int64(), pa.float64(), pa.bool_())  # the first that holds every cell, or text
_CODE = r"^[-+]?(0[0-9]|[0-9]{16,}$)"  # such as 007, or an id that a float would round
_SURVEY_BYTES = 2**24

_Survey = list[tuple[set[Any], bool]]  # by column: the types that hold it; whether it has nulls


class TableColumns:
    def __init__(self, shards: list[Shard], share_out: ShareOut) -> None:
        """Every rank calls this."""
        chosen = shards[0].selection
        assert chosen
        self._names = chosen.named(chosen.kept[: chosen.given])
        self._types = shards[0].carried_types[: chosen.given]
        self._has_nulls = [any(name in s.with_nulls for s in shards) for name in self._names]
        if shards[0].decimal_mark:
            tasks = [partial(_survey, s, *span) for s in shards for span in _parts_of(s)]
            for place, found in enumerate(zip(*share_out(tasks), strict=True)):
                fitting = [kind for kind in _CELL_TYPES if all(kind in f for f, _ in found)]
                if fitting and self._types[place] == pa.string():
                    self._types[place] = fitting[0]
                    self._has_nulls[place] = any(has_nulls for _, has_nulls in found)
        shapes = [lists.declared_shape(kind) for kind in self._types]
        self.least_values = sum(math.prod(shape) or 1 for shape, _ in shapes)
        self.has_objects = not all(all(s) and pa.types.is_primitive(kind) for s, kind in shapes)

    def as_arrays(self, columns: Sequence[Any], shard: Shard) -> tuple[NDArray[Any], ...]:
        arrays = []
        for name, column, kind, has_nulls in zip(
            self._names, columns, self._types, self._has_nulls, strict=True
        ):
            if column.type != kind:
                column = _cells_as(_present(column), kind, shard.decimal_mark)
            try:
                arrays.append(_as_array(column, has_nulls))
            except pa.ArrowInvalid:
                raise InputError(
                    f"{shard.name}: column {name!r} has nulls, and whole numbers that floats would "
                    "round; save it as text, or leave it out of --columns"
                ) from None
        return tuple(arrays)


def _as_array(column: Any, has_nulls: bool = False) -> NDArray[Any]:
    """A null is NaN among numbers, and else None."""
    kind, has_nulls = column.type, has_nulls or bool(column.null_count)
    if pa.types.is_boolean(kind) and not has_nulls:
        return as_values(column).astype(bool)
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        column = column.cast(pa.float64()) if has_nulls and pa.types.is_integer(kind) else column
        values = as_values(as_floats(column, pa.float64()) if pa.types.is_decimal(kind) else column)
        return np.ma.filled(values, np.nan) if column.null_count else values
    if pa.types.is_temporal(kind):
        return np.asarray(column.to_numpy(zero_copy_only=False))
    if not lists.is_list(kind) or pa.types.is_map(kind):
        return np.fromiter(column.to_pylist(), object, len(column))
    shape, inner = lists.declared_shape(kind)
    if all(shape) and (pa.types.is_floating(inner) or pa.types.is_integer(inner)):
        if hasattr(column, "to_numpy_ndarray") and not column.null_count:
            return np.asarray(column.to_numpy_ndarray())
        values = lists.flattened(column, shape, None)
        values = np.ma.filled(values * 1.0, np.nan) if np.ma.is_masked(values) else values
        return np.asarray(values).reshape(len(column), *getattr(kind, "shape", shape))
    column = getattr(column, "storage", column)
    flat, edges = column.flatten(), np.cumsum([0, *lengths_of(column)]).tolist()
    if flat.null_count:  # one row's null must not change another's type
        parts = [_as_array(flat[a:b]) for a, b in pairwise(edges)]
    else:
        values = _as_array(flat)
        parts = [values[a:b] for a, b in pairwise(edges)]
    rows = np.fromiter(parts, object, len(column))
    if column.null_count:
        rows[as_values(column.is_null()).astype(bool)] = None
    return rows


def _parts_of(shard: Shard) -> list[tuple[int, int]]:
    parts = 1 if shard.block_around(0)[1] > 1 else shard.size // _SURVEY_BYTES + 1
    return list(spans(0, shard.count, -(-shard.count // parts)))


def _survey(shard: Shard, start: int, stop: int) -> _Survey:
    assert shard.selection
    found: _Survey = [(set(_CELL_TYPES), False)] * shard.selection.given
    for chunk in shard.read(start, stop, ChunkLimits(stop - start)):
        for place, (fitting, has_nulls) in enumerate(found):
            if fitting and chunk.carried[place].type == pa.string():
                cells = _present(chunk.carried[place])
                fitting = {kind for kind in fitting if _holds(kind, cells, shard.decimal_mark)}
                found[place] = fitting, has_nulls or bool(cells.null_count)
        if not any(fitting for fitting, _ in found):
            break
    return found


def _present(cells: Any) -> Any:
    """Without spaces around them, and null where they stand for a missing value."""
    import pyarrow.compute as pc

    cells = pc.ascii_trim_whitespace(cells)
    is_missing = as_values(pc.is_in(cells, text_column(MISSING))).astype(bool)
    return cells.take(as_column(np.arange(len(cells)), ~is_missing)) if is_missing.any() else cells


def _holds(kind: Any, cells: Any, decimal_mark: str) -> bool:
    import pyarrow.compute as pc

    if kind == pa.bool_():
        is_truth = pc.is_in(cells.drop_null(), text_column((*TRUE, *FALSE)))
        return bool(pc.all(is_truth, min_count=0).as_py())
    with suppress(pa.ArrowInvalid):
        _cells_as(cells, kind, decimal_mark)
        code = r"^-?0." if kind == pa.int64() else _CODE
        return not pc.any(pc.match_substring_regex(cells, code)).as_py()
    return False


def _cells_as(cells: Any, kind: Any, decimal_mark: str) -> Any:
    import pyarrow.compute as pc

    if decimal_mark == ",":  # a point would then mark thousands, so it must fail
        cells = pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")
    return cells.cast(kind)
