"""Each rank's network, and the rows it holds. A text model or a tensor is parsed only once."""

import hashlib
from collections.abc import Callable
from dataclasses import astuple
from pathlib import Path
from typing import cast

import numpy as np

from mpiinfer.data.inputs import Inputs
from mpiinfer.data.npy import NpyShard
from mpiinfer.data.shard import Chunk, Pace, joined_columns
from mpiinfer.job.options import Options
from mpiinfer.job.shares import Ranges, Share, rows_in
from mpiinfer.job.transfer import in_messages
from mpiinfer.job.world import World
from mpiinfer.models import is_text_model, read_model
from mpiinfer.models.text import MAX_FILE_MIB
from mpiinfer.network import Floats, Network
from mpiinfer.stopwatch import Stopwatch

_VALUES_AT_ONCE = 2**20


def load_network(options: Options, world: World, clock: Stopwatch) -> Network:
    """A rank whose file is not the root's reads its own, for the agreement check to judge."""

    def read() -> Network:
        return read_model(options.model, *astuple(options.model_options))

    if world.size == 1:
        return read()
    digest = _text_digest(options.model)
    own = digest and (digest, options.model_options)
    network = read() if world.is_root or not own else None
    with clock.phase("wait"):
        ((roots, shared),) = world.broadcast([(own, own and network)])
    return network or (shared if roots == own else read())


def is_mapped(inputs: Inputs) -> bool:
    first, *others = inputs.shards
    return isinstance(first, NpyShard) and first.can_be_mapped and not others


def are_rows_passed_round(inputs: Inputs, world: World) -> bool:
    return inputs.numbers is not None and world.size > 1


def read_share(inputs: Inputs, share: Share, width: int, world: World, clock: Stopwatch) -> Chunk:
    """A share's distinct rows, as float32, for a job of several iterations."""
    if are_rows_passed_round(inputs, world):
        return Chunk(_pass_rows_round(inputs, share, width, world, clock), [])
    if is_mapped(inputs) and share.count:
        parts = [cast(NpyShard, inputs.shards[0]).mapped(*rows) for rows in share.row_ranges]
        return Chunk(parts[0] if len(parts) == 1 else np.concatenate(parts), [])
    return read_whole(inputs, share.row_ranges, width, world.check)


def read_whole(inputs: Inputs, ranges: Ranges, width: int, check: Callable[[], None]) -> Chunk:
    rows, filled, carried = np.empty((rows_in(ranges), width), np.float32), 0, []
    for _, chunk in inputs.read(ranges, Pace(max(1, _VALUES_AT_ONCE // width))):
        check()
        with np.errstate(over="ignore"):  # such a value makes its row invalid
            rows[filled : filled + len(chunk.rows)] = chunk.rows
        filled += len(chunk.rows)
        carried.append(chunk.carried)
    return Chunk(rows, joined_columns(carried))


def _pass_rows_round(
    inputs: Inputs, share: Share, width: int, world: World, clock: Stopwatch
) -> Floats:
    """Only the root parses: rows from several hosts' copies would hide a stale one."""
    whole = [(0, inputs.count)] * world.is_root
    blocks = list(in_messages(read_whole(inputs, whole, width, world.check).rows))
    rows, start = np.empty((share.distinct_rows, width), np.float32), 0
    with clock.phase("wait"):
        for block in world.broadcast(blocks):
            places = (np.arange(start, start + len(block)) - share.first_row) % inputs.count
            rows[places[places < len(rows)]] = block[places < len(rows)]
            start += len(block)
    return rows


def _text_digest(path: Path) -> bytes | None:
    """None for a pipe, which can be read only once, and for what the reader will refuse."""
    try:
        if is_text_model(path) and path.is_file() and path.stat().st_size <= MAX_FILE_MIB * 2**20:
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").digest()
    except OSError:
        pass
    return None
