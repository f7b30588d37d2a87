"""Where a CSV file's rows start, so that each rank can parse its own and know their numbers."""

import csv
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mpiinfer.readers.text import Text, TextFile
from mpiinfer.support.textfiles import is_number

BLOCK_BYTES = 2**22
MAX_ROW_BYTES = 2**24
# An empty row has cells with nothing in them, and a blank line none. A marked one starts with #.
FILLED, MARKED, EMPTY, BLANK, COMMENT = range(5)

SETTLE_QUOTES = (
    'Give --quotes none if no cell is quoted, backslash if one has \\" as from Spark, or double'
)

_LOOK_AHEAD = 2**15
_QUOTE, _RETURN, _NEWLINE, _SPACE, _HASH = b'"\r\n #'


class Dialect(NamedTuple):
    separator: str
    newline: bytes
    width: int
    is_padded: bool = False  # several spaces count as one separator
    quotes: str | None = None  # this and the next are the options of those names
    comments: str | None = None
    starts_with_number: bool = False  # if not, a row may start with an id such as #12


def read_cells(lines: Iterable[str], separator: str, quotes: str | None) -> Any:
    """A reader of the csv module."""
    return csv.reader(
        lines,
        delimiter=separator,
        quoting=csv.QUOTE_NONE if quotes == "none" else csv.QUOTE_MINIMAL,
        escapechar="\\" if quotes == "backslash" else None,
    )


class RowEdges(NamedTuple):
    """Where the rows lie in a piece of text that starts with one."""

    edges: NDArray[np.intp]  # row i is text[edges[i] : edges[i + 1]]
    lines: NDArray[np.intp]  # the lines before each edge
    kinds: NDArray[np.uint8]


class Block(NamedTuple):
    size: int
    lines: int
    filled: int
    marked: int
    empty: int
    blank: int
    comments: int


@dataclass
class Scan:
    start: int
    stop: int
    blocks: list[Block] = field(default_factory=list)
    first_empty: tuple[int, int] | None = None  # the lines, and the filled rows, before it
    first_marked: int | None = None  # the lines before it
    first_stray: int | None = None  # and before the first row with a quote that may be stray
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
            text, rows = _next_rows(file, dialect, found.stop, min(BLOCK_BYTES, stop - found.stop))
            if rows is None:
                found.is_stuck = True
                break
            counts = np.bincount(rows.kinds, minlength=5).tolist()
            block = Block(int(rows.edges[-1]), int(rows.lines[-1]), *counts)
            if block.empty and not found.first_empty:
                row = int(np.argmax(rows.kinds == EMPTY))
                before = np.count_nonzero(rows.kinds[:row] <= MARKED)
                found.first_empty = lines + int(rows.lines[row]), filled + int(before)
            if block.marked and found.first_marked is None:
                found.first_marked = lines + int(rows.lines[np.argmax(rows.kinds == MARKED)])
            if (
                found.first_stray is None
                and (stray := _stray_quote(text, rows, dialect)) is not None
            ):
                found.first_stray = lines + int(rows.lines[stray])
            found.blocks.append(block)
            found.stop += block.size
            lines, filled = lines + block.lines, filled + block.filled + block.marked
    return found


def split_rows(text: bytes, dialect: Dialect, is_last: bool) -> RowEdges:
    """The whole rows. The last of a file needs no line end."""
    values = np.frombuffer(text, np.uint8)
    ends = np.flatnonzero(values == ord(dialect.newline)) + 1
    if is_last and text and not text.endswith(dialect.newline):
        ends = np.append(ends, len(text))
    lines = np.arange(1, len(ends) + 1)
    if b'"' in text and (
        dialect.quotes == "backslash"
        or (np.searchsorted(np.flatnonzero(values == _QUOTE), ends) % 2).any()
    ):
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


def _next_rows(
    file: Text, dialect: Dialect, place: int, size: int
) -> tuple[bytes, RowEdges | None]:
    """The rows that start in the next `size` bytes, or as many of them as have an end."""
    for asked in (size + _LOOK_AHEAD, size + 32 * _LOOK_AHEAD, size + MAX_ROW_BYTES):
        text = file.read(place, asked)
        edges, lines, kinds = split_rows(text, dialect, len(text) < asked)
        if count := min(int(np.searchsorted(edges, size)), len(kinds)):
            return text, RowEdges(edges[: count + 1], lines[: count + 1], kinds[:count])
    return text, None


