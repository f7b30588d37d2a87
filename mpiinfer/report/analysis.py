"""What follows from a record's figures: each rank's timeline, and what held the job back."""

import math
from dataclasses import replace
from itertools import pairwise
from statistics import median_high, median_low
from typing import NamedTuple

from mpiinfer.config import MIN_TRUSTED_SECONDS, TARGET_SECONDS
from mpiinfer.report.record import ON_ROWS, JobRecord, RankRecord, Straggler, Verdict
from mpiinfer.support.timing import Phase, Seconds

Interval = tuple[Phase, float]  # and its seconds

_BEFORE: tuple[Phase, ...] = ("setup", "load", "read", "compile", "warmup", *ON_ROWS[1:], "wait")
_EARLY_END_FRACTION = 0.8  # a pass of --seconds 1 may end this early, and still be long enough
_COLD_SECONDS, _COLD_FACTOR = 0.002, 4  # a few cold rows run that much slower than many
_STRAGGLING = 1.1  # times the median rank's seconds an inference
_LEADING, _UNSTEADY = 1.25, 0.1
_STALL_SECONDS, _STALL_FACTOR = 1.0, 4  # that a slice took, beyond and over its due
_STRETCHES, _FADING = 5, 0.8  # a run's fifths; of the best earlier one's rate
_LEAST_DELAY_SECONDS = 0.05  # the scheduler alone can cause less


def before_barrier(rank: RankRecord) -> list[Interval]:
    return [(phase, rank.seconds_to_barrier.get(phase, 0.0)) for phase in _BEFORE]


def after_barrier(record: JobRecord, rank: RankRecord) -> list[Interval]:
    """The timed pass and what follows. Only the root has a total, so the rest is its writing."""
    timed = _timed(record, rank)
    timed.append(("wait", _lead(record, rank)))
    timed.append(("repeat", rank.seconds["repeat"]))
    if rank.rank == 0:
        rest = record.total_seconds - total(before_barrier(rank)) - total(timed)
    else:
        rest = 0 if record.is_streamed else rank.seconds["write"] + rank.seconds["gather"]
    return [*timed, ("write", max(0, rest))]


def total(intervals: list[Interval]) -> float:
    return sum(seconds for _, seconds in intervals)


def _lead(record: JobRecord, rank: RankRecord) -> float:
    return max(0, record.inference_seconds - rank.pass_seconds)


def _timed(record: JobRecord, rank: RankRecord) -> list[Interval]:
    """The timed pass. In a stream, reading, copies and writing show only as far as they delay."""
    left = rank.pass_seconds
    if not (record.is_streamed and rank.stalled_seconds):
        return [("inference", left)]
    seconds, stalled = rank.seconds, rank.stalled_seconds
    claims: Seconds = {
        "inference": seconds["inference"],
        "read": stalled["read"],
        "write": stalled["write"],
        "verify": seconds["verify"],
        "copy_in": seconds["copy_in"] + seconds["copy_out"],
    }
    for phase, claim in claims.items():
        claims[phase] = min(claim, left)
        left -= claims[phase]
    claims["inference"] += left
    order: tuple[Phase, ...] = ("read", "copy_in", "inference", "verify", "write")
    return [(phase, claims[phase]) for phase in order]


class SlowRank(NamedTuple):
    rank: RankRecord
    factor: float
    delay: float  # seconds
    is_device: bool  # and not its reading, copies or writing


def add_findings(record: JobRecord) -> JobRecord:
    slow = [Straggler(each.rank.rank, each.factor) for each in stragglers(record)]
    return replace(
        record,
        gflops=gflops(record),
        seconds_per_billion=seconds_per_billion(record),
        spread=spread(record),
        verdict=Verdict(bound_by(record)[0], slow, enough_iterations(record)),
    )


def gflops(record: JobRecord) -> float:
    return 2 * record.multiply_adds * record.inferences_per_second / 1e9


def seconds_per_billion(record: JobRecord) -> float | None:
    return 1e9 / record.inferences_per_second if record.inferences_per_second else None


def repeat_rates(record: JobRecord) -> list[float]:
    return [record.inferences / seconds for seconds in record.repeat_seconds if seconds]


def spread(record: JobRecord) -> float | None:
    """The fastest repeat's rate less the slowest's, over the median."""
    rates = repeat_rates(record)
    return (max(rates) - min(rates)) / median_low(rates) if len(rates) > 1 and min(rates) else None


