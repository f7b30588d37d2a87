"""Choose the iterations that make the timed pass last a given time, from a short trial."""

import time
from typing import Any

from mpiinfer.backends.base import Backend
from mpiinfer.config import MIN_TRUSTED_SECONDS, TARGET_SECONDS, JobConfig
from mpiinfer.job.partition import MAX_INFERENCES, Share
from mpiinfer.job.setup import Job
from mpiinfer.rows.block import Rows

_TRIAL_VALUES = 2**25  # more than a cache holds, as the job's own rows may be
_SHORTEST_TRIAL, _LONGEST_TRIAL, _TRIAL_SHARE = 0.3, 3.0, 0.05  # seconds; of the timed pass
_TRIAL_SLICES = 12
_MARGIN = 1.1  # the timed pass may run a little faster than the trial


def trial_share(job: Job) -> Share:
    """The rows for this rank's trial: all of a small input, or a part of a large one."""
    rows, world = job.inputs.count, job.world
    count = min(rows, _TRIAL_VALUES // job.model.inputs)
    return Share((rows - count) * world.rank // world.size, count, rows)


def calibrate(job: Job, backend: Backend, rows: Rows) -> int:
    """Run a short trial, and return the job's iterations. All ranks get the same count."""
    world, clock = job.world, job.clock
    seconds = _TRIAL_SHARE * (job.config.seconds or TARGET_SECONDS)
    seconds = min(max(seconds, _SHORTEST_TRIAL), _LONGEST_TRIAL)
    with clock.phase("warmup"):
        resident = backend.upload(rows)
    with clock.phase("wait"):
        world.barrier()  # ranks that share a device or cores must do so in the trial too
    with clock.phase("warmup"):
        rate = _trial_rate(job, backend, resident, len(rows), seconds)
    with clock.phase("wait"):  # shares are even, so the slowest rank sets the time
        slowest = world.broadcast(min(world.gather(rate), default=None))
    return iterations_for(job.config, slowest * world.size / job.inputs.count)


def iterations_for(config: JobConfig, iterations_per_second: float) -> int:
    is_long_enough = config.iterations / iterations_per_second >= _MARGIN * MIN_TRUSTED_SECONDS
    if config.seconds is None and is_long_enough:
        return config.iterations
    exact = (config.seconds or TARGET_SECONDS) * iterations_per_second
    return max(1, round(float(f"{exact:.3g}")))


def _trial_rate(job: Job, backend: Backend, resident: Any, rows: int, seconds: float) -> float:
    """Inferences a second. Clocks rise at first, so slices within the first third do not count."""
    began, counted_from = time.perf_counter(), (0.0, 0)
    for start, count in backend.slices(MAX_INFERENCES, seconds / _TRIAL_SLICES):
        job.world.check()
        backend.run_resident(resident, start % rows, count, job.result, None)
        elapsed, done = time.perf_counter() - began, start + count
        if elapsed >= seconds:
            break
        if elapsed < seconds / 3:
            counted_from = elapsed, done
    return (done - counted_from[1]) / (elapsed - counted_from[0])
