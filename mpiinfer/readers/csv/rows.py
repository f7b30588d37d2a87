"""Where a CSV file's rows start, so that each rank can parse its own and know their numbers."""

import csv
import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mpiinfer.readers.csv.text import Text, TextFile

BLOCK_BYTES = 2**22
MAX_ROW_BYTES = 2**24
# An empty row has cells with nothing in them, and a blank line none.
FILLED, EMPTY, BLANK, COMMENT = range(4)

_LOOK_AHEAD = 2**15
_QUOTE, _RETURN, _NEWLINE, _SPACE, _HASH = b'"\r\n #'


class Dialect(NamedTuple):
    separator: str
    newline: bytes
    width: int
    is_padded: bool = False  # several spaces count as one separator
    starts_with_number: bool = False  # if not, a row may start with an id such as #12


class RowEdges(NamedTuple):
    """Where the rows lie in a piece of text that starts with one."""

    edges: NDArray[np.intp]  # row i is text[edges[i] : edges[i + 1]]
    lines: NDArray[np.intp]  # the lines before each edge
    kinds: NDArray[np.uint8]


class Block(NamedTuple):
    size: int
    lines: int
    filled: int
    empty: int
    blank: int
    comments: int


@dataclass
class Scan:
    start: int
    stop: int
    blocks: list[Block] = field(default_factory=list)
    first_empty: tuple[int, int] | None = None  # the lines, and the filled rows, before it
    is_stuck: bool = False  # the row at `stop` has no end


def scan(source: TextFile, dialect: Dialect, start: int, stop: int, is_guess: bool) -> Scan:
    """The rows that start in these bytes. A guess takes any line's start for a row's."""
    with source.open() as file:
        if is_guess:
            for size in (_LOOK_AHEAD, MAX_ROW_BYTES):
                text = file.read(start - 1, size)
                if (end := text.find(dialect.newline)) >= 0:
                    break
            start += end if end >= 0 else len(text) - 1
        found, lines, filled = Scan(start, start), 0, 0
        while found.stop < stop and file.read(found.stop, 1):
            rows = _next_rows(file, dialect, found.stop, min(BLOCK_BYTES, stop - found.stop))
            if rows is None:
                found.is_stuck = True
                break
            counts = np.bincount(rows.kinds, minlength=4).tolist()
            block = Block(int(rows.edges[-1]), int(rows.lines[-1]), *counts)
            if block.empty and not found.first_empty:
                row = int(np.argmax(rows.kinds == EMPTY))
                before = np.count_nonzero(rows.kinds[:row] == FILLED)
                found.first_empty = lines + int(rows.lines[row]), filled + int(before)
            found.blocks.append(block)
            found.stop += block.size
            lines, filled = lines + block.lines, filled + block.filled
    return found


def split_rows(text: bytes, dialect: Dialect, is_last: bool) -> RowEdges:
    """The whole rows. The last of a file needs no line end."""
    values = np.frombuffer(text, np.uint8)
    ends = np.flatnonzero(values == ord(dialect.newline)) + 1
    if is_last and text and not text.endswith(dialect.newline):
        ends = np.append(ends, len(text))
    lines = np.arange(1, len(ends) + 1)
    if b'"' in text and (np.searchsorted(np.flatnonzero(values == _QUOTE), ends) % 2).any():
        is_outside = np.searchsorted(_quoted_spans(text, dialect), ends - 1, "right") % 2 == 0
        ends, lines = ends[is_outside], lines[is_outside]
    edges = np.append(0, ends)
    return RowEdges(edges, np.append(0, lines), _kinds(text, edges, dialect))


def without_padding(text: bytes, dialect: Dialect) -> bytes:
    """Leave one space between cells, and none at either end of a line."""
    values = np.frombuffer(b"\n%b\n" % text, np.uint8)
    is_space = values == _SPACE
    if b'"' in text:
        for start, stop in _quoted_spans(text, dialect).reshape(-1, 2).tolist():
            is_space[start + 1 : stop + 1] = False
    edges = np.flatnonzero(is_space[1:] != is_space[:-1])
    befores, lasts = edges[::2], edges[1::2]  # of each run of spaces
    is_end = (values == _NEWLINE) | (values == _RETURN)
    is_space[lasts[~is_end[befores] & ~is_end[lasts + 1]]] = False
    return bytes(values[~is_space][1:-1])