def bound_by(record: JobRecord) -> tuple[str, float]:
    """The kind of work that kept some rank busy longest, and those seconds.

    Where kinds overlap, as in a stream, the busiest one sets the pace of the others.
    """
    ranks = record.ranks

    def longest(*phases: Phase) -> float:
        return max(sum(rank.seconds[p] for p in phases) for rank in ranks)

    befores = [before_barrier(rank) for rank in ranks]
    # One rank's reading is the others' waiting, and no part of the start-up.
    work_on_rows = max(total([each for each in before if each[0] in ON_ROWS]) for before in befores)
    seconds = {
        "start-up": max(map(total, befores)) - work_on_rows,
        "reading": longest("read"),
        "copies": max(longest("copy_in"), longest("copy_out")),
        "compute": longest("inference", "repeat"),
        "checking": longest("verify"),
        "writing": longest("write", "gather"),
    }
    kind = max(seconds, key=seconds.__getitem__)
    return kind, min(seconds[kind], record.total_seconds)  # a rank may start before the root


def stragglers(record: JobRecord) -> list[SlowRank]:
    """Slow ranks, the worst first. Shares may differ, so compare seconds per inference."""
    if not (working := working_ranks(record)):
        return []
    usual = median_low(map(_seconds_each, working))
    on_device = median_low(rank.seconds["inference"] / rank.inferences for rank in working)
    found = []
    for rank in working:
        seconds, expected = rank.pass_seconds, usual * rank.inferences
        delay = seconds - expected
        if seconds > _STRAGGLING * expected and delay > _LEAST_DELAY_SECONDS:
            is_device = rank.seconds["inference"] - on_device * rank.inferences > delay / 2
            found.append(SlowRank(rank, seconds / expected, delay, is_device))
    return sorted(found, key=lambda each: -each.factor)


class Lapse(NamedTuple):
    rank: RankRecord
    at: float  # seconds into the timed passes
    size: float  # the seconds of a stall, or the fraction of the rate that was lost


def stalls(record: JobRecord) -> list[Lapse]:
    """The ranks that stood still for a while, the worst first."""
    found = []
    for rank in record.ranks:
        if (history := rank.history) and any(history.rates):
            due = history.longest_slice_inferences / max(history.rates)
            taken = history.longest_slice_seconds
            if taken > max(due + _STALL_SECONDS, due * _STALL_FACTOR):
                found.append(Lapse(rank, history.longest_slice_start, taken - due))
    return sorted(found, key=lambda each: -each.size)


def fades(record: JobRecord) -> list[Lapse]:
    """The ranks that slowed as they ran, the worst first."""
    found = []
    for rank in record.ranks:
        if (history := rank.history) and (count := len(history.rates)) >= 2 * _STRETCHES:
            edges = [count * index // _STRETCHES for index in range(_STRETCHES + 1)]
            rates = [median_high(history.rates[a:b]) for a, b in pairwise(edges)]
            kept = [rate / (max(rates[: n + 1]) or 1) for n, rate in enumerate(rates)]
            if min(kept) < _FADING:
                first = next(edges[n] for n, each in enumerate(kept) if each < _FADING)
                found.append(Lapse(rank, first * history.sample_seconds, 1 - min(kept)))
    return sorted(found, key=lambda each: -each.size)


def front_runner(record: JobRecord) -> tuple[RankRecord, float] | None:
    """A rank far ahead of the median, and by what factor: if most are slow, none straggles."""
    if not (working := working_ranks(record)):
        return None
    fastest = min(working, key=_seconds_each)
    factor = median_low(map(_seconds_each, working)) / _seconds_each(fastest)
    is_far_ahead = factor > _LEADING and (factor - 1) * fastest.pass_seconds > _LEAST_DELAY_SECONDS
    return (fastest, factor) if is_far_ahead else None


def is_unsteady(record: JobRecord) -> bool:
    return (spread(record) or 0) > _UNSTEADY and not enough_iterations(record)


def is_short(record: JobRecord) -> bool:
    is_meant_to_last = (record.seconds_asked or 0) >= MIN_TRUSTED_SECONDS
    least = MIN_TRUSTED_SECONDS * (_EARLY_END_FRACTION if is_meant_to_last else 1)
    return record.inference_seconds < least


def enough_iterations(record: JobRecord) -> int | None:
    """If the timing was too short to trust, a round count of iterations that would do."""
    working = working_ranks(record)
    # One iteration is run for its results, which are as good however quickly they came.
    if not is_short(record) or record.is_streamed or not working:
        return None
    # A device that was not full would have done more in the same time.
    rates = [max(r.inferences, r.full_load) / r.seconds["inference"] for r in working]
    needed = TARGET_SECONDS * median_low(rates) * len(record.ranks) / record.inputs
    if max(rank.seconds["inference"] for rank in working) < _COLD_SECONDS:
        needed *= _COLD_FACTOR
    needed = max(needed, 2 * record.iterations)
    power: int = 10 ** math.floor(math.log10(needed))
    return next(step * power for step in (1, 2, 5, 10) if step * power >= needed)


def working_ranks(record: JobRecord) -> list[RankRecord]:
    return [rank for rank in record.ranks if rank.inferences and rank.seconds["inference"]]


def _seconds_each(rank: RankRecord) -> float:
    return rank.pass_seconds / rank.inferences
