"""A column emulator from NetCDF to NetCDF on two ranks, beside a script; and peak memory.

It needs about 6 GB in TMPDIR. Files are read from the page cache.
"""

import os
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import netCDF4
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from benchmarks.common import TOLERANCES, interleaved_seconds, median_ratio
from benchmarks.scoring import succeed
from tests.support.commands import Job

ROUNDS = 9
STEPS, LEVELS, LATITUDES, LONGITUDES = 10, 32, 250, 400
WIDTHS = (2 * LEVELS + 1, 128, 128)
OUTPUTS = ("heating", "moistening")
BATCHES = (256, 512, 1024, 4096)
PEER = Path(__file__).with_name("grid_script.py")
OURS = ("--feature-dims", "lev", "--output-dims", "lev")
OURS += ("-o", "ours.nc", "--device", "cpu", "--threads", 1)


def save_model(path):
    """Returns the same function in float64."""
    rng, nodes, tensors = np.random.default_rng(0), [], {}

    def dense(source, name, *shape):
        tensors[f"{name}.w"] = rng.normal(0, (2 / shape[0]) ** 0.5, shape).astype("f4")
        tensors[f"{name}.b"] = rng.normal(0, 0.1, shape[1]).astype("f4")
        nodes.append(helper.make_node("Gemm", [source, f"{name}.w", f"{name}.b"], [name]))

    def exact(rows):
        for name in ("first", "second"):
            rows = np.maximum(rows @ tensors[f"{name}.w"] + tensors[f"{name}.b"], 0)
        return [rows @ tensors[f"{name}.w"] + tensors[f"{name}.b"] for name in OUTPUTS]

    for source, name, *shape in (("x", "first", *WIDTHS[:2]), ("first+", "second", *WIDTHS[1:])):
        dense(source, name, *shape)
        nodes.append(helper.make_node("Relu", [name], [f"{name}+"]))
    for name in OUTPUTS:
        dense("second+", name, WIDTHS[-1], LEVELS)
    value = partial(helper.make_tensor_value_info, elem_type=TensorProto.FLOAT)
    graph = helper.make_graph(
        nodes,
        "emulator",
        [value("x", shape=[None, WIDTHS[0]])],
        [value(name, shape=[None, LEVELS]) for name in OUTPUTS],
        [numpy_helper.from_array(array, name) for name, array in tensors.items()],
    )
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    return exact


def save_state(path, steps, is_compressed):
    """Compressed as models write it: zlib, with a level of one time step to a chunk."""
    sizes = {"time": steps, "lev": LEVELS, "lat": LATITUDES, "lon": LONGITUDES}
    rng = np.random.default_rng(1)
    with netCDF4.Dataset(path, "w") as file:
        for dim, size in sizes.items():
            file.createDimension(dim, size)
            file.createVariable(dim, "f8", (dim,))[:] = np.arange(size)
        for name, dims in {"t": sizes, "q": sizes, "ps": ("time", "lat", "lon")}.items():
            chunks = [sizes[dim] if dim in ("lat", "lon") else 1 for dim in dims]
            packing = {"zlib": True, "complevel": 1, "chunksizes": chunks} if is_compressed else {}
            variable = file.createVariable(name, "f4", tuple(dims), fill_value=np.nan, **packing)
            for step in range(steps):  # rounded, so that it shrinks as real data does
                values = rng.standard_normal(variable.shape[1:], np.float32)
                variable[step] = (values.view("u4") & 0xFFFFF000).view("f4")
    os.sync()


def require_right(folder, exact, results, step):
    """`step` of the results must be the last of the inputs."""
    with netCDF4.Dataset(folder / "state.nc") as state, netCDF4.Dataset(folder / results) as file:
        columns = [np.array(state[name][-1, ..., -1, :], ndmin=2) for name in ("t", "q", "ps")]
        for name, right in zip(OUTPUTS, exact(np.vstack(columns).T.astype("f8")), strict=True):
            gap = np.abs(file[name][step, :, -1, :].T - right).max()
            if not gap <= TOLERANCES["fp32"] * np.abs(right).max():
                raise SystemExit(f"{results} holds wrong values")


