"""A block of CSV rows as Arrow columns. pyarrow parses the values."""

import io
from bisect import bisect_left
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from mpiinfer.errors import InputError
from mpiinfer.model.fields import Field
from mpiinfer.readers.base import Selection, cut_short
from mpiinfer.readers.csv.layout import FALSE, TRUE, CsvLayout
from mpiinfer.readers.csv.rows import (
    EMPTY,
    MARKED,
    SETTLE_QUOTES,
    cells_as_lines,
    read_cells,
    split_rows,
    without_padding,
)
from mpiinfer.rows.arrow import as_column
from mpiinfer.support.formatting import counted
from mpiinfer.support.textfiles import MISSING, NAME_THE_ENCODING

MANY_COLUMNS = 2**10  # pyarrow takes 20 kB for each column that it converts
_ANY_WHOLE_NUMBER = pa.decimal128(38, 18)  # numpy.savetxt writes that many places


@dataclass
class BlockParser:
    """Parses a block of rows, or names the line that pyarrow refuses."""

    _path: Path
    _layout: CsvLayout
    _selection: Selection
    _are_empty_rows_counted: bool
    _fields: dict[int, Field]  # by column, for a graph
    _dtype: np.dtype[Any]  # for a network

    def columns(self, text: bytes, first_line: int, rows: int, has_gaps: bool) -> list[Any]:
        """The features and then the carried columns, if there are as many `rows` as counted."""
        tidy = b"".join(self._tidy(text, first_line)[1]) if has_gaps else text
        dialect, chosen = self._layout.dialect, self._selection
        # Padding may begin below the lines that the layout was judged by.
        for is_padded in dict.fromkeys([dialect.is_padded, dialect.separator == " "]):
            with suppress(pa.ArrowInvalid):
                cells = without_padding(tidy, dialect) if is_padded else tidy
                columns = self._parse(cells, chosen.features, chosen.carried)
                if not columns or len(columns[0]) == rows:
                    return columns
        raise self._flaw(text, first_line)

    def _tidy(self, text: bytes, first_line: int) -> tuple[list[int], list[bytes]]:
        """Each row that counts, and its line."""
        dialect = self._layout.dialect
        edges, lines, kinds = split_rows(text, dialect, True)
        nulls = (
            dialect.separator.join(
                ["" if dialect.quotes == "none" else '""'] * dialect.width
            ).encode()
            + b"\n"
        )
        taken = np.flatnonzero(
            (kinds <= MARKED) | (self._are_empty_rows_counted & (kinds == EMPTY))
        )
        found = zip(*(each[taken].tolist() for each in (edges, edges[1:], kinds)), strict=True)
        rows = [nulls if kind == EMPTY else text[start:stop] for start, stop, kind in found]
        return (first_line + lines[taken]).tolist(), rows

    def _parse(self, text: bytes, features: tuple[int, ...], carried: tuple[int, ...]) -> list[Any]:
        if set(features) & set(carried):  # pyarrow reads a column as one type only
            return self._parse(text, features, ()) + self._parse(text, (), carried)
        if not features and not carried:  # all are partition keys
            return []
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
        if not field:
            return pa.from_numpy_dtype(self._dtype)
        if field.dtype == np.float16:
            return pa.float32()
        return pa.uint8() if field.dtype.kind == "b" else pa.from_numpy_dtype(field.dtype)

    def _read(self, text: bytes, wanted: dict[int, Any]) -> dict[int, Any]:
        layout, read = self._layout, dict(wanted)
        read |= {at: pa.null() for at in layout.trailing if at not in read}  # which must stay empty
        if len(read) <= MANY_COLUMNS:
            return self._convert(text, layout.dialect.width, read)
        by_type = defaultdict(list)
        found: dict[int, Any] = {}
        for place in sorted(read):
            by_type[read[place]].append(place)
        for kind, places in by_type.items():
            found |= self._convert_as_one(text, places, kind)
        return found

    def _convert_as_one(self, text: bytes, places: list[int], kind: Any) -> dict[int, Any]:
        """Convert many columns of one type as a single long one, and cut that up."""
        if (lines := cells_as_lines(text, self._layout.dialect, places)) is None:
            raise pa.ArrowInvalid("a row has another number of cells")
        cells = self._convert(lines, 1, {0: kind}, is_one_column=True)[0]
        rows, rest = divmod(len(cells), len(places))
        if rest:
            raise pa.ArrowInvalid("a line end lies within a row")
        cells = cells.take(as_column(np.arange(len(cells)).reshape(rows, -1).T.ravel()))
        return {place: cells.slice(index * rows, rows) for index, place in enumerate(places)}

    def _convert(
        self, text: bytes, width: int, read: dict[int, Any], is_one_column: bool = False
    ) -> dict[int, Any]:
        layout, types = self._layout, {str(place): kind for place, kind in read.items()}
        table = pyarrow.csv.read_csv(
            pa.BufferReader(text),
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=len(text) + 1,
                column_names=list(map(str, range(width))),
            ),
            pyarrow.csv.ParseOptions(
                delimiter=layout.dialect.separator,
                quote_char=layout.dialect.quotes != "none" and '"',
                escape_char=layout.dialect.quotes == "backslash" and "\\",
                newlines_in_values=True,
                ignore_empty_lines=not is_one_column,
            ),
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
        if layout.dialect.is_padded:
            rows = [without_padding(row, layout.dialect) for row in rows]
        features, carried = chosen.features, chosen.carried
        row = bisect_left(
            range(len(rows)), True, key=lambda n: is_refused(rows[: n + 1], features, carried)
        )
        if row == len(rows):
            return cut_short(self._path)
        place, width = f"{self._path}, line {lines[row]:,}", layout.dialect.width
        line = io.StringIO(rows[row].decode(errors="replace"), newline="")
        cells, *more = filter(
            None, read_cells(line, layout.dialect.separator, layout.dialect.quotes)
        )
        if more or (b"\n" in rows[row].strip() and layout.dialect.newline == b"\r"):
            return InputError(f"{place}: its line ends are mixed; save the file with one kind")
        if len(cells) != width:
            return InputError(
                f"{place}: has {counted(len(cells), 'cell')}, but other rows have {width:,}; "
                f"give every row as many, with {layout.dialect.separator!r} between, or remove it"
                + (f". {SETTLE_QUOTES}" if b'"' in rows[row] and not layout.dialect.quotes else "")
            )
        if extra := next((cells[at] for at in layout.trailing if cells[at].strip()), None):
            return InputError(
                f"{place}: {extra[:40]!r} lies past the last column of the rows above; remove it"
            )
        at = bisect_left(
            range(len(features)), True, key=lambda n: is_refused([rows[row]], features[: n + 1], ())
        )
        if at == len(features) or self._type_of(features[at]) == pa.string():
            return InputError(f"{place}: not UTF-8 text; {NAME_THE_ENCODING}")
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
