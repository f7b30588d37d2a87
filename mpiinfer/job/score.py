"""A job of one iteration: score each row once. Its memory does not grow with the rows.

One thread reads and one computes. The main one writes, and is the only one that calls MPI.
"""

import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

import numpy as np

from mpiinfer.backends.base import Backend, RunStats
from mpiinfer.backends.precision import SAMPLE_ROWS, can_lose, measure_loss
from mpiinfer.devices.host import spare_bytes
from mpiinfer.errors import DeviceError, Mismatch
from mpiinfer.job.agreement import check_same_answers
from mpiinfer.job.build_record import Measurement
from mpiinfer.job.handover import Backlog, Pace
from mpiinfer.job.partition import share_of
from mpiinfer.job.setup import Job
from mpiinfer.job.sink import Sink
from mpiinfer.readers.base import ChunkLimits
from mpiinfer.readers.truth import TrueLabels
from mpiinfer.results.base import Batch
from mpiinfer.rows.arrays import (
    Ranges,
    Results,
    ResultSpec,
    as_kernel_rows,
    joined_columns,
    rows_in,
)
from mpiinfer.rows.block import Rows, joined_rows
from mpiinfer.support.threads import Prefetcher, abandon
from mpiinfer.support.timing import Stopwatch

BATCH_BYTES = 2**21
_FIRST_BATCH_SECONDS = 0.05
_MAX_READERS = 6  # threads; each holds a chunk, or a block of text and its cells
_MAX_PENDING = 8  # chunks: about one for each of a GPU's copying threads
_MAX_SAMPLE_VALUES = 2**23  # kept to measure the loss of precision on
_MAX_SPARE_BYTES = 640 * 2**20  # so that a rank stays under 1 GB
_JOIN_SECONDS = 1.0


