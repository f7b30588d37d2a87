import itertools
from unittest.mock import Mock

from hypothesis import given
from hypothesis import strategies as st

from mpiinfer.backends.base import Backend, RunStats
from mpiinfer.devices.host import fair_threads
from mpiinfer.job.benchmark import Benchmark
from mpiinfer.job.partition import even_shares, share_of
from mpiinfer.rows.arrays import rows_in


@given(st.integers(1, 20), st.integers(1, 30), st.integers(1, 9))
def test_shares_cover_every_inference_once_and_report_every_row_once(ranks, rows, iterations):
    shares = even_shares(ranks, rows, iterations)
    computed, reported = [], []
    for share in shares:
        held = [row for start, stop in share.row_ranges for row in range(start, stop)]
        computed += itertools.islice(itertools.cycle(held), share.count)
        reported += held[: share.reported_rows]
    assert computed == list(range(rows)) * iterations
    assert reported == list(range(rows))
    assert shares[0].count - shares[-1].count in (0, 1)


def test_counts_past_32_bits():
    share = even_shares(4, 52, 500_000_000)[3]
    assert (share.start, share.count) == (19_500_000_000, 6_500_000_000)

    class Counting(Backend):
        predict, done = None, 0

        def run_resident(self, resident, first, count, wanted, out):
            assert first == self.done % 52
            self.done += count
            return RunStats(checksum=count)

    backend, benchmark = Counting(Mock(), "counting"), object.__new__(Benchmark)
    benchmark._job, benchmark._share, benchmark._log = Mock(), share, Mock()
    benchmark._job.config.seconds = None
    timed = benchmark._timed_pass(backend, None, int, Mock())
    assert timed.stats.checksum == backend.done == share.count


def test_threads_share_out_the_cores():
    six = set(range(6))
    assert [fair_threads(six, [six] * ranks) for ranks in (1, 2, 3, 4, 9)] == [6, 3, 2, 1, 1]
    assert fair_threads({0, 1, 2}, [{0, 1, 2}, {3}]) == 3


@given(st.sets(st.integers(0, 60)), st.integers(1, 9), st.booleans())
def test_what_is_left_is_shared_evenly_unless_a_cut_is_delayed(edges, ranks, is_delayed):
    ranges = list(zip(sorted(edges)[::2], sorted(edges)[1::2], strict=False))

    def cut(row, share):
        return row + is_delayed * (row % 2) * (share // 4)

    parts = [share_of(ranges, rank, ranks, cut) for rank in range(ranks)]
    rows = [row for part in parts for span in part for row in range(*span)]
    assert rows == [row for span in ranges for row in range(*span)]
    assert is_delayed or max(map(rows_in, parts)) - min(map(rows_in, parts)) <= 1
