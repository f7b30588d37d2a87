"""The timing record in words: the report that the root prints, and its verdict."""

from collections.abc import Callable

from mpiinfer.backends.base import describe_slower_kernel
from mpiinfer.config import MAX_NAMED_ROWS, TARGET_SECONDS
from mpiinfer.report import analysis
from mpiinfer.report.gpus import gpu_remarks, gpu_tables
from mpiinfer.report.layout import Remark, grouped, labelled_all
from mpiinfer.report.rank_tables import MAX_ROWS, rank_tables
from mpiinfer.report.record import JobRecord, RankRecord, Truth
from mpiinfer.support.formatting import (
    and_more,
    counted,
    duration,
    figure,
    named_ranks,
    percent,
    rate,
    some_of,
)

_MUCH_STALLING = 0.1  # of the timed pass
_MANY_REDONE = 0.001  # of the inferences
_SLOW_FP64 = 8  # times slower than fp32. GPUs that are made for it take 2.
_ADVICE = {
    "start-up": "More ranks would not shorten that; more work in one job would hide it",
    "reading": "A .npy file reads fastest, and ranks on spare cores read in parallel",
    "copies": "Rows of uint8 or float16, and labels in place of scores, are less to copy",
    "compute": "More or faster devices would shorten that",
    "checking": "That is the untimed pass, which more iterations would hide",
    "writing": "A .npy file writes fastest, and labels are less to write than scores",
}


def render(record: JobRecord) -> str:
    parts = [
        labelled_all(_heading(record)),
        *gpu_tables(record.hosts, MAX_ROWS),
        *rank_tables(record.ranks, record.is_streamed),
        labelled_all(_totals(record)),
        labelled_all(verdict(record)),
    ]
    return "\n\n".join("\n".join(lines) for lines in parts) + "\n"


def describe_work(record: JobRecord) -> str:
    rows = record.inputs - record.resumed_rows
    hosts = len(record.hosts or {rank.host for rank in record.ranks})
    work = f"{counted(record.iterations, 'iteration')} x"
    if record.had_deadline:
        work = f"{record.seconds_asked:g} s on"
    return (
        f"{work} {counted(rows, 'row')} = "
        f"{counted(record.inferences, 'inference')}, {counted(len(record.ranks), 'rank')}, "
        f"{counted(hosts, 'host')}"
    )


def describe_start(record: JobRecord) -> str:
    return f"{record.start_time:%Y-%m-%d %H:%M:%S} UTC" if record.started else ""


def describe_runtime(runtime: str, reason: str | None) -> str:
    name = "the fused kernels" if runtime == "fused" else "ONNX Runtime"
    return f"{name}: {reason}" if reason else ""


def _rejected(record: JobRecord) -> list[Remark]:
    reasons = {each.row: each.reason for rank in record.ranks for each in rank.rejected_rows}
    first = sorted(reasons)[:MAX_NAMED_ROWS]
    remarks = [("Rejected", f"row {row}: {reasons[row]}") for row in first]
    has_more = len(first) == MAX_NAMED_ROWS < record.invalid_rows
    return remarks + [("", "(and perhaps others of the rows with no answer)")] * has_more


def _retried(ranks: list[RankRecord]) -> str:
    if not (reason := next(filter(None, (rank.split_reason for rank in ranks)), None)):
        return ""
    count = sum(rank.split_batches or 0 for rank in ranks)
    return (
        f"{count:,} of the batches raised ({reason}), and worked in parts; "
        "try a smaller --batch-size"
    )


def _heading(record: JobRecord) -> list[Remark]:
    ranks = record.ranks
    resumed = f"{record.resumed_rows:,} of {record.inputs:,} rows were finished before"
    return [
        ("Started", describe_start(record)),
        *_by_rank("Versions", ranks, _versions),
        ("GPUs", _gpus(record)),
        *gpu_remarks(record.hosts),
        *([] if _is_mixed(ranks) else _by_rank("Fallback", ranks, _fallback)),
        *_by_rank("Kernel", ranks, _kernel),
        *_by_rank("Not fused", ranks, _not_fused),
        *_by_rank("Cache", ranks, lambda rank: rank.kernel_cache_problem or ""),
        *_by_rank("Precision", ranks, _precision),
        ("Model", record.model),
        ("Runtime", describe_runtime(record.runtime, record.runtime_reason)),
        ("Network", _network(record) if record.widths else ""),
        ("Inputs", some_of(record.input_paths, 1)),
        ("Features", some_of(record.features, 6)),
        ("Resumed", resumed if record.resumed_rows else ""),
        ("Work", describe_work(record)),
        *(("Note", note) for note in record.notes),
    ]


