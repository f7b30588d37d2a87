"""A CSV file's rows, a block at a time. pyarrow parses the values."""

import csv
import io
import os
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.csv

from mpiinfer.arrays import spans
from mpiinfer.arrow import as_rows
from mpiinfer.errors import InputError
from mpiinfer.formatting import counted
from mpiinfer.graph import Field, RowShape
from mpiinfer.readers.base import ANY_WIDTH, Chunk, ChunkLimits, ReadSpec, ShareOut, cut_short
from mpiinfer.readers.csv.layout import FALSE, TRUE, CsvLayout, find_layout
from mpiinfer.readers.csv.rows import BLANK, EMPTY, FILLED, MAX_ROW_BYTES, Scan, scan, split_rows
from mpiinfer.readers.table import Selection, TableShard, select, wrong_width
from mpiinfer.readers.typed import field_of_each_value, typed_rows
from mpiinfer.textfiles import MISSING
from mpiinfer.threads import in_order

SEGMENT_BYTES = 2**25
_ANY_WHOLE_NUMBER = pa.decimal128(38, 18)  # numpy.savetxt writes that many places


class CsvShard(TableShard):
    def __init__(self, path: Path, spec: ReadSpec) -> None:
        super().__init__(path, spec)
        self.layout = layout = find_layout(path, spec)
        self.notes += layout.notes
        self._empty_rows, self._fields = spec.empty_rows, spec.fields
        try:
            self.selection = select(path, layout.names, layout.leading | layout.trailing, spec)
            self.row_shape = RowShape((found := len(self.selection.features),))
            if spec.width not in (found, ANY_WIDTH):
                raise wrong_width(path, self.selection, found, spec)
        except InputError as error:
            if layout.has_header or not spec.width:
                raise
            hint = f"if line {layout.first_line} is a header, give --header yes"
            raise InputError(f"{error} ({hint})") from None

    @classmethod
    def finish_opening(cls, shards: list[Self], share_out: ShareOut) -> None:
        super().finish_opening(shards, share_out)
        _count_rows(shards, share_out)

    def types_of(self, places: tuple[int, ...]) -> list[Any]:
        return [pa.string()] * len(places)  # so that 007 stays 007

    def index(self, scans: list[Scan], is_last: bool) -> None:
        """Number the rows and lines of the blocks that `scans` found, which adjoin."""
        line, filled, first_empty = self.layout.first_line, 0, None
        for found in scans:
            if found.first_empty and not first_empty:
                first_empty = line + found.first_empty[0], filled + found.first_empty[1]
            line += sum(block.lines for block in found.blocks)
            filled += sum(block.filled for block in found.blocks)
            if found.is_stuck:
                raise InputError(
                    f"{self.path}, line {line:,}: a quote is never closed, or the row is longer "
                    f"than {MAX_ROW_BYTES >> 20} MiB; correct that line"
                )
        if first_empty and (first_empty[1] < filled or not is_last) and not self._empty_rows:
            raise InputError(
                f"{self.path}, line {first_empty[0]:,}: all its cells are empty, so it may be a "
                "gap, or a row of missing values; "
                "say which with --empty-rows skip or --empty-rows invalid"
            )
        blocks = np.array([block for found in scans for block in found.blocks], np.int64)
        sizes, lines, rows, empty, blank = blocks.reshape(-1, 5).T
        if inner := int((lines - rows - empty - blank).sum()):
            self.notes.append(f"{inner:,} of its line ends lie inside quotes, and end no row")
        if self._empty_rows == "invalid":
            rows = rows + empty
        elif first_empty:
            self.notes.append(
                f"passed over {counted(int(empty.sum()), 'row')} of empty cells; "
                "--empty-rows invalid would count such rows"
            )
        self._places = np.cumsum([self.layout.start, *sizes])
        self._lines = np.cumsum([self.layout.first_line, *lines])
        self._edges = np.cumsum([0, *rows])
        self._has_gaps = empty + blank > 0
        self.count = int(self._edges[-1])

    def read(self, start: int, stop: int, limits: ChunkLimits) -> Iterator[Chunk]:
        first = int(np.searchsorted(self._edges, start, "right")) - 1
        blocks = range(first, int(np.searchsorted(self._edges, stop)))
        blocks_with_rows = (at for at in blocks if self._edges[at] < self._edges[at + 1])
        with self.path.open("rb", buffering=0) as file:
            tasks = (
                partial(self._chunk, file.fileno(), at, start, stop) for at in blocks_with_rows
            )
            yield from in_order(tasks, limits.threads)

    def _chunk(self, descriptor: int, block: int, start: int, stop: int) -> Chunk:
        place, end = self._places[block : block + 2].tolist()
        first, last = self._edges[block : block + 2].tolist()
        text = os.pread(descriptor, end - place, place)
        if len(text) < end - place:
            raise cut_short(self.path)
        chosen, fields = self.selection, self._fields
        kinds = dict(zip(chosen.features, field_of_each_value(fields), strict=False))
        parser = BlockParser(self.path, self.layout, chosen, self._empty_rows == "invalid", kinds)
        columns = parser.columns(text, int(self._lines[block]), last - first, self._has_gaps[block])
        skipped, count = max(0, start - first), min(stop, last) - max(start, first)
        columns = [column.slice(skipped, count) for column in columns]
        features, carried = columns[: len(chosen.features)], columns[len(chosen.features) :]
        rows = (
            typed_rows(fields, features, count, is_csv=True) if fields else as_rows(features, count)
        )
        return Chunk(rows, carried)


