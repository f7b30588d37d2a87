"""Faults: progress."""

from pathlib import Path
from types import SimpleNamespace

from tests.support.faults.patching import RANK, around, replace_attribute, wait_for_file
from tests.support.faults.timed_pass import after_each_timed_slice


def _show_every_count():
    """The root shows each new count at once, and then makes a file of that name."""
    from mpiinfer.support import console

    clock = SimpleNamespace(now=0.0)
    clock.monotonic = lambda: clock.now
    replace_attribute(console, "time", clock)

    @around(console.Progress, "show")
    def _(show, bar, done):
        if bar._has_rate and not Path(f"shown {done}").exists():
            clock.now += 1000
            show(bar, done)
            Path(f"shown {done}").touch()


def hold_timed_slices_of_rank_1(counts):
    """Its first slices end once the root has shown these counts, in turn."""
    from mpiinfer.job import benchmark

    _show_every_count()
    replace_attribute(benchmark, "_PROGRESS_SECONDS_PER_RANK", 0)

    def hold(_, number):
        if RANK == 1 and number < len(counts):
            wait_for_file(f"shown {counts[number]}")

    after_each_timed_slice(hold)


def hold_scoring_of_rank_1(count):
    """Until the root has shown that count."""
    from mpiinfer.job.score import Scorer

    _show_every_count()

    @around(Scorer, "_submit")
    def _(submit, *arguments):
        if RANK == 1:
            wait_for_file(f"shown {count}")
        return submit(*arguments)
