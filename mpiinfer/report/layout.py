"""Plain text at 80 columns, the same in a terminal and in a batch log."""

import re
import textwrap
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import TypeVar

WIDTH = 80
_LABEL_WIDTH = 11
_GAP = "  "
_MAX_GROUPS, _MAX_RANGES = 6, 8

_Member = TypeVar("_Member")


class _Wrapper(textwrap.TextWrapper):
    wordsep_simple_re = re.compile(r"( +|(?<=/))")  # a long path breaks after a slash


@dataclass(frozen=True)
class Column:
    title: str
    cells: list[str]
    is_text: bool = False

    def lines(self) -> list[str]:
        texts = [printable(text) for text in (self.title, *self.cells)]
        width = max(map(len, texts))
        return [text.ljust(width) if self.is_text else text.rjust(width) for text in texts]


def printable(text: str) -> str:
    """A file or host name must not be able to steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shortened(text: str, length: int) -> str:
    """Names that are alike mostly differ at their ends, so the middle goes."""
    tail = (length - 3) // 2
    return text if len(text) <= length else f"{text[: length - 3 - tail]}...{text[-tail:]}"


def field(label: str, text: str) -> list[str]:
    return _Wrapper(
        WIDTH,
        initial_indent=label.ljust(_LABEL_WIDTH),
        subsequent_indent=" " * _LABEL_WIDTH,
        break_on_hyphens=False,
    ).wrap(printable(text))


def grouped(
    label: str, texts: dict[_Member, str], who: Callable[[list[_Member]], str], noun: str
) -> list[str]:
    """Each distinct text once, with whom it is about unless it holds for all."""
    groups: dict[str, list[_Member]] = {}
    for member, text in texts.items():
        groups.setdefault(text, []).append(member)
    told = [text for text in groups if text]
    items = [f"{who(groups[text])}: " * (len(groups) > 1) + text for text in told[:_MAX_GROUPS]]
    if rest := sum(len(groups[text]) for text in told[_MAX_GROUPS:]):
        items.append(f"and {counted(rest, f'more {noun}')}; the JSON has them all")
    return [line for at, item in enumerate(items) for line in field("" if at else label, item)]


def table(key: Column, columns: Iterable[Column]) -> list[str]:
    """Columns that do not fit go on in another table below, which repeats `key`."""
    finished: list[str] = []
    lines = key.lines()
    for column in columns:
        cells = column.lines()
        if len(lines[0] + _GAP + cells[0]) > WIDTH:
            finished += [*lines, ""]
            lines = key.lines()
        lines = [line + _GAP + cell for line, cell in zip(lines, cells, strict=True)]
    return [line.rstrip() for line in finished + lines]


def rate(per_second: float) -> str:
    for scale, prefix in ((1e9, " G"), (1e6, " M"), (1e3, " k")):
        if per_second >= scale:
            return f"{per_second / scale:.2f}{prefix}"
    return f"{per_second:.0f}"


def figure(value: float) -> str:
    """To three figures or the nearest whole number, with no exponent."""
    return f"{value:,.0f}" if value >= 100 else f"{Decimal(f'{value:.3g}'):f}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60:,} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{figure(seconds)} s"


def percent(share: float) -> str:
    """To two figures, with no exponent."""
    return f"{Decimal(f'{100 * share:.2g}'):f}%"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def number_ranges(numbers: list[int]) -> str:
    """[0, 1, 2, 5] becomes "0-2, 5"."""
    members = set(numbers)
    firsts = (number for number in numbers if number - 1 not in members)
    lasts = (number for number in numbers if number + 1 not in members)
    ranges = list(zip(firsts, lasts, strict=True))
    rest = sum(last + 1 - first for first, last in ranges[_MAX_RANGES:])
    text = ", ".join(f"{a}-{b}" if a < b else str(a) for a, b in ranges[:_MAX_RANGES])
    return text + f" and {rest:,} more" * bool(rest)


def named_ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {number_ranges(sorted(ranks))}"
