"""The host's processor, cores and memory."""

import os
import platform
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path


def fair_threads(own_cores: set[int], cores_by_rank: list[set[int]]) -> int:
    """A rank's part of its cores, each shared out among the host's ranks that may use it."""
    users = Counter(core for cores in cores_by_rank for core in cores)
    return max(1, int(sum(1 / users[core] for core in own_cores) + 1e-6))


def confine_libraries(cores_by_rank: list[set[int]], local_rank: int, asked: int | None) -> None:
    """Keep the threads of libraries that are not yet loaded to this rank's part of its cores."""
    own = cores_by_rank[local_rank]
    fair = fair_threads(own, cores_by_rank)
    for library in ("OMP", "MKL", "OPENBLAS", "RAYON", "NUMBA"):
        if asked or f"{library}_NUM_THREADS" not in os.environ:
            os.environ[f"{library}_NUM_THREADS"] = str(asked or fair)
    # Some heed no variable, and start a thread for each core that they may use.
    sharing = [rank for rank, cores in enumerate(cores_by_rank) if cores == own]
    if 1 < len(sharing) <= len(own) and (asked or fair) <= fair:
        first, stop = (len(own) * (sharing.index(local_rank) + n) // len(sharing) for n in (0, 1))
        os.sched_setaffinity(0, sorted(own)[first:stop])


def processor_name() -> str:
    # The first entry is enough, and the kernel is slow to write hundreds.
    with Path("/proc/cpuinfo").open(errors="replace") as file:
        name = re.search(r"^model name\s*: (.+)", file.read(1024), re.MULTILINE)
    return name[1].strip() if name else platform.machine()


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def spare_bytes() -> int:
    """The memory that is free or only caches files, within any limit of this control group."""
    found = re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())
    spare = 1024 * int(found[1]) if found else 0
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, kind, name = line.split(":", 2)
            limit = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(kind)
            own = Path("/sys/fs/cgroup", kind, name.lstrip("/"))
            for group in (own, *own.parents) if limit else ():
                with suppress(OSError, ValueError):
                    spare = min(spare, int((group / str(limit)).read_text()))
    return spare
