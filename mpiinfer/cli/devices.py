"""`mpiinfer devices`: every host's GPUs, and which rank would get which. No GPU is claimed."""

from typing import Any

from mpiinfer.config import Policy
from mpiinfer.devices.assignment import (
    HostAssignment,
    idle_ids,
    why_none_is_idle,
    why_too_few_are_idle,
)
from mpiinfer.devices.discovery import discover_gpus
from mpiinfer.errors import DeviceError
from mpiinfer.job.assign_gpus import gather_hosts
from mpiinfer.mpi.world import World
from mpiinfer.report.gpus import by_host, gpu_counts, gpu_remarks, gpu_tables, host_record
from mpiinfer.report.layout import grouped, labelled_all
from mpiinfer.report.record import to_json
from mpiinfer.support.formatting import counted, named_ranks, printable

_SCHEMA = 1
_MAX_ROWS = 256
_TO_INSTALL = (
    'for GPUs, NVIDIA\'s driver and then pip install "cupy-cuda13x[ctk]"; '
    "with a driver below 580 or compute capability below 7.5, cuda12x instead. "
    "Without them jobs run on the CPU."
)


def list_devices(world: World, policy: Policy, only_idle: bool, as_json: bool) -> str:
    hosts, text = gather_hosts(world, policy, discover_gpus()), ""
    if world.is_root:
        text = _idle(hosts, as_json) if only_idle else _listing(hosts, as_json)
    world.wait_for_root()
    return text


def _idle(hosts: list[HostAssignment], as_json: bool) -> str:
    ids = {host.host: idle_ids(host) for host in hosts}
    if as_json:
        return _json([{"host": host, "idle_ids": names} for host, names in ids.items()])
    if not any(ids.values()):
        others = f"; nor on {counted(len(ids) - 1, 'other host')}" if len(ids) > 1 else ""
        raise DeviceError(why_none_is_idle(hosts[0]) + others)
    lines = ((f"{h} " if len(ids) > 1 else "") + ",".join(names) for h, names in ids.items())
    return "".join(f"{printable(line).rstrip()}\n" for line in lines)


def _listing(assignments: list[HostAssignment], as_json: bool) -> str:
    reasons = list(map(_simulate, assignments))
    hosts = list(map(host_record, assignments))
    if as_json:
        without = (
            [{"rank": r, "reason": why} for r, why in each.items() if why] for each in reasons
        )
        pairs = zip(hosts, without, strict=True)
        return _json([vars(host) | {"ranks_without_gpu": ranks} for host, ranks in pairs])
    by_rank = {rank: why for each in reasons for rank, why in each.items()}
    where = hosts[0].host if len(hosts) == 1 else f"{len(hosts):,} hosts"
    heading = [
        ("Job", f"{counted(len(by_rank), 'rank')} on {where}"),
        ("GPUs", gpu_counts(hosts, "would be used")),
        *by_host("Versions", hosts, lambda host: ", ".join(map(" ".join, host.versions.items()))),
        *grouped("No GPU", by_rank, named_ranks, "rank"),
        *by_host("Install", hosts, lambda host: "" if host.versions else _TO_INSTALL),
        *gpu_remarks(hosts),
    ]
    parts = labelled_all(heading), *gpu_tables(hosts, _MAX_ROWS)
    return "\n\n".join("\n".join(part) for part in parts) + "\n"


def _simulate(host: HostAssignment) -> dict[int, str]:
    """Assign the host's GPUs as a job would. Returns each rank's reason, if it gets none."""
    host.simulate()
    reasons = {rank: binding.reason or "" for rank, binding in host.bindings().items()}
    if host.lacks_idle_gpus:
        reasons |= dict.fromkeys(host.unassigned, why_too_few_are_idle(host))
    return reasons


def _json(hosts: list[dict[str, Any]]) -> str:
    return to_json({"schema": _SCHEMA, "hosts": hosts}).decode()
