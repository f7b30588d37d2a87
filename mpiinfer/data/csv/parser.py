"""A block of CSV as pyarrow's columns, or a message on the line that pyarrow refuses."""

import csv
import io
from bisect import bisect_left
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from mpiinfer.data.columns import Selection
from mpiinfer.data.csv.cells import FALSE, TRUE
from mpiinfer.data.csv.layout import Layout
from mpiinfer.data.csv.rows import BLANK, EMPTY, FILLED, split_rows
from mpiinfer.data.shard import cut_short
from mpiinfer.errors import InputError
from mpiinfer.report.layout import counted
from mpiinfer.textfiles import MISSING


@dataclass
class Parser:
    _path: Path
    _layout: Layout
    _selection: Selection
    _are_empty_rows_counted: bool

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
        layout = self._layout
        numbers = {at: pa.bool_() if at in layout.booleans else pa.float32() for at in features}
        texts = dict.fromkeys(carried, pa.string())
        if numbers.keys() & texts.keys():  # pyarrow reads a column as one type only
            return self._parse(text, features, ()) + self._parse(text, (), carried)
        read = numbers | texts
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
        found = dict(zip(read, table.combine_chunks().to_batches()[0].columns, strict=True))
        return [found[place] for place in features + carried]

    def _flaw(self, text: bytes, first_line: int) -> InputError:
        """pyarrow names no line, so find the first row that it refuses."""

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
        if at == len(features):
            return InputError(f"{place}: not UTF-8 text; save the file as CSV in UTF-8")
        kind = "True or False" if features[at] in layout.booleans else "a number"
        remedy = f"write numbers such as -1234{layout.decimal_mark}5, and nothing for a missing one"
        if lines[row] == layout.first_line:
            remedy += "; name a column of text with --keep"
            remedy += ", or a header with --header yes" * (not layout.has_header)
        return InputError(
            f"{place}, column {layout.names[features[at]]!r}: "
            f"{cells[features[at]][:40]!r} is not {kind}; {remedy}"
        )


def _spaced(*words: str) -> list[str]:
    """pyarrow takes the spaces off numbers only."""
    return [form.format(word) for word in words for form in ("{}", " {}", "{} ", " {} ")]
