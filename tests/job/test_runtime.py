"""Jobs through ONNX Runtime, and the options that came with it."""

import csv
import subprocess
import sys

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from tests.support import faults
from tests.support import other_models as models
from tests.support.commands import calling, environment
from tests.support.graphs import Graph, assert_close, plain_graph

TO_SCORES = ("--emit", "scores", "-o", "out.npy")


def embedding_files(job, count=700):
    """Row 5 has an id that is out of range."""
    ids = models.embedding_rows(count)
    exact = models.embedding_scores(ids)
    ids[5, 2], exact[5] = 0, np.nan
    onnx.save(models.embedding(), job.folder / "model.onnx")
    np.save(job.folder / "rows.npy", ids)
    return ("model.onnx", "rows.npy"), exact


def test_the_same_bytes_on_any_ranks_and_after_a_resume(job):
    files, exact = embedding_files(job)
    report = job.run(*files, *TO_SCORES)
    assert "Runtime    ONNX Runtime: " in report
    assert "Rejected   row 5: Gather" in report
    assert job.run("report", "out.timing.json") == report
    np.testing.assert_allclose(np.load(job.folder / "out.npy"), exact, atol=1e-6)
    expected = job.read("out.npy")
    job.run(*files, 7, *TO_SCORES, ranks=3)
    record = job.record("out.timing.json")
    assert (job.read("out.npy"), record["runtime"], record["invalid_rows"]) == (
        expected,
        "onnxruntime",
        1,
    )

    killed = job.start(
        *files, *TO_SCORES, ranks=2, program=calling(faults.writing.kill_at_step, 12)
    )
    assert job.finish(killed).returncode
    report = job.run(*files, *TO_SCORES, "--resume", "--runtime", "onnxruntime", ranks=3)
    assert "rows were finished before" in report
    assert job.read("out.npy") == expected
    assert 0 < job.record("out.timing.json")["resumed_rows"] < len(exact)


@pytest.mark.parametrize("words", [(2000,), ("--seconds", 0.2, "--repeat", 2), ("--verify", "all")])
def test_benchmarks_of_a_few_rows(job, words):
    files = models.saved(job.folder / "model.onnx", models.small_cnn(batch=1)), "rows.npy"
    np.save(job.folder / "rows.npy", rows := np.random.default_rng(0).random((5, 16, 16)))
    assert "every timed result matches" in job.run(*files, *words, *TO_SCORES, ranks=2)
    assert_close(np.load(job.folder / "out.npy"), models.cnn_scores(rows))


@pytest.mark.parametrize(("source", "target"), [("csv", "parquet"), ("parquet", "csv")])
def test_a_table_with_categories_gives_its_likeliest_classes(job, source, target):
    table = models.table_rows(50)
    exact, plans = models.table_scores(table), table["plan"].to_pylist()
    plans[3], plans[40] = "7", None
    truth = np.take(models.CLASSES, exact.argmax(axis=1))
    table = table.set_column(1, "plan", pa.array(plans)).append_column("truth", pa.array(truth))
    write = pq.write_table if source == "parquet" else pyarrow.csv.write_csv
    write(table, job.folder / f"rows.{source}")
    onnx.save(models.table_pipeline(), job.folder / "model.onnx")
    words = ("--top", 2, "--keep", "plan", "--truth", "truth", "-o", f"out.{target}")
    report = job.run("model.onnx", f"rows.{source}", *words, ranks=2)
    assert "row 3: OneHotEncoder" in report
    assert "48 of 50 rows match" in report
    if target == "csv":
        found = list(csv.DictReader(job.read("out.csv").decode().splitlines()))
    else:
        found = pq.read_table(job.folder / "out.parquet").to_pylist()
    assert list(found[0]) == ["row", "plan", "label", "score", "label_2", "score_2"]
    for row, (line, scores) in enumerate(zip(found, exact, strict=True)):
        order = np.argsort(-scores)[:2]
        labels, top = (
            ([None] * 2, [np.nan] * 2)
            if row in (3, 40)
            else (np.take(models.CLASSES, order).tolist(), scores[order])
        )
        assert [line["label"] or None, line["label_2"] or None] == labels
        np.testing.assert_allclose([float(line["score"]), float(line["score_2"])], top, atol=1e-6)


