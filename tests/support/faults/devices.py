"""Faults: wrong answers and failing devices."""

import atexit
import signal
import threading
import time
from unittest.mock import patch

from tests.support.faults.patching import (
    RANK,
    around,
    call,
    replace_attribute,
    signal_file,
    wait_for_file,
)
from tests.support.faults.sizes import small_pieces


def flip_an_untimed_bit(rank):
    from mpiinfer.backends.base import Backend

    @around(Backend, "upload_and_predict")
    def _(upload_and_predict, backend, rows, wanted, out, check):
        answer = upload_and_predict(backend, rows, wanted, out, check)
        out.view("u4")[-1, 0] ^= rank == RANK
        return answer


def differ_on_rank_1_in_a_sampled_job():
    from mpiinfer.job import agreement

    replace_attribute(agreement, "_SEGMENTS_PER_RANK", 1)
    around(agreement, "_digest")(lambda digest, *arguments: digest(*arguments) ^ (RANK == 1))


def flip_a_scored_bit(rows):
    """In the chunks that start at these rows, once the root has written a piece of its own."""
    from mpiinfer.job.score import Scorer
    from mpiinfer.resume.output import ResumableOutput

    small_pieces()

    @around(ResumableOutput, "add")
    def _(add, output, piece, payload):
        add(output, piece, payload)
        if piece.start == 0:
            signal_file("written").touch()

    @around(Scorer, "_submit")
    def _(submit, scorer, chunk):
        pending = submit(scorer, chunk)
        if chunk.first in rows:
            wait_for_file(signal_file("written"))
            pending.batch.results.view("u4")[1, 0] ^= 1
        return pending


def hide_a_mismatch_until_the_root_fails(rows, is_interrupted):
    """Rank 1 has posted its mismatch, but the root sees posts only once it is failing itself."""
    from mpiinfer.errors import Mismatch
    from mpiinfer.job.sink import RootSink, Sink
    from mpiinfer.mpi.world import World

    flip_a_scored_bit(rows)
    is_failing = threading.Event()
    around(World, "has_post")(lambda has_post, world: is_failing.is_set() and has_post(world))

    @around(World, "post")
    def _(post, world, value):
        post(world, value)
        if isinstance(value, Mismatch):
            signal_file("posted").touch()

    @around(RootSink, "_salvage")
    def _(salvage, *arguments):
        wait_for_file(signal_file("posted"))
        is_failing.set()
        salvage(*arguments)

    if is_interrupted:  # once the root has written all its own rows
        replace_attribute(Sink, "_pause", lambda *_: signal.raise_signal(signal.SIGINT))


def run_out_of_gpu_memory(rank):
    import cupy

    from mpiinfer.backends.cuda.backend import CudaBackend

    def refuse(*_, **__):
        raise MemoryError("Out of memory allocating 1,024 bytes")

    @around(CudaBackend, "upload_and_predict")
    def _(upload_and_predict, *arguments):
        if rank == RANK:
            replace_attribute(cupy, "empty", refuse)
        return upload_and_predict(*arguments)


def hold_each_wait_until_more_is_queued(launches):
    """A stream of chunks of 20 rows then ends only if it never lets the stand-in GPU run dry."""
    import cupy
    import simulated

    from mpiinfer.job.score import Scorer

    small_pieces()
    queued, threads, own = threading.Condition(), [], threading.local()
    launch, wait = cupy.RawKernel.__call__, cupy.cuda.Event.synchronize

    def counted_launch(*arguments, **options):
        launch(*arguments, **options)
        with queued:
            threads.append(threading.current_thread())
            own.number = len(threads)
            queued.notify_all()

    def held_wait(event):
        with queued:
            is_fed = queued.wait_for(lambda: len(threads) >= min(own.number + 1, launches), 10)
        assert is_fed, "the GPU ran dry"
        wait(event)

    @around(Scorer, "batches")
    def _(batches, *arguments):
        simulated.journal.clear()
        with (
            patch.object(cupy.RawKernel, "__call__", counted_launch),
            patch.object(cupy.cuda.Event, "synchronize", held_wait),
        ):
            yield from batches(*arguments)
        events = sorted({event for event, _ in simulated.journal})
        atexit.register(print, f"{len(threads)} launches, {len(set(threads))} threads, {events}")


def hold_until_relieved(rank, then=None, *arguments):
    """That rank's second chunk waits until the rank has given rows away."""
    from mpiinfer.job import handover
    from mpiinfer.job.score import Scorer

    call(then or "sizes.small_pieces", *arguments)
    replace_attribute(handover, "LEAST_SECONDS", 0 if rank == RANK else float("inf"))
    has_given, chunks = threading.Event(), []
    replace_attribute(handover.Backlog, "seconds_a_row", lambda _: 4 if rank == RANK else 1)

    @around(handover.Backlog, "give_away")
    def _(give_away, *given):
        ranges = give_away(*given)
        has_given.set()
        return ranges

    @around(Scorer, "_submit")
    def _(submit, scorer, chunk):
        chunks.append(chunk)
        assert rank != RANK or len(chunks) != 2 or has_given.wait(60)
        return submit(scorer, chunk)


def slow_down_rank_1(factor):
    """Its CPU takes that many times as long, and sleeps for the difference."""
    from mpiinfer.backends.cpu import CpuBackend

    @around(CpuBackend, "predict")
    def _(predict, *arguments):
        stats = predict(*arguments)
        time.sleep(RANK * (factor - 1) * stats.compute)
        return stats
