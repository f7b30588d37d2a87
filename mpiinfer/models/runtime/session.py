"""A session of ONNX Runtime that takes and gives rows. Only this module imports the library."""

import math
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpiinfer.graph import Field, Output
from mpiinfer.models.limits import NoRuntime

CPU_PROVIDER = "CPUExecutionProvider"
_ALIGNMENT = 64  # bytes. A sum's order of terms can follow the address of its first.
ONLY_FATAL = 4  # of its levels of logging
# Status codes, and places in its own source.
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Non-zero status code returned while running "
    r"|Status Message: |\S+\.(?:cc|h|cu):\d+ (?:[^()]*\(.*?\)(?: const)?(?: \[with [^]]*\])? )?"
)

Values = Sequence[NDArray[Any]]  # for each field, shaped (rows, its size)


class Failure(Exception):
    """The library's reason for not loading a model, or not running a batch."""


def library() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or it reports each session to its maker
    try:
        import onnxruntime
    except ImportError:
        raise NoRuntime(
            "ONNX Runtime is not installed; run `pip install onnxruntime`, "
            "or for a GPU `pip install 'onnxruntime-gpu[cuda,cudnn]'`"
        ) from None
    return onnxruntime


class Session:
    """It computes on the calling thread alone. Several threads may call it at once."""

    def __init__(self, source: bytes, providers: Sequence[Any] = (CPU_PROVIDER,)) -> None:
        runtime = library()
        options, self._run_options = runtime.SessionOptions(), runtime.RunOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = self._run_options.log_severity_level = ONLY_FATAL
        if len(providers) > 1:
            options.use_deterministic_compute = True
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        try:
            self._session = runtime.InferenceSession(
                source, options, list(providers), enable_fallback=False
            )
        except Exception as error:  # its errors have no base class of their own
            raise _failure(error) from None

    @property
    def providers(self) -> list[str]:
        return list(self._session.get_providers())

    @property
    def output_types(self) -> dict[str, str]:
        """Such as "tensor(float)"."""
        return {output.name: output.type for output in self._session.get_outputs()}

    def operators_on(self, provider: str) -> list[str]:
        parts = self._session.get_provider_graph_assignment_info()
        return [n.op_type for part in parts if part.ep_name == provider for n in part.get_nodes()]

    def run(
        self, fields: Sequence[Field], values: Values, names: list[str], size: int, first: int = 0
    ) -> list[NDArray[Any]]:
        """Run a batch of `size`. The rows lie in it from place `first` on, going round."""
        feeds = {
            field.name: _batch_of(field, rows, size, first)
            for field, rows in zip(fields, values, strict=True)
        }
        try:
            return list(self._session.run(names, feeds, self._run_options))
        except Exception as error:
            raise _failure(error) from None


def rows_of(tensor: NDArray[Any], output: Output, size: int) -> NDArray[Any] | None:
    """A batch's output as (size, width), or None if it has another size."""
    if tensor.size != size * output.width:
        return None
    return (np.moveaxis(tensor, output.axis, 0) if output.axis else tensor).reshape(size, -1)


def _batch_of(field: Field, rows: NDArray[Any], size: int, first: int) -> NDArray[Any]:
    batch, is_in_place = rows, len(rows) == size and not first and rows.flags.c_contiguous
    if not is_in_place or (not field.is_text and rows.ctypes.data % _ALIGNMENT):
        batch = _aligned_empty((size, field.size), field.dtype)
        if len(rows) < size:  # pad with a row that is there anyway, so none is rejected for nothing
            batch[:] = rows[0]
        head, tail = rows[: size - first], rows[size - first :]
        batch[first : first + len(head)], batch[: len(tail)] = head, tail
    if field.axis is None:
        return batch.reshape(field.shape)
    batch = batch.reshape(size, *field.shape)
    if not field.axis:
        return batch
    moved = np.moveaxis(batch, 0, field.axis)
    batch = _aligned_empty(moved.shape, field.dtype)
    batch[...] = moved
    return batch


def _aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    if dtype.kind == "O":
        return np.empty(shape, dtype)
    room = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, room, -room.ctypes.data % _ALIGNMENT)


def _failure(error: Exception) -> Exception:
    text = _NOISE.sub("", " ".join(str(error).split()))[:300].replace(";", ",")
    is_memory = isinstance(error, MemoryError) or re.search("bad_alloc|Failed to allocate", text)
    return MemoryError(text) if is_memory else Failure(text)
