"""The rows that a benchmark keeps in memory: whether they fit, and reading them."""

import numpy as np

from mpiinfer.devices.host import memory_bytes
from mpiinfer.errors import InputError
from mpiinfer.job.partition import MAX_INFERENCES, Share, even_shares
from mpiinfer.job.setup import Job
from mpiinfer.mpi.world import MESSAGE_BYTES
from mpiinfer.network import Floats
from mpiinfer.readers.base import Chunk, spans


def check_size(job: Job, iterations: int) -> None:
    """Refuse too many inferences, or more rows than the host has memory for."""
    config, world, inputs, network = job.config, job.world, job.inputs, job.network
    if inputs.count * iterations > MAX_INFERENCES:
        raise InputError(
            f"{iterations:,} iterations of {inputs.count:,} rows is past the limit of "
            f"{MAX_INFERENCES:,} inferences; use fewer iterations"
        )
    share = even_shares(world.size, inputs.count, iterations)[world.rank]
    row_values = network.outputs if job.emit == "scores" else 1
    if not inputs.can_be_mapped or len(share.row_ranges) > 1:
        row_values += network.inputs
    needed = 4 * row_values * share.distinct_rows * len(world.cores_by_local_rank)
    if world.is_root and _is_read_by_the_root(job):
        needed += 4 * network.inputs * inputs.count
    if needed > memory_bytes():
        given = {"--repeat": config.repeat > 1, "--seconds": config.seconds}
        without = " and".join(f" with no {name}" for name, is_given in given.items() if is_given)
        raise InputError(
            f"{inputs.name}: the ranks on {world.host} need {needed / 2**30:,.1f} GiB for rows "
            f"and results, but it has {memory_bytes() / 2**30:,.1f} GiB; "
            f"split the inputs, or run one iteration{without}, which holds no rows"
        )


def read_share(job: Job, share: Share) -> Chunk:
    """Read a share's distinct rows, as float32. Every rank calls this."""
    with job.clock.phase("read"):
        if _is_read_by_the_root(job):
            return Chunk(_broadcast_rows(job, share), [])
        return job.inputs.read_all(share.row_ranges, job.network.inputs, job.world.check)


def _is_read_by_the_root(job: Job) -> bool:
    """A file for each row is parsed only once. Several hosts' copies could hide a stale one."""
    return job.inputs.numbers is not None and job.world.size > 1


def _broadcast_rows(job: Job, share: Share) -> Floats:
    world, count, width = job.world, job.inputs.count, job.network.inputs
    whole = job.inputs.read_all([(0, count)] if world.is_root else [], width, world.check).rows
    blocks = [whole[a:b] for a, b in spans(0, len(whole), max(1, MESSAGE_BYTES // (4 * width)))]
    rows, start = np.empty((share.distinct_rows, width), np.float32), 0
    with job.clock.phase("wait"):
        for block in world.broadcast_each(blocks):
            places = (np.arange(start, start + len(block)) - share.first_row) % count
            rows[places[places < len(rows)]] = block[places < len(rows)]
            start += len(block)
    return rows
