"""JSON Lines. pyarrow parses each block twice: to count its rows and learn its types, then to read.

So a key that first appears late, or a number that is whole for a million lines, changes nothing.
"""

import re
import sys
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.json

from mpiinfer.errors import InputError, unreadable
from mpiinfer.readers.arrow_table import ArrowShard, column_at
from mpiinfer.readers.base import (
    ChunkLimits,
    EmptyShard,
    NoRows,
    ReadSpec,
    Shard,
    ShareOut,
    cut_short,
)
from mpiinfer.readers.text import Text, TextFile
from mpiinfer.rows.arrays import spans
from mpiinfer.rows.arrow import as_values
from mpiinfer.rows.block import Rows
from mpiinfer.support.threads import in_order

BLOCK_BYTES, SEGMENT_BYTES, MAX_LINE_BYTES = 2**20, 2**23, 2**24
_LOOK_AHEAD = 2**15


class _Scan(NamedTuple):
    """Of the lines that start in some span of a file."""

    blocks: list[tuple[int, int, int]]  # each one's start, size and rows
    schema: Any
    with_nulls: set[str]


class JsonLinesShard(ArrowShard):
    def __init__(self, path: Path, spec: ReadSpec, scan: _Scan | None = None) -> None:
        """With no scan it has only its first block, which shows the shape of a row."""
        super().__init__(path, spec)
        self._source = TextFile(path, spec.encoding)
        scan = scan or _scan(self._source, 0, BLOCK_BYTES)
        self._schema, self._blocks = scan.schema, np.array(scan.blocks, np.int64).reshape(-1, 3)
        self._edges = np.cumsum([0, *self._blocks[:, 2]])
        self.count = int(self._edges[-1])
        if not self.count:
            raise NoRows
        if not scan.schema.names:
            raise InputError(f"{path}: its objects have no keys; give each its columns")
        self._choose_among(scan.schema, (), spec)
        self.with_nulls = {*self.with_nulls, *scan.with_nulls}

    @classmethod
    def open_all(
        cls, files: Sequence[tuple[Path, ReadSpec]], share_out: ShareOut
    ) -> tuple[list[Shard], list[str]]:
        """All shards get the same columns, since a key that is left out is a null."""
        sources = [TextFile(path, spec.encoding) for path, spec in files]
        segments = [(source, *span) for source in sources for span in _segments(source)]
        scans = share_out([partial(_scan, *each) for each in segments])
        blocks: dict[TextFile, list[tuple[int, int, int]]] = {source: [] for source in sources}
        whole = _Scan([], pa.schema([]), set())
        for (source, start, _), scan in zip(segments, scans, strict=True):
            blocks[source] += scan.blocks
            if scan.blocks:  # `whole` keeps one block, just to show that it has rows
                whole = _joined(whole, scan, source, start)._replace(blocks=scan.blocks[:1])
        shards: list[Shard] = [
            cls(path, spec, whole._replace(blocks=own)) if own else EmptyShard(path, spec)
            for (path, spec), own in zip(files, blocks.values(), strict=True)
        ]
        if readable := [shard for shard in shards if isinstance(shard, cls)]:
            cls.finish_opening(readable, share_out)
        return shards, []

    def block_around(self, row: int) -> tuple[int, int]:
        return (0, self.count) if self._source.is_sequential else (row, row + 1)

    def read(self, start: int, stop: int, limits: ChunkLimits) -> Iterator[Rows]:
        chosen = self.selection
        names = [n for n in chosen.named(chosen.features + chosen.carried) if n not in self._keys]
        paths = {name: self._paths.get(name, (name,)) for name in names}
        tops = {path[0] for path in paths.values()}
        schema = pa.schema([field for field in self._schema if field.name in tops])

        def chunk(text: bytes, block: int) -> Rows:
            first, last = self._edges[block : block + 2].tolist()
            try:
                table = _parse(text, schema).combine_chunks()
            except pa.ArrowInvalid:
                raise cut_short(self.path) from None
            if len(table) != last - first:
                raise cut_short(self.path)
            batch = table.to_batches()[0][max(0, start - first) : stop - first]
            columns = {name: column_at(batch, path) for name, path in paths.items()}
            for name in set(chosen.named(chosen.kept)) & columns.keys():
                self._require_exact(paths[name][-1], columns[name], text)
            return self._chunk(columns, max(start, first), len(batch))

        first_block = int(np.searchsorted(self._edges, start, "right")) - 1
        with self._source.open() as file:
            tasks = (
                partial(chunk, file.read(*self._blocks[at, :2].tolist()), at)
                for at in range(first_block, int(np.searchsorted(self._edges, stop)))
            )
            yield from in_order(tasks, limits.threads)

    def _first_batches(self, name: str) -> Iterator[Any]:
        with self._source.open() as file:
            for start, size, _ in self._blocks.tolist():
                yield from _parse(file.read(start, size), self._schema).to_batches()

    def _require_exact(self, key: str, column: Any, text: bytes) -> None:
        """pyarrow takes an id past int64, or one beside a fraction, as the nearest float."""
        if column.type == pa.float64() and (abs(np.asarray(as_values(column))) >= 2**53).any():
            pattern = rb'"%b"\s*:\s*(-?[0-9]{16,})\s*[,}]' % re.escape(key.encode())
            if found := re.search(pattern, text):
                raise InputError(
                    f"{self.path}: {key!r} holds {found[1][:40].decode()}, which would be rounded "
                    "as a float; write such ids as text, in quotes"
                )


