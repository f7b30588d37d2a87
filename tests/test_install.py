"""An sdist, built into a wheel and installed, runs from any folder."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.samples import ROOT

CHECK = """
import sys
import mpiinfer
from mpiinfer import resources
from mpiinfer.cli.main import main
from mpiinfer.backends.cuda.source import read_source
assert "checksum_term(long long" in read_source("fused.cu")
sys.argv[1:] = [str(resources.BUNDLED_MODEL), str(resources.BUNDLED_INPUTS), "-o", sys.argv[1]]
assert main() == 0
sys.argv[1:] = ["report", sys.argv[-1][:-3] + "timing.json", "--html", sys.argv[-1] + ".html"]
assert main() == 0
print(mpiinfer.__file__, sys.modules["_mpiinfer_cpu"].__file__)
"""


@pytest.mark.exhaustive
def test_an_installed_wheel_runs_elsewhere_and_in_the_checkout(tmp_path):
    def run(*words, cwd=ROOT):
        env = os.environ | {"PYTHONPATH": "", "CUDA_VISIBLE_DEVICES": ""}
        done = subprocess.run(words, cwd=cwd, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    prefix = tmp_path / "venv"
    venv.create(prefix, symlinks=True)
    python = prefix / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", wheel)
    # Borrow NumPy and the rest. A path in a .pth file does not bring that folder's own .pth files.
    (site,) = prefix.glob("lib/python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("platlib"))

    for folder, package_root in ((tmp_path, site), (ROOT, ROOT)):
        output = run(python, "-c", CHECK, tmp_path / "results.csv", cwd=folder)
        package, kernel = map(Path, output.splitlines()[-1].split())
        assert (package.parents[1], kernel.parent) == (package_root, site)
        assert (tmp_path / "results.csv").read_text().endswith("51, Z\n52, z\n")
    assert run(prefix / "bin" / "mpiinfer", "--version").startswith("mpiinfer ")
