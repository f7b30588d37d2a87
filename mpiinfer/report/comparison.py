"""Several records side by side: rate, speed-up and parallel efficiency."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePath

from mpiinfer.report import findings
from mpiinfer.report.hosts import Record
from mpiinfer.report.layout import Column, duration, field, rate, shortened, table
from mpiinfer.report.timeline import is_streamed
from mpiinfer.report.verdict import Remark, place

_MAX_LABEL_LENGTH = 40
_MAX_NAMED = 8


@dataclass(frozen=True)
class Run:
    label: str
    record: Record

    @property
    def ranks(self) -> int:
        return len(self.record["ranks"])

    @property
    def rate(self) -> float:
        return float(self.record["inferences_per_second"])


# Where one of these differs, a rank does other work, and efficiency has no meaning.
_WORK: dict[str, Callable[[Run], object]] = {
    "another network": lambda run: (run.record["widths"], run.record["multiply_adds"]),
    "another kind of device": lambda run: {rank["backend"] for rank in run.record["ranks"]},
    "another precision": lambda run: run.record.get("precision", "fp32"),
    "other reading, which is timed in one iteration only": lambda run: (
        is_streamed(run.record) and PurePath(run.record["input_path"]).suffix.lower()
    ),
}
_CONDITIONS: dict[str, Callable[[Run], object]] = {
    "other hardware": lambda run: {
        rank["gpu"]["name"] if rank["gpu"] else str(rank.get("processor"))
        for rank in run.record["ranks"]
    },
    "another count of threads a rank (see --threads)": lambda run: {
        rank["device"] for rank in run.record["ranks"] if rank["backend"] == "cpu"
    },
    "other inputs": lambda run: run.record["input_path"],
    "another --emit": lambda run: run.record.get("emit"),
}


def baseline(runs: list[Run]) -> Run:
    return min(runs, key=lambda run: (not run.rate, run.ranks))


def does_the_same_work(run: Run, base: Run) -> bool:
    return not _differences(run, base, _WORK)


def columns(runs: list[Run]) -> list[Column]:
    base = baseline(runs)

    def speed_up(run: Run) -> str:
        return f"{run.rate / base.rate:.2f}" if run.rate else "-"

    def efficiency(run: Run) -> str:
        if not (run.rate and does_the_same_work(run, base)):
            return "-"
        return f"{run.rate / base.rate * base.ranks / run.ranks:.0%}"

    spreads = [findings.spread(run.record) for run in runs]
    spread = Column("Spread", ["-" if each is None else f"{each:.1%}" for each in spreads])
    return [
        Column("Ranks", [f"{run.ranks:,}" for run in runs]),
        Column("Rate/s", [rate(run.rate) for run in runs]),
        *[spread] * any(each is not None for each in spreads),
        Column("Speed-up", list(map(speed_up, runs))),
        Column("Efficiency", list(map(efficiency, runs))),
        Column("Whole run", [duration(run.record["total_seconds"]) for run in runs]),
        Column("Bound by", [findings.bound_by(run.record)[0] for run in runs], is_text=True),
    ]


def remarks(runs: list[Run]) -> list[Remark]:
    base = baseline(runs)
    found = [("Baseline", f"{base.label}. Efficiency is the speed-up over the ratio of ranks.")]
    unlike: dict[str, list[str]] = {}
    for run in runs:
        if names := _differences(run, base, _WORK) or _differences(run, base, _CONDITIONS):
            unlike.setdefault(", ".join(names), []).append(run.label)
    found += [("Unlike it", f"{_listed(labels)}: {text}") for text, labels in unlike.items()]
    for run in runs:
        for worst in findings.stragglers(run.record)[:1]:
            who = f"rank {worst.rank['rank']} ({place(worst.rank)})"
            found.append(("Straggler", f"{run.label}: {who} took {worst.factor:.2f} times as long"))
    if unsteady := [run.label for run in runs if findings.is_unsteady(run.record)]:
        found.append(("Unsteady", f"{_listed(unsteady)}: look for other work on the hosts"))
    short: dict[int, list[str]] = {}
    for run in runs:
        if count := findings.enough_iterations(run.record):
            short.setdefault(count, []).append(run.label)
    for count, labels in short.items():
        found.append(("Too short", f"{_listed(labels)}: {count:,} iterations would do"))
    return found


def render_comparison(runs: list[Run]) -> str:
    labels = [shortened(run.label, _MAX_LABEL_LENGTH) for run in runs]
    lines = [*table(Column("Run", labels, is_text=True), columns(runs)), ""]
    lines += [line for label, text in remarks(runs) for line in field(label, text)]
    return "\n".join(lines) + "\n"


def _differences(run: Run, base: Run, aspects: dict[str, Callable[[Run], object]]) -> list[str]:
    return [name for name, aspect in aspects.items() if aspect(run) != aspect(base)]


def _listed(labels: list[str]) -> str:
    rest = len(labels) - _MAX_NAMED
    return ", ".join(labels[:_MAX_NAMED]) + f" and {rest:,} more" * (rest > 0)
