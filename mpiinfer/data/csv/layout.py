"""How a CSV file was saved, judged by its first lines."""

import codecs
import csv
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import multimode
from typing import NamedTuple

from mpiinfer.data.csv.rows import MAX_ROW_BYTES, Dialect
from mpiinfer.data.shard import Wanted
from mpiinfer.errors import InputError
from mpiinfer.textfiles import is_number

NULLS = ["", " ", "?", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "<NA>"]
TRUE, FALSE = ["True", "TRUE", "true"], ["False", "FALSE", "false"]

_SEPARATORS = "\t;|, \x1f"  # the last stands for none; of two that fit as well, the first wins
_SAMPLE_BYTES, _SAMPLE_LINES, _MAX_TITLE_LINES = 2**17, 200, 30
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")

csv.field_size_limit(MAX_ROW_BYTES)


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    start: int  # the first byte after any title and header
    first_line: int
    names: list[str]
    has_header: bool
    spare: set[int]  # an unnamed index, and what trailing separators make
    booleans: set[int]
    decimal_mark: str
    notes: list[str]


class _Row(NamedTuple):
    line: int  # its first, counting from 0
    next_line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def find_layout(path: Path, wanted: Wanted) -> Layout:
    def is_value(cell: str) -> bool:
        return _is_figure(cell) or cell in TRUE or cell in FALSE or cell.casefold() in classes

    classes = {name.casefold() for name in wanted.classes}
    bom, lines = _first_lines(path)
    texts = [line.decode(errors="surrogateescape") for line in lines]
    readings = {mark: _rows(texts, mark) for mark in _SEPARATORS if mark in "".join(texts) + "\x1f"}
    separator = max(readings, key=lambda mark: _fit(readings[mark], is_value))
    rows = readings[separator]
    if not rows:
        raise InputError(f"{path}: holds no rows; save at least one")
    body = rows[len(rows) // 2 :]  # below any title and header
    width = max(multimode(len(row.cells) for row in body))
    body = [row for row in body if len(row.cells) == width]
    by_column = list(zip(*(row.cells for row in body), strict=True))
    numeric = [place for place, cells in enumerate(by_column) if any(map(is_value, cells))]
    notes: list[str] = []
    top, has_header = _Head(path, rows, width, numeric, is_value, wanted, notes).find()
    if top:
        notes.append(f"passed over the title in lines 1 to {rows[top - 1].next_line}")

    data = [row for row in rows[top + has_header :] if len(row.cells) == width]
    columns = [[row.cells[place] for row in data] for place in range(width)]
    names = [f"column{place + 1}" for place in range(width)]
    given = _names(path, rows[top], columns) if has_header else [""] * width
    spare = {0} if has_header and not given[0] and width > 1 else set()
    for place in reversed(range(wanted.width or 1, width)):
        if given[place] or any(columns[place]):
            break
        spare.add(place)
    first_line = rows[top].next_line if has_header else rows[top].line if top else 0
    return Layout(
        Dialect(
            separator, b"\r" if lines[0].endswith(b"\r") and not _has_lf(lines) else b"\n", width
        ),
        bom + sum(map(len, lines[:first_line])),
        first_line + 1,
        [name or usual for name, usual in zip(given, names, strict=True)],
        has_header,
        spare,
        {place for place, cells in enumerate(columns) if set(cells) & {*TRUE, *FALSE}},
        "." if separator == "," or not wanted.width else _decimal_mark(path, data, separator),
        notes,
    )


def _first_lines(path: Path) -> tuple[int, list[bytes]]:
    """The length of any BOM, and the whole lines that follow it."""
    with path.open("rb") as file:
        head = file.read(_SAMPLE_BYTES)
        while len(lines := head.splitlines(keepends=True)) < _MAX_TITLE_LINES + 10:
            if len(head) > 2 * MAX_ROW_BYTES or not (more := file.read(len(head))):
                break
            head += more
        is_whole = not file.read(1)
    if b"\0" in head[:_SAMPLE_BYTES]:
        raise InputError(f"{path}: not UTF-8 text (it may be UTF-16); save it as CSV in UTF-8")
    if not is_whole and len(lines) < 2:
        raise InputError(f"{path}, line 1: longer than {MAX_ROW_BYTES >> 20} MiB; is it a table?")
    bom = len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
    lines = head[bom:].splitlines(keepends=True)
    return bom, lines[: min(_SAMPLE_LINES, len(lines) - (not is_whole))]


def _has_lf(lines: list[bytes]) -> bool:
    return any(line.endswith(b"\n") for line in lines)


def _rows(lines: list[str], separator: str) -> list[_Row]:
    """Those that hold anything."""
    reader, rows, line = csv.reader(lines, delimiter=separator), [], 0
    for cells in reader:
        rows.append(_Row(line, reader.line_num, [cell.strip() for cell in cells]))
        line = reader.line_num
    return [row for row in rows if row.filled]


def _fit(rows: list[_Row], is_value: Callable[[str], bool]) -> int:
    return sum(is_value(cell) for row in rows[-10:] for cell in row.cells)


def _is_figure(cell: str) -> bool:
    return is_number(cell.replace(",", ".", 1)) and cell not in NULLS


@dataclass
class _Head:
    """Tells titles, the header and the data apart. A row of data is never taken for the others."""

    path: Path
    rows: list[_Row]
    width: int
    numeric: list[int]
    is_value: Callable[[str], bool]
    wanted: Wanted
    notes: list[str]

    def find(self) -> tuple[int, bool]:
        """The first row that is no title, and whether it is a header."""
        rows = list(islice(self.rows, _MAX_TITLE_LINES))
        top = next((index for index, row in enumerate(rows) if self._is_full(row)), 0)
        if len(rows[top].cells) < self.width and top + 1 < len(rows):  # a title with commas in it?
            below = rows[top + 1]
            top += self._is_full(below) and not self._may_be_data(below)
        answer = self.wanted.table.header
        has_header = answer == "yes" if answer else self._is_header(top)
        if not has_header:  # then a line with any value in it may be a row with a flaw
            top = next((index for index in range(top) if self._may_be_data(rows[index])), top)
        return top, has_header

    def _is_full(self, row: _Row) -> bool:
        is_pandas_header = row.cells[:1] == [""] and row.filled == self.width - 1
        has_most = 2 * row.filled > self.width and row.filled <= self.width
        return (
            len(row.cells) >= self.width - 1
            and (has_most or is_pandas_header)
            and not (len(row.cells) < self.width and self.width <= 2)
        )

    def _may_be_data(self, row: _Row) -> bool:
        return any(self.is_value(cell) or cell in NULLS[2:] for cell in row.cells)

    def _is_header(self, top: int) -> bool:
        row, table = self.rows[top], self.wanted.table
        asked = {name.casefold() for name in (*table.columns, *table.keep, self.wanted.truth or "")}
        if any(cell and cell.casefold() in asked and not _is_figure(cell) for cell in row.cells):
            return True
        cells = [row.cells[place] for place in self.numeric if place < len(row.cells)] or row.cells
        values = [cell for cell in cells if self.is_value(cell)]
        has_words = any(cell not in NULLS and not self.is_value(cell) for cell in cells)
        if not values:
            return has_words
        if not self.wanted.width or values != list(map(str, range(len(values)))):
            return False
        if len(values) < self.wanted.width and not table.columns:
            return False
        return self._are_names(top, len(values), has_words)

    def _are_names(self, top: int, count: int, has_words: bool) -> bool:
        """pandas calls the columns of an array 0, 1, 2 and so on."""
        row = self.rows[top]
        below = [cell for each in self.rows[top + 1 : top + 2] for cell in each.cells[-count:]]
        if below == list(map(str, range(count, 2 * count))):
            return False
        has_index = count < self.width and (has_words or not row.cells[0])
        has_floats = bool(below) and not any(cell.lstrip("-").isdecimal() for cell in below)
        if not (has_index or (count >= 8 and below) or (count >= 3 and has_floats)):
            raise InputError(
                f"{self.path}, line {row.line + 1}: it counts from 0, so it may be a row, or the "
                "header that pandas writes; say which with --header no or --header yes"
            )
        self.notes.append(
            f"took line {row.line + 1} for a header; if it is a row, give --header no"
        )
        return True


def _names(path: Path, header: _Row, columns: list[list[str]]) -> list[str]:
    names, width = [header.cells[0].removeprefix("# "), *header.cells[1:]], len(columns)
    place = f"{path}, line {header.line + 1}"
    if names[0] == "#" and len(names) > width:  # numpy.savetxt's, between spaces
        names = names[1:]
    if re.search("[\udc80-\udcff]", "".join(names)):
        raise InputError(f"{place}: not UTF-8 text; save the file as CSV in UTF-8")
    if len(names) == width - 1:  # R names no index, and a row may end in a separator
        return ["", *names] if any(columns[-1]) else [*names, ""]
    if len(names) < width or any(names[width:]):
        raise InputError(
            f"{place}: the header has {len(names)} cells, but the rows have {width}; "
            "give every line the same number"
        )
    return names[:width]


def _decimal_mark(path: Path, rows: list[_Row], separator: str) -> str:
    """Semicolons come from places that write 1,5 for 1.5, and 1.500 for 1500."""
    for mark in ",.":
        found = [(r.line, c) for r in rows for c in r.cells if mark in c and _is_figure(c)]
        if not all(_THOUSANDS.fullmatch(cell) for _, cell in found):
            return mark
        has_integers = any(cell.isdecimal() for row in rows for cell in row.cells[1:])
        if found and (mark == "," or (separator == ";" and has_integers)):
            line, cell = found[0]
            raise InputError(
                f"{path}, line {line + 1}: {cell!r} may be a fraction or thousands; save the file "
                "with commas between cells, decimal points, and no mark for thousands"
            )
    return "."
