"""A session of ONNX Runtime that takes and gives rows. Only this module imports the library."""

import math
import os
import re
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto

from mpiinfer.backends.onnxruntime.graph import Output
from mpiinfer.importers.limits import FinalRefusal, NoRuntime
from mpiinfer.importers.onnx.expansion import ANY_MODELS_VALUES, most_values
from mpiinfer.model.fields import Field
from mpiinfer.support.formatting import counted

CPU_PROVIDER = "CPUExecutionProvider"
_ALIGNMENT = 64  # bytes. A sum's order of terms can follow the address of its first.
TRIAL_SECONDS, TRIAL_BYTES = 30, 2**29  # for one run; the latter for the smallest of models
_BYTES_FOR_EACH_VALUE = 64  # of those that a larger model may have beyond them
ONLY_FATAL = 4  # of its levels of logging
_LEFT_OUT = "optimization.disable_specified_optimizers"
# Status codes, and places in its own source.
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Non-zero status code returned while running "
    r"|Status Message: |\S+\.(?:cc|h|cu):\d+ (?:[^()]*\(.*?\)(?: const)?(?: \[with [^]]*\])? )?"
)
_NO_MEMORY = re.compile("bad_alloc|Failed to allocate|Available memory of")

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

    def __init__(
        self, source: bytes, providers: Sequence[Any] = (CPU_PROVIDER,), keeps_ties: bool = False
    ) -> None:
        runtime = library()
        options, self._run_options = runtime.SessionOptions(), runtime.RunOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = self._run_options.log_severity_level = ONLY_FATAL
        if keeps_ties:
            options.add_session_config_entry(_LEFT_OUT, "MatMulScaleFusion")
        self._configure(options)
        if len(providers) > 1:
            options.use_deterministic_compute = True
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        try:
            self._session = runtime.InferenceSession(
                source, options, list(providers), enable_fallback=False
            )
        except Exception as error:  # its errors have no base class of their own
            raise _failure(error) from None

    def _configure(self, options: Any) -> None:
        return None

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


class TrialSession(Session):
    """For a model's first runs, with a limit on their memory and on their time."""

    def __init__(self, model: ModelProto) -> None:
        beyond = most_values(model.graph) - ANY_MODELS_VALUES
        self._bytes = TRIAL_BYTES + _BYTES_FOR_EACH_VALUE * beyond
        super().__init__(model.SerializeToString())

    def _configure(self, options: Any) -> None:
        runtime = library()
        kinds = runtime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, runtime.OrtMemType.DEFAULT
        arena = runtime.OrtArenaCfg({"max_mem": self._bytes, "arena_extend_strategy": 1})
        runtime.create_and_register_allocator(runtime.OrtMemoryInfo("Cpu", *kinds), arena)
        options.add_session_config_entry("session.use_env_allocators", "1")
        options.add_session_config_entry(_LEFT_OUT, "ConstantFolding")  # which has no limits

    def run(
        self, fields: Sequence[Field], values: Values, names: list[str], size: int, first: int = 0
    ) -> list[NDArray[Any]]:
        timer = threading.Timer(TRIAL_SECONDS, setattr, (self._run_options, "terminate", True))
        timer.daemon = True
        timer.start()
        try:
            return super().run(fields, values, names, size, first)
        except (Failure, MemoryError) as error:
            if self._run_options.terminate:
                limit = f"runs for longer than the limit of {TRIAL_SECONDS} s"
            elif isinstance(error, MemoryError):
                limit = f"takes more than the limit of {self._bytes >> 20:,} MiB for its size"
            else:
                raise
            raise FinalRefusal(
                f"on {counted(size, 'made-up row')} it {limit}; check its loops and sizes"
            ) from None
        finally:
            timer.cancel()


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
    is_memory = isinstance(error, MemoryError) or _NO_MEMORY.search(str(error))
    return MemoryError(text) if is_memory else Failure(text)
