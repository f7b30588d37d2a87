"""Whole jobs that succeed, through real processes."""

import string
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from mpiinfer.devices.discovery import discover_gpus
from tests.support import faults
from tests.support.commands import MPIRUN, calling
from tests.support.networks import assert_right, random_network, random_rows
from tests.support.samples import CONTEST, sample_files

NETWORK = random_network((33, 20, 3))
BUNDLED = sample_files()["bundled"]
LETTERS = [case for upper in string.ascii_uppercase for case in (upper, upper.lower())]
ALPHABET_CSV = "image_number, guess\n" + "".join(f"{n}, {c}\n" for n, c in enumerate(LETTERS, 1))


def test_no_arguments_time_the_bundled_model(job):
    before = datetime.now(UTC) - timedelta(milliseconds=1)
    report = job.run(ranks=2, env={"TZ": "XST-9"})
    assert job.read().decode() == ALPHABET_CSV
    record = job.record()
    assert (record["schema"], record["verified"], record["invalid_rows"]) == (1, True, 0)
    started, iterations = datetime.fromisoformat(record["started"]), record["iterations"]
    assert before <= started <= datetime.now(UTC) - timedelta(seconds=record["total_seconds"])
    assert (started.tzinfo, f"{started:%F %T} UTC" in report) == (UTC, True)
    assert (record["inputs"], record["inferences"]) == (52, 52 * iterations)
    assert iterations >= 100_000  # more on fast cores
    assert 0 < record["inference_seconds"] < record["total_seconds"]
    assert record["inferences_per_second"] == 52 * iterations / record["inference_seconds"]
    for number, rank in enumerate(record["ranks"]):
        assert (rank["rank"], rank["local_rank"], rank["backend"]) == (number, number, "cpu")
        assert (rank["iterations"], rank["inferences"]) == (iterations / 2, 26 * iterations)
        assert {"load", "setup", "read", "inference", "wait", "gather"} <= set(rank["seconds"])
        assert 0 < rank["seconds"]["inference"] <= record["inference_seconds"]
    assert sum(record["ranks"][0]["seconds"].values()) <= record["total_seconds"]
    assert "running on the CPU: " in report
    assert max(map(len, report.splitlines())) <= 80


@pytest.mark.skipif(not CONTEST, reason="MPIINFER_REFERENCE_DATA is not set")
@pytest.mark.parametrize(("ranks", "iterations"), [(None, 1), (1, 2), (2, 1000), (3, 1), (5, 2)])
def test_the_contest_results_byte_for_byte(job, ranks, iterations):
    job.run(*sample_files()["contest"], iterations, ranks=ranks)
    assert job.read() == (CONTEST / "expected_results.csv").read_bytes()


def test_scores_are_the_same_bytes_on_any_rank_count_and_message_size(job):
    rows = random_rows(10, 33, zeros=0.8)
    files = job.files(NETWORK, rows)
    job.run(*files, "--emit", "scores", "-o", "one.npy")
    assert_right(NETWORK, rows, scores=np.load(job.folder / "one.npy"))
    tiny_messages = calling(faults.sizes.small_messages, 24)
    for ranks, iterations in ((3, 1), (4, 3), (3, 7)):
        words = (*files, iterations, "--emit", "scores", "-o", "many.npy")
        job.run(*words, ranks=ranks, program=tiny_messages)
        assert job.read("many.npy") == job.read("one.npy")
        counts = [rank["inferences"] for rank in job.record("many.timing.json")["ranks"]]
        assert (len(counts), sum(counts)) == (ranks, 10 * iterations)


def test_more_ranks_than_inferences_with_labels_and_an_invalid_row(job):
    rows = random_rows(3, 33)
    rows[1, 5] = np.nan
    (job.folder / "names.txt").write_text("cat\ndog\nowl\n")
    files = job.files(NETWORK, rows)
    report = job.run(files[0], "--labels", "names.txt", files[1], "--report", "t.json", ranks=5)
    header, first, invalid, last = job.read().decode().splitlines()
    assert (header, first[:2], invalid, last[:2]) == ("row,label", "0,", "1,", "2,")
    labels = np.int32([["cat", "dog", "owl"].index(line[2:]) for line in (first, last)])
    assert_right(NETWORK, rows[::2], labels=labels)
    record = job.record("t.json")
    assert [rank["inferences"] for rank in record["ranks"]] == [1, 1, 1, 0, 0]
    assert record["invalid_rows"] == 1
    assert "1 row with NaN" in report


def test_many_rows_cross_slices_and_large_messages(job):
    rows = random_rows(200_003, 33)
    job.run(*job.files(NETWORK, rows), "-o", "labels.npy", "--threads", 2, ranks=2)
    assert_right(NETWORK, rows, labels=np.load(job.folder / "labels.npy"))
    assert job.record("labels.timing.json")["ranks"][1]["device"] == "CPU, 2 threads"


def test_no_launcher_needs_no_mpi_library(job):
    job.run(*BUNDLED, env={"MPI4PY_LIBMPI": "/no/such/libmpi.so", "SLURM_STEP_NUM_TASKS": "1"})
    assert job.read().decode() == ALPHABET_CSV


def test_memory_does_not_grow_with_iterations(job):
    files = job.files(random_network((1, 2)), random_rows(52, 1))
    few, many = (job.peak_kilobytes(*files, iterations) for iterations in (2, 2_000_000))
    assert many - few < 5_000  # KiB; one byte an inference would be 100,000


def test_a_job_in_which_no_row_gets_an_answer_fails(job):
    model, rows = job.files(random_network((2, 3)), [[3e38, 3e38]] * 5)
    (job.folder / "rows.csv").write_text("a,b\n1,\n2,\n")
    for iterations in (1, 2):
        message = job.fail(model, "rows.csv", iterations, status=2, ranks=2)
        assert "rows.csv: no row got an answer" in message
        assert "missing or infinite value in column 'b'" in message
    (job.folder / model).write_text("fc.weight:\n2,2,2,2\nfc.bias:\n0,0\n")
    assert "the model computes NaN or an infinity" in job.fail(model, rows, status=2)


def test_help_and_version_come_once(job):
    assert job.run("--help", ranks=2).count("usage:") == 1
    assert job.run("--version", ranks=2).count("mpiinfer") == 1


@pytest.mark.gpu
def test_a_job_on_the_gpu(job, pytestconfig):
    is_real = pytestconfig.getoption("--gpu")
    iterations, gpus = (100_001, "real") if is_real else (7, "stand-in")
    ranks = len(discover_gpus().gpus) if MPIRUN else None  # an exclusive card takes just one
    report = job.run(*BUNDLED, iterations, "--device", "gpu", ranks=ranks, gpus=gpus)
    assert job.read().decode() == ALPHABET_CSV
    for rank in job.record()["ranks"]:
        assert (rank["backend"], rank["kernel"]) == ("cuda", "fused CUDA")
        assert all(rank["seconds"][phase] > 0 for phase in ("compile", "copy_in", "copy_out"))
    assert max(map(len, report.splitlines())) <= 80
