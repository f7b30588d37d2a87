"""fp16x3 must stay within fp32's tolerance, and not by redoing its rows in fp32."""

from dataclasses import replace

import numpy as np
import pytest

import mpiinfer
from mpiinfer.backends.cuda import tensor_plan
from mpiinfer.backends.cuda.plan import Shape
from mpiinfer.backends.startup_check import startup_check
from mpiinfer.model.network import Network, reference_buffers
from mpiinfer.model.steps import Activate, Dense, Pick
from tests.support.backends import assert_near_float64, compute, cuda_backend, redone
from tests.support.graphs import assert_close, every_step_network, random_graph
from tests.support.networks import assert_right, network_of, random_network, random_rows

pytestmark = pytest.mark.gpu

SMALL = random_network((33, 20, 3))


def split_backend(network, shape=None):
    return cuda_backend(network, "fp16x3", shape)


def test_every_function_and_every_step():
    network, rows = every_step_network(), random_rows(200, 5)
    backend, exact = split_backend(network), reference_buffers(network, rows)[-1]
    assert redone(backend, rows) == 0
    # A value next to a tie of to_float16 may go either way, in fp32 too.
    errors = np.quantile(np.abs(compute(backend, rows, "scores") - exact), 0.98, axis=0)
    assert (errors <= 2e-5 * np.abs(exact).max(axis=0)).all()


@pytest.mark.parametrize("function", ["tanh", "sin", "elu"])
def test_functions_keep_their_digits_where_all_outputs_are_small(function):
    steps = (
        Dense(0, np.eye(8, dtype="f4"), np.zeros(8, "f4")),
        Activate(1, 8, function, (1.0, 0.0)),
    )
    assert_near_float64(split_backend(Network(8, steps, ())), random_rows(64, 8) / 200)


@pytest.mark.seeds(on_a_gpu=20, on_the_shim=2)
def test_random_graphs(seed):
    graph = random_graph(seed, size=12, widest=(20, 5)[seed % 2])
    graph.gives(*graph.outputs, graph.dense("x", graph.shape[1], 2))
    backend = split_backend(graph.network())
    assert_near_float64(backend, graph.rows(270))
    startup_check(backend)


@pytest.mark.parametrize("weight_size", [1e-3, 100])
def test_small_and_large_values_keep_their_low_halves(weight_size):
    """Unscaled, the low half of anything below 2^-3 would be subnormal."""
    weight = random_rows(9, 40, seed=1) * np.float32(weight_size / 2)
    backend = split_backend(Network(40, (Dense(0, weight, np.zeros(9, "f4")),), ()))
    for size in (4e-4, 1e-2, 1e4):
        rows = random_rows(64, 40) * np.float32(size)
        assert redone(backend, rows) == 0
        assert_close(compute(backend, rows, "scores"), rows.astype(float) @ weight.T, 2e-6)


@pytest.mark.exhaustive
def test_the_longest_sum_of_one_sign_stays_within_tolerance():
    """Tensor cores cut each sum short, so here their errors all add up."""
    inputs = tensor_plan.MAX_SPLIT_INPUTS
    layer = Dense(0, np.abs(random_rows(8, inputs, seed=1)), np.zeros(8, "f4"))
    assert_near_float64(split_backend(Network(inputs, (layer,), ())), abs(random_rows(32, inputs)))


def test_a_large_bias_costs_no_digits():
    layer = Dense(0, random_rows(8, 512, seed=1) / 22, np.full(8, 260, "f4"))
    network, rows = Network(512, (layer,), ()), random_rows(32, 512)
    exact = reference_buffers(network, rows)[-1]
    assert_close(compute(split_backend(network), rows, "scores"), exact, 3e-7)


def test_inputs_that_the_tile_holds_whole():
    layer = replace(SMALL.steps[0], activation="gelu")
    both = Pick((0, 1), np.arange(2), np.array([32, 19]))
    assert_near_float64(split_backend(Network(33, (layer, both), ())), random_rows(40, 33))


@pytest.mark.parametrize("shape", [None, Shape(64, 32, 1)], ids=["32 a warp", "16 a warp"])
def test_rows_beyond_fp16_are_redone_and_any_row_has_the_same_bits_anywhere(shape):
    unbiased = network_of(*((step.weight, 0 * step.bias) for step in SMALL.steps[:2]))
    backend, rows = split_backend(unbiased, shape), random_rows(300, 33)
    rows[::50, 32] = 7e4
    rows[7::50] *= 1e-9
    whole = compute(backend, rows, "scores")
    assert redone(backend, rows) == 12
    assert_right(unbiased, rows, scores=whole, labels=compute(backend, rows, "labels"))
    for count in (1, 31, 33):
        assert compute(backend, rows[-count:], "scores").tobytes() == whole[-count:].tobytes()


def test_the_startup_check_catches_lost_low_halves(monkeypatch):
    startup_check(split_backend(SMALL))
    pack = tensor_plan.pack_dense

    def pack_rounded(step, *rest):
        return pack(replace(step, weight=step.weight.astype("f2").astype("f4")), *rest)

    monkeypatch.setattr(tensor_plan, "pack_dense", pack_rounded)
    with pytest.raises(mpiinfer.DeviceError, match="differ from the float64 reference"):
        startup_check(split_backend(SMALL))
