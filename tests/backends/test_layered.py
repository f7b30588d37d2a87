"""fp16 and bf16 through cuBLAS, for networks that the tensor-core kernel cannot hold."""

from dataclasses import replace

import numpy as np
import pytest

from mpiinfer.backends.cuda import LAYERED, tensor_plan
from mpiinfer.backends.startup_check import startup_check
from mpiinfer.model.network import Network, reference_buffers
from tests.support.backends import (
    TYPES,
    assert_near_float64,
    compute,
    cuda_backend,
    redone,
    spoil_rows_and_check,
)
from tests.support.graphs import Graph, assert_close, every_step_network, random_graph
from tests.support.networks import (
    assert_right,
    network_of,
    overflow_behind_relu,
    random_network,
    random_rows,
)

pytestmark = pytest.mark.gpu

SMALL = random_network((33, 20, 3))
UNBIASED = network_of(*((step.weight, 0 * step.bias) for step in SMALL.steps[:2]))
each_precision = pytest.mark.parametrize("precision", ["fp16", "bf16"])


@pytest.fixture
def layered(monkeypatch):
    """For small networks too, which the shim runs sooner."""
    monkeypatch.setattr(tensor_plan, "MAX_STEPS", 0)

    def backend(network, precision="fp16"):
        made = cuda_backend(network, precision)
        assert (made.kernel, made.precision) == (LAYERED, precision)
        return made

    return backend


@each_precision
def test_a_wide_network_takes_this_way_by_itself(precision):
    backend = cuda_backend(random_network((33, 1100, 3)), precision)
    assert backend.kernel == LAYERED
    assert_near_float64(backend, random_rows(50, 33))


@each_precision
def test_operands_are_rounded_to_nearest_and_sums_are_fp32(layered, precision):
    layer, rows = random_network((33, 11)).steps[0], random_rows(70, 33)
    x, weight = (each.astype(TYPES[precision]).astype(float) for each in (rows, layer.weight))
    backend = layered(Network(33, (layer,), ()), precision)
    assert_close(compute(backend, rows, "scores"), x @ weight.T + layer.bias, 3e-6)


@pytest.mark.seeds(on_a_gpu=20, on_the_shim=2)
def test_random_graphs(layered, seed):
    graph = random_graph(seed, size=12, widest=(20, 5)[seed % 2])
    graph.gives(*graph.outputs, graph.dense("x", graph.shape[1], 2))
    assert_near_float64(layered(graph.network()), graph.rows(70))


def test_every_step_is_redone_in_fp32(layered, monkeypatch):
    monkeypatch.setattr("mpiinfer.backends.cuda.layered.needs_tiny_operands", lambda step: True)
    network, rows = every_step_network(), np.zeros((3, 5), np.float32)
    rows[:, 0] = 1e-6, -2e-6, 3e-7
    backend = layered(network)
    assert redone(backend, rows) == 3
    assert_close(compute(backend, rows, "scores"), reference_buffers(network, rows)[-1])


def test_rows_beyond_fp16_are_redone_in_any_batch_and_place(layered):
    backend = layered(UNBIASED)
    rows = random_rows(backend.full_load + 70, 33)
    odd = [0, 1, 31, 40, backend.full_load - 1, -1]
    rows[odd[:2]] *= 1e-9
    rows[odd[2:4], 32] = -7e4
    rows[odd[4:]] = 6e4 * np.sign(UNBIASED.steps[0].weight[5])  # only a hidden value overflows
    rows[9] = 0
    assert redone(backend, rows) == 6
    scores, labels = (compute(backend, rows, emit) for emit in ("scores", "labels"))
    assert_right(UNBIASED, rows[odd], scores=scores[odd])
    assert (labels[odd] == reference_buffers(UNBIASED, rows[odd])[-2].argmax(axis=1)).all()
    assert compute(backend, rows[-5:], "scores").tobytes() == scores[-5:].tobytes()


def test_hidden_values_that_are_too_small_are_redone(layered):
    first, second = (replace(s, bias=0 * s.bias) for s in SMALL.steps[:2])
    network = Network(33, (replace(first, weight=first.weight / 500), second), ())
    backend, rows = layered(network), random_rows(4, 33) / 100
    assert redone(backend, rows) == 4
    assert_close(compute(backend, rows, "scores"), reference_buffers(network, rows)[-1])


def test_relu_does_not_hide_an_overflow(layered):
    network, rows = overflow_behind_relu()
    backend = layered(network)
    assert compute(backend, rows, "labels").tolist() == [1, 0]


def test_scaling_that_was_folded_into_the_weights_may_be_far_outside_fp16(layered):
    ins, g = np.array([1e-9, 1e-5, 1, 1e5, 1e9]), Graph(5)
    network = g.gives(g.dense(g.Tanh(g.dense(g.Div("x", ins), 5, 9)), 9, 3)).network()
    assert_near_float64(layered(network), (g.rows(50) * ins).astype(np.float32))


@each_precision
def test_a_row_that_is_not_finite_gets_no_answer_and_harms_no_other(layered, precision):
    backend, rows = layered(SMALL, precision), random_rows(40, 33)
    spoil_rows_and_check(backend, rows)
    assert redone(backend, rows) == 0
    startup_check(backend)


@pytest.mark.parametrize("order", ["reverse", "shuffled"])
def test_redoing_is_right_in_any_order_of_threads(layered, standin, machine, order):
    machine(order=order)
    backend, rows = layered(UNBIASED), random_rows(256, 33)
    rows[[3, 250], 0] = 1e5
    assert redone(backend, rows) == 2
    assert_right(UNBIASED, rows[[3, 250]], scores=compute(backend, rows, "scores")[[3, 250]])
