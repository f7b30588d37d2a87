"""Models that ONNX Runtime runs: their batches, outputs and classes, and those that are refused."""

import pickle
import sys

import numpy as np
import onnx
import pyarrow as pa
import pytest
from onnx import TensorProto, helper

import mpiinfer
from mpiinfer.backends.onnxruntime.graph import Graph as RuntimeGraph
from tests.support.graphs import Graph, assert_close, plain_graph, random_graph
from tests.support.other_models import cnn_scores, model_of, saved, small_cnn

FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64
LARGE = onnx.numpy_helper.from_array(np.array(2.0**24))


def fp32(*shape, **options):
    return Graph(*shape, dtype=np.float32, **options)


@pytest.fixture
def load(tmp_path):
    def load(graph, runtime="auto", outputs=None, **inputs):
        path = saved(tmp_path / "model.onnx", graph, **inputs)
        return mpiinfer.load(path, runtime=runtime, outputs=outputs)

    return load


def scores(model, rows):
    return mpiinfer.Engine(model, "cpu").scores(rows)


@pytest.mark.parametrize("channels", [6, 16])
@pytest.mark.parametrize("batch", ["rows", 1, 5, 789_444])
def test_a_cnn_runs_in_large_batches_whatever_the_file_says(load, batch, channels):
    model = pickle.loads(pickle.dumps(load(small_cnn(batch, channels))))
    assert (model.inputs, model.outputs, model.fixed_batch, model.notes) == (256, 10, 0, ())
    rows = np.random.default_rng(0).random((50, 1, 16, 16))
    assert_close(scores(model, rows), exact := cnn_scores(rows, channels))
    assert mpiinfer.Engine(model, "cpu").classify(rows).tolist() == exact.argmax(axis=1).tolist()


@pytest.mark.parametrize("seed", range(12))
def test_both_runtimes_give_the_same_columns(load, seed):
    g = random_graph(seed, 8, 9)
    g.dtype, g.tensors = np.dtype(np.float32), [_as_float32(tensor) for tensor in g.tensors]
    fused, other = load(g), load(g, "onnxruntime")
    assert (isinstance(fused, RuntimeGraph), isinstance(other, RuntimeGraph)) == (False, True)
    assert (other.labels, other.output_names) == (fused.labels, fused.output_names)
    assert_close(scores(other, rows := g.rows()), scores(fused, rows).astype(float), 1e-4)


def _as_float32(tensor):
    array = onnx.numpy_helper.to_array(tensor)
    array = array.astype(np.float32) if array.dtype.kind == "f" else array
    return onnx.numpy_helper.from_array(array, tensor.name)


def attention(g):
    """As PyTorch writes it for one row of 4 tokens: the tokens come first, and then the batch."""
    tokens = g.Reshape(
        g.dense(g.Reshape(g.Transpose("x", perm=[1, 0, 2]), [4, 6]), 6, 6), [4, 2, 3]
    )
    heads = g.Transpose(tokens, perm=[1, 0, 2])
    mixed = g.MatMul(g.Softmax(g.MatMul(heads, g.Transpose(heads, perm=[0, 2, 1]))), heads)
    return g.Reshape(mixed, [1, 24])


def recurrent(g):
    steps, weights = g.Transpose("x", perm=[1, 0, 2]), (g.normal(1, 9, 6), g.normal(1, 9, 3))
    _, last = g.GRU(steps, *weights, "", "", g.normal(1, 1, 3), hidden_size=3, outputs=2)
    return g.Reshape(last, [1, 3])


BAKED_IN = {
    "attention": attention,
    "a recurrent state": recurrent,
    "a class token": lambda g: g.CumSum(g.Concat(g.normal(1, 1, 6), "x", axis=1), 1),
    "a new size": lambda g: g.Resize("x", "", "", [1, 4, 12]),
    "a shape that inference cannot follow": lambda g: g.Floor(
        g.Reshape("x", g.Mod([8, 24], [7, 99]))
    ),
}


