"""Rows move from slow ranks to idle ones."""

import heapq
import itertools
import json
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest

from mpiinfer.job import handover
from mpiinfer.job.handover import Ask, Backlog, Dispatcher, Idle, Offer, Pace
from tests.support import faults
from tests.support.commands import calling
from tests.support.networks import assert_right, exact_scores, random_network, random_rows

NETWORK, ROWS = random_network((5, 20, 3)), random_rows(600, 5)


@pytest.mark.parametrize(("slow", "name"), [(0, "out.npy"), (2, "out/")])
def test_the_others_take_over_from_a_slow_rank(job, slow, name):
    np.save(job.folder / "truth.npy", exact_scores(NETWORK, ROWS).argmax(axis=1))
    words = (*job.files(NETWORK, ROWS), "--emit", "scores", "--truth", "truth.npy", "-o", name)
    report = job.run(*words, ranks=3, program=calling(faults.devices.hold_until_relieved, slow))
    if name == "out/":
        scores = np.column_stack(pq.read_table(job.folder / name).columns[1:])
    else:
        scores = np.load(job.folder / name)
    assert_right(NETWORK, ROWS, scores=scores)
    ranks = job.record("out.timing.json")["ranks"]
    assert sum(rank["inferences"] for rank in ranks) == 600
    assert 200 - ranks[slow]["inferences"] == ranks[slow]["given_rows"] >= 100
    assert "600 of 600 rows match" in report
    assert "rows went from slower ranks" in report


def test_a_mismatch_discards_what_a_rank_took_over_too(job):
    words = (*job.files(NETWORK, ROWS), "--emit", "scores", "-o", "out.npy")
    fault = faults.devices.hold_until_relieved, 0, "devices.flip_a_scored_bit", [280]
    done = job.finish(job.start(*words, ranks=2, program=calling(*fault)))
    assert "mismatch" in done.stderr
    assert "(rank 1)" in done.stderr
    (journal,) = job.folder.glob(".out.npy.*/journal")
    pieces = map(json.loads, journal.read_text().splitlines()[2:])
    assert 0 < max(piece["start"] + piece["rows"] for piece in pieces) <= 100
    job.run(*words, "--resume", ranks=2)
    assert_right(NETWORK, ROWS, scores=np.load(job.folder / "out.npy"))


def simulate(monkeypatch, speeds, share=10**6, chunk=10**4, block_start=int):
    """By a made-up clock, on which a share takes 10 s at speed 1, and a message 5 ms."""
    clock, events, order = SimpleNamespace(now=0.0, messages=0), [], itertools.count()
    monkeypatch.setattr(handover, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    backlogs, done, ends = [Backlog(block_start) for _ in speeds], [], []

    def later(seconds, *call):
        heapq.heappush(events, (clock.now + seconds, next(order), call))

    def send(*call):
        clock.messages += 1
        later(0.005, *call)

    def work(rank, row):
        if count := backlogs[rank].claim(row, chunk):
            done.append((row, row + count))
            dispatcher.note_progress(rank, count)
            later(10 * count / share / speeds[rank], work, rank, row + count)
        else:
            ends.append(clock.now)
            seconds = backlogs[rank].seconds_a_row()
            send(dispatcher.handle, Idle(rank, Pace(seconds, seconds)))

    def obey(rank, message):
        if isinstance(message, Ask):
            send(dispatcher.handle, Offer(rank, backlogs[rank].give_away(message.pace)))
        elif message.ranges:
            backlogs[rank].begin(message.ranges, chunk)
            work(rank, message.ranges[0][0])

    dispatcher = Dispatcher([share] * len(speeds), lambda *message: send(obey, *message))
    for rank in range(len(speeds)):
        obey(rank, handover.Grant([(rank * share, (rank + 1) * share)]))
    while events:
        clock.now, _, (call, *arguments) = heapq.heappop(events)
        call(*arguments)
    edges = [edge for pair in sorted(done) for edge in pair]
    assert (edges[0], edges[1:-1:2], edges[-1]) == (0, edges[2::2], share * len(speeds))
    assert dispatcher.unreleased == 0
    return max(ends) / (10 * len(speeds) / sum(speeds)), clock.messages / len(speeds)


@pytest.mark.parametrize(
    ("speeds", "most_messages"),
    [
        ([1] * 1000, 4),
        ([0.25, *[1] * 999], 6),
        (np.random.default_rng(0).uniform(0.2, 1, 1000).tolist(), 25),
        ([1, 0.25], 8),
        ([1, 0.01, 1], 12),
    ],
    ids=["equal", "one slow", "all different", "a quarter", "a CPU among GPUs"],
)
def test_every_row_once_near_the_ideal_time_in_few_messages(monkeypatch, speeds, most_messages):
    over_ideal, messages = simulate(monkeypatch, speeds, chunk=10**4 if len(speeds) > 3 else 1000)
    assert over_ideal <= 1.15
    assert messages <= most_messages


def test_no_rows_move_where_reaching_them_would_take_longer(monkeypatch):
    over_ideal, messages = simulate(monkeypatch, [1, 0.8], block_start=lambda _: 0)
    assert (over_ideal, messages) == (pytest.approx(1.125), 3)
