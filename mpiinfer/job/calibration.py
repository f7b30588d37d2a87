"""Choose the iterations of a job that names none, and the rows to hold under --seconds."""

import math
import time
from typing import Any

from mpiinfer.backends.base import Backend
from mpiinfer.config import MIN_TRUSTED_SECONDS, TARGET_SECONDS, JobConfig
from mpiinfer.job.partition import MAX_INFERENCES, Share
from mpiinfer.job.setup import Job
from mpiinfer.rows.block import Rows

_TRIAL_VALUES = 2**25  # more than a cache holds, as the job's own rows may be
_TRIAL_SECONDS, _TRIAL_SLICES = 0.3, 12
_MARGIN = 1.1  # the timed pass may run a little faster than the trial


def trial_share(job: Job) -> Share:
    """The rows for this rank's trial: all of a small input, or a part of a large one."""
    rows, world = job.inputs.count, job.world
    count = min(rows, max(1, _TRIAL_VALUES // job.model.inputs))
    return Share((rows - count) * world.rank // world.size, count, rows)


def iterations_to_hold(job: Job) -> int:
    """Under --seconds a rank goes round its share of these, which has at least a trial's rows."""
    rows: int = job.world.size * trial_share(job).count
    return math.ceil(rows / job.inputs.count)


def calibrate(job: Job, backend: Backend, rows: Rows) -> int:
    """Run a short trial, and return the job's iterations. All ranks get the same count."""
    world, clock = job.world, job.clock
    with clock.phase("warmup"):
        resident = backend.upload(rows)
    with clock.phase("wait"):
        world.barrier()  # ranks that share a device or cores must do so in the trial too
    with clock.phase("warmup"):
        rate = _trial_rate(job, backend, resident, len(rows))
    with clock.phase("wait"):  # shares are even, so the slowest rank sets the time
        slowest = world.broadcast(min(world.gather(rate), default=None))
    return iterations_for(job.config, slowest * world.size / job.inputs.count)


def iterations_for(config: JobConfig, iterations_per_second: float) -> int:
    is_long_enough = config.iterations / iterations_per_second >= _MARGIN * MIN_TRUSTED_SECONDS
    if is_long_enough:
        return config.iterations
    exact = TARGET_SECONDS * iterations_per_second
    return max(1, round(float(f"{exact:.3g}")))


def _trial_rate(job: Job, backend: Backend, resident: Any, rows: int) -> float:
    """Inferences a second. Clocks rise at first, so slices within the first third do not count."""
    began, counted_from = time.perf_counter(), (0.0, 0)
    for start, count in backend.slices(MAX_INFERENCES, _TRIAL_SECONDS / _TRIAL_SLICES):
        job.world.check()
        backend.run_resident(resident, start % rows, count, job.result, None)
        elapsed, done = time.perf_counter() - began, start + count
        if elapsed >= _TRIAL_SECONDS:
            break
        if elapsed < _TRIAL_SECONDS / 3:
            counted_from = elapsed, done
    return (done - counted_from[1]) / (elapsed - counted_from[0])
