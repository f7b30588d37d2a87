"""Which inferences a rank computes. Inference i is row i % rows of iteration i // rows."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

from mpiinfer.rows.arrays import Ranges

MAX_INFERENCES = 2**63 - 1


@dataclass(frozen=True)
class Share:
    start: int
    count: int
    rows: int  # in the whole input

    @property
    def first_row(self) -> int:
        return self.start % self.rows

    @property
    def distinct_rows(self) -> int:
        return min(self.count, self.rows)

    @property
    def row_ranges(self) -> Ranges:
        """The distinct rows, in the order that the share meets them."""
        stop = self.first_row + self.distinct_rows
        ranges = [(self.first_row, min(stop, self.rows)), (0, stop - self.rows)]
        return [(start, stop) for start, stop in ranges if start < stop]

    @property
    def reported_rows(self) -> int:
        """How many of its rows are in the first iteration, which the results file holds."""
        return max(0, min(self.count, self.rows - self.start))


def even_shares(ranks: int, rows: int, iterations: int) -> list[Share]:
    each, extra = divmod(rows * iterations, ranks)
    return [
        Share(rank * each + min(rank, extra), each + (rank < extra), rows) for rank in range(ranks)
    ]


def share_of(
    ranges: Ranges, rank: int, ranks: int, better_cut: Callable[[int, int], int]
) -> Ranges:
    """A rank's part of these rows. `better_cut` may delay a cut, given the share's size."""
    before = [0, *accumulate(stop - start for start, stop in ranges)]
    shares = even_shares(ranks, before[-1], 1)

    def first_row(rank: int) -> int:
        if rank == ranks or not shares[rank].count:
            return MAX_INFERENCES  # past every row
        index = bisect_right(before, shares[rank].start) - 1
        row = ranges[index][0] + shares[rank].start - before[index]
        return better_cut(row, shares[rank].count) if rank else row

    low, high = first_row(rank), first_row(rank + 1)
    parts = ((max(start, low), min(stop, high)) for start, stop in ranges)
    return [(start, stop) for start, stop in parts if start < stop]
