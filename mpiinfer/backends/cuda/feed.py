"""Rows from the host, in chunks, so that copying in, computing and copying out all overlap.

Each of the three has a stream. The bus is only fast from pinned memory, and one core cannot fill
that as fast as the bus drains it. So each of several threads takes a chunk the whole way: it fills
a pinned buffer, queues the chunk on the streams, and sleeps until the results are back.
"""

import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, NamedTuple

import cupy
import cupyx
import numpy as np
from numpy.typing import NDArray

from mpiinfer.backends.base import RunStats
from mpiinfer.devices.discovery import Gpu, claim
from mpiinfer.devices.kernel_cache import compiling
from mpiinfer.rows.arrays import Results
from mpiinfer.support.threads import ThreadPool

# A 50 GB/s bus copies a chunk in 0.7 ms. Python can take as long to queue one, so no smaller.
CHUNK_BYTES = 2**25
_MAX_PINNED_BYTES = 3 * 2**27
_MAX_FILLING = 8  # threads that fill buffers at once
_IN_FLIGHT = 3  # more threads, which sleep while their chunks are on the GPU
_SHORT_TYPES = (np.dtype(np.uint8), np.dtype(np.float16))  # these cross the bus as they are


class FeedRequest(NamedTuple):
    """One chunk of rows to compute."""

    rows: NDArray[Any]  # of any real type and strides
    dtype: np.dtype[Any]  # that the kernel takes them in
    out: Results
    # Given the rows and results on the GPU. It may return the kernel's count of redone rows there.
    launch: Callable[[Any, Any], Any]
    target: Any = None  # an idle array on the GPU, where the rows are to stay


@contextmanager
def restoring_stream() -> Iterator[None]:
    """Restore the current stream. `with stream:` would drop one that was chosen with `use()`."""
    callers = cupy.cuda.get_current_stream()
    try:
        yield
    finally:
        callers.use()


class Feed:
    def __init__(self, gpu: Gpu, buffer_bytes: Sequence[int]) -> None:
        """`buffer_bytes` are the largest sizes of a chunk's pinned buffers: rows, and results."""
        self._gpu = gpu
        self._streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(3)]
        self._queueing = threading.Lock()  # so that a chunk's events time that chunk alone
        threads = min(len(os.sched_getaffinity(0)), _MAX_FILLING) + _IN_FLIGHT
        # CuPy's pool rounds each buffer's size up to a power of two.
        pinned_bytes = sum(1 << (size - 1).bit_length() for size in buffer_bytes)
        self._pool = ThreadPool(min(threads, max(_MAX_PINNED_BYTES // pinned_bytes, 2)))
        weakref.finalize(self, self._pool.dismiss).atexit = False

    def submit(self, request: FeedRequest) -> Future[RunStats]:
        return self._pool.submit(self.run, request)

    def run(self, request: FeedRequest) -> RunStats:
        """Compute in the calling thread. Any number of threads may call it at once."""
        claim(self._gpu)  # the current device is a thread's own
        chunk = _Transfer(request)
        try:
            with self._queueing, restoring_stream():
                chunk.queue(*self._streams)
            return chunk.finish()
        except BaseException:
            for stream in self._streams:  # copies may still be using the chunk's buffers
                stream.synchronize()
            raise


class _Transfer:
    """One chunk's buffers. They must not go back to CuPy's pools until its last copy is done."""

    def __init__(self, request: FeedRequest) -> None:
        self._request = request
        self._pinned_rows = _pinned(request.rows, request.dtype).reshape(len(request.rows), -1)
        self._pinned_results = cupyx.empty_pinned(request.out.shape, request.out.dtype)
        self._pinned_redone: NDArray[np.uint64] | None = None
        self._marks = [*(cupy.cuda.Event() for _ in range(5)), cupy.cuda.Event(block=True)]

    def queue(self, inward: Any, computing: Any, outward: Any) -> None:
        # Each array is made on the stream that first writes it: the pool hands out a block that
        # its stream may still be using.
        request, source, marks = self._request, self._pinned_rows, self._marks
        inward.use()
        rows = cupy.empty(source.shape, request.dtype) if request.target is None else request.target
        sent = rows if source.dtype == request.dtype else cupy.empty(source.shape, source.dtype)
        self._on_gpu = [rows, sent]
        marks[0].record()
        sent.set(source)
        marks[1].record()

        computing.use()
        results = cupy.empty(request.out.shape, request.out.dtype)
        computing.wait_event(marks[1])
        if sent is not rows:
            compiling(cupy.copyto, rows, sent)
        marks[2].record()
        redone = request.launch(rows, results)
        marks[3].record()
        self._on_gpu += [results, redone]

        outward.use()
        outward.wait_event(marks[3])
        marks[4].record()
        results.get(out=self._pinned_results, blocking=False)
        if redone is not None:
            self._pinned_redone = cupyx.empty_pinned(redone.shape, redone.dtype)
            redone.get(out=self._pinned_redone, blocking=False)
        marks[5].record()

    def finish(self) -> RunStats:
        marks = self._marks
        marks[5].synchronize()
        self._request.out[...] = self._pinned_results
        copy_in, compute, copy_out = (
            cupy.cuda.get_elapsed_time(marks[at], marks[at + 1]) / 1000 for at in (0, 2, 4)
        )
        redone = 0 if self._pinned_redone is None else int(self._pinned_redone[0])
        return RunStats(copy_in, compute, copy_out, redone)


def _pinned(rows: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """The rows themselves if the bus can take them as they are, and otherwise a copy."""
    dtype = rows.dtype if rows.dtype in _SHORT_TYPES else dtype
    if rows.dtype == dtype and rows.flags.c_contiguous:
        runtime = cupy.cuda.runtime
        if runtime.pointerGetAttributes(rows.ctypes.data).type == runtime.memoryTypeHost:
            return rows
    copy: NDArray[Any] = cupyx.empty_pinned(rows.shape, dtype)
    with np.errstate(over="ignore"):  # such a value makes its row invalid
        np.copyto(copy, rows, "unsafe")
    return copy
