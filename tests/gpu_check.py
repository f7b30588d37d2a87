"""`make gpu-check`: all that needs a GPU, the most telling first, added to one file as it goes.

It needs no network and no mpirun. This process opens no context: each step is a command with a
time limit, so a step that fails or hangs costs only itself.
"""

import argparse
import importlib.util
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import mpiinfer
from benchmarks.common import H100_TARGETS
from mpiinfer.config import PRECISIONS
from mpiinfer.errors import describe
from mpiinfer.support.formatting import rate
from tests.support import faults
from tests.support import other_models as models
from tests.support.commands import MPIRUN, calling, command, environment
from tests.support.derivatives import exact_jacobian
from tests.support.graphs import equation_of_state, plain_graph
from tests.support.networks import exact_scores
from tests.support.samples import ROOT, all_rows, sample_files

TOTAL_SECONDS = 420  # which leaves a minute of eight to build the CPU kernel
OTHER_TESTS = (
    *("tests/job", "tests/test_api.py", "tests/test_api_gpu_arrays.py"),
    *("tests/backends", "tests/importers"),
)
_GRACE_SECONDS = 5  # for an interrupted pytest to say what it found
_SECONDS_A_TABLE = 40  # of the benchmark; an estimate
_BYTES_A_WORKER, _MAX_WORKERS = 2**31, 12


class Failed(Exception):
    pass


