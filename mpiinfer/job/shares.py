"""Which inferences a rank computes. Inference i is row i % rows of iteration i // rows."""

from dataclasses import dataclass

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
    def row_ranges(self) -> list[tuple[int, int]]:
        """The distinct rows, in the order that the share meets them."""
        stop = self.first_row + self.distinct_rows
        ranges = [(self.first_row, min(stop, self.rows)), (0, stop - self.rows)]
        return [(start, stop) for start, stop in ranges if start < stop]

    @property
    def reported_rows(self) -> int:
        """The results file is the first iteration. This many of the share's rows are in it."""
        return max(0, min(self.count, self.rows - self.start))

    @property
    def iterations(self) -> int | float:
        whole, rest = divmod(self.count, self.rows)
        return self.count / self.rows if rest else whole


def even_shares(ranks: int, rows: int, iterations: int) -> list[Share]:
    each, extra = divmod(rows * iterations, ranks)
    return [
        Share(rank * each + min(rank, extra), each + (rank < extra), rows) for rank in range(ranks)
    ]
