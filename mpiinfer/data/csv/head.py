"""Tell a CSV file's title, header and data apart. A doubtful line is data, or is refused."""

import re
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from statistics import multimode

from mpiinfer.data.csv.cells import MAX_TITLE_LINES, Row, is_figure, is_placeholder
from mpiinfer.data.shard import Wanted
from mpiinfer.errors import InputError


class Head:
    def __init__(
        self, path: Path, rows: list[Row], is_value: Callable[[str], bool], wanted: Wanted
    ) -> None:
        self._path, self._rows, self._is_value, self._wanted = path, rows, is_value, wanted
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
        row, answer = rows[top], self._wanted.table.header
        if answer == "yes" and top and self._may_be_data(row) and not self._is_asked_for(row):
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

    def _is_asked_for(self, row: Row) -> bool:
        return has_asked_names(row, self._wanted)

    def _is_header(self, top: int) -> bool:
        row = self._rows[top]
        if self._is_asked_for(row):
            return True
        cells = [cell for place, cell in enumerate(row.cells) if place not in self._text]
        if any(map(self._is_value, cells)):
            if not row.cells[0] and _counts_rows(self._columns(self._rows[top + 1 :])[0]):
                return self._guess_header(row)
            return bool(self._wanted.width) and self._are_numbers_names(top)
        words = [cell for cell in cells or row.cells if not is_placeholder(cell)]
        return len(words) == 1 or len(set(words)) > 1  # one word all along marks a bad row

    def _are_numbers_names(self, top: int) -> bool:
        """pandas calls the columns of an array 0, 1, 2 and so on."""
        row = self._rows[top]
        figures = {place: cell for place, cell in enumerate(row.cells) if is_figure(cell)}
        if not all(map(_is_integer, figures.values())):
            return False
        numbers, count = list(map(int, figures.values())), len(figures)
        if not count or (count < self._wanted.width and not self._wanted.table.columns):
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
        if is_doubtful and not self._wanted.table.header:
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


def has_asked_names(row: Row, wanted: Wanted) -> bool:
    names = (*wanted.table.columns, *wanted.table.keep, wanted.truth or "")
    asked = {name.strip().casefold() for name in names} - {""}
    return any(cell.casefold() in asked and not is_figure(cell) for cell in row.cells)


def _is_integer(cell: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]{1,18}", cell))


def _counts_rows(cells: list[str]) -> bool:
    return len(cells) > 1 and cells == list(map(str, range(len(cells))))


def _is_index(cells: list[str]) -> bool:
    if all(map(_is_integer, cells)):
        return cells[0] in ("0", "1") and all(int(a) < int(b) for a, b in pairwise(cells))
    return not any(map(is_figure, cells))
