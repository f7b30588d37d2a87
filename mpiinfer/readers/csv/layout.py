"""How a CSV file was saved, judged by its first lines: its separator, title, header and data.

A doubtful line is taken as data, or the file is refused.
"""

import codecs
import csv
import re
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from statistics import multimode
from typing import NamedTuple

from mpiinfer.errors import InputError
from mpiinfer.formatting import exported_name
from mpiinfer.readers.base import ReadSpec
from mpiinfer.readers.csv.rows import MAX_ROW_BYTES, Dialect
from mpiinfer.textfiles import MISSING, is_number

TRUE, FALSE = ("True", "TRUE", "true"), ("False", "FALSE", "false")
MAX_TITLE_LINES = 30

_SAMPLE_BYTES, _SAMPLE_LINES = 2**17, 200
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]")

csv.field_size_limit(MAX_ROW_BYTES)
_NO_SEPARATOR = "\x1f"
_SEPARATORS = f"\t;,| {_NO_SEPARATOR}"  # of two that fit as well, the first wins
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")


class Row(NamedTuple):
    line: int  # its first, counting from 0
    next_line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def is_figure(cell: str) -> bool:
    return is_number(cell.replace(",", ".", 1)) and cell not in MISSING


def is_placeholder(cell: str) -> bool:
    """What stands where a value should, and could not be a name."""
    return cell in MISSING or bool(_SPREADSHEET_ERROR.fullmatch(cell))


def first_lines(path: Path) -> tuple[int, list[bytes]]:
    """The length of any BOM, and the whole lines that follow it."""
    with path.open("rb") as file:
        head = file.read(_SAMPLE_BYTES)
        while len(head.splitlines()) <= _SAMPLE_LINES and len(head) <= MAX_ROW_BYTES:
            if not (more := file.read(len(head))):
                break
            head += more
        is_whole = not file.read(1)
    if b"\0" in head[:_SAMPLE_BYTES]:
        raise InputError(f"{path}: not UTF-8 text (it may be UTF-16); save it as CSV in UTF-8")
    bom = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
    lines = head[bom:].splitlines(keepends=True)
    if not is_whole and len(lines) < 2:
        raise InputError(f"{path}, line 1: longer than {MAX_ROW_BYTES >> 20} MiB; is it a table?")
    return bom, lines[: min(_SAMPLE_LINES, len(lines) - (not is_whole))]


def filled_rows(lines: list[str], separator: str) -> list[Row]:
    reader, rows, line = csv.reader(lines, delimiter=separator), [], 0
    try:
        for cells in reader:
            rows.append(Row(line, reader.line_num, [cell.strip() for cell in cells]))
            line = reader.line_num
    except csv.Error:  # a quote that is never closed, which the scan of rows will name
        pass
    return [row for row in rows if row.filled]


class CsvLayout(NamedTuple):
    dialect: Dialect
    start: int  # the first byte after any title and header
    first_line: int
    names: list[str]
    has_header: bool
    leading: set[int]  # the first columns, if they have no names: an index
    trailing: set[int]  # what separators at the end of each line make
    booleans: set[int]
    decimal_mark: str
    notes: list[str]


def find_layout(path: Path, spec: ReadSpec) -> CsvLayout:
    def is_value(cell: str) -> bool:
        return is_figure(cell) or cell in TRUE or cell in FALSE or cell.casefold() in classes

    classes = {name.casefold() for name in spec.classes}
    bom, lines = first_lines(path)
    texts = [line.decode(errors="surrogateescape") for line in lines]
    whole = "".join(texts) + _NO_SEPARATOR
    readings = {mark: filled_rows(texts, mark) for mark in _SEPARATORS if mark in whole}
    if _takes_text(spec):
        readings.pop(" ", None)
    separator = max(readings, key=lambda mark: _fit(readings[mark], is_value, spec))
    if not readings[separator]:
        raise InputError(f"{path}: holds no rows; save at least one, or leave it out")
    if separator == " " and any("" in row.cells[: row.filled] for row in readings[" "][-10:]):
        raise InputError(f"{path}: its columns are padded with spaces; put commas between them")
    head = Head(path, readings[separator], is_value, spec)
    last_used = max(
        (p for p in range(head.width) if head.names[p] or any(head.columns[p])), default=0
    )
    has_only_returns = lines[0].endswith(b"\r") and "\n" not in whole
    return CsvLayout(
        Dialect(separator, b"\r" if has_only_returns else b"\n", head.width),
        bom + sum(map(len, lines[: head.lines])),
        head.lines + 1,
        [name or f"column{place + 1}" for place, name in enumerate(head.names)],
        head.has_header,
        set(range(next((place for place, name in enumerate(head.names) if name), 0))),
        set(range(max(last_used + 1, spec.width), head.width)),
        {place for place, cells in enumerate(head.columns) if set(cells) & {*TRUE, *FALSE}},
        "." if separator == "," or not spec.width else _decimal_mark(path, head.data, separator),
        head.notes,
    )


