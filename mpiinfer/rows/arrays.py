"""Arrays of rows and of results: their shapes and types, and what a caller may pass."""

import math
import pickle
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mpiinfer.config import Emit
from mpiinfer.errors import InputError
from mpiinfer.model.base import Model
from mpiinfer.model.fields import Output
from mpiinfer.model.network import Floats, float_type

Results = NDArray[Any]  # by row, as a `ResultSpec` describes
Ranges = list[tuple[int, int]]  # of rows, in order

IS_ANSWERED = "is_answered"  # the last field of a record
_CACHED_VALUES = 2**14
_WEIGHED_ROWS = 8
_DLPACK_CUDA = (2, 13)  # device memory, and managed memory


class ResultSpec(NamedTuple):
    """What each row gets. Backends fill arrays of this form, and writers read them."""

    name: Emit
    shape: tuple[int, ...]  # for one row
    dtype: np.dtype[Any]
    is_label: bool = False  # whether a value is the index of a class
    records: tuple[Output, ...] = ()  # if a row gets one record, with a field for each of these

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def row_bytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def missing(self) -> float:
        """Every value of a row that gets no answer."""
        return -1 if self.is_label else math.nan

    def empty(self, count: int) -> Results:
        return np.empty((count, *self.shape), self.dtype)

    def bytes_of(self, results: Results) -> int:
        """About what they take in memory. Objects are judged by a few rows."""
        if not self.dtype.hasobject:
            return results.nbytes
        few = results[:: len(results) // _WEIGHED_ROWS + 1]
        return len(pickle.dumps(few)) * len(results) // len(few)

    def count_missing(self, results: Results) -> int:
        if self.records:
            return int(np.count_nonzero(~results[IS_ANSWERED]))
        if self.is_label:
            return int(np.count_nonzero(results < 0))
        return int(np.isnan(results[np.isnan(results[:, 0])]).all(axis=1).sum())


LABELS = ResultSpec("labels", (), np.dtype(np.int32), is_label=True)


def scores_of(model: Model) -> ResultSpec:
    return ResultSpec("scores", (model.outputs,), float_type(model.precision))


def records_of(outputs: tuple[Output, ...]) -> ResultSpec:
    """The fields are named by their places, since an output may have any name."""
    fields = [(str(place), each.dtype, each.shape) for place, each in enumerate(outputs)]
    dtype = np.dtype([*fields, (IS_ANSWERED, bool)], align=True)
    return ResultSpec("scores", (), dtype, records=outputs)


def labels_of(scores: Results) -> Results:
    """The first largest score's place, or -1 beside a NaN."""
    return np.where(np.isnan(scores).any(axis=1), -1, scores.argmax(axis=1)).astype(np.int32)


def result_spec(model: Model, emit: Emit) -> ResultSpec:
    return LABELS if emit == LABELS.name else scores_of(model)


def shape_problem(shape: Sequence[int], width: int, row_shape: Sequence[int] = ()) -> str | None:
    """Why rows of this shape do not suit the model, if so. Later axes are flattened in C order."""
    own, expected = ([size for size in sizes if size != 1] for sizes in (shape[1:], row_shape))
    wanted = ", ".join(map(str, row_shape or [width]))
    mismatch = f"shape {tuple(shape)}, but the model takes (rows, {wanted})"
    if not shape or (len(shape) == 1 and width > 1):
        return f"{mismatch}; give a 2-D array, such as array.reshape(-1, {width})"
    if math.prod(own) != width:
        return f"{mismatch}; rows hold {math.prod(own)} values, and must hold {width}"
    if len(own) > 1 and len(expected) > 1 and own != expected:  # channels last, say, for first
        return f"{mismatch}; transpose its axes to that order"
    return None


def is_on_gpu(array: Any) -> bool:
    return hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] in _DLPACK_CUDA


def torch_of(array: Any) -> Any:
    """The torch module, if the array is one of its tensors. It is never imported here."""
    torch = sys.modules.get("torch")
    return torch if torch and isinstance(array, torch.Tensor) else None


def require_real(dtype: np.dtype[Any]) -> None:
    if dtype.kind not in "biuf" and "float" not in dtype.name:  # as in bfloat16
        raise InputError(f"rows hold {dtype} values; pass real numbers")


def host_rows(rows: Any) -> NDArray[Any]:
    if torch_of(rows):
        rows = rows.detach()
        is_short = rows.is_floating_point() and rows.element_size() < 4  # NumPy lacks some
        rows = rows.float() if is_short else rows
    array = np.asarray(rows)
    require_real(array.dtype)
    if isinstance(rows, np.ma.MaskedArray):  # what lies under a mask is no data
        return np.where(rows.mask, np.nan, array)
    return array


def host_out(out: Any) -> NDArray[Any]:
    array = out.detach().numpy() if torch_of(out) else out
    if not isinstance(array, np.ndarray) or not array.flags.writeable:
        raise InputError(f"out is a {type(out).__name__} that cannot be written; pass an array")
    return array


def check_out(out: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if (out.shape, out.dtype) != (shape, dtype):
        raise InputError(f"out is {out.dtype} of shape {out.shape}; pass {dtype} of shape {shape}")


def as_kernel_rows(rows: NDArray[Any], dtype: np.dtype[Any]) -> Floats:
    """Flat rows of that type. Values past its range become infinite, and their rows invalid."""
    with np.errstate(over="ignore"):
        return np.require(rows, dtype, ["C_CONTIGUOUS", "ALIGNED"]).reshape(len(rows), -1)


def joined_columns(parts: Sequence[Sequence[Any]]) -> list[Any]:
    """Join the Arrow arrays of several chunks, column by column."""
    if not parts or not parts[0]:
        return []
    import pyarrow

    return [pyarrow.concat_arrays(arrays) for arrays in zip(*parts, strict=True)]


def transpose_into(target: NDArray[Any], rows: NDArray[Any]) -> None:
    """Swap the last two axes, a cacheful at a time."""
    step = max(16, _CACHED_VALUES // rows.shape[-1])
    for at in range(0, rows.shape[-2], step):
        target[..., at : at + step] = rows[..., at : at + step, :].swapaxes(-1, -2)


def spans(start: int, stop: int, size: int) -> Iterator[tuple[int, int]]:
    return ((first, min(first + size, stop)) for first in range(start, stop, size))


def rows_in(ranges: Ranges) -> int:
    return sum(stop - start for start, stop in ranges)