def _totals(record: JobRecord) -> list[Remark]:
    slowest = max(record.ranks, key=lambda rank: rank.seconds["inference"]).rank
    imbalance = f"{record.imbalance:.1%} (the slowest, rank {slowest}, over the mean)"
    is_alone = record.is_streamed and len(record.ranks) == 1
    moved = sum(rank.given_rows for rank in record.ranks)
    causes = {"fused": " with NaN or infinity", "python": ""}
    cause = causes.get(record.runtime, " with a missing or bad value")
    invalid = f"{counted(record.invalid_rows, 'row')}{cause} got no answer"
    unknown = and_more([f"{n:,} in {name}" for name, n in record.unknown_categories.items()], 40)
    gaps = {"fp32": record.gap_from_fp32, "fp64": record.gap_from_fp64}
    asked, emit = record.precision_asked, record.emit or "labels"
    return [
        ("Whole run", f"{record.total_seconds:.3f} s on the root"),
        ("Inference", f"{record.inference_seconds:.3f} s, barrier to the slowest rank's end"),
        *speed_figures(record),
        ("Imbalance", "" if is_alone or record.had_deadline else imbalance),
        (
            "Moved",
            f"{counted(moved, 'row')} went from slower ranks to faster ones" if moved else "",
        ),
        *_held_back(record),
        ("Stalled", _stalls(record)),
        ("Checksum", _checksum(record)),
        ("Invalid", invalid if record.invalid_rows else ""),
        *_rejected(record),
        ("Retried", _retried(record.ranks)),
        ("Unknown", f"values in none of the model's categories: {unknown}" if unknown else ""),
        ("Accuracy", _accuracy(record.truth, record.inputs) if record.truth else ""),
        ("Redone", _redone(record) if record.redone_inferences else ""),
        *((f"From {own}", gap.describe(asked, emit, own)) for own, gap in gaps.items() if gap),
        ("Results", record.results_path),
    ]


def _by_rank(
    label: str, ranks: list[RankRecord], text: Callable[[RankRecord], str]
) -> list[Remark]:
    return grouped(label, {rank.rank: text(rank) for rank in ranks}, named_ranks, "rank")


def _gpus(record: JobRecord) -> str:
    if record.gpus_used is None:  # the record does not say
        return ""
    if record.gpus_detected is None:
        return "not looked for (--device cpu)"
    return f"{record.gpus_detected} detected, {record.gpus_used} used"


def _network(record: JobRecord) -> str:
    widths = "-".join(map(str, record.widths))
    precisions = " and ".join(sorted({rank.precision for rank in record.ranks}))
    return f"{widths}, {precisions}, {record.multiply_adds:,} multiply-adds a row"


def _versions(rank: RankRecord) -> str:
    versions = rank.versions.items()
    return ", ".join(text if name == "MPI" else f"{name} {text}" for name, text in versions)


def _kernel(rank: RankRecord) -> str:
    return (
        f"{rank.kernel} on {rank.gpu.name if rank.gpu else rank.processor}" if rank.kernel else ""
    )


def _not_fused(rank: RankRecord) -> str:
    kernel, reason = rank.kernel, rank.kernel_reason
    return f"running {describe_slower_kernel(kernel, reason)}" if kernel and reason else ""


def _precision(rank: RankRecord) -> str:
    if rank.precision_reason:
        return f"computing in {rank.precision}: {rank.precision_reason}"
    slowdown = rank.gpu and rank.gpu.fp64_slowdown
    if rank.precision == "fp64" and slowdown and slowdown >= _SLOW_FP64:
        return (
            f"this GPU multiplies in fp64 at 1/{slowdown} of its speed in fp32; "
            "--precision fp32 is faster, and less exact"
        )
    return ""


def _fallback(rank: RankRecord) -> str:
    return f"running on the CPU: {rank.fallback_reason}" if rank.fallback_reason else ""


def _is_mixed(ranks: list[RankRecord]) -> bool:
    return len({rank.backend for rank in ranks}) > 1