def _fit(
    rows: list[Row], is_value: Callable[[str], bool], spec: ReadSpec
) -> tuple[bool, bool, int]:
    """Rate a separator. Values past the model's width count for nothing: they may be text."""
    is_named = any(has_asked_names(row, spec) for row in rows[:MAX_TITLE_LINES])
    counts = (
        sum(is_value(cell) for cell in row.cells)
        for row in rows[-10:]
        if len(row.cells) > 1 or not (is_figure(row.cells[0]) and "," in row.cells[0])
    )
    # Text may hold any separator, but hardly as often in each row.
    is_even = _takes_text(spec) and len({len(row.cells) for row in rows[len(rows) // 3 :]}) == 1
    return is_named, is_even, sum(min(n, spec.width) if spec.width > 0 else n for n in counts)


def _takes_text(spec: ReadSpec) -> bool:
    return any(field.is_text for field in spec.fields)


def _decimal_mark(path: Path, rows: list[Row], separator: str) -> str:
    """Find the decimal mark. Where semicolons are usual, 1,5 is 1.5 and 1.500 is 1500."""
    for mark in ",.":
        found = [(r.line, c) for r in rows for c in r.cells if mark in c and is_figure(c)]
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


class Head:
    """Tells the title, the header and the data apart."""

    def __init__(
        self, path: Path, rows: list[Row], is_value: Callable[[str], bool], spec: ReadSpec
    ) -> None:
        self._path, self._rows, self._is_value, self._spec = path, rows, is_value, spec
        body = rows[len(rows) // 2 :]  # below any title and header
        self.width = max(multimode(len(row.cells) for row in body))
        columns = self._columns(body)
        self._used = max(1 + place for place, cells in enumerate(columns) if any(cells))
        self._text = {
            place
            for place, cells in enumerate(columns)
            if not any(map(is_value, cells)) and not all(map(is_placeholder, cells))
        }
        self.notes: list[str] = []
        top, self.has_header = self._find()
        self.data = rows[top + self.has_header :]
        self.columns = self._columns(self.data)
        self.names = self._names(rows[top]) if self.has_header else [""] * self.width
        # Without a header, empty rows above the first are data too, unless they follow a title.
        self.lines = rows[top].next_line if self.has_header else rows[top].line if top else 0
        if top:
            self.notes.append(f"passed over a title, up to line {rows[top - 1].next_line}")

    def _columns(self, rows: list[Row]) -> list[list[str]]:
        whole = [row.cells for row in rows if len(row.cells) == self.width]
        return [[cells[place] for cells in whole] for place in range(self.width)]

    def _find(self) -> tuple[int, bool]:
        """The first row that is no title, and whether it is a header."""
        rows = self._rows[:MAX_TITLE_LINES]
        top = next((index for index, row in enumerate(rows) if self._is_full(row)), 0)
        if len(rows[top].cells) < self._used and top + 1 < len(rows):  # a title with commas in it?
            top += self._is_full(rows[top + 1]) and not self._may_be_data(rows[top + 1])
        row, answer = rows[top], self._spec.header
        if (
            answer == "yes"
            and top
            and self._may_be_data(row)
            and not has_asked_names(row, self._spec)
        ):
            raise InputError(
                f"{self._path}: the header may be line {rows[top - 1].line + 1} or line "
                f"{row.line + 1}; remove any title, and give each column a name"
            )
        if answer == "yes" or (not answer and self._is_header(top)):
            return top, True
        return next((index for index in range(top) if self._may_be_data(rows[index])), top), False

    def _is_full(self, row: Row) -> bool:
        filled = row.filled + (not row.cells[0])  # an index has no name
        return len(row.cells) >= self._used - 1 and self._used < 2 * filled <= 2 * self.width

    def _may_be_data(self, row: Row) -> bool:
        filled = {place: cell for place, cell in enumerate(row.cells) if cell}
        is_only_an_id = len(row.cells) == self.width and filled.keys() <= self._text
        return is_only_an_id or any(self._is_value(c) or is_placeholder(c) for c in filled.values())

    def _is_header(self, top: int) -> bool:
        row = self._rows[top]
        if has_asked_names(row, self._spec):
            return True
        cells = [cell for place, cell in enumerate(row.cells) if place not in self._text]
        if not cells and _takes_text(self._spec):
            raise InputError(
                f"{self._path}, line {row.line + 1}: all its cells are text, so it may be a row or "
                "a header; say which with --header no or --header yes"
            )
        if any(map(self._is_value, cells)):
            if not row.cells[0] and _counts_rows(self._columns(self._rows[top + 1 :])[0]):
                return self._guess_header(row)
            return bool(self._spec.width) and self._are_numbers_names(top)
        words = [cell for cell in cells or row.cells if not is_placeholder(cell)]
        return len(words) == 1 or len(set(words)) > 1  # one word all along marks a bad row

    def _are_numbers_names(self, top: int) -> bool:
        """pandas calls the columns of an array 0, 1, 2 and so on."""
        row = self._rows[top]
        figures = {place: cell for place, cell in enumerate(row.cells) if is_figure(cell)}
        if not all(map(_is_integer, figures.values())):
            return False
        numbers, count = list(map(int, figures.values())), len(figures)
        if not count or (count < self._spec.width and not self._spec.columns):
            return False
        rest = [row.cells for row in self._rows[top + 1 :] if len(row.cells) == self.width]
        below = [cells[place] for cells in rest for place in figures if place < self.width]
        has_floats = bool(below) and not any(map(_is_integer, below))
        if numbers != list(range(count)):
            is_telling = count >= 2 and (count >= 5 or count < self._used or len(rest) >= 3)
            if not (is_telling and has_floats) or any(a >= b for a, b in pairwise(numbers)):
                return False
        elif below[:count] == list(map(str, range(count, 2 * count))):
            return False
        elif count < self._used or (count >= 8 and below) or (count >= 3 and has_floats):
            return self._guess_header(row)
        raise InputError(
            f"{self._path}, line {row.line + 1}: it counts up from {numbers[0]}, so it may be a "
            "row, or a header such as pandas writes; say which with --header no or --header yes"
        )

    def _guess_header(self, row: Row) -> bool:
        self.notes.append(f"took line {row.line + 1} for a header; if it is not, give --header no")
        return True

    def _require_one_line(self, names: list[str], place: str) -> None:
        """A pivot's header repeats names in its first line, and may have numbers in its second."""
        named = [name for name in names if name]
        figures = [cell for row in self.data[:1] for cell in row.cells if is_figure(cell)]
        is_doubtful = len(set(named)) < len(named) and figures and all(map(_is_integer, figures))
        if is_doubtful and not self._spec.header:
            raise InputError(
                f"{place}: it repeats a name, so the header may go on in the next line; "
                "save it with one line of names or, if that line is a row, give --header yes"
            )

    def _names(self, header: Row) -> list[str]:
        names = [header.cells[0].removeprefix("# "), *header.cells[1:]]
        place = f"{self._path}, line {header.line + 1}"
        if names[0] == "#" and len(names) > self.width:  # numpy.savetxt's, between spaces
            names = names[1:]
        if re.search("[\udc80-\udcff]", "".join(names)):
            raise InputError(f"{place}: not UTF-8 text; save the file as CSV in UTF-8")
        self._require_one_line(names, place)
        unnamed = self.columns[len(names) :]
        if len(unnamed) == 1 and any(unnamed[0]) and _is_index(self.columns[0]):  # as from R
            self.notes.append("the header is one name short, so column 1 was taken for an index")
            return ["", *names]
        if any(map(any, unnamed)) or any(names[self.width :]):
            raise InputError(
                f"{place}: the header has {len(names)} cells, but the rows have {self.width}; "
                "give every line the same number"
            )
        return [*names, *[""] * len(unnamed)][: self.width]


def has_asked_names(row: Row, spec: ReadSpec) -> bool:
    names = (*spec.columns, *spec.keep, spec.truth or "")
    asked = {name.strip().casefold() for name in names} - {""}
    if any(cell.casefold() in asked and not is_figure(cell) for cell in row.cells):
        return True
    inputs = {exported_name(field.name) for field in spec.fields}
    return bool(inputs) and inputs <= set(map(exported_name, row.cells))


def _is_integer(cell: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]{1,18}", cell))


def _counts_rows(cells: list[str]) -> bool:
    return len(cells) > 1 and cells == list(map(str, range(len(cells))))


def _is_index(cells: list[str]) -> bool:
    if all(map(_is_integer, cells)):
        return cells[0] in ("0", "1") and all(int(a) < int(b) for a, b in pairwise(cells))
    return not any(map(is_figure, cells))