def _quoted_spans(text: bytes, dialect: Dialect) -> NDArray[np.intp]:
    """Where each quote opens and closes. As for pyarrow, one opens only at a cell's start."""
    if dialect.quotes == "none":
        return np.empty(0, np.intp)
    inside = rb'[^"]*+(?:""[^"]*+)*+'
    if dialect.quotes == "backslash":
        inside = rb'[^"\\]*+(?:(?:""|\\.?)[^"\\]*+)*+'
    before = re.escape(dialect.separator.encode())
    cell = re.compile(rb'(?s)"(?<![^\r\n%b]")%b(")?' % (before, inside))
    spans = ((found.start(), found.end() - bool(found[1])) for found in cell.finditer(text))
    return np.array([edge for span in spans for edge in span], np.intp)


def _stray_quote(text: bytes, rows: RowEdges, dialect: Dialect) -> int | None:
    """The first row with a quote that may not be what it seems, unless --quotes settles that."""
    if dialect.quotes:
        return None
    text, found = text[: rows.edges[-1]], []
    long_rows = np.flatnonzero(np.diff(rows.lines) > 1).tolist()
    if long_rows or b'\\"' in text:
        for start, end in _quoted_spans(text, dialect).reshape(-1, 2).tolist():
            goes_on = text[end + 1 : end + 2] not in dialect.separator.encode() + b" \r\n"
            if goes_on and (text[end - 1 : end] == b"\\" or dialect.newline in text[start:end]):
                found.append(int(np.searchsorted(rows.edges, end, "right")) - 1)
                break
    for row in long_rows:
        if _hides_rows(text[rows.edges[row] : rows.edges[row + 1]], dialect):
            return int(min([row, *found]))
    return min(found, default=None)


def _hides_rows(row: bytes, dialect: Dialect) -> bool:
    """Whether a row's first and last lines would be rows of their own, but for the quotes."""
    lines = row.decode(errors="replace").strip("\r\n").split(dialect.newline.decode())
    ends = [line.split(dialect.separator) for line in (lines[0], lines[-1])]
    if min(map(len, ends)) < dialect.width:
        return False
    cells = next(read_cells(["".join(lines).replace("\r", "")], dialect.separator, None))
    fewest = max(1, sum(map(is_number, cells)))
    is_tabular = dialect.width > 1 and {len(each) for each in ends} == {dialect.width}
    has_numbers = [sum(is_number(cell.strip('"')) for cell in each) >= fewest for each in ends]
    return all(has_numbers) or (is_tabular and not any(map(is_number, cells)))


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
            line = text[edges[row] : edges[row + 1]].lstrip(b" ").rstrip(b"\r\n")
            if line.startswith(b"#"):
                kinds[row] = _kind_of_marked(line.decode(errors="replace"), dialect)
    return kinds


def _kind_of_marked(line: str, dialect: Dialect) -> int:
    """A line that starts with # is a comment, unless it could be a row with an id such as #12."""
    if line.startswith("#N/A") or "\n" in line or "\r" in line:  # a quote may hide rows in it
        return FILLED
    cells = next(read_cells([line], dialect.separator, dialect.quotes))
    is_full = len(list(filter(None, cells)) if dialect.is_padded else cells) == dialect.width
    if dialect.starts_with_number:
        return FILLED if is_full and _is_spreadsheet_error(cells[0].strip()) else COMMENT
    if cells[0] == "#" and dialect.separator == " ":  # any few words have as many cells
        is_full = is_full and any(map(is_number, cells))
    return MARKED if (is_full or line[1:2].isdigit()) and dialect.comments != "yes" else COMMENT


def _is_spreadsheet_error(cell: str) -> bool:
    """As #DIV/0! in any language, or a number in too narrow a column."""
    return bool(
        re.fullmatch("#{2,20}", cell) or (re.match(r"#[^-+.\s\d]", cell) and cell.isupper())
    )
