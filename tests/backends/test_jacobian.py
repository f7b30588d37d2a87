"""Jacobians on every kernel and through `Engine`, against the complex step."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import mpiinfer
from mpiinfer.backends.cpu import CpuBackend, cpu_program
from mpiinfer.backends.cuda import plan
from mpiinfer.backends.startup_check import startup_check
from mpiinfer.model.jacobian import with_jacobian
from mpiinfer.model.network import reference_buffers
from tests.support import other_models
from tests.support.backends import compute, cuda_backend
from tests.support.derivatives import assert_right_jacobian, exact_jacobian
from tests.support.graphs import (
    Graph,
    equation_of_state,
    every_step_network,
    plain_graph,
    random_graph,
    residual_graph,
)

BOTH_MODES = pytest.mark.parametrize("is_forward", [True, False])
BOTH_PRECISIONS = pytest.mark.parametrize("precision", ["fp32", "fp64"])


def on_the_cpu(network):
    return CpuBackend(network, 1)


def derive(network, rows, is_forward, wrt=None, make_backend=on_the_cpu):
    larger = with_jacobian(network, wrt or range(network.inputs), is_forward=is_forward)
    backend = make_backend(larger)
    both = compute(backend, rows.astype(backend.dtype), "scores")
    scores, jacobian = np.split(both, [network.outputs], axis=1)
    return scores, jacobian.reshape(len(rows), network.outputs, -1)


@BOTH_PRECISIONS
@pytest.mark.parametrize(
    "seeds", [range(25), pytest.param(range(25, 400), marks=pytest.mark.exhaustive)]
)
def test_random_graphs_in_both_modes(seeds, precision):
    for seed in seeds:
        graph = random_graph(seed, 10, 9)
        network, rows = graph.network(precision), graph.rows(40)
        wrt = graph.rng.permutation(network.inputs)[: 1 + seed % 9].tolist()
        exact = exact_jacobian(graph, rows)[..., wrt]
        plain = mpiinfer.Engine(network, "cpu").scores(rows)
        for is_forward in (True, False):
            scores, jacobian = derive(network, rows, is_forward, wrt)
            assert scores.tobytes() == plain.tobytes(), seed
            assert_right_jacobian(jacobian, exact, least=0.5)


@pytest.mark.exhaustive
@BOTH_MODES
@BOTH_PRECISIONS
def test_every_step_on_every_kernel(make_backend, monkeypatch, precision, is_forward):
    monkeypatch.setattr(plan, "MAX_FUSED_STEPS", 0)
    network = every_step_network(precision)
    rows = np.random.default_rng(0).normal(size=(35, 5)).astype("f4")
    casts = [getattr(step, "activation", "").startswith("to_") for step in network.steps[1:-1]]
    smooth = ~np.repeat([False, *casts], [step.outputs for step in network.steps[:-1]])
    moves = 1e-6 * np.eye(5)
    ups, downs = ([reference_buffers(network, rows + m)[-1] for m in s * moves] for s in (1, -1))
    near = np.moveaxis(np.subtract(ups, downs), 0, 2) / 2e-6
    _, jacobian = derive(network, rows, is_forward, make_backend=make_backend)
    np.testing.assert_allclose(jacobian[:, smooth], near[:, smooth], rtol=3e-5, atol=3e-6)
    np.testing.assert_allclose(jacobian[:, ~smooth][:, :3], jacobian[:, 3:6], rtol=1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("is_forward", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_the_fused_gpu_kernel(is_forward):
    graph = plain_graph((3, 16, 16, 2), "Tanh")
    rows, kernels = graph.rows(40), []

    def make_backend(network):
        kernels.append((backend := cuda_backend(network)).kernel)
        startup_check(backend)
        return backend

    _, jacobian = derive(graph.network(), rows, is_forward, make_backend=make_backend)
    assert kernels[0].startswith("fused CUDA")
    assert_right_jacobian(jacobian, exact_jacobian(graph, rows))


@BOTH_MODES
@pytest.mark.parametrize(
    ("build", "slopes"),
    [
        (lambda g: g.Relu("x"), [0, 0]),
        (lambda g: g.Abs("x"), [0, 0]),
        (lambda g: g.LeakyRelu("x", alpha=0.25), [0.25, 0]),
        (lambda g: g.PRelu("x", [0.25, 0.5]), [0.25, 0]),
        (lambda g: g.Elu("x", alpha=0.5), [0.5, 0]),
        (lambda g: g.Clip("x", 0.0, 1.0), [1, 0]),
        (lambda g: g.Clip("x", -1.0, 0.0), [1, 0]),
        (lambda g: g.Sign("x"), [0, 0]),
        (lambda g: g.Sqrt(g.Relu(g.Sub("x", 1.0))), [0, 0]),
        (lambda g: g.Pow(g.Relu("x"), 1.5), [0, 0]),
        (lambda g: g.ReduceL2("x", [1]), [0, 0]),
        (lambda g: g.ReduceMax("x", [1]), [0.5, 0.5]),
        (lambda g: g.Min("x", g.Gather("x", [1, 0], axis=1)), [0.5, 0.5]),
    ],
)
def test_a_kink_has_pytorch_s_slope(build, slopes, is_forward):
    graph = Graph(2)
    _, jacobian = derive(graph.gives(build(graph)).network(), np.zeros((1, 2)), is_forward)
    assert jacobian[0, 0].tolist() == slopes


@BOTH_MODES
def test_a_row_with_an_infinite_slope_gets_no_answer(is_forward):
    graph = Graph(1)
    network = graph.gives(graph.Sqrt("x")).network()
    scores, jacobian = derive(network, np.array([[4], [0], [np.nan]]), is_forward)
    np.testing.assert_array_equal(scores.ravel(), [2, np.nan, np.nan])
    np.testing.assert_array_equal(jacobian.ravel(), [0.25, np.nan, np.nan])


@BOTH_PRECISIONS
def test_a_row_s_bits_do_not_depend_on_the_batch(precision):
    graph = residual_graph(5, 40, 2, 3)
    engine, rows = mpiinfer.Engine(graph.network(precision), "cpu", threads=2), graph.rows(900)
    scores, jacobian = engine.jacobian(rows)
    assert scores.tobytes() == engine.scores(rows).tobytes()
    assert_right_jacobian(jacobian, exact_jacobian(graph, rows))
    for count in (0, 1, 2, 7, 17):
        assert engine.jacobian(rows[3:][:count])[1].tobytes() == jacobian[3:][:count].tobytes()
    assert pickle.loads(pickle.dumps(engine)).jacobian(rows)[1].tobytes() == jacobian.tobytes()


def test_through_a_float64_model_s_own_scaling():
    graph, rows = equation_of_state()
    _, jacobian = mpiinfer.Engine(graph.network("fp64"), "cpu").jacobian(rows)
    assert_right_jacobian(jacobian, exact_jacobian(graph, rows))


def test_the_cheaper_mode_is_chosen_and_weights_are_shared():
    for widths, is_forward in (((3, 96, 96, 40), True), ((40, 96, 96, 3), False)):
        network = plain_graph(widths, "Tanh").network()
        assert with_jacobian(network, range(widths[0])).jacobian.is_forward == is_forward
        dearer = with_jacobian(network, range(widths[0]), is_forward=not is_forward)
        assert len(cpu_program(dearer).constants) < 4 * network.multiply_adds


def test_subnormal_derivatives_are_flushed_and_subnormal_scores_are_kept():
    graph = Graph(1, dtype=np.float32)
    network = graph.gives(graph.Exp("x")).network()
    for count in (1, 40):
        scores, jacobian = derive(network, np.full((count, 1), -95), False)
        np.testing.assert_allclose(scores, np.exp(-95), 1e-3)
        assert not jacobian.any()


def test_a_table_s_columns_name_the_inputs_as_in_a_job():
    graph = plain_graph((3, 8, 2), "Tanh")
    engine, exact = (
        mpiinfer.Engine(graph.network(), "cpu"),
        exact_jacobian(graph, rows := graph.rows()),
    )
    for names in ([*"abc"], ["x_1", "x_2", "x_3"]):
        _, jacobian = engine.jacobian(pd.DataFrame(rows, columns=names), wrt=names[:1])
        assert_right_jacobian(jacobian, exact[..., :1])


def test_a_dead_weight_is_no_obstacle():
    graph = Graph(2, dtype=np.float32)
    graph.gives(graph.Gemm(graph.Tanh("x"), [[1e-42, 2.0]], [0.0], transB=1))
    assert derive(graph.network(), np.zeros((1, 2)), False)[1].tolist() == [[[0, 2]]]


def test_wrt_by_name_position_or_pattern():
    graph = plain_graph((4, 8, 9), "Tanh")
    names = ("t", "q_a", "q_b", "1")
    engine = mpiinfer.Engine(replace(graph.network(), feature_names=names), "cpu")
    exact = exact_jacobian(graph, rows := graph.rows())
    for wrt, places in (
        (["Q_B", 0], [2, 0]),
        ("q_*", [1, 2]),
        (np.int64(1), [1]),
        (["1"], [3]),
        (range(2, 4), [2, 3]),
    ):
        assert_right_jacobian(engine.jacobian(rows, wrt=wrt)[1], exact[..., places])
    for wrt, message in (
        (["p"], "wrt names 'p', which is none of the model's inputs; choose among t, q_a"),
        ([4], "0 to 3"),
        ([-1], "names '-1'"),
        ([True], "names 'True'"),
        (slice(2), "names 'slice"),
        (["t", 0], "picks 't' twice"),
        ([], "is empty"),
    ):
        with pytest.raises(mpiinfer.InputError, match=message):
            engine.jacobian(rows, wrt=wrt)


def test_what_has_no_jacobian_is_refused(tmp_path):
    engine = mpiinfer.Engine(plain_graph((300, 4, 300), "Tanh").network(), "cpu")
    with pytest.raises(mpiinfer.InputError, match=r"90,300 values a row.*limit of 65,536; pick"):
        engine.jacobian(np.zeros((1, 300)))
    engine = mpiinfer.Engine(plain_graph((200, *[2] * 30, 200), "Tanh").network(), "cpu")
    with pytest.raises(mpiinfer.InputError, match="steps or more, past the limit of 8,192"):
        engine.jacobian(np.zeros((1, 200)))
    other_models.small_cnn().save(tmp_path / "cnn.onnx")
    with pytest.raises(mpiinfer.InputError, match="a Jacobian needs a dense network"):
        mpiinfer.Engine(mpiinfer.load(tmp_path / "cnn.onnx"), "cpu").jacobian(np.zeros((1, 256)))
