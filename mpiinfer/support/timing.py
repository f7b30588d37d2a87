"""The phases of a job, and a stopwatch that adds up the seconds in each."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

# Timing records store these names, and the HTML page uses them as CSS classes.
Phase = Literal[
    "load", "read", "setup", "compile", "warmup", "copy_in", "verify", "copy_out",
    "inference", "repeat", "wait", "gather", "write",
]  # fmt: skip
PHASES: tuple[Phase, ...] = get_args(Phase)
Seconds = dict[Phase, float]


class Stopwatch:
    """Phases may nest: time that an inner one takes does not count for the outer one too."""

    def __init__(self) -> None:
        self.seconds: Seconds = dict.fromkeys(PHASES, 0.0)
        self.started_at = time.time()
        self._started = time.perf_counter()

    def elapsed(self) -> float:
        return time.perf_counter() - self._started

    def add(self, seconds: Seconds) -> None:
        for phase, more in seconds.items():
            self.seconds[phase] += more

    @contextmanager
    def phase(self, name: Phase) -> Iterator[None]:
        start, counted = time.perf_counter(), sum(self.seconds.values())
        try:
            yield
        finally:
            inner = sum(self.seconds.values()) - counted
            self.seconds[name] += time.perf_counter() - start - inner


def per_second(count: int, seconds: float) -> float:
    return count / seconds if seconds else 0.0
