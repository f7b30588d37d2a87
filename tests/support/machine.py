"""The stand-in machine, for this process and those that it starts."""

import json

from mpiinfer.devices.discovery import Discovery, Gpu
from mpiinfer.devices.telemetry import GpuStatus

BUSY = {"utilisation": 87, "used": 2**29, "processes": 1}
EXCLUSIVE = {"mode": "exclusive"}
TAKEN = EXCLUSIVE | {"processes": 1}


def pci_id(place):
    """Of the card at that place in NVML's order."""
    return f"0000:{place:02X}:00.0"


class Machine:
    def __init__(self, monkeypatch, folder):
        self._monkeypatch, self.folder = monkeypatch, folder

    def __call__(self, visible=None, **settings):
        """See `hardware` for the settings."""
        settings["folder"] = str(self.folder)
        self._monkeypatch.setenv("STANDIN_MACHINE", json.dumps(settings))
        if visible is not None:
            self._monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    def attempts(self):
        """Each try for a context: the rank, the card's place, and CUDA's status."""
        log = self.folder / "contexts"
        lines = map(str.split, log.read_text().splitlines() if log.exists() else [])
        return [(int(rank), int(pci[5:7], 16), int(status)) for rank, pci, status in lines]

    def contexts(self):
        return {(rank, place) for rank, place, status in self.attempts() if not status}

    def refusals(self):
        return [(rank, place) for rank, place, status in self.attempts() if status]


def discovery_of(readings):
    """With no stand-in at all: a card for each set of changes to an idle `Gpu`."""
    idle = {"total_bytes": 100, "free_bytes": 100, "used_bytes": 0, "utilisation": 0}
    cards = [Gpu(n, "Card", pci_id(n), 1, 1, 1, 1, 90, None, str(n)) for n in range(len(readings))]
    gpus = {
        card.pci_id: GpuStatus(card.index, card.name, card.pci_id, **idle | changes)
        for card, changes in zip(cards, readings, strict=True)
    }
    return Discovery(len(cards), tuple(cards), statuses=gpus)
