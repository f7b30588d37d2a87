"""Host records as text: a table of GPUs, and what is worth pointing out."""

from collections.abc import Callable

from mpiinfer.report.hosts import Record
from mpiinfer.report.layout import (
    Column,
    counted,
    field,
    grouped,
    named_ranks,
    number_ranges,
    table,
)

_UNKNOWN = "unknown"


def gpu_counts(hosts: list[Record], verb: str) -> str:
    detected = sum(host["gpus_detected"] or 0 for host in hosts)
    return f"{detected} detected, {sum(host['gpus_used'] for host in hosts)} {verb}"


def gpu_tables(hosts: list[Record], most_rows: int) -> list[list[str]]:
    """A table for each host or, past `most_rows` GPUs, one with a row for each kind."""
    gpus = [gpu for host in hosts for gpu in host["gpus"]]
    if len(gpus) > most_rows:
        return [_table_of_kinds(gpus)]
    return [
        [*(field("GPUs of", host["host"]) if len(hosts) > 1 else []), *_table(host["gpus"])]
        for host in hosts
        if host["gpus"]
    ]


def gpu_remarks(hosts: list[Record]) -> list[str]:
    remarks = {
        "Shared": _shared,
        "Unused": _unused,
        "Skipped": _skipped,
        "Busy": _busy,
        "Hidden": _hidden,
        "Readings": _readings,
    }
    return [line for label, text in remarks.items() for line in by_host(label, hosts, text)]


def by_host(label: str, hosts: list[Record], describe: Callable[[Record], str]) -> list[str]:
    def who(names: list[str]) -> str:
        return ", ".join(names[:3]) + f" and {len(names) - 3:,} more" * (len(names) > 3)

    return grouped(label, {host["host"]: describe(host) for host in hosts}, who, "host")


def _table(gpus: list[Record]) -> list[str]:
    def cells(name: str, missing: str = _UNKNOWN, form: str = "{}") -> list[str]:
        return [missing if gpu[name] is None else form.format(gpu[name]) for gpu in gpus]

    is_renumbered = any(gpu["smi_index"] not in (None, gpu["index"]) for gpu in gpus)
    columns = [
        *[Column("SMI", cells("smi_index"))] * is_renumbered,
        Column("Ranks", [number_ranges(gpu["ranks"]) or "-" for gpu in gpus], is_text=True),
        Column("Name", list(map(_name, gpus)), is_text=True),
        Column("PCI id", [text.removeprefix("0000:") for text in cells("pci_id")], is_text=True),
        Column("CC", cells("compute_capability")),
        Column("GiB free", [_memory(gpu["free_bytes"], gpu["total_bytes"]) for gpu in gpus]),
        Column("Util.", cells("utilisation", form="{}%")),
        Column("Mode", cells("compute_mode"), is_text=True),
    ]
    if any(gpu["is_mig_slice"] for gpu in gpus):  # slices have their card's name and PCI id
        columns.append(Column("UUID", cells("uuid"), is_text=True))
    return table(Column("GPU", cells("index", "-")), columns)


def _table_of_kinds(gpus: list[Record]) -> list[str]:
    kinds: dict[tuple[str, ...], list[Record]] = {}
    for gpu in gpus:
        kind = (_name(gpu), gpu["compute_capability"] or _UNKNOWN, gpu["compute_mode"] or _UNKNOWN)
        kinds.setdefault(kind, []).append(gpu)

    def least_free(members: list[Record]) -> str:
        known = [(g["free_bytes"], g["total_bytes"]) for g in members if g["total_bytes"]]
        return _memory(*min(known, default=(None, None)))

    def most_used(members: list[Record]) -> str:
        known = [gpu["utilisation"] for gpu in members if gpu["utilisation"] is not None]
        return f"{max(known)}%" if known else _UNKNOWN

    columns = [
        Column("GPUs", [f"{len(members):,}" for members in kinds.values()]),
        Column("Used", [f"{sum(bool(g['ranks']) for g in each):,}" for each in kinds.values()]),
        Column("CC", [kind[1] for kind in kinds]),
        Column("Least GiB free", list(map(least_free, kinds.values()))),
        Column("Most util.", list(map(most_used, kinds.values()))),
        Column("Mode", [kind[2] for kind in kinds], is_text=True),
    ]
    return table(Column("Name", [kind[0] for kind in kinds], is_text=True), columns)


def _name(gpu: Record) -> str:
    return str(gpu["name"] or _UNKNOWN).removeprefix("NVIDIA ")


def _memory(free: int | None, total: int | None) -> str:
    return f"{free / 2**30:.1f}/{total / 2**30:.1f}" if free is not None and total else _UNKNOWN


def _label(gpu: Record, host: Record) -> str:
    """Where each rank sees its own card as GPU 0, only the PCI id tells them apart."""
    namesakes = sum(other["index"] == gpu["index"] for other in host["gpus"])
    return f"GPU {gpu['index']}" + f" ({gpu['pci_id']})" * (namesakes > 1)


def _shared(host: Record) -> str:
    return "; ".join(
        f"{named_ranks(gpu['ranks'])} share {_label(gpu, host)}"
        for gpu in host["gpus"]
        if len(gpu["ranks"]) > 1
    )


def _unused(host: Record) -> str:
    usable = [gpu for gpu in host["gpus"] if gpu["index"] is not None and not gpu["skipped"]]
    unused = [_label(gpu, host) for gpu in usable if not gpu["ranks"]]
    if not unused:
        return ""
    text = f"{', '.join(unused)} {'has' if len(unused) == 1 else 'have'} no rank"
    return text + f"; {len(usable)} ranks a host would leave none unused" * (
        len(host["ranks"]) < len(usable) and isinstance(host["policy"], str)
    )


def _skipped(host: Record) -> str:
    return "; ".join(f"{_label(g, host)} {g['skipped']}" for g in host["gpus"] if g["skipped"])


def _busy(host: Record) -> str:
    busy = [_label(gpu, host) for gpu in host["gpus"] if gpu["ranks"] and gpu["idle"] is False]
    return f"other work is on {', '.join(busy)}, and may slow this job" if busy else ""


def _hidden(host: Record) -> str:
    hidden = [gpu for gpu in host["gpus"] if gpu["index"] is None]
    if not hidden or host["cuda_problem"]:
        return ""
    settings = " and ".join(host["cuda_visible_devices"][:3])
    text = f"CUDA does not show {counted(len(hidden), 'GPU')}"
    if settings:
        return f"{text}: CUDA_VISIBLE_DEVICES is {settings}"
    remedy = "; give each rank its own MIG slice, by its UUID in CUDA_VISIBLE_DEVICES"
    return text + remedy * any(gpu["is_mig_slice"] for gpu in hidden)


def _readings(host: Record) -> str:
    if host["nvml_problem"] and host["gpus"]:
        return f"unknown, since NVML did not start ({host['nvml_problem']})"
    if any(gpu["used_includes_reserve"] for gpu in host["gpus"]):
        return "memory in use includes the driver's reserve, since NVML has only its v1 figure"
    return ""