class Check:
    def __init__(self, log, folder, is_rehearsal=False, seconds=TOTAL_SECONDS):
        self._log, self._folder, self._is_rehearsal = log, folder, is_rehearsal
        gpus = "stand-in" if is_rehearsal else "real"
        self._environment = environment(
            gpus, PYTHONUNBUFFERED="1", OPENBLAS_NUM_THREADS="1", STANDIN_BUILDS=str(folder)
        )
        self._deadline = self._step_deadline = time.monotonic() + seconds
        self._gpus = []
        self.outcomes = []

    def write(self, text):
        for output in (self._log, sys.stdout):
            output.write(text)
            output.flush()

    def step(self, title, action, most, spare=0):
        """`action` may take `most` seconds, but must leave `spare` ones to the later steps."""
        began = time.monotonic()
        self._step_deadline = min(began + most, self._deadline - spare) - _GRACE_SECONDS
        self.write(f"\n## {title}\n\n")
        try:
            verdict, text = "ok", action()
        except Exception as error:
            verdict, text = "FAILED", str(error) if isinstance(error, Failed) else describe(error)
        line = f"{verdict:6} {title}, {time.monotonic() - began:.0f} s{': ' + text if text else ''}"
        self.outcomes.append(line)
        self.write(f"\n{line}\n")

    def run(self, words, folder=ROOT):
        """Its output goes to the log as it comes. All that it started ends with it."""
        if (seconds := self._step_deadline - time.monotonic()) <= 0:
            raise Failed("no time was left")
        process = subprocess.Popen(
            words,
            cwd=folder,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        copying = threading.Thread(target=self._copy, args=(process.stdout,), daemon=True)
        copying.start()
        try:
            if status := process.wait(seconds):
                raise Failed(f"exit status {status}")
        except subprocess.TimeoutExpired:
            raise Failed("cut short at its time limit") from None
        finally:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGINT)
                process.wait(_GRACE_SECONDS - 1)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            copying.join(1)

    def _copy(self, pipe):
        with pipe:
            while data := pipe.read1():
                self.write(data.decode(errors="replace"))

    def machine(self):
        self.run(command("devices"))
        listing = command("devices", "--json")
        found = subprocess.check_output(listing, env=self._environment, timeout=20)
        self._gpus = [g for g in json.loads(found)["hosts"][0]["gpus"] if g["index"] is not None]
        if not self._gpus:
            raise Failed("CUDA shows no GPU")
        return ", ".join(gpu["name"] for gpu in self._gpus)

    def main_job(self, precision):
        files = next(iter(sample_files().values()))
        return self._job(files, [*files, "--seconds", 2, "--precision", precision])

    def default_job(self):
        """A rank for each GPU, if there is a launcher."""
        words = ["--seconds", 2] if self._is_rehearsal else []  # the stand-in would take hours
        ranks = len(self._gpus) if MPIRUN else None
        return self._job(sample_files()["bundled"], words, ranks)

    def _job(self, files, words, ranks=None):
        self.run(command(*words, "--device", "gpu", ranks=ranks), self._folder)
        network = mpiinfer.load(files[0])
        exact = exact_scores(network, all_rows(files[1], network.inputs)).argmax(axis=1)
        lines = (self._folder / "results.csv").read_text().splitlines()[1:]
        if [line.split(", ")[1] for line in lines] != [network.labels[at] for at in exact]:
            raise Failed("its labels differ from float64's")
        return judge(json.loads((self._folder / "results.timing.json").read_text()))

    def float64_model(self):
        graph, rows = equation_of_state()
        graph.save(self._folder / "model.onnx")
        np.save(self._folder / "rows.npy", rows)
        words = "model.onnx", "rows.npy", "--device", "gpu", "-o", "results.npy"
        self.run(command(*words), self._folder)
        exact = graph.answers(rows)
        error = np.abs(np.load(self._folder / "results.npy") - exact).max() / np.abs(exact).max()
        if not error <= 1e-13:
            raise Failed(f"its scores are off by {error:.1e} of the largest")
        return f"within {error:.0e} of the largest score"

    def jacobian(self):
        graph = plain_graph((8, 64, 64, 4), "Tanh", dtype=np.float32)
        graph.save(self._folder / "model.onnx")
        np.save(self._folder / "rows.npy", rows := graph.rows(64))
        words = "--jacobian", "--seconds", 1, "--device", "gpu", "-o", "results.npy"
        self.run(command("model.onnx", "rows.npy", *words), self._folder)
        found, exact = np.load(self._folder / "results.npy")[:, 4:], exact_jacobian(graph, rows)
        error = np.abs(found.reshape(exact.shape) - exact).max() / np.abs(exact).max()
        if not error <= 1e-5:
            raise Failed(f"its Jacobian is off by {error:.1e} of the largest entry")
        record = json.loads((self._folder / "results.timing.json").read_text())
        speed, kernel = rate(record["inferences_per_second"]), record["ranks"][0]["kernel"]
        return f"within {error:.0e}, {speed} rows/s of 8-64-64-4 on {kernel}"

    def other_models(self):
        """A CNN, in which TF32 would show, and an embedding with an index that is out of range."""
        images = np.random.default_rng(0).random((4096, 256), np.float32)
        ids = models.embedding_rows(100)
        means = models.embedding_scores(ids)
        ids[5, 0], means[5] = 0, np.nan
        launch = (
            {"program": calling(faults.surroundings.pretend_runtime_has_cuda)}
            if self._is_rehearsal
            else {}
        )
        for model, rows, exact in (
            (models.embedding(), ids, means),
            (models.model_of(models.small_cnn(batch=1)), images, models.cnn_scores(images)),
        ):
            onnx.save(model, self._folder / "model.onnx")
            np.save(self._folder / "rows.npy", rows)
            words = ("--seconds", 1, "--device", "gpu", "--emit", "scores", "-o", "results.npy")
            self.run(command("model.onnx", "rows.npy", *words, **launch), self._folder)
            if not np.allclose(np.load(self._folder / "results.npy"), exact, 0, 2e-5, True):
                raise Failed("its scores differ from float64's")
        record = json.loads((self._folder / "results.timing.json").read_text())
        return f"right scores, {rate(record['inferences_per_second'])} rows/s of a small CNN"

    def tests(self, *paths):
        words = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--tb=short", *paths]
        words += ["--continue-on-collection-errors", "-p", "no:cacheprovider", "--durations=5"]
        if not self._is_rehearsal:
            words.append("--gpu")
        if len(paths) > 1 and (workers := self._workers()) > 1:
            words += ["-n", str(workers), "--dist", "worksteal"]
        self.run(words)

    def _workers(self):
        """Each holds a context on the first GPU."""
        gpu = self._gpus[0] if self._gpus else {}
        if gpu.get("compute_mode") == "exclusive" or not importlib.util.find_spec("xdist"):
            return 1
        fitting = (gpu.get("free_bytes") or 0) // _BYTES_A_WORKER
        return min(len(os.sched_getaffinity(0)), max(fitting, 2), _MAX_WORKERS)

    def benchmark(self):
        words = [f"--seconds={self._step_deadline - time.monotonic() - _SECONDS_A_TABLE:.0f}"]
        words += ["--stand-in"] if self._is_rehearsal else []
        self.run([sys.executable, "-m", "benchmarks.gpu", self._folder / "tables", *words])


