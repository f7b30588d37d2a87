"""Rows for a model whose inputs have types: each input's values in that input's own type."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpiinfer.model.fields import Field, value_names
from mpiinfer.rows.block import Mask, Rows


class Misfit(Exception):
    """A value that an input cannot take. The text lacks the place, which its reader knows."""

    def __init__(self, row: int, text: str) -> None:
        super().__init__(text)
        self.row = row


def as_array(rows: Rows, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Numbers side by side for the fused kernels, with NaN throughout a row that is invalid."""
    if len(rows.values) == 1 and rows.is_valid.all():
        return rows.values[0]
    array = np.concatenate(rows.values, axis=1, dtype=dtype, casting="unsafe")
    array[~rows.is_valid] = np.nan
    return array


def count_unknown(
    fields: Sequence[Field], feature_names: Sequence[str], rows: Rows
) -> Counter[str]:
    """By column: the values that are not missing, and are none of the model's categories."""
    counts: Counter[str] = Counter()
    for field, values in zip(fields, rows.values, strict=True) if fields and rows.is_typed else ():
        for place in field.encoded:
            known = {*field.categories[place], field.placeholders.get(place)}
            found = Counter(values[rows.is_valid, place].tolist()).items()
            if count := sum(n for value, n in found if value not in known and value == value):
                is_lone = len(fields) == 1 and feature_names
                names = feature_names if is_lone else value_names(field.name, field.size)
                counts[names[place]] = count
    return counts


def from_side_by_side(fields: Sequence[Field], rows: NDArray[Any]) -> Rows:
    edges = np.cumsum([field.size for field in fields[:-1]], dtype=int)
    width = sum(field.size for field in fields)
    return from_parts(fields, np.split(rows.reshape(len(rows), width), edges, axis=1))


def from_parts(
    fields: Sequence[Field], parts: Sequence[NDArray[Any]], are_texts_checked: bool = False
) -> Rows:
    """Each part is shaped (rows, size). NaN, None or a mask marks a missing value."""
    is_valid, values = np.ones(len(parts[0]), bool), []
    for field, part in zip(fields, parts, strict=True):
        # Not through numpy.ma, which is slow to import.
        is_missing = np.broadcast_to(part.mask, part.shape) if hasattr(part, "mask") else None
        part = np.asarray(part)
        if field.dtype.kind == "f":
            values.append(_floats(field, part, is_missing))
            continue
        if not field.is_text:
            is_valid &= part.dtype.kind != "f" or ~np.isinf(part).any(axis=1)
            part, is_missing = _whole_numbers(field, part, is_missing)
        elif not (are_texts_checked and part.dtype.kind == "O"):
            part, is_missing = _texts(field, part, is_missing)
        if is_missing is not None and is_missing.any():
            part, is_missing = part.copy(), is_missing.copy()
            for column, placeholder in field.placeholders.items():
                part[is_missing[:, column], column] = placeholder
                is_missing[:, column] = False
            is_valid &= ~is_missing.any(axis=1)
        values.append(part)
    return Rows(tuple(values), valid=is_valid)


def finite_rows(fields: Sequence[Field], rows: Rows) -> Mask:
    """The valid rows that have NaN or an infinity only where the model takes it.

    Call it on a batch just before that runs, so that its rows are fetched from memory only once.
    """
    is_valid = rows.is_valid
    for field, values in zip(fields, rows.values, strict=True):
        if field.dtype.kind == "f" and not _is_plainly_finite(values):
            is_bad, lenient = ~np.isfinite(values), list(field.placeholders)
            is_bad[:, lenient] = np.isinf(values[:, lenient])
            for infinity, places in zip((-np.inf, np.inf), field.infinities, strict=True):
                is_bad[:, places] &= values[:, places] != infinity
            is_valid = is_valid & ~is_bad.any(axis=1) if is_bad.any() else is_valid
    return is_valid


def _is_plainly_finite(values: NDArray[Any]) -> bool:
    """A sum of squares says so in one pass, at twice the speed. It may overflow, and say no."""
    flat = values.ravel("K")
    with np.errstate(all="ignore"):
        return bool(np.isfinite(flat @ flat if flat.dtype == np.float32 else flat).all())


