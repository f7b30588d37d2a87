"""Jobs of one iteration, from and to each format."""

import csv
import re
from datetime import datetime

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import faults
from tests.support.commands import calling
from tests.support.graphs import Graph
from tests.support.networks import assert_right, exact_scores, random_network, random_rows
from tests.support.tables import save, table_of

NETWORK, ROWS = random_network((5, 20, 3)), random_rows(301, 5)
IDS = [f"=id{number}" for number in range(len(ROWS))]


@pytest.fixture
def model(job):
    return job.files(NETWORK, ROWS)[0]


def test_every_format_and_rank_count_gives_the_same_bytes(job, model):
    job.run(model, "rows.npy", "--emit", "scores", "-o", "one.csv")
    scores = np.loadtxt(job.folder / "one.csv", np.float32, delimiter=",", skiprows=1)
    assert scores[:, 0].tolist() == list(range(len(ROWS)))
    assert_right(NETWORK, ROWS, scores=scores[:, 1:])
    parts = zip((9, 10, 11), np.split(ROWS, [100, 103]), strict=True)
    shards = sorted(save(job.folder / f"part{number}.h5", part) for number, part in parts)
    for ranks, inputs in (
        (3, [save(job.folder / "rows.csv", ROWS)]),
        (2, [save(job.folder / "rows.parquet", ROWS)]),
        (4, [f"{name}:run/rows" for name in shards]),
    ):
        job.run(
            model,
            *inputs,
            "--emit",
            "scores",
            ranks=ranks,
            program=calling(faults.sizes.small_pieces),
        )
        assert job.read() == job.read("one.csv")
        counts = [rank["inferences"] for rank in job.record()["ranks"]]
        assert (sum(counts), max(counts) - min(counts)) == (len(ROWS), 1)


@pytest.mark.parametrize(("suffix", "iterations"), [("csv", 1), ("parquet", 2)])
def test_kept_ids_invalid_rows_and_true_labels_in_a_column(job, model, suffix, iterations):
    rows, true = ROWS.copy(), exact_scores(NETWORK, ROWS).argmax(axis=1)
    rows[200, 1], true[:10], true[10] = np.nan, (true[:10] + 1) % 3, -1
    inputs = save(job.folder / f"rows.{suffix}", rows[:, ::-1], id=IDS, y=true)
    words = (model, inputs, iterations, "--columns", "x4,x3,x2,x1,x0", "--keep", "id")
    words += ("--truth", "y", "-o", f"out.{suffix}")
    report = job.run(*words, ranks=3, program=calling(faults.sizes.small_pieces))
    if suffix == "csv":
        _, ids, labels = zip(*csv.reader(job.read("out.csv").decode().split()[1:]), strict=True)
    else:
        _, ids, labels = pq.read_table(job.folder / "out.parquet").to_pydict().values()
    assert list(ids) == [f"'{id}" if suffix == "csv" else id for id in IDS]
    assert not labels[200]
    assert_right(NETWORK, np.delete(ROWS, 200, 0), labels=np.delete(labels, 200).astype("i4"))
    record = job.record("out.timing.json")
    assert (record["invalid_rows"], record["accuracy"]) == (1, 289 / 300)
    assert "96.33%: 289 of 300 rows match y; 1 more" in report


def test_true_labels_in_a_file_beside_scores(job, model):
    true = exact_scores(NETWORK, ROWS).argmax(axis=1)
    np.save(job.folder / "truth.npy", true[1:])
    words = (model, "rows.npy", "--truth", "truth.npy", "--emit", "scores")
    assert "holds 300 true labels, but the inputs have 301" in job.fail(*words, status=2)
    np.save(job.folder / "truth.npy", np.r_[true[:-1], (true[-1] + 1) % 3])
    job.run(*words, ranks=2)
    assert job.record()["truth"] == {"source": "truth.npy", "rows": 301, "correct": 300}


def test_a_flaw_that_only_the_last_rank_meets_leaves_nothing(job, model):
    lines = job.read(save(job.folder / "rows.csv", ROWS)).splitlines(keepends=True)
    (job.folder / "rows.csv").write_bytes(b"".join([*lines[:-1], b"1,2,oops,4,5\n"]))
    message = job.fail(
        model, "rows.csv", status=2, ranks=3, program=calling(faults.sizes.small_pieces)
    )
    assert "rows.csv, line 302, column 'x2': 'oops' is not a number" in message


def test_an_output_among_the_shards_is_refused(job, model):
    for name in ("part1.csv", "part2.csv"):
        save(job.folder / name, ROWS)
    assert "one of the job's inputs" in job.fail(model, "part*.csv", "-o", "part2.csv", status=2)
    assert "would be one of the job's inputs" in job.fail(model, "*.csv", status=2)


def test_inputs_that_are_rewritten_during_the_job(job, model):
    rewriting = calling(faults.reading.touch_while_scoring, "rows.npy")
    assert "changed during the job" in job.fail(model, "rows.npy", status=2, program=rewriting)


def test_ranks_read_their_own_rows_and_send_small_messages(job, model):
    watched = calling(faults.reading.log_reads_and_require_small_posts)
    job.run(model, "rows.npy", "--emit", "scores", "-o", "out.npy", ranks=2, program=watched)
    assert_right(NETWORK, ROWS, scores=np.load(job.folder / "out.npy"))
    assert (job.read("read0"), job.read("read1")) == (b"0 151\n", b"151 301\n")


def test_reading_computing_and_writing_overlap_and_a_slow_disk_shows(job, model):
    entangled = calling(faults.reading.entangle_reading_computing_and_writing, read_seconds=0.02)
    report = job.run(model, "rows.npy", program=entangled)
    (rank,) = job.record()["ranks"]
    assert rank["seconds"]["read"] >= 0.02 * len(ROWS) / 20
    assert "for reading" in report