@pytest.mark.parametrize("kind", BAKED_IN)
def test_a_batch_of_1_is_freed(load, kind):
    g = fp32(4, 6, batch=1)
    model = load(g.gives(BAKED_IN[kind](g)))
    assert model.fixed_batch == 0
    assert_close(scores(model, rows := g.rows()), g.answers(rows))


def test_what_works_only_a_row_at_a_time_runs_so(load):
    g = fp32(6, batch=1)
    model = load(g.gives(g.Div("x", g.ReduceMax("x"))))
    assert "only at a batch size of 1" in model.notes[0]
    assert_close(scores(model, rows := g.rows()), g.answers(rows))


@pytest.mark.parametrize("batch", [1, "rows"])
def test_a_lookup_that_would_read_the_first_row_for_all(tmp_path, batch):
    """As CLIP pools its last token, with the row's number baked in as 0."""
    g = fp32(3, batch=batch)
    tokens = g.Reshape(g.Gather(table := g.normal(50, 2), "x"), [-1, 2])
    model = model_of(g.gives(g.Gather(tokens, g.ArgMax("x", axis=1, keepdims=0))))
    model.graph.input[0].type.tensor_type.elem_type = INT64
    onnx.save(model, path := tmp_path / "model.onnx")
    if batch == 1:
        ids = g.rng.integers(50, size=(20, 3))
        assert_close(scores(mpiinfer.load(path), ids), table[ids.max(axis=1)])
    else:
        with pytest.raises(mpiinfer.InputError, match="picks among the rows"):
            mpiinfer.load(path)


def test_ids_beside_features_at_a_fixed_batch_and_a_whole_divisor(tmp_path):
    g = fp32(2, batch=8)
    model = model_of(g.gives(g.Add("x", g.Gather(table := g.normal(7, 2), g.Div(6, "id")))))
    model.graph.input.append(helper.make_tensor_value_info("id", INT64, [8]))
    onnx.save(model, tmp_path / "model.onnx")
    found = scores(mpiinfer.load(tmp_path / "model.onnx"), {"id": [2], "x": [[0, 0]]})
    assert_close(found, table[[3]])


@pytest.mark.parametrize("runtime", ["fused", "onnxruntime"])
@pytest.mark.parametrize("has_map", [False, True])
def test_classes_keep_their_names_when_the_label_is_left_out(load, runtime, has_map):
    g = fp32(3)
    chances = g.Softmax("x")
    label = g.ArrayFeatureExtractor([1, 2, 3], g.ArgMax(chances, axis=1))
    g.gives(label=label, p=g.ZipMap(chances, classlabels_int64s=[1, 2, 3]) if has_map else chances)
    model = load(g, runtime, ["p"])
    assert model.labels == model.output_names == ("1", "2", "3")


@pytest.mark.parametrize("runtime", ["fused", "onnxruntime"])
def test_an_engine_takes_inputs_by_name(load, runtime):
    g = fp32()
    model = load(g.gives(g.Sub("a", "b")), runtime, a=(FLOAT, 2), b=(FLOAT, 1))
    columns = {"id": ["u", "v"], "b": [1, None], "a_1": [8, 0], "a_0": [5, 0]}
    for rows in (pa.table(columns), {"b": [1, None], "a": [[5, 8], [0, 0]]}):
        np.testing.assert_array_equal(scores(model, rows), [[4, 7], [np.nan] * 2])
    with pytest.raises(mpiinfer.InputError, match="pass a dict of a, b"):
        scores(model, (np.ones((2, 2)), np.ones((2, 1))))
    with pytest.raises(mpiinfer.InputError, match="differ in length"):
        scores(model, {"b": [1, 2], "a": [[5, 8], [0]]})


def test_a_numpy_number_beside_a_gap_is_no_gap(load):
    g = fp32(1)
    found = scores(load(g.gives(g.Neg("x")), "fused"), {"x": [np.float32(2), np.int64(3), None]})
    np.testing.assert_array_equal(found[:, 0], [-2, -3, np.nan])


