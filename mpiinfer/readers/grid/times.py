"""Times as the CF conventions store them: a count of some unit since a date, on some calendar."""

import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mpiinfer.rows.grid import import_library

_EPOCH = "microseconds since 1970-01-01"
_SECONDS = {
    **{"days": Fraction(86_400), "hours": Fraction(3600), "minutes": Fraction(60)},
    **{"seconds": Fraction(1), "milliseconds": Fraction(1, 10**3)},
    **{"microseconds": Fraction(1, 10**6), "nanoseconds": Fraction(1, 10**9)},
}


class TimeUnits(NamedTuple):
    calendar: str
    step: Fraction  # in seconds
    origin: Fraction  # in seconds since that calendar's 1970
    since: str  # the origin, as the file spells it

    def seconds(self, values: NDArray[Any]) -> NDArray[np.float64]:
        return values.astype(np.float64) * float(self.step) + float(self.origin)


def time_units(attributes: Mapping[str, Any]) -> TimeUnits | None:
    """None unless the values are dates."""
    found = re.fullmatch(r"\s*(\w+)\s+since\s+(.+)", str(attributes.get("units", "")), re.I)
    if not found:
        return None
    cftime, (unit, since) = import_library("cftime", "A time coordinate"), found.groups()
    is_nano = unit.lower() in ("nanoseconds", "nanosecond", "ns")  # which cftime lacks
    calendar = str(attributes.get("calendar") or "standard").lower()
    try:
        dates = cftime.num2date([0, 1], f"{'seconds' if is_nano else unit} since {since}", calendar)
        origin, later = (Fraction(int(n), 10**6) for n in cftime.date2num(dates, _EPOCH, calendar))
    except (ValueError, OverflowError, TypeError):
        return None
    # The two differ in how they name days before 1582, and not in which days there are.
    calendar = dates[0].calendar.replace("proleptic_gregorian", "standard")
    return TimeUnits(
        calendar, _SECONDS["nanoseconds"] if is_nano else later - origin, origin, since
    )


def date_text(seconds: float, calendar: str) -> str:
    cftime = import_library("cftime", "A time coordinate")
    return str(cftime.num2date(round(seconds), "seconds since 1970-01-01", calendar))


def on_one_scale(
    parts: Sequence[NDArray[Any]], units: Sequence[TimeUnits]
) -> tuple[list[NDArray[Any]], str]:
    """The times since the first part's origin, and their units: the longest that lose nothing."""
    first = units[0]
    spans = {span for each in units for span in (each.step, each.origin - first.origin)}
    name = next(name for name, step in _SECONDS.items() if not any(s % step for s in spans))
    counted = []
    for values, each in zip(parts, units, strict=True):
        factor, offset = (int(s / _SECONDS[name]) for s in (each.step, each.origin - first.origin))
        is_whole = values.dtype.kind in "iu"
        fits = is_whole and int(np.abs(values).max()) * factor + abs(offset) < 2**63
        counted.append(values.astype(np.int64 if fits else np.float64) * factor + offset)
    return counted, f"{name} since {first.since}"
