"""Reasons to refuse a job before any device is claimed."""

from mpiinfer.data import RowSource
from mpiinfer.devices.host import memory_bytes
from mpiinfer.errors import InputError
from mpiinfer.job.options import Options
from mpiinfer.job.shares import MAX_INFERENCES, Share
from mpiinfer.job.world import World
from mpiinfer.network import Network, fingerprint


def check_size(
    options: Options, world: World, network: Network, source: RowSource, share: Share
) -> None:
    if source.count * options.iterations > MAX_INFERENCES:
        raise InputError(
            f"{options.iterations:,} iterations of {source.count:,} rows is past the limit of "
            f"{MAX_INFERENCES:,} inferences; use fewer iterations"
        )
    copies = (not source.is_mapped) + (len(share.row_ranges) > 1)
    row_values = copies * network.inputs + (network.outputs if options.emit == "scores" else 1)
    needed = 4 * row_values * share.distinct_rows * len(world.cores_by_local_rank)
    if needed > memory_bytes():
        raise InputError(
            f"{options.inputs}: the ranks on {world.host} need {needed / 2**30:,.1f} GiB for rows "
            f"and results, but it has {memory_bytes() / 2**30:,.1f} GiB; split the inputs"
        )


def check_agreement(options: Options, world: World, network: Network, source: RowSource) -> None:
    """Also the point where bad input on any rank stops all, before a device is claimed."""
    view = {
        f"{options.model}: different weights": fingerprint(network),
        f"{options.inputs}: a different number of rows": source.count,
        "different arguments": (options.iterations, options.emit, options.precision),
    }
    for rank, (host, values) in enumerate(world.gather((world.host, list(view.values())))):
        for (difference, own), theirs in zip(view.items(), values, strict=True):
            if theirs != own:
                raise InputError(
                    f"{difference} on rank {rank} ({host}) than on rank 0 ({world.host}); "
                    "give every rank the same files and arguments"
                )
    world.wait_for_root()
