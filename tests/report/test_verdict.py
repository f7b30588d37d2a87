"""The verdict follows from the figures: of made-up records, and of jobs that are held back."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpiinfer.report.analysis import (
    add_findings,
    after_barrier,
    before_barrier,
    enough_iterations,
    total,
)
from mpiinfer.report.record import from_json
from tests.support import faults
from tests.support.commands import calling
from tests.support.networks import network_of, random_network, random_rows
from tests.support.records import STORED, record_of, report_of, slow_down, totalled


def words(record):
    return " ".join(report_of(record).split())


@pytest.mark.parametrize(
    ("seconds", "verdict"),
    [
        ({}, "compute: 4 s of the run's 4.5 s (89%)"),
        ({"compile": 3, "warmup": 2.5}, "start-up: 6 s of the run's 10 s (60%)"),
        ({"wait": 60}, "start-up: 1 min 0 s"),  # for a card
        ({"read": 5.5}, "reading: 5.5 s of the run's 10 s (55%)"),
        ({"copy_in": 5, "copy_out": 0.5}, "copies: 5 s"),
        ({"verify": 6}, "checking: 6 s"),
        ({"write": 9}, "writing: 9 s"),
    ],
)
def test_what_bound_the_job(seconds, verdict):
    assert f"Verdict bound by {verdict}" in words(record_of(2, **seconds))


def test_waiting_for_a_rank_that_reads_is_no_start_up():
    record = record_of(2, read=9)
    record["ranks"][1]["seconds"] |= {"read": 0, "wait": 9}
    assert "bound by reading: 9 s" in words(record)


def test_imbalance_is_the_slowest_over_the_mean_of_the_ranks_with_work():
    record = record_of(4)
    assert record["imbalance"] == 0
    slow_down(record["ranks"][2], 2.5)  # 4, 4 and 10 s
    record["ranks"][3]["inferences"] = 0
    assert "Imbalance 66.7% (the slowest, rank 2," in words(totalled(record))


def test_gflops_and_a_billion():
    report = words(record_of(2))  # 2.6 M rows a second, of 37,000 multiply-adds
    assert "Arithmetic 192 GFLOP/s A billion 6 min 25 s at that rate" in report
    assert not re.search("Straggler|Uneven|Too short|Unsteady|Repeats", report)
    assert "150 GFLOP/s" in words(STORED)


def test_stragglers_are_named_with_their_gpu_and_their_cost():
    record = record_of(4, [{}] * 2, 2)
    for rank, factor in ((5, 1.5), (2, 1.2), (7, 1.09)):
        slow_down(record["ranks"][rank], factor)
    assert (
        "Straggler rank 5 (node2, GPU 1 (Card)) took 1.50 times as long as the median rank would "
        "have, which cost 2 s. Also slow: rank 2."
    ) in words(totalled(record))


def test_where_most_ranks_are_slow_the_fast_one_is_named():
    record = record_of(3)
    for rank in record["ranks"][:2]:
        slow_down(rank, 2)
    assert "Uneven rank 2 (node2, GPU 0 (Card)) was 2.00 times as fast" in words(totalled(record))


def test_a_larger_share_makes_no_straggler_and_a_slow_disk_no_slow_gpu():
    record = record_of(3)
    slow_down(record["ranks"][1], 2)
    record["ranks"][1]["inferences"] *= 2
    assert "Straggler" not in words(totalled(record))
    record["ranks"][2]["seconds_from_barrier"] *= 3
    assert re.search("Straggler rank 2 .* Its computing kept up", words(totalled(record)))


@given(st.floats(1e-6, 0.999), st.integers(1, 5))
def test_the_iterations_that_are_advised_would_do(seconds, ranks):
    record = record_of(ranks, inference=seconds)
    count = enough_iterations(from_json(record))
    assert 1.99 <= seconds * count / record["iterations"] <= 20
    assert f"{count:,} iterations would do" in words(record)


def test_repeats_give_the_median_pass_and_the_spread(job, files):
    program = calling(faults.timed_pass.slow_down_rank_1, [0.9, 0, 0.45])
    job.run(*files, "-o", "once.csv")
    report = " ".join(job.run(*files, "--repeat", 3, ranks=2, program=program).split())
    record = job.record()
    slow, fast, middle = record["repeat_seconds"]
    assert slow >= 0.9
    assert record["inference_seconds"] == sorted([slow, fast, middle])[1]
    assert record["inferences"] == 10
    rates = sorted(10 / seconds for seconds in (slow, fast, middle))
    assert record["spread"] == pytest.approx((rates[2] - rates[0]) / rates[1])
    assert "median of 3 passes, from" in report
    assert record["verdict"]["stragglers"][0]["rank"] == 1
    assert job.read() == job.read("once.csv")
    record = from_json(record)
    for rank in record.ranks:
        drawn = total(before_barrier(rank) + after_barrier(record, rank))
        assert drawn >= slow + fast + middle
        assert after_barrier(record, rank)[-1][1] < rank.seconds["repeat"]
        assert rank.rank or drawn == pytest.approx(record.total_seconds)


def test_every_repeat_is_checked(job, files):
    program = calling(faults.timed_pass.spoil_a_timed_checksum, rank=0, number=2)
    message = job.fail(*files, "--repeat", 3, status=1, program=program)
    assert "checksum mismatch" in message


def test_a_stream_that_waits_for_its_rows_is_bound_by_reading(job, files):
    slow_disk = calling(faults.reading.read_slowly)
    assert "bound by reading" in job.run(*files, program=slow_disk)
    record = from_json(job.record())
    assert add_findings(record) == record
    intervals = dict(reversed(after_barrier(record, record.ranks[0])))
    assert intervals["read"] > record.inference_seconds / 2


def test_gflops_are_nominal_only_where_zeros_were_skipped(job):
    iterations = 3
    layer = random_rows(32, 128, 1), np.zeros(32)
    rows = random_rows(64, 128)
    assert "nominal" not in job.run(*job.files(network_of(layer), rows), iterations)
    rows[:, 16:] = 0
    assert "nominal: 88% of it was skipped" in job.run(
        *job.files(network_of(layer), rows), iterations
    )
    assert job.record()["skipped_multiply_adds"] == iterations * 64 * 112 * 32
    job.run(*job.files(network_of(layer), rows))
    assert job.record()["skipped_multiply_adds"] == 64 * 112 * 32


def test_a_short_timing_says_so_and_a_short_scoring_job_does_not(job):
    files = job.files(random_network((5, 3)), random_rows(9, 5))
    report = " ".join(job.run(*files, 2).split())
    count = job.record()["verdict"]["enough_iterations"]
    assert re.search(f"bound by start-up.* Too short .* {count:,} iterations would do", report)
    assert "Too short" not in job.run(*files)
    assert job.record()["verdict"]["enough_iterations"] is None
