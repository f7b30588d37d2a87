"""`--runtime` changes only speed and the last bits, whatever the rows hold."""

import os

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper

import mpiinfer
from mpiinfer.model.network import Network
from tests.support.graphs import Graph

WIDTH = 4
BIG = float(np.finfo(np.float32).max)


def small(g, *shape):
    """Quarters, with which sums are exact in any order, so that ties are real."""
    return g.rng.integers(-8, 9, shape) / 4


def as_float(g, truth):
    return g.Cast(truth, to=TensorProto.FLOAT)


# These keep ties exact, and may come before a comparison.
SHARP = [
    lambda g, x: g.Gemm(x, small(g, WIDTH, WIDTH), small(g, WIDTH)),
    lambda g, x: g.Sign(g.Sub(g.MatMul(g.Div(x, 10.0), 3.0 * np.eye(WIDTH)), 1.5)),
    lambda g, x: g.Mul(g.Sub(x, small(g, WIDTH)), -2.0),
    lambda g, x: g.Relu(x),
    lambda g, x: g.Abs(x),
    lambda g, x: g.Clip(x, -1.0, 2.0),
    lambda g, x: g.Max(x, 0.5),
    lambda g, x: g.Min(x, small(g, WIDTH)),
    lambda g, x: g.Gather(x, g.rng.integers(WIDTH, size=WIDTH), axis=1),
    lambda g, x: g.Concat(g.Slice(x, [-9], [-99], [1], [-1]), g.Slice(x, [0], [3], [1]), axis=1),
    lambda g, x: g.Sign(x),
    lambda g, x: as_float(g, g.GreaterOrEqual(x, small(g, WIDTH))),
    lambda g, x: g.Where(g.Greater(x, 0.0), x, g.Neg("x")),
]
SMOOTH = [
    *(
        lambda g, x, name=name: getattr(g, name)(x)
        for name in (
            "Log",
            "Exp",
            "Sqrt",
            "Reciprocal",
            "Softmax",
            "Relu",
            "Neg",
        )
    ),
    lambda g, x: g.Log(g.Abs(x)),
    lambda g, x: g.Div("x", x),
    lambda g, x: g.Add(x, "x"),
    lambda g, x: g.Pow(g.Abs(x), 0.3),
    lambda g, x: g.Max(x, -5.0),
    lambda g, x: g.Clip(x, -3.0, 3.0),
    lambda g, x: g.Sub(x, g.ReduceMax(x, [1])),
    lambda g, x: g.dense(x, WIDTH, WIDTH),
]


def engines(graph, folder):
    path = graph.save(folder / "model.onnx")
    models = [mpiinfer.load(path, runtime=runtime) for runtime in ("auto", "onnxruntime")]
    return isinstance(models[0], Network), *(mpiinfer.Engine(each, "cpu") for each in models)


def by_the_library(graph, rows):
    model = graph.model()
    for output in model.graph.output:
        output.ClearField("type")
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return np.hstack(session.run(None, {"x": rows.astype(graph.dtype)}), dtype=float)


@pytest.mark.parametrize("first", range(0, int(os.environ.get("GRAPHS", 200)), 50))
def test_random_graphs_on_odd_rows(first, tmp_path):
    fused = 0
    for seed in range(first, first + 50):
        g, x = Graph(WIDTH, dtype="f4", seed=seed), "x"
        for moves in (SHARP, SMOOTH):
            for _ in range(g.rng.integers(moves is SHARP, 4)):
                x = moves[g.rng.integers(len(moves))](g, x)
        # The library's curves have few digits where they level off, so nothing follows them.
        x = getattr(g, g.rng.choice(["Identity", "Identity", "Tanh", "Sigmoid"]))(x)
        rows = g.rng.choice([0, 0, 1, -1, 0.5, 2, 5, 10, -20], (200, WIDTH))
        rows[np.arange(36), np.arange(36) % WIDTH] = np.repeat([np.nan, np.inf, -np.inf], 12)
        is_fused, *both = engines(g.gives(x), tmp_path)
        ours, theirs = (engine.scores(rows) for engine in both)
        sizes = np.abs(np.nan_to_num(theirs)).max(axis=1, keepdims=True)
        assert np.isclose(ours, theirs, 0, 1e-3 * (sizes + 1), True).all(), seed
        own = by_the_library(g, rows)[36:]  # a finite row with a finite answer must get it
        assert (np.isfinite(theirs[36:, 0]) == np.isfinite(own).all(axis=1)).all(), seed
        fused += is_fused
    assert fused > 30


def typed(dtype, build):
    """A graph that takes whole numbers."""
    g = Graph(2, dtype="f4")
    g.gives(build(g))
    model = g.model()
    model.graph.input[0].type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(
        np.dtype(dtype)
    )
    model.graph.output[0].ClearField("type")
    g.model = lambda: model
    g.dtype = np.dtype(dtype)
    return g