def cells_as_lines(text: bytes, dialect: Dialect, places: list[int]) -> bytes | None:
    """The cells of these columns, row by row and one a line. None if a row has too few or many."""
    text = text if text.endswith(dialect.newline) else text + dialect.newline
    values = np.frombuffer(text, np.uint8).copy()
    ends = np.flatnonzero((values == ord(dialect.separator)) | (values == ord(dialect.newline)))
    if b'"' in text:
        ends = ends[np.searchsorted(_quoted_spans(text, dialect), ends, "right") % 2 == 0]
    row_ends = np.flatnonzero(values[ends] == ord(dialect.newline))
    if not np.array_equal(row_ends + 1, dialect.width * np.arange(1, len(row_ends) + 1)):
        return None
    values[ends] = _NEWLINE
    lasts = ends[row_ends]
    doubled = lasts[(values[lasts - 1] == _RETURN) & (values[lasts - 2] == _RETURN)]
    is_taken = np.zeros((len(row_ends), dialect.width), bool)
    is_taken[:, places] = True
    is_kept = np.repeat(is_taken.ravel(), np.diff(ends, prepend=-1))
    is_kept[doubled - 1] = False  # as Python's csv module ends lines on Windows
    return bytes(values[is_kept])


def _next_rows(file: Text, dialect: Dialect, place: int, size: int) -> RowEdges | None:
    """The rows that start in the next `size` bytes, or as many of them as have an end."""
    for asked in (size + _LOOK_AHEAD, size + 32 * _LOOK_AHEAD, size + MAX_ROW_BYTES):
        text = file.read(place, asked)
        edges, lines, kinds = split_rows(text, dialect, len(text) < asked)
        if count := min(int(np.searchsorted(edges, size)), len(kinds)):
            return RowEdges(edges[: count + 1], lines[: count + 1], kinds[:count])
    return None


def _quoted_spans(text: bytes, dialect: Dialect) -> NDArray[np.intp]:
    """Where each quote opens and closes. As for pyarrow, one opens only at a cell's start."""
    before = re.escape(dialect.separator.encode())
    cell = re.compile(rb'"(?<![^\r\n%b]")[^"]*+(?:""[^"]*+)*+(")?' % before)
    spans = ((found.start(), found.end() - bool(found[1])) for found in cell.finditer(text))
    return np.array([edge for span in spans for edge in span], np.intp)


def _kinds(text: bytes, edges: NDArray[np.intp], dialect: Dialect) -> NDArray[np.uint8]:
    separator = dialect.separator.encode()
    padding = separator + b" \t\r\n"
    is_padding = np.zeros(256, bool)
    is_padding[list(padding)] = True
    values, starts = np.frombuffer(text, np.uint8), edges[:-1]
    lasts = np.maximum(edges[1:] - 2, starts)
    lasts -= (values[lasts] == _RETURN) & (lasts > starts)
    kinds = np.full(len(starts), FILLED, np.uint8)
    for row in np.flatnonzero(is_padding[values[starts]] & is_padding[values[lasts]]).tolist():
        line = text[edges[row] : edges[row + 1]]
        if not line.strip(padding):
            has_cells = dialect.width == 1 or (separator in line and separator != b" ")
            kinds[row] = EMPTY if has_cells else BLANK
    if b"#" in text and len(starts):
        marked = np.searchsorted(starts, np.flatnonzero(values == _HASH), "right") - 1
        for row in set(marked[np.isin(values[starts[marked]], (_HASH, _SPACE))].tolist()):
            if _is_comment(text[edges[row] : edges[row + 1]], dialect):
                kinds[row] = COMMENT
    return kinds


def _is_comment(row: bytes, dialect: Dialect) -> bool:
    """It starts with #, and could not be a row, with an id or a spreadsheet's error first."""
    line = row.decode(errors="replace").lstrip(" ").rstrip("\r\n")
    if (
        not line.startswith("#") or line.startswith("#N/A") or "\n" in line or "\r" in line
    ):  # a quote may hide rows in it
        return False
    cells = next(csv.reader([line], delimiter=dialect.separator))
    is_full = len(list(filter(None, cells)) if dialect.is_padded else cells) == dialect.width
    if dialect.separator == " " and cells[0] == "#":
        return True
    if dialect.starts_with_number:
        return not (is_full and _is_spreadsheet_error(cells[0].strip()))
    return not is_full and not line[1:2].isdigit()


def _is_spreadsheet_error(cell: str) -> bool:
    """As #DIV/0! in any language, or a number in too narrow a column."""
    return bool(
        re.fullmatch("#{2,20}", cell) or (re.match(r"#[^-+.\s\d]", cell) and cell.isupper())
    )
