"""Jacobians of tanh networks in fp32, on one core: beside JAX, and one row from Fortran."""

import os
import shlex
import shutil
import statistics
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import mpiinfer
from benchmarks.common import interleaved_seconds, median_ratio
from mpiinfer.cli.build_flags import build_flags
from mpiinfer.cli.export import export_model
from mpiinfer.config import ModelFile
from mpiinfer.devices.host import processor_name
from mpiinfer.model.network import dense_steps
from tests.support.derivatives import assert_right_jacobian, exact_jacobian
from tests.support.graphs import plain_graph

TARGETS = {(8, 64, 64, 4): 1.3, (41, 64, 64, 20): 2, (60, 128, 128, 1): 1.3}
TARGETS[3, 128, 128, 128, 12] = 1.5
MOST_FOR_ONE_ROW = 6  # times the plain call
ROWS, ROUNDS, BATCHES = 8192, 21, (32, 64, 128, 256, 512, 2048, 8192)


def jax_runs(network, rows):
    """By mode and batch size. The rows are JAX's own already, and its results stay apart."""
    import jax

    layers = [
        (jax.numpy.asarray(s.weight), jax.numpy.asarray(s.bias)) for s in dense_steps(network)
    ]

    def scores(x):
        for index, (weight, bias) in enumerate(layers):
            x = weight @ (jax.numpy.tanh(x) if index else x) + bias
        return x, x

    def run(function, batches):
        return jax.block_until_ready([function(batch) for batch in batches])

    runs = {}
    for mode in (jax.jacfwd, jax.jacrev):
        function = jax.jit(jax.vmap(mode(scores, has_aux=True)))
        for size in BATCHES:
            batches = list(map(jax.numpy.asarray, np.split(rows, len(rows) // size)))
            runs[f"{mode.__name__}, {size}"] = partial(run, function, batches)
    return runs


def beside_jax(widths, target):
    graph = plain_graph(widths, "Tanh", dtype=np.float32)
    network, rows = graph.network(), graph.rows(ROWS)
    runs = jax_runs(network, rows)
    tries = interleaved_seconds(runs, 4)
    best = min(tries, key=lambda name: min(tries[name]))
    ours = partial(mpiinfer.Engine(network, "cpu").jacobian, rows)
    exact = exact_jacobian(graph, rows[: BATCHES[0]])
    for found in (ours()[1], np.asarray(runs[best]()[0][0])):
        assert_right_jacobian(found[: len(exact)], exact)
    own, peer = interleaved_seconds({"ours": ours, "JAX": runs[best]}, ROUNDS).values()
    ratio, times = median_ratio(peer, own), (statistics.median(e) / ROWS * 1e9 for e in (own, peer))
    print(
        f"{'-'.join(map(str, widths)):20}{''.join(f'{each:10,.0f}' for each in times)}"
        f"{ratio:8.2f}{target:8.1f}  {'met' if ratio >= target else 'MISSED':8}{best}"
    )


def one_row_from_fortran(compiler, folder):
    graph = plain_graph((8, 64, 64, 4), "Tanh", dtype=np.float32)
    file = ModelFile(graph.save(folder / "model.onnx"))
    export_model(file, folder / "model.mpiinfer", has_jacobian=True)
    module, *libraries = shlex.split(build_flags(["fortran-source", "libs"]))
    sources = module, Path(__file__).with_name("one_row.f90")
    subprocess.run([compiler, "-O3", *sources, *libraries], cwd=folder, check=True)
    plain, derived = np.loadtxt(subprocess.check_output("./a.out", cwd=folder).splitlines()).T
    ratio = median_ratio(derived, plain)
    print(
        f"One row of 8-64-64-4 from Fortran: {np.median(plain) * 1e9:,.0f} ns, and with its "
        f"Jacobian {np.median(derived) * 1e9:,.0f}: {ratio:.1f} times; the target of "
        f"{MOST_FOR_ONE_ROW} is {'met' if ratio <= MOST_FOR_ONE_ROW else 'MISSED'}"
    )


def main():
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # JAX sizes its pools by this
    os.environ["JAX_PLATFORMS"] = "cpu"
    print(f"{processor_name()}, one core, medians of {ROUNDS} interleaved rounds")
    print(f"{'Nanoseconds a row':20}{'Ours':>10}{'JAX':>10}{'Ratio':>8}{'Target':>8}")
    for widths, target in TARGETS.items():
        beside_jax(widths, target)
    if compiler := shutil.which(os.environ.get("FC", "gfortran")):
        with tempfile.TemporaryDirectory() as folder:
            one_row_from_fortran(compiler, Path(folder))


if __name__ == "__main__":
    main()
