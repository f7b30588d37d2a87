"""Rows from the host. The stand-in's streams do their work as late as CUDA allows."""

import gc
import sys
import threading
import weakref

import numpy as np
import pytest

from mpiinfer.backends.cuda import feed
from mpiinfer.rows.arrays import LABELS
from mpiinfer.rows.block import Rows
from tests.support.backends import compute, cuda_backend, pinned_copy
from tests.support.networks import random_network, random_rows

pytestmark = pytest.mark.gpu

NETWORK, ROWS = random_network((33, 20, 3)), np.round(random_rows(290, 33) * 3)


@pytest.fixture(autouse=True)
def _chunks_of_20_rows(monkeypatch):
    monkeypatch.setattr(feed, "CHUNK_BYTES", 20 * 33 * 4)


def streamed(backend, rows):
    scores = np.empty((len(rows), 3), np.float32)
    backend.predict(Rows.of(rows), backend.scores, scores)
    return scores


@pytest.mark.parametrize(
    "form",
    [
        lambda rows: rows,
        lambda rows: rows.astype(">f8", order="F"),
        lambda rows: rows.astype(np.int8).reshape(-1, 3, 11),
        lambda rows: rows.astype(np.float16, order="F"),
        lambda rows: pinned_copy(rows.astype(np.float16)),
        lambda rows: pinned_copy(rows.reshape(-1, 3, 11)),
        lambda rows: pinned_copy(np.repeat(rows, 2, axis=0))[::2],
    ],
    ids=["plain", "big-endian columns", "int8 images", "f2", "pinned f2", "pinned", "pinned gaps"],
)
def test_more_chunks_than_buffers_give_the_bits_of_held_rows(form):
    backend = cuda_backend(NETWORK)
    assert streamed(backend, form(ROWS)).tobytes() == compute(backend, ROWS, "scores").tobytes()


def test_cublas_gets_whole_batches():
    backend, rows = cuda_backend(random_network((7, 1100, 3))), random_rows(600, 7)
    assert backend._request_rows(backend.scores) == backend.full_load
    assert streamed(backend, rows).tobytes() == compute(backend, rows, "scores").tobytes()


def test_pinned_rows_are_not_copied_on_the_host(monkeypatch):
    import cupyx

    backend, rows, shapes, allocate = (
        cuda_backend(NETWORK),
        pinned_copy(ROWS[:30]),
        [],
        cupyx.empty_pinned,
    )
    monkeypatch.setattr(cupyx, "empty_pinned", lambda *a: shapes.append(a[0]) or allocate(*a))
    streamed(backend, rows)
    assert sorted(shapes) == [(10, 3), (20, 3)]


@pytest.mark.parametrize("dtype", [np.uint8, np.float16])
def test_short_rows_cross_the_bus_in_their_own_type(monkeypatch, standin, dtype):
    import cupy

    backend, rows, types, send = cuda_backend(NETWORK), np.abs(ROWS[:50]), set(), cupy.ndarray.set
    expected = streamed(backend, rows)
    monkeypatch.setattr(cupy.ndarray, "set", lambda *a: types.add(a[1].dtype) or send(*a))
    assert streamed(backend, rows.astype(dtype)).tobytes() == expected.tobytes()
    assert types == {np.dtype(dtype)}


def test_rows_stay_on_the_gpu_and_the_streams_are_timed():
    backend, labels = cuda_backend(NETWORK, "fp16"), np.empty(90, np.int32)
    held, busy = backend.upload_and_predict(Rows.of(ROWS[:90]), LABELS, labels, lambda: None)
    assert held.rows.get().tobytes() == ROWS[:90].tobytes()
    assert (
        held.rounded.get().tobytes() == backend.upload(Rows.of(ROWS[:90])).rounded.get().tobytes()
    )
    assert labels.tolist() == compute(backend, ROWS[:90], "labels").tolist()
    assert min(busy.copy_in, busy.compute, busy.copy_out) > 0


