"""What one call costs: `Engine` beside ONNX Runtime, and the library beside Fortran's matmul."""

import os
import shlex
import shutil
import statistics
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import mpiinfer
from benchmarks.common import (
    interleaved_seconds,
    logits_model,
    median_ratio,
    onnx_runtime_session,
    require_right_scores,
)
from mpiinfer.cli.build_flags import build_flags
from mpiinfer.cli.export import export_model
from mpiinfer.config import ModelFile
from mpiinfer.devices.host import processor_name
from mpiinfer.model.network import dense_steps
from tests.support.networks import CONTEST_WIDTHS, random_network, random_rows

SHAPES = {"41-64-64-20": (41, 64, 64, 20), "the contest's shape": CONTEST_WIDTHS}
PYTHON_TARGETS = {1: 1.3, 16: 1.3, 256: 1.3}  # by batch
FORTRAN_TARGETS = {1: 1.0, 1000: 2.0}
ROWS, ROUNDS = 4096, 41  # no call in a round repeats a row, which the processor could learn


def show(title, batch, ours, theirs, target):
    ratio = median_ratio(theirs, ours)
    times = "".join(f"{statistics.median(each) * 1e6:12.2f}" for each in (ours, theirs))
    verdict = "met" if ratio >= target else "MISSED"
    print(f"  {title:22}{batch:6,}{times}{ratio:8.2f}{target:8.1f}  {verdict}")


def heading(ours, peer):
    print(f"\n{'Microseconds a call':24}{'Rows':>6}{ours:>12}{peer:>12}{'Ratio':>8}{'Target':>8}")


def call_engine(engine, batches):
    for rows in batches:
        engine.scores(rows)


def call_session(session, batches):
    for rows in batches:
        session.run(None, {"rows": rows})


def compare_in_python(title, path, rows):
    network = mpiinfer.load(path)
    engine, session = mpiinfer.Engine(network, "cpu"), onnx_runtime_session(onnx.load(path))
    together = engine.scores(rows)
    require_right_scores("mpiinfer", network, rows, together)
    require_right_scores("ONNX Runtime", network, rows, session.run(None, {"rows": rows})[0])
    for batch, target in PYTHON_TARGETS.items():
        batches = np.split(rows, len(rows) // batch)
        if np.vstack([engine.scores(each) for each in batches]).tobytes() != together.tobytes():
            raise SystemExit(f"batches of {batch} gave other bits than a large one")
        contenders = {
            "ours": partial(call_engine, engine, batches),
            "theirs": partial(call_session, session, batches),
        }
        rounds = interleaved_seconds(contenders, ROUNDS).values()
        show(title, batch, *(np.divide(each, len(batches)) for each in rounds), target)


def compare_in_fortran(title, path, rows, program):
    exported, plain = path.with_suffix(".mpiinfer"), path.with_suffix(".bin")
    export_model(ModelFile(path), exported)
    layers = dense_steps(mpiinfer.load(path))
    parts = [part for s in layers for part in (np.int32(s.weight.shape), s.weight, s.bias)]
    parts = [np.int32(len(layers)), *parts, np.int32(len(rows)), rows]
    plain.write_bytes(b"".join(part.tobytes() for part in parts))
    for batch, target in FORTRAN_TARGETS.items():
        output = subprocess.check_output([program, exported, plain, str(batch)], text=True)
        ours, *forms = np.loadtxt(output.splitlines()).T
        show(title, batch, ours, min(forms, key=np.median), target)


def main():
    print(f"{processor_name()}, one thread, random ReLU networks, medians of interleaved rounds")
    with tempfile.TemporaryDirectory() as name:
        folder, cases = Path(name), []
        for title, widths in SHAPES.items():
            path = folder / f"{len(cases)}.onnx"
            onnx.save(logits_model(random_network(widths)), path)
            cases.append((title, path, random_rows(ROWS, widths[0])))
        heading("Engine", "ORT")
        for case in cases:
            compare_in_python(*case)

        if not (compiler := shutil.which(os.environ.get("FC", "gfortran"))):
            print("\nThe C library was not measured: install gfortran, or set FC")
            return
        module, *libraries = shlex.split(build_flags(["fortran-source", "libs"]))
        sources = module, Path(__file__).with_name("matmul.f90")
        words = [compiler, "-O3", "-march=native", *sources, *libraries, "-o", "matmul"]
        subprocess.run(words, cwd=folder, check=True)
        heading("libmpiinfer", "matmul")
        for case in cases:
            compare_in_fortran(*case, folder / "matmul")


if __name__ == "__main__":
    main()
