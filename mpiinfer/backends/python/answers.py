"""What the user's code returned for a batch, as arrays of the types that it first gave."""

import re
from types import NoneType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpiinfer.errors import Refusal
from mpiinfer.model.fields import Output
from mpiinfer.rows.arrays import torch_of
from mpiinfer.rows.named import column_keys
from mpiinfer.rows.typed import find_gaps
from mpiinfer.support.formatting import counted, some_of

MAX_ROW_VALUES = 2**24
_LONE_OUTPUT = "output"
Arrays = list[NDArray[Any]]


def first_outputs(returned: Any, count: int) -> tuple[Output, ...]:
    named = _by_name(returned).items()
    outputs = tuple(_output(name, _array(name, values, count)) for name, values in named)
    if empty := next((each for each in outputs if not each.size), None):
        raise Refusal(f"its output {empty.name[:60]!r} has no values in a row; leave it out")
    if (size := sum(each.size for each in outputs)) > MAX_ROW_VALUES:
        raise Refusal(
            f"it gives {size:,} values a row, past the limit of {MAX_ROW_VALUES:,}; return fewer"
        )
    return outputs


def joined(parts: list[Any]) -> Any:
    """What a generator gave, as one answer."""
    if len(parts) == 1:
        return parts[0]
    named = list(map(_by_name, parts))
    return {key: np.concatenate([each[key] for each in named]) for key in named[0]}


def as_outputs(returned: Any, count: int, outputs: tuple[Output, ...]) -> Arrays:
    named = _by_name(returned)
    if len(named) != len(outputs) or not all(each.name in named for each in outputs):
        raise Refusal(
            f"it returned {some_of(list(named), 8)}, but at first "
            f"{some_of([each.name for each in outputs], 8)}; return the same outputs every time"
        )
    arrays = []
    for first in outputs:
        array = _array(first.name, named[first.name], count, first.arrow_type is not None)
        if first.dtype.kind == "f" and array.dtype.kind == "O" and _kinds_in(array) == {NoneType}:
            array = np.full((count, *first.shape), np.nan, first.dtype)
        is_plain = array.dtype.kind != "O" and (array.dtype, array.shape[1:]) == first[1:3]
        if not is_plain and not _continues(now := _output(first.name, array), first, array):
            raise Refusal(
                f"its output {first.name[:60]!r} holds {now.type_name}, but at first held "
                f"{first.type_name}; return one type every time, and for lists of several "
                "lengths an array whose objects are NumPy arrays"
            )
        arrays.append(array)
    return arrays


def _by_name(returned: Any) -> dict[str, Any]:
    """A table of pandas, polars or Arrow counts as a dict."""
    if isinstance(returned, dict):
        named = returned
    else:
        named = {key: returned[key] for key in column_keys(returned)} or {_LONE_OUTPUT: returned}
    if not named or not all(isinstance(name, str) for name in named):
        raise Refusal("it returned a dict with no names for keys; return one such as {'y': values}")
    return named


def _array(name: str, values: Any, count: int, by_row: bool = False) -> NDArray[Any]:
    """With `by_row`, each row is one object."""
    if torch_of(values):
        values = values.detach().cpu()
        values = (values.float() if "bfloat" in str(values.dtype) else values).numpy()
    elif hasattr(values, "__cuda_array_interface__") and hasattr(values, "get"):
        values = values.get()
    if isinstance(values, list):
        array = _from_list(values)
    elif isinstance(values, np.ma.MaskedArray) and values.mask.any():
        raise Refusal(f"its output {name[:60]!r} is masked; fill it, as with filled(np.nan)")
    else:
        array = np.asarray(values) if hasattr(values, "__array__") else np.empty(())
    if not array.ndim or len(array) != count:
        found = (
            f"has {counted(len(array), 'row')}" if array.ndim else f"is a {type(values).__name__}"
        )
        raise Refusal(
            f"its output {name[:60]!r} {found}, for a batch of {count:,}; return an array, or a "
            "dict of arrays, with a first axis as long as the batch"
        )
    if array.dtype.kind == "O" and not by_row:
        array = _with_usual_gaps(array)
    if array.dtype.kind in "Mm" and not re.search(r"\[[mun]?s|datetime64\[D", array.dtype.name):
        array = array.astype(f"{array.dtype.kind}8[us]")  # Arrow has few units
    if array.dtype.kind in "UST" or (by_row and array.ndim == 1):
        array = array.astype(object)
    elif array.dtype.name == "bfloat16":
        array = array.astype(np.float32)
    if by_row and array.ndim > 1:
        return np.fromiter(array.copy(), object, count)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _kinds_in(objects: NDArray[Any]) -> set[type]:
    return set(map(type, objects.flat))


def _with_usual_gaps(objects: NDArray[Any]) -> NDArray[Any]:
    """None among text, where pandas has NaN; and NaN among floats."""
    kinds = _kinds_in(objects) - {NoneType}
    if str in kinds and len(kinds) > 1:
        return np.where(find_gaps(objects), np.array(None), objects)
    if kinds and all(issubclass(kind, float | np.floating) for kind in kinds):
        return objects.astype(np.result_type(*kinds))
    return objects


def _from_list(values: list[Any]) -> NDArray[Any]:
    """NumPy alone would make text of numbers beside text, and pad all text to the longest."""
    if values and isinstance(values[0], str | bytes):
        return np.fromiter(values, object, len(values))
    try:
        array = np.asarray(values)
    except ValueError:  # they differ in length
        return np.fromiter(values, object, len(values))
    may_be_rounded = array.dtype == np.float64 and (np.abs(array) >= 2**53).any()
    if array.dtype.kind in "US" or (
        may_be_rounded and int in _kinds_in(np.asarray(values, object))
    ):
        return np.asarray(values, object)
    return array


def _output(name: str, array: NDArray[Any]) -> Output:
    if array.dtype.kind not in "biufMmO" or array.dtype.itemsize > 8:
        raise Refusal(f"its output {name[:60]!r} holds {array.dtype}; return real numbers or text")
    kinds = _kinds_in(array) if array.dtype.kind == "O" else ()
    if all(issubclass(kind, str | None) for kind in kinds):
        return Output(name, array.dtype, array.shape[1:])
    import pyarrow as pa

    try:
        rows = array if array.ndim == 1 else array.tolist()
        return Output(name, array.dtype, (), pa.array(rows).type)
    except (pa.ArrowException, OverflowError) as error:
        raise Refusal(
            f"its output {name[:60]!r} has no one type ({str(error)[:200]}); "
            "return numbers, vectors or text"
        ) from None


def _continues(now: Output, first: Output, array: NDArray[Any]) -> bool:
    """Nothing but None, or empty lists, fit any objects."""
    if first.arrow_type is None:
        return now == first
    import pyarrow as pa

    kind = now.arrow_type or pa.array(array).type
    try:
        both = pa.unify_schemas([pa.schema([("", each)]) for each in (first.arrow_type, kind)])
    except pa.ArrowException:
        return False
    return bool(both.types[0] == first.arrow_type)
