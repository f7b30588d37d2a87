"""Changes that a test makes inside each rank, before the command runs. See `commands.calling`."""

from tests.support.faults import (
    devices,
    extensions,
    mpi,
    progress,
    reading,
    sizes,
    surroundings,
    timed_pass,
    writing,
)

__all__ = [
    "devices",
    "extensions",
    "mpi",
    "progress",
    "reading",
    "sizes",
    "surroundings",
    "timed_pass",
    "writing",
]
