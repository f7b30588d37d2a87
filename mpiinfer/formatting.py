"""Plain text at 80 columns, the same in a terminal and in a batch log."""

import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import TypeVar

WIDTH = 80
_LABEL_WIDTH = 11
_GAP = "  "
_MAX_GROUPS, _MAX_RANGES = 6, 8

Remark = tuple[str, str]  # a label, and its text
_Member = TypeVar("_Member")
_Key = TypeVar("_Key")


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
    """Escape control characters, so that a file or host name cannot steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shortened(text: str, length: int) -> str:
    """Cut out the middle, since names that are alike mostly differ at their ends."""
    tail = (length - 3) // 2
    return text if len(text) <= length else f"{text[: length - 3 - tail]}...{text[-tail:]}"


def labelled(label: str, text: str) -> list[str]:
    """The lines of a label with its text wrapped beside it. An empty text gives none."""
    return _Wrapper(
        WIDTH,
        initial_indent=label.ljust(_LABEL_WIDTH),
        subsequent_indent=" " * _LABEL_WIDTH,
        break_on_hyphens=False,
    ).wrap(printable(text))


def labelled_all(remarks: Iterable[Remark]) -> list[str]:
    return [line for label, text in remarks for line in labelled(label, text)]


def grouped(
    label: str, texts: dict[_Member, str], who: Callable[[list[_Member]], str], noun: str
) -> list[Remark]:
    """Give each distinct text once, and say whom it is about unless it holds for all."""
    groups = group_by(texts, texts.__getitem__)
    told = [text for text in groups if text]
    items = [f"{who(groups[t])}: {t}" if len(groups) > 1 else t for t in told[:_MAX_GROUPS]]
    if rest := sum(len(groups[text]) for text in told[_MAX_GROUPS:]):
        items.append(f"and {counted(rest, f'more {noun}')}; the JSON has them all")
    return [("" if index else label, item) for index, item in enumerate(items)]


def group_by(
    members: Iterable[_Member], key: Callable[[_Member], _Key]
) -> dict[_Key, list[_Member]]:
    groups: dict[_Key, list[_Member]] = {}
    for member in members:
        groups.setdefault(key(member), []).append(member)
    return groups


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


def plural(count: int, noun: str) -> str:
    return noun if count == 1 else f"{noun}s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {plural(count, noun)}"


def number_ranges(numbers: list[int]) -> str:
    """[0, 1, 2, 5] becomes "0-2, 5"."""
    members = set(numbers)
    firsts = (number for number in numbers if number - 1 not in members)
    lasts = (number for number in numbers if number + 1 not in members)
    ranges = list(zip(firsts, lasts, strict=True))
    rest = sum(last + 1 - first for first, last in ranges[_MAX_RANGES:])
    text = ", ".join(f"{a}-{b}" if a < b else str(a) for a, b in ranges[:_MAX_RANGES])
    return f"{text} and {rest:,} more" if rest else text


def named_ranks(ranks: list[int]) -> str:
    return f"{plural(len(ranks), 'rank')} {number_ranges(sorted(ranks))}"


def some_of(names: Sequence[str], most: int = 3) -> str:
    """The first few names, and the last."""
    shown = [name if len(name) <= 200 else f"{name[:200]}..." for name in names]
    return ", ".join(shown if len(shown) <= most + 1 else [*shown[:most], "...", shown[-1]])


def first_few(names: Sequence[str], most: int = 3) -> str:
    return ", ".join([*names[:most], "..."] if len(names) > most else names)


def and_more(names: Sequence[str], most: int = 8, between: str = ", ") -> str:
    """The first few names, and a count of the rest."""
    rest = len(names) - most
    return between.join(names[:most]) + (f" and {rest:,} more" if rest > 0 else "")


def either(choices: Sequence[str]) -> str:
    return f"{', '.join(choices[:-1])} or {choices[-1]}"


def natural_order(name: str) -> tuple[list[int | str], str]:
    """A sort key that puts part-9 before part-10."""
    pieces = enumerate(re.split(r"([0-9]+)", name.casefold()))
    return [int(piece) if index % 2 else piece for index, piece in pieces], name
