"""A network on a device, for use from Python."""

import numbers
import warnings
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mpiinfer.devices.host import MAX_THREADS
from mpiinfer.engines.backend import Emit, Results, as_kernel_rows, empty_results
from mpiinfer.engines.placement import Placement, place
from mpiinfer.errors import InputError
from mpiinfer.job.world import local_rank_in
from mpiinfer.network import Network
from mpiinfer.stopwatch import Stopwatch

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_BATCH_VALUES = 2**24  # bounds the memory that conversion and a GPU's copies take


class Engine:
    """Runs `network` on a GPU or the CPU, after checking that device against float64.

    `device` is "auto", "gpu" or "cpu". `threads` applies to the CPU. With `comm`, every rank of
    it must make this call, and each binds to a GPU by its local rank.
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
        if precision != "fp32":
            raise InputError(f"precision is {precision!r}; use 'fp32'")
        if not isinstance(threads, numbers.Integral) or not 1 <= threads <= MAX_THREADS:
            raise InputError(f"threads is {threads!r}; use a whole number, 1 to {MAX_THREADS}")
        placement = place(network, device, int(threads), local_rank, Stopwatch())
        if placement.fallback_reason and placement.survey and placement.survey.detected:
            warnings.warn(f"mpiinfer runs on the CPU: {placement.fallback_reason}", stacklevel=2)
        self._placement: Placement = placement

    @property
    def backend(self) -> str:
        """Either "cuda" or "cpu"."""
        return self._placement.backend.kind

    @property
    def fallback_reason(self) -> str | None:
        """Why device "auto" took the CPU, if it did."""
        return self._placement.fallback_reason

    def classify(self, rows: ArrayLike) -> NDArray[np.int32]:
        """Each row's class index, or -1 where its input or output is not finite."""
        return self._run(rows, "labels")

    def scores(self, rows: ArrayLike) -> NDArray[np.float32]:
        """The outputs, shaped (rows, outputs). A row that is not finite gets NaN throughout."""
        return self._run(rows, "scores")

    def _run(self, rows: ArrayLike, emit: Emit) -> Results:
        backend = self._placement.backend
        network = backend.network
        array = np.asarray(rows)
        if array.dtype.kind not in "biuf":
            raise InputError(f"rows hold {array.dtype} values; pass real numbers")
        if isinstance(rows, np.ma.MaskedArray):  # what lies under a mask is no data
            array = np.where(rows.mask, np.nan, array)
        if array.ndim != 2 or array.shape[1] != network.inputs:
            raise InputError(
                f"rows have shape {array.shape}, but the model takes (rows, {network.inputs})"
            )
        results = empty_results(network, len(array), emit)
        size = _BATCH_VALUES // max(network.inputs, network.outputs)
        for start in range(0, len(array), size):
            batch = as_kernel_rows(array[start : start + size])
            backend.run(backend.hold(batch), 0, len(batch), emit, results[start : start + size])
        return results
