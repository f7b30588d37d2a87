"""A network on one card: copies, launches and event timing."""

import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import Any, Literal

import cupy
import numpy as np
from numpy.typing import NDArray

from mpiinfer.devices.cards import Card, claim
from mpiinfer.engines.backend import BusySeconds, Emit, Pass, Results
from mpiinfer.engines.cuda import feed
from mpiinfer.engines.cuda.launchers import Held, Work, make_launcher
from mpiinfer.engines.cuda.shapes import Shape
from mpiinfer.engines.cuda.source import CHECKSUM_PARTS
from mpiinfer.errors import DeviceError
from mpiinfer.network import Floats, Network, multiply_adds

_CHUNK_MULTIPLY_ADDS = 2**39  # a fraction of a second, after which a job can stop


def toolkit_version() -> tuple[int, ...]:
    """Of the compiler that CuPy found, which need not be the CUDA that it was built with."""
    return tuple(cupy.cuda.nvrtc.getVersion())


class CudaBackend:
    kind: Literal["cpu", "cuda"] = "cuda"
    skipped_so_far = 0

    def __init__(
        self, network: Network, card: Card, precision: str = "fp32", shape: Shape | None = None
    ) -> None:
        """Raises `Unserved` if `precision`, or the benchmark's `shape`, does not suit."""
        claim(card)
        self._launcher = make_launcher(network, card, precision, shape)
        self.card = card
        self._one_caller = threading.Lock()  # the layered launcher's buffers are shared
        self._feed = feed.Feed()
        self._running_tallies = _tallies()
        cupy.cuda.get_current_stream().synchronize()  # other streams will read the weights
        # Queued work may outlive this object, and CuPy's pool would hand its weights out again.
        in_use = (self._launcher, self._running_tallies)
        weakref.finalize(self, _await_card, card, in_use).atexit = False
        self.network = network
        self.precision = precision
        self.device = str(card)
        self.kernel = self._launcher.name
        self.full_load = self._launcher.full_load

    def hold(self, rows: Floats) -> Held:
        claim(self.card)
        kept = self._room_for(rows)
        kept.set(rows)
        return self._settle(kept)

    def compute(self, rows: NDArray[Any], emit: Emit, out: Results) -> BusySeconds:
        claim(self.card)
        return self._feed.run(self._order(rows, emit, out, None), lambda: None)

    def redone_so_far(self) -> int:
        if self.precision == "fp32":
            return 0
        claim(self.card)
        return int(self._running_tallies.get()[CHECKSUM_PARTS])

    def compute_and_hold(
        self, rows: Floats, emit: Emit, out: Results, check: Callable[[], None]
    ) -> tuple[Held, BusySeconds]:
        claim(self.card)
        kept = self._room_for(rows)
        cupy.cuda.get_current_stream().synchronize()  # whatever had that room before is done
        busy = self._feed.run(self._order(rows, emit, out, kept), check)
        return self._settle(kept), busy

    def run(self, held: Held, first: int, count: int, emit: Emit, out: Results | None) -> Pass:
        claim(self.card)  # the current device is a thread's own
        # With nothing to store, the kernel still needs some array as that argument.
        results = cupy.empty(1, np.int32) if out is None else cupy.empty(out.shape, out.dtype)
        tallies = _tallies()
        work = _work(held, first, count, emit, out is not None, results, tallies)
        started, ended = cupy.cuda.Event(), cupy.cuda.Event()
        with self._one_caller:
            started.record()
            self._launcher.launch(held, work)
            ended.record()
            ended.synchronize()
        totals = tallies.get()
        if out is not None:
            results.get(out=out)
        seconds = cupy.cuda.get_elapsed_time(started, ended) / 1000
        return Pass(int(totals[:CHECKSUM_PARTS].sum()), seconds, int(totals[CHECKSUM_PARTS]))

    def enqueue(self, rows: Any, emit: Emit, results: Any) -> None:
        """Queue each row once on the current stream. Both arrays are C-contiguous, on this card."""
        held = Held(rows)
        with self._one_caller:
            work = _work(held, 0, len(rows), emit, True, results, self._running_tallies)
            self._launcher.launch(held, work)

    def _room_for(self, rows: Floats) -> Any:
        try:
            return cupy.empty(rows.shape, np.float32)
        except MemoryError:
            raise DeviceError(
                f"{self.device} has no room for {len(rows):,} rows "
                f"({rows.nbytes / 2**30:.1f} GiB); "
                "split the inputs, run one iteration, or use --device cpu"
            ) from None

    def _settle(self, rows: Any) -> Held:
        held = self._launcher.settle(rows)
        cupy.cuda.get_current_stream().synchronize()
        return held

    def _order(self, rows: NDArray[Any], emit: Emit, out: Results, kept: Any) -> feed.Order:
        size = min(
            feed.CHUNK_BYTES // (4 * max(self.network.inputs, out[0].size)),
            _CHUNK_MULTIPLY_ADDS // max(multiply_adds(self.network), 1),
        )
        size = size // self.full_load * self.full_load or max(size, self._launcher.least_load)
        return feed.Order(
            rows, out, size, lambda chunk, results: self.enqueue(chunk, emit, results), kept
        )


def _tallies() -> Any:
    """The checksum's parts, and then the count of rows redone in fp32."""
    return cupy.zeros(CHECKSUM_PARTS + 1, np.uint64)


def _work(
    held: Held, first: int, count: int, emit: Emit, store: bool, results: Any, tallies: Any
) -> Work:
    return Work(
        row_count=np.int64(len(held.rows)),
        first=np.int64(first),
        inferences=np.int64(count),
        want_scores=np.int32(emit == "scores"),
        store=np.int32(store),
        results=results,
        checksums=tallies,
    )


def _await_card(card: Card, _in_use: object) -> None:
    with contextlib.suppress(cupy.cuda.runtime.CUDARuntimeError):  # a failed card runs nothing
        # CuPy goes back to the thread's device afterwards, which in a new thread would be card 0.
        if not cupy.cuda.driver.ctxGetCurrent():
            claim(card)
        cupy.cuda.Device(card.index).synchronize()
