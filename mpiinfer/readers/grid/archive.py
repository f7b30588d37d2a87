"""Join a grid's files by their times, also where each variable has files of its own.

The result is a series of stretches. In each, every variable comes from one file.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from mpiinfer.errors import InputError
from mpiinfer.readers.grid.survey import Coordinate, GridFile, Variable
from mpiinfer.readers.grid.times import date_text
from mpiinfer.support.formatting import counted, some_of


class Stretch(NamedTuple):
    files: list[GridFile]  # this and the next two are by variable
    variables: list[Variable]
    starts: list[int]  # the index of its first time in each file
    dim: str | None = None  # of time, unless it is one whole file
    steps: int = 0

    def sizes_of(self, variable: Variable) -> dict[str, int]:
        return {d: self.steps if d == self.dim else size for d, size in variable.sizes.items()}


def stretches_of(
    files: Sequence[GridFile], feature_dims: Sequence[str], is_nested: bool
) -> tuple[list[Stretch], list[str]]:
    """In the order of their rows, and with any notes."""
    used = [f for f in files if all(f.variables) or any(v and v.is_data for v in f.variables)]
    for place, name in enumerate(files[0].names):
        if not any(len(file.names) > place and file.variables[place] for file in used or files):
            choices = list(dict.fromkeys(name for file in files for name in file.choices))
            raise InputError(
                f"{some_of([str(file.path) for file in files], 1)}: has no variable "
                f"{name[:60]!r}; choose among {some_of(choices or ['those of its groups'], 8)}"
            )
    used, notes = used or list(files), []
    if len(used) < len(files):
        others = [str(file.path) for file in files if not any(file is each for each in used)]
        notes = [f"skipped {counted(len(others), 'file')} of other variables: {some_of(others, 1)}"]
    if all(all(file.variables) for file in used):
        whole = [Stretch([f] * len(f.names), _held(f), [0] * len(f.names)) for f in used]
        return _in_time_order(whole, feature_dims, is_nested, notes), notes
    if odd := next((file for file in used if len(file.names) != len(used[0].names)), None):
        raise InputError(f"{odd.path}: name the same variables for it as for {used[0].path}")
    return _joined(used, feature_dims, notes), notes


def _held(file: GridFile) -> list[Variable]:
    return [each for each in file.variables if each]


def _row_time(variable: Variable, feature_dims: Sequence[str]) -> Coordinate | None:
    """Its times, unless they lie within a row."""
    within = {dim.casefold() for dim in feature_dims}
    time = variable.time
    return time if time and within.isdisjoint(map(str.casefold, time.dims)) else None


def _in_time_order(
    whole: list[Stretch], feature_dims: Sequence[str], is_nested: bool, notes: list[str]
) -> list[Stretch]:
    """Files of the same times, such as an ensemble's members, stay in the order of their names."""
    filled = [each for each in whole if all(each.variables[0].sizes.values())]
    firsts = [each.variables[0] for each in filled]
    times = [time for each in firsts if (time := _row_time(each, feature_dims))]
    if len(times) < max(2, len(firsts)) or not all(np.isfinite(t.values).all() for t in times):
        return whole
    order = _order_of(firsts)
    overlaps = [(firsts[a], firsts[b]) for a, b in pairwise(order) if _overlap(times[a], times[b])]
    for one, other in overlaps:
        assert one.time and other.time  # noqa: PT018
        maps = (k for k, each in one.coordinates.items() if not {*each.dims} & {*one.time.dims})
        is_one_map = len(one.sizes) > 2 and all(
            one.coordinates[key].is_like(other.coordinates.get(key, one.coordinates[key]))
            for key in maps
        )
        if is_nested or (is_one_map and one.time.calendar and not one.time.is_like(other.time)):
            raise _overlapping(one, other)
    if overlaps:
        return whole
    notes += _gaps([firsts[at] for at in order])
    moved = iter(filled[at] for at in order)
    return [next(moved) if all(each.variables[0].sizes.values()) else each for each in whole]


def _order_of(series: list[Variable]) -> list[int]:
    times = [each.time for each in series if each.time]
    for each, time in zip(series, times, strict=True):
        if time.calendar != times[0].calendar:
            raise InputError(
                f"{each.path}: its calendar is {time.calendar or 'not given'}, and that of "
                f"{series[0].path} {times[0].calendar or 'not given'}; name files of one calendar"
            )
    is_falling = any(time.values.flat[-1] < time.values.flat[0] for time in times)
    return sorted(range(len(times)), key=lambda at: times[at].values.min(), reverse=is_falling)


def _overlap(one: Coordinate, other: Coordinate) -> bool:
    latest_start = max(one.values.min(), other.values.min())
    return bool(latest_start <= min(one.values.max(), other.values.max()) + one.slack + other.slack)


def _when(time: Coordinate, value: float) -> str:
    return date_text(value, time.calendar) if time.calendar else f"time {value:g}"


