"""How a CSV file was saved, judged by its first lines: its separator, title, header and data.

A doubtful line is taken as data, or the file is refused.
"""

import codecs
import csv
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from statistics import multimode
from typing import NamedTuple

from mpiinfer.errors import InputError
from mpiinfer.formatting import exported_name
from mpiinfer.readers.base import NoRows, ReadSpec
from mpiinfer.readers.csv.rows import MAX_ROW_BYTES, Dialect
from mpiinfer.readers.csv.text import TextFile
from mpiinfer.textfiles import MISSING, NAME_THE_ENCODING, is_number

TRUE, FALSE = ("True", "TRUE", "true"), ("False", "FALSE", "false")
MAX_TITLE_LINES = 30
MAX_COLUMNS = 2**19

_SAMPLE_BYTES, _SAMPLE_LINES, _MAX_COMMENT_LINES = 2**17, 200, 10_000
_MAX_SAMPLE_BYTES, _MIN_SAMPLE_LINES = 2**21, 8  # for a wide file, whose cells take much memory
_RATED_CELLS = 2**12  # of a row, to choose the separator by
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]")
# What a person or a program writes for a value: <0.01, 1.0D+00, $5, (3) or 1 200.
_NEAR_NUMBER = re.compile(
    r"\W*\d+([.,'\s]\d{3})*([.,]\d*)?([DEQ][-+]?\d+|[-+]\d{3}|#[A-Z]+\d*)?\W*", re.IGNORECASE
)
# No name, whatever stands beside it: a detection limit, or Fortran's 1.0D0, 1.5-2.5 and 3*0.0.
_SURELY_A_VALUE = re.compile(
    r"[<>]\s*\d*[.,]\d+|-?\d*\.\d*[DQ][-+]?\d+|-?\d*\.\d+(-\d*\.\d+){2,}|\d+\*-?[\d.]+",
    re.IGNORECASE,
)
_DASH = re.compile(r"[-*.\u2013\u2014]+")  # or Fortran's stars, for a number that did not fit

csv.field_size_limit(MAX_ROW_BYTES)
_NO_SEPARATOR = "\x1f"
_SEPARATORS = f"\t;,| {_NO_SEPARATOR}"  # of two that fit as well, the first wins
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")


class Row(NamedTuple):
    line: int  # its first, counting from 0
    next_line: int
    cells: list[str]
    is_marked: bool  # with the # of a comment

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")


def is_figure(cell: str) -> bool:
    return is_number(cell.replace(",", ".", 1)) and cell not in MISSING


def is_placeholder(cell: str) -> bool:
    """What stands where a value should, and could not be a name."""
    return cell in MISSING or bool(_SPREADSHEET_ERROR.fullmatch(cell))


def first_lines(source: TextFile) -> tuple[int, list[bytes]]:
    """The length of any BOM, and the whole lines that follow it."""
    with source.open() as file:
        size = _SAMPLE_BYTES
        while True:
            head = file.read(0, size + 1)
            bom = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
            lines = head[bom:].splitlines(keepends=True)
            sample = _sample_of(lines)
            is_whole = len(head) <= size
            if is_whole or len(sample) < len(lines) or size > MAX_ROW_BYTES:
                break
            size *= 2
    if b"\0" in head[:_SAMPLE_BYTES]:
        raise InputError(
            f"{source.path}: not {source.encoding or 'UTF-8'} text; if it is UTF-16, give "
            "--encoding utf-16, and otherwise save it as CSV"
        )
    if not is_whole and len(lines) < 2:
        raise InputError(
            f"{source.path}, line 1: longer than {MAX_ROW_BYTES >> 20} MiB; is it a table?"
        )
    return bom, sample[: len(lines) - (not is_whole)]


def _sample_of(lines: list[bytes]) -> list[bytes]:
    count, size = 0, 0
    for index, line in enumerate(lines[:_MAX_COMMENT_LINES]):
        if count == _SAMPLE_LINES or (size > _MAX_SAMPLE_BYTES and index >= _MIN_SAMPLE_LINES):
            return lines[:index]
        count, size = count + (not line.lstrip().startswith(b"#")), size + len(line)
    return lines[:_MAX_COMMENT_LINES]


