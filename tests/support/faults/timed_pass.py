"""Faults: in the timed pass."""

import itertools
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from tests.support.faults.patching import (
    RANK,
    around,
    hang,
    kill_this_rank,
    replace_attribute,
    signal_file,
    wait_for_file,
)


def after_each_timed_slice(action):
    """`action` gets the slice's stats and its number, and may return other stats."""
    from mpiinfer.backends.cpu import CpuBackend

    numbers = itertools.count()

    @around(CpuBackend, "run_resident")
    def _(run, backend, rows, first, count, wanted, out):
        stats = run(backend, rows, first, count, wanted, out)
        return (action(stats, next(numbers)) or stats) if out is None else stats


def spoil_a_timed_checksum(rank, number):
    def spoil(stats, slice_number):
        if (rank, number) == (RANK, slice_number):
            return replace(stats, checksum=stats.checksum ^ 1)

    after_each_timed_slice(spoil)


def raise_while_timed(ranks, others_hang=False):
    def fail(*_):
        if RANK in ranks:
            raise OSError("fan fell off")
        if others_hang:
            hang()

    after_each_timed_slice(fail)


def raise_until_a_rank_speaks_for_the_root(ranks):
    """The others are busy until a failed rank has given up waiting for the root."""
    from mpiinfer.mpi.world import World

    @around(World, "_take")
    def _(take, world, tag):
        value = take(world, tag)
        if world._is_outranked:
            signal_file("claimed").touch()
        return value

    def fail(*_):
        if RANK in ranks:
            raise OSError("fan fell off")
        wait_for_file(signal_file("claimed"))

    after_each_timed_slice(fail)


def kill_while_timed(rank):
    after_each_timed_slice(lambda *_: kill_this_rank() if rank == RANK else None)


def touch_while_timed(name):
    after_each_timed_slice(lambda *_: Path(name).touch())


def slow_down_rank_1(seconds_by_slice):
    after_each_timed_slice(lambda _, number: time.sleep(seconds_by_slice[number] * RANK))


def compute_at(rates, trial_values=2**25, later=None):
    """By a made-up clock, each rank's CPU does that many inferences a second.

    From the second `later[0]`, rank 1 stands still for `later[1]` and then does `later[2]`.
    """
    from mpiinfer.backends import base
    from mpiinfer.backends.cpu import CpuBackend
    from mpiinfer.job import benchmark, calibration

    clock = SimpleNamespace(now=0.0, rate=rates[RANK], later=later if RANK == 1 else None)
    clock.perf_counter, clock.monotonic, clock.sleep = lambda: clock.now, time.monotonic, time.sleep

    @around(CpuBackend, "run_resident")
    def _(run, backend, rows, first, count, *rest):
        began = clock.now
        if clock.later and clock.now > clock.later[0]:
            clock.now, clock.rate, clock.later = clock.now + later[1], later[2], None
        clock.now += count / clock.rate
        return replace(run(backend, rows, first, count, *rest), compute=clock.now - began)

    for module in (calibration, benchmark, base):
        replace_attribute(module, "time", clock)
    replace_attribute(calibration, "_TRIAL_VALUES", trial_values)


def trial_at(rate):

    from mpiinfer.job import calibration

    replace_attribute(calibration, "_trial_rate", lambda *_: rate)
