"""A CSV file's rows, a block at a time."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from mpiinfer.errors import InputError
from mpiinfer.model.base import RowShape
from mpiinfer.readers.base import ANY_WIDTH, ChunkLimits, ReadSpec, ShareOut, cut_short
from mpiinfer.readers.csv.layout import find_layout
from mpiinfer.readers.csv.parser import MANY_COLUMNS, BlockParser
from mpiinfer.readers.csv.rows import MAX_ROW_BYTES, SETTLE_QUOTES, Scan, scan
from mpiinfer.readers.table import TableShard, wrong_width
from mpiinfer.readers.text import Text, TextFile
from mpiinfer.readers.typed import field_of_each_value, typed_rows
from mpiinfer.rows.arrays import spans
from mpiinfer.rows.arrow import as_rows
from mpiinfer.rows.block import Rows
from mpiinfer.support.formatting import counted
from mpiinfer.support.threads import in_order

SEGMENT_BYTES = 2**25


class CsvShard(TableShard):
    def __init__(self, path: Path, spec: ReadSpec) -> None:
        super().__init__(path, spec)
        self.source = TextFile(path, spec.encoding)
        self.layout = layout = find_layout(self.source, spec)
        self.notes += layout.notes
        self.decimal_mark = layout.decimal_mark
        self._empty_rows, self._fields = spec.empty_rows, spec.fields
        try:
            self.select(layout.names, layout.leading | layout.trailing, spec)
            texts = self.selection.named([p for p in self.selection.features if p in layout.texts])
            self.row_shape = RowShape((found := len(self.selection.features),), {}, tuple(texts))
            if spec.width not in (found, ANY_WIDTH):
                raise wrong_width(path, self.selection, found, spec)
        except InputError as error:
            if layout.has_header or not spec.width:
                raise
            hint = f"if line {layout.first_line} is a header, give --header yes"
            raise InputError(f"{error} ({hint})") from None
        fields = dict(zip(self.selection.features, field_of_each_value(spec.fields), strict=False))
        for place in self.selection.features:
            if place >= layout.dialect.width:
                self.take_key_as_feature(self.selection.names[place], fields.get(place))
        if 0 in self.selection.features and not (0 in fields and fields[0].is_text):
            self.layout = layout._replace(dialect=layout.dialect._replace(starts_with_number=True))

    @classmethod
    def finish_opening(cls, shards: list[Self], share_out: ShareOut) -> None:
        super().finish_opening(shards, share_out)
        _count_rows(shards, share_out)

    def type_of(self, name: str) -> Any:
        return pa.string()  # so that 007 stays 007

    def block_around(self, row: int) -> tuple[int, int]:
        return (0, self.count) if self.source.is_sequential else (row, row + 1)

    def segments(self) -> list[tuple[int, int]]:
        """The spans of bytes that ranks can scan apart."""
        if self.source.is_sequential:
            return [(self.layout.start, sys.maxsize)]
        return list(spans(self.layout.start, self.size, SEGMENT_BYTES))

    def index(self, scans: list[Scan], is_last: bool) -> None:
        """Number the rows and lines of the blocks that `scans` found, which adjoin."""
        line, filled, first_empty, first_marked = self.layout.first_line, 0, None, None
        for found in scans:
            if found.first_stray is not None:
                raise InputError(
                    f"{self.path}, line {line + found.first_stray:,}: a quote there may be part of "
                    f"the text, and would then hide cells or rows. {SETTLE_QUOTES}"
                )
            if found.first_marked is not None and not first_marked:
                first_marked = line + found.first_marked
            if found.first_empty and not first_empty:
                first_empty = line + found.first_empty[0], filled + found.first_empty[1]
            line += sum(block.lines for block in found.blocks)
            filled += sum(block.filled + block.marked for block in found.blocks)
            if found.is_stuck:
                raise InputError(
                    f"{self.path}, line {line:,}: a quote is never closed, or the row is longer "
                    f"than {MAX_ROW_BYTES >> 20} MiB; correct that line. {SETTLE_QUOTES}"
                )
        if first_empty and (first_empty[1] < filled or not is_last) and not self._empty_rows:
            raise InputError(
                f"{self.path}, line {first_empty[0]:,}: all its cells are empty, so it may be a "
                "gap, or a row of missing values; "
                "say which with --empty-rows skip or --empty-rows invalid"
            )
        blocks = np.array([block for found in scans for block in found.blocks], np.int64)
        sizes, lines, plain, marked, empty, blank, comments = blocks.reshape(-1, 7).T
        if first_marked and plain.any() and not self.layout.dialect.comments:
            raise InputError(
                f"{self.path}, line {first_marked:,}: it starts with #, so it may be a comment, or "
                "a row with such an id; say which with --comments yes or --comments no"
            )
        rows = plain + marked
        if comments.any():
            self.notes.append(f"skipped {counted(int(comments.sum()), 'line')} starting with #")
        if inner := int((lines - rows - empty - blank - comments).sum()):
            self.notes.append(f"{inner:,} of its line ends lie inside quotes, and end no row")
        if self._empty_rows == "invalid":
            rows = rows + empty
        elif first_empty:
            self.notes.append(
                f"skipped {counted(int(empty.sum()), 'row')} of empty cells; "
                "--empty-rows invalid would count such rows"
            )
        self._places = np.cumsum([self.layout.start, *sizes])
        self._lines = np.cumsum([self.layout.first_line, *lines])
        self._edges = np.cumsum([0, *rows])
        self._has_gaps = empty + blank + comments > 0
        self.count = int(self._edges[-1])

    def read(self, start: int, stop: int, limits: ChunkLimits) -> Iterator[Rows]:
        first = int(np.searchsorted(self._edges, start, "right")) - 1
        blocks = range(first, int(np.searchsorted(self._edges, stop)))
        blocks_with_rows = (at for at in blocks if self._edges[at] < self._edges[at + 1])
        chosen, width = self.selection, self.layout.dialect.width
        in_file = replace(
            chosen,
            features=tuple(place for place in chosen.features if place < width),
            kept=tuple(place for place in chosen.carried if place < width),
            truth=(),
        )
        kinds = dict(zip(chosen.features, field_of_each_value(self._fields), strict=False))
        are_counted = self._empty_rows == "invalid"
        parser = BlockParser(self.path, self.layout, in_file, are_counted, kinds, self.dtype)
        with self.source.open() as file:
            tasks = (
                partial(self._chunk, parser, self._text_of(file, at), at, start, stop)
                for at in blocks_with_rows
            )
            # Python's work on so many columns gains nothing from threads, and each takes memory.
            yield from in_order(tasks, 1 if len(chosen.features) > MANY_COLUMNS else limits.threads)

    def _text_of(self, file: Text, block: int) -> bytes:
        place, end = self._places[block : block + 2].tolist()
        if len(text := file.read(place, end - place)) < end - place:
            raise cut_short(self.path)
        return text

    def _chunk(self, parser: BlockParser, text: bytes, block: int, start: int, stop: int) -> Rows:
        first, last = self._edges[block : block + 2].tolist()
        columns = parser.columns(text, int(self._lines[block]), last - first, self._has_gaps[block])
        skipped, count = max(0, start - first), min(stop, last) - max(start, first)
        if count < last - first:
            columns = [column.slice(skipped, count) for column in columns]
        chosen, fields = self.selection, self._fields
        kinds = [*[None] * len(chosen.features), *self.carried_types]
        for index, place in enumerate(chosen.features + chosen.carried if self._keys else ()):
            if place >= self.layout.dialect.width:
                columns.insert(index, self.key_column(chosen.names[place], count, kinds[index]))
        features, carried = columns[: len(chosen.features)], columns[len(chosen.features) :]
        if fields:
            return replace(typed_rows(fields, features, count, is_csv=True), carried=carried)
        return Rows.of(as_rows(features, count, self.dtype), carried)


def _count_rows(shards: Sequence[CsvShard], share_out: ShareOut) -> None:
    """The ranks scan a part each. A part that began inside a quoted cell is scanned again."""
    segments = [(shard, *span) for shard in shards for span in shard.segments()]
    scans: dict[int, Scan] = {}
    starts = {index: start for index, (_, start, _) in enumerate(segments)}
    while starts:
        tasks = []
        for index, start in starts.items():
            shard, _, stop = segments[index]
            is_guess = index not in scans and start != shard.layout.start
            tasks.append(partial(scan, shard.source, shard.layout.dialect, start, stop, is_guess))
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
