"""Rows from the host, in chunks, so that copying in, computing and copying out all overlap.

Each of the three has a stream. The bus is only fast from pinned memory, and one core cannot fill
that as fast as the bus drains it, so several threads do. Only the caller's thread talks to CUDA.
"""

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import cupy
import cupyx
import numpy as np
from numpy.typing import NDArray

from mpiinfer.engines.backend import BusySeconds, Results
from mpiinfer.workers import Workers

CHUNK_BYTES = 2**24  # 0.3 ms on a fast bus, which is well above Python's cost for a chunk
_MAX_PINNED_BYTES = 2**28
_MAX_THREADS = 8
_IN_FLIGHT = 3
_SHORT_TYPES = (np.dtype(np.uint8), np.dtype(np.float16))  # these cross the bus as they are


@dataclass(frozen=True)
class Order:
    rows: NDArray[Any]  # of any real type and strides
    out: Results
    chunk_rows: int
    launch: Callable[[Any, Any], None]  # given a chunk's rows and results, both on the card
    kept: Any = None  # an idle array on the card, where the rows are to stay


class Feed:
    def __init__(self) -> None:
        self._streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(3)]
        self._threads = min(len(os.sched_getaffinity(0)), _MAX_THREADS)

    def run(self, order: Order, check: Callable[[], None]) -> BusySeconds:
        """`check` is called between chunks, and may raise."""
        starts = range(0, len(order.rows), order.chunk_rows)
        chunk_bytes = 4 * order.chunk_rows * (order.rows[0].size + order.out[0].size)
        count = min(self._threads + _IN_FLIGHT, max(_MAX_PINNED_BYTES // chunk_bytes, 2))
        busy = BusySeconds()
        is_pinned = _is_pinned(order.rows)
        slots = [_Slot(order, self._streams, start, is_pinned) for start in starts[:count]]
        try:
            if len(starts) == 1:
                slots[0].fill().send().await_results(busy).drain()
            else:
                with Workers(min(self._threads, len(slots))) as pool:
                    _keep_moving(slots, pool, busy, check)
        finally:
            for stream in self._streams:  # after an error, copies may still be using the slots
                stream.synchronize()
        return busy


class _Slot:
    """One chunk's buffers, on the host and on the card."""

    def __init__(self, order: Order, streams: list[Any], start: int, is_pinned: bool) -> None:
        self._order, self._start = order, start
        self._inward, self._computing, self._outward = streams
        self._marks = [cupy.cuda.Event() for _ in range(6)]
        shape = self._part(order.rows).shape
        out = self._part(order.out)
        is_short = order.rows.dtype in _SHORT_TYPES
        dtype = order.rows.dtype if is_short else np.dtype(np.float32)
        self._pinned_rows = None if is_pinned else cupyx.empty_pinned(shape, dtype)
        self._pinned_results = cupyx.empty_pinned(out.shape, out.dtype)
        # CuPy's pool hands out a block that its stream may still be using.
        with self._inward:
            self._rows = cupy.empty(shape, np.float32) if order.kept is None else None
            self._short_rows = cupy.empty(shape, dtype) if is_short else None
        with self._computing:
            self._results = cupy.empty(out.shape, out.dtype)

    def _part(self, array: Any) -> Any:
        return array[self._start : self._start + self._order.chunk_rows]

    def fill(self) -> "_Slot":
        self._source = self._part(self._order.rows)
        if self._pinned_rows is not None:
            staged = self._pinned_rows[: len(self._source)]
            with np.errstate(over="ignore"):  # such a value makes its row invalid
                np.copyto(staged, self._source, "unsafe")
            self._source = staged
        return self

    def send(self) -> "_Slot":
        count, marks = len(self._source), self._marks
        rows = self._part(self._order.kept) if self._rows is None else self._rows[:count]
        rows, results = rows.reshape(count, -1), self._results[:count]
        sent = rows if self._short_rows is None else self._short_rows[:count].reshape(count, -1)
        with self._inward:
            marks[0].record()
            sent.set(self._source.reshape(count, -1))
            marks[1].record()
        with self._computing:
            self._computing.wait_event(marks[1])
            if sent is not rows:
                cupy.copyto(rows, sent)
            marks[2].record()
            self._order.launch(rows, results)
            marks[3].record()
        with self._outward:
            self._outward.wait_event(marks[3])
            marks[4].record()
            results.get(out=self._pinned_results[:count], blocking=False)
            marks[5].record()
        return self

    def await_results(self, busy: BusySeconds) -> "_Slot":
        marks = self._marks
        marks[5].synchronize()
        busy.copy_in += cupy.cuda.get_elapsed_time(marks[0], marks[1]) / 1000
        busy.compute += cupy.cuda.get_elapsed_time(marks[2], marks[3]) / 1000
        busy.copy_out += cupy.cuda.get_elapsed_time(marks[4], marks[5]) / 1000
        return self

    def drain(self) -> None:
        self._part(self._order.out)[...] = self._pinned_results[: len(self._source)]

    def move_on(self, chunks: int) -> "_Slot | None":
        """Hand over this chunk's results, and take up the one that many chunks later, if any."""
        self.drain()
        self._start += chunks * self._order.chunk_rows
        return self.fill() if self._start < len(self._order.rows) else None


def _keep_moving(
    slots: list[_Slot], pool: Workers, busy: BusySeconds, check: Callable[[], None]
) -> None:
    filling: deque[Future[_Slot | None]] = deque(pool.submit(slot.fill) for slot in slots)
    flying: deque[_Slot] = deque()
    while filling or flying:
        if filling and len(flying) < _IN_FLIGHT:
            if slot := filling.popleft().result():
                flying.append(slot.send())
        else:
            check()
            filling.append(pool.submit(flying.popleft().await_results(busy).move_on, len(slots)))


def _is_pinned(rows: NDArray[Any]) -> bool:
    """Whether the bus can take the rows as they are."""
    if rows.dtype not in (np.dtype(np.float32), *_SHORT_TYPES) or not rows.flags.c_contiguous:
        return False
    runtime = cupy.cuda.runtime
    return bool(runtime.pointerGetAttributes(rows.ctypes.data).type == runtime.memoryTypeHost)
