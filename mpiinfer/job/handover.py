"""In a scoring job, a rank that has finished takes over the end of a slower rank's rows.

It tells the root that it is `Idle`. The root sends an `Ask` to the rank with most rows left, which
answers with an `Offer`, and the root passes that on as a `Grant`. A rank that offers nothing is not
asked again, so equal ranks exchange at most four messages each.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from mpiinfer.rows.arrays import Ranges, rows_in

LEAST_SECONDS = 0.04  # a handover must save, to repay its messages and a restart of the reader


class Pace(NamedTuple):
    """A rank's seconds for one row."""

    whole: float
    reading: float


class Idle(NamedTuple):
    rank: int
    pace: Pace | None  # None if it has computed nothing


class Ask(NamedTuple):
    pace: Pace  # of the idle rank


class Offer(NamedTuple):
    rank: int
    ranges: Ranges


class Grant(NamedTuple):
    ranges: Ranges  # none: the rank is done


class Backlog:
    """A rank's rows. Its computing thread claims them from the front, and the end may be given."""

    def __init__(self, block_start: Callable[[int], int], unit: int = 1) -> None:
        """To reach a row, a reader decodes from its `block_start`. Cuts are multiples of `unit`."""
        self._block_start, self._unit = block_start, unit
        self._lock = threading.Lock()
        self._earlier: Ranges = []
        self._ranges: Ranges = []
        self._next = 0  # all rows before it are claimed
        self._began, self._chunk_rows = time.perf_counter(), 1
        self.claimed_rows = self.given_rows = 0

    def begin(self, ranges: Ranges, chunk_rows: int) -> None:
        with self._lock:
            self._earlier += self._ranges
            self._ranges, self._next, self._chunk_rows = ranges, 0, chunk_rows

    @property
    def ranges(self) -> Ranges:
        """All that this rank has computed, or still has to."""
        return self._earlier + self._ranges

    def claim(self, start: int, count: int) -> int:
        """How many of these adjoining rows are still this rank's."""
        with self._lock:
            count = max(0, min(count, self._ranges[-1][1] - start if self._ranges else 0))
            self._next, self.claimed_rows = start + count, self.claimed_rows + count
            return count

    def seconds_a_row(self) -> float:
        return (time.perf_counter() - self._began) / (self.claimed_rows or self._chunk_rows)

    def give_away(self, other: Pace) -> Ranges:
        """As many rows as let both ranks finish together, if that is worth it."""
        with self._lock:
            left, own = _from(self._ranges, self._next), self.seconds_a_row()
            total, skipping = rows_in(left), 0.0
            for _ in range(3):  # the cost of reaching the cut depends on where that is
                count = min(total, int((total * own - skipping) / (own + other.whole)))
                if total <= self._chunk_rows or count * own < LEAST_SECONDS or count < 1:
                    return []
                cut = _row_at(left, total - count)
                skipping = (cut - self._block_start(cut)) * other.reading
            cut += -cut % self._unit
            given = _from(left, cut)
            self._ranges = [(start, min(stop, cut)) for start, stop in self._ranges if start < cut]
            self.given_rows += rows_in(given)
            return given


def _from(ranges: Ranges, row: int) -> Ranges:
    return [(max(start, row), stop) for start, stop in ranges if stop > row]


def _row_at(ranges: Ranges, index: int) -> int:
    for start, stop in ranges:
        if index < stop - start:
            break
        index -= stop - start
    return start + index


class Dispatcher:
    """The root's part. It pairs idle ranks with busy ones, and knows only their counts of rows."""

    def __init__(self, rows_by_rank: list[int], send: Callable[[int, Ask | Grant], None]) -> None:
        self._left, self._send = rows_by_rank, send
        self._worth_asking = set(range(len(rows_by_rank)))
        self._idle: deque[tuple[int, Pace]] = deque()
        self._asked: dict[int, tuple[int, Pace]] = {}  # and on whose behalf
        self._finished: list[int] = []
        self.unreleased = len(rows_by_rank)

    def note_progress(self, rank: int, rows: int) -> None:
        self._left[rank] -= rows

    def handle(self, message: Idle | Offer) -> None:
        if isinstance(message, Idle):
            self._worth_asking.discard(message.rank)
            self._left[message.rank] = 0
            if message.pace:
                self._idle.append((message.rank, message.pace))
            else:
                self._finished.append(message.rank)
        elif rows := rows_in(message.ranges):
            taker, _ = self._asked.pop(message.rank)
            self._left[message.rank] -= rows
            self._left[taker] = rows
            self._worth_asking.add(taker)
            self._send(taker, Grant(message.ranges))
        else:
            self._idle.append(self._asked.pop(message.rank))
            self._worth_asking.discard(message.rank)
        self._dispatch()

    def _dispatch(self) -> None:
        while self._idle and (free := self._worth_asking - self._asked.keys()):
            busiest = max(free, key=self._left.__getitem__)
            self._asked[busiest] = self._idle.popleft()
            self._send(busiest, Ask(self._asked[busiest][1]))
        if not self._asked:  # or an answer may yet bring work, or find its rank gone
            for rank in (*self._finished, *(rank for rank, _ in self._idle)):
                self._send(rank, Grant([]))
                self.unreleased -= 1
            self._idle.clear()
            self._finished.clear()
