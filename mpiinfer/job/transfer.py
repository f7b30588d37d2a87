"""Arrays between ranks, in messages of a bounded size."""

from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

MESSAGE_BYTES = 2**24  # far below MPI's 2 GiB, and light on the root


def in_messages(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    size = max(1, MESSAGE_BYTES // array[:1].nbytes) if len(array) else 1
    return (array[start : start + size] for start in range(0, len(array), size))
