"""A host's GPUs in a report: their record, their table, and what is worth pointing out."""

from collections.abc import Callable, Container
from functools import partial

from mpiinfer.devices.assignment import SEEMS_TAKEN, HostAssignment, idle_ids, obstacle
from mpiinfer.report.layout import Column, Remark, group_by, grouped, labelled, table
from mpiinfer.report.record import GpuRecord, HostRecord
from mpiinfer.support.formatting import and_more, counted, named_ranks, number_ranges

_UNKNOWN = "unknown"


def host_record(host: HostAssignment, moved_to_cpu: Container[int] = ()) -> HostRecord:
    """`moved_to_cpu` may hold ranks that claimed a GPU, which then failed."""
    discoveries = list(host.discoveries.values())
    order = [*host.gpus, *(key for key in host.statuses if key not in host.gpus)]
    gpus = [_gpu_record(host, key, moved_to_cpu) for key in order]
    # A scheduler may show each rank just its own GPU, even through NVML.
    counts = [len(host.gpus), *(found.detected for found in discoveries)]
    visible = dict.fromkeys(found.visible_devices for found in discoveries)
    return HostRecord(
        host=host.host,
        ranks=host.ranks,
        policy=policy if isinstance(policy := host.policy, str) else list(policy),
        gpus_detected=max(counts) if discoveries else None,
        gpus_used=sum(bool(gpu.ranks) for gpu in gpus),
        gpus=gpus,
        idle_ids=idle_ids(host),
        versions={name: text for found in discoveries for name, text in found.versions.items()},
        cuda_visible_devices=[text for text in visible if text is not None],
        cuda_problem=next((found.problem for found in discoveries if found.problem), None),
        nvml_problem=next((f.telemetry_problem for f in discoveries if f.telemetry_problem), None),
    )


def _gpu_record(host: HostAssignment, identity: str, moved_to_cpu: Container[int]) -> GpuRecord:
    status, gpu, holders = (host.statuses[identity], host.gpus.get(identity), host.holders)
    ranks = [rank for rank in holders(identity) if rank not in moved_to_cpu]
    skipped = None
    if holders(identity) and not ranks:
        skipped = f"failed on rank {holders(identity)[0]}"
    elif gpu and not ranks and identity in host.failures:
        skipped = host.failures[identity].reason
    elif gpu and not ranks and host.policy == "idle":
        skipped = obstacle(host, identity)
    elif gpu and not ranks and status.seems_taken:
        skipped = SEEMS_TAKEN.reason
    return GpuRecord(
        index=gpu.index if gpu else None,
        smi_index=status.smi_index,
        name=status.name,
        pci_id=status.pci_id,
        uuid=status.uuid,
        is_mig_slice=bool(status.slice_ids),
        compute_capability=f"{status.capability / 10:.1f}" if status.capability else None,
        total_bytes=status.total_bytes,
        free_bytes=status.free_bytes,
        used_bytes=status.used_bytes,
        used_includes_reserve=status.used_includes_reserve,
        utilisation=status.utilisation,
        compute_mode=status.compute_mode,
        processes=status.processes,
        idle=status.is_idle,
        ranks=ranks,
        skipped=skipped,
    )


def gpu_counts(hosts: list[HostRecord], verb: str) -> str:
    detected = sum(host.gpus_detected or 0 for host in hosts)
    return f"{detected} detected, {sum(host.gpus_used for host in hosts)} {verb}"


def gpu_tables(hosts: list[HostRecord], most_rows: int) -> list[list[str]]:
    """A table for each host or, past `most_rows` GPUs, one with a row for each kind."""
    gpus = [gpu for host in hosts for gpu in host.gpus]
    if len(gpus) > most_rows:
        return [_table_of_kinds(gpus)]
    return [
        [*(labelled("GPUs of", host.host) if len(hosts) > 1 else []), *_table(host.gpus)]
        for host in hosts
        if host.gpus
    ]


def gpu_remarks(hosts: list[HostRecord]) -> list[Remark]:
    remarks = {
        "Shared": _shared,
        "Unused": _unused,
        "Skipped": _skipped,
        "Busy": _busy,
        "Hidden": _hidden,
        "Readings": _readings,
    }
    return [each for label, text in remarks.items() for each in by_host(label, hosts, text)]


def by_host(label: str, hosts: list[HostRecord], text: Callable[[HostRecord], str]) -> list[Remark]:
    texts = {host.host: text(host) for host in hosts}
    return grouped(label, texts, partial(and_more, most=3), "host")


