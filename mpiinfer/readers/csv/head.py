"""Tell a CSV file's comments, title, header and data apart, among its first rows."""

import re
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from statistics import multimode
from typing import NamedTuple

from mpiinfer.errors import InputError
from mpiinfer.readers.base import ReadSpec
from mpiinfer.readers.csv.rows import SETTLE_QUOTES
from mpiinfer.support.formatting import exported_name, some_of
from mpiinfer.support.textfiles import MISSING, NAME_THE_ENCODING, is_number

MAX_TITLE_LINES = 30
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


def find_head(
    path: Path, rows: list[Row], is_value: Callable[[str], bool], spec: ReadSpec
) -> "Head":
    """Judge the file without its comments. One of them may be the header, as from numpy.savetxt."""
    plain = [row for row in rows if not row.is_marked]
    if len(plain) in (0, len(rows)):
        return Head(path, rows, is_value, spec)
    body = [row for row in plain if any(map(is_value, row.cells))]
    body = body or [row for row in rows if not row.is_marked or is_tight(row)]
    widths = {len(row.cells) for row in body[len(body) // 2 :]}

    def may_have_an_id(row: Row) -> bool:
        is_text = not spec.width or (takes_text(spec) and row.line > plain[0].line)
        is_full = len(row.cells) in widths and is_tight(row) and spec.comments != "yes"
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
    if spec.comments:  # some may be rows that were taken out
        full = [row for row in above if len(row.cells) >= min(widths)]
        above = [row for row in full if not any(map(is_value, row.cells))] or above
    named = next((row for row in above if has_asked_names(row, spec)), above[-1])
    asked = [name for name in (*spec.columns, *spec.keep, spec.truth) if name]
    is_by_position = any(name.casefold().startswith("column") for name in asked)
    is_mark_a_cell = named.cells[0] == "#" and len(named.cells) - 1 in widths  # between spaces
    if is_mark_a_cell and not is_by_position:
        named = named._replace(cells=named.cells[1:])
    below = [row for row in kept if row.line > named.line]
    with suppress(*(() if spec.header == "yes" else (InputError,))):
        if (head := Head(path, [named, *below], is_value, spec)).has_header:
            return head
    return Head(path, kept, is_value, spec)


def is_tight(row: Row) -> bool:
    """Whether text follows its # at once, as in the id #12."""
    return bool(row.cells[0][1:2].strip())


def takes_text(spec: ReadSpec) -> bool:
    return spec.by_column or any(field.is_text for field in spec.fields)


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
        self.text_columns = {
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
            self.notes.append(f"skipped a title, up to line {rows[top - 1].next_line}")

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
        if self._spec.by_column and self.text_columns:  # any line could be a row
            if not answer:
                raise self._may_be_either(row)
            return 0, False
        return next((index for index in range(top) if self._may_be_data(rows[index])), top), False

    def _is_full(self, row: Row) -> bool:
        filled = row.filled + (not row.cells[0])  # an index has no name
        return len(row.cells) >= self._used - 1 and self._used < 2 * filled <= 2 * self.width

    def _may_be_data(self, row: Row) -> bool:
        filled = {place: cell for place, cell in enumerate(row.cells) if cell}
        is_only_an_id = len(row.cells) == self.width and filled.keys() <= self.text_columns
        return is_only_an_id or any(
            self._is_value(c) or is_placeholder(c) or _is_near_number(c) for c in filled.values()
        )

    def _is_header(self, top: int) -> bool:
        row = self._rows[top]
        if has_asked_names(row, self._spec):
            return True
        cells = [cell for place, cell in enumerate(row.cells) if place not in self.text_columns]
        if self.text_columns and takes_text(self._spec) and all(map(is_placeholder, cells)):
            if not row.cells[0] and _counts_rows(self._columns(self._rows[top + 1 :])[0]):
                return True  # above the index of pandas
            raise self._may_be_either(row)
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

    def _may_be_either(self, row: Row) -> InputError:
        return InputError(
            f"{self._path}, line {row.line + 1}: its cells are text like those below, so it may be "
            "a row or a header; say which with --header no or --header yes"
        )

    def _are_numbers_names(self, top: int) -> bool:
        """Numbers that may name the columns, and are unlike the rows below, need --header."""
        row = self._rows[top]
        figures = {place: cell for place, cell in enumerate(row.cells) if is_figure(cell)}
        own = list(figures.values())
        if not own or (len(own) < self._spec.width and not self._spec.columns):
            return False
        rest = [row.cells for row in self._rows[top + 1 :] if len(row.cells) == self.width]
        below = [[cells[place] for place in figures if place < self.width] for cells in rest]
        has_floats = bool(below) and not any(_is_integer(c) for cells in below for c in cells)
        if own == list(map(str, range(len(own)))):  # as pandas calls the columns of an array
            if has_floats and len(own) >= 3:
                return self._guess_header(row)
            if below[:1] == [list(map(str, range(len(own), 2 * len(own))))]:
                return False
        elif has_floats and len(own) * len(below) >= 5 and all(map(_is_integer, own)):
            if len(own) < 2 or len(set(own)) < len(own):
                return False
        else:
            alike = [_is_axis(cells) for cells in below if all(map(is_figure, cells))]
            if not _is_axis(own) or 2 * sum(alike) >= len(alike):
                return False
        raise InputError(
            f"{self._path}, line {row.line + 1}: its numbers ({some_of(own)}) may be a row, or the "
            "names of the columns; say which with --header no or --header yes"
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
            has_quotes = any('"' in cell for cells in self.columns for cell in cells)
            raise InputError(
                f"{place}: the header has {len(names)} cells, but the rows have {self.width}; "
                "give every line the same number" + f". {SETTLE_QUOTES}" * has_quotes
            )
        return [*names, *[""] * len(unnamed)][: self.width]


def has_asked_names(row: Row, spec: ReadSpec) -> bool:
    names = (*spec.columns, *spec.keep, spec.truth or "")
    asked = {name.strip().casefold() for name in names} - {""}
    if asked and any(cell.casefold() in asked and not is_figure(cell) for cell in row.cells):
        return True
    inputs = set(map(exported_name, spec.feature_names or [each.name for each in spec.fields]))
    return bool(inputs) and inputs <= set(map(exported_name, row.cells))


def _is_near_number(cell: str) -> bool:
    return bool(_NEAR_NUMBER.fullmatch(cell) or _SURELY_A_VALUE.fullmatch(cell))


def _are_numbered(names: list[str]) -> bool:
    """As [0], [1], [2] and 10%, 50%, 90% are."""
    found = [re.fullmatch(r"(\D*)([0-9]{1,9})(\D*)", name) for name in names]
    parts = [(each[1], each[3], int(each[2])) for each in found if each]
    is_rising = all(a[:2] == b[:2] and a[2] < b[2] for a, b in pairwise(parts))
    return len(parts) == len(names) > 1 and is_rising and not set(parts[0][0]) & set("<>")


def _is_axis(cells: list[str]) -> bool:
    """Evenly spaced once sorted, as years are, or in order for longer than chance would have it."""
    if len(cells) < 3:
        return False
    values = [float(cell.replace(",", ".")) for cell in cells]
    steps = [b - a for a, b in pairwise(sorted(values))]
    is_ordered = len(values) >= 8 and sorted(values) in (values, values[::-1])
    return min(steps) > 0 and (is_ordered or max(steps) <= min(steps) * 1.000001)


def _is_integer(cell: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]{1,18}", cell))


def _counts_rows(cells: list[str]) -> bool:
    return len(cells) > 1 and cells == list(map(str, range(len(cells))))


def _is_index(cells: list[str]) -> bool:
    if all(map(_is_integer, cells)):
        return cells[0] in ("0", "1") and all(int(a) < int(b) for a, b in pairwise(cells))
    return not any(map(is_figure, cells))
