"""All of a job's rows: its shards, end to end."""

import pkgutil
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, islice, starmap
from pathlib import Path
from typing import Any

import numpy as np

from mpiinfer.errors import InputError, ReadError
from mpiinfer.model.base import RowShape
from mpiinfer.readers import TENSOR_FOLDER, ZARR
from mpiinfer.readers.base import (
    ANY_WIDTH,
    ChunkLimits,
    EmptyShard,
    ReadSpec,
    Shard,
    ShareOut,
    cut_short,
)
from mpiinfer.readers.locate import Location
from mpiinfer.rows.arrays import Ranges, joined_columns, rows_in, spans
from mpiinfer.rows.block import Rows, joined_rows
from mpiinfer.rows.typed import Misfit, as_array, from_side_by_side
from mpiinfer.support.folders import files_below
from mpiinfer.support.formatting import some_of

_SAMPLE_FILES, _SAMPLE_PLACES, _SAMPLE_BYTES = 16, 16, 2**12
_SAMPLE_ZARR_FILES = 4
_CHEAP_VALUES = 2**22  # decoded for nothing in a few milliseconds
_VALUES_AT_ONCE = 2**20
_MAX_NOTES = 8


class Inputs:
    def __init__(self, shards: list[Shard], notes: list[str], sample: int, spec: ReadSpec) -> None:
        first, names = (_without_empty(shards) or shards)[0], [shard.name for shard in shards]
        self.shards, self.sample, self.dtype = shards, sample, spec.dtype
        self._fields, self.is_typed = spec.fields, spec.keeps_types
        self.parts = [shard.part for shard in shards]
        self.name = some_of(names, 1)
        self._edges = [0, *accumulate(shard.count for shard in shards)]
        self.count = self._edges[-1]
        if not self.count:
            raise InputError(f"{self.name}: holds no rows; save at least one")
        self.files = [path for shard in shards for path in shard.files]
        self.numbers, self.grid = first.numbers, first.grid
        self.can_be_mapped = first.can_be_mapped and len(shards) == 1 and not spec.fields
        chosen = first.selection
        self.features = chosen.named(chosen.features) if chosen else []
        if self.grid:
            self.features = list(self.grid.variables)
        self.kept_names = tuple(chosen.named(chosen.kept) if chosen else ())
        self.kept_types = tuple(first.carried_types[: len(self.kept_names)])  # in Arrow
        self.notes = [*notes, *_notes_of(shards)]
        if len(shards) > 1:
            self.notes.append(f"{len(shards):,} shards, in this order: {some_of(names)}")

    def read(self, ranges: Ranges, limits: ChunkLimits) -> Iterator[Rows]:
        """Yield these rows in chunks, which know their numbers."""
        for row, stop in ranges:
            while row < stop:
                shard, first = self._shard_of(row)
                end = min(stop, first + shard.count)
                try:
                    if not shard.path.is_dir() and shard.path.stat().st_size != shard.size:
                        raise cut_short(shard.path)
                    for chunk in shard.read(row - first, end - first, limits):
                        chunk = (self._typed(chunk) if self._fields else chunk).numbered_from(row)
                        for span in spans(0, len(chunk), limits.rows):
                            yield chunk[slice(*span)]
                        row += len(chunk)
                except Misfit as misfit:
                    place = f"row {row - first + misfit.row:,} (counting from 0)"
                    raise InputError(f"{shard.name}, {place}: {misfit}") from None
                except OSError as error:
                    raise ReadError(
                        f"{shard.name}: reading failed ({error.strerror or error}); "
                        "check the file and its file system"
                    ) from None
                if row != end:
                    raise InputError(f"{shard.name}: has other rows than it lists; save it again")

    def read_all(self, ranges: Ranges, width: int, check: Callable[[], None]) -> Rows:
        """These rows in one piece, and an array as `dtype`. `check` may raise between chunks."""
        limits = ChunkLimits(max(1, _VALUES_AT_ONCE // width))
        if self.is_typed and ranges:
            chunks = []
            for chunk in self.read(ranges, limits):
                check()
                chunks.append(chunk)
            return joined_rows(chunks)
        if self.can_be_mapped and ranges:
            parts = [self.shards[0].mapped(*rows) for rows in ranges]
            return Rows.of(parts[0] if len(parts) == 1 else np.concatenate(parts))
        rows, filled, carried = np.empty((rows_in(ranges), width), self.dtype), 0, []
        for chunk in self.read(ranges, limits):
            check()
            with np.errstate(over="ignore"):  # such a value makes its row invalid
                rows[filled : filled + len(chunk)] = chunk.array
            filled += len(chunk)
            carried.append(chunk.carried)
        return Rows.of(rows, joined_columns(carried))

    def block_start(self, row: int) -> int:
        """The row from which a reader has to decode, to reach this one."""
        shard, first = self._shard_of(row)
        return first + shard.block_around(row - first)[0]

    def cheaper_cut(self, row: int, share: int, width: int) -> int:
        """Move the start of a share of that size past a block that is costly to enter midway."""
        shard, first = self._shard_of(row)
        start, stop = (first + edge for edge in shard.block_around(row - first))
        is_costly = (row - start) * width > _CHEAP_VALUES
        return stop if is_costly and stop - row <= min((row - start) / 2, share / 4) else row

    def _typed(self, chunk: Rows) -> Rows:
        rows = chunk if chunk.is_typed else from_side_by_side(self._fields, chunk.array)
        rows = rows if self.is_typed else Rows.of(as_array(rows, self.dtype))
        return replace(rows, carried=chunk.carried)

    def _shard_of(self, row: int) -> tuple[Shard, int]:
        index = bisect_right(self._edges, row) - 1
        return self.shards[index], self._edges[index]


def open_shards(
    locations: list[Location], spec: ReadSpec, share_out: ShareOut
) -> tuple[list[Shard], list[str]]:
    """And any notes. Every rank calls this."""
    reader = _reader_of(locations[0])
    reader.load_libraries(locations[0].path)
    return reader.open_all([_checked(each, spec) for each in locations], share_out)


def open_inputs(
    locations: list[Location],
    spec: ReadSpec,
    share_out: ShareOut,
    notes: Sequence[str] = (),
    sample: int = 0,
) -> Inputs:
    """Every rank calls this. `sample` is the files' `sample_digest`."""
    shards, more = open_shards(locations, spec, share_out)
    return Inputs(shards, [*notes, *more], sample, spec)


def in_turn(tasks: Sequence[Callable[[], Any]]) -> list[Any]:
    """A `ShareOut` for one process."""
    return [task() for task in tasks]


def peek_row_shape(locations: list[Location], spec: ReadSpec) -> RowShape:
    reader, spec = _reader_of(locations[0]), replace(spec, width=ANY_WIDTH)
    files = [_checked(each, spec) for each in locations]
    is_grid = locations[0].format.is_grid  # whose row may come from several files
    for shard in reader.open_all(files, in_turn)[0] if is_grid else starmap(reader.open, files):
        if _without_empty([shard]):
            return shard.row_shape
    raise InputError(f"{locations[0].path}: holds no rows; save at least one")


def sample_digest(locations: list[Location]) -> int:
    """A digest of some bytes of some files: enough to tell a stale copy on another host."""
    paths, digest = [location.path for location in locations], len(locations)
    if locations[0].format == TENSOR_FOLDER:
        folder = _reader_of(locations[0]).open(*_checked(locations[0], ReadSpec(1)))
        paths, digest = folder.files, zlib.crc32(repr(folder.numbers).encode())
    elif locations[0].format == ZARR:
        some = locations[:: -(-len(locations) // _SAMPLE_FILES)]
        paths = [path for each in some for path in _first_files(each)] or paths
    for path in paths[:: -(-len(paths) // _SAMPLE_FILES)]:
        if not path.is_file():  # a pipe can be read only once
            continue
        with suppress(OSError), path.open("rb", buffering=0) as file:  # reading has the message
            last = max(0, path.stat().st_size - _SAMPLE_BYTES)
            for place in sorted({last * n // _SAMPLE_PLACES for n in range(_SAMPLE_PLACES + 1)}):
                file.seek(place)
                digest = zlib.crc32(file.read(_SAMPLE_BYTES) + b"%d" % place, digest)
    return digest


def _first_files(store: Location) -> Iterator[Path]:
    """The description and first chunks of each variable. A store may hold millions of files."""
    for name in store.part.split(","):
        files = files_below(store.path / name.strip().lstrip("/"))
        yield from islice(files, _SAMPLE_ZARR_FILES)


def _without_empty(shards: list[Shard]) -> list[Shard]:
    return [shard for shard in shards if not isinstance(shard, EmptyShard)]


def _reader_of(location: Location) -> type[Shard]:
    reader: type[Shard] = pkgutil.resolve_name(location.format.reader)
    return reader


def _checked(location: Location, spec: ReadSpec) -> tuple[Path, ReadSpec]:
    path, kind, part, is_nested = location
    if part and spec.width and not kind.has_datasets:
        raise InputError(
            f"{path}: only HDF5 has datasets, and NetCDF and Zarr variables, to name after a "
            "colon; pick columns with --columns"
        )
    if (spec.columns or spec.keep) and not kind.has_columns:
        remedy = f", and variables are named as in {path}:a,b" if kind.is_grid else ""
        raise InputError(
            f"{path}: its columns have no names; --columns and --keep are for tables" + remedy
        )
    if spec.feature_dims and not kind.is_grid:
        raise InputError(
            f"{path}: --feature-dims is for NetCDF and Zarr; leave it out or, if this is NetCDF, "
            "end its name in .nc"
        )
    return path, replace(spec, dataset=part, is_nested=is_nested)


def _notes_of(shards: list[Shard]) -> list[str]:
    names: dict[str, list[str]] = {}
    for shard in shards:
        for note in shard.notes:
            names.setdefault(note, []).append(shard.name)
    notes = [f"{some_of(each, 1)}: {note}" for note, each in names.items()]
    if len(notes) > _MAX_NOTES:
        notes[_MAX_NOTES:] = [f"and {len(notes) - _MAX_NOTES:,} more notes on shards"]
    return notes
