"""The cards behind the stand-ins for CuPy and NVML, and who may use them.

The settings are JSON in STANDIN_MACHINE, so that ranks under mpirun get them too.
"""

import functools
import json
import os
import uuid
import zlib
from pathlib import Path

DEFAULT_MACHINE = {
    "cards": [{}],  # in NVML's order
    "cuda_order": None,  # the same cards' places, as CUDA lists them
    "cuda_error": None,
    "nvml_errors": {},  # by query; "v2" is the newer memory query
    "driver": "580.0",
    "order": "shuffled",  # of a kernel's threads
    "folder": None,  # for the locks of exclusive cards, and the log of contexts
}
DEFAULT_CARD = {
    "name": "Stand-in GPU",
    "multiprocessors": 1,  # a small grid gives each block several tiles
    "shared_per_block": 232_448,
    "capability": 90,
    "fp64_slowdown": 2,
    "memory": 2**30,
    "reserved": 0,
    "mode": "default",  # or "exclusive" or "prohibited"
    "slices": 0,
    "fault": None,  # "claim", "compile" or "answers"; for one kernel, as in "tensor answers"
    "until": None,  # other programs' work ends once this file exists
}
NO_OTHER_WORK = {"utilisation": 0, "used": 0, "processes": 0}
_UNAVAILABLE, _BROKEN = 46, 999  # CUDA's error numbers


def settings():
    return DEFAULT_MACHINE | json.loads(os.environ.get("STANDIN_MACHINE", "{}"))


def physical_cards():
    found = []
    for index, given in enumerate(settings()["cards"]):
        card = DEFAULT_CARD | NO_OTHER_WORK | {"pci_id": f"0000:{index:02X}:00.0"} | given
        has_ended = card["until"] and Path(card["until"]).exists()
        found.append(
            card | {"uuid": _uuid("GPU", card["pci_id"])} | (NO_OTHER_WORK if has_ended else {})
        )
    return found


def slices_of(card):
    return [
        card
        | {"uuid": _uuid("MIG", f"{card['pci_id']}/{place}"), "instance": place + 1}
        | {"name": f"{card['name']} MIG", "memory": card["memory"] // card["slices"], "slices": 0}
        for place in range(card["slices"])
    ]


def cards():
    """What CUDA lists. A card that is cut up shows as its first slice, unless another is named."""
    physical = physical_cards()
    ordered = [physical[place] for place in settings()["cuda_order"] or range(len(physical))]
    names = {}
    for number, card in enumerate(ordered):
        names[str(number)] = names[card["uuid"]] = (slices_of(card) or [card])[0]
        for part in slices_of(card):
            names[part["uuid"]] = names[f"MIG-{card['uuid']}/{part['instance']}/0"] = part
    everything = ",".join(map(str, range(len(ordered))))
    listed = []
    for entry in os.environ.get("CUDA_VISIBLE_DEVICES", everything).split(","):
        is_prefix = entry.startswith(("GPU-", "MIG-"))
        matches = [
            c
            for name, c in names.items()
            if name == entry or (is_prefix and name.startswith(entry))
        ]
        if len(matches) != 1:
            break
        listed += matches
    return listed


def open_context(index):
    """CUDA's status."""
    card = cards()[index]
    if card["fault"] == "claim":
        status = _BROKEN
    elif card["mode"] == "prohibited" or (card["mode"] == "exclusive" and not _take(card)):
        status = _UNAVAILABLE
    else:
        status = 0
    if folder := settings()["folder"]:
        rank = os.environ.get("PMI_RANK") or os.environ.get("PMIX_RANK") or 0
        with Path(folder, "contexts").open("a") as log:
            log.write(f"{rank} {card['pci_id']} {status}\n")
    return status


def _take(card):
    """The lock lasts as long as the process, as a context does."""
    if card["processes"]:
        return False
    try:
        os.lockf(_lock_file(settings()["folder"], card["uuid"]), os.F_TLOCK, 0)
    except OSError:
        return False
    return True


@functools.cache
def _lock_file(folder, name):
    return os.open(Path(folder, name), os.O_WRONLY | os.O_CREAT)


@functools.cache
def _uuid(kind, seed):
    """With a zero in its seventh byte, at which CuPy cuts it short."""
    digits = f"{zlib.crc32(seed.encode()) | 0x01010101:08x}abcd00{'7' * 18}"
    return f"{kind}-{uuid.UUID(digits)}"
