"""`--seconds`, and the job with no arguments. A made-up clock sets each rank's speed."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpiinfer.cli.arguments import parse
from mpiinfer.job.calibration import iterations_for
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


@given(st.sampled_from([[], ["m", "i"]]), st.integers(1, 10**5), st.floats(1e-3, 1e9))
def test_seconds_give_the_nearest_count_and_at_least_one(files, seconds, per_second):
    count = iterations_for(parse([*files, "--seconds", str(seconds)]).config, per_second)
    assert count == pytest.approx(max(seconds * per_second, 1), rel=0.006, abs=0.51)


def test_the_slowest_rank_sets_the_count_and_shares_stay_even(job):
    true = exact_scores(NETWORK, ROWS).argmax(axis=1)
    inputs = save(job.folder / "rows.csv", ROWS, id=list(range(101)), y=true)
    words = (job.files(NETWORK, ROWS)[0], inputs, "--keep", "id", "--truth", "y")
    job.run(*words, "-o", "once.csv")
    program = calling(faults.timed_pass.compute_at, [50_000, 10_100, 80_000])
    job.run(*words, "--seconds", "1.5m", ranks=3, program=program)
    record = job.record()
    assert (record["iterations"], record["seconds_asked"]) == (90 * 300, 90)
    assert [rank["inferences"] for rank in record["ranks"]] == [90 * 10_100] * 3
    assert (job.read(), record["accuracy"]) == (job.read("once.csv"), 1)


@pytest.mark.exhaustive
def test_a_fast_device_raises_the_default_job_and_the_report_says_so(job):
    report = " ".join(job.run(ranks=2, program=calling(faults.timed_pass.trial_at, 2.7e6)).split())
    assert [rank["iterations"] for rank in job.record()["ranks"]] == [104_000] * 2
    assert "Note 100,000 iterations would be too quick to time well here" in report


@pytest.mark.parametrize("ranks", [None, 3])
def test_one_iteration_of_rows_that_the_trial_took_a_part_of(job, ranks):
    words = (*job.files(NETWORK, ROWS), "--seconds", "0.01", "-o", "results.npy")
    report = job.run(
        *words, ranks=ranks, program=calling(faults.timed_pass.compute_at, [100] * 3, 7 * 33)
    )
    assert_right(NETWORK, ROWS, labels=np.load(job.folder / "results.npy"))
    assert job.record()["inferences"] == 101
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
