"""Every kind of step in every kernel. The CUDA cases run on the shim, or on a card under --gpu."""

import _mpiinfer_cpu
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpiinfer.backends.cpu import CpuBackend
from mpiinfer.backends.cuda import plan
from mpiinfer.backends.startup_check import startup_check
from mpiinfer.model.activations import ACTIVATIONS
from mpiinfer.model.network import Network, reference_buffers
from mpiinfer.model.steps import COMBINATIONS, Activate, Combine, Normalise, Pick, Reduce, Softmax
from tests.support.backends import compute, cuda_backend
from tests.support.graphs import Graph, assert_close, random_graph, residual_graph


@pytest.fixture
def unfused(monkeypatch):
    monkeypatch.setattr(plan, "MAX_FUSED_STEPS", 0)


@pytest.fixture
def make_any_backend(make_backend, unfused):
    """One build of the layered CUDA kernels serves all networks, and shares each step's code."""
    return make_backend


def network_of_steps(inputs, *steps):
    return Network(inputs, steps, tuple(map(str, range(steps[-1].outputs))))


def assert_graph_right(backend, graph, count):
    rows = graph.rows(count)
    exact = graph.answers(rows)
    rows[-1] = np.nan
    scores = compute(backend, rows, "scores")
    assert np.isnan(scores[-1]).all()
    scores[-1] = exact[-1]
    assert_close(scores, exact)
    labels = compute(backend, rows, "labels")
    assert labels[-1] == -1
    lead = exact.max(axis=1) - exact[np.arange(count), labels]
    assert lead[:-1].max(initial=0) <= 4e-5 * np.abs(exact).max()


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_function_keeps_six_digits_over_the_whole_range(make_any_backend, name):
    sizes = np.concatenate([np.geomspace(1e-30, 1e37, 500), np.linspace(0, 90, 1500)[1:] ** 2 / 90])
    rows = np.concatenate([sizes, -sizes, [0, np.inf, -np.inf, np.nan]], dtype=np.float32)[:, None]
    network = network_of_steps(1, Activate(0, 1, name, (0.25, 3.0)))
    scores, exact = (
        compute(make_any_backend(network), rows, "scores"),
        reference_buffers(network, rows)[-1],
    )
    is_taken = ~np.isnan(rows) if name == "saturate" else np.isfinite(rows)
    is_valid = is_taken & (np.abs(exact) <= np.finfo(np.float32).max)
    assert (np.isnan(scores) == ~is_valid).all()
    floor = {"gelu": 3e-7, "gelu_tanh": 1e-7, "sin": 2e-7, "cos": 2e-7}.get(name, 2e-36)
    np.testing.assert_allclose(scores[is_valid], exact[is_valid], rtol=1e-6, atol=floor)


HALVES = [Pick((0,), np.zeros(3, int), np.arange(3) + start) for start in (0, 3)]
WHOLE_ROW_STEPS = {
    **{name: (*HALVES, Combine((1, 2), 3, name)) for name in COMBINATIONS},
    **{name: (Reduce(0, name),) for name in ("sum", "largest")},
    "softmax": (Softmax(0, 6),),
    "log_softmax": (Softmax(0, 6, is_log=True),),
    "normalise": (Normalise(0, 6, 1e-5),),
}


@pytest.mark.parametrize("name", WHOLE_ROW_STEPS)
def test_no_step_hides_a_bad_value(make_any_backend, name):
    network = network_of_steps(6, *WHOLE_ROW_STEPS[name])
    rows = np.random.default_rng(0).standard_normal((30, 6), np.float32)
    rows[np.arange(18), np.arange(18) % 6] = np.repeat([np.inf, -np.inf, np.nan], 6)
    scores = compute(make_any_backend(network), rows, "scores")
    assert np.isnan(scores[:18]).all()
    assert_close(scores[18:], reference_buffers(network, rows[18:])[-1])


def test_layer_norm_keeps_its_digits_far_from_zero_and_flags_an_overflow(make_any_backend):
    network = network_of_steps(5000, Normalise(0, 5000, 1e-5))
    rows = np.random.default_rng(0).normal([[100], [0]], [[1], [1e20]], (2, 5000)).astype("f4")
    scores = compute(make_any_backend(network), rows, "scores")
    assert_close(scores[:1], reference_buffers(network, rows[:1])[-1])
    assert np.isnan(scores[1]).all()


def test_wide_scaled_inputs_and_residuals(make_backend):
    graph = residual_graph(701, 24, 1, 5)
    backend = make_backend(graph.network())
    assert backend.kernel.startswith("fused")
    assert_graph_right(backend, graph, 300)


def test_a_network_with_no_dense_step(make_backend):
    g = Graph(5)
    assert_graph_right(make_backend(g.gives(g.Softmax(g.Tanh("x"))).network()), g, 200)


def test_labels_may_leave_a_dense_step_undone(make_backend):
    g = Graph(5)
    logits = g.dense("x", 5, 3)
    backend = make_backend(g.gives(g.ArgMax(logits, axis=1), g.dense(logits, 3, 2)).network())
    rows = g.rows(1100)
    exact = g.answers(rows)
    assert compute(backend, rows, "labels").tolist() == exact[:, 0].tolist()
    assert_close(compute(backend, rows, "scores"), exact[:, 1:])


def random_graphs(sizes, widest):
    return given(
        seed=st.integers(0, 10**6),
        size=sizes,
        widest=widest,
        count=st.integers(2, 300),
    )


@pytest.mark.parametrize("variant", _mpiinfer_cpu.variants())
@settings(max_examples=120)
@random_graphs(st.integers(1, 14), st.sampled_from([3, 40]))
def test_random_graphs_on_the_cpu(variant, seed, size, widest, count):
    graph = random_graph(seed, size, widest)
    backend = CpuBackend(graph.network(), threads=2, variant=variant)
    assert_graph_right(backend, graph, count)
    startup_check(backend)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["fused", "cuBLAS"])
@pytest.mark.seeds(on_a_gpu=40, on_the_shim=4)
def test_random_graphs_on_cuda(pytestconfig, request, kernel, seed):
    if kernel == "cuBLAS":
        request.getfixturevalue("unfused")
    is_real = pytestconfig.getoption("--gpu")
    graph = random_graph(seed, size=16, widest=(40, 5, 90)[seed % 3])
    backend = cuda_backend(graph.network())
    assert backend.kernel.startswith(kernel)
    assert_graph_right(backend, graph, 3001 if is_real else 270)
    if is_real:
        startup_check(backend)
