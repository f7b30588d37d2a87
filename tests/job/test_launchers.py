"""A launcher and a library that do not match never give several ranks 0."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.support import commands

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
