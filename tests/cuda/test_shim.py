"""The fused kernels under each order of threads and each card's plan, and proof that the shim
catches the faults that it is there for.
"""

import re

import numpy as np
import pytest

from mpiinfer.backends.cuda import launchers, source
from mpiinfer.backends.cuda.backend import CudaBackend
from mpiinfer.backends.cuda.source import read_source
from mpiinfer.devices.discovery import discover_gpus
from mpiinfer.rows.block import Rows
from tests.support.backends import assert_near_float64, compute, cuda_backend
from tests.support.graphs import Graph, assert_close
from tests.support.networks import CONTEST_WIDTHS, assert_right, random_network, random_rows

pytestmark = pytest.mark.exhaustive

ORDERS = ("forward", "reverse", "shuffled")
SOURCE = read_source("fused.cu")
SAFEGUARDS = list(re.finditer(r"(?:__syncthreads|finish_copies)\(\);(?=  // (.*))", SOURCE))


def check_scores(widths):
    """Five tiles on at most three blocks: one barrier matters only from a block's second tile."""
    network = random_network(widths)
    backend = CudaBackend(network, discover_gpus().gpus[0])
    assert backend.full_load <= 384
    rows = random_rows(530, widths[0])
    scores = backend.scores.empty(len(rows))
    backend.run_resident(backend.upload(Rows.of(rows)), 0, len(rows), backend.scores, scores)
    assert_right(network, rows, scores=scores)
    return backend.kernel


@pytest.mark.parametrize("order", ORDERS)
def test_any_order_of_threads(machine, order):
    machine(order=order)
    check_scores(CONTEST_WIDTHS)


@pytest.mark.parametrize(
    ("kib", "widths", "kernel"),
    [(48, (40, 98, 9), "fused"), (64, CONTEST_WIDTHS, "fused"), (64, (40, 512, 9), "cuBLAS")],
)
def test_gpus_with_little_shared_memory(machine, kib, widths, kernel):
    machine(cards=[{"shared_per_block": kib * 1024}])
    assert check_scores(widths).startswith(kernel)


def test_every_barrier_and_wait_is_tried_below():
    assert len(SAFEGUARDS) == len(re.findall("__syncthreads|finish_copies\\(\\);", SOURCE)) == 9


def check_a_graph():
    """It holds its rows whole, takes two kinds of step, and has a layer that labels skip."""
    g = Graph(9)
    logits = g.Softmax(g.dense(g.Tanh("x"), 9, 20))
    g.gives(g.ArgMax(logits, axis=1), g.Log(g.Sub(g.MatMul(logits, np.eye(20, 3)), 0.02)))
    backend, rows = CudaBackend(g.network(), discover_gpus().gpus[0]), g.rows(900)
    exact = g.answers(rows)
    is_valid = np.isfinite(exact).all(axis=1)
    scores = compute(backend, rows, "scores")
    assert (np.isnan(scores).all(axis=1) != is_valid).all(), "scores are off"
    assert_close(np.exp(scores[is_valid]), np.exp(exact[is_valid, 1:]))
    assert compute(backend, rows, "labels").tolist() == exact[:, 0].tolist(), "labels are off"


@pytest.mark.parametrize("order", ORDERS)
def test_the_graph_is_right_with_all_of_them_in_place(machine, order):
    machine(order=order)
    check_a_graph()


@pytest.mark.parametrize("safeguard", SAFEGUARDS, ids=lambda match: match[1][:24])
def test_a_removed_barrier_or_wait_is_caught(machine, monkeypatch, safeguard):
    def check_every_order():
        for order in ORDERS:
            machine(order=order)
            check_a_graph()

    without = SOURCE[: safeguard.start()] + SOURCE[safeguard.end() :]
    monkeypatch.setattr(source, "read_source", lambda name: without)
    with pytest.raises((AssertionError, RuntimeError), match=r"are off|checksum|copies under way"):
        check_every_order()


TENSOR_SOURCE = read_source("tensor/tensor.cu")
# The shim's shuffles order memory too, as a card's do not. So it cannot miss the one left out here.
TENSOR_SAFEGUARDS = list(
    re.finditer(r"(?:__sync\w+|finish_copies)\(\);(?=  // (?!the row before)(.*))", TENSOR_SOURCE)
)


def check_tensor_cores():
    backend, rows = cuda_backend(random_network((33, 20, 3)), "fp16"), random_rows(1100, 33)
    assert_near_float64(backend, rows)
    staged = np.empty((200, 3), np.float32)
    backend.predict(Rows.of(rows[:200]), backend.scores, staged)
    assert staged.tobytes() == compute(backend, rows[:200], "scores").tobytes(), "bits are off"
    tiny = rows[:40] * np.float32(1e-6)
    assert_right(backend.network, tiny, scores=compute(backend, tiny, "scores"))
    huge = rows[:40] * np.float32(1e5)
    assert_right(backend.network, huge, labels=compute(backend, huge, "labels"))


@pytest.mark.parametrize("order", ORDERS)
def test_the_tensor_kernel_in_any_order_of_threads(machine, order):
    assert (
        len(TENSOR_SAFEGUARDS) == len(re.findall(r"__sync|finish_copies\(\);", TENSOR_SOURCE)) - 1
    )
    machine(order=order)
    check_tensor_cores()


@pytest.mark.parametrize("safeguard", TENSOR_SAFEGUARDS, ids=lambda match: match[1][:24])
def test_a_barrier_removed_from_the_tensor_kernel_is_caught(machine, monkeypatch, safeguard):
    without = TENSOR_SOURCE[: safeguard.start()] + TENSOR_SOURCE[safeguard.end() :]
    monkeypatch.setattr(source, "read_source", lambda name: without)
    with pytest.raises(
        (AssertionError, RuntimeError), match=r"are off|redone|copies under|min\(|>="
    ):
        check_tensor_cores()


def test_a_lane_that_misses_a_shuffle_is_caught(monkeypatch):
    early = TENSOR_SOURCE.replace(
        "  constexpr int OUTPUTS", "if (lane() == 9) return; constexpr int OUTPUTS"
    )
    monkeypatch.setattr(source, "read_source", lambda name: early)
    with pytest.raises(RuntimeError, match="threads part ways"):
        check_tensor_cores()


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda work: work._replace(first=np.int32(0)), "wrong argument type: int32"),
        (lambda work: work._replace(store=1), "untyped argument 1"),
        (lambda work: work._replace(checksums=work.results), r"wrong argument type: float32\[\]"),
        (lambda work: work._replace(inferences=work.inferences + 1), "heap-buffer-overflow"),
    ],
)
def test_a_wrong_argument_is_caught(monkeypatch, spoil, complaint):
    launch = launchers.FusedLauncher.launch
    monkeypatch.setattr(
        launchers.FusedLauncher, "launch", lambda self, rows, work: launch(self, rows, spoil(work))
    )
    with pytest.raises((RuntimeError, AssertionError), match=complaint):
        check_scores((70, 9, 3))
