"""Every kernel in fp64. The CUDA cases run on the shim, or on a card under --gpu."""

import math
from dataclasses import replace

import _mpiinfer_cpu
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mpiinfer
from mpiinfer.backends.cpu import CpuBackend
from mpiinfer.backends.startup_check import startup_check
from mpiinfer.model.network import Network, reference_buffers
from mpiinfer.model.steps import Activate
from mpiinfer.rows.block import Rows
from tests.support.backends import compute, scores_of, spoil_rows_and_check
from tests.support.graphs import (
    Graph,
    assert_close,
    every_step_network,
    plain_graph,
    random_graph,
    residual_graph,
)

SIZES = np.concatenate([np.geomspace(1e-300, 1e300, 601), np.linspace(0, 27, 900) ** 2])
VALUES = np.concatenate([SIZES, -SIZES, np.arange(1, 40) * math.pi / 2, [5e-324, 709.7, 710]])
# From the C library, where the reference in activations.py would lose a small result's digits.
FUNCTIONS = {
    "tanh": math.tanh,
    "sigmoid": lambda x: math.exp(min(x, 0)) / (1 + math.exp(-abs(x))),
    "gelu": lambda x: x * (math.erfc(-x / math.sqrt(2)) / 2),
    "softplus": lambda x: max(x, 0) + math.log1p(math.exp(-abs(x))),
    "elu": lambda x: x if x > 0 else math.expm1(x),
    "exp": lambda x: math.exp(x) if x < 709.78 else math.nan,
    "log": lambda x: math.log(x) if x > 0 else math.nan,
    **{name: getattr(math, name) for name in ("sin", "cos", "erf")},
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_keeps_fifteen_digits_over_the_whole_range(make_backend, name):
    network = Network(1, (Activate(0, 1, name, (1.0, 0.0)),), ("y",), precision="fp64")
    scores = scores_of(make_backend(network), VALUES[:, None])[:, 0]
    exact = np.array(list(map(FUNCTIONS[name], VALUES.tolist())))
    np.testing.assert_allclose(scores, exact, 2e-15, 2e-16 if name == "gelu" else 1e-307)


def test_every_step(make_backend):
    network = every_step_network("fp64")
    backend, rows = make_backend(network), np.random.default_rng(0).normal(size=(40, 5))
    startup_check(backend)
    exact = reference_buffers(network, rows)[-1]
    np.testing.assert_allclose(compute(backend, rows, "scores"), exact, 1e-13, 1e-14)
    spoil_rows_and_check(backend, rows)


@pytest.mark.parametrize("variant", _mpiinfer_cpu.variants())
@settings(max_examples=40)
@given(seed=st.integers(0, 10**6), size=st.integers(1, 14), widest=st.sampled_from([3, 40]))
def test_random_graphs(variant, seed, size, widest):
    graph = random_graph(seed, size, widest)
    backend = CpuBackend(graph.network("fp64"), 2, variant)
    startup_check(backend)
    rows = graph.normal(37, graph.shape[1])
    assert_close(compute(backend, rows, "scores"), graph.answers(rows))


@pytest.mark.parametrize("variant", _mpiinfer_cpu.variants())
def test_a_row_has_the_same_bits_in_any_batch_type_and_order(variant):
    for graph in (plain_graph((101, 70, 33, 5), "Relu"), residual_graph(3, 9, 1, 1)):
        backend = CpuBackend(graph.network("fp64"), 1, variant)
        rows = graph.rng.integers(0, 200, (70, graph.shape[1]))
        rows[:40] *= graph.rng.random(rows[:40].shape) < 0.1  # these go a row at a time
        whole = scores_of(backend, rows)
        assert_close(whole, graph.answers(rows))
        for dtype in ("f8", "f4", "f2", "u1"):
            for count, order in ((1, "C"), (2, "F"), (5, "C"), (17, "F"), (67, "C"), (67, "F")):
                part = rows[3 : 3 + count].astype(dtype, order)
                assert scores_of(backend, part).tobytes() == whole[3 : 3 + count].tobytes()


@pytest.mark.parametrize(("gain", "offset"), [(3000, 0), (1, 1e6)])
def test_the_startup_check_allows_for_the_rounding_of_large_sums(gain, offset):
    g = Graph(1)
    angles = g.Gemm("x", gain * g.normal(1, 32), offset + g.normal(32))
    startup_check(CpuBackend(g.gives(g.dense(g.Sin(angles), 32, 1)).network("fp64"), 1))


@pytest.mark.parametrize("rounded", ["rows", "weights"])
def test_the_startup_check_catches_a_device_that_narrows(rounded):
    graph = plain_graph((5, 20, 3), "Tanh")
    network = graph.network("fp64")

    class NarrowRows(CpuBackend):
        def upload(self, rows):
            return Rows.of(rows.array.astype("f4"))

        def predict(self, rows, wanted, out):
            return super().predict(Rows.of(rows.array.astype("f4")), wanted, out)

    narrow_weights = CpuBackend(replace(graph.network("fp32"), precision="fp64"), 1)
    backend = NarrowRows(network, 1) if rounded == "rows" else narrow_weights
    backend.network = network
    with pytest.raises(mpiinfer.DeviceError, match="differ from the float64 reference"):
        startup_check(backend)
