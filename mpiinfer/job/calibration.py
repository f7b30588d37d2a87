"""Size work by how fast the device is: the slices of a pass, and the iterations for --seconds."""

import time
from collections.abc import Iterator
from typing import Any

from mpiinfer.backends.base import Backend
from mpiinfer.config import MIN_TRUSTED_SECONDS, TARGET_SECONDS, JobConfig
from mpiinfer.job.partition import MAX_INFERENCES, Share
from mpiinfer.job.setup import Job
from mpiinfer.network import Floats

_SLICE_SECONDS, _MAX_GROWTH = 0.2, 32
_TRIAL_VALUES = 2**25  # more than a cache holds, as the job's own rows may be
_SHORTEST_TRIAL, _LONGEST_TRIAL, _TRIAL_SHARE = 0.3, 3.0, 0.05  # seconds; of the timed pass
_TRIAL_SLICES = 12
_MARGIN = 1.1  # the timed pass may run a little faster than the trial


def slices(
    total: int, full_load: int, seconds: float = _SLICE_SECONDS
) -> Iterator[tuple[int, int]]:
    """Yield (start, count) in whole loads that take about `seconds`, so that a job can stop."""
    start, loads = 0, 1
    while start < total:
        count = min(loads * full_load, total - start)
        began = time.perf_counter()
        yield start, count
        growth = seconds / max(time.perf_counter() - began, seconds / _MAX_GROWTH)
        loads = max(1, int(count / full_load * growth))
        start += count


def trial_share(job: Job) -> Share:
    """The rows for this rank's trial: all of a small input, or a part of a large one."""
    rows, world = job.inputs.count, job.world
    count = min(rows, _TRIAL_VALUES // job.network.inputs)
    return Share((rows - count) * world.rank // world.size, count, rows)


def calibrate(job: Job, backend: Backend, rows: Floats) -> int:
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
    for start, count in slices(MAX_INFERENCES, backend.full_load, seconds / _TRIAL_SLICES):
        job.world.check()
        backend.run_resident(resident, start % rows, count, job.emit, None)
        elapsed, done = time.perf_counter() - began, start + count
        if elapsed >= seconds:
            break
        if elapsed < seconds / 3:
            counted_from = elapsed, done
    return (done - counted_from[1]) / (elapsed - counted_from[0])
