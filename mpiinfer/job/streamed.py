"""A job of one iteration. Rows pass through in chunks, so its memory does not grow with them.

One thread reads and one computes. The main one writes, and is the only one that talks to MPI.
"""

import time
from collections.abc import Generator
from contextlib import suppress

from mpiinfer.data.shard import Chunk
from mpiinfer.errors import OutputError
from mpiinfer.job.attempt import Attempt
from mpiinfer.job.pipeline import Stage
from mpiinfer.job.scoring import Judged, Mismatch, Scorer
from mpiinfer.job.shares import Ranges, rows_in
from mpiinfer.job.task import Outcome, Task
from mpiinfer.report.progress import Progress
from mpiinfer.stopwatch import Stopwatch

_LISTEN_SECONDS = 0.05
_LOOK_SECONDS = 0.001  # a rank that posts a payload spins until the root looks
_STOP_SECONDS = 1.0
_LAST_POSTS_A_RANK = 16


def stream(task: Task, ranges: Ranges, attempt: Attempt | None) -> Outcome:
    world, reading_clock = task.world, Stopwatch()
    scorer = Scorer(task, rows_in(ranges))
    reading = Stage(_chunks(task, ranges, reading_clock))
    computing = Stage(scorer.batches(reading))
    try:
        if attempt:
            _write_for_all(task, computing, attempt)
        while not computing.is_done:
            _deliver_own(task, computing, _LISTEN_SECONDS)
    except Mismatch as error:
        if not world.is_root:  # the root must drop this rank's pieces before it stops the job
            world.post(error)
            world.receive(0)
        raise
    finally:
        for stage in (reading, computing):
            stage.stop()
        with suppress(OutputError):  # after a failure, keep what other ranks have finished
            for _ in range(_LAST_POSTS_A_RANK * world.size if attempt else 0):
                task.delivery.collect()
        for stage in (reading, computing):
            stage.join(_STOP_SECONDS)
    for clock in (reading_clock, scorer.clock):
        for phase, seconds in clock.seconds.items():
            task.clock.seconds[phase] += seconds
    outcome = scorer.outcome
    outcome.stalled_seconds = {"read": reading.seconds_awaited, "write": computing.seconds_blocked}
    return outcome


def _deliver_own(task: Task, computing: Stage[Judged], patience: float) -> None:
    task.world.check()
    if found := computing.take(patience):
        task.delivery.put(*found)


def _write_for_all(task: Task, computing: Stage[Judged], attempt: Attempt) -> None:
    patience = _LISTEN_SECONDS
    with Progress(task.inputs.count, "rows", attempt.resumed_rows) as bar:
        while attempt.journal.rows < task.inputs.count:
            if task.delivery.collect():
                patience = _LOOK_SECONDS if task.delivery.gets_payloads else patience
                _deliver_own(task, computing, 0)
            elif computing.is_done:
                task.world.check()
                with task.clock.phase("wait"):
                    time.sleep(_LOOK_SECONDS)
            else:
                _deliver_own(task, computing, patience)
            bar.show(attempt.journal.rows)


def _chunks(
    task: Task, ranges: Ranges, clock: Stopwatch
) -> Generator[tuple[int, Chunk], None, None]:
    chunks = task.inputs.read(ranges, task.pace)
    while True:
        with clock.phase("read"):
            found = next(chunks, None)
        if found is None:
            return
        yield found
