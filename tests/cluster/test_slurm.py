"""Jobs under a real Slurm of one node, whose two GPUs are stand-ins."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import faults
from tests.support.clusters import inside, is_open_mpi
from tests.support.commands import ENDLESS, calling
from tests.support.machine import pci_id
from tests.support.networks import assert_right, random_network, random_rows
from tests.support.samples import ROOT

pytestmark = pytest.mark.exhaustive

NETWORK, ROWS = random_network((33, 20, 3)), random_rows(10, 33)


@pytest.fixture
def slurm():
    return inside("slurm.sh", "slurmctld", "slurmd", "munged", "srun")


@pytest.fixture
def mpi():
    return "--mpi=pmix" if is_open_mpi() else "--mpi=pmi2"


def test_the_batch_script_of_the_docs(job, machine, slurm, mpi):
    machine(cards=[{}, {}])
    job.files(NETWORK, ROWS)
    script = re.search(r"#!/bin/bash.*?(?=```)", (ROOT / "docs/gpus.md").read_text(), re.S)[0]
    (job.folder / "job.sh").write_text(script.replace("--mpi=pmi2", mpi))
    (job.folder / ".venv").symlink_to(Path(sys.prefix))
    submit = ("-c", "import os; os.execlp('sbatch', 'sbatch', '--wait', 'job.sh')")
    job.run(launcher=slurm, program=submit, gpus="stand-in")
    assert_right(NETWORK, ROWS, labels=np.load(job.folder / "labels.npy"))
    cards = [rank["gpu"] for rank in job.record("labels.timing.json")["ranks"]]
    assert [(card["index"], card["pci_id"]) for card in cards] == [(0, pci_id(0)), (0, pci_id(1))]
    log = job.read("slurm-1.out").decode()
    assert "2 detected, 2 would be used" in log
    assert "2 detected, 2 used" in log
    assert "Shared" not in log


def test_srun_that_does_not_join_the_ranks_up(job, files, slurm):
    before = job.contents()
    launcher, aloud = [*slurm, "srun", "--mpi=none", "-n", 2], {"OMPI_MCA_orte_execute_quiet": "0"}
    done = job.finish(job.start(*files, launcher=launcher, env=aloud))
    assert (done.returncode != 0, job.contents()) == (True, before)
    # Open MPI ends inside MPI_Init, with a remedy of its own.
    assert ("PMI support" if is_open_mpi() else "use srun --mpi=pmi2") in done.stderr


@pytest.mark.parametrize(
    "program",
    [
        calling(faults.timed_pass.kill_while_timed, rank=1),
        calling(faults.mpi.kill_while_the_others_are_inside_mpi, rank=1),
    ],
    ids=["while the others compute", "while the others are inside MPI"],
)
def test_a_killed_rank_ends_the_step_though_srun_would_wait(job, files, slurm, mpi, program):
    launcher = [*slurm, "srun", mpi, "-n", 3]
    done = job.finish(job.start(*files, ENDLESS, launcher=launcher, program=program))
    assert (done.returncode != 0, job.read()) == (True, b"earlier")
    assert is_open_mpi() or "rank 1 on node1 was killed, or crashed" in done.stderr
