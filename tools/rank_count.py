"""Print how many ranks `make run` starts: one for each usable GPU, or else for each core."""

import os
from pathlib import Path

from mpiinfer.devices.discovery import discover_gpus


def physical_cores() -> int:
    """Open MPI has a slot for each core, and none for a core's second hardware thread."""
    lists = {
        cpu: Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        for cpu in os.sched_getaffinity(0)
    }
    return len({path.read_text() if path.exists() else cpu for cpu, path in lists.items()})


if __name__ == "__main__":
    print(len(discover_gpus().gpus) or physical_cores())
