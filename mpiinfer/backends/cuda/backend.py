"""A network on one GPU: copies, launches and event timing."""

import contextlib
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from mpiinfer.backends.base import NetworkBackend, RunStats, Unsupported
from mpiinfer.backends.cuda import feed
from mpiinfer.backends.cuda.arrays import predict_on_gpu
from mpiinfer.backends.cuda.feed import FeedRequest
from mpiinfer.backends.cuda.launchers import FusedLauncher, Launcher, Resident, TensorLauncher, Work
from mpiinfer.backends.cuda.layered import LayeredLauncher, RoundedLayeredLauncher
from mpiinfer.backends.cuda.plan import SHAPES, Shape, make_plan
from mpiinfer.backends.cuda.source import CHECKSUM_PARTS
from mpiinfer.backends.cuda.tensor_plan import plan_or_cublas
from mpiinfer.config import ON_TENSOR_CORES
from mpiinfer.devices import kernel_cache
from mpiinfer.devices.discovery import Gpu, claim
from mpiinfer.errors import DeviceError
from mpiinfer.model.network import Floats, Network
from mpiinfer.rows.arrays import LABELS, Results, ResultSpec, as_kernel_rows
from mpiinfer.rows.block import Rows
from mpiinfer.support.threads import abandon

_CHUNK_MULTIPLY_ADDS = 2**39  # a fraction of a second, after which a job can stop


class CudaBackend(NetworkBackend):
    gpu: Gpu
    is_asynchronous = True

    def __init__(
        self,
        network: Network,
        gpu: Gpu,
        precision: str | None = None,
        shape: Shape | None = None,
        may_fuse: bool = True,
    ) -> None:
        """Raises `Unsupported` if `precision`, or the benchmark's `shape`, does not suit."""
        claim(gpu)
        precision = precision or network.precision
        self._launcher = _make_launcher(network, gpu, precision, shape, may_fuse)
        super().__init__(network, self._launcher.name, gpu)
        self.precision, self.full_load = precision, self._launcher.full_load
        self.chunk_bytes, self.chunk_multiply_adds = feed.CHUNK_BYTES, _CHUNK_MULTIPLY_ADDS
        self._one_caller = threading.Lock()  # the layered launcher's buffers are shared
        rows_bytes = self.dtype.itemsize * self._request_rows(LABELS) * network.inputs
        results_bytes = self._request_rows(self.scores) * self.scores.row_bytes
        self._feed = feed.Feed(gpu, [rows_bytes, results_bytes])
        self._unread_tallies = _tallies()
        cupy.cuda.get_current_stream().synchronize()  # other streams will read the weights
        # Queued work may outlive this object, and CuPy's pool would hand its weights out again.
        in_use = (self._launcher, self._unread_tallies)
        weakref.finalize(self, _await_gpu, gpu, in_use).atexit = False

    def upload(self, rows: Rows) -> Resident:
        claim(self.gpu)
        target = self._room_for(rows.array)
        target.set(as_kernel_rows(rows.array, self.dtype))
        return self._make_resident(target)

    def predict(self, rows: Rows, wanted: ResultSpec, out: Results) -> RunStats:
        return self._run_requests(self._requests(rows.array, wanted, out), lambda: None)

    def submit(self, rows: Rows, wanted: ResultSpec, out: Results) -> list[Future[RunStats]]:
        return list(map(self._feed.submit, self._requests(rows.array, wanted, out)))

    def upload_and_predict(
        self, rows: Rows, wanted: ResultSpec, out: Results, check: Callable[[], None]
    ) -> tuple[Resident, RunStats]:
        began = time.perf_counter()
        claim(self.gpu)
        target = self._room_for(rows.array)
        cupy.cuda.get_current_stream().synchronize()  # whatever had that room before is done
        stats = self._run_requests(self._requests(rows.array, wanted, out, target), check)
        return self._make_resident(target), stats.with_host_copying(time.perf_counter() - began)

    def run_resident(
        self, resident: Resident, first: int, count: int, wanted: ResultSpec, out: Results | None
    ) -> RunStats:
        claim(self.gpu)  # the current device is a thread's own
        # With nothing to store, the kernel still needs some array as that argument.
        results = cupy.empty(1, np.int32) if out is None else cupy.empty(out.shape, out.dtype)
        tallies = _tallies()
        work = _work(resident, first, count, wanted, out is not None, results, tallies)
        started, ended = cupy.cuda.Event(), cupy.cuda.Event(block=True)
        with self._one_caller:
            started.record()
            self._launcher.launch(resident, work)
            ended.record()
            ended.synchronize()
        totals = tallies.get()
        if out is not None:
            results.get(out=out)
        seconds = cupy.cuda.get_elapsed_time(started, ended) / 1000
        checksum, redone = int(totals[:CHECKSUM_PARTS].sum()), int(totals[CHECKSUM_PARTS])
        return RunStats(compute=seconds, redone=redone, checksum=checksum)

    def predict_on_gpu(self, rows: Any, wanted: ResultSpec, out: Any) -> Any:
        return predict_on_gpu(self.network, self.gpu, self._enqueue, rows, wanted, out)

    @property
    def cache_problem(self) -> str | None:
        return kernel_cache.problem

    def _enqueue(
        self, wanted: ResultSpec, rows: Any, results: Any, count_redone: bool = False
    ) -> Any:
        """Queue each row once on the current stream. Both arrays are C-contiguous, on this GPU.

        With `count_redone`, returns the array on the GPU that will hold the count of redone rows.
        """
        resident, tallies = Resident(rows), _tallies() if count_redone else self._unread_tallies
        work = _work(resident, 0, len(rows), wanted, True, results, tallies)
        with self._one_caller:
            self._launcher.launch(resident, work)
        return tallies[CHECKSUM_PARTS:] if count_redone else None

    def _room_for(self, rows: Floats) -> Any:
        try:
            return cupy.empty(rows.shape, self.dtype)
        except MemoryError:
            raise DeviceError(
                f"{self.device} has no room for {len(rows):,} rows "
                f"({rows.size * self.dtype.itemsize / 2**30:.1f} GiB); "
                "split the inputs, run one iteration, or use --device cpu"
            ) from None

    def _make_resident(self, rows: Any) -> Resident:
        resident = self._launcher.make_resident(rows)
        cupy.cuda.get_current_stream().synchronize()
        return resident

    def _request_rows(self, wanted: ResultSpec) -> int:
        return max(self.chunk_rows(wanted), self._launcher.least_load)

    def _requests(
        self, rows: NDArray[Any], wanted: ResultSpec, out: Results, target: Any = None
    ) -> list[FeedRequest]:
        size = self._request_rows(wanted)
        launch = partial(self._enqueue, wanted, count_redone=self.precision in ON_TENSOR_CORES)
        parts = (slice(start, start + size) for start in range(0, len(rows), size))
        return [
            FeedRequest(rows[p], self.dtype, out[p], launch, None if target is None else target[p])
            for p in parts
        ]

    def _run_requests(self, requests: list[FeedRequest], check: Callable[[], None]) -> RunStats:
        if len(requests) == 1:
            return self._feed.run(requests[0])
        total, futures = RunStats(), []
        try:
            for request in requests:
                futures.append(self._feed.submit(request))
            for future in futures:
                check()
                total += future.result()
        finally:
            abandon(futures)  # after an error, no thread may go on writing to the caller's array
        return total


