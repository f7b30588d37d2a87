"""A network on one card: copies, launches and event timing."""

import contextlib
import threading
import time
import weakref
from typing import Any, Literal

import cupy
import numpy as np

from mpiinfer.devices.cards import Card, claim
from mpiinfer.engines.backend import Emit, Pass, Results
from mpiinfer.engines.cuda.launchers import FusedLauncher, LayeredLauncher, Work
from mpiinfer.engines.cuda.plan import make_plan
from mpiinfer.engines.cuda.source import THREADS
from mpiinfer.errors import DeviceError
from mpiinfer.network import Floats, Network


class CudaBackend:
    kind: Literal["cpu", "cuda"] = "cuda"

    def __init__(self, network: Network, card: Card) -> None:
        claim(card)
        plan = make_plan(network, card)
        self._launcher = (
            FusedLauncher(network, card, plan) if plan else LayeredLauncher(network, card)
        )
        self.card = card
        self._one_caller = threading.Lock()  # the layered launcher's buffers are shared
        self._unread_checksums = cupy.zeros(THREADS, np.uint64)
        # Queued work may outlive this object, and CuPy's pool would hand its weights out again.
        in_use = (self._launcher, self._unread_checksums)
        weakref.finalize(self, _await_card, cupy.cuda.Device(card.index), in_use).atexit = False
        self.network = network
        self.device = str(card)
        self.kernel = self._launcher.name
        self.full_load = self._launcher.full_load

    def hold(self, rows: Floats) -> Any:
        claim(self.card)
        try:
            held = cupy.empty(rows.shape, np.float32)
        except MemoryError:
            raise DeviceError(
                f"{self.device} has no room for {len(rows):,} rows "
                f"({rows.nbytes / 2**30:.1f} GiB); split the inputs, or use --device cpu"
            ) from None
        held.set(rows)
        cupy.cuda.get_current_stream().synchronize()
        return held

    def run(self, held: Any, first: int, count: int, emit: Emit, out: Results | None) -> Pass:
        claim(self.card)  # the current device is a thread's own
        # With nothing to store, the kernel still needs some array as that argument.
        results = cupy.empty(1, np.int32) if out is None else cupy.empty(out.shape, out.dtype)
        checksums = cupy.zeros(THREADS, np.uint64)
        work = _work(held, first, count, emit, out is not None, results, checksums)
        started, ended = cupy.cuda.Event(), cupy.cuda.Event()
        with self._one_caller:
            started.record()
            self._launcher.launch(held, work)
            ended.record()
            ended.synchronize()
        copy_start = time.perf_counter()
        checksum = int(checksums.get().sum())
        if out is not None:
            results.get(out=out)
        copy_seconds = time.perf_counter() - copy_start
        return Pass(checksum, cupy.cuda.get_elapsed_time(started, ended) / 1000, copy_seconds)

    def enqueue(self, rows: Any, emit: Emit, results: Any) -> None:
        """Queue each row once on the current stream. Both arrays are C-contiguous, on this card."""
        with self._one_caller:
            work = _work(rows, 0, rows.shape[0], emit, True, results, self._unread_checksums)
            self._launcher.launch(rows, work)


def _work(
    rows: Any, first: int, count: int, emit: Emit, store: bool, results: Any, checksums: Any
) -> Work:
    return Work(
        row_count=np.int64(rows.shape[0]),
        first=np.int64(first),
        inferences=np.int64(count),
        want_scores=np.int32(emit == "scores"),
        store=np.int32(store),
        results=results,
        checksums=checksums,
    )


def _await_card(device: Any, _in_use: object) -> None:
    with contextlib.suppress(cupy.cuda.runtime.CUDARuntimeError):  # a failed card runs nothing
        device.synchronize()
