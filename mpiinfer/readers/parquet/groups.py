"""A Parquet row group in batches, in bounded memory however wide and long it is."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import pyarrow as pa

from mpiinfer.errors import ReadError
from mpiinfer.readers.arrow_table import ColumnPath, column_at
from mpiinfer.readers.base import ChunkLimits

# A column that is being read holds its dictionary and its pages: up to 3 MB, as pyarrow writes it.
OPEN_COLUMN_BYTES = 96 * 2**20
BATCH_BYTES, _MAX_BATCH_ROWS = 12 * 2**20, 2**16
_KEPT_BYTES = 2**22  # of a batch, since these stay in memory until they are written
_COLUMNS_PER_READER = 8
_MAX_THREADS = 4  # each keeps memory of its own
_ELEMENT_BYTES = 16  # a list's, while it is decoded


def read_group(
    file: Any,
    group: int,
    paths: dict[str, ColumnPath],
    span: tuple[int, int],
    text_bytes: int,
    limits: ChunkLimits,
) -> Iterator[dict[str, Any]]:
    """Yield these rows in batches. Columns too large to hold open go through a temporary file.

    `text_bytes` is what a row's kept texts may take once they are decoded.
    """
    facts, names = file.metadata.row_group(group), list(paths)
    threads, room = limits.threads, max(OPEN_COLUMN_BYTES, limits.spare_bytes)
    row_bytes = max(facts.total_byte_size // facts.num_rows, _decoded_bytes(facts))
    size = min(BATCH_BYTES // row_bytes, _KEPT_BYTES // max(1, text_bytes), _MAX_BATCH_ROWS) or 1
    step = len(names) if 3 * facts.total_byte_size < room else _COLUMNS_PER_READER
    parts = [names[at : at + step] for at in range(0, len(names), step)]
    readers, spill_file, used = [], None, pa.total_allocated_bytes()
    pa.set_cpu_count(min(threads, _MAX_THREADS))
    with ExitStack() as files:
        for part in parts:
            batches = file.iter_batches(size, [group], part, use_threads=threads > 1)
            batches = _within(batches, *span)
            if pa.total_allocated_bytes() - used > room:
                spill_file = spill_file or _SpillFile(files)
                readers.append(spill_file.spill(batches))
            else:
                readers.append(chain([next(batches)], batches))  # which opens the columns
        for each in zip(*readers, strict=True):
            yield {
                name: column_at(batch, paths[name])
                for part, batch in zip(parts, each, strict=True)
                for name in part
            }


def _decoded_bytes(group: Any) -> int:
    """The size of a decoded row, which on disk may take next to nothing."""
    counts = (group.column(index).num_values for index in range(group.num_columns))
    rows = int(group.num_rows)
    return sum(4 if count == rows else _ELEMENT_BYTES * count // rows for count in counts)


def _within(batches: Iterator[Any], start: int, stop: int) -> Iterator[Any]:
    """Keep only these rows, since pyarrow cannot start in the middle of a group."""
    row = 0
    for batch in batches:
        if row + len(batch) > start:
            yield batch[max(0, start - row) : stop - row]
        row += len(batch)
        if row >= stop:
            return


class _SpillFile:
    """One temporary file, for any number of streams."""

    def __init__(self, files: ExitStack) -> None:
        with _needing_room():
            file = files.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        path = f"/proc/self/fd/{file.fileno()}"  # so that pyarrow needs no Python to reach it
        self._sink, self._source = (files.enter_context(pa.OSFile(path, mode)) for mode in "wr")

    def spill(self, batches: Iterator[Any]) -> Iterator[Any]:
        first, start = next(batches), self._sink.tell()
        writer = pa.ipc.new_stream(self._sink, first.schema)
        for batch in chain([first], batches):
            with _needing_room():
                writer.write_batch(batch)
        return chain(pa.ipc.open_stream(self._source.get_stream(start, self._sink.tell() - start)))


@contextmanager
def _needing_room() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ReadError(
            f"a large Parquet row group needs room for its columns in a temporary file ({error}); "
            "point TMPDIR at a larger disk, or save the file with smaller row groups"
        ) from None
