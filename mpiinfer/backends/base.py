"""The interface of a backend. Only `predict` is required; the rest has plain defaults."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from operator import add
from typing import Any, NamedTuple

from mpiinfer.backends.checksum import MODULUS, checksum_of
from mpiinfer.config import MAX_NAMED_ROWS
from mpiinfer.devices.discovery import Gpu
from mpiinfer.errors import DeviceError, InputError, describe
from mpiinfer.model.base import Model
from mpiinfer.model.network import Network, dense_steps, float_type
from mpiinfer.rows.arrays import Results, ResultSpec, as_kernel_rows, scores_of
from mpiinfer.rows.block import Rows
from mpiinfer.support.formatting import plural
from mpiinfer.support.timing import Phase, Seconds, Stopwatch

_VERIFY_ONE_IN, _VERIFY_FIRST_ROWS = 64, 4096
_CHUNK_BYTES, _MAX_CHUNK_BYTES = 2**24, 2**25  # for each thread, and in all
_CHUNK_MULTIPLY_ADDS = 2**32  # about a tenth of a second for a thread
SLICE_SECONDS, _MAX_GROWTH = 0.2, 32


class Unsupported(Exception):
    """Why a kernel cannot run this network on this device."""


class Request(NamedTuple):
    """What a rank asks a backend for."""

    model: Model  # held in the type that `precision` computes with
    gpu: Gpu | None  # already claimed; None asks for the CPU
    precision: str
    threads: int
    clock: Stopwatch


@dataclass(frozen=True)
class RunStats:
    """What some inferences took. A GPU's three kinds of seconds overlap."""

    copy_in: float = 0.0
    compute: float = 0.0
    copy_out: float = 0.0
    redone: int = 0  # inferences that 16 bits could not hold, and fp32 answered
    skipped: int = 0  # multiplications by zero that were left out
    checksum: int = 0  # from `run_resident` only

    def __add__(self, other: "RunStats") -> "RunStats":
        return RunStats(*map(add, vars(self).values(), vars(other).values()))

    def by_phase(self, computing: Phase) -> Seconds:
        return {"copy_in": self.copy_in, computing: self.compute, "copy_out": self.copy_out}

    def with_host_copying(self, waited: float) -> "RunStats":
        """Count any wait that the device's own work does not explain as copying in."""
        return replace(self, copy_in=max(self.copy_in, waited - self.compute - self.copy_out))


