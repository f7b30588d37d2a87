"""On a chunk of rows at a time: compute them, compute a sample again, and batch the results."""

import time
from collections.abc import Generator, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mpiinfer.data.shard import Chunk, joined_columns
from mpiinfer.data.writers import Batch
from mpiinfer.engines.backend import Results, as_kernel_rows, empty_results
from mpiinfer.engines.precision import SAMPLE_ROWS, gap_from_fp32
from mpiinfer.errors import DeviceError
from mpiinfer.job.delivery import Judgement
from mpiinfer.job.task import Outcome, Task
from mpiinfer.network import Floats
from mpiinfer.stopwatch import Stopwatch

BATCH_BYTES = 2**21
FIRST_BATCH_SECONDS = 0.05
_ONE_IN = 64  # of the rows, after the first ones, are computed again
_FIRST_ROWS = 4096
_MAX_GAP_VALUES = 2**23

Judged = tuple[Batch, Judgement | None]


class Mismatch(DeviceError):
    """A device gave two answers for one row, so none of that rank's results can be trusted."""

    rank: int


class _Scored(NamedTuple):
    results: Results
    kept: list[Any]
    judgement: Judgement | None
    sample: Floats
    sampled_results: Results


class Scorer:
    def __init__(self, task: Task, rows: int) -> None:
        """`rows` is the count that this rank will be given."""
        self._task, self._rows, self._seen = task, rows, 0
        self._random = np.random.default_rng(task.world.rank)
        self._gap_rows: list[Floats] = []
        self.clock, self.outcome = Stopwatch(), Outcome()

    def batches(self, chunks: Iterable[tuple[int, Chunk]]) -> Generator[Judged, None, None]:
        waiting: list[_Scored] = []
        first = stop = size = 0
        last_sent = 0.0
        for start, chunk in chunks:
            if waiting and start != stop:
                yield self._batch(first, waiting)
                waiting = []
            if not waiting:
                first, size = start, 0
            waiting.append(scored := self._score(start, chunk))
            stop = start + len(chunk.rows)
            size += sum(each.nbytes for each in (scored.results, scored.sample, *scored.kept))
            now = self.clock.elapsed()
            if size >= BATCH_BYTES or now - last_sent >= _batch_seconds(now):
                yield self._batch(first, waiting)
                waiting, last_sent = [], now
        if waiting:
            yield self._batch(first, waiting)
        self.outcome.seconds_from_barrier = self.clock.elapsed()
        if self._gap_rows:
            with self.clock.phase("verify"):
                rows = np.concatenate(self._gap_rows)
                self.outcome.gap = gap_from_fp32(self._task.backend, rows, self._task.emit)

    def _score(self, start: int, chunk: Chunk) -> _Scored:
        task, backend, rows = self._task, self._task.backend, chunk.rows
        results = empty_results(backend.network, len(rows), task.emit)
        began, redone = time.perf_counter(), backend.redone_so_far()
        skipped = backend.skipped_so_far
        try:
            busy = backend.compute(rows, task.emit, results)
        except MemoryError:
            raise DeviceError(
                f"{backend.device} has no room for {len(rows):,} rows at a time; "
                "free some of its memory, or use another device"
            ) from None
        self.outcome.redone += backend.redone_so_far() - redone
        self.outcome.skipped += backend.skipped_so_far - skipped
        self.clock.seconds["inference"] += busy.compute
        if backend.kind == "cuda":
            busy.count_copies(self.clock.seconds, time.perf_counter() - began)
        with self.clock.phase("verify"):
            sample = self._sample(len(rows))
            if backend.precision != "fp32":
                self._keep_for_gap(rows)
            self._seen += len(rows)
            return _Scored(
                results,
                task.kept(chunk),
                task.judgement(start, chunk, results),
                np.array(as_kernel_rows(rows[sample])),  # a view would keep the whole chunk
                results[sample],
            )

    def _sample(self, count: int) -> slice:
        size = max(-(-count // _ONE_IN), _FIRST_ROWS - self._seen)
        if size >= count or self._task.options.verify == "all":
            return slice(None)
        start = int(self._random.integers(count - size + 1))
        return slice(start, start + size)

    def _keep_for_gap(self, rows: NDArray[Any]) -> None:
        """Each chunk gives its part of the sample."""
        total = min(SAMPLE_ROWS, self._rows, max(1, _MAX_GAP_VALUES // rows.shape[1]))
        before, after = (total * n // self._rows for n in (self._seen, self._seen + len(rows)))
        if after > before:
            chosen = self._random.choice(len(rows), after - before, replace=False)
            self._gap_rows.append(as_kernel_rows(rows[np.sort(chosen)]))

    def _batch(self, start: int, parts: list[_Scored]) -> Judged:
        results, kept, judgements, samples, sampled_results = zip(*parts, strict=True)
        with self.clock.phase("verify"):
            self._verify(np.concatenate(samples), np.concatenate(sampled_results))
        judgement = judgements[0] and tuple(map(np.concatenate, zip(*judgements, strict=True)))
        joined = results[0] if len(parts) == 1 else np.concatenate(results)
        return Batch(start, joined, joined_columns(kept)), judgement

    def _verify(self, rows: Floats, timed: Results) -> None:
        backend, world = self._task.backend, self._task.world
        again = np.empty_like(timed)
        backend.compute(rows, self._task.emit, again)
        if again.tobytes() != timed.tobytes():
            error = Mismatch(
                f"checksum mismatch on {world.host}, {backend.device} (rank {world.rank}): rows "
                "that were computed again gave other results, so none of that rank's are kept; "
                "check that device"
            )
            error.rank = world.rank
            raise error
        self.outcome.verified_inferences += len(rows)


def _batch_seconds(elapsed: float) -> float:
    """What a kill can lose. It grows, so that the journal of a long job stays short."""
    return max(FIRST_BATCH_SECONDS, min(elapsed / 4, 1.0), min(elapsed / 200, 60.0))
