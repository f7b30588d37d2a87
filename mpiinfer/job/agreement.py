"""Checks across ranks: they must run the same job, and get the same bits for the same rows."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import mpiinfer
from mpiinfer.backends.base import Backend
from mpiinfer.config import JobConfig
from mpiinfer.devices.host import processor_name
from mpiinfer.errors import DeviceError, InputError
from mpiinfer.job.partition import Share
from mpiinfer.model.base import Model
from mpiinfer.mpi.world import World
from mpiinfer.rows.arrays import Results

_STARTUP_CHECK = -1  # in place of a segment's number
_SEGMENTS_PER_RANK = 256  # in a larger job only a sample is sent, or the root would get too many


class ResultDigests(NamedTuple):
    place: str
    kind: tuple[object, ...]
    segments: NDArray[np.int64]  # of the input's rows, by number
    digests: NDArray[np.int64]


def check_same_job(
    config: JobConfig, world: World, model: Model, inputs_sample: int, truth_sample: int
) -> None:
    """Compare files and options with the root's: on another host, a name may be another file."""
    own = [
        (f"{config.model}: different weights", model.digest()),
        (f"{config.inputs[0]}: different inputs", inputs_sample),
        ("different true labels", (bool(config.truth), truth_sample)),
        *config.marked("must_agree"),
    ]
    for rank, (host, theirs) in enumerate(world.gather((world.host, [v for _, v in own]))):
        for (difference, value), their_value in zip(own, theirs, strict=True):
            if their_value != value:
                raise InputError(
                    f"{difference} on rank {rank} ({host}) than on rank 0 ({world.host}); "
                    "give every rank the same files and arguments"
                )
    world.wait_for_root()


def check_same_answers(
    world: World, backend: Backend, shares: Sequence[Share] = (), results: Results | None = None
) -> None:
    """Compare devices of one kind: on the start-up check, and on any rows that two ranks have.

    `results` are this rank's, one for each distinct row of its share.
    """
    if world.size == 1 or not backend.repeats_exactly:
        return
    edges = segment_edges(shares) if shares else [0]
    segments, digests = [_STARTUP_CHECK], [backend.startup_digest]
    if results is not None and sum(share.distinct_rows for share in shares) > edges[-1]:
        share = shares[world.rank]
        # About how many segments a rank has, over how many it may send.
        stride = 1 + len(edges) * shares[0].distinct_rows // (share.rows * _SEGMENTS_PER_RANK)
        for start, stop in _covered(share):
            for number in range(*np.searchsorted(edges, (start, stop))):
                if number % stride == 0:
                    segments.append(number)
                    digests.append(_digest(results, share, edges[number], edges[number + 1]))
    place = f"on {world.host}, {backend.device}"
    own = ResultDigests(place, _kind(backend), np.array(segments), np.array(digests))
    compare_digests(world.gather(own), edges)


def segment_edges(shares: Sequence[Share]) -> list[int]:
    """Cut the rows so that each rank has a segment either whole or not at all."""
    return sorted({0, shares[0].rows}.union(*(pair for s in shares for pair in _covered(s))))


def compare_digests(ranks: list[ResultDigests], edges: list[int]) -> None:
    first_seen: dict[object, NDArray[np.int64]] = defaultdict(lambda: np.full(len(edges), -1))
    for theirs in ranks:
        known = first_seen[theirs.kind]
        expected = known[theirs.segments]
        differing = theirs.segments[(expected >= 0) & (expected != theirs.digests)]
        if differing.size:
            raise DeviceError(_disagreement(ranks, theirs.kind, int(differing[0]), edges))
        known[theirs.segments] = theirs.digests


def _covered(share: Share) -> list[tuple[int, int]]:
    return [(0, share.rows)] if share.distinct_rows == share.rows else share.row_ranges


def _digest(results: Results, share: Share, start: int, stop: int) -> int:
    begin = (start - share.first_row) % share.rows
    end = begin + stop - start
    wrapped = results[: max(0, end - share.rows)]
    return zlib.crc32(wrapped.data, zlib.crc32(results[begin:end].data))


def _kind(backend: Backend) -> tuple[object, ...]:
    """All that may change a result's last bits. The host counts too: it prepares the weights."""
    gpu, host = backend.gpu, (processor_name(), np.__version__, mpiinfer.__version__)
    hardware = (gpu.name, gpu.multiprocessors) if gpu else None
    return backend.kernel, backend.precision, hardware, *host, *backend.versions.values()


def _disagreement(
    ranks: list[ResultDigests], kind: tuple[object, ...], segment: int, edges: list[int]
) -> str:
    given = {
        rank: int(theirs.digests[theirs.segments == segment][0])
        for rank, theirs in enumerate(ranks)
        if theirs.kind == kind and segment in theirs.segments
    }
    (usual, votes), (_, fewer), *_ = Counter(given.values()).most_common()
    odd = [rank for rank, digest in given.items() if digest != usual]
    other = next(rank for rank, digest in given.items() if digest == usual)
    who = f"rank {odd[0]} ({ranks[odd[0]].place})"
    if len(odd) > 1:
        who += f" and {len(odd) - 1} more"
    if votes > fewer:
        others, remedy = f"{votes} ranks on the same kind of device", "check that device"
    else:
        others, remedy = f"rank {other} ({ranks[other].place})", "check both devices"
    if segment == _STARTUP_CHECK:
        rows = "the start-up check's rows"
    else:
        rows = f"rows {edges[segment]:,} to {edges[segment + 1] - 1:,}"
        remedy += ", and that every host has the same inputs"
    return f"{who} gave other answers than {others}, for {rows}, so nothing was written; {remedy}"