def test_dynamic_quantisation_takes_each_rows_own_scale(load):
    g = fp32(6)
    model = load(g.gives(g.DequantizeLinear(*g.DynamicQuantizeLinear("x", outputs=3))))
    assert "a row at a time" in model.notes[0]
    rows = g.rows(4) * np.float32([[1], [1000], [0.001], [1]])
    errors = np.abs(scores(model, rows) - rows).max(axis=1) / np.abs(rows).max(axis=1)
    assert errors.max() < 0.005


MIXING = {
    "a mean": lambda g: g.Sub("x", g.ReduceMean("x", [0])),
    "a bound that made-up rows never meet": lambda g: g.Min("x", g.Add(g.ReduceMin("x"), 1e6)),
    "a running sum": lambda g: g.CumSum("x", 0),
    "a softmax": lambda g: g.Softmax("x", axis=0),
    "the first row": lambda g: g.Sub("x", g.Gather("x", 0)),
    "the order": lambda g: g.Slice("x", [-1], [-(2**62)], [0], [-1]),
    "the count": lambda g: g.Div("x", g.Cast(g.Size("x"), to=FLOAT)),
    "a filter": lambda g: g.Compress("x", g.Greater(g.Gather("x", 0, axis=1), 0.5), axis=0),
    "batch statistics": lambda g: g.BatchNormalization("x", *g.positive(4, 6), training_mode=1),
}


@pytest.mark.parametrize("kind", MIXING)
def test_rows_that_affect_each_other_are_refused(load, kind):
    g = fp32(6)
    with pytest.raises(mpiinfer.InputError, match=r"model\.onnx: its rows affect each other: .*; "):
        load(g.gives(MIXING[kind](g)), "onnxruntime")


@pytest.mark.parametrize("batch", [1, 6])
@pytest.mark.parametrize("kind", ["a mean", "a running sum", "a softmax", "batch statistics"])
def test_a_fixed_batch_does_not_hide_that(load, kind, batch):
    g = fp32(6, batch=batch)
    with pytest.raises(mpiinfer.InputError, match=r"rows affect each other|mixes rows"):
        load(g.gives(MIXING[kind](g)))


def test_mixing_that_only_real_rows_show_is_refused_before_any_answer(load):
    g = fp32(2)
    model = load(g.gives(g.CumSum(g.Relu(g.Sub("x", 1e4)), 0)))
    with pytest.raises(mpiinfer.InputError, match="rows affect each other"):
        scores(model, 1e5 * g.positive(9, 2))


@pytest.mark.parametrize(
    "noise",
    [
        lambda g: g.RandomNormalLike("x"),
        lambda g: g.Bernoulli("x"),
        lambda g: g.Dropout("x", 0.5, True),
    ],
)
def test_a_random_output_is_refused_unless_it_is_left_out(load, noise):
    g = fp32(3)
    g.gives(sample=g.Add("x", noise(g)), mean=g.Neg("x"))
    with pytest.raises(mpiinfer.InputError, match=r"answers are random: .*--outputs"):
        load(g)
    assert scores(load(g, "fused", ["mean"]), [[1, 2, 3]]).tolist() == [[-1, -2, -3]]


@pytest.mark.parametrize("runtime", ["fused", "onnxruntime"])
def test_outputs_come_in_the_order_asked_and_need_only_their_inputs(load, runtime):
    g = fp32()
    g.gives(a=g.Neg("x"), b=g.Add("x", "z"), c=g.Greater("x", 0.0))
    inputs = {"x": (FLOAT, 1), "z": (FLOAT, 1)}
    assert load(g, runtime, **inputs).output_names == ("a", "b", "c")
    model = load(g, runtime, "c, a", **inputs)
    assert (model.inputs, model.output_names) == (1, ("c", "a"))
    assert scores(model, [[2], [-3]]).tolist() == [[1, -2], [0, 3]]
    for wrong, complaint in (("d", "none of its outputs; choose among a, b, c"), ("a,a", "twice")):
        with pytest.raises(mpiinfer.InputError, match=complaint):
            load(g, runtime, wrong, **inputs)


