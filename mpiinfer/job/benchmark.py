"""A job of iterations, repeats or seconds. The rows stay on the device, so only computing is timed.

An untimed pass gives each row's result. Every timed pass must then match their checksum.
"""

import math
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from mpiinfer.backends.base import SLICE_SECONDS, Backend, RunStats
from mpiinfer.backends.checksum import MODULUS, expected_checksum
from mpiinfer.backends.precision import can_lose, measure_loss
from mpiinfer.devices.host import memory_bytes
from mpiinfer.errors import DeviceError, InputError
from mpiinfer.job.agreement import check_same_answers
from mpiinfer.job.build_record import Measurement
from mpiinfer.job.calibration import calibrate, iterations_to_hold, trial_share
from mpiinfer.job.partition import MAX_INFERENCES, Share, even_shares
from mpiinfer.job.rate_log import RateLog
from mpiinfer.job.setup import Job
from mpiinfer.job.sink import Sink
from mpiinfer.model.network import Floats, float_type
from mpiinfer.mpi.world import MESSAGE_BYTES
from mpiinfer.rows.arrays import Results, spans
from mpiinfer.rows.block import Rows
from mpiinfer.support.console import Progress

_POLL_SECONDS = 0.001
_LEAST_SLICES = 50  # before a deadline, which the last one overshoots
_PROGRESS_SECONDS_PER_RANK = 0.002  # between a rank's messages: the root gets about 500 a second


class _TimedPass(NamedTuple):
    inferences: int
    stats: RunStats
    seconds: float  # from the barrier
    wait_seconds: float  # for the slowest rank, afterwards


