"""Which of a host's GPUs are idle, and what the others are doing."""

from mpiinfer.devices.seating import SEEMS_TAKEN, Seating
from mpiinfer.devices.telemetry import IDLE_MEMORY_SHARE, Gpu

_MAX_LISTED = 16


def idle_ids(seating: Seating) -> list[str]:
    """For CUDA_VISIBLE_DEVICES: numbers where CUDA and nvidia-smi agree on them, else UUIDs."""
    idle = [key for key in _candidates(seating) if obstacle(seating, key) is None]
    gpus, cards = [seating.gpus[key] for key in idle], seating.cards
    given = [cards[key].visible_as if key in cards else None for key in idle]
    numbers = [str(gpu.smi_index) for gpu in gpus if not gpu.slice_ids]
    if given == numbers and len(set(numbers)) == len(numbers):
        return numbers
    return [name for gpu, own in zip(gpus, given, strict=True) if (name := gpu.uuid or own)]


def why_none_is_idle(seating: Seating) -> str:
    problems = [found.problem for found in seating.surveys.values() if found.problem]
    return f"no idle GPU on {seating.host}: {'; '.join(_others(seating) or problems[:1])}"


def why_too_few_are_idle(seating: Seating) -> str:
    ranks, others = len(seating.held) + len(seating.unseated), _others(seating)
    idle = sum(obstacle(seating, key) is None for key in seating.cards)
    remedies = [
        *["start fewer ranks"] * bool(idle),
        *["--wait longer"] * bool(seating.hopeful()),
        *["use --gpus most-free"] * bool(seating.cards.keys() - seating.refused.keys()),
    ]
    return (
        f"--gpus idle needs {ranks} idle GPU{'s' * (ranks > 1)} on {seating.host}, one for each "
        f"rank, but {idle} of {len(seating.cards)} {'is' if idle == 1 else 'are'} idle"
        f"{''.join(f'; {text}' for text in others)}; "
        f"{', or '.join(remedies) or 'use another host, or --device cpu'}"
    )


def obstacle(seating: Seating, identity: str) -> str | None:
    """Why the idle policy would pass a GPU over."""
    gpu, refusal = seating.gpus[identity], seating.refused.get(identity)
    if not gpu.is_idle:
        return _activity(gpu)
    if seating.holders(identity):
        return None
    return refusal.reason if refusal else SEEMS_TAKEN.reason if gpu.seems_taken else None


def _activity(gpu: Gpu) -> str:
    """As words to follow its name."""
    load = "unknown" if gpu.utilisation is None else f"{gpu.utilisation}%"
    used = "an unknown share" if gpu.used_share is None else f"{gpu.used_share:.1%}"
    text = f"has {load} utilisation and {used} of its memory in use"
    if gpu.used_includes_reserve and (gpu.used_share or 0) >= IDLE_MEMORY_SHARE:
        text += " (with the driver's reserve)"
    if gpu.processes:
        text += f", by {gpu.processes} process{'es' * (gpu.processes > 1)}"
    return text


def _candidates(seating: Seating) -> list[str]:
    """Without CuPy there is only NVML's list, which knows nothing of CUDA_VISIBLE_DEVICES."""
    if seating.cards or any(each.visible_devices is not None for each in seating.surveys.values()):
        return list(seating.cards)
    return list(seating.gpus)


def _others(seating: Seating) -> list[str]:
    cards = seating.cards
    texts = [
        f"GPU {f'{cards[key].index} ({cards[key].pci_id})' if key in cards else key} {text}"
        for key in _candidates(seating)
        if (text := obstacle(seating, key))
    ]
    return texts[:_MAX_LISTED] + ["..."] * (len(texts) > _MAX_LISTED)
