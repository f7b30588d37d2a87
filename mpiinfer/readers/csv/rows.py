"""Where a CSV file's rows start, so that each rank can parse its own and know their numbers."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

BLOCK_BYTES = 2**22
MAX_ROW_BYTES = 2**24
FILLED, EMPTY, BLANK = range(3)  # an empty row has cells with nothing in them; a blank line none

_LOOK_AHEAD = 2**15
_QUOTE, _RETURN = ord('"'), ord("\r")


class Dialect(NamedTuple):
    separator: str
    newline: bytes
    width: int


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


@dataclass
class Scan:
    start: int
    stop: int
    blocks: list[Block] = field(default_factory=list)
    first_empty: tuple[int, int] | None = None  # the lines, and the filled rows, before it
    is_stuck: bool = False  # the row at `stop` has no end


def scan(path: Path, dialect: Dialect, start: int, stop: int, is_guess: bool) -> Scan:
    """The rows that start in these bytes. A guess takes any line's start for a row's."""
    with path.open("rb", buffering=0) as file:
        if is_guess:
            for size in (_LOOK_AHEAD, MAX_ROW_BYTES):
                text = os.pread(file.fileno(), size, start - 1)
                if (end := text.find(dialect.newline)) >= 0:
                    break
            start += end if end >= 0 else len(text) - 1
        found, lines, filled = Scan(start, start), 0, 0
        while found.stop < stop:
            rows = _next_rows(
                file.fileno(), dialect, found.stop, min(BLOCK_BYTES, stop - found.stop)
            )
            if rows is None:
                found.is_stuck = True
                break
            counts = np.bincount(rows.kinds, minlength=3).tolist()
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


def _next_rows(descriptor: int, dialect: Dialect, place: int, size: int) -> RowEdges | None:
    """The rows that start in the next `size` bytes, or as many of them as have an end."""
    for asked in (size + _LOOK_AHEAD, size + 32 * _LOOK_AHEAD, size + MAX_ROW_BYTES):
        text = os.pread(descriptor, asked, place)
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
    return kinds