def stump(g, x, **labels):
    """Class 0 below 0.5 and for NaN, and else class 2."""
    return g.TreeEnsembleClassifier(
        x,
        nodes_treeids=[0] * 3,
        nodes_nodeids=[0, 1, 2],
        nodes_featureids=[0] * 3,
        nodes_modes=["BRANCH_LEQ", "LEAF", "LEAF"],
        nodes_values=[0.5, 0, 0],
        nodes_truenodeids=[1, 0, 0],
        nodes_falsenodeids=[2, 0, 0],
        nodes_missing_value_tracks_true=[1, 0, 0],
        class_treeids=[0, 0],
        class_nodeids=[1, 2],
        class_ids=[0, 2],
        class_weights=[1.0, 1.0],
        outputs=2,
        **labels,
    )


@pytest.mark.parametrize("names", [["é", "b", "c"], [7, -3, 2**40]])
def test_a_tree_gives_its_own_labels_and_takes_nan(load, names):
    g = fp32(1)
    labels = {f"classlabels_{'strings' if 'b' in names else 'int64s'}": names}
    label, chances = stump(g, "x", **labels)
    model = load(g.gives(g.Identity(label), g.ZipMap(chances, **labels)))
    assert model.labels == model.output_names == tuple(map(str, names))
    assert mpiinfer.Engine(model, "cpu").classify([0, 1, np.nan, np.inf]).tolist() == [0, 2, 0, -1]


def impute(g, x):
    return g.Imputer(x, imputed_value_floats=[5.0], replaced_value_float=np.nan)


def column(g, place):
    return g.Gather("x", [place], axis=1)


@pytest.mark.parametrize(
    ("make", "answered"),
    [
        (lambda g: g.Relu(g.Floor("x")), [False, False]),
        (lambda g: g.Relu(impute(g, g.Mul("x", [2.0, 3.0]))), [True, True]),
        (lambda g: g.Add(impute(g, column(g, 1)), g.Relu(column(g, 0))), [False, True]),
        (lambda g: g.Add(impute(g, "x"), g.Relu(column(g, 1))), [True, False]),
        (lambda g: impute(g, g.Relu("x")), [False, False]),
        (lambda g: g.Where(g.Equal("x", "x"), "x", 0.0), [True, True]),
        (lambda g: g.Relu(g.Where(g.IsNaN("x"), 0.0, "x")), [True, True]),
    ],
)
def test_a_missing_value_goes_only_where_the_model_handles_it(load, make, answered):
    g = fp32(2)
    found = scores(load(g.gives(make(g))), [[np.nan, 1], [1, np.nan], [1, 1], [1, -np.inf]])
    assert (~np.isnan(found).any(axis=1)).tolist() == [*answered, True, False]


def test_a_class_for_each_pixel_is_no_label(load):
    g = fp32(3, 2)
    model = load(g.gives(g.ArgMax("x", axis=1, keepdims=0)))
    assert not model.is_classifier
    assert scores(model, rows := g.rows()).tolist() == rows.argmax(axis=1).tolist()


def test_whole_numbers_that_float32_would_round_are_not_written(load):
    g = fp32()
    engine = mpiinfer.Engine(load(g.gives(g.Add("x", 1)), x=(INT64, 1)), "cpu")
    assert engine.scores([2**24 - 1]).tolist() == [[2**24]]
    with pytest.raises(mpiinfer.InputError, match="float32 would round"):
        engine.scores([2**24])


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda g: g.Equal("x", 2**24 + 1), [0, 1]),
        (lambda g: g.Sub(g.Cast("x", to=11), g.Constant(value=LARGE)), [0, 1]),
        (lambda g: g.Cast("x", to=TensorProto.UINT8), [0, 1]),
    ],
)
def test_what_needs_exact_whole_numbers_is_not_fused(load, make, expected):
    g = fp32()
    model = load(g.gives(g.Cast(make(g), to=FLOAT)), x=(INT64, 1))
    assert scores(model, [2**24, 2**24 + 1]).ravel().tolist() == expected


