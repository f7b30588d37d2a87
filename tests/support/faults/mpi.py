"""Faults: MPI and signals."""

import ctypes
import os
import signal
import threading
import time
from pathlib import Path

from tests.support.faults.patching import (
    RANK,
    around,
    hang,
    kill_this_rank,
    replace_attribute,
    signal_file,
    wait_for_file,
)


def grant_thread_level(level):
    """As an MPI does that was built without threads, or whose settings forbid them."""
    import mpi4py

    mpi4py.rc.initialize, mpi4py.rc.finalize = False, True
    from mpi4py import MPI

    MPI.Init_thread(getattr(MPI, level))


def lose_a_neighbour_while_stuck(level):
    """The file `aborted` shows that MPI_Abort was called."""
    from mpiinfer.cli import main
    from mpiinfer.mpi import world

    def abort(_world):
        Path("aborted").touch()
        os._exit(1)

    grant_thread_level(level)
    replace_attribute(world.Neighbour, "watch", lambda it, _: setattr(it, "is_lost", True))
    replace_attribute(world, "_GRACE_SECONDS", 0)
    replace_attribute(world.World, "_abort", abort)
    replace_attribute(main, "_run", lambda *_: hang())


def kill_while_the_others_are_inside_mpi(rank):
    from mpiinfer.mpi.world import World

    replace_attribute(
        World, "barrier", lambda it: kill_this_rank() if rank == RANK else it._comm.Barrier()
    )


def send_data_as_the_root_stops():
    """Rank 2's data and alarm both arrive just after the root has taken rank 1's alarm."""
    from mpiinfer.mpi import world as module

    @around(module.World, "stop")
    def _(stop, world, *arguments):
        if RANK == 2:
            wait_for_file(signal_file("alarmed"))
        if RANK:
            world.send("late")
        status = stop(world, *arguments)
        assert not world._comm.iprobe()
        return status

    @around(module.World, "_take")
    def _(take, world, tag):
        value = take(world, tag)
        if not RANK and world._stopped == {1}:
            signal_file("alarmed").touch()
            world._comm.probe(source=2, tag=module._ALARM)
        return value


def interrupt_rank_1_while_ranks_join():
    from mpiinfer.mpi import world

    @around(world, "_meet_on_host")
    def _(meet, *arguments):
        if RANK == 1:
            os.kill(os.getpid(), signal.SIGINT)
        return meet(*arguments)


def interrupt_a_call_that_never_returns():
    from mpiinfer.cli import main, signals

    def deadlock(*_):
        lock, take = ctypes.create_string_buffer(64), ctypes.CDLL(None).pthread_mutex_lock
        take(lock)

        def interrupt():
            while lock.raw[0] != 2:  # as glibc marks a mutex that someone is waiting for
                time.sleep(0.005)
            os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=interrupt).start()
        take(lock)

    replace_attribute(signals, "_STOP_SECONDS", 0.2)
    replace_attribute(main, "_run", deadlock)
