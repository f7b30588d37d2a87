"""`--max-slowdown`: a pass or a fail, which names each device that is too slow."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import median_high
from typing import NamedTuple

from mpiinfer.devices.discovery import NO_SIGN_OF_A_GPU
from mpiinfer.report import analysis
from mpiinfer.report.comparison import Run
from mpiinfer.report.layout import Remark, group_by
from mpiinfer.report.record import JobRecord, RankRecord
from mpiinfer.support.formatting import and_more, counted, named_ranks, rate


@dataclass(frozen=True)
class Device:
    """A GPU with all its ranks, or one rank's share of a CPU."""

    host: str
    slot: str  # where it is on its host
    uuid: str | None
    kind: str
    ranks: list[RankRecord]

    @property
    def rate(self) -> float:
        seconds = max(rank.seconds["inference"] for rank in self.ranks)
        return sum(rank.inferences for rank in self.ranks) / seconds

    @property
    def is_gpu(self) -> bool:
        return bool(self.ranks[0].gpu)

    def __str__(self) -> str:
        place = f"{self.ranks[0].device} at {self.slot}" if self.is_gpu else self.kind
        return f"{self.host}, {place}, {named_ranks([rank.rank for rank in self.ranks])}"


class CheckResult(NamedTuple):
    remarks: list[Remark]
    has_passed: bool


class _Kind(NamedTuple):
    median: float
    devices: list[Device]


class _Measure(NamedTuple):
    who: str
    rate: float
    against: str
    reference: float

    @property
    def slowdown(self) -> float:
        """The percentage below the reference, rounded so that one just at the limit passes."""
        return round(100 * (1 - self.rate / self.reference), 6)

    def __str__(self) -> str:
        return (
            f"{self.who}: {rate(self.rate)}/s is {self.slowdown:.1f}% below {self.against}, "
            f"{rate(self.reference)}/s"
        )


def has_something_to_check(record: JobRecord) -> bool:
    """With no baseline."""
    return bool(_by_kind(devices(record)) or _cpu_fallbacks(record))


def check_slowdown(run: Run, old: Run | None, limit: float) -> CheckResult:
    """Compare each device with its kind, and with its own rate in `old`. `limit` is in percent."""
    found = devices(run.record)
    kinds = _by_kind(found)
    measures = [
        _Measure(str(device), device.rate, "the median of its kind", median)
        for median, alike in kinds
        for device in alike
    ]
    if old:
        theirs, remarks = _beside_the_baseline(found, old)
        measures += [*theirs, _Measure("the total", run.rate, f"that of {old.label}", old.rate)]
        if run.ranks != old.ranks:
            remarks.append(("Ranks", f"{run.ranks:,}, against {old.ranks:,} in {old.label}"))
    else:
        remarks = _caveats(found, kinds, limit)
    if short := [each.label for each in (run, old) if each and analysis.is_short(each.record)]:
        remarks.append(("Noisy", f"{and_more(short)}: timed for under a second; use --seconds"))
    measures.sort(key=lambda each: -each.slowdown)
    slow = [each for each in measures if each.slowdown > limit]
    lost, faults = _cpu_fallbacks(run.record), []
    if lost:
        faults.append(
            f"no GPU: {and_more(list(dict.fromkeys(who for who, _ in lost)), between='; ')}"
        )
    if slow:
        culprits = and_more(list(dict.fromkeys(each.who for each in slow)), between="; ")
        faults.append(f"more than {limit:g}% slower: {culprits}")
    if faults:
        verdict = ("FAILED", f"{run.label}: {'. Also '.join(faults)}")
    else:
        verdict = ("Passed", f"{run.label}: {_margin(measures, len(found), limit)}")
    details = [
        *(("No GPU", f"{who}: {reason}. To time CPUs, use --device cpu") for who, reason in lost),
        *(("Slow", str(each)) for each in slow),
    ]
    return CheckResult([*details, *remarks, verdict], has_passed=not faults)