def filled_rows(lines: list[str], separator: str) -> list[Row]:
    reader, rows, line = csv.reader(lines, delimiter=separator), [], 0
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            is_marked = lines[line].lstrip(" ").startswith("#") and not is_placeholder(
                next(filter(None, cells))
            )
            rows.append(Row(line, reader.line_num, cells, is_marked))
            line = reader.line_num
    except csv.Error:  # a quote that is never closed, which the scan of rows will name
        pass
    return [row for row in rows if row.filled]


def _unpadded(path: Path, rows: list[Row], spec: ReadSpec) -> list[Row] | None:
    """Rows that were split at each space, if several spaces stand for one and not for a gap."""
    tight = [row._replace(cells=list(filter(None, row.cells))) for row in rows]
    plain = [at for at, row in enumerate(tight) if not row.is_marked]
    body = plain[len(plain) // 2 :]
    if not any("" in rows[at].cells[: rows[at].filled] for at in body):
        return None
    widths, tight_widths = ({len(each[at].cells) for at in body} for each in (rows, tight))
    if len(widths) > 1:
        return tight
    # Every row has as many spaces, as it would if they were separators around missing values.
    if len(tight_widths) > 1 or any(rows[at].filled in widths for at in plain):
        return None
    cells = rows[body[0]].cells
    is_uneven = any(a and b for a, b in pairwise(cells)) and all(
        map(is_figure, filter(None, cells))
    )
    is_by_position = any(name.casefold().startswith("column") for name in spec.columns)
    if is_uneven and is_by_position and cells[0] and len(body) > 1:
        raise InputError(
            f"{path}, line {rows[body[0]].line + 1}: two spaces in a row may be padding, or a "
            "missing value; give the file a header, or put commas between its cells"
        )
    return tight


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


def find_layout(source: TextFile, spec: ReadSpec) -> CsvLayout:
    def is_value(cell: str) -> bool:
        return is_figure(cell) or cell in TRUE or cell in FALSE or cell.casefold() in classes

    path, classes = source.path, {name.casefold() for name in spec.classes}
    bom, lines = first_lines(source)
    texts = [line.decode(errors="surrogateescape") for line in lines]
    whole = "".join(texts) + _NO_SEPARATOR
    readings = {mark: filled_rows(texts, mark) for mark in _SEPARATORS if mark in whole}
    if _takes_text(spec):
        readings.pop(" ", None)
    if unpadded := _unpadded(path, readings.get(" ", []), spec):
        readings[" "] = unpadded
    separator = max(readings, key=lambda mark: _fit(readings[mark], is_value, spec))
    if not (rows := readings[separator]):
        raise NoRows
    widest = max(rows, key=lambda row: len(row.cells))
    if len(widest.cells) > max(MAX_COLUMNS, 2 * spec.width):
        raise InputError(
            f"{path}, line {widest.line + 1}: has {len(widest.cells):,} cells, past the limit of "
            f"{MAX_COLUMNS:,}; put each row on a line of its own"
        )
    head = _head_below_comments(path, rows, is_value, spec)
    last_used = max(
        (p for p in range(head.width) if head.names[p] or any(head.columns[p])), default=0
    )
    has_only_returns = lines[0].endswith(b"\r") and "\n" not in whole
    is_padded = rows is unpadded
    return CsvLayout(
        Dialect(separator, b"\r" if has_only_returns else b"\n", head.width, is_padded),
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


def _head_below_comments(
    path: Path, rows: list[Row], is_value: Callable[[str], bool], spec: ReadSpec
) -> "Head":
    """Judge the file without its comments. One of them may be the header, as from numpy.savetxt."""
    plain = [row for row in rows if not row.is_marked]
    if len(plain) in (0, len(rows)):
        return Head(path, rows, is_value, spec)
    body = [row for row in plain if any(map(is_value, row.cells))]
    body = body or [row for row in rows if not row.is_marked or _is_tight(row)]
    widths = {len(row.cells) for row in body[len(body) // 2 :]}

    def may_have_an_id(row: Row) -> bool:
        is_text = not spec.width or (_takes_text(spec) and row.line > plain[0].line)
        is_full = len(row.cells) in widths and _is_tight(row)
        is_data = is_text or any(map(is_value, row.cells[1:]))
        return is_full and is_data and not has_asked_names(row, spec)

    kept = [row for row in rows if not row.is_marked or may_have_an_id(row)]
    first = next((row for row in kept if len(row.cells) in widths), kept[0])
    above = [row for row in rows if row.is_marked and row.line < first.line]
    above = [row for row in above if "".join(row.cells).strip("#-=")]
    # Only a first row that has values, and no names, leaves the header to a comment.
    has_values = any(map(is_value, first.cells)) and not has_asked_names(first, spec)
    if not (above and has_values):
        return Head(path, kept, is_value, spec)
    named = next((row for row in above if has_asked_names(row, spec)), above[-1])
    asked = [name for name in (*spec.columns, *spec.keep, spec.truth) if name]
    needs_names = any(not name.casefold().startswith("column") for name in asked)
    is_mark_a_cell = named.cells[0] == "#" and len(named.cells) - 1 in widths  # between spaces
    if is_mark_a_cell and needs_names:
        named = named._replace(cells=named.cells[1:])
    below = [row for row in kept if row.line > named.line]
    with suppress(*(() if spec.header == "yes" else (InputError,))):
        if (head := Head(path, [named, *below], is_value, spec)).has_header:
            return head
    return Head(path, kept, is_value, spec)


def _is_tight(row: Row) -> bool:
    """Whether text follows its # at once, as in the id #12."""
    return bool(row.cells[0][1:2].strip())


def _fit(
    rows: list[Row], is_value: Callable[[str], bool], spec: ReadSpec
) -> tuple[bool, bool, int]:
    """Rate a separator. Values past the model's width count for nothing: they may be text."""
    is_named = any(has_asked_names(row, spec) for row in rows[:MAX_TITLE_LINES])
    rows = [row for row in rows if not row.is_marked or _is_tight(row)] or rows
    counts = (
        sum(map(is_value, row.cells[:_RATED_CELLS] + row.cells[_RATED_CELLS:][-_RATED_CELLS:]))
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
        return is_only_an_id or any(
            self._is_value(c) or is_placeholder(c) or _is_near_number(c) for c in filled.values()
        )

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
        if len(words) != 1 and len(set(words)) <= 1:  # one word all along marks a bad row
            return False
        sure = list(filter(_SURELY_A_VALUE.fullmatch, words))
        are_all_near = all(_is_near_number(word) or _DASH.fullmatch(word) for word in words)
        if self._spec.width and (sure or (are_all_near and not _are_numbered(words))):
            raise InputError(
                f"{self._path}, line {row.line + 1}: {(sure or words)[0][:40]!r} is not a number, "
                "and may be no name either; write numbers such as -1234.5 or 1.5e-3 or, if the "
                "line is a header, give --header yes"
            )
        is_doubtful = any(map(_is_near_number, words)) or all(re.match(r"\W*\d", w) for w in words)
        return self._guess_header(row) if is_doubtful else True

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
            raise InputError(f"{place}: not UTF-8 text; {NAME_THE_ENCODING}")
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
    if asked and any(cell.casefold() in asked and not is_figure(cell) for cell in row.cells):
        return True
    inputs = {exported_name(field.name) for field in spec.fields}
    return bool(inputs) and inputs <= set(map(exported_name, row.cells))


def _is_near_number(cell: str) -> bool:
    return bool(_NEAR_NUMBER.fullmatch(cell) or _SURELY_A_VALUE.fullmatch(cell))


def _are_numbered(names: list[str]) -> bool:
    """As [0], [1], [2] and 10%, 50%, 90% are."""
    found = [re.fullmatch(r"(\D*)([0-9]{1,9})(\D*)", name) for name in names]
    parts = [(each[1], each[3], int(each[2])) for each in found if each]
    is_rising = all(a[:2] == b[:2] and a[2] < b[2] for a, b in pairwise(parts))
    return len(parts) == len(names) > 1 and is_rising and not set(parts[0][0]) & set("<>")


def _is_integer(cell: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]{1,18}", cell))


def _counts_rows(cells: list[str]) -> bool:
    return len(cells) > 1 and cells == list(map(str, range(len(cells))))


def _is_index(cells: list[str]) -> bool:
    if all(map(_is_integer, cells)):
        return cells[0] in ("0", "1") and all(int(a) < int(b) for a, b in pairwise(cells))
    return not any(map(is_figure, cells))
