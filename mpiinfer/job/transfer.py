"""Arrays between ranks, in messages of a bounded size."""

from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from mpiinfer.job.shares import Share
from mpiinfer.job.world import World
from mpiinfer.stopwatch import Stopwatch

MESSAGE_BYTES = 2**24  # far below MPI's 2 GiB, and light on the root


def send_to_root(world: World, own: NDArray[Any]) -> None:
    for block in in_messages(own):
        world.send(block)


def receive_in_order(
    world: World, own: NDArray[Any], shares: list[Share], clock: Stopwatch
) -> Iterator[NDArray[Any]]:
    """On the root: what each rank has for the rows that it reports."""
    yield from in_messages(own)
    for rank in range(1, world.size):
        missing = shares[rank].reported_rows
        while missing:
            with clock.phase("gather"):
                block = world.receive(rank)
            missing -= len(block)
            yield block


def in_messages(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    size = max(1, MESSAGE_BYTES // array[:1].nbytes) if len(array) else 1
    return (array[start : start + size] for start in range(0, len(array), size))