def devices(record: JobRecord) -> list[Device]:
    """The devices that had work."""
    gpus = (gpu for host in record.hosts for gpu in host.gpus)
    uuids = {rank: gpu.uuid for gpu in gpus for rank in gpu.ranks}
    found: dict[object, Device] = {}
    for rank in analysis.working_ranks(record):
        if gpu := rank.gpu:
            slot, uuid = gpu.pci_id or f"index {gpu.index}", uuids.get(rank.rank)
            device = Device(rank.host, slot, uuid, gpu.name, [])
            found.setdefault((device.host, slot, uuid), device).ranks.append(rank)
        else:
            kind = ", ".join(filter(None, (rank.processor, rank.device)))
            slot = f"{rank.device}, local rank {rank.local_rank}"
            found[rank.rank] = Device(rank.host, slot, None, kind, [rank])
    return list(found.values())


def _by_kind(found: list[Device]) -> list[_Kind]:
    """Group the devices. One that is alone of its kind has no peer, and is left out."""
    kinds = group_by(found, lambda device: device.kind)
    several = (alike for alike in kinds.values() if len(alike) > 1)
    return [_Kind(median_high(device.rate for device in alike), alike) for alike in several]


def _cpu_fallbacks(record: JobRecord) -> list[tuple[str, str]]:
    """The ranks that fell back to the CPU, and why. Dead GPUs must not pass as healthy CPUs."""
    has_gpus = any(rank.gpu for rank in record.ranks)
    lost = defaultdict(list)
    for rank in record.ranks:
        if (reason := rank.fallback_reason) and (has_gpus or reason != NO_SIGN_OF_A_GPU):
            lost[rank.host, reason].append(rank.rank)
    return [(f"{host}, {named_ranks(ranks)}", reason) for (host, reason), ranks in lost.items()]


def _caveats(found: list[Device], kinds: list[_Kind], limit: float) -> list[Remark]:
    """What a run that has no baseline cannot show."""
    remarks, advice = [], "give --baseline to compare with another run"
    compared = {alike[0].kind for _, alike in kinds}
    if alone := sorted(str(device) for device in found if device.kind not in compared):
        text = f"{and_more(alone, between='; ')}: no other device is of the same kind; {advice}"
        remarks.append(("Unchecked", text))
    for median, alike in kinds:
        best = max(alike, key=lambda device: device.rate)
        if (lag := 100 * (1 - median / best.rate)) > limit:
            text = f"the median {best.kind} is {lag:.1f}% below {best}, so most may be slow"
            remarks.append(("Uneven", f"{text}; {advice}"))
    return remarks


def _beside_the_baseline(found: list[Device], old: Run) -> tuple[list[_Measure], list[Remark]]:
    """Match each device with its old self: by its UUID, or by its slot if a run has none."""
    earlier = devices(old.record)
    by_slot = {(each.host, each.slot, each.uuid): each for each in earlier}
    by_slot_alone = {(each.host, each.slot): each for each in earlier}
    by_uuid = {each.uuid: each for each in earlier if each.uuid}
    measures, new, missing = [], [], dict.fromkeys(map(str, earlier))
    for device in found:
        if device.uuid:
            same = (
                by_slot.get((device.host, device.slot, device.uuid))
                or by_uuid.get(device.uuid)
                or by_slot.get((device.host, device.slot, None))
            )
        else:
            same = by_slot_alone.get((device.host, device.slot))
        if same:
            against = f"its own in {old.label}"
            measures.append(_Measure(str(device), device.rate, against, same.rate))
            missing.pop(str(same), None)
        else:
            new.append(str(device))
    unmatched = (("New", "not in", new), ("Missing", "only in", list(missing)))
    return measures, [
        (label, f"{where} {old.label}: {and_more(names, between='; ')}")
        for label, where, names in unmatched
        if names
    ]


def _margin(measures: list[_Measure], count: int, limit: float) -> str:
    text = f"{counted(count, 'device')}, and nothing is more than {limit:g}% slower"
    return (
        f"{text}. The nearest is {measures[0]}" if measures and measures[0].slowdown > 0 else text
    )