class Scoring:
    """A rank's share of the rows that are missing from the results, and any that it takes over."""

    def __init__(self, job: Job, missing: Ranges) -> None:
        def better_cut(row: int, share: int) -> int:
            row = job.inputs.cheaper_cut(row, share, job.model.inputs)
            return row + -row % job.model.batch_rows

        self._job, self._read_clock = job, Stopwatch()
        self._share = share_of(missing, job.world.rank, job.world.size, better_cut)
        with job.clock.phase("read"):
            self._truth = job.true_labels(self._share)

    def run(self, backend: Backend, sink: Sink) -> Measurement:
        job, ranges, truth = self._job, self._share, self._truth
        with job.clock.phase("wait"):
            check_same_answers(job.world, backend)
            sink.begin_scoring(backend, rows_in(ranges))
        backlog = Backlog(job.inputs.block_start, job.model.batch_rows)
        scorer = Scorer(job, backend, backlog, rows_in(ranges))
        scorer.measured.seconds_to_barrier = dict(job.clock.seconds)
        spare = min(spare_bytes() // (4 * len(job.world.cores_by_local_rank)), _MAX_SPARE_BYTES)
        limits = ChunkLimits(backend.chunk_rows(job.result), min(job.threads, _MAX_READERS), spare)
        with sink.scoring(backlog):
            while True:
                backlog.begin(ranges, backend.step_rows(limits.rows))
                self._stream(scorer, sink, job.inputs.read(ranges, limits), truth)
                if not (ranges := sink.more_rows(self._pace(backlog))):
                    break
                truth = job.true_labels(ranges)
        scorer.sum_up()
        job.clock.add(self._read_clock.seconds)
        job.clock.add(scorer.clock.seconds)
        return scorer.measured

    def _stream(
        self, scorer: "Scorer", sink: Sink, chunks: Iterator[Rows], truth: TrueLabels | None
    ) -> None:
        reading = Prefetcher(self._timed_reads(chunks))
        computing = Prefetcher(scorer.batches(reading, truth))
        try:
            sink.put_all(computing)
        finally:
            for thread in (reading, computing):
                thread.stop()
            for thread in (reading, computing):
                thread.join(_JOIN_SECONDS)
        scorer.measured.stalled_seconds["read"] += reading.seconds_awaited
        scorer.measured.stalled_seconds["write"] += computing.seconds_blocked

    def _timed_reads(self, chunks: Iterator[Rows]) -> Generator[Rows, None, None]:
        while True:
            with self._read_clock.phase("read"):
                found = next(chunks, None)
            if found is None:
                return
            yield found

    def _pace(self, backlog: Backlog) -> Pace | None:
        if not backlog.claimed_rows:
            return None
        return Pace(
            backlog.seconds_a_row(), self._read_clock.seconds["read"] / backlog.claimed_rows
        )


@dataclass
class _Pending:
    """A chunk on the device. Its results are complete once all its futures are done."""

    batch: Batch
    sample: slice  # the rows that are computed again, to verify them
    sample_again: Results
    timed: list[Future[RunStats]]
    checks: list[Future[RunStats]] = field(default_factory=list)

    def is_done(self) -> bool:
        return all(future.done() for future in self.timed + self.checks)


class Scorer:
    """The computing thread's work: compute each chunk, verify a sample, and batch the results."""

    def __init__(self, job: Job, backend: Backend, backlog: Backlog, share: int) -> None:
        self._job, self._backend, self._backlog, self._share = job, backend, backlog, share
        self._truth: TrueLabels | None = None
        self._random = np.random.default_rng(job.world.rank)
        self._rows_seen = 0
        self._loss_sample: list[Rows] = []
        self._check_stats, self._seconds_awaited = RunStats(), 0.0
        self.clock, self.measured = Stopwatch(), Measurement(0)
        self.measured.is_verified = backend.repeats_exactly or bool(job.config.verify)

    def batches(
        self, chunks: Iterable[Rows], truth: TrueLabels | None
    ) -> Generator[Batch, None, None]:
        """Join adjoining chunks' results until they are large enough, or old enough, to write."""
        waiting: list[Batch] = []
        size, last_sent, self._truth = 0, 0.0, truth
        with closing(self._computed(chunks)) as finished:
            for chunk in finished:
                batch = chunk.batch
                if waiting and batch.start != waiting[-1].start + len(waiting[-1].results):
                    yield _joined(waiting)
                    waiting, size = [], 0
                waiting.append(batch)
                size += self._job.result.bytes_of(batch.results)
                size += sum(each.nbytes for each in (chunk.sample_again, *batch.kept))
                now = self.clock.elapsed()
                if size >= BATCH_BYTES or now - last_sent >= _batch_seconds(now):
                    yield _joined(waiting)
                    waiting, size, last_sent = [], 0, now
        if waiting:
            yield _joined(waiting)
        self.measured.seconds_from_barrier = self.clock.elapsed() + self._backend.seconds_ahead

    def _computed(self, chunks: Iterable[Rows]) -> Generator[_Pending, None, None]:
        """Yield verified chunks in order. Later ones are submitted first, so a GPU stays busy."""
        pending: deque[_Pending] = deque()
        try:
            for whole in self._in_steps(chunks):
                if not len(chunk := whole[: self._backlog.claim(whole.start, len(whole))]):
                    break
                pending.append(self._submit(chunk))
                self._submit_checks(pending[-1], chunk)
                while pending and (pending[0].is_done() or len(pending) > _MAX_PENDING):
                    yield self._finish(pending[0])
                    pending.popleft()
            for each in pending:
                yield self._finish(each)
        finally:
            abandon([future for each in pending for future in each.timed + each.checks])

    def _in_steps(self, chunks: Iterable[Rows]) -> Iterator[Rows]:
        for rest in chunks:
            while (count := self._backend.step_rows(len(rest))) < len(rest):
                yield rest[:count]
                rest = rest[count:]
            yield rest

    def _submit(self, chunk: Rows) -> _Pending:
        count, wanted = len(chunk), self._job.result
        results, sample = wanted.empty(count), self._pick_sample(count)
        with self._reporting_no_memory(count):
            timed = self._backend.submit(chunk, wanted, results)
        return _Pending(Batch(0, results, []), sample, np.empty_like(results[sample]), timed)

    def _submit_checks(self, pending: _Pending, chunk: Rows) -> None:
        def submit(rows: Rows, wanted: ResultSpec, out: Results) -> None:
            pending.checks += self._backend.submit(rows, wanted, out)

        with self.clock.phase("verify"):
            if len(sample := chunk[pending.sample]):
                if not sample.is_typed:
                    sample = Rows.of(as_kernel_rows(sample.array, self._backend.dtype))
                submit(sample, self._job.result, pending.sample_again)
            pending.batch = self._job.make_batch(chunk, pending.batch.results, self._truth, submit)
            if can_lose(self._backend):
                self._add_to_loss_sample(chunk)
            self.measured.count_unknown(self._job.model, chunk)
            self._rows_seen += len(chunk)

    def _finish(self, pending: _Pending) -> _Pending:
        """Wait for a chunk's results, and verify its sample."""
        began, results, world = time.perf_counter(), pending.batch.results, self._job.world
        with self._reporting_no_memory(len(results)):
            self.measured.stats = sum((f.result() for f in pending.timed), self.measured.stats)
            self._check_stats = sum((f.result() for f in pending.checks), self._check_stats)
        self._seconds_awaited += time.perf_counter() - began
        with self.clock.phase("verify"):
            is_same = self._backend.are_same(pending.sample_again, results[pending.sample])
        if not is_same:
            others = "" if self._backend.repeats_exactly else ", and that the model is not random"
            error = Mismatch(
                f"checksum mismatch on {world.host}, {self._backend.device} (rank {world.rank}): "
                "rows that were computed again gave other results, so none of that rank's are "
                f"kept; check that device{others}"
            )
            error.ranges = self._backlog.ranges
            raise error
        self.measured.verified_inferences += len(pending.sample_again)
        return pending

    @contextmanager
    def _reporting_no_memory(self, rows: int) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise DeviceError(
                f"{self._backend.device} has no room for {rows:,} rows at a time; "
                "free some of its memory, or use another device"
            ) from None

    def sum_up(self) -> None:
        measured, stats, checks = self.measured, self.measured.stats, self._check_stats
        measured.inferences, measured.given_rows = self._rows_seen, self._backlog.given_rows
        # A GPU ran the checks in the background, where the clock did not see them. The rest of the
        # time spent waiting for it, beyond its own work, went to copying on the host.
        if self._backend.is_asynchronous:
            checking = max(checks.copy_in, checks.compute, checks.copy_out)
            self.clock.add({"verify": checking})
            stats = stats.with_host_copying(self._seconds_awaited - checking)
        self.clock.add(stats.by_phase("inference"))
        if self._loss_sample:
            with self.clock.phase("verify"):
                rows = joined_rows(self._loss_sample)
                measured.precision_loss = measure_loss(self._backend, rows, self._job.result)

    def _pick_sample(self, count: int) -> slice:
        if not self.measured.is_verified:
            return slice(0)
        size = self._backend.rows_to_verify(self._rows_seen, count)
        if size >= count or self._job.config.verify == "all":
            return slice(None)
        start = int(self._random.integers(count - size + 1))
        start -= start % self._job.model.batch_rows
        return slice(start, start + size)

    def _add_to_loss_sample(self, rows: Rows) -> None:
        """Each chunk gives rows in proportion to its size."""
        share, seen = self._share, self._rows_seen
        if seen >= share:
            return
        total = min(SAMPLE_ROWS, share, max(1, _MAX_SAMPLE_VALUES // self._job.model.inputs))
        if count := total * min(seen + len(rows), share) // share - total * seen // share:
            chosen = self._random.choice(len(rows), count, replace=False)
            picked = rows[np.sort(chosen)]
            if not picked.is_typed:
                picked = Rows.of(as_kernel_rows(picked.array, self._job.inputs.dtype))
            self._loss_sample.append(picked)


def _joined(parts: list[Batch]) -> Batch:
    if len(parts) == 1:
        return parts[0]
    starts, results, kept, labels = zip(*parts, strict=True)
    joined_labels = tuple(map(np.concatenate, zip(*labels, strict=True)))
    return Batch(starts[0], np.concatenate(results), joined_columns(kept), joined_labels)


def _batch_seconds(elapsed: float) -> float:
    """How much work a kill can lose. It grows, so that the journal of a long job stays short."""
    return max(_FIRST_BATCH_SECONDS, min(elapsed / 4, 1.0), min(elapsed / 200, 60.0))
