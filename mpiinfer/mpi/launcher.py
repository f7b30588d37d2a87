"""What the environment says about the launcher, and starting the MPI that suits it."""

import os
import warnings
from typing import Any

from mpiinfer.errors import describe

# In order of trust: mpirun inside a Slurm step inherits Slurm's variables.
_SIZE = (
    *("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE"),
    *("PALS_LOCAL_SIZE", "SLURM_STEP_NUM_TASKS"),
)
_RANK = (
    *("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMI_ID", "PMIX_RANK"),
    *("MV2_COMM_WORLD_RANK", "PALS_RANKID", "ALPS_APP_PE"),
)
_LOCAL_RANK = (
    *("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "MV2_COMM_WORLD_LOCAL_RANK"),
    *("PALS_LOCAL_RANKID", "SLURM_LOCALID"),
)
_SIGNS = ("OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", *_RANK)


class LaunchError(Exception):
    """MPI could not join the ranks up."""


def promised_ranks() -> int:
    return max(_first_number(_SIZE, 1), _first_number(_RANK, 0) + 1)


def was_launched() -> bool:
    """Whether mpirun or the like started this. A shell from `srun --pty` does not count."""
    return promised_ranks() > 1 or any(name in os.environ for name in _SIGNS)


def is_first_on_host() -> bool:
    return _first_number(_LOCAL_RANK, 0) == 0


def start_mpi() -> tuple[Any, dict[str, str]]:
    """Start MPI. Returns the module `mpi4py.MPI`, and the versions in use."""
    try:
        import mpi4py

        # With the wrong launcher some libraries die inside MPI_Init, so look before it.
        mpi4py.rc.initialize, mpi4py.rc.finalize = False, True
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "suspicious MPI execution environment")
            from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        remedy = "load the cluster's MPI module, or install mpiinfer's mpich extra"
        if "MPI4PY_LIBMPI" in os.environ:
            remedy = f"correct MPI4PY_LIBMPI, {remedy}"
        raise LaunchError(
            f"started by a launcher, but MPI cannot be loaded ({describe(error)}); {remedy}"
        ) from None
    vendor, version = MPI.get_vendor()
    library = f"{vendor} {'.'.join(map(str, version))}"
    if not MPI.Is_initialized():
        if _cannot_join(vendor, MPI.Get_library_version()):
            raise LaunchError(
                f"started by {_launcher()}, but Python loaded {library}, which cannot work with "
                f"it; {_remedy(vendor)}"
            )
        MPI.Init_thread()
    if MPI.COMM_WORLD.Get_size() == 1 and promised_ranks() > 1:
        raise LaunchError(
            f"{_launcher()} started {promised_ranks()} ranks, but {library} sees each alone; "
            f"{_remedy(vendor)}"
        )
    return MPI, {"mpi4py": mpi4py.__version__, "MPI": library}


def _first_number(names: tuple[str, ...], default: int) -> int:
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal()), default)


def _is_open_mpis() -> bool:
    return "OMPI_COMM_WORLD_SIZE" in os.environ


def _is_hydra() -> bool:
    return "MPI_LOCALRANKID" in os.environ and not _is_open_mpis()


def _is_srun() -> bool:
    return "SLURM_STEP_NUM_TASKS" in os.environ and not _is_open_mpis() and not _is_hydra()


def _cannot_join(vendor: str, build: str) -> bool:
    """Whether this library is sure to fail under this launcher. If unsure, MPI_Init is tried."""
    if vendor == "Open MPI":
        return _is_hydra() and "PMIX_RANK" not in os.environ and promised_ranks() > 1
    offers_only_pmix = "PMIX_RANK" in os.environ and not {"PMI_FD", "PMI_PORT"} & set(os.environ)
    lacks_pmix = "configure:" in build and "--with-pmi" not in build
    return vendor == "MPICH" and offers_only_pmix and lacks_pmix


def _launcher() -> str:
    if _is_open_mpis():
        return "Open MPI's mpirun"
    return "MPICH's mpirun" if _is_hydra() else "srun" if _is_srun() else "the launcher"


def _remedy(vendor: str) -> str:
    if _is_open_mpis():
        return (
            "set MPI4PY_LIBMPI=libmpi.so.40 or run `pip uninstall mpich` to load Open MPI, "
            f"or use {vendor}'s mpirun"
        )
    if _is_hydra():
        return f"set MPI4PY_LIBMPI to MPICH's libmpi.so.12, or use {vendor}'s mpirun"
    if _is_srun():
        return f"use srun --mpi={'pmix' if vendor == 'Open MPI' else 'pmi2'}, or {vendor}'s mpirun"
    return f"use {vendor}'s launcher, or set MPI4PY_LIBMPI to the launcher's library"