def _table(gpus: list[GpuRecord]) -> list[str]:
    columns = [
        Column("Ranks", [number_ranges(gpu.ranks) or "-" for gpu in gpus], is_text=True),
        Column("Name", list(map(_name, gpus)), is_text=True),
        Column("PCI id", [_cell(gpu.pci_id).removeprefix("0000:") for gpu in gpus], is_text=True),
        Column("CC", [_cell(gpu.compute_capability) for gpu in gpus]),
        Column("GiB free", [_memory(gpu.free_bytes, gpu.total_bytes) for gpu in gpus]),
        Column("Util.", [_cell(gpu.utilisation, "%") for gpu in gpus]),
        Column("Mode", [_cell(gpu.compute_mode) for gpu in gpus], is_text=True),
    ]
    if any(gpu.smi_index not in (None, gpu.index) for gpu in gpus):
        columns.insert(0, Column("SMI", [_cell(gpu.smi_index) for gpu in gpus]))
    if any(gpu.is_mig_slice for gpu in gpus):  # slices have their GPU's name and PCI id
        columns.append(Column("UUID", [_cell(gpu.uuid) for gpu in gpus], is_text=True))
    return table(Column("GPU", ["-" if g.index is None else str(g.index) for g in gpus]), columns)


def _table_of_kinds(gpus: list[GpuRecord]) -> list[str]:
    kinds = group_by(gpus, lambda g: (_name(g), _cell(g.compute_capability), _cell(g.compute_mode)))

    def least_free(members: list[GpuRecord]) -> str:
        known = [(gpu.free_bytes, gpu.total_bytes) for gpu in members if gpu.total_bytes]
        return _memory(*min(known, default=(None, None)))

    def most_used(members: list[GpuRecord]) -> str:
        known = [gpu.utilisation for gpu in members if gpu.utilisation is not None]
        return _cell(max(known, default=None), "%")

    columns = [
        Column("GPUs", [f"{len(members):,}" for members in kinds.values()]),
        Column("Used", [f"{sum(bool(g.ranks) for g in each):,}" for each in kinds.values()]),
        Column("CC", [capability for _, capability, _ in kinds]),
        Column("Least GiB free", list(map(least_free, kinds.values()))),
        Column("Most util.", list(map(most_used, kinds.values()))),
        Column("Mode", [mode for _, _, mode in kinds], is_text=True),
    ]
    return table(Column("Name", [name for name, _, _ in kinds], is_text=True), columns)


def _cell(value: object, unit: str = "") -> str:
    return _UNKNOWN if value is None else f"{value}{unit}"


def _name(gpu: GpuRecord) -> str:
    return (gpu.name or _UNKNOWN).removeprefix("NVIDIA ")


def _memory(free: int | None, total: int | None) -> str:
    return f"{free / 2**30:.1f}/{total / 2**30:.1f}" if free is not None and total else _UNKNOWN


def _label(gpu: GpuRecord, host: HostRecord) -> str:
    """Its number, and also its PCI id where each rank sees its own as GPU 0."""
    namesakes = sum(other.index == gpu.index for other in host.gpus)
    return f"GPU {gpu.index} ({gpu.pci_id})" if namesakes > 1 else f"GPU {gpu.index}"


def _shared(host: HostRecord) -> str:
    return "; ".join(
        f"{named_ranks(gpu.ranks)} share {_label(gpu, host)}"
        for gpu in host.gpus
        if len(gpu.ranks) > 1
    )


def _unused(host: HostRecord) -> str:
    usable = [gpu for gpu in host.gpus if gpu.index is not None and not gpu.skipped]
    unused = [_label(gpu, host) for gpu in usable if not gpu.ranks]
    if not unused:
        return ""
    text = f"{', '.join(unused)} {'has' if len(unused) == 1 else 'have'} no rank"
    if len(host.ranks) < len(usable) and isinstance(host.policy, str):
        text += f"; {len(usable)} ranks a host would leave none unused"
    return text


def _skipped(host: HostRecord) -> str:
    return "; ".join(f"{_label(g, host)} {g.skipped}" for g in host.gpus if g.skipped)


def _busy(host: HostRecord) -> str:
    busy = [_label(gpu, host) for gpu in host.gpus if gpu.ranks and gpu.idle is False]
    return f"other work is on {', '.join(busy)}, and may slow this job" if busy else ""


def _hidden(host: HostRecord) -> str:
    hidden = [gpu for gpu in host.gpus if gpu.index is None]
    if not hidden or host.cuda_problem:
        return ""
    settings = " and ".join(host.cuda_visible_devices[:3])
    text = f"CUDA does not show {counted(len(hidden), 'GPU')}"
    if settings:
        return f"{text}: CUDA_VISIBLE_DEVICES is {settings}"
    if any(gpu.is_mig_slice for gpu in hidden):
        text += "; give each rank its own MIG slice, by its UUID in CUDA_VISIBLE_DEVICES"
    return text


def _readings(host: HostRecord) -> str:
    if host.nvml_problem and host.gpus:
        return f"unknown, since NVML did not start ({host.nvml_problem})"
    if any(gpu.used_includes_reserve for gpu in host.gpus):
        return "memory in use includes the driver's reserve, since NVML has only its v1 figure"
    return ""
