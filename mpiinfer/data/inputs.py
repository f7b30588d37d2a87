"""All of a job's rows: its shards, end to end."""

import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import Any

from mpiinfer.data.locate import Location
from mpiinfer.data.npy import NpyShard
from mpiinfer.data.shard import Chunk, Pace, Shard, Wanted, cut_short, some_of, spans
from mpiinfer.data.tensors import TensorFolder
from mpiinfer.errors import InputError, ReadError, unreadable

ShareOut = Callable[[Sequence[Callable[[], Any]]], list[Any]]  # runs tasks, on whatever ranks

_SAMPLE_FILES, _SAMPLE_PLACES, _SAMPLE_BYTES = 16, 16, 2**12
_CHEAP_VALUES = 2**22  # decoded for nothing in a few milliseconds


class Inputs:
    def __init__(self, shards: list[Shard], notes: list[str], sample: int) -> None:
        """`sample` is the files' `sample_digest`."""
        first, names = shards[0], [shard.name for shard in shards]
        self.shards, self.sample = shards, sample
        self.parts = [shard.part for shard in shards]
        self.name = some_of(names, 1)
        self._edges = [0, *accumulate(shard.count for shard in shards)]
        self.count = self._edges[-1]
        if not self.count:
            raise InputError(f"{self.name}: holds no rows; save at least one")
        self.files = [path for shard in shards for path in shard.files]
        self.numbers = first.numbers if isinstance(first, TensorFolder) else None
        chosen = first.selection
        self.features = chosen.named(chosen.features) if chosen else []
        kept = tuple(chosen.named(chosen.kept) if chosen else ())
        self.kept_columns = kept, tuple(first.carried_types[: len(kept)])  # names, and Arrow types
        self.notes = [*notes, *_notes_of(shards)]
        if len(shards) > 1:
            self.notes.append(f"{len(shards):,} shards, in this order: {some_of(names)}")

    def read(self, ranges: Iterable[tuple[int, int]], pace: Pace) -> Iterator[tuple[int, Chunk]]:
        """Each chunk, and the number of its first row."""
        for row, stop in ranges:
            while row < stop:
                shard, first = self._shard_of(row)
                end = min(stop, first + shard.count)
                try:
                    if self.numbers is None and shard.path.stat().st_size != shard.size:
                        raise cut_short(shard.path)
                    for chunk in shard.read(row - first, end - first, pace):
                        for span in spans(0, len(chunk.rows), pace.rows):
                            yield row + span[0], chunk.cut(*span)
                        row += len(chunk.rows)
                except OSError as error:
                    raise ReadError(
                        f"{shard.name}: reading failed ({error.strerror or error}); "
                        "check the file and its file system"
                    ) from None
                if row != end:
                    raise InputError(f"{shard.name}: has other rows than it lists; save it again")

    def cheaper_cut(self, row: int, share: int, width: int) -> int:
        """Where a share of so many rows had better start than at `row`, if not there."""
        shard, first = self._shard_of(row)
        start, stop = (first + edge for edge in shard.stretch_around(row - first))
        is_costly = (row - start) * width > _CHEAP_VALUES
        return stop if is_costly and stop - row <= min((row - start) / 2, share / 4) else row

    def _shard_of(self, row: int) -> tuple[Shard, int]:
        index = bisect_right(self._edges, row) - 1
        return self.shards[index], self._edges[index]


def survey(locations: list[Location], wanted: Wanted, share_out: ShareOut) -> list[Shard]:
    shards = share_out([partial(_open, location, wanted) for location in locations])
    if shards[0].selection:
        from mpiinfer.data.tables import align

        align(shards)
    if locations[0].format == "csv":
        from mpiinfer.data.csv.reader import count_rows

        count_rows(shards, share_out)
    return shards


def sample_digest(locations: list[Location]) -> int:
    """Of some bytes of some files: enough to tell a stale copy on another host by."""
    paths, digest = [location.path for location in locations], len(locations)
    if locations[0].format == "tensors":
        folder = _open(locations[0], Wanted(1))
        assert isinstance(folder, TensorFolder)
        paths, digest = folder.files, zlib.crc32(repr(folder.numbers).encode())
    for path in paths[:: -(-len(paths) // _SAMPLE_FILES)]:
        if not path.is_file():  # a pipe can be read only once
            continue
        with suppress(OSError), path.open("rb", buffering=0) as file:  # reading has the message
            last = max(0, path.stat().st_size - _SAMPLE_BYTES)
            for place in sorted({last * n // _SAMPLE_PLACES for n in range(_SAMPLE_PLACES + 1)}):
                file.seek(place)
                digest = zlib.crc32(file.read(_SAMPLE_BYTES) + b"%d" % place, digest)
    return digest


def _open(location: Location, wanted: Wanted) -> Shard:
    path, kind, part = location
    if part and kind != "hdf5" and wanted.width:
        raise InputError(f"{path}: only HDF5 has datasets; pick columns with --columns")
    if kind not in ("csv", "parquet") and (wanted.table.columns or wanted.table.keep):
        raise InputError(
            f"{path}: its columns have no names; --columns and --keep are for CSV and Parquet"
        )
    try:
        if kind == "csv":
            from mpiinfer.data.csv.reader import CsvShard

            return CsvShard(path, wanted)
        if kind == "parquet":
            from mpiinfer.data.parquet import ParquetShard

            return ParquetShard(path, wanted)
        if kind == "hdf5":
            from mpiinfer.data.hdf5 import Hdf5Shard

            return Hdf5Shard(path, part, wanted)
        return NpyShard(path, wanted) if kind == "npy" else TensorFolder(path, wanted.width)
    except OSError as error:
        raise unreadable(path, error) from None


def _notes_of(shards: list[Shard]) -> list[str]:
    names: dict[str, list[str]] = {}
    for shard in shards:
        for note in shard.notes:
            names.setdefault(note, []).append(shard.name)
    notes = [f"{some_of(each, 1)}: {note}" for note, each in names.items()]
    return notes[:8] + [f"and {len(notes) - 8:,} more notes on shards"] * (len(notes) > 8)