def test_a_job_can_stop_between_chunks_and_the_engine_still_works():
    def stop():
        raise KeyboardInterrupt

    backend = cuda_backend(NETWORK)
    with pytest.raises(KeyboardInterrupt):
        backend.upload_and_predict(Rows.of(ROWS), LABELS, np.empty(len(ROWS), np.int32), stop)
    assert streamed(backend, ROWS[:5]).tobytes() == compute(backend, ROWS[:5], "scores").tobytes()


@pytest.mark.skipif((3, 12) <= sys.version_info < (3, 12, 3), reason="CPython's gh-113964")
def test_a_thread_may_go_on_after_the_main_one_has_ended(job, standin):
    script = """
import threading, unittest.mock, numpy, mpiinfer, mpiinfer.backends.cuda.feed as feed
from tests.support.networks import random_network
unittest.mock.patch.object(feed, "CHUNK_BYTES", 20 * 33 * 4).start()
engine = mpiinfer.Engine(random_network((33, 20, 3)), "gpu")
def late():
    threading.main_thread().join()
    print(len(engine.classify(numpy.ones((50, 33)))))
threading.Thread(target=late).start()
"""
    assert job.run(program=("-c", script), gpus="stand-in") == "50\n"


def test_the_copying_threads_share_one_cublas_handle(standin):
    """One of each thread's own would be made in the timed pass, and destroyed during the exit."""
    standin.journal.clear()
    streamed(cuda_backend(random_network((33, 1100, 3))), np.tile(ROWS, (5, 1)))
    assert [event for event, _ in standin.journal].count("cuBLAS handle") == 1


def test_an_error_in_a_copying_thread_reaches_the_caller():
    rows = ROWS.astype(object)
    rows[-1, 0] = "many"
    with pytest.raises(ValueError, match="many"):
        streamed(cuda_backend(NETWORK), rows)


def test_later_chunks_are_queued_while_the_first_is_waited_for(standin, monkeypatch):
    import cupy

    backend, wait = cuda_backend(NETWORK), cupy.cuda.Event.synchronize
    three_under_way = threading.Barrier(3, timeout=30)
    monkeypatch.setattr(cupy.cuda.Event, "synchronize", lambda e: (three_under_way.wait(), wait(e)))
    gc.collect()  # an earlier test's backend waits for the card as it goes
    standin.journal.clear()
    streamed(backend, ROWS[:60])
    assert [event for event, _ in standin.journal] == ["launch"] * 3 + ["sleep"] * 3


def test_a_timed_pass_sleeps_while_the_gpu_works(standin):
    backend = cuda_backend(NETWORK)
    held = backend.upload(Rows.of(ROWS))
    gc.collect()
    standin.journal.clear()
    backend.run_resident(held, 0, 5, LABELS, None)
    assert [event for event, _ in standin.journal[:2]] == ["launch", "sleep"]


def test_the_threads_serve_every_call_hold_no_rows_and_end_with_the_backend():
    backend, before = cuda_backend(NETWORK), set(threading.enumerate())
    streamed(backend, ROWS)
    threads, rows = set(threading.enumerate()) - before, ROWS.copy()
    streamed(backend, rows)
    assert set(threading.enumerate()) - before == threads != set()
    is_freed = threading.Event()
    weakref.finalize(rows, is_freed.set)
    del rows, backend
    assert is_freed.wait(30)
    for thread in threads:
        thread.join(30)
        assert not thread.is_alive()


def test_each_call_counts_its_own_redone_rows():
    backend, rows = cuda_backend(NETWORK, "fp16"), ROWS[:70].copy()
    rows[[3, 25, 69]] *= 1e5
    counts = (
        backend.predict(Rows.of(rows[:n]), LABELS, np.empty(n, "i4")).redone for n in (70, 30, 2)
    )
    assert list(counts) == [3, 2, 0]


@pytest.mark.parametrize("stream", [1, 2], ids=["computing", "outward"])
def test_a_missing_wait_between_streams_is_caught(standin, stream):
    backend = cuda_backend(NETWORK)
    backend._feed._streams[stream].wait_event = lambda event: None
    with pytest.raises(AssertionError, match="NotReady"):
        streamed(backend, ROWS[:30])
