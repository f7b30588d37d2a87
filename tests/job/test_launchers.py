"""A launcher and a library that do not match never give several ranks 0."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.support import commands, faults

HYDRA = shutil.which("mpiexec.hydra", path=Path(sys.executable).parent)
OPEN_MPI = shutil.which("mpirun.openmpi")
needs_both = pytest.mark.skipif(not (HYDRA and OPEN_MPI), reason="needs mpich and openmpi-bin")


@needs_both
def test_open_mpis_launcher_with_mpich(job, files, monkeypatch):
    monkeypatch.setattr(commands, "MPIRUN", OPEN_MPI)
    monkeypatch.delenv("MPI4PY_LIBMPI", raising=False)
    message = job.fail(*files, status=1, ranks=3)
    assert "started by Open MPI's mpirun, but Python loaded MPICH" in message
    name, value = next(word for word in message.split() if "=" in word).split("=")
    assert "3 ranks, 1 host" in job.run(*files, ranks=3, env={name: value})


@needs_both
def test_mpichs_launcher_with_open_mpi(job, files, monkeypatch):
    monkeypatch.setattr(commands, "MPIRUN", HYDRA)
    message = job.fail(*files, status=1, ranks=3, env={"MPI4PY_LIBMPI": "libmpi.so.40"})
    assert "started by MPICH's mpirun, but Python loaded Open MPI" in message
    assert "use Open MPI's mpirun" in message


def test_a_launcher_with_no_mpi_library(job, files):
    broken = {"MPI4PY_LIBMPI": "/no/such/libmpi.so"}
    assert "MPI cannot be loaded" in job.fail(*files, status=1, ranks=2, env=broken)


@pytest.mark.parametrize("name", ["SLURM_STEP_NUM_TASKS", "PALS_LOCAL_SIZE"])
def test_ranks_that_mpi_did_not_join_up(job, files, name):
    assert "started 4 ranks" in job.fail(*files, status=1, env={name: "4"})


@pytest.mark.parametrize(("level", "warnings"), [("THREAD_SINGLE", 1), ("THREAD_FUNNELED", 0)])
def test_an_mpi_that_allows_no_threads_is_pointed_out_once(job, files, level, warnings):
    program = commands.calling(faults.mpi.grant_thread_level, level)
    done = job.finish(job.start(*files, ranks=2, program=program))
    assert (done.returncode, "verified" in done.stdout) == (0, True)
    assert done.stderr.count("granted only MPI_THREAD_SINGLE") == warnings
    assert len(done.stderr.splitlines()) == warnings


@pytest.mark.parametrize(("level", "aborts"), [("THREAD_FUNNELED", 0), ("THREAD_MULTIPLE", 1)])
def test_the_watching_thread_calls_mpi_only_if_that_was_granted(job, files, level, aborts):
    program = commands.calling(faults.mpi.lose_a_neighbour_while_stuck, level)
    done = job.finish(job.start(*files, ranks=1, program=program))
    assert done.returncode != 0
    assert "was killed, or crashed" in done.stderr
    assert (job.folder / "aborted").exists() == aborts


def test_only_the_launchers_warning_may_follow_the_one_message(job):
    warning = "[warn] Epoll MOD(1) on fd 25 failed. Old events were 6: Bad file descriptor"
    program = commands.calling(faults.surroundings.add_to_stderr_at_exit, warning)
    assert "--no-such-option" in job.fail("--no-such-option", status=2, program=program)
    program = commands.calling(faults.surroundings.add_to_stderr_at_exit, "a second message")
    with pytest.raises(AssertionError, match="a second message"):
        job.fail("--no-such-option", status=2, program=program)
