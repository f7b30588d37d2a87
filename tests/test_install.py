"""An sdist, built into a wheel and installed, runs from any folder and builds the examples."""

import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest

import mpiinfer
from mpiinfer.model.network import reference_buffers
from mpiinfer.support.resources import BUNDLED_MODEL
from tests.support.commands import environment
from tests.support.library import C_FLAGS, FORTRAN_FLAGS, program_named
from tests.support.samples import ROOT

pytestmark = pytest.mark.exhaustive

CHECK = """
import sys
import mpiinfer
from mpiinfer.support import resources
from mpiinfer.cli.main import main
from mpiinfer.backends.cuda.source import read_source
assert "checksum_term(long long" in read_source("fused.cu")
sys.argv[1:] = [str(resources.BUNDLED_MODEL), str(resources.BUNDLED_INPUTS), "-o", sys.argv[1]]
assert main() == 0
sys.argv[1:] = ["report", sys.argv[-1][:-3] + "timing.json", "--html", sys.argv[-1] + ".html"]
assert main() == 0
print(mpiinfer.__file__, sys.modules["_mpiinfer_cpu"].__file__)
"""


def run(*words, cwd=ROOT, **variables):
    env = environment(PYTHONPATH="", **variables)
    done = subprocess.run(words, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The new environment, and its site-packages. The sdist lies beside it."""
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT, cwd=folder)
    (wheel,) = folder.glob("*.whl")
    prefix = folder / "venv"
    venv.create(prefix, symlinks=True)
    python = prefix / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", wheel)
    # Borrow NumPy and the rest. A path in a .pth file does not bring that folder's own .pth files.
    (site,) = prefix.glob("lib/python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("platlib"))
    return prefix, site


def test_an_installed_wheel_runs_elsewhere_and_in_the_checkout(installed, tmp_path):
    prefix, site = installed
    python = prefix / "bin" / "python"
    for folder, package_root in ((tmp_path, site), (ROOT, ROOT)):
        output = run(python, "-c", CHECK, tmp_path / "results.csv", cwd=folder)
        package, kernel = map(Path, output.splitlines()[-1].split())
        assert (package.parents[1], kernel.parent) == (package_root, site)
        assert (tmp_path / "results.csv").read_text().endswith("51, Z\n52, z\n")
    assert run(prefix / "bin" / "mpiinfer", "--version").startswith("mpiinfer ")


def test_the_commands_of_the_simulations_page(installed, tmp_path):
    prefix, site = installed
    fortran_mpi, cmake = (Path(program_named(name)).parent for name in ("mpifort", "cmake"))
    run("tar", "xf", *prefix.parent.glob("*.tar.gz"), "--strip-components=1", cwd=tmp_path)
    variables = {
        "PATH": f"{prefix / 'bin'}:{fortran_mpi}:/usr/bin:/bin:{cmake}",
        "CFLAGS": " ".join(C_FLAGS),
        "FFLAGS": " ".join(FORTRAN_FLAGS),
    }
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/simulations.md").read_text(), re.DOTALL)
    for build in ("examples", "alone"):
        blocks.append(f"build/{build}/classify < weights/tensors/03out.txt")
        blocks.append(f"mpirun -np 3 build/{build}/columns model.mpiinfer")
    output = run("bash", "-ec", "\n".join(blocks), cwd=tmp_path, **variables)

    network = mpiinfer.load(BUNDLED_MODEL)
    state = np.sin(np.outer(range(1, 1001), range(1, network.inputs + 1)))
    for _ in range(10):
        state[:, : network.outputs] += 0.1 * reference_buffers(network, state)[-1]
    sums = list(map(float, re.findall(r"Sum of squares(.*)", output)))
    assert sums == pytest.approx([(state**2).sum()] * 3, rel=1e-6)
    assert output.splitlines().count("B") == 3
    for program, folder in {"classify": site, "build/alone/classify": tmp_path / "build"}.items():
        needed = run("ldd", tmp_path / program)
        assert f"libmpiinfer.so.1 => {folder}" in needed
        assert "python" not in needed.replace(str(site), "")