def _overlapping(one: Variable, other: Variable) -> InputError:
    assert one.time and other.time  # noqa: PT018
    start = _when(one.time, max(one.time.values.min(), other.time.values.min()))
    return InputError(
        f"{other.path}: its {other.name} overlaps that of {one.path}, from {start}; "
        "name one file for each time, as with a pattern in quotes"
    )


def _gaps(series: list[Variable]) -> list[str]:
    """Where a file seems to be missing. Seasons alone may be meant, so this only tells of it."""
    times = [each.time for each in series if each.time and each.time.calendar]
    usual = max((np.abs(np.diff(t.values.ravel())).max(initial=0) for t in times), default=0)
    edges = [(one.values.flat[-1], other.values.flat[0]) for one, other in pairwise(times)]
    usual = usual or min((abs(b - a) for a, b in edges), default=0)
    gaps = [[_when(times[0], end) for end in e] for e in edges if abs(e[1] - e[0]) > 1.5 * usual]
    return [
        f"no file has the times {some_of([f'between {a} and {b}' for a, b in gaps], 1)}"
    ] * bool(gaps)


_Series = list[tuple[GridFile, Variable]]


def _joined(files: list[GridFile], feature_dims: Sequence[str], notes: list[str]) -> list[Stretch]:
    holders: list[_Series] = [
        [(file, each) for file in files if (each := file.variables[place])]
        for place in range(len(files[0].names))
    ]
    # A file may repeat what describes its own variable, as CMIP's have ps beside ta.
    holders = [[pair for pair in each if pair[1].is_data] or each for each in holders]
    timed = {
        place: _by_time([pair for pair in each if all(pair[1].sizes.values())] or each)
        for place, each in enumerate(holders)
        if all(v.is_data and (time := _row_time(v, feature_dims)) and time.dims for _, v in each)
    }
    if not timed:
        chosen = [_single(each, []) for each in holders]
        return [Stretch([f for f, _ in chosen], [v for _, v in chosen], [0] * len(chosen))]
    leader = next(iter(timed.values()))
    for series in timed.values():
        _require_same_times(leader, series)
    notes += _gaps([each for _, each in leader])
    assert leader[0][1].time
    (dim,) = leader[0][1].time.dims
    edges = {
        place: [0, *accumulate(each.sizes[dim] for _, each in series)]
        for place, series in timed.items()
    }
    stretches = []
    for start, stop in pairwise(sorted({edge for each in edges.values() for edge in each})):
        own = {}
        for place, series in timed.items():
            index = int(np.searchsorted(edges[place], start, "right")) - 1
            own[place] = (*series[index], start - edges[place][index])
        open_files = list(own.values())
        for place in set(range(len(holders))) - timed.keys():
            near = [(f, v, at) for f, _, at in open_files if (v := f.variables[place])]
            own[place] = near[0] if near else (*_single(holders[place], [dim]), 0)
        in_files, variables, starts = map(list, zip(*map(own.get, sorted(own)), strict=True))
        stretches.append(Stretch(in_files, variables, starts, dim, stop - start))
    return stretches


def _by_time(series: _Series) -> _Series:
    series = [series[at] for at in _order_of([each for _, each in series])]
    for (_, one), (_, other) in pairwise(series):
        if one.time and other.time and _overlap(one.time, other.time):
            raise _overlapping(one, other)
    return series


def _single(holders: _Series, time_dims: list[str]) -> tuple[GridFile, Variable]:
    (file, first), *others = holders
    if others or not first.sizes.keys().isdisjoint(time_dims):
        places = some_of([str(each.path) for each, _ in holders], 1)
        raise InputError(
            f"{places}: {first.name} has no time coordinate to join it by; "
            f"{'name only one of these files' if others else 'add one'}"
        )
    return file, first


def _require_same_times(leader: _Series, series: _Series) -> None:
    both = [[each.time for _, each in pairs if each.time] for pairs in (leader, series)]
    _order_of([leader[0][1], series[0][1]])  # which refuses another calendar
    if odd := next((v for _, v in series if v.time and v.time.dims != both[0][0].dims), None):
        raise InputError(f"{odd.path}: its time is not called {both[0][0].dims[0]}; rename it")
    slack = sum(max(time.slack for time in times) for times in both)
    own, theirs = (np.concatenate([time.values for time in times]) for times in both)
    shared = min(len(own), len(theirs))
    differing = np.flatnonzero(~(np.abs(own[:shared] - theirs[:shared]) <= slack))
    if differing.size or len(own) != len(theirs):
        at = differing[0] if differing.size else shared
        if at == len(own) or (at < len(theirs) and theirs[at] < own[at]):
            leader, series, own = series, leader, theirs
        ends = np.cumsum([each.time.values.size for _, each in leader if each.time])
        has, lacks = leader[int(np.searchsorted(ends, at, "right"))][1], series[0][1]
        raise InputError(
            f"{has.path}: has {has.name} for {_when(both[0][0], own[at])}, but {lacks.name} has a "
            "gap there; add the missing file, or name files that have the same times"
        )
