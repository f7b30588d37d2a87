"""A rank's two passes over its rows, cut into slices so that it can stop between them."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from mpiinfer.engines.backend import Backend, Emit, Results, empty_results
from mpiinfer.engines.checksum import MODULUS
from mpiinfer.stopwatch import Stopwatch

_SLICE_SECONDS = 0.2
_MAX_GROWTH = 32
_MAX_STORED_VALUES = 2**24  # a slice's results on a GPU


def untimed_pass(
    backend: Backend, held: Any, rows: int, emit: Emit, clock: Stopwatch, check: Callable[[], None]
) -> Results:
    """Each held row's result, computed once."""
    results = empty_results(backend.network, rows, emit)
    most = _MAX_STORED_VALUES // (backend.network.outputs if emit == "scores" else 1)
    for start, count in _slices(rows, backend.full_load, most, check):
        done = backend.run(held, start, count, emit, results[start : start + count])
        clock.seconds["copy_out"] += done.copy_seconds
    return results


def timed_pass(
    backend: Backend, held: Any, rows: int, inferences: int, emit: Emit, check: Callable[[], None]
) -> tuple[int, float]:
    """The checksum of all the inferences, and the device's seconds for them."""
    checksum, seconds = 0, 0.0
    for start, count in _slices(inferences, backend.full_load, inferences, check):
        done = backend.run(held, start % rows, count, emit, None)
        checksum = (checksum + done.checksum) % MODULUS
        seconds += done.seconds
    return checksum, seconds


def _slices(
    total: int, full_load: int, most: int, check: Callable[[], None]
) -> Iterator[tuple[int, int]]:
    """(start, count) in whole loads of the device, sized by how long the last slice took."""
    start, loads = 0, 1
    while start < total:
        check()
        count = min(loads * full_load, most, total - start)
        began = time.perf_counter()
        yield start, count
        growth = _SLICE_SECONDS / max(time.perf_counter() - began, _SLICE_SECONDS / _MAX_GROWTH)
        loads = max(1, int(count / full_load * growth))
        start += count