@pytest.mark.parametrize(
    ("build", "is_fused"),
    [
        (lambda g: g.MatMul(as_float(g, g.Flatten("x")), small(g, 2, 2)), True),
        (lambda g: as_float(g, g.Cast("x", to=TensorProto.INT32)), False),
        (lambda g: as_float(g, g.Cast("x", to=TensorProto.UINT8)), False),
        (lambda g: as_float(g, g.Equal("x", 2**24)), False),
        (
            lambda g: g.Sub(g.Cast("x", to=TensorProto.DOUBLE), g.Cast(1, to=TensorProto.DOUBLE)),
            True,
        ),
    ],
)
def test_whole_numbers(build, is_fused, tmp_path):
    g, rows = typed("i8", build), np.array([[2**24, 2**24 + 1], [2**32 + 5, -300], [0, 1]])
    found, *both = engines(g, tmp_path)
    assert found == is_fused
    for engine in both:
        for _ in range(2):  # a second call may take a short cut
            np.testing.assert_array_equal(engine.scores(rows), by_the_library(g, rows))
            with pytest.raises(mpiinfer.InputError, match=r"'2.5' is not a whole number"):
                engine.scores(np.array([[1, 2.5]]))
        assert np.isnan(engine.scores(np.array([[1, np.nan]]))).all()


def test_an_input_keeps_its_range_in_a_job_and_once_exported(job):
    typed("u1", lambda g: g.Relu(as_float(g, "x"))).save(job.folder / "model.onnx")
    (job.folder / "rows.csv").write_text("a,b\n1,2\n3,\n")
    np.save(job.folder / "rows.npy", [[1, 2], [3, 1532]])
    job.run("export", "model.onnx", "-o", "model.mpiinfer")
    for model in ("model.onnx", "model.mpiinfer"):
        assert "fused" in job.run(model, "rows.csv", 2)
        assert job.read().splitlines()[1:] == [b"0,1,2", b"1,nan,nan"]
        assert "row 1 (counting from 0)" in job.fail(model, "rows.npy", status=2)


def test_a_large_whole_output_is_never_rounded(tmp_path):
    for engine in engines(typed("i8", lambda g: g.Identity("x")), tmp_path)[1:]:
        with pytest.raises(mpiinfer.InputError, match="would round"):
            engine.scores(np.array([[1, 2**24 + 1]]))


def mlp(g, x, activation):
    return g.dense(getattr(g, activation)(g.dense(x, WIDTH, 32)), 32, 1)


@pytest.mark.parametrize(
    ("build", "is_fused"),
    [
        (lambda g: g.Softmax(g.Clip(g.Log("x"), -BIG)), True),  # an action mask
        (lambda g: mlp(g, g.Max(g.Log("x"), -9.0), "Tanh"), True),
        (lambda g: mlp(g, g.Log(g.Max("x", 1e-9)), "Tanh"), True),
        (lambda g: g.Sigmoid(mlp(g, g.Log("x"), "Relu")), True),
        (lambda g: mlp(g, g.LpNormalization("x"), "Tanh"), True),
        (lambda g: mlp(g, g.Pow("x", 0.3), "Tanh"), True),
        (lambda g: mlp(g, g.Log("x"), "Tanh"), False),
        (lambda g: g.Exp(g.ReduceMean(g.Log("x"), [1])), False),
    ],
)
def test_a_model_stays_fused_where_that_loses_no_row(build, is_fused, tmp_path):
    g, rows = Graph(WIDTH, dtype="f4"), np.array([[0, 1, 2, 3], [1, 2, 3, 4], [0, 0, 0, 0]])
    found, ours, _ = engines(g.gives(build(g)), tmp_path)
    assert found == is_fused
    np.testing.assert_allclose(ours.scores(rows), by_the_library(g, rows), 1e-4, 1e-6)


def test_export_takes_an_infinity_only_past_a_dense_layer(job):
    g = Graph(WIDTH, dtype="f4")
    g.gives(mlp(g, g.Log("x"), "Tanh")).save(job.folder / "model.onnx")
    assert "no answer where its log" in job.run("export", "model.onnx", "-o", "a.mpiinfer")
    g.gives(g.Tanh(g.Log("x"))).save(job.folder / "model.onnx")
    assert "its log may give" in job.fail("export", "model.onnx", "-o", "b.mpiinfer", status=2)


def test_a_boolean_output_is_a_score_too(tmp_path):
    g = Graph(2, dtype="f4")
    model = g.gives(g.Neg("x"), g.Greater("x", 0.0)).model()
    model.graph.output[1].type.tensor_type.elem_type = TensorProto.BOOL
    g.model = lambda: model
    for engine in engines(g, tmp_path)[1:]:
        assert engine.scores([[1, -2]]).tolist() == [[-1, 2, 1, 0]]
