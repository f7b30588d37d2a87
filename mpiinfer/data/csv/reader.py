"""A CSV file's rows, a block at a time."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from mpiinfer.data.columns import Selection, select, wrong_width
from mpiinfer.data.csv.layout import find_layout
from mpiinfer.data.csv.parser import Parser
from mpiinfer.data.csv.rows import MAX_ROW_BYTES, Scan, scan
from mpiinfer.data.shard import Chunk, Pace, Shard, Wanted, cut_short, spans
from mpiinfer.data.tables import as_rows
from mpiinfer.errors import InputError
from mpiinfer.report.layout import counted
from mpiinfer.workers import in_order

if TYPE_CHECKING:
    from mpiinfer.data.inputs import ShareOut

SEGMENT_BYTES = 2**25


class CsvShard(Shard):
    selection: Selection

    def __init__(self, path: Path, wanted: Wanted) -> None:
        super().__init__(path)
        self.layout = layout = find_layout(path, wanted)
        self.notes += layout.notes
        self._empty_rows = wanted.table.empty_rows
        try:
            self.selection = select(path, layout.names, layout.leading | layout.trailing, wanted)
            if (found := len(self.selection.features)) != wanted.width:
                raise wrong_width(path, self.selection, found, wanted)
        except InputError as error:
            hint = f" (if line {layout.first_line} is a header, give --header yes)"
            raise InputError(
                f"{error}{hint * (wanted.width > 0 and not layout.has_header)}"
            ) from None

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

    def read(self, start: int, stop: int, pace: Pace) -> Iterator[Chunk]:
        first = int(np.searchsorted(self._edges, start, "right")) - 1
        blocks = range(first, int(np.searchsorted(self._edges, stop)))
        blocks_with_rows = (at for at in blocks if self._edges[at] < self._edges[at + 1])
        with self.path.open("rb", buffering=0) as file:
            tasks = (
                partial(self._chunk, file.fileno(), at, start, stop) for at in blocks_with_rows
            )
            yield from in_order(tasks, pace.threads)

    def _chunk(self, descriptor: int, block: int, start: int, stop: int) -> Chunk:
        place, end = self._places[block : block + 2].tolist()
        first, last = self._edges[block : block + 2].tolist()
        text = os.pread(descriptor, end - place, place)
        if len(text) < end - place:
            raise cut_short(self.path)
        chosen = self.selection
        parser = Parser(self.path, self.layout, chosen, self._empty_rows == "invalid")
        columns = parser.columns(text, int(self._lines[block]), last - first, self._has_gaps[block])
        count = len(chosen.features)
        chunk = Chunk(as_rows(columns[:count], last - first), columns[count:])
        return chunk.cut(max(0, start - first), stop - first)


def count_rows(shards: list[CsvShard], share_out: "ShareOut") -> None:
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
