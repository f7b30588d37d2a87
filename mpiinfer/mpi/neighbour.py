"""Notice a killed rank. Unless it is told otherwise, srun leaves the others to wait for ever."""

import os
import threading
from dataclasses import dataclass
from pathlib import Path

_LOOK_SECONDS = 1.0


@dataclass(frozen=True)
class Process:
    rank: int
    pid: int
    namespace: str  # in which that pid means something

    @classmethod
    def own(cls, rank: int) -> "Process":
        return cls(rank, os.getpid(), os.path.realpath("/proc/self/ns/pid").rpartition("/")[2])


class Neighbour:
    """The next rank on this host."""

    def __init__(self, own: Process, host: list[Process]) -> None:
        peers = [process for process in host if process.namespace == own.namespace]
        watched = peers[(peers.index(own) + 1) % len(peers)]
        self.rank = watched.rank
        self._entry = Path(f"/proc/{watched.pid}")
        self._is_watchable = self._entry.exists()
        self.is_lost = False

    def watch(self, is_over: threading.Event) -> None:
        """Block until the neighbour is lost or the job is over."""
        misses = 0
        while self._is_watchable and not self.is_lost and not is_over.wait(_LOOK_SECONDS):
            misses += not self._entry.exists()
            # Not at the first miss: at the end of a job a rank may leave just before this one.
            self.is_lost = misses > 1
