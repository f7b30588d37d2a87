"""The findings in words, each under its label."""

from mpiinfer.config import TARGET_SECONDS
from mpiinfer.formatting import Remark, counted, duration, figure, named_ranks, percent, rate
from mpiinfer.report import analysis
from mpiinfer.report.record import JobRecord

_ADVICE = {
    "start-up": "More ranks would not shorten that; more work in one job would hide it",
    "reading": "A .npy file reads fastest, and ranks on spare cores read in parallel",
    "copies": "Rows of uint8 or float16, and labels in place of scores, are less to copy",
    "compute": "More or faster devices would shorten that",
    "checking": "That is the untimed pass, which more iterations would hide",
    "writing": "A .npy file writes fastest, and labels are less to write than scores",
}


def speed_figures(record: JobRecord) -> list[Remark]:
    figures = [("Total rate", f"{rate(record.inferences_per_second)} inferences/s")]
    if billion := analysis.seconds_per_billion(record):
        figures += [("Repeats", _repeats(record)), ("Arithmetic", _arithmetic(record))]
        figures += [("A billion", f"{duration(billion)} at that rate")]
    return figures


def verdict(record: JobRecord) -> list[Remark]:
    kind, seconds = analysis.bound_by(record)
    whole = record.total_seconds
    share = f" ({seconds / whole:.0%})" if whole else ""
    bound = f"bound by {kind}: {duration(seconds)} of the run's {duration(whole)}{share}"
    remarks = [
        ("Verdict", f"{bound}. {_ADVICE[kind]}."),
        ("Straggler", _stragglers(analysis.stragglers(record))),
        ("Uneven", _uneven(record)),
        ("Too short", _too_short(record)),
        ("Unsteady", _unsteady(record)),
    ]
    return [(label, text) for label, text in remarks if text]


def _repeats(record: JobRecord) -> str:
    spread, rates = analysis.spread(record), analysis.repeat_rates(record)
    if spread is None:
        return ""
    return (
        f"the rate is the median of {len(rates):,} passes, from {rate(min(rates))} to "
        f"{rate(max(rates))}: a spread of {spread:.1%}"
    )


def _arithmetic(record: JobRecord) -> str:
    if not (gflops := analysis.gflops(record)):
        return ""
    text, skipped = f"{figure(gflops)} GFLOP/s", record.skipped_multiply_adds
    if skipped:
        share = percent(skipped / record.multiply_adds / record.inferences)
        return f"{text}, nominal: {share} of it was skipped as zeros"
    if skipped is None and any(rank.backend == "cpu" for rank in record.ranks):  # an older record
        text += ", nominal: the CPU kernel skips zeros"
    return text


def _stragglers(found: list[analysis.SlowRank]) -> str:
    if not found:
        return ""
    worst, *others = found
    text = (
        f"rank {worst.rank.rank} ({worst.rank.place}) took {worst.factor:.2f} times as long "
        f"as the median rank would have, which cost {duration(worst.delay)}"
    )
    if not worst.is_device:
        text += ". Its computing kept up; the time went to its reading, copies or writing"
    if others:
        text += f". Also slow: {named_ranks([each.rank.rank for each in others])}"
    return text + "."


def _uneven(record: JobRecord) -> str:
    if not (found := analysis.front_runner(record)):
        return ""
    rank, factor = found
    return (
        f"rank {rank.rank} ({rank.place}) was {factor:.2f} times as fast as the median rank; "
        "most ranks have slower devices, or share them."
    )


def _too_short(record: JobRecord) -> str:
    iterations = analysis.enough_iterations(record)
    if iterations is None:
        return ""
    has_asked = (record.seconds_asked or 0) >= TARGET_SECONDS
    alternative = "" if has_asked else f", or --seconds {TARGET_SECONDS:g}"
    return (
        f"a timed pass of {duration(record.inference_seconds)} is too short to trust its "
        f"rate; {counted(iterations, 'iteration')} would do{alternative}."
    )


def _unsteady(record: JobRecord) -> str:
    spread = analysis.spread(record) or 0
    text = f"the repeats differ by {spread:.0%}; look for other work on the hosts."
    return text if analysis.is_unsteady(record) else ""
