"""Each rank's network and rows. However many ranks there are, a text file is parsed once."""

import hashlib
from dataclasses import astuple
from pathlib import Path

import numpy as np

from mpiinfer.data import RowSource
from mpiinfer.job.options import Options
from mpiinfer.job.shares import Share
from mpiinfer.job.transfer import in_messages
from mpiinfer.job.world import World
from mpiinfer.models import is_text_model, read_model
from mpiinfer.models.text import MAX_FILE_MIB
from mpiinfer.network import Floats, Network
from mpiinfer.stopwatch import Stopwatch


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


def are_rows_passed_round(source: RowSource, iterations: int, world: World) -> bool:
    """In one iteration no two ranks have the same row."""
    return source.is_text and iterations > 1 and world.size > 1


def read_share(source: RowSource, share: Share, width: int) -> Floats:
    parts = [source.read(start, stop) for start, stop in share.row_ranges]
    if len(parts) == 1:
        return parts[0]
    return np.concatenate(parts) if parts else np.empty((0, width), np.float32)


def pass_rows_round(
    source: RowSource, share: Share, width: int, world: World, clock: Stopwatch
) -> Floats:
    """Only the root parses: rows from several hosts' copies would hide a stale one."""
    blocks = list(in_messages(source.read(0, source.count))) if world.is_root else []
    rows, start = np.empty((share.distinct_rows, width), np.float32), 0
    with clock.phase("wait"):
        for block in world.broadcast(blocks):
            places = (np.arange(start, start + len(block)) - share.first_row) % source.count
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