def batch_rows_to_verify(batch_size: int, seen: int, count: int) -> int:
    """`Backend.rows_to_verify` in whole batches. The first batch is among them."""
    period = _VERIFY_ONE_IN * batch_size
    return batch_size * (-seen // period - -(seen + count) // period)


class Backend(ABC):
    """A model on one device.

    A row that is invalid, or gives NaN or an infinity, gets the label -1, and NaN for every score.
    """

    is_asynchronous = False  # whether `submit` returns before the work is done
    # Whether a row's result is the same bits in any call. Only then does a job check that unasked.
    repeats_exactly = True

    # Set while it is opened.
    startup_digest = 0  # of its answers in the start-up check
    fallback_reason: str | None = None  # why it is on the CPU, if a GPU was wanted
    precision_reason: str | None = None  # why it does not compute in the one asked for
    kernel_reason: str | None = None  # how a faster kernel failed, if this one took its place
    split_batches = 0  # batches on which the model raised, and then worked in smaller parts
    split_reason: str | None = None
    seconds_ahead = 0.0  # in which `learn_outputs` computed results that were then used

    def __init__(self, model: Model, kernel: str, gpu: Gpu | None = None, threads: int = 1) -> None:
        """`kernel` is its name in the report."""
        self.model, self.kernel, self.gpu = model, kernel, gpu
        self.rejections: dict[int, str] = {}  # the first rows that it would not take, and why
        self.kind = "cuda" if gpu else "cpu"  # of device, as records and `Engine.backend` name it
        self.device = str(gpu) if gpu else f"CPU, {threads} {plural(threads, 'thread')}"
        self.precision = model.precision
        self.dtype = float_type(model.precision)  # that rows are converted to
        self.scores = scores_of(model)
        self.versions: dict[str, str] = {}  # of the libraries that it computes with
        self.full_load = 64 * threads  # the fewest inferences that keep the whole device busy
        self.chunk_bytes = min(_CHUNK_BYTES * threads, _MAX_CHUNK_BYTES)
        self.chunk_multiply_adds = _CHUNK_MULTIPLY_ADDS * threads

    @abstractmethod
    def predict(self, rows: Rows, wanted: ResultSpec, out: Results) -> RunStats:
        """Fill `out` for at least one row on the host."""

    def submit(self, rows: Rows, wanted: ResultSpec, out: Results) -> list[Future[RunStats]]:
        """As `predict`, but it need not wait: `out` is complete once all the futures are done."""
        done: Future[RunStats] = Future()
        done.set_result(self.predict(rows, wanted, out))
        return [done]

    def reject(self, row: int, reason: str) -> None:
        if len(self.rejections) < MAX_NAMED_ROWS or row < max(self.rejections):
            self.rejections = dict(
                sorted((self.rejections | {row: reason}).items())[:MAX_NAMED_ROWS]
            )

    def learn_outputs(self, first_rows: Iterable[Rows]) -> Model:
        """For a model that `takes_columns`: itself with its outputs, for all ranks to `adopt`."""
        raise NotImplementedError

    def adopt(self, model: Model) -> None:
        self.model, self.scores = model, scores_of(model)

    def predict_directly(self, rows: Any, wanted: ResultSpec, out: Any) -> Any:
        """For `Engine`: the results, if it can take these unchecked NumPy arrays as they are."""
        return None

    def predict_on_gpu(self, rows: Any, wanted: ResultSpec, out: Any) -> Any:
        """For `Engine`: take a caller's GPU array, and return the results as another."""
        remedy = "copy them to the host"
        if self.gpu:
            raise InputError(f"rows are on a GPU, but {self.kernel} cannot read them; {remedy}")
        remedy += ", or make an engine with device='gpu'"
        raise InputError(f"rows are on a GPU, but this engine runs on the CPU; {remedy}")

    def upload(self, rows: Rows) -> Any:
        """Put at least one row where `run_resident` reads it."""
        return rows if rows.is_typed else Rows.of(as_kernel_rows(rows.array, self.dtype))

    def upload_and_predict(
        self, rows: Rows, wanted: ResultSpec, out: Results, check: Callable[[], None]
    ) -> tuple[Any, RunStats]:
        """Do both in one go. `check` is called between chunks, and may raise."""
        stats = RunStats()
        for start, count in self.slices(len(rows)):
            check()
            stats += self.predict(rows[start : start + count], wanted, out[start : start + count])
        return self.upload(rows), stats

    def run_resident(
        self, resident: Any, first: int, count: int, wanted: ResultSpec, out: Results | None
    ) -> RunStats:
        """Compute `count` inferences and their checksum, going round the rows from `first`."""
        stats, done, most = RunStats(), 0, self.chunk_rows(wanted)
        while done < count:
            row = (first + done) % len(resident)
            rows = resident[row : row + min(count - done, most)]
            results = wanted.empty(len(rows))
            stats += self.predict(rows, wanted, results)
            if self.repeats_exactly:
                stats += RunStats(checksum=checksum_of(results, row))
            if out is not None:
                out[done : done + len(rows)] = results
            done += len(rows)
        return replace(stats, checksum=stats.checksum % MODULUS)

    def slices(self, total: int, seconds: float = SLICE_SECONDS) -> Iterator[tuple[int, int]]:
        """Yield (start, count) in whole loads that take about `seconds`, so that a job can stop."""
        start, loads = 0, 1
        while start < total:
            count = min(loads * self.full_load, total - start)
            began = time.perf_counter()
            yield start, count
            growth = seconds / max(time.perf_counter() - began, seconds / _MAX_GROWTH)
            loads = max(1, int(count / self.full_load * growth))
            start += count

    def chunk_rows(self, wanted: ResultSpec) -> int:
        """How many rows to give it at once: whole loads, small and quick enough to stop after."""
        model, load = self.model, self.full_load
        row_bytes = max(self.dtype.itemsize * model.inputs, wanted.row_bytes)
        row_work = max(model.multiply_adds, 1)
        rows = min(self.chunk_bytes // row_bytes, self.chunk_multiply_adds // row_work)
        return rows // load * load or max(rows, 1)

    def step_rows(self, chunk_rows: int) -> int:
        """How many of a chunk's rows to give it next, if a whole one may take long."""
        return chunk_rows

    def are_same(self, results: Results, others: Results) -> bool:
        """Whether two computations of the same rows agree as well as this backend promises."""
        return results.tobytes() == others.tobytes()

    def rows_to_verify(self, seen: int, count: int) -> int:
        """How many of the next `count` rows to compute a second time, after `seen` others."""
        return max(-(-count // _VERIFY_ONE_IN), _VERIFY_FIRST_ROWS - seen)

    @property
    def cache_problem(self) -> str | None:
        """Why it has to compile anew in every run, if it does."""
        return None


class NetworkBackend(Backend):
    """One that runs a dense network. The start-up check compares it with float64."""

    def __init__(
        self, network: Network, kernel: str, gpu: Gpu | None = None, threads: int = 1
    ) -> None:
        super().__init__(network, kernel, gpu, threads)
        self.network = network


def require_a_dense_step(network: Network, precision: str) -> None:
    if not dense_steps(network):
        raise Unsupported(f"the network has no dense layer for {precision} to speed up")


def describe_precision_failure(precision: str, error: Exception) -> str:
    """Why a rank computes in fp32 instead. Whether the device itself is sound, fp32 will show."""
    if isinstance(error, Unsupported):
        return str(error)
    if isinstance(error, DeviceError):
        return f"this model may not suit {precision}: {error}"
    return f"the {precision} kernel failed: {describe(error)}"


def describe_failure(gpu: Gpu, error: Exception) -> str:
    return str(error) if isinstance(error, DeviceError) else f"{gpu} failed: {describe(error)}"


def describe_slower_kernel(kernel: str, reason: str) -> str:
    return f"through {kernel.partition(',')[0]}, which is slower: {reason}"
