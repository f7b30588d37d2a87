"""The host's processor, cores and memory."""

import os
import platform
import re
from collections import Counter
from fractions import Fraction
from pathlib import Path


def fair_threads(own_cores: set[int], cores_by_rank: list[set[int]]) -> int:
    """A rank's part of its cores, each shared out among the host's ranks that may use it."""
    users = Counter(core for cores in cores_by_rank for core in cores)
    return max(1, int(sum(Fraction(1, users[core]) for core in own_cores)))


def processor_name() -> str:
    # The first entry is enough, and the kernel is slow to write hundreds.
    with Path("/proc/cpuinfo").open(errors="replace") as file:
        name = re.search(r"^model name\s*: (.+)", file.read(1024), re.MULTILINE)
    return name[1].strip() if name else platform.machine()


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
