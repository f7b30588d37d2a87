"""`--seconds`, and the job with no arguments. A made-up clock sets each rank's speed."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpiinfer.cli.arguments import parse
from mpiinfer.job.calibration import iterations_for
from mpiinfer.job.rate_log import MAX_SAMPLES, RateLog
from mpiinfer.report.comparison import Run
from mpiinfer.report.page import render_page
from mpiinfer.report.record import from_json
from mpiinfer.report.text import verdict
from tests.support import faults
from tests.support.commands import calling
from tests.support.networks import assert_right, exact_scores, random_network, random_rows
from tests.support.records import STORED
from tests.support.tables import save

NETWORK, ROWS = random_network((33, 20, 3)), random_rows(101, 33)


@pytest.mark.parametrize(
    ("per_second", "iterations"),
    [(1, 100_000), (90_000, 100_000), (101_000, 202_000), (9_615_384, 19_200_000)],
)
def test_the_default_count_is_raised_only_where_it_would_take_under_a_second(
    per_second, iterations
):
    assert iterations_for(parse(["--precision", "fp16"]).config, per_second) == iterations


@given(st.lists(st.floats(0.01, 1e5), min_size=1, max_size=300))
def test_a_steady_rate_is_logged_as_that_in_few_samples(slices):
    log = RateLog()
    for seconds in (1, *slices):
        log.add(round(seconds * 1e9), seconds)
    history = log.history()
    assert history.rates == [1e9] * len(history.rates)
    assert min(MAX_SAMPLES // 2, 4 * int(sum(slices))) <= len(history.rates) <= MAX_SAMPLES


def test_every_rank_computes_until_the_deadline(job):
    true = exact_scores(NETWORK, ROWS).argmax(axis=1)
    inputs = save(job.folder / "rows.csv", ROWS, id=list(range(101)), y=true)
    words = (job.files(NETWORK, ROWS)[0], inputs, "--keep", "id", "--truth", "y")
    job.run(*words, "-o", "once.csv")
    program = calling(faults.timed_pass.compute_at, [50_000, 10_100, 80_000])
    report = job.run(*words, "--seconds", "1.5m", "--repeat", 2, ranks=3, program=program)
    record = job.record()
    counts = [rank["inferences"] for rank in record["ranks"]]
    assert counts == pytest.approx([90 * 50_000, 90 * 10_100, 90 * 80_000], rel=0.005)
    assert record["verified_inferences"] == sum(counts)
    assert record["repeat_seconds"] == pytest.approx([90, 90], rel=0.005)
    assert record["ranks"][1]["history"]["rates"] == [10_100] * 90
    assert "90 s on 101 rows" in report
    assert "Straggler  rank 1" in report
    assert not {"Stopped", "Slowed", "Imbalance"} & set(report.split())
    assert (job.read(), record["accuracy"]) == (job.read("once.csv"), 1)


@pytest.mark.parametrize(
    ("later", "finding"),
    [
        ([1000, 3, 1000], r"Stopped rank 1 \(.*\) stalled for 3 s, from about 16 min 40 s"),
        ([2150, 0, 600], r"Slowed rank 1 \(.*\) lost 40% of its rate, from about 35 min"),
    ],
)
def test_a_device_that_stalls_or_slows_is_named_and_drawn(job, later, finding):
    program = calling(faults.timed_pass.compute_at, [1000] * 2, 2**25, later)
    report = job.run(*job.files(NETWORK, ROWS), "--seconds", "1h", ranks=2, program=program)
    assert re.search(finding, " ".join(report.split()))
    assert len({"Stopped", "Slowed"} & set(report.split())) == 1
    page = render_page([Run("run", from_json(job.record()))]).decode()
    assert re.findall(r'class="history (\w+)"', page) == ["inference", "slow"]


def test_a_wrong_result_before_the_deadline_fails_the_job(job, files):
    program = calling(faults.timed_pass.spoil_a_timed_checksum, 1, 2)
    assert "mismatch" in job.fail(*files, "--seconds", 0.3, status=1, ranks=2, program=program)


@pytest.mark.exhaustive
def test_a_fast_device_raises_the_default_job_and_the_report_says_so(job):
    report = " ".join(job.run(ranks=2, program=calling(faults.timed_pass.trial_at, 2.7e6)).split())
    assert [rank["iterations"] for rank in job.record()["ranks"]] == [104_000] * 2
    assert "Note 100,000 iterations would be too quick to time well here" in report


@pytest.mark.parametrize("ranks", [None, 3])
def test_all_rows_get_results_though_each_rank_times_a_few(job, ranks):
    words = (*job.files(NETWORK, ROWS), "--seconds", "0.1", "-o", "results.npy")
    report = job.run(
        *words, ranks=ranks, program=calling(faults.timed_pass.compute_at, [10_000] * 3, 7 * 33)
    )
    assert_right(NETWORK, ROWS, labels=np.load(job.folder / "results.npy"))
    assert "every timed result matches" in report
    assert "Too short" in report  # it is a timing, and no scoring job


@pytest.mark.gpu
def test_seconds_on_a_gpu(job, pytestconfig):
    gpus = "real" if pytestconfig.getoption("--gpu") else "stand-in"
    words = (*job.files(NETWORK, ROWS), "--seconds", "0.2", "--device", "gpu", "-o", "results.npy")
    assert "every timed result matches" in job.run(*words, gpus=gpus)
    assert_right(NETWORK, ROWS, labels=np.load(job.folder / "results.npy"))


@pytest.mark.parametrize(("asked", "taken", "remark"), [(1, 0.97, None), (2, 0.5, "would do.")])
def test_a_timing_is_not_told_to_ask_for_the_seconds_that_it_asked_for(asked, taken, remark):
    record = STORED | {"seconds_asked": asked, "inference_seconds": taken}
    text = dict(verdict(from_json(record))).get("Too short")
    assert text.endswith(remark) if remark else not text


def test_ranks_must_ask_for_the_same_seconds(job, files):
    differing = calling(faults.surroundings.add_words_on_rank_1, "--seconds", "1")
    assert "different arguments" in job.fail(*files, status=2, ranks=2, program=differing)
