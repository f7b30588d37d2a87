"""Run the command as a user does, in a folder of its own. The test runner never loads MPI."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from tests.support import faults
from tests.support.networks import model_text
from tests.support.samples import ROOT

STANDIN = ROOT / "tests" / "cuda" / "standin"
ENDLESS = 10**15  # iterations: a job that is not stopped fails the test by its time limit
_PROGRAMS = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
MPIRUN = shutil.which(os.environ.get("MPIRUN") or "mpirun", path=_PROGRAMS)
# Tests may run as root, and start more ranks than there are cores.
_OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_orte_execute_quiet": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}
# Open MPI's mpirun may print this as it tears down an aborted job, of any program.
_LAUNCHER_WARNING = re.compile(r"^\[warn\] Epoll .*\n", re.MULTILINE)


def environment(gpus="none", **extra):
    """`gpus` is "none", "stand-in" or "real"."""
    paths = [gpus == "stand-in" and STANDIN, ROOT, os.environ.get("PYTHONPATH")]
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if gpus == "none" else {}
    search = {"PYTHONPATH": ":".join(str(path) for path in paths if path)}
    as_installed = {"PYTHONDONTWRITEBYTECODE": ""}  # or every rank would compile every module
    return os.environ | _OPEN_MPI | as_installed | search | hidden | extra


def command(*words, ranks=None, launcher=(), program=("-m", "mpiinfer")):
    assert MPIRUN or not ranks, "no mpirun: install the mpich extra"
    launcher = [MPIRUN, "-np", ranks] if ranks else launcher
    return [str(word) for word in (*launcher, sys.executable, *program, *words)]


def name_of(fault):
    return f"{fault.__module__.rpartition('.')[2]}.{fault.__name__}"


def calling(fault, *arguments, **options):
    """The command, after each rank has called this function of `faults`."""
    return "-m", faults.__name__, repr((name_of(fault), arguments, options))


class Job:
    def __init__(self, folder):
        self.folder = folder

    def files(self, network, rows):
        (self.folder / "model.txt").write_text(model_text(network))
        np.save(self.folder / "rows.npy", rows)
        return "model.txt", "rows.npy"

    def start(self, *words, gpus="none", env=None, **launch):
        return subprocess.Popen(
            command(*words, **launch),
            cwd=self.folder,
            env=environment(gpus, **(env or {})),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def finish(self, process):
        """The time limit is for a hang; it is no measure of speed."""
        try:
            stdout, stderr = process.communicate(timeout=120)
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()  # unshare ignores the gentler signal
        stderr = _LAUNCHER_WARNING.sub("", stderr)
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def run(self, *words, **options):
        """The report of a run that must succeed."""
        done = self.finish(self.start(*words, **options))
        assert (done.returncode, re.sub("progress: .*\n", "", done.stderr)) == (0, ""), done.stderr
        return done.stdout

    def fail(self, *words, status, **options):
        """The one message of a run that must fail and leave the folder as it was."""
        before = self.contents(), set(self.folder.iterdir())
        done = self.finish(self.start(*words, **options))
        assert (done.returncode, done.stdout) == (status, ""), done.stderr
        assert (self.contents(), set(self.folder.iterdir())) == before
        self.assert_no_process_is_left()
        message, *more = re.sub("progress: .*\n", "", done.stderr).splitlines()
        assert not more, done.stderr
        assert message.startswith("mpiinfer: ")
        return message

    def peak_kilobytes(self, *words, chunk_bytes=None, **options):
        """Of the rank that took most."""
        program = calling(faults.surroundings.print_peak_memory, chunk_bytes)
        peaks = re.findall(r"VmHWM:\s*(\d+)", self.run(*words, program=program, **options))
        return max(map(int, peaks))

    def wait_for(self, name, process):
        while not (self.folder / name).exists():
            assert process.poll() is None, process.communicate()
            time.sleep(0.02)

    def assert_no_process_is_left(self):
        """A launcher may return just before the ranks that it killed are gone."""
        deadline = time.monotonic() + 5
        while left := [link for link in Path("/proc").glob("[0-9]*") if self._is_ours(link)]:
            assert time.monotonic() < deadline, left
            time.sleep(0.05)

    def _is_ours(self, process):
        with contextlib.suppress(OSError):
            return (process / "cwd").readlink() == self.folder and process.name != str(os.getpid())

    def contents(self):
        return {path: path.read_bytes() for path in self.folder.rglob("*") if path.is_file()}

    def read(self, name="results.csv"):
        return (self.folder / name).read_bytes()

    def record(self, name="results.timing.json"):
        return json.loads(self.read(name))
