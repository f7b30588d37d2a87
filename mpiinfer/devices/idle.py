"""Which of a host's GPUs are idle, and what the others are doing."""

from mpiinfer.devices.assignment import SEEMS_TAKEN, HostAssignment
from mpiinfer.devices.telemetry import IDLE_MEMORY_SHARE, GpuStatus
from mpiinfer.formatting import plural

_MAX_LISTED = 16


def idle_ids(host: HostAssignment) -> list[str]:
    """For CUDA_VISIBLE_DEVICES: numbers where CUDA and nvidia-smi agree on them, else UUIDs."""
    idle = [key for key in _usable(host) if obstacle(host, key) is None]
    statuses, gpus = [host.statuses[key] for key in idle], host.gpus
    given = [gpus[key].visible_as if key in gpus else None for key in idle]
    numbers = [str(status.smi_index) for status in statuses if not status.slice_ids]
    if given == numbers and len(set(numbers)) == len(numbers):
        return numbers
    return [
        name for status, own in zip(statuses, given, strict=True) if (name := status.uuid or own)
    ]


def why_none_is_idle(host: HostAssignment) -> str:
    problems = [found.problem for found in host.discoveries.values() if found.problem]
    return f"no idle GPU on {host.host}: {'; '.join(_describe_obstacles(host) or problems[:1])}"


def why_too_few_are_idle(host: HostAssignment) -> str:
    ranks, others = (
        len(host.claimed) + len(host.unassigned),
        _describe_obstacles(host),
    )
    idle = sum(obstacle(host, key) is None for key in host.gpus)
    remedies = ["start fewer ranks"] if idle else []
    if host.ranks_worth_waiting():
        remedies.append("--wait longer")
    if host.gpus.keys() - host.failures.keys():
        remedies.append("use --gpus most-free")
    return (
        f"--gpus idle needs {ranks} idle {plural(ranks, 'GPU')} on {host.host}, one for each "
        f"rank, but {idle} of {len(host.gpus)} {'is' if idle == 1 else 'are'} idle"
        f"{''.join(f'; {text}' for text in others)}; "
        f"{', or '.join(remedies) or 'use another host, or --device cpu'}"
    )


def obstacle(host: HostAssignment, identity: str) -> str | None:
    """Why the idle policy would pass a GPU over."""
    status, failure = host.statuses[identity], host.failures.get(identity)
    if not status.is_idle:
        return _activity(status)
    if host.holders(identity):
        return None
    return failure.reason if failure else SEEMS_TAKEN.reason if status.seems_taken else None


def _activity(status: GpuStatus) -> str:
    """Its load and memory use, as words to follow its name."""
    load = "unknown" if status.utilisation is None else f"{status.utilisation}%"
    used = "an unknown share" if status.used_share is None else f"{status.used_share:.1%}"
    text = f"has {load} utilisation and {used} of its memory in use"
    if status.used_includes_reserve and (status.used_share or 0) >= IDLE_MEMORY_SHARE:
        text += " (with the driver's reserve)"
    if status.processes:
        text += f", by {status.processes} {'processes' if status.processes > 1 else 'process'}"
    return text


def _usable(host: HostAssignment) -> list[str]:
    """The GPUs that CUDA shows, or without CuPy NVML's, unless CUDA_VISIBLE_DEVICES is set."""
    if host.gpus or any(each.visible_devices is not None for each in host.discoveries.values()):
        return list(host.gpus)
    return list(host.statuses)


def _describe_obstacles(host: HostAssignment) -> list[str]:
    names = {key: f"{gpu.index} ({gpu.pci_id})" for key, gpu in host.gpus.items()}
    texts = [
        f"GPU {names.get(key, key)} {text}"
        for key in _usable(host)
        if (text := obstacle(host, key))
    ]
    return [*texts[:_MAX_LISTED], "..."] if len(texts) > _MAX_LISTED else texts