def test_top_on_the_fused_kernels_and_what_it_refuses(job):
    g = Graph(3)
    g.gives(g.Neg("x")).save(job.folder / "model.onnx")
    np.save(job.folder / "rows.npy", [[-1, -3, -3], [np.nan, 0, 0]])
    (job.folder / "names.txt").write_text("a\n=b\nc,d\n")
    files = "model.onnx", "rows.npy"
    assert "the fused kernels: the model is dense" in job.run(
        *files, "--top", 2, "--labels", "names.txt"
    )
    assert job.read() == b'row,label,score,label_2,score_2\n0,\'=b,3,"c,d",3\n1,,nan,,nan\n'
    assert "has 3 classes" in job.fail(*files, "--top", 4, status=2)
    assert "no room for --top" in job.fail(*files, "--top", 1, "-o", "out.npy", status=2)
    g.gives(g.ArgMin("x", axis=1), "x").save(job.folder / "model.onnx")
    assert "likeliest highest" in job.fail(*files, "--top", 1, status=2)


@pytest.mark.parametrize("name", ["rows.npy", "rows.csv", "rows.parquet"])
def test_a_free_width_is_taken_from_the_data(job, name):
    g, rows = Graph("width", dtype=np.float32), np.array([[1.5, 2, 4], [0.5, 3, 1]])
    g.gives(g.CumSum("x", 1) if name != "rows.csv" else g.Neg("x")).save(job.folder / "model.onnx")
    np.save(job.folder / "rows.npy", rows)
    np.savetxt(job.folder / "rows.csv", rows, delimiter=",")
    pq.write_table(pa.table({"id": [1, 2], "x": rows.tolist()}), job.folder / "rows.parquet")
    report = job.run("model.onnx", name, *TO_SCORES, ranks=2)
    assert ("ONNX Runtime" in report) == (name != "rows.csv")
    assert_close(np.load(job.folder / "out.npy"), -rows if name == "rows.csv" else rows.cumsum(1))


def test_a_dense_models_inputs_take_the_lists_of_their_names(job):
    g, kind = Graph(dtype=np.float32), (onnx.TensorProto.FLOAT, 2)
    models.saved(job.folder / "model.onnx", g.gives(g.Sub("a", "b")), a=kind, b=kind)
    table = pa.table({"id": [9], "b": [[1, 2]], "a": [[5, 8]]})
    pq.write_table(table, job.folder / "rows.parquet")
    job.run("model.onnx", "rows.parquet", *TO_SCORES)
    assert np.load(job.folder / "out.npy").tolist() == [[4, 6]]
    (job.folder / "rows.csv").write_text("b_0,b_1,a_0,a_1\n1,2,5,9\n")
    job.run("model.onnx", "rows.csv", *TO_SCORES)
    assert np.load(job.folder / "out.npy").tolist() == [[4, 7]]


def test_inspect(job):
    onnx.save(models.table_pipeline(), job.folder / "model.onnx")
    lines = [" ".join(line.split()) for line in job.run("inspect", "model.onnx").splitlines()]
    assert "Labels leaves, stays, upgrades" in lines
    assert lines[-3:-1] == ["age float32 1 goes to the model", "plan text 1 makes the row invalid"]


def test_each_rank_takes_its_own_gpu(job, machine):
    machine(cards=[{}, {}])
    files, exact = embedding_files(job)
    program = calling(faults.surroundings.pretend_runtime_has_cuda)
    report = job.run(
        *files, *TO_SCORES, "--precision", "fp16", ranks=2, gpus="stand-in", program=program
    )
    assert "ONNX Runtime with CUDA" in report
    assert "keeps the model's types" in report
    assert [(job.folder / f"device-{rank}").read_text() for rank in (0, 1)] == ["0", "1"]
    np.testing.assert_allclose(np.load(job.folder / "out.npy"), exact, atol=1e-6)


def test_without_the_library_dense_models_run_and_make_knows_when_to_install_it(job):
    def lacks(*words):
        words = [
            sys.executable,
            "-c",
            hidden + "import runpy; runpy.run_module('tools.lacks_runtime', run_name='__main__')",
            *words,
        ]
        return subprocess.run(words, cwd=job.folder, env=environment()).returncode == 0

    hidden = "import sys; sys.modules['onnxruntime'] = None; "
    program = ("-c", hidden + "from mpiinfer.cli.main import main; sys.exit(main())")
    files, _ = embedding_files(job)
    plain_graph((3, 2), None).save(job.folder / "dense.onnx")
    assert "pip install onnxruntime" in job.fail(*files, status=2, ranks=2, program=program)
    job.run("dense.onnx", "rows.npy", program=program)
    assert (lacks(*files), lacks("dense.onnx", "rows.npy"), lacks()) == (True, False, False)


@pytest.mark.exhaustive
def test_memory_is_flat_in_the_rows(job):
    onnx.save(models.table_pipeline(), job.folder / "model.onnx")
    peaks = []
    for count in (1_000_000, 8_000_000):
        pq.write_table(models.table_rows(count), job.folder / "rows.parquet", row_group_size=10**5)
        peaks.append(job.peak_kilobytes("model.onnx", "rows.parquet", "-o", "out.npy", ranks=2))
    assert peaks[1] < peaks[0] + 50_000
