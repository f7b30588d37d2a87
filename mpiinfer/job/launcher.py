"""What the environment says about the launcher, before MPI is started."""

import os

# In order of trust: mpirun inside a Slurm step inherits Slurm's variables.
_SIZE = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_LOCAL_RANK = (
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "PALS_LOCAL_RANKID",
    "SLURM_LOCALID",
)
_SIGNS = (
    *("OMPI_COMM_WORLD_SIZE", "PMI_RANK", "PMI_ID", "PMIX_RANK"),
    *("MV2_COMM_WORLD_SIZE", "PALS_RANKID", "ALPS_APP_PE"),
)


def _first_number(names: tuple[str, ...], default: int) -> int:
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal()), default)


def promised_ranks() -> int:
    return _first_number(_SIZE, 1)


def was_launched() -> bool:
    """A shell from `srun --pty` is a step of one task, and no launch."""
    return promised_ranks() > 1 or any(name in os.environ for name in _SIGNS)


def is_first_on_host() -> bool:
    return _first_number(_LOCAL_RANK, 0) == 0