def _count_rows(shards: Sequence[CsvShard], share_out: ShareOut) -> None:
    """The ranks scan a part each. A part that began inside a quoted cell is scanned again."""
    segments = [
        (shard, *span)
        for shard in shards
        for span in spans(shard.layout.start, shard.size, SEGMENT_BYTES)
    ]
    scans: dict[int, Scan] = {}
    starts = {index: start for index, (_, start, _) in enumerate(segments)}
    while starts:
        tasks = []
        for index, start in starts.items():
            shard, _, stop = segments[index]
            is_guess = index not in scans and start != shard.layout.start
            tasks.append(partial(scan, shard.path, shard.layout.dialect, start, stop, is_guess))
        scans.update(zip(starts, share_out(tasks), strict=True))
        starts = {
            index: scans[index - 1].stop
            for index in range(1, len(segments))
            if segments[index][0] is segments[index - 1][0]
            and scans[index].start != scans[index - 1].stop
            and not scans[index - 1].is_stuck
        }
    by_shard: dict[CsvShard, list[Scan]] = {shard: [] for shard in shards}
    for index, (shard, _, _) in enumerate(segments):
        by_shard[shard].append(scans[index])
    for shard, found in by_shard.items():
        shard.index(found, shard is shards[-1])


@dataclass
class BlockParser:
    """Parses a block of rows, or names the line that pyarrow refuses."""

    _path: Path
    _layout: CsvLayout
    _selection: Selection
    _are_empty_rows_counted: bool
    _fields: dict[int, Field]  # by column, for a graph

    def columns(self, text: bytes, first_line: int, rows: int, has_gaps: bool) -> list[Any]:
        """The features and then the carried columns, if there are as many `rows` as counted."""
        tidy = b"".join(self._tidy(text, first_line)[1]) if has_gaps else text
        with suppress(pa.ArrowInvalid):
            columns = self._parse(tidy, self._selection.features, self._selection.carried)
            if len(columns[0]) == rows:
                return columns
        raise self._flaw(text, first_line)

    def _tidy(self, text: bytes, first_line: int) -> tuple[list[int], list[bytes]]:
        """Each row that counts, and its line."""
        dialect = self._layout.dialect
        edges, lines, kinds = split_rows(text, dialect, True)
        nulls = dialect.separator.join(['""'] * dialect.width).encode() + b"\n"
        taken = np.flatnonzero(kinds != BLANK if self._are_empty_rows_counted else kinds == FILLED)
        found = zip(*(each[taken].tolist() for each in (edges, edges[1:], kinds)), strict=True)
        rows = [nulls if kind == EMPTY else text[start:stop] for start, stop, kind in found]
        return (first_line + lines[taken]).tolist(), rows

    def _parse(self, text: bytes, features: tuple[int, ...], carried: tuple[int, ...]) -> list[Any]:
        if set(features) & set(carried):  # pyarrow reads a column as one type only
            return self._parse(text, features, ()) + self._parse(text, (), carried)
        types = {at: self._type_of(at) for at in features} | dict.fromkeys(carried, pa.string())
        whole = [at for at in features if pa.types.is_integer(types[at])]
        try:
            found = self._read(text, types)
        except pa.ArrowInvalid:
            if not whole:
                raise
            # pandas writes 3.0 in a column that has a gap. A decimal holds that exactly.
            found = self._read(text, types | dict.fromkeys(whole, _ANY_WHOLE_NUMBER))
            found |= {at: found[at].cast(types[at]) for at in whole}
        return [found[place] for place in features + carried]

    def _type_of(self, place: int) -> Any:
        field = self._fields.get(place)
        if field and field.is_text:
            return pa.string()
        if place in self._layout.booleans:
            return pa.bool_()
        if not field or field.dtype == np.float16:
            return pa.float32()
        return pa.uint8() if field.dtype.kind == "b" else pa.from_numpy_dtype(field.dtype)

    def _read(self, text: bytes, wanted: dict[int, Any]) -> dict[int, Any]:
        layout, read = self._layout, dict(wanted)
        read |= {at: pa.null() for at in layout.trailing if at not in read}  # which must stay empty
        types = {str(place): kind for place, kind in read.items()}
        table = pyarrow.csv.read_csv(
            pa.BufferReader(text),
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=len(text) + 1,
                column_names=list(map(str, range(layout.dialect.width))),
            ),
            pyarrow.csv.ParseOptions(delimiter=layout.dialect.separator, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(
                column_types=types,
                include_columns=list(types),
                null_values=_spaced(*MISSING),
                true_values=_spaced(*TRUE, "1"),
                false_values=_spaced(*FALSE, "0"),
                decimal_point=layout.decimal_mark,
            ),
        )
        return dict(zip(read, table.combine_chunks().to_batches()[0].columns, strict=True))

    def _flaw(self, text: bytes, first_line: int) -> InputError:
        """Describe the first row that pyarrow refuses, since it names no line itself."""

        def is_refused(
            rows: list[bytes], features: tuple[int, ...], carried: tuple[int, ...]
        ) -> bool:
            try:
                return len(self._parse(b"".join(rows), features, carried)[0]) != len(rows)
            except pa.ArrowInvalid:
                return True

        layout, chosen = self._layout, self._selection
        lines, rows = self._tidy(text, first_line)
        features, carried = chosen.features, chosen.carried
        row = bisect_left(
            range(len(rows)), True, key=lambda n: is_refused(rows[: n + 1], features, carried)
        )
        if row == len(rows):
            return cut_short(self._path)
        place, width = f"{self._path}, line {lines[row]:,}", layout.dialect.width
        line = io.StringIO(rows[row].decode(errors="replace"), newline="")
        cells, *more = filter(None, csv.reader(line, delimiter=layout.dialect.separator))
        if more or (b"\n" in rows[row].strip() and layout.dialect.newline == b"\r"):
            return InputError(f"{place}: its line ends are mixed; save the file with one kind")
        if len(cells) != width:
            return InputError(
                f"{place}: has {counted(len(cells), 'cell')}, but other rows have {width:,}; "
                f"give every row as many, with {layout.dialect.separator!r} between, or remove it"
            )
        if extra := next((cells[at] for at in layout.trailing if cells[at].strip()), None):
            return InputError(
                f"{place}: {extra[:40]!r} lies past the last column of the rows above; remove it"
            )
        at = bisect_left(
            range(len(features)), True, key=lambda n: is_refused([rows[row]], features[: n + 1], ())
        )
        if at == len(features) or self._type_of(features[at]) == pa.string():
            return InputError(f"{place}: not UTF-8 text; save the file as CSV in UTF-8")
        kind = "True or False" if features[at] in layout.booleans else "a number"
        remedy = f"write numbers such as -1234{layout.decimal_mark}5, and nothing for a missing one"
        if pa.types.is_integer(whole := self._type_of(features[at])):
            kind = f"a whole number in {whole}, which the model takes"
            remedy = "write numbers such as 1234, and nothing for a missing one"
        if lines[row] == layout.first_line:
            remedy += "; name a column of text with --keep"
            if not layout.has_header:
                remedy += ", or a header with --header yes"
        return InputError(
            f"{place}, column {layout.names[features[at]]!r}: "
            f"{cells[features[at]][:40]!r} is not {kind}; {remedy}"
        )


def _spaced(*words: str) -> list[str]:
    """Each word with and without spaces around it, which pyarrow strips only from numbers."""
    return [form.format(word) for word in words for form in ("{}", " {}", "{} ", " {} ")]