def _segments(source: TextFile) -> list[tuple[int, int]]:
    if source.is_sequential:
        return [(0, sys.maxsize)]
    return list(spans(0, source.path.stat().st_size, SEGMENT_BYTES))


def _scan(source: TextFile, start: int, stop: int) -> _Scan:
    found = _Scan([], pa.schema([]), set())
    try:
        with source.open() as file:
            place = start and start - 1 + len(_lines(file, source, start - 1, 1))
            while place < stop and (
                text := _lines(file, source, place, min(BLOCK_BYTES, stop - place))
            ):
                try:
                    table = _parse(text)
                except pa.ArrowInvalid:
                    raise _flaw(source, place, text) from None
                if len(table):
                    schema = pa.schema(
                        [field.with_type(_as_written(field.type)) for field in table.schema]
                    )
                    nulls = {
                        n for n, c in zip(schema.names, table.columns, strict=True) if c.null_count
                    }
                    block = _Scan([(place, len(text), len(table))], schema, nulls)
                    found = _joined(found, block, source, place)
                place += len(text)
    except OSError as error:
        raise unreadable(source.path, error) from None
    return found


def _joined(one: _Scan, other: _Scan, source: TextFile, place: int) -> _Scan:
    try:
        schema = pa.unify_schemas([one.schema, other.schema], promote_options="permissive")
    except pa.ArrowException as error:
        raise InputError(
            f"{source.path}, from line {_line_at(source, place):,} on: a key changes its type "
            f"({error}); give it one type in all lines, or null"
        ) from None
    absent = {*one.schema.names} ^ {*other.schema.names} if one.blocks else set()
    return _Scan(one.blocks + other.blocks, schema, one.with_nulls | other.with_nulls | absent)


def _lines(file: Text, source: TextFile, place: int, size: int) -> bytes:
    """So many bytes, and the rest of the last line."""
    for more in (_LOOK_AHEAD, MAX_LINE_BYTES):
        text = file.read(place, size + more)
        if (end := text.find(b"\n", size - 1) + 1) or len(text) < size + more:
            return text[:end] if end else text
    raise InputError(
        f"{source.path}, line {_line_at(source, place + size - 1):,}: longer than "
        f"{MAX_LINE_BYTES >> 20} MiB; put each object on a line of its own"
    )


def _parse(text: bytes, schema: Any = None) -> Any:
    return pyarrow.json.read_json(
        pa.BufferReader(text),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
        pyarrow.json.ParseOptions(
            schema, unexpected_field_behavior="infer" if schema is None else "ignore"
        ),
    )


def _as_written(kind: Any) -> Any:
    """Text that looks like a date stays text."""
    if pa.types.is_list(kind):
        return pa.list_(_as_written(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_as_written(field.type)) for field in kind])
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _flaw(source: TextFile, place: int, text: bytes) -> InputError:
    """Find the first line that pyarrow refuses, since it names none."""
    lines, causes = text.split(b"\n"), {}

    def is_refused(last: int) -> bool:
        try:
            _parse(b"\n".join([*lines[: last + 1], b""]))
        except pa.ArrowInvalid as error:
            causes[last] = re.sub(r" in row \d+", "", str(error))[:200].strip()
        return last in causes

    at = bisect_left(range(len(lines)), True, key=is_refused)
    return InputError(
        f"{source.path}, line {_line_at(source, place) + at:,}: {causes.get(at, 'not JSON')}; "
        "put one whole object on each line, in UTF-8, and give each key one type"
    )


def _line_at(source: TextFile, place: int) -> int:
    with source.open() as file:
        blocks = (file.read(a, b - a) for a, b in spans(0, place, SEGMENT_BYTES))
        return 1 + sum(block.count(b"\n") for block in blocks)
