"""Numbers and lists in words, for messages and reports."""

import re
from collections.abc import Sequence
from decimal import Decimal

_MAX_RANGES = 8


def printable(text: str) -> str:
    """Escape control characters, so that a file or host name cannot steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shortened(text: str, length: int) -> str:
    """Cut out the middle, since names that are alike mostly differ at their ends."""
    tail = (length - 3) // 2
    return text if len(text) <= length else f"{text[: length - 3 - tail]}...{text[-tail:]}"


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


def exported_name(name: str) -> str:
    """For matching: skl2onnx names the input for "length (cm)" "length__cm_", and for "2" "_2"."""
    return re.sub(r"\W|^(?=\d)", "_", name.strip().casefold())


def natural_order(name: str) -> tuple[list[int | str], str]:
    """A sort key that puts part-9 before part-10."""
    pieces = enumerate(re.split(r"([0-9]+)", name.casefold()))
    return [int(piece) if index % 2 else piece for index, piece in pieces], name
