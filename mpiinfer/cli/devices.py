"""`mpiinfer devices`: every host's GPUs, and which rank would get which. No card is claimed."""

import json

from mpiinfer.devices.cards import survey
from mpiinfer.devices.idle import idle_ids, why_none_is_idle, why_too_few_are_idle
from mpiinfer.devices.seating import Seating
from mpiinfer.errors import DeviceError
from mpiinfer.job.binding import gather_seatings
from mpiinfer.job.options import DeviceListing
from mpiinfer.job.world import World
from mpiinfer.report.gpu_log import by_host, gpu_counts, gpu_remarks, gpu_tables
from mpiinfer.report.hosts import Record, host_record
from mpiinfer.report.layout import counted, field, grouped, named_ranks, printable

_SCHEMA = 1
_MAX_ROWS = 256
_TO_INSTALL = (
    'for GPUs, NVIDIA\'s driver and then pip install "cupy-cuda13x[ctk]"; '
    "with a driver below 580 or compute capability below 7.5, cuda12x instead. "
    "Without them jobs run on the CPU."
)


def list_devices(listing: DeviceListing, world: World) -> str:
    seatings = gather_seatings(world, listing.gpus, survey())
    text = ""
    if world.is_root and listing.only_idle:
        text = _idle(seatings, listing.as_json)
    elif world.is_root:
        hosts = list(map(_rehearsed, seatings))
        text = _json(hosts) if listing.as_json else _log(hosts)
    world.wait_for_root()
    return text


def _rehearsed(seating: Seating) -> Record:
    seating.rehearse()
    reasons = {rank: binding.reason for rank, binding in seating.bindings().items()}
    if seating.lacks_idle_cards:
        reasons |= dict.fromkeys(seating.unseated, why_too_few_are_idle(seating))
    without = [{"rank": rank, "reason": reason} for rank, reason in reasons.items() if reason]
    return host_record(seating) | {"ranks_without_gpu": without}


def _json(hosts: list[Record]) -> str:
    return json.dumps({"schema": _SCHEMA, "hosts": hosts}, indent=1) + "\n"


def _idle(seatings: list[Seating], as_json: bool) -> str:
    ids = {seating.host: idle_ids(seating) for seating in seatings}
    if as_json:
        return _json([{"host": host, "idle_ids": names} for host, names in ids.items()])
    if not any(ids.values()):
        others = f"; nor on {counted(len(ids) - 1, 'other host')}" * (len(ids) > 1)
        raise DeviceError(why_none_is_idle(seatings[0]) + others)
    lines = (f"{host} " * (len(ids) > 1) + ",".join(names) for host, names in ids.items())
    return "".join(f"{printable(line).rstrip()}\n" for line in lines)


def _log(hosts: list[Record]) -> str:
    reasons = {rank: "" for host in hosts for rank in host["ranks"]}
    reasons |= {each["rank"]: each["reason"] for h in hosts for each in h["ranks_without_gpu"]}
    where = hosts[0]["host"] if len(hosts) == 1 else f"{len(hosts):,} hosts"
    heading = [
        *field("Job", f"{counted(len(reasons), 'rank')} on {where}"),
        *field("GPUs", gpu_counts(hosts, "would be used")),
        *by_host("Versions", hosts, lambda h: ", ".join(map(" ".join, h["versions"].items()))),
        *grouped("No GPU", reasons, named_ranks, "rank"),
        *by_host("Install", hosts, lambda host: "" if host["versions"] else _TO_INSTALL),
        *gpu_remarks(hosts),
    ]
    return "\n\n".join("\n".join(part) for part in (heading, *gpu_tables(hosts, _MAX_ROWS))) + "\n"