def judge(record):
    """A job's rate in words. Raises `Failed` unless every rank ran on the tuned kernel."""
    ranks, speed = record["ranks"], record["inferences_per_second"]
    for rank in ranks:
        reason = rank["kernel_reason"] or rank["precision_reason"]
        # Only the largest GPUs hold the contest's network in fp16x3.
        if reason and not any(
            lack in reason for lack in ("compute capability", "fp16x3 kernel needs")
        ):
            raise Failed(f"rank {rank['rank']} left the tuned kernel: {reason}")
    name, precision = ranks[0]["gpu"]["name"], record["precision"]
    text = f"right labels, {rate(speed)} rows/s in {precision} on {len(ranks)} x {name}"
    if "H100" in name and (target := H100_TARGETS.get(precision)):
        outcome = "met" if speed / len(ranks) >= target else "MISSED"
        text += f"; the target of {rate(target)} a GPU is {outcome}"
    return text


def heading(is_rehearsal):
    commit = "no commit known"
    with suppress(OSError, subprocess.CalledProcessError):
        words = ["git", "describe", "--always", "--dirty"]
        commit = subprocess.check_output(words, cwd=ROOT, text=True, stderr=subprocess.DEVNULL)
    text = (
        f"\n# mpiinfer {mpiinfer.__version__} ({commit.strip()}), "
        f"GPU check of {datetime.now(UTC):%Y-%m-%d %H:%M} UTC\n\n"
        f"{platform.platform()}, Python {platform.python_version()}, "
        f"{len(os.sched_getaffinity(0))} cores, {'an' if MPIRUN else 'no'} mpirun, "
        f"the {next(iter(sample_files()))} model\n"
    )
    if is_rehearsal:
        text += (
            "A REHEARSAL on the tests' stand-in for CuPy: no GPU ran, and no rate means anything\n"
        )
    return text


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("--stand-in", action="store_true", help="rehearse it with no GPU")
    given = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running step ends too
    given.log.parent.mkdir(parents=True, exist_ok=True)
    with given.log.open("a", encoding="utf-8") as log, tempfile.TemporaryDirectory() as folder:
        check = Check(log, Path(folder), given.stand_in)
        check.write(heading(given.stand_in))
        check.step("The machine", check.machine, 45)
        for precision in PRECISIONS:
            check.step(f"The main job in {precision}", partial(check.main_job, precision), 50)
        check.step("A float64 model", check.float64_model, 30)
        check.step("A Jacobian", check.jacobian, 30)
        check.step("The job with no arguments", check.default_job, 40)
        check.step("Inline assembly", partial(check.tests, "tests/cuda/test_fragments.py"), 50)
        check.step("ONNX Runtime's CUDA provider", check.other_models, 45)
        check.step("The other GPU tests", partial(check.tests, *OTHER_TESTS), 220, spare=120)
        check.step("The benchmark", check.benchmark, TOTAL_SECONDS)
        check.write("\n".join(["\n## Summary\n", *check.outcomes, ""]))
    print(f"\nAdded to {given.log}")
    return int(any(line.startswith("FAILED") for line in check.outcomes))


if __name__ == "__main__":
    sys.exit(main())
