"""A float64 model gets float64 answers, through every kind of input and result."""

import os
import shutil
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import faults
from tests.support.commands import calling
from tests.support.graphs import Graph, assert_close, equation_of_state, plain_graph

GRAPH, ROWS = equation_of_state()
EXACT = GRAPH.answers(ROWS)
FILES = "model.onnx", "rows.npy"


@pytest.fixture
def job(job):
    GRAPH.save(job.folder / "model.onnx")
    np.save(job.folder / "rows.npy", ROWS)
    return job


def scores(job, *words, **launch):
    report = job.run(*words, "-o", "results.npy", **launch)
    return np.load(job.folder / "results.npy"), " ".join(report.split())


def grid():
    xarray = pytest.importorskip("xarray")
    fields = {name: (("y", "x"), ROWS[:, at].reshape(8, 15)) for at, name in enumerate("ptq")}
    return xarray.Dataset(fields)


def save_as(kind, folder):
    """Returns the job's words for these inputs."""
    columns = dict(zip("ptq", ROWS.T, strict=True))
    if kind == "csv":
        np.savetxt(folder / "rows.csv", ROWS, "%.17g", ",", header="p,t,q", comments="")
        return ["rows.csv"]
    if kind in ("tensors", "partitions"):
        for number, row in enumerate(ROWS.tolist()):
            name = f"{number:03}out.txt" if kind == "tensors" else f"n={number}/p={row[0]!r}/0.csv"
            (path := folder / "set" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text("p0,t,q\n" * (kind == "partitions") + ",".join(map(repr, row)))
        return ["set"] + ["--columns", "p,t,q"] * (kind == "partitions")
    if kind in ("nc", "zarr"):
        getattr(grid(), "to_netcdf" if kind == "nc" else "to_zarr")(folder / f"rows.{kind}")
        return [f"rows.{kind}:p,t,q"]
    if kind == "h5":
        with pytest.importorskip("h5py").File(folder / "rows.h5", "w") as file:
            file["rows"] = ROWS
        return ["rows.h5"]
    if kind == "decimals":
        columns["p"] = pa.array([Decimal(repr(value)) for value in ROWS[:, 0].tolist()])
    if kind == "lists":
        columns = {"x": [*ROWS.tolist(), None]}  # the null makes the reader fill an array
    pq.write_table(pa.table(columns), folder / "rows.parquet")
    return ["rows.parquet"]


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize(
    "kind", ["csv", "parquet", "decimals", "lists", "tensors", "partitions", "nc", "zarr", "h5"]
)
def test_no_reader_narrows(job, kind):
    iterations = [2] if kind in ("tensors", "parquet") else []  # which hold all their rows
    inputs, *options = save_as(kind, job.folder)
    found, report = scores(job, "model.onnx", inputs, *iterations, *options, ranks=2)
    assert found.dtype == np.float64
    assert_close(found[: len(ROWS)], EXACT)
    assert "fp32" not in report


def test_no_writer_narrows_and_no_rank_count_changes_a_bit(job):
    expected, report = scores(job, *FILES)
    assert_close(expected, EXACT, 1e-13)
    assert "fused" in report
    assert job.record()["precision"] == job.record()["precision_asked"] == "fp64"
    (inputs,) = save_as("nc", job.folder)
    for output in ("a.csv", "a.parquet", "a/", "a.nc", "a.zarr"):
        job.run("model.onnx", inputs, "-o", output, ranks=3)
        path = job.folder / output
        if output == "a.csv":
            found = np.loadtxt(path, delimiter=",", skiprows=1)[:, 1:]
        elif output in ("a.parquet", "a/"):
            found = np.column_stack(pq.read_table(path).sort_by("row").columns[1:])
        else:
            with pytest.importorskip("xarray").open_dataset(path) as dataset:
                found = dataset["output_y"].values.reshape(-1, 2)
        assert found.tobytes() == expected.tobytes(), output


def test_the_likeliest_classes_keep_their_digits(job):
    g = Graph(3)
    g.gives(g.Softmax(g.dense("x", 3, 4))).save(job.folder / "model.onnx")
    np.save(job.folder / "rows.npy", rows := g.normal(9, 3))
    job.run(*FILES, "--top", 1)
    found = np.loadtxt(job.folder / "results.csv", delimiter=",", skiprows=1)[:, 2]
    assert_close(found, g.answers(rows).max(axis=1))


@pytest.mark.parametrize("runtime", ["fused", "onnxruntime"])
def test_scores_beyond_float32_are_kept_unless_the_user_asks_for_fp32(job, runtime):
    g = Graph(1)
    g.gives(g.Exp("x")).save(job.folder / "model.onnx")
    np.save(job.folder / "rows.npy", rows := np.array([[-131.0], [1.0], [111.0]]))
    found, _ = scores(job, *FILES, "--runtime", runtime)
    np.testing.assert_allclose(found, np.exp(rows), 1e-14)
    found, report = scores(job, *FILES, "--runtime", runtime, "--precision", "fp32")
    assert found.dtype == np.float32
    assert "1 row got an answer in only one of the two. Warning: that is far from fp64" in report


@pytest.mark.parametrize("iterations", [1, 3])
def test_fp32_says_how_far_the_answers_moved(job, iterations):
    found, report = scores(job, *FILES, iterations, "--precision", "fp32", ranks=2)
    gap = job.record()["gap_from_fp64"]
    assert gap["largest_difference"] == pytest.approx(np.abs(found - EXACT).max(), rel=1e-9)
    assert "From fp64 on 120 of your rows, fp32 moved scores by at most" in report
    assert "far from fp64; use fp64 if it matters" in report


def test_a_float32_model_is_widened_before_its_constants_are_folded(job):
    graphs = Graph(4, dtype="f4"), Graph(4)
    for g in graphs:
        weight, *norm = (np.float32(each) for each in (g.normal(4, 6), *g.positive(4, 6)))
        g.gives(g.Tanh(g.BatchNormalization(g.MatMul("x", weight), *norm, epsilon=0.125)))
    graphs[0].save(job.folder / "model.onnx")
    np.save(job.folder / "rows.npy", rows := g.normal(20, 4))
    assert scores(job, *FILES)[0].dtype == np.float32
    assert_close(scores(job, *FILES, "--precision", "fp64")[0], graphs[1].answers(rows), 1e-13)


def test_a_model_that_onnx_runtime_cannot_run_in_float64_needs_the_option(job):
    g = Graph(1, 3)
    g.gives(g.CumSum(g.Conv("x", g.normal(2, 1, 2)), 1)).save(job.folder / "model.onnx")
    assert "give --precision fp32" in job.fail(*FILES, status=2, ranks=2)
    assert "converted to fp32" in job.run(*FILES, "--precision", "fp32")


def test_a_wrong_low_bit_fails_the_verification(job):
    program = calling(faults.devices.flip_a_scored_bit, [60])
    done = job.finish(job.start(*FILES, ranks=2, program=program))
    assert (done.returncode, "checksum mismatch" in done.stderr) == (1, True)


def test_a_job_resumes_to_the_same_bytes(job):
    job.run(*FILES, "-o", "whole.csv")
    job.finish(job.start(*FILES, program=calling(faults.writing.fill_the_disk, "writing", 2500)))
    job.run(*FILES, "--resume", ranks=2)
    assert 0 < job.record()["resumed_rows"] < len(ROWS)
    assert job.read() == job.read("whole.csv")


def test_a_job_that_a_release_began_in_fp32_resumes_under_that_option(job):
    """As released. Never edit that folder: it stands for what users have stored."""
    shutil.copytree(Path(__file__).with_name("resume-float64"), job.folder, dirs_exist_ok=True)
    os.utime(job.folder / "rows.npy", (10**9, 10**9))
    words = "model.npz", "rows.npy", "--activation", "tanh", "-o", "out.npy"
    assert "resume with --precision fp32" in job.fail(*words, "--resume", status=2)
    job.run(*words, "--resume", "--precision", "fp32")
    assert job.record("out.timing.json")["resumed_rows"] == 20
    resumed = np.load(job.folder / "out.npy")
    job.run(*words)
    assert_close(resumed, np.load(job.folder / "out.npy"), 1e-6)


@pytest.mark.gpu
def test_on_a_gpu(job, pytestconfig):
    gpus = "real" if pytestconfig.getoption("--gpu") else "stand-in"
    for iterations in (1, 2):
        found, report = scores(job, *FILES, iterations, "--device", "gpu", gpus=gpus)
        assert_close(found, EXACT, 1e-13)
        assert "cuBLAS" in report


@pytest.mark.parametrize("slowdown", [2, 64])
def test_the_report_says_when_a_gpu_is_slow_in_fp64(job, machine, slowdown):
    machine(cards=[{"fp64_slowdown": slowdown}])
    plain_graph((3, 2), None).save(job.folder / "model.onnx")
    report = scores(job, *FILES, gpus="stand-in")[1]
    assert ("at 1/64 of its speed in fp32; --precision fp32" in report) == (slowdown == 64)