class Benchmark:
    """A rank's share of all the iterations."""

    def __init__(self, job: Job) -> None:
        self._job, self._log = job, RateLog()
        self._iterations = iterations_to_hold(job) if job.config.seconds else job.config.iterations
        _check_size(job, self._iterations)
        if job.config.is_calibrated:  # its share is not known until the trial has run
            self._rows = _read_share(job, trial_share(job))
        else:
            self._read_own_rows()

    def run(self, backend: Backend, sink: Sink) -> Measurement:
        job, clock = self._job, self._job.clock
        if job.config.is_calibrated:
            self._iterations = calibrate(job, backend, self._rows)
            del self._rows  # so that the trial's rows and the share's are not in memory at once
            _check_size(job, self._iterations)
            self._read_own_rows()
        share, rows = self._share, self._rows
        measured = Measurement(
            0, self._iterations, backend.repeats_exactly or bool(job.config.verify)
        )

        resident, results = None, job.result.empty(len(rows))
        if len(rows):
            resident, stats = backend.upload_and_predict(rows, job.result, results, job.world.check)
            clock.add(stats.by_phase("verify"))
        with clock.phase("verify"):
            expected = cache(partial(expected_checksum, results))
            if backend.repeats_exactly and not job.config.seconds:
                expected(share.count)  # now, so that no device waits for it
            if job.config.verify and not backend.repeats_exactly and len(rows):
                self._compute_again(backend, results)
                measured.verified_inferences = len(rows)
            measured.count_unknown(job.model, rows[: share.reported_rows])
            if can_lose(backend) and share.reported_rows:
                reported = rows[: share.reported_rows]
                measured.precision_loss = measure_loss(backend, reported, job.result)
        with clock.phase("wait"):
            check_same_answers(job.world, backend, self._shares, results)
            job.world.barrier()
        measured.seconds_to_barrier = dict(clock.seconds)

        with _JobProgress(job, self._shares) as progress:
            passes = [
                self._timed_pass(backend, resident, expected, progress)
                for _ in range(job.config.repeat)
            ]
        self._keep_median(passes, measured)
        if backend.repeats_exactly:
            measured.verified_inferences = measured.inferences
        self._write(backend, sink, results)
        return measured

    def _compute_again(self, backend: Backend, results: Results) -> None:
        """In place of a checksum, which a last bit would change."""
        job, again = self._job, np.empty_like(results)
        backend.upload_and_predict(self._rows, job.result, again, job.world.check)
        if not backend.are_same(results, again):
            raise DeviceError(
                f"on {job.world.host}, {backend.device}, rows that were computed again gave other "
                "results, so nothing was written; check that device, and that the model is "
                "not random"
            )

    def _read_own_rows(self) -> None:
        job = self._job
        self._shares = even_shares(job.world.size, job.inputs.count, self._iterations)
        self._share = share = self._shares[job.world.rank]
        self._rows = _read_share(job, share)
        with job.clock.phase("read"):
            self._truth = job.true_labels([(share.start, share.start + share.reported_rows)])

    def _timed_pass(
        self,
        backend: Backend,
        resident: Any,
        expected: Callable[[int], int],
        progress: "_JobProgress",
    ) -> _TimedPass:
        """Compute the share, or go round it until the deadline. The next pass begins at its end."""
        job, share, stats = self._job, self._share, RunStats()
        total, deadline = share.count, job.config.seconds or math.inf
        if job.config.seconds:
            total = MAX_INFERENCES
        began, done, seconds = time.perf_counter(), 0, 0.0
        for _, count in backend.slices(total, min(SLICE_SECONDS, deadline / _LEAST_SLICES)):
            progress.update(done, seconds)
            first = done % share.distinct_rows
            stats += backend.run_resident(resident, first, count, job.result, None)
            done, before, seconds = done + count, seconds, time.perf_counter() - began
            self._log.add(count, seconds - before)
            if seconds >= deadline:
                break
        if backend.repeats_exactly and stats.checksum % MODULUS != expected(done):
            raise DeviceError(
                f"checksum mismatch on {job.world.host}, {backend.device}: the timed results "
                "differ from the untimed pass, so nothing was written; check that device, and "
                "that the inputs did not change during the run"
            )
        progress.finish()
        job.world.barrier()
        return _TimedPass(done, stats, seconds, time.perf_counter() - began - seconds)

    def _keep_median(self, passes: list[_TimedPass], measured: Measurement) -> None:
        """All ranks report the same pass: the job's median one, or the slower of the middle two."""
        world, clock = self._job.world, self._job.clock
        with clock.phase("wait"):
            by_rank = world.gather([(each.inferences, each.seconds) for each in passes])
            by_pass = [list(zip(*ranks, strict=True)) for ranks in zip(*by_rank, strict=True)]
            totals = [(sum(counts), max(seconds)) for counts, seconds in by_pass]
            order = sorted(range(len(totals)), key=lambda at: totals[at][1] / totals[at][0])
            middle = world.broadcast(order and order[len(order) // 2])
        median = passes.pop(middle)
        others = sum(each.seconds + each.wait_seconds for each in passes)
        clock.add(
            {"inference": median.stats.compute, "wait": median.wait_seconds, "repeat": others}
        )
        measured.stats, measured.seconds_from_barrier = median.stats, median.seconds
        measured.inferences, measured.history = median.inferences, self._log.history()
        measured.repeat_seconds = [
            seconds * (totals[middle][0] / count) for count, seconds in totals
        ]

    def _write(self, backend: Backend, sink: Sink, results: Results) -> None:
        """Write the results of this rank's part of the first iteration."""
        job, share = self._job, self._share
        for start, stop in spans(0, share.reported_rows, backend.chunk_rows(job.result)):
            job.world.check()
            chunk, part = (
                self._rows[start:stop].numbered_from(share.start + start),
                results[start:stop],
            )
            with job.clock.phase("verify"):
                batch = job.make_batch(chunk, part, self._truth, backend.predict)
            sink.put(batch)
        sink.await_the_rest()


class _JobProgress(Progress):
    """Each rank tells the root how far it is, and never waits for that to be heard.

    Under a deadline the root's own clock says that.
    """

    def __init__(self, job: Job, shares: list[Share]) -> None:
        self._world, self._deadline = job.world, job.config.seconds
        self._goals = [share.count for share in shares]
        self._by_rank, self._passes = [0] * job.world.size, 0
        self._last_sent = time.monotonic()
        if self._deadline:
            super().__init__(
                math.ceil(job.config.repeat * self._deadline), "the time", has_rate=False
            )
        else:
            super().__init__(job.config.repeat * sum(self._goals), "inferences")

    def update(self, done: int, seconds: float = 0) -> None:
        world = self._world
        world.check()
        if self._deadline:
            if world.is_root:
                self.show(int(self._passes * self._deadline + seconds))
        elif world.is_root:
            self._by_rank[0] = done
            while world.has_post():
                rank, self._by_rank[rank] = world.take_post()
            self.show(self._passes * sum(self._goals) + sum(self._by_rank))
        elif time.monotonic() - self._last_sent > _PROGRESS_SECONDS_PER_RANK * world.size:
            world.post_if_free((world.rank, done))
            self._last_sent = time.monotonic()

    def finish(self) -> None:
        """A rank's last count is its whole share, so the root knows that none is left unread."""
        world, goal = self._world, self._goals[self._world.rank]
        if world.is_root and not self._deadline:
            self.update(goal)
            while self._by_rank != self._goals:
                time.sleep(_POLL_SECONDS)
                self.update(goal)
        elif goal and not self._deadline:
            world.post((world.rank, goal))
        self._by_rank, self._passes = [0] * world.size, self._passes + 1


def _check_size(job: Job, iterations: int) -> None:
    """Refuse too many inferences, or more rows than the host has memory for."""
    config, world, inputs, model = job.config, job.world, job.inputs, job.model
    if inputs.count * iterations > MAX_INFERENCES:
        raise InputError(
            f"{iterations:,} iterations of {inputs.count:,} rows is past the limit of "
            f"{MAX_INFERENCES:,} inferences; use fewer iterations"
        )
    share = even_shares(world.size, inputs.count, iterations)[world.rank]
    row_bytes, held_bytes = inputs.dtype.itemsize * model.inputs, job.result.row_bytes
    if not inputs.can_be_mapped or len(share.row_ranges) > 1:
        held_bytes += row_bytes
    if inputs.dtype != (computed := float_type(job.precision)) and not inputs.is_typed:
        held_bytes += computed.itemsize * model.inputs
    needed = held_bytes * share.distinct_rows * len(world.cores_by_local_rank)
    if world.is_root and _is_read_by_the_root(job):
        needed += row_bytes * inputs.count
    if needed > memory_bytes():
        given = {"--repeat": config.repeat > 1, "--seconds": config.seconds}
        without = " and".join(f" with no {name}" for name, is_given in given.items() if is_given)
        raise InputError(
            f"{inputs.name}: the ranks on {world.host} need {needed / 2**30:,.1f} GiB for rows "
            f"and results, but it has {memory_bytes() / 2**30:,.1f} GiB; "
            f"split the inputs, or run one iteration{without}, which holds no rows"
        )


def _read_share(job: Job, share: Share) -> Rows:
    """Read a share's distinct rows, in the model's types. Every rank calls this."""
    with job.clock.phase("read"):
        if _is_read_by_the_root(job):
            return Rows.of(_broadcast_rows(job, share))
        return job.inputs.read_all(share.row_ranges, job.model.inputs, job.world.check)


def _is_read_by_the_root(job: Job) -> bool:
    """A file for each row is parsed only once. Several hosts' copies could hide a stale one."""
    return job.inputs.numbers is not None and job.world.size > 1 and not job.inputs.is_typed


def _broadcast_rows(job: Job, share: Share) -> Floats:
    world, count, width = job.world, job.inputs.count, job.model.inputs
    whole = job.inputs.read_all([(0, count)] if world.is_root else [], width, world.check).array
    at_once = max(1, MESSAGE_BYTES // (job.inputs.dtype.itemsize * width))
    blocks = [whole[a:b] for a, b in spans(0, len(whole), at_once)]
    rows, start = np.empty((share.distinct_rows, width), job.inputs.dtype), 0
    with job.clock.phase("wait"):
        for block in world.broadcast_each(blocks):
            places = (np.arange(start, start + len(block)) - share.first_row) % count
            rows[places[places < len(rows)]] = block[places < len(rows)]
            start += len(block)
    return rows
