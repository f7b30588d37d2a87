"""Ranks must have the same files, and give the same answers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpiinfer import DeviceError
from mpiinfer.job.agreement import ResultDigests, compare_digests, segment_edges
from mpiinfer.job.partition import even_shares
from tests.support import faults
from tests.support.commands import calling
from tests.support.networks import model_text, random_network, random_rows


def on_rank_1(old, new):
    return calling(faults.surroundings.replace_word_on_rank_1, old, new)


def test_different_weights(job, files):
    (job.folder / "other.txt").write_text(model_text(random_network((33, 20, 3), seed=1)))
    message = job.fail(*files, status=2, ranks=2, program=on_rank_1("model.txt", "other.txt"))
    assert "different weights on rank 1" in message


def test_the_same_weights_with_other_line_ends(job, files):
    (job.folder / "other.txt").write_bytes(job.read("model.txt").replace(b"\n", b"\r\n"))
    assert "verified" in job.run(*files, ranks=2, program=on_rank_1("model.txt", "other.txt"))


def test_different_inputs(job, files):
    np.save(job.folder / "other.npy", random_rows(10, 33, seed=1))
    message = job.fail(*files, status=2, ranks=2, program=on_rank_1("rows.npy", "other.npy"))
    assert "different inputs on rank 1" in message


def test_a_wrong_timed_result(job, files):
    program = calling(faults.timed_pass.spoil_a_timed_checksum, rank=1, number=0)
    message = job.fail(*files, 5, status=1, ranks=2, program=program)
    assert "checksum mismatch" in message
    assert "rank 1" in message


@pytest.mark.parametrize(("odd", "iterations"), [(0, 3), (2, 4)])
def test_a_rank_that_is_one_bit_off_is_named(job, files, odd, iterations):
    one_bit = calling(faults.devices.flip_an_untimed_bit, odd)
    message = job.fail(*files, iterations, "--emit", "scores", status=1, ranks=3, program=one_bit)
    assert message.startswith(f"mpiinfer: rank {odd} (on ")
    assert "gave other answers than 2 ranks on the same kind of device, for rows 0 to 9" in message


def test_a_large_job_compares_a_sample_of_the_rows(job, files):
    sampled = calling(faults.devices.differ_on_rank_1_in_a_sampled_job)
    assert "rank 1" in job.fail(*files, 2, status=1, ranks=3, program=sampled)


def answers(digest, kind="same"):
    return ResultDigests("on node, GPU 0", (kind,), np.array([-1]), np.array([digest]))


def test_two_ranks_that_differ_are_both_named_unless_their_devices_differ_too():
    compare_digests([answers(1), answers(2, "other")], [0, 10])
    with pytest.raises(DeviceError, match=r"rank 1 .* than rank 0 .*start-up .*both devices"):
        compare_digests([answers(1), answers(2)], [0, 10])


@given(st.integers(1, 9), st.integers(1, 20), st.integers(1, 12))
def test_a_rank_has_a_segment_whole_or_not_at_all(ranks, rows, iterations):
    shares = even_shares(ranks, rows, iterations)
    edges = segment_edges(shares)
    assert (edges[0], edges[-1]) == (0, rows)
    for share in shares:
        own = {row for start, stop in share.row_ranges for row in range(start, stop)}
        for segment in map(range, edges, edges[1:]):
            assert own.issuperset(segment) or own.isdisjoint(segment)
