"""What an ONNX file says about its rows and classes, and the files that are refused."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper

import mpiinfer
from tests.support.graphs import Graph, assert_close, plain_graph, residual_graph


def refusal(graph):
    with pytest.raises(mpiinfer.InputError, match=r"model\.onnx: .*; \w") as caught:
        graph.network()
    return str(caught.value)


def test_an_mlp_classifier_as_skl2onnx_writes_it():
    g = Graph(4, dtype=np.float32)
    scaled = g.Scaler("x", offset=[1.0, 2, 3, 4], scale=[0.5, 1, 2, 0.25])
    chance = g.Sigmoid(g.Add(g.MatMul(scaled, g.normal(4, 1)), [[8.0]]))
    both = g.Concat(g.Sub(1.0, chance), chance, axis=1)
    exact = g.gives(both).answers(rows := 3 * g.rows())
    label = g.Reshape(g.ArrayFeatureExtractor([7, -3], g.ArgMax(both, axis=1)), [-1])
    network = g.gives(g.Cast(label, to=7), g.ZipMap(both, classlabels_int64s=[7, -3])).network()
    assert network.labels == network.output_names == ("7", "-3")
    engine = mpiinfer.Engine(network, "cpu")
    assert_close(engine.scores(rows), exact)
    assert engine.classify(rows).tolist() == exact.argmax(axis=1).tolist()


def test_a_linear_classifier_decides_before_its_probabilities_saturate():
    g = Graph(1, dtype=np.float32)
    label, chances = g.LinearClassifier(
        "x",
        coefficients=[30.0, 40.0, -1.0],
        intercepts=[0.0, 0.0, 0.0],
        classlabels_strings=["a", "é", "c"],
        post_transform="LOGISTIC",
        outputs=2,
    )
    network = g.gives(label, g.Normalizer(chances, norm="L1")).network()
    engine = mpiinfer.Engine(network, "cpu")
    assert [network.labels[index] for index in engine.classify([1, -1])] == ["é", "c"]
    assert_close(engine.scores([0]), np.full((1, 3), 1 / 3))


def test_a_linear_regressor_on_picked_columns():
    g = Graph(4, dtype=np.float32)
    picked = g.Normalizer(g.ArrayFeatureExtractor("x", [3, 1]), norm="L2")
    g.gives(g.LinearRegressor(picked, coefficients=[1.0, 2, 3, 4, 5, 6], intercepts=[1.0] * 3))
    scores = mpiinfer.Engine(g.network(), "cpu").scores([[9, 4, 9, 3], [9, 0, 9, 0]])
    assert_close(scores, np.array([[3.2, 6, 8.8], [1, 1, 1]]))


def test_only_a_label_is_left_out_of_the_scores():
    g = Graph(1, dtype=np.float32)
    flags = g.Cast(g.Binarizer(chance := g.Sigmoid("x"), threshold=0.5), to=7)
    network = g.gives(label=flags, flag=flags, p=chance).network()
    assert network.output_names == ("flag", "p")
    assert network.notes == ("outputs that are no scores for each row are left out: label",)


def test_an_output_that_is_the_same_for_each_row_keeps_its_columns():
    g = Graph(2)
    network = g.gives(g.Expand([0.5, 2.0], g.Shape("x")), "x", loss=g.Identity(1.0)).network()
    assert mpiinfer.Engine(network, "cpu").scores([[3, 4]]).tolist() == [[0.5, 2, 3, 4]]
    assert network.notes[-1].endswith("left out: loss")


def test_small_files_that_would_grow_without_bound(tmp_path, monkeypatch):
    g = Graph(2)
    model = g.gives(g.f40("x", domain="own")).model()
    for depth in range(1, 41):
        calls = [helper.make_node(f"f{depth - 1}", [a], [b], domain="own") for a, b in ("ab", "bc")]
        model.functions.append(helper.make_function("own", f"f{depth}", ["a"], ["c"], calls, []))
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(mpiinfer.InputError, match="nodes is past the limit"):
        mpiinfer.load(tmp_path / "model.onnx")
    monkeypatch.setattr("mpiinfer.importers.onnx.graph._MAX_HELD", 2500)
    grown = g.Add(g.Add(g.Add(g.ConstantOfShape([1000]), 1.0), 1.0), 1.0)
    assert "folded constants" in refusal(g.gives(g.Add("x", g.Slice(grown, [0], [2]))))


def test_several_inputs_lie_side_by_side(tmp_path):
    g = Graph(2)
    model = g.gives(g.Sub("x", "z")).model()
    model.graph.input.append(helper.make_tensor_value_info("z", TensorProto.DOUBLE, ["n", 1]))
    onnx.save(model, tmp_path / "model.onnx")
    network = mpiinfer.load(tmp_path / "model.onnx")
    assert mpiinfer.Engine(network, "cpu").scores([[5, 7, 1]]).tolist() == [[4, 6]]
    assert "side by side: x, z" in network.notes[-1]


def test_weights_listed_as_inputs_and_local_functions(tmp_path):
    g = Graph(2)
    model = g.gives(g.Twice(g.Add("x", g.normal(2)), domain="own")).model()
    model.graph.input.append(helper.make_tensor_value_info(g.tensors[0].name, 11, [2]))
    body = [helper.make_node("Add", ["a", "a"], ["b"])]
    model.functions.append(
        helper.make_function("own", "Twice", ["a"], ["b"], body, model.opset_import)
    )
    model.opset_import.append(helper.make_opsetid("own", 1))
    onnx.save(model, tmp_path / "model.onnx")
    scores = mpiinfer.Engine(mpiinfer.load(tmp_path / "model.onnx"), "cpu").scores([[0, 0]])
    assert_close(scores, 2 * onnx.numpy_helper.to_array(g.tensors[0])[None])


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_precision_that_is_converted_is_noted(dtype):
    note = f"the model is stored in {dtype}, and converted to fp32"
    assert plain_graph((3, 2), None, dtype=dtype).network().notes == (
        (note,) if dtype == "float16" else ()
    )


def test_weights_in_a_data_file(tmp_path):
    g, data = plain_graph((30, 40, 2), "Tanh"), tmp_path / "Model.ONNX.data"
    path = tmp_path / "Model.ONNX"
    g.save(path, format="protobuf", save_as_external_data=True, location=data.name)
    rows = g.rows()
    assert_close(mpiinfer.Engine(mpiinfer.load(path), "cpu").scores(rows), g.answers(rows))
    with pytest.raises(mpiinfer.InputError, match=r"only weights; give Model\.ONNX as MODEL"):
        mpiinfer.load(data)
    data.write_bytes(data.read_bytes()[:-8])
    with pytest.raises(mpiinfer.InputError, match=r"cannot be read .* keep any \.data file"):
        mpiinfer.load(path)
    data.unlink()
    with pytest.raises(mpiinfer.InputError, match=r"Model\.ONNX\.data'; put that file beside it"):
        mpiinfer.load(path)


@pytest.mark.parametrize("place", ["../weights.data", "{}/weights.data", "up/weights.data"])
def test_a_data_file_outside_the_models_folder_is_not_read(tmp_path, place):
    (folder := tmp_path / "inner").mkdir()
    (folder / "up").symlink_to(tmp_path)
    g = plain_graph((30, 40), None)
    g.save(tmp_path / "model.onnx", save_as_external_data=True, location="weights.data")
    model = onnx.load(tmp_path / "model.onnx", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = place.format(tmp_path)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(mpiinfer.InputError, match="cannot be read"):
        mpiinfer.load(folder / "model.onnx")


MIXING = {
    "ReduceMean": lambda g: g.Sub("x", g.ReduceMean("x", [0])),
    "ReduceMax": lambda g: g.Div("x", g.ReduceMax("x")),
    "ReduceSum": lambda g: g.ReduceSum(g.Transpose("x"), [1]),
    "Softmax": lambda g: g.Softmax("x", axis=0),
    "LogSoftmax": lambda g: g.LogSoftmax(g.Reshape("x", [-1])),
    "LayerNormalization": lambda g: g.LayerNormalization("x", np.ones(6), axis=0),
    "BatchNormalization": lambda g: g.BatchNormalization("x", *g.positive(4, 6), training_mode=1),
    "Slice": lambda g: g.Slice("x", [-1], [-(2**62)], [0], [-1]),
    "Gather": lambda g: g.Sub("x", g.Gather("x", 0)),
    "Concat": lambda g: g.Concat("x", "x", axis=0),
    "Tile": lambda g: g.Tile("x", [2, 1]),
    "ArgMax": lambda g: g.ArgMax("x"),
    "Mul": lambda g: g.Mul(g.Gather("x", 0, axis=1), g.Gather("x", [1], axis=1)),
    "MatMul": lambda g: g.MatMul("x", g.Transpose("x")),
}


@pytest.mark.parametrize("batch", ["rows", 1, 6])
@pytest.mark.parametrize("operator", MIXING)
def test_what_mixes_rows_is_refused_by_name(operator, batch):
    g = Graph(6, batch=batch)
    message = refusal(g.gives(MIXING[operator](g)))
    assert f"{operator} (node" in message
    assert "mixes rows" in message or "rows by rows" in message


@pytest.mark.parametrize(
    ("options", "make", "complaint"),
    [
        ({"batch": 6}, lambda g: g.Add("x", g.normal(6, 6)), "Add .* mixes rows"),
        ({"batch": 6}, lambda g: g.MatMul(g.normal(6, 6), "x"), "MatMul .* mixes rows"),
        ({"batch": 6}, lambda g: g.Reshape("x", [3, 12]), "Reshape .* mixes rows"),
        ({}, lambda g: g.Slice("x", [0], [5000]), "Slice .* mixes rows"),
        ({}, lambda g: g.Div("x", g.Cast(g.Size("x"), to=11)), "computing with their number"),
        ({}, lambda g: g.LSTM(g.Pad(g.Transpose("x"), [1]), g.normal(2)), r": LSTM \(node"),
        ({}, lambda g: g.MaxPool(g.Conv(g.Resize("x"), g.normal(2))), r": Conv \(node"),
        ({}, lambda g: g.Relu("x", domain="com.other"), r"com\.other\.Relu \(node"),
        ({}, lambda g: g.Imputer("x"), "apply the imputer"),
        ({}, lambda g: g.Dropout("x", 0.5, True), r"model\.eval"),
        ({}, lambda g: g.Cast("x", to=TensorProto.INT32), "rounds rows to INT32"),
        ({}, lambda g: g.Neg(g.Cast(g.Less("x", 0.0), to=7)), "whole numbers"),
        ({}, lambda g: g.Gather("x", g.ArgMax("x", axis=1), axis=1), "must be constant"),
        ({}, lambda g: g.Add(g.ArgMax("x", axis=1), 1), "class that ArgMax chose"),
        ({}, lambda g: g.Pow("x", "x"), r"exp\(p \* log"),
        ({}, lambda g: g.Floor("x"), "Floor .* not supported on rows"),
        ({}, lambda g: g.MatMul("x", g.normal(5, 2)), "malformed .* takes 5 values, but gets 6"),
        ({}, lambda g: g.Add("x", "missing"), "nothing gives 'missing'"),
        ({}, lambda g: g.MatMul("x", np.full((6, 2), np.nan)), "holds NaN or infinity"),
        ({}, lambda g: g.Div("x", 0.0), "do not stay finite"),
        ({}, lambda g: g.Mul("x", 1e-50), "less than float32 can hold"),
        ({}, lambda g: g.Identity([1.0]), "none of its outputs depends on its input"),
        ({"opset": 6}, lambda g: g.Relu("x"), "opset 6 is too old"),
        ({}, lambda g: g.MatMul("x", np.zeros((6, 65_537))), "limit of 65,536"),
        ({}, lambda g: g.Tile("x", [1, 10**12]), "past the limit"),
        ({}, lambda g: g.Add("x", g.ConstantOfShape([10**6] * 3)), "past the limit"),
    ],
)
def test_other_refusals(options, make, complaint):
    g = Graph(6, **options)
    with pytest.raises(mpiinfer.InputError, match=complaint):
        g.gives(make(g)).network()


def test_the_limits_of_depth_and_input():
    assert len(plain_graph([2] * 257, "Tanh").network().steps) == 256
    assert "257 dense layers is past the limit of 256" in refusal(plain_graph([2] * 258, "Tanh"))
    assert "past the limit of 65,536" in refusal(Graph(10**6, 10**6).gives("x"))
    g = Graph(1)
    g.tensors.append(TensorProto(name="w", dims=[10**5, 10**5], data_type=1))
    assert "weights is past the limit" in refusal(g.gives(g.MatMul("x", "w")))


WHOLE = residual_graph(2, 3, 1, 2, dtype=np.float32).model().SerializeToString()


def test_a_file_cut_anywhere_in_its_graph_is_refused(tmp_path):
    for size in range(0, WHOLE.index(b"ai.onnx.ml") - 10, 7):
        (tmp_path / "model.onnx").write_bytes(WHOLE[:size])
        with pytest.raises(mpiinfer.InputError, match="not a whole ONNX file"):
            mpiinfer.load(tmp_path / "model.onnx")


@settings(max_examples=400)
@given(at=st.integers(0, len(WHOLE) - 1), byte=st.integers(0, 255))
def test_a_damaged_byte_gives_a_network_or_a_message(tmp_path_factory, at, byte):
    path = tmp_path_factory.getbasetemp() / "damaged.onnx"
    path.write_bytes(WHOLE[:at] + bytes([byte]) + WHOLE[at + 1 :])
    try:
        outcome = f"{path}: {mpiinfer.load(path).outputs} outputs"
    except mpiinfer.InputError as error:
        outcome = str(error)
    assert outcome.startswith(f"{path}: ")
