"""The timing record as the report that the root prints."""

from collections.abc import Callable

from mpiinfer.engines.precision import Gap
from mpiinfer.report.accuracy import describe_gap, describe_redone
from mpiinfer.report.layout import Column, counted, field, number_ranges, rate, table
from mpiinfer.report.record import PHASES, Record

_MAX_HOST_LENGTH = 32


def render(record: Record) -> str:
    ranks = record["ranks"]
    key = Column("Rank", [str(rank["rank"]) for rank in ranks])
    parts = [
        _heading(record),
        table(key, _work_columns(ranks)),
        ["Seconds by phase", *table(key, _phase_columns(ranks))],
        _totals(record),
    ]
    return "\n\n".join("\n".join(lines) for lines in parts) + "\n"


def _heading(record: Record) -> list[str]:
    ranks = record["ranks"]
    detected = record["gpus_detected"]
    gpus = (
        "not looked for (--device cpu)"
        if detected is None
        else f"{detected} detected, {record['gpus_used']} used"
    )
    hosts = len({rank["host"] for rank in ranks})
    precisions = " and ".join(sorted({rank.get("precision", "fp32") for rank in ranks}))
    return [
        *_by_rank("Versions", ranks, _versions),
        *field("GPUs", gpus),
        *_by_rank("Fallback", ranks, _fallback),
        *_by_rank("Kernel", ranks, _kernel),
        *_by_rank("Precision", ranks, _precision),
        *field("Model", record["model"]),
        *field(
            "Network",
            f"{'-'.join(map(str, record['widths']))}, {precisions}, "
            f"{record['multiply_adds']:,} multiply-adds a row",
        ),
        *field("Inputs", record["input_path"]),
        *field(
            "Work",
            f"{counted(record['iterations'], 'iteration')} x {counted(record['inputs'], 'row')} = "
            f"{counted(record['inferences'], 'inference')}, {counted(len(ranks), 'rank')}, "
            f"{counted(hosts, 'host')}",
        ),
        *(line for note in record["notes"] for line in field("Note", note)),
    ]


def _by_rank(label: str, ranks: list[Record], describe: Callable[[Record], str]) -> list[str]:
    """Each distinct text once, with its ranks unless it holds for all."""
    groups: dict[str, list[int]] = {}
    for rank in ranks:
        groups.setdefault(describe(rank), []).append(rank["rank"])
    lines: list[str] = []
    for text, members in groups.items():
        who = f"rank{'s' * (len(members) > 1)} {number_ranges(members)}: " * (len(groups) > 1)
        if text:
            lines += field("" if lines else label, who + text)
    return lines


def _versions(rank: Record) -> str:
    return ", ".join(
        version if name == "MPI" else f"{name} {version}"
        for name, version in rank["versions"].items()
    )


def _fallback(rank: Record) -> str:
    return f"running on the CPU: {rank['fallback_reason']}" if rank["fallback_reason"] else ""


def _precision(rank: Record) -> str:
    reason = rank.get("precision_reason")  # older records lack all the fields on precision
    return f"computing in fp32: {reason}" if reason else ""


def _kernel(rank: Record) -> str:
    return f"{rank['kernel']} on {rank['gpu']['name'] if rank['gpu'] else rank['processor']}"


def _work_columns(ranks: list[Record]) -> list[Column]:
    def iterations(count: float) -> str:
        return f"{count:,}" if isinstance(count, int) else f"{count:,.2f}"

    def host(name: str) -> str:
        return name if len(name) <= _MAX_HOST_LENGTH else name[: _MAX_HOST_LENGTH - 3] + "..."

    def device(rank: Record) -> str:
        return f"GPU {rank['gpu']['index']}" if rank["gpu"] else str(rank["device"])

    return [
        Column("Host", [host(rank["host"]) for rank in ranks], is_text=True),
        Column("Local", [str(rank["local_rank"]) for rank in ranks]),
        Column("Device", [device(rank) for rank in ranks], is_text=True),
        Column("Iterations", [iterations(rank["iterations"]) for rank in ranks]),
        Column("Inferences", [f"{rank['inferences']:,}" for rank in ranks]),
        Column("Rate/s", [rate(rank["inferences_per_second"]) for rank in ranks]),
    ]


def _phase_columns(ranks: list[Record]) -> list[Column]:
    """Phases that no rank had, such as copies on a CPU, are left out."""
    return [
        Column(phase, [f"{rank['seconds'][phase]:.3f}" for rank in ranks])
        for phase in PHASES
        if any(rank["seconds"][phase] for rank in ranks)
    ]


def _totals(record: Record) -> list[str]:
    slowest = max(record["ranks"], key=lambda rank: rank["seconds"]["inference"])["rank"]
    verdict = (
        "verified: every timed result matches the untimed pass" if record["verified"] else "FAILED"
    )
    invalid = record["invalid_rows"]
    return [
        *field("Whole run", f"{record['total_seconds']:.3f} s on the root"),
        *field(
            "Inference", f"{record['inference_seconds']:.3f} s, barrier to the slowest rank's end"
        ),
        *field("Total rate", f"{rate(record['inferences_per_second'])} inferences/s"),
        *field(
            "Imbalance", f"{record['imbalance']:.1%} (the slowest, rank {slowest}, over the mean)"
        ),
        *field("Checksum", verdict),
        *(
            field("Invalid", f"{counted(invalid, 'row')} with NaN or infinity got no answer")
            if invalid
            else []
        ),
        *_accuracy(record),
        *field("Results", record["results_path"]),
    ]


def _accuracy(record: Record) -> list[str]:
    lines = []
    if count := record.get("redone_inferences"):
        text = describe_redone(count, record["inferences"], record["precision_asked"])
        lines += field("Redone", text)
    if gap := record.get("gap_from_fp32"):
        text = describe_gap(Gap(**gap), record["precision_asked"], record["emit"])
        lines += field("From fp32", text)
    return lines
