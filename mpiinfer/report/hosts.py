"""A host's GPUs as plain data, for the timing record and `mpiinfer devices --json`."""

from collections.abc import Container
from typing import Any

from mpiinfer.devices.idle import idle_ids, obstacle
from mpiinfer.devices.seating import SEEMS_TAKEN, Seating

Record = dict[str, Any]


def host_record(seating: Seating, moved_to_cpu: Container[int] = ()) -> Record:
    """`moved_to_cpu` may hold ranks that claimed a card, which then failed."""
    surveys = list(seating.surveys.values())
    order = [*seating.cards, *(key for key in seating.gpus if key not in seating.cards)]
    gpus = [_gpu_record(seating, key, moved_to_cpu) for key in order]
    # A scheduler may show each rank just its own card, even through NVML.
    counts = [len(seating.cards), *(found.detected for found in surveys)]
    visible = dict.fromkeys(found.visible_devices for found in surveys)
    return {
        "host": seating.host,
        "ranks": seating.ranks,
        "policy": seating.policy,
        "gpus_detected": max(counts) if surveys else None,
        "gpus_used": sum(bool(gpu["ranks"]) for gpu in gpus),
        "gpus": gpus,
        "idle_ids": idle_ids(seating),
        "versions": {name: text for found in surveys for name, text in found.versions.items()},
        "cuda_visible_devices": [text for text in visible if text is not None],
        "cuda_problem": next((found.problem for found in surveys if found.problem), None),
        "nvml_problem": next((f.telemetry_problem for f in surveys if f.telemetry_problem), None),
    }


def _gpu_record(seating: Seating, identity: str, moved_to_cpu: Container[int]) -> Record:
    gpu, card, holders = seating.gpus[identity], seating.cards.get(identity), seating.holders
    ranks = [rank for rank in holders(identity) if rank not in moved_to_cpu]
    skipped = None
    if holders(identity) and not ranks:
        skipped = f"failed on rank {holders(identity)[0]}"
    elif card and not ranks and identity in seating.refused:
        skipped = seating.refused[identity].reason
    elif card and not ranks and seating.policy == "idle":
        skipped = obstacle(seating, identity)
    elif card and not ranks and gpu.seems_taken:
        skipped = SEEMS_TAKEN.reason
    return {
        "index": card and card.index,
        "smi_index": gpu.smi_index,
        "name": gpu.name,
        "pci_id": gpu.pci_id,
        "uuid": gpu.uuid,
        "is_mig_slice": bool(gpu.slice_ids),
        "compute_capability": gpu.capability and f"{gpu.capability / 10:.1f}",
        "total_bytes": gpu.total_bytes,
        "free_bytes": gpu.free_bytes,
        "used_bytes": gpu.used_bytes,
        "used_includes_reserve": gpu.used_includes_reserve,
        "utilisation": gpu.utilisation,
        "compute_mode": gpu.compute_mode,
        "processes": gpu.processes,
        "idle": gpu.is_idle,
        "ranks": ranks,
        "skipped": skipped,
    }
