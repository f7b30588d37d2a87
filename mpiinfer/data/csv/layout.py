"""How a CSV file was saved, judged by its first lines."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from mpiinfer.data.csv.cells import (
    FALSE,
    MAX_TITLE_LINES,
    TRUE,
    Row,
    filled_rows,
    first_lines,
    is_figure,
)
from mpiinfer.data.csv.head import Head, has_asked_names
from mpiinfer.data.csv.rows import Dialect
from mpiinfer.data.shard import Wanted
from mpiinfer.errors import InputError

_NO_SEPARATOR = "\x1f"
_SEPARATORS = f"\t;,| {_NO_SEPARATOR}"  # of two that fit as well, the first wins
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")


class Layout(NamedTuple):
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


def find_layout(path: Path, wanted: Wanted) -> Layout:
    def is_value(cell: str) -> bool:
        return is_figure(cell) or cell in TRUE or cell in FALSE or cell.casefold() in classes

    classes = {name.casefold() for name in wanted.classes}
    bom, lines = first_lines(path)
    texts = [line.decode(errors="surrogateescape") for line in lines]
    whole = "".join(texts) + _NO_SEPARATOR
    readings = {mark: filled_rows(texts, mark) for mark in _SEPARATORS if mark in whole}
    separator = max(readings, key=lambda mark: _fit(readings[mark], is_value, wanted))
    if not readings[separator]:
        raise InputError(f"{path}: holds no rows; save at least one, or leave it out")
    if separator == " " and any("" in row.cells[: row.filled] for row in readings[" "][-10:]):
        raise InputError(f"{path}: its columns are padded with spaces; put commas between them")
    head = Head(path, readings[separator], is_value, wanted)
    last_used = max(
        (p for p in range(head.width) if head.names[p] or any(head.columns[p])), default=0
    )
    has_only_returns = lines[0].endswith(b"\r") and "\n" not in whole
    return Layout(
        Dialect(separator, b"\r" if has_only_returns else b"\n", head.width),
        bom + sum(map(len, lines[: head.lines])),
        head.lines + 1,
        [name or f"column{place + 1}" for place, name in enumerate(head.names)],
        head.has_header,
        set(range(next((place for place, name in enumerate(head.names) if name), 0))),
        set(range(max(last_used + 1, wanted.width), head.width)),
        {place for place, cells in enumerate(head.columns) if set(cells) & {*TRUE, *FALSE}},
        "." if separator == "," or not wanted.width else _decimal_mark(path, head.data, separator),
        head.notes,
    )


def _fit(rows: list[Row], is_value: Callable[[str], bool], wanted: Wanted) -> tuple[bool, int]:
    """Values past those that the model takes count for nothing: they may be bits of a text."""
    is_named = any(has_asked_names(row, wanted) for row in rows[:MAX_TITLE_LINES])
    counts = (
        sum(is_value(cell) for cell in row.cells)
        for row in rows[-10:]
        if len(row.cells) > 1 or not (is_figure(row.cells[0]) and "," in row.cells[0])
    )
    return is_named, sum(min(count, wanted.width or count) for count in counts)


def _decimal_mark(path: Path, rows: list[Row], separator: str) -> str:
    """Semicolons come from places that write 1,5 for 1.5, and 1.500 for 1500."""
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