_Converted = tuple[NDArray[Any], Mask | None]  # the values, and which are missing


def _floats(field: Field, part: NDArray[Any], is_masked: Mask | None) -> NDArray[Any]:
    with np.errstate(over="ignore"):  # such a value makes its row invalid
        part, is_masked = _numbers(field, part, is_masked)
        values = part.astype(field.dtype, copy=False)
    return values if is_masked is None else np.where(is_masked, field.dtype.type(np.nan), values)


def _whole_numbers(field: Field, part: NDArray[Any], is_masked: Mask | None) -> _Converted:
    part, is_masked = _numbers(field, part, is_masked)
    is_missing = is_masked
    if part.dtype == field.dtype:
        return part, is_missing
    if is_masked is not None:
        part = np.where(is_masked, part.dtype.type(0), part)
    low, high = (0, 1) if field.dtype.kind == "b" else _range_of(field.dtype)
    if part.dtype.kind not in "biu":
        is_missing = ~np.isfinite(part) | (False if is_masked is None else is_masked)
        exact = 2 ** (np.finfo(part.dtype).nmant + 1) - 1
        part = np.where(is_missing, 0, part).astype(np.float64)
        _require(field, part, part == np.floor(part), "is not a whole number; round it")
        problem = "is too large to be exact in the type that holds it; save it as int64"
        _require(field, part, np.abs(part) <= exact, problem)
    if part.dtype.kind != "b":
        _require(field, part, (part >= low) & (part <= high), "is out of that range; correct it")
    return part.astype(field.dtype), is_missing


def _range_of(dtype: np.dtype[Any]) -> tuple[int, int]:
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def _texts(field: Field, part: NDArray[Any], is_masked: Mask | None) -> _Converted:
    values = np.frompyfunc(_decoded, 1, 1)(part.astype(object))
    is_missing = find_gaps(values)
    is_missing |= False if is_masked is None else is_masked
    is_text = np.asarray(np.frompyfunc(lambda value: isinstance(value, str), 1, 1)(values), bool)
    _require(field, values, is_text | is_missing, "is not text; save that column as text in UTF-8")
    for place in field.categories:
        spell = np.frompyfunc(cache(partial(field.spelled, place)), 1, 1)
        spell(values[:, place], out=values[:, place], where=~is_missing[:, place])
    return values, is_missing


def _decoded(value: object) -> object:
    with suppress(UnicodeDecodeError):
        return value.decode() if isinstance(value, bytes) else value
    return value


def find_gaps(objects: NDArray[Any]) -> Mask:
    """Where an array of Python objects holds None, NaN or pandas' NA."""
    return np.asarray(np.frompyfunc(_is_gap, 1, 1)(objects), bool)


def _is_gap(value: object) -> bool:
    return not isinstance(value, str) and str(value) in ("None", "nan", "<NA>")


def _numbers(field: Field, part: NDArray[Any], is_masked: Mask | None) -> _Converted:
    """Python's objects, as a list of mixed rows holds them, become an array of numbers."""
    if part.dtype.kind not in "OUS":
        return part, is_masked
    is_number = np.frompyfunc(lambda value: not isinstance(value, str | bytes), 1, 1)
    _require(field, part, np.asarray(is_number(part), bool), "is text; pass a number")
    is_gap = find_gaps(part)
    numbers = np.array(np.where(is_gap, 0, part).tolist()).reshape(part.shape)
    numbers = numbers.astype(float) if numbers.dtype.kind == "O" else numbers
    return numbers, is_gap if is_masked is None else is_gap | is_masked


def _require(field: Field, part: NDArray[Any], is_fine: Mask, problem: str) -> None:
    if not is_fine.all():
        row, column = np.argwhere(~is_fine)[0].tolist()
        raise Misfit(
            row,
            f"the model's input {field.name[:60]!r} takes {field.type_name}, "
            f"and {str(part[row, column])[:40]!r} {problem}",
        )