def _held_back(record: JobRecord) -> list[Remark]:
    """Name the ranks on CPUs in a job that has GPUs too, beside the figures that they explain."""

    def reason(rank: RankRecord) -> str:
        return _fallback(rank) or ("" if rank.gpu else "running on the CPU: --device cpu")

    ranks, is_even = record.ranks, not (record.is_streamed or record.had_deadline)
    share = "a rank on a CPU keeps its full share; " if is_even else ""
    advice = f"({share}--device gpu aborts instead)"
    return [*_by_rank("Held back", ranks, reason), ("", advice)] if _is_mixed(ranks) else []


def _stalls(record: JobRecord) -> str:
    """The time in which devices had nothing to do, if it is much."""
    ranks = [(r, r.stalled_seconds) for r in record.ranks if r.inferences and r.stalled_seconds]
    taken = sum(rank.seconds_from_barrier for rank, _ in ranks)
    waits = {
        "reading": sum(stalled["read"] for _, stalled in ranks),
        "writing": sum(stalled["write"] for _, stalled in ranks),
    }
    long = [
        f"{s / taken:.0%} for {noun}" for noun, s in waits.items() if s > _MUCH_STALLING * taken
    ]
    return f"of the timed pass the devices waited {' and '.join(long)}" if long else ""


def _checksum(record: JobRecord) -> str:
    count = record.verified_inferences
    if not record.verified:
        return "not checked, since this model's last bits may vary; --verify computes rows twice"
    if not count:
        return "nothing was left to compute"
    if count == record.inferences:
        return "verified: every timed result matches the untimed pass"
    share = percent(count / record.inferences)
    return f"verified: a sample of {counted(count, 'row')} ({share}) matches an untimed pass"


def _accuracy(truth: Truth, rows: int) -> str:
    # Rounded down, so that one wrong row never shows as 100%.
    share = f"{10_000 * truth.correct // truth.rows / 100:.2f}%: " if truth.rows else ""
    text = f"{share}{truth.correct:,} of {counted(truth.rows, 'row')} match {truth.source}"
    return f"{text}; {rows - truth.rows:,} more have no true label" if truth.rows < rows else text


def _redone(record: JobRecord) -> str:
    count, precision = record.redone_inferences, record.precision_asked
    text = (
        f"{counted(count, 'inference')} ({percent(count / record.inferences)}) had values too "
        f"large or too small for {precision}, and got the answer of fp32"
    )
    if count > _MANY_REDONE * record.inferences:
        wider = "bf16 or fp32" if precision == "fp16" else "fp32"
        text += f"; that is slow, so try --precision {wider}"
    return text


def speed_figures(record: JobRecord) -> list[Remark]:
    figures = [("Total rate", f"{rate(record.inferences_per_second)} inferences/s")]
    if not (record.is_streamed and analysis.is_short(record)):
        figures += [("Repeats", _repeats(record)), ("Arithmetic", _arithmetic(record))]
    if (billion := analysis.seconds_per_billion(record)) and not record.is_streamed:
        figures += [("A billion", f"{duration(billion)} at that rate")]
    return figures


def verdict(record: JobRecord) -> list[Remark]:
    kind, seconds = analysis.bound_by(record)
    whole = record.total_seconds
    share = f" ({seconds / whole:.0%})" if whole else ""
    bound = f"bound by {kind}: {duration(seconds)} of the run's {duration(whole)}{share}"
    remarks = [
        ("Verdict", f"{bound}. {_ADVICE[kind]}."),
        ("Straggler", _stragglers(record)),
        ("Stopped", _lapses(analysis.stalls(record), lambda s: f"stalled for {duration(s)}")),
        ("Slowed", _lapses(analysis.fades(record), lambda lost: f"lost {lost:.0%} of its rate")),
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
    return text


def _lapses(found: list[analysis.Lapse], describe: Callable[[float], str]) -> str:
    if not found:
        return ""
    (rank, at, size), *others = found
    text = (
        f"rank {rank.rank} ({rank.place}) {describe(size)}, from about {duration(at)} into the run"
    )
    return text + (
        f". Also: {named_ranks([each.rank.rank for each in others])}." if others else "."
    )


def _stragglers(record: JobRecord) -> str:
    if not (found := analysis.stragglers(record)):
        return ""
    worst, *others = found
    text = (
        f"rank {worst.rank.rank} ({worst.rank.place}) took {worst.factor:.2f} times as long "
        f"as the median rank would have"
    )
    if given := worst.rank.given_rows:
        text += f", so others took over {given:,} of its rows"
    elif not record.had_deadline:
        text += f", which cost {duration(worst.delay)}"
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