def _make_launcher(
    network: Network, gpu: Gpu, precision: str, shape: Shape | None, may_fuse: bool
) -> Launcher:
    if precision in ON_TENSOR_CORES:
        if tensor_plan := plan_or_cublas(network, precision, gpu, shape):
            return TensorLauncher(network, gpu, tensor_plan)
        return RoundedLayeredLauncher(network, gpu, precision)
    if may_fuse and (plan := make_plan(network, gpu, (shape,) if shape else SHAPES)):
        return FusedLauncher(network, gpu, plan)
    if shape:
        raise Unsupported(f"the network does not fit {shape}")
    return LayeredLauncher(network, gpu)


def _tallies() -> Any:
    """The checksum's parts, and then the count of rows redone in fp32."""
    return cupy.zeros(CHECKSUM_PARTS + 1, np.uint64)


def _work(
    resident: Resident,
    first: int,
    count: int,
    wanted: ResultSpec,
    store: bool,
    results: Any,
    tallies: Any,
) -> Work:
    return Work(
        row_count=np.int64(len(resident.rows)),
        first=np.int64(first),
        inferences=np.int64(count),
        want_scores=np.int32(not wanted.is_label),
        store=np.int32(store),
        results=results,
        checksums=tallies,
    )


def _await_gpu(gpu: Gpu, _in_use: object) -> None:
    with contextlib.suppress(cupy.cuda.runtime.CUDARuntimeError):  # a failed GPU runs nothing
        # CuPy goes back to the thread's device afterwards, which in a new thread would be GPU 0.
        if not cupy.cuda.driver.ctxGetCurrent():
            claim(gpu)
        cupy.cuda.Device(gpu.index).synchronize()
