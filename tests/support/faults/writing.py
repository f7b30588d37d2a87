"""Faults: writing."""

import ctypes
import itertools
import sys
from pathlib import Path

from tests.support.faults.patching import (
    RANK,
    around,
    hang,
    kill_this_rank,
    limit_file_size,
    replace_attribute,
    wait_for_file,
)
from tests.support.faults.sizes import small_pieces


def forbid_writing_pieces():
    from mpiinfer.resume.journal import PieceFile

    replace_attribute(PieceFile, "write", None)


def fill_the_disk(when, size, has_small_pieces=True):
    """`when` is "writing" the first piece, or "joining" them all."""
    from mpiinfer.resume.journal import PieceFile
    from mpiinfer.resume.output import ResumableOutput

    if has_small_pieces:
        small_pieces()

    @around(*{"writing": (PieceFile, "write"), "joining": (ResumableOutput, "join")}[when])
    def _(work, *arguments):
        limit_file_size(size)
        return work(*arguments)


def pause_after_100_rows():
    """The root makes the file `paused`, and waits for the file `go`."""
    from mpiinfer.resume.output import ResumableOutput

    small_pieces()

    @around(ResumableOutput, "add")
    def _(add, output, *arguments):
        add(output, *arguments)
        if output.journal.rows >= 100 and not Path("paused").exists():
            Path("paused").touch()
            wait_for_file("go")


def kill_at_a_part(number, rank=0):
    """Parts of 20 rows. The rank dies within that one, and the others stop at their third."""
    from mpiinfer.job import parts
    from mpiinfer.results.parts import Part

    small_pieces()
    replace_attribute(parts, "PART_BYTES", 1)
    counter = itertools.count(1)

    @around(Part, "close")
    def _(close, part):
        count = next(counter)
        if (rank, number) == (RANK, count):
            kill_this_rank()
        if rank != RANK and count == 3:
            hang()
        close(part)


def forbid_sending_results():
    from mpiinfer.mpi.world import World

    @around(World, "post")
    def _(post, world, value):
        assert type(value) is not tuple or value[1] is None
        post(world, value)


def hide_folder(name):
    """As on a host that has a disk of its own there."""
    libc, new_mounts = ctypes.CDLL(None), 0x20000
    assert libc.unshare(new_mounts) == 0
    assert libc.mount(b"none", name.encode(), b"tmpfs", 0, None) == 0


def kill_at_step(number, rank=0, only_final_steps=False):
    """Every change to the disk is a step, and one that writes is cut off halfway.

    The other ranks stop at their third piece, so that rows are left for the next job.
    """
    from mpiinfer.resume.journal import Journal, PieceFile

    small_pieces()
    steps = []

    def is_fatal(name):
        if only_final_steps and not name.startswith("os."):
            return False
        steps.append(name)
        if rank != RANK and steps.count("write") == 3:
            hang()
        return (rank, number) == (RANK, len(steps))

    @around(PieceFile, "write")
    def _(write, file, piece, payload, place):
        if is_fatal("write"):
            write(file, piece, payload[:9], place)
            kill_this_rank()
        return write(file, piece, payload, place)

    @around(Journal, "_append")
    def _(append, journal, fields):
        if is_fatal("append"):
            journal._file.write(b'{"sta')
            kill_this_rank()
        append(journal, fields)

    def audit(name, arguments):
        is_step = name == "os.rename" or (steps and name in ("os.remove", "os.rmdir"))
        if is_step and "__pycache__" not in str(arguments) and is_fatal(name):
            kill_this_rank()

    sys.addaudithook(audit)
