"""How a CSV file was saved, judged by its first lines: its separator, title, header and data.

A doubtful line is taken as data, or the file is refused.
"""

import codecs
import csv
import re
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from mpiinfer.errors import InputError
from mpiinfer.readers.base import NoRows, ReadSpec
from mpiinfer.readers.csv.head import (
    MAX_TITLE_LINES,
    Row,
    find_head,
    has_asked_names,
    is_figure,
    is_placeholder,
    is_tight,
    takes_text,
)
from mpiinfer.readers.csv.rows import MAX_ROW_BYTES, Dialect, read_cells
from mpiinfer.readers.text import TextFile

TRUE, FALSE = ("True", "TRUE", "true"), ("False", "FALSE", "false")
MAX_COLUMNS = 2**19

_SAMPLE_BYTES, _SAMPLE_LINES, _MAX_COMMENT_LINES = 2**17, 200, 10_000
_MAX_SAMPLE_BYTES, _MIN_SAMPLE_LINES = 2**21, 8  # for a wide file, whose cells take much memory
_RATED_CELLS = 2**12  # of a row, to choose the separator by

csv.field_size_limit(MAX_ROW_BYTES)
_NO_SEPARATOR = "\x1f"
_SEPARATORS = f"\t;,| {_NO_SEPARATOR}"  # of two that fit as well, the first wins
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")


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


def filled_rows(lines: list[str], separator: str, quotes: str | None) -> list[Row]:
    reader, rows, line = read_cells(lines, separator, quotes), [], 0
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
    texts: set[int]
    decimal_mark: str
    notes: list[str]


def find_layout(source: TextFile, spec: ReadSpec) -> CsvLayout:
    def is_value(cell: str) -> bool:
        return is_figure(cell) or cell in TRUE or cell in FALSE or cell.casefold() in classes

    path, classes = source.path, {name.casefold() for name in spec.classes}
    bom, lines = first_lines(source)
    texts = [line.decode(errors="surrogateescape") for line in lines]
    whole = "".join(texts) + _NO_SEPARATOR
    readings = {
        mark: filled_rows(texts, mark, spec.quotes) for mark in _SEPARATORS if mark in whole
    }
    if takes_text(spec):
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
    head = find_head(path, rows, is_value, spec)
    last_used = max(
        (p for p in range(head.width) if head.names[p] or any(head.columns[p])), default=0
    )
    newline = b"\r" if lines[0].endswith(b"\r") and "\n" not in whole else b"\n"
    return CsvLayout(
        Dialect(separator, newline, head.width, rows is unpadded, spec.quotes, spec.comments),
        bom + sum(map(len, lines[: head.lines])),
        head.lines + 1,
        [name or f"column{place + 1}" for place, name in enumerate(head.names)],
        head.has_header,
        set(range(next((place for place, name in enumerate(head.names) if name), 0))),
        set(range(max(last_used + 1, spec.width), head.width)),
        {place for place, cells in enumerate(head.columns) if set(cells) & {*TRUE, *FALSE}},
        head.text_columns,
        "." if separator == "," or not spec.width else _decimal_mark(path, head.data, separator),
        head.notes,
    )


def _fit(
    rows: list[Row], is_value: Callable[[str], bool], spec: ReadSpec
) -> tuple[bool, bool, int]:
    """Rate a separator. Values past the model's width count for nothing: they may be text."""
    is_named = any(has_asked_names(row, spec) for row in rows[:MAX_TITLE_LINES])
    rows = [row for row in rows if not row.is_marked or is_tight(row)] or rows
    counts = (
        sum(map(is_value, row.cells[:_RATED_CELLS] + row.cells[_RATED_CELLS:][-_RATED_CELLS:]))
        for row in rows[-10:]
        if len(row.cells) > 1 or not (is_figure(row.cells[0]) and "," in row.cells[0])
    )
    # Text may hold any separator, but hardly as often in each row.
    is_even = takes_text(spec) and len({len(row.cells) for row in rows[len(rows) // 3 :]}) == 1
    return is_named, is_even, sum(min(n, spec.width) if spec.width > 0 else n for n in counts)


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
