"""Notice a killed rank. Unless it is told otherwise, srun leaves the others to wait for ever."""

import os
import time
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
        self._next_look, self._misses = 0.0, 0

    def is_lost(self) -> bool:
        """Not at the first miss: at the end of a job a rank may leave just before this one."""
        if self._is_watchable and time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + _LOOK_SECONDS
            self._misses += not self._entry.exists()
        return self._misses > 1