@pytest.mark.parametrize("suffix", ["npy", "parquet"])
def test_memory_does_not_grow_with_the_rows(job, model, suffix):
    """The larger input is 25 links to the smaller: 100 MB of rows, and 60 MB of scores."""
    first = job.folder / save(job.folder / f"0.{suffix}", random_rows(200_000, 5))
    for number in range(1, 25):
        (job.folder / f"{number}.{suffix}").hardlink_to(first)
    words = ("--emit", "scores", "-o", "out.npy")
    few, many = (
        job.peak_kilobytes(model, inputs, *words, chunk_bytes=2**18)
        for inputs in (f"[0-3].{suffix}", f"[0-9]*.{suffix}")
    )
    assert many - few < 25_000


def test_a_sample_is_computed_again_unless_all_is_asked_for(job):
    files = job.files(NETWORK, random_rows(100_000, 5))
    assert "verified: a sample of " in job.run(*files)
    assert 100_000 / 64 <= job.record()["verified_inferences"] < 10_000
    assert "verified: every timed result" in job.run(*files, "--verify", "all")
    assert job.record()["verified_inferences"] == 100_000


@pytest.mark.gpu
def test_short_rows_on_the_gpu(job, pytestconfig):
    rows = np.random.default_rng(0).integers(4, size=(50, 5), dtype=np.uint8)
    gpus = "real" if pytestconfig.getoption("--gpu") else "stand-in"
    words = (*job.files(NETWORK, rows), "--device", "gpu", "--emit", "scores", "-o", "out.npy")
    job.run(*words, gpus=gpus, program=calling(faults.sizes.small_pieces))
    assert_right(NETWORK, rows, scores=np.load(job.folder / "out.npy"))
    (rank,) = job.record("out.timing.json")["ranks"]
    assert all(rank["seconds"][phase] > 0 for phase in ("copy_in", "inference", "copy_out"))


def test_a_stream_keeps_the_gpu_fed_from_the_same_few_threads_and_never_spins(job, model):
    """Each of 16 chunks is launched for its scores, for its sample and for its labels."""
    np.save(job.folder / "truth.npy", exact_scores(NETWORK, ROWS).argmax(axis=1))
    words = (model, "rows.npy", "--emit", "scores", "--truth", "truth.npy", "-o", "out.npy")
    program = calling(faults.devices.hold_each_wait_until_more_is_queued, 48)
    output = job.run(*words, "--device", "gpu", gpus="stand-in", program=program)
    assert_right(NETWORK, ROWS, scores=np.load(job.folder / "out.npy"))
    assert job.record("out.timing.json")["accuracy"] == 1
    threads = re.search(r"48 launches, (\d+) threads, \['launch', 'sleep'\]", output)[1]
    assert int(threads) <= 11


def test_a_model_that_names_each_input_finds_its_columns(job):
    graph = Graph(1, dtype=np.float32)
    model = graph.gives(graph.Sub("x", "y")).model()
    model.graph.input.append(model.graph.input[0])
    model.graph.input[1].name = "y"
    onnx.save(model, job.folder / "model.onnx")
    (job.folder / "rows.csv").write_text("Y,other,x\n1,0,5\n")
    job.run("model.onnx", "rows.csv")
    assert job.read().endswith(b"\n0,4\n")
    (job.folder / "rows.csv").write_text("y,x_metres\n1,5\n")
    assert "no column is named 'x'" in job.fail("model.onnx", "rows.csv", status=2)


@pytest.mark.exhaustive
def test_a_very_wide_csv_takes_little_memory(job):
    network, rows = random_network((60_000, 2)), random_rows(60, 60_000).round(2)
    model, _ = job.files(network, rows)
    np.savetxt(job.folder / "rows.csv", rows, "%.2f", ",")
    peak = job.peak_kilobytes(model, "rows.csv", "--emit", "scores", "-o", "out.npy", ranks=2)
    assert_right(network, rows, scores=np.load(job.folder / "out.npy"))
    assert peak * 1024 < 500e6


@pytest.mark.exhaustive
@pytest.mark.parametrize("output", ["out.parquet", "out/"])
def test_long_kept_text_below_empty_cells_takes_little_memory(job, model, output):
    notes = [""] * 100 + ["lorem " * 3000] * 39_900
    save(job.folder / "rows.parquet", random_rows(len(notes), 5), note=notes)
    peak = job.peak_kilobytes(model, "rows.parquet", "--keep", "note", "-o", output, ranks=2)
    assert (
        pq.read_table(job.folder / output, read_dictionary=["note"])["note"][-1].as_py()
        == notes[-1]
    )
    assert peak * 1024 < 500e6


def test_kept_times_keep_their_values(job, model):
    pd = pytest.importorskip("pandas")
    months = pd.period_range("2024-01", periods=2, freq="M")
    ends = [datetime(9999, 12, 31), datetime(1, 1, 1, microsecond=1)]
    fine = pa.array([1, 2 * 10**18 + 1], pa.timestamp("ns"))
    words = (model, "rows.parquet", "--keep", "at,month", "-o")
    for times in (pa.array(ends), fine):
        table = table_of(ROWS[:2], at=times, month=pa.array(months))
        pq.write_table(table, job.folder / "rows.parquet", use_deprecated_int96_timestamps=True)
        job.run(*words, "out.parquet", ranks=2)
        assert pq.read_table(job.folder / "out.parquet")["at"].combine_chunks() == times
        assert list(pd.read_parquet(job.folder / "out.parquet").month) == list(months)
    assert "'month' holds extension<pandas.period" in job.fail(*words, "out.csv", status=2)
