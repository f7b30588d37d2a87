"""Lines of numbers, as people and spreadsheets save them."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpiinfer.errors import InputError, unreadable

# Spreadsheets pad short lines with separators, and may put quotes around cells.
PADDING = ',; \t"'
NAME_THE_ENCODING = "name its encoding, as in --encoding cp1252, or save it as UTF-8"
MISSING = ("", "?", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "<NA>")


def read_lines(
    path: Path,
    max_mib: int,
    trim: str | None = None,
    encoding: str | None = None,
    remedy: str = "give a text file saved as UTF-8",
) -> list[tuple[int, str]]:
    """The lines that hold anything, each with its number. They lose `trim`, or else all spaces."""
    limit = max_mib * 2**20
    too_large = InputError(f"{path}: larger than the limit of {max_mib} MiB; is it the right file?")
    try:
        if path.stat().st_size > limit:
            raise too_large
        with path.open(encoding=encoding or "utf-8-sig") as file:
            text = file.read(limit + 1)  # a pipe or a device reports no size
    except OSError as error:
        raise unreadable(path, error) from None
    except UnicodeError as error:
        place = f"at byte {getattr(error, 'start', 0)}"
        raise InputError(f"{path}: not {encoding or 'UTF-8'} text ({place}); {remedy}") from None
    if len(text) > limit:
        raise too_large
    lines = enumerate((line.strip(trim) for line in text.split("\n")), start=1)
    return [(number, line) for number, line in lines if line]


def split_values(line: str) -> list[str]:
    """A line uses one separator throughout, so that `0,5;1,5` is never read as four numbers."""
    if line.count('"') > 2:  # cell by cell: a quoted "0,5" keeps its quotes, and is no number
        line = re.sub(r'"[^"]*"', lambda cell: cell[0] if "," in cell[0] else cell[0][1:-1], line)
    else:
        line = line.replace('"', "")
    line = line.strip(PADDING)
    separator = next((mark for mark in ";," if mark in line), None)
    return line.split(separator)


def is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return "_" not in text


def is_title(line: str) -> bool:
    """Whether a line above the data is words, and not numbers with a flaw in them."""
    values = split_values(line)
    if not values:
        return True
    words = sum(not re.match(r"\s*[-+.]*\d", text) and not is_number(text) for text in values)
    return 2 * words >= len(values)


def parse_values(path: Path, line_number: int, line: str, dtype: type = np.float32) -> NDArray[Any]:
    """Values past the range of the type become infinite."""
    texts = split_values(line)
    try:
        if "_" not in line:  # Python reads 1_0 as 10
            with np.errstate(over="ignore"):
                return np.array(texts, dtype=np.float64).astype(dtype)
    except ValueError:
        pass
    position, text = next((i, t.strip()) for i, t in enumerate(texts, 1) if not is_number(t))
    place = f"{path}, line {line_number}, value {position}"
    if not text:
        raise InputError(f"{place}: it is empty; put a number there or remove the extra separator")
    raise InputError(
        f"{place}: {text[:40]!r} is not a number; "
        "write numbers with a decimal point, and commas between them"
    )
