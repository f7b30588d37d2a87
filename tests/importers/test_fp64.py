"""Which models are float64, and that loading one loses no digit."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, numpy_helper
from safetensors.numpy import save_file

import mpiinfer
from tests.support.graphs import Graph, assert_close, equation_of_state


def engine_of(graph, folder, precision=None):
    network = mpiinfer.load(graph.save(folder / "model.onnx"), runtime="fused")
    return mpiinfer.Engine(network, "cpu", precision)


def constant(graph, values):
    """In its own type, whatever the graph's."""
    graph.tensors.append(numpy_helper.from_array(values, f"k{len(graph.tensors)}"))
    return graph.tensors[-1].name


def by_onnx_runtime(graph, rows):
    model = graph.model()
    model.graph.output[0].ClearField("type")
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, {"x": rows.astype(graph.dtype)})[0]


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_weights_with_no_graph(suffix, tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / f"model{suffix}"
    first, bias, second, rows = (rng.normal(size=s) for s in ((7, 4), 7, (2, 7), (30, 4)))
    arrays = {"a.weight": first * 1e60, "a.bias": bias * 1e60, "b.weight": second}
    np.savez(path, **arrays) if suffix == ".npz" else save_file(arrays, path)
    network = mpiinfer.load(path, activation="leaky_relu:0.1")
    hidden = (rows @ first.T + bias) * 1e60
    engine = mpiinfer.Engine(network, "cpu")
    assert engine.precision == "fp64"
    assert_close(engine.scores(rows), np.maximum(hidden, 0.1 * hidden) @ second.T, 1e-13)
    with pytest.raises(mpiinfer.InputError, match="finite in float32; leave --precision out"):
        mpiinfer.Engine(network, "cpu", "fp32")


def test_an_engine_warns_when_fp32_is_far_off(tmp_path):
    graph, rows = equation_of_state()
    out = np.empty((len(rows), 2))
    assert_close(engine_of(graph, tmp_path).scores(rows.tolist(), out=out), graph.answers(rows))
    with pytest.warns(UserWarning, match="far from fp64"):
        assert engine_of(graph, tmp_path, "fp32").scores(rows).dtype == np.float32


def test_a_cast_of_the_input_to_float32_makes_a_float32_model(tmp_path):
    g = Graph(3)
    g.gives(g.MatMul(g.Cast("x", to=TensorProto.FLOAT), constant(g, np.eye(3, dtype="f4"))))
    assert engine_of(g, tmp_path).precision == "fp32"


def test_a_model_that_is_partly_float64_rounds_where_it_says(tmp_path):
    g = Graph(1)
    narrow = g.Cast(g.Sub("x", 101325.0), to=TensorProto.FLOAT)
    g.gives(g.Mul(g.Cast(narrow, to=TensorProto.DOUBLE), 3.3))
    rows = 101325 + g.normal(50, 1)
    assert_close(engine_of(g, tmp_path).scores(rows), by_onnx_runtime(g, rows), 1e-15)

    g = Graph(1, dtype="f4")  # 3 / 10 ties with 0.3 only if the quotient is rounded
    is_above = g.Cast(g.GreaterOrEqual(g.Div("x", 10.0), 0.3), to=TensorProto.DOUBLE)
    g.gives(g.Add(is_above, g.Mul(g.Cast("x", to=TensorProto.DOUBLE), constant(g, np.array(0.1)))))
    rows = np.array([[2.9], [3], [3.1]])
    assert_close(engine_of(g, tmp_path).scores(rows), by_onnx_runtime(g, rows), 1e-15)


@pytest.mark.parametrize(("root", "is_fused"), [(2**0.5, True), (1.41421356, False)])
def test_a_function_that_is_only_nearly_gelu_is_not_taken_for_it(root, is_fused):
    g = Graph(4)
    g.gives(g.Mul(g.Mul("x", g.Add(g.Erf(g.Div("x", root)), 1.0)), 0.5))
    assert (len(g.network("fp64").steps) == 1) == is_fused
