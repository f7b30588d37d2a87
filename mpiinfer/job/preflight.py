"""Reasons to refuse a job before any device is claimed."""

from mpiinfer.data import RowSource
from mpiinfer.devices.host import memory_bytes
from mpiinfer.errors import InputError
from mpiinfer.job.loading import are_rows_passed_round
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
    if world.is_root and are_rows_passed_round(source, options.iterations, world):
        needed += 4 * network.inputs * source.count
    if needed > memory_bytes():
        raise InputError(
            f"{options.inputs}: the ranks on {world.host} need {needed / 2**30:,.1f} GiB for rows "
            f"and results, but it has {memory_bytes() / 2**30:,.1f} GiB; split the inputs"
        )


def check_agreement(options: Options, world: World, network: Network, source: RowSource) -> None:
    """Ranks on different hosts may read different files by one name."""
    view = {
        f"{options.model}: different weights": fingerprint(network),
        f"{options.inputs}: a different number of rows": source.count,
        f"{options.inputs}: different inputs": source.digest(),
        "different arguments": (options.iterations, options.emit, options.precision),
        "a different --gpus or --wait": (options.gpus, options.wait),
    }
    for rank, (host, values) in enumerate(world.gather((world.host, list(view.values())))):
        for (difference, own), theirs in zip(view.items(), values, strict=True):
            if theirs != own:
                raise InputError(
                    f"{difference} on rank {rank} ({host}) than on rank 0 ({world.host}); "
                    "give every rank the same files and arguments"
                )
    world.wait_for_root()
