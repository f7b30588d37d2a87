"""A network on a device, for use from Python."""

import numbers
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from mpiinfer.arrays import check_out, host_out, host_rows, is_on_gpu, result_layout, shape_problem
from mpiinfer.backends import open_backend
from mpiinfer.backends.base import Backend, describe_slower_kernel
from mpiinfer.backends.precision import measure_loss
from mpiinfer.config import MAX_THREADS, PRECISIONS, Emit
from mpiinfer.devices.assignment import Binding
from mpiinfer.devices.discovery import discover_gpus, try_claim
from mpiinfer.errors import InputError
from mpiinfer.mpi.world import local_rank_in
from mpiinfer.network import Network, require_classes
from mpiinfer.timing import Stopwatch

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


class Engine:
    """Runs `network` on a GPU or the CPU, after checking that device against float64.

    `device` is "auto", "gpu" or "cpu". `precision` is "fp32", or for a GPU's tensor cores "fp16"
    or "bf16". `threads` applies to the CPU. With `comm`, every rank of it must make this call,
    and each binds to a GPU by its local rank.
    """

    def __init__(
        self,
        network: Network,
        device: str = "auto",
        precision: str = "fp32",
        threads: int = 1,
        *,
        comm: "Intracomm | None" = None,
    ) -> None:
        local_rank = 0 if comm is None else local_rank_in(comm)
        if not isinstance(network, Network):
            raise InputError(f"got a {type(network).__name__}; pass what mpiinfer.load returns")
        if device not in ("auto", "gpu", "cpu"):
            raise InputError(f"device is {device!r}; use 'auto', 'gpu' or 'cpu'")
        if precision not in PRECISIONS:
            raise InputError(f"precision is {precision!r}; use 'fp32', 'fp16' or 'bf16'")
        if not isinstance(threads, numbers.Integral) or not 1 <= threads <= MAX_THREADS:
            raise InputError(f"threads is {threads!r}; use a whole number, 1 to {MAX_THREADS}")
        binding = Binding() if device == "cpu" else _bind(local_rank)
        backend = open_backend(network, binding, device, precision, int(threads), Stopwatch())
        if backend.fallback_reason and binding.discovery and binding.discovery.detected:
            warnings.warn(f"mpiinfer runs on the CPU: {backend.fallback_reason}", stacklevel=2)
        if backend.precision_reason:
            warnings.warn(f"mpiinfer computes in fp32: {backend.precision_reason}", stacklevel=2)
        if backend.kernel_reason:
            slower = describe_slower_kernel(backend.kernel, backend.kernel_reason)
            warnings.warn(f"mpiinfer runs {slower}", stacklevel=2)
        if backend.cache_problem:
            warnings.warn(f"mpiinfer: {backend.cache_problem}", stacklevel=2)
        self._backend: Backend = backend
        self._is_unmeasured: bool = backend.precision != "fp32"

    @property
    def backend(self) -> str:
        """Either "cuda" or "cpu"."""
        return self._backend.kind

    @property
    def precision(self) -> str:
        """What it computes in: the precision asked for, or else "fp32"."""
        return self._backend.precision

    @property
    def fallback_reason(self) -> str | None:
        """Why device "auto" took the CPU, if it did."""
        return self._backend.fallback_reason

    def classify(self, rows: Any, *, out: Any = None) -> Any:
        """Each row's int32 class index, or -1 where its input or output is not finite.

        Rows on the host give a NumPy array. Rows on the GPU give an array there, without waiting.
        """
        require_classes(self._backend.network, "the model", "call scores")
        return self._run(rows, "labels", out)

    def scores(self, rows: Any, *, out: Any = None) -> Any:
        """The float32 outputs, shaped (rows, outputs). A row that is not finite gets all NaN."""
        return self._run(rows, "scores", out)

    def _run(self, rows: Any, emit: Emit, out: Any) -> Any:
        backend = self._backend
        network, on_gpu = backend.network, is_on_gpu(rows)
        if out is not None and is_on_gpu(out) != on_gpu:
            raise InputError("only one of rows and out is on a GPU; put both in one place")
        rows = rows if on_gpu else host_rows(rows)
        if problem := shape_problem(rows.shape, network.inputs, network.row_shape):
            raise InputError(f"rows have {problem}")
        if on_gpu:
            return backend.predict_on_gpu(rows, emit, out)
        self._warn_if_far_from_fp32(rows, emit)
        return _run_from_host(backend, rows, emit, out)

    def _warn_if_far_from_fp32(self, rows: NDArray[Any], emit: Emit) -> None:
        """Measure once, on the first valid rows from the host, since a caller sees no report."""
        backend = self._backend
        if self._is_unmeasured and len(rows) and (loss := measure_loss(backend, rows, emit)):
            self._is_unmeasured = False
            if loss.is_large(emit):
                text = loss.describe(backend.precision, emit)
                warnings.warn(f"mpiinfer: {text}", stacklevel=4)


def _bind(local_rank: int) -> Binding:
    """Claim the local rank's GPU and no other, since the caller's arrays are likely there."""
    found = discover_gpus()
    if not found.gpus:
        return Binding(found, None, found.problem)
    gpu = found.gpus[local_rank % len(found.gpus)]
    if failure := try_claim(gpu):
        return Binding(found, None, f"{gpu} {failure.reason}")
    return Binding(found, gpu)


def _run_from_host(backend: Backend, rows: NDArray[Any], emit: Emit, out: Any) -> Any:
    network = backend.network
    shape, dtype = result_layout(network, len(rows), emit)
    results = target = np.empty(shape, dtype) if out is None else host_out(out)
    check_out(target, shape, dtype)
    if not (target.flags.c_contiguous and target.flags.aligned) or np.may_share_memory(
        rows, target
    ):
        results = np.empty(shape, dtype)
    if len(rows):
        backend.predict(rows, emit, results)
    if results is not target:
        target[...] = results
    return target if out is None else out
