"""A network on one card: copies, launches and event timing."""

import threading
import time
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
        self._card = card
        self._one_caller = threading.Lock()  # the layered launcher's buffers are shared
        self.network = network
        self.device = str(card)
        self.kernel = self._launcher.name
        self.full_load = self._launcher.full_load

    def hold(self, rows: Floats) -> Any:
        claim(self._card)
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
        claim(self._card)  # the current device is a thread's own
        # With nothing to store, the kernel still needs some array as that argument.
        results = cupy.empty(1, np.int32) if out is None else cupy.empty(out.shape, out.dtype)
        checksums = cupy.zeros(THREADS, np.uint64)
        work = Work(
            row_count=np.int64(held.shape[0]),
            first=np.int64(first),
            inferences=np.int64(count),
            want_scores=np.int32(emit == "scores"),
            store=np.int32(out is not None),
            results=results,
            checksums=checksums,
        )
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