def test_the_gap_between_two_timestamps_is_exact(load):
    g = fp32()
    g.gives(g.Sub(g.Cast("end", to=11), g.Cast("start", to=11)))
    model = load(g, start=(INT64, 1), end=(INT64, 1))
    assert scores(model, [[1_700_000_000, 1_700_000_040]]).tolist() == [[40]]


def test_rows_on_another_axis(load):
    g = fp32()
    model = model_of(g.gives(g.CumSum("x", 0)))
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", FLOAT, [3, "batch", 2]))
    g.model = lambda: model
    assert_close(scores(load(g), rows := g.normal(5, 3, 2)), rows.cumsum(axis=1).reshape(5, -1))


@pytest.mark.parametrize(
    ("opset", "dtype"), [(6, "f4"), (onnx.defs.onnx_opset_version(), "f4"), (20, "f8")]
)
def test_an_opset_or_a_type_that_the_library_lacks_is_converted(load, opset, dtype):
    g = Graph(1, 5, opset=opset, dtype=dtype)
    g.gives(g.Abs(g.Conv("x", g.normal(2, 1, 3))))
    assert_close(mpiinfer.Engine(load(g), "cpu", "fp32").scores(rows := g.rows()), g.answers(rows))


def test_a_free_width_is_taken_from_each_call(load):
    g = fp32("width")
    engine = mpiinfer.Engine(load(g.gives(g.CumSum("x", 1))), "cpu")
    for width in (3, 1, 2, 4, 5, 3):
        assert_close(engine.scores(rows := g.normal(4, width)), rows.cumsum(axis=1))
    assert engine.scores(pa.table({"id": [7], "x": [[1, 2]]})).tolist() == [[1, 3]]
    assert (engine.backend, engine.precision) == ("cpu", "fp32")


def test_advice_to_use_or_install_onnx_runtime_is_given_only_where_it_would_help(load, monkeypatch):
    def message(make, runtime):
        g = fp32(1, 6)
        with pytest.raises(mpiinfer.InputError) as caught:
            load(g.gives(make(g)), runtime)
        return str(caught.value)

    def conv(g):
        return g.Conv("x", g.normal(2, 1, 3))

    hopeless = [
        lambda g: g.Relu("x", domain="com.other"),
        lambda g: g.Erfc(conv(g)),
        lambda g: g.MatMul(conv(g), g.normal(5, 2)),
        lambda g: g.Sub(conv(g), g.ReduceMean("x")),
    ]
    assert "leave out --runtime fused" in message(conv, "fused")
    assert not [make for make in hopeless if "ONNX Runtime" in message(make, "fused")]
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "run `pip install onnxruntime`" in message(conv, "auto")
    assert not [make for make in hopeless if "pip" in message(make, "auto")]
    assert load(plain_graph((3, 2), None)).outputs == 2


def test_a_damaged_byte_gives_a_model_or_a_message(tmp_path):
    whole, rng = model_of(small_cnn(batch=1)).SerializeToString(), np.random.default_rng(0)
    path, places = tmp_path / "model.onnx", [*range(420), *range(len(whole) - 90, len(whole))]
    for at in rng.choice(places, 150):
        path.write_bytes(whole[:at] + bytes([rng.integers(256)]) + whole[at + 1 :])
        try:
            outcome = f"{path}: {mpiinfer.load(path).outputs} outputs"
        except mpiinfer.InputError as error:
            outcome = str(error)
        assert outcome.startswith(f"{path}: ")