def compare(job, exact, is_compressed):
    def script(batch):
        succeed(job, "model.onnx", "state.nc", "peer", batch, ranks=2, program=[PEER])

    def tidy():
        for path in (*job.folder.glob("ours*"), *job.folder.glob("peer*")):
            path.unlink()
        os.sync()

    save_state(job.folder / "state.nc", STEPS, is_compressed)
    tries = interleaved_seconds({size: partial(script, size) for size in BATCHES}, 3, tidy)
    batch = min(tries, key=lambda size: statistics.median(tries[size]))
    runs = {
        "ours": partial(succeed, job, "model.onnx", "state.nc:t,q,ps", *OURS, ranks=2),
        "peer": partial(script, batch),
    }
    seconds = interleaved_seconds(runs, ROUNDS, tidy)
    runs["ours"]()
    for results in ("ours.nc", "peer1.nc"):
        require_right(job.folder, exact, results, -1)
    own, peer = map(statistics.median, seconds.values())
    print(
        f"  {own:.2f} s; the script, in batches of {batch}, {peer:.2f} s; "
        f"{median_ratio(seconds['peer'], seconds['ours']):.2f} times as fast"
    )


def memory(job, is_compressed):
    peaks = []
    for steps in (STEPS, 10 * STEPS):
        save_state(job.folder / "state.nc", steps, is_compressed)
        peaks.append(job.peak_kilobytes("model.onnx", "state.nc:t,q,ps", *OURS, ranks=2) * 1024e-6)
    print(
        f"  peak memory of a rank: {peaks[0]:.0f} MB, and {peaks[1]:.0f} MB at ten times the size"
    )


def many_files(job):
    """A time step to a file, each with the same 2-D latitudes and longitudes."""
    side, peaks = 500, []
    for count in (30, 300):
        for step in range(count):
            with netCDF4.Dataset(job.folder / f"step{step}.nc", "w") as file:
                for dim, size in (("time", None), ("y", side), ("x", side)):
                    file.createDimension(dim, size)
                time = file.createVariable("time", "f8", ("time",))
                time.units, time[0] = "days since 2000-01-01", step
                for name in ("lat", "lon"):
                    file.createVariable(name, "f8", ("y", "x"))[:] = np.arange(side)
                field = file.createVariable("t", "f4", ("time", "y", "x"))
                field.coordinates, field[0] = "lat lon", step
        np.savez(job.folder / "one.npz", weight=np.ones((1, 1), "f4"), bias=np.ones(1, "f4"))
        words = ("one.npz", "step*.nc:t", "--activation", "identity", "-o", "ours.nc")
        peaks.append(job.peak_kilobytes(*words, ranks=2) * 1024e-6)
    print(f"  peak memory of a rank: {peaks[0]:.0f} MB for 30 files, and {peaks[1]:.0f} MB for 300")


def main(parts):
    print(f"Two ranks of one thread, start to exit, medians of {ROUNDS} interleaved rounds")
    for is_compressed in (False, True):
        kind = "compressed" if is_compressed else "plain"
        print(f"\n{kind} NetCDF to NetCDF: {STEPS * LATITUDES * LONGITUDES:,} columns")
        with tempfile.TemporaryDirectory() as folder:
            job = Job(Path(folder))
            exact = save_model(job.folder / "model.onnx")
            if "script" in parts:
                compare(job, exact, is_compressed)
            if "memory" in parts:
                memory(job, is_compressed)
    if "files" in parts:
        print("\nfiles of one time step, with 2-D coordinates")
        with tempfile.TemporaryDirectory() as folder:
            many_files(Job(Path(folder)))


if __name__ == "__main__":
    main(sys.argv[1:] or ("script", "memory", "files"))
