"""Two hosts, or a Slurm, in namespaces that end with the command and reach no other network."""

import shutil
import subprocess

import pytest

from tests.support.commands import MPIRUN
from tests.support.samples import ROOT

_UNSHARE = ["unshare", "--net", "--uts", "--mount-proc", "--pid", "--fork", "--kill-child"]


def inside(script, *programs):
    """The words to put before a command."""
    if missing := [name for name in ("unshare", "ip", *programs) if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}")
    veth = ["ip", "link", "add", "type", "veth"]
    if subprocess.run([*_UNSHARE, *veth], capture_output=True).returncode:
        pytest.skip("needs the right to make namespaces")
    return [*_UNSHARE, "bash", ROOT / "tests" / "cluster" / script]


def is_open_mpi():
    return b"open-mpi" in subprocess.run([MPIRUN, "--version"], capture_output=True).stdout
