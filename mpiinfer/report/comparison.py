"""Several records side by side: rate, speed-up and parallel efficiency."""

from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple

from mpiinfer.report import analysis
from mpiinfer.report.layout import Column, Remark, group_by, labelled_all, table
from mpiinfer.report.record import JobRecord
from mpiinfer.report.text import describe_start
from mpiinfer.support.formatting import and_more, duration, rate, shortened

_MAX_LABEL_LENGTH = 40


@dataclass(frozen=True)
class Run:
    label: str
    record: JobRecord
    is_baseline: bool = False  # if none is, the first with the fewest ranks serves

    @property
    def ranks(self) -> int:
        return len(self.record.ranks)

    @property
    def rate(self) -> float:
        return self.record.inferences_per_second


def baseline(runs: list[Run]) -> Run:
    return min(runs, key=lambda run: (not run.is_baseline, not run.rate, run.ranks))


def what_was_asked_differently(one: JobRecord, other: JobRecord) -> list[str]:
    """What makes two jobs other work, on any devices."""
    is_same = one.precision_asked == other.precision_asked
    return _other_jobs(one, other) + ([] if is_same else ["another --precision"])


def does_the_same_work(run: Run, base: Run) -> bool:
    """Whether ranks do the same arithmetic and reading, without which efficiency has no meaning."""
    aspects = (_shape, _backends, _reading, lambda record: record.precision)
    return all(aspect(run.record) == aspect(base.record) for aspect in aspects)


def columns(runs: list[Run]) -> list[Column]:
    base = baseline(runs)

    def speed_up(run: Run) -> str:
        return f"{run.rate / base.rate:.2f}" if run.rate else "-"

    def efficiency(run: Run) -> str:
        if not (run.rate and does_the_same_work(run, base)):
            return "-"
        return f"{run.rate / base.rate * base.ranks / run.ranks:.0%}"

    spreads = [analysis.spread(run.record) for run in runs]
    spread = Column("Spread", ["-" if each is None else f"{each:.1%}" for each in spreads])
    return [
        Column("Ranks", [f"{run.ranks:,}" for run in runs]),
        Column("Rate/s", [rate(run.rate) for run in runs]),
        *([spread] if any(each is not None for each in spreads) else []),
        Column("Speed-up", list(map(speed_up, runs))),
        Column("Efficiency", list(map(efficiency, runs))),
        Column("Whole run", [duration(run.record.total_seconds) for run in runs]),
        Column("Bound by", [analysis.bound_by(run.record)[0] for run in runs], is_text=True),
    ]


def remarks(runs: list[Run]) -> list[Remark]:
    base = baseline(runs)
    found = [("Baseline", _describe_baseline(base, runs))]
    unlike: dict[str, list[str]] = {}
    unsure = []
    for run in runs:
        pair = run.record, base.record
        other_work = _other_jobs(*pair)
        if names := other_work + _other_devices(*pair):
            unlike.setdefault(", ".join(names), []).append(run.label)
        if not other_work and _may_have_other_files(*pair):
            unsure.append(run.label)
    found += [("Unlike it", f"{and_more(labels)}: {text}") for text, labels in unlike.items()]
    if unsure:
        text = "its files have other paths, and a record is too old to show that they are the same"
        found.append(("Unsure", f"{and_more(unsure)}: {text}"))
    for run in runs:
        for worst in analysis.stragglers(run.record)[:1]:
            who = f"rank {worst.rank.rank} ({worst.rank.place})"
            found.append(("Straggler", f"{run.label}: {who} took {worst.factor:.2f} times as long"))
    if unsteady := [run.label for run in runs if analysis.is_unsteady(run.record)]:
        found.append(("Unsteady", f"{and_more(unsteady)}: look for other work on the hosts"))
    for count, short in group_by(runs, lambda run: analysis.enough_iterations(run.record)).items():
        if count:
            labels = and_more([run.label for run in short])
            found.append(("Too short", f"{labels}: {count:,} iterations would do"))
    return found


def render_comparison(runs: list[Run]) -> str:
    labels = [shortened(run.label, _MAX_LABEL_LENGTH) for run in runs]
    lines = [*table(Column("Run", labels, is_text=True), columns(runs)), ""]
    return "\n".join(lines + labelled_all(remarks(runs))) + "\n"


def _describe_baseline(base: Run, runs: list[Run]) -> str:
    text, time = base.label, base.record.start_time
    if time:
        text += f", started {describe_start(base.record)}"
    text += ". Speed-up is over its rate; efficiency is that over the ratio of ranks."
    rivals = [(run, run.record.start_time) for run in runs if run.ranks == base.ranks]
    # A record with no start time is from an earlier release.
    if older := [run.label for run, theirs in rivals if time and (not theirs or theirs < time)]:
        text += f" It is newer than {and_more(older)}; mpiinfer report --baseline picks another."
    return text


def _other_jobs(one: JobRecord, other: JobRecord) -> list[str]:
    is_same_shape = _shape(one) == _shape(other)
    has_other_model, has_other_inputs = map(_are_other_files, _files(one), _files(other))
    differences = {
        "another network": not is_same_shape,
        "another model": is_same_shape and has_other_model,
        "other inputs": has_other_inputs or one.inputs != other.inputs,
        "another --emit": len({one.emit, other.emit} - {None}) > 1,
        "other reading, which is timed in one iteration only": _reading(one) != _reading(other),
    }
    return [name for name, differs in differences.items() if differs]


class _File(NamedTuple):
    digest: str | None  # an older record has none
    path: str


def _files(record: JobRecord) -> tuple[_File, _File]:
    return _File(record.model_digest, record.model), _File(record.inputs_digest, record.input_path)


def _are_other_files(one: _File, other: _File) -> bool:
    if one.digest and other.digest:
        return one.digest != other.digest
    return PurePath(one.path).name != PurePath(other.path).name  # the folder may have moved


def _may_have_other_files(one: JobRecord, other: JobRecord) -> bool:
    pairs = zip(_files(one), _files(other), strict=True)
    return any(a.path != b.path and not (a.digest and b.digest) for a, b in pairs)


def _other_devices(one: JobRecord, other: JobRecord) -> list[str]:
    is_same_kind = _backends(one) == _backends(other)
    differences = {
        "another kind of device": not is_same_kind,
        "another precision": one.precision != other.precision,
        "other hardware": is_same_kind and _hardware(one) != _hardware(other),
        "another count of threads a rank (see --threads)": (
            is_same_kind and _cpu_shares(one) != _cpu_shares(other)
        ),
    }
    return [name for name, differs in differences.items() if differs]


def _shape(record: JobRecord) -> object:
    return record.widths, record.multiply_adds


def _backends(record: JobRecord) -> object:
    return {rank.backend for rank in record.ranks}


def _reading(record: JobRecord) -> object:
    return record.is_streamed and PurePath(record.input_path).suffix.lower()


def _hardware(record: JobRecord) -> object:
    return {r.gpu.name if r.gpu else r.processor for r in record.ranks}


def _cpu_shares(record: JobRecord) -> object:
    return {rank.device for rank in record.ranks if rank.backend == "cpu"}
