"""Models that are not dense, each with its answers in plain float64."""

import numpy as np
import onnx
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view
from onnx import TensorProto, helper, numpy_helper

from tests.support.graphs import Graph

PLANS, CLASSES = ["007", "NA", "basic", "plus, yearly"], ["leaves", "stays", "upgrades"]


def model_of(graph, **inputs):
    """With these inputs in place of x, each as (ONNX type, *shape of a row)."""
    model = graph.model()
    if inputs:
        del model.graph.input[:]
    for name, (kind, *shape) in inputs.items():
        model.graph.input.append(helper.make_tensor_value_info(name, kind, ["rows", *shape]))
    for output in model.graph.output:
        output.ClearField("type")
    return model


def saved(path, graph, **inputs):
    onnx.save(model_of(graph, **inputs), path)
    return path


def _weights(graph):
    arrays = map(numpy_helper.to_array, graph.tensors)
    return [array.astype(float) for array in arrays if array.dtype.kind == "f"]


def _softmax(logits):
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def small_cnn(batch="rows", channels=6):
    """For 16 x 16 images. A fixed batch is baked into its Reshape, as PyTorch does it."""
    g, x = Graph(1, 16, 16, batch=batch, dtype=np.float32), "x"
    for shape in ((channels, 1, 5, 5), (16, channels, 3, 3)):
        x = g.Relu(g.Conv(x, g.normal(*shape, scale=0.2), g.normal(shape[0], scale=0.1)))
        x = g.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    x = g.Reshape(x, [batch if isinstance(batch, int) else -1, 64])
    return g.gives(g.Softmax(g.dense(g.Relu(g.dense(x, 64, 32)), 32, 10, gain=4)))


def cnn_scores(rows, channels=6):
    *convolutions, first, first_bias, last, last_bias = _weights(small_cnn(channels=channels))
    x = np.reshape(rows, (-1, 1, 16, 16)).astype(float)
    for weight, bias in zip(convolutions[::2], convolutions[1::2], strict=True):
        windows = sliding_window_view(x, weight.shape[2:], (2, 3))
        x = np.maximum(np.einsum("nchwij,ocij->nohw", windows, weight) + bias[:, None, None], 0)
        x = x.reshape(*x.shape[:2], x.shape[2] // 2, 2, -1, 2).max(axis=(3, 5))
    hidden = np.maximum(x.reshape(len(x), -1) @ first.T + first_bias, 0)
    return _softmax(hidden @ last.T + last_bias)


def _pipeline(has_map):
    g = Graph(dtype=np.float32)
    age = g.Imputer("age", imputed_value_floats=[40.0], replaced_value_float=np.nan)
    numbers = g.Scaler(g.Concat(age, "spend", axis=1), offset=[40.0, 8], scale=[0.125, 0.25])
    plan = g.Reshape(g.OneHotEncoder("plan", cats_strings=PLANS, zeros=0), [-1, len(PLANS)])
    hidden = g.Relu(g.dense(g.Concat(numbers, plan, axis=1), 2 + len(PLANS), 32))
    chances = g.Softmax(g.dense(hidden, 32, len(CLASSES), gain=4))
    if not has_map:
        return g.gives(chances)
    label = g.ArrayFeatureExtractor(np.array(CLASSES, object), g.ArgMax(chances, axis=1))
    return g.gives(label=label, chances=g.ZipMap(chances, classlabels_strings=CLASSES))


def table_pipeline(has_map=True):
    """As skl2onnx writes an imputer, a scaler, a one-hot encoder and an MLP. Only age may lack."""
    number, text = (TensorProto.FLOAT, 1), (TensorProto.STRING, 1)
    return model_of(_pipeline(has_map), age=number, plan=text, spend=number)


def table_rows(count, seed=0):
    """In another order than the model's inputs."""
    rng = np.random.default_rng(seed)
    age, spend = rng.normal((40, 8), (8, 4), (count, 2)).astype(np.float32).T
    plan = pa.array(PLANS).take(rng.integers(len(PLANS), size=count))
    age = pa.array(age.copy(), mask=rng.random(count) < 0.1)
    return pa.table({"spend": spend.copy(), "plan": plan, "age": age})


def table_scores(table):
    first, first_bias, last, last_bias = _weights(_pipeline(has_map=False))
    age, spend = (table[name].to_numpy().astype(float) for name in ("age", "spend"))
    plan = np.equal.outer(table["plan"].to_pylist(), PLANS)
    x = np.column_stack([(np.nan_to_num(age, nan=40) - 40) / 8, (spend - 8) / 4, plan])
    return _softmax(np.maximum(x @ first.T + first_bias, 0) @ last.T + last_bias)


FIRST_ID = 2**40  # far past what float32 holds exactly


def embedding():
    """Takes 3 ids from FIRST_ID to FIRST_ID + 8. Its mean's last bits depend on a row's place."""
    g = Graph(dtype=np.float32)
    vectors = g.Gather(g.normal(9, 37), g.Sub("ids", FIRST_ID))
    return model_of(g.gives(g.ReduceMean(vectors, [2], keepdims=0)), ids=(TensorProto.INT64, 3))


def embedding_rows(count):
    return FIRST_ID + np.random.default_rng(0).integers(9, size=(count, 3))


def embedding_scores(rows):
    table = numpy_helper.to_array(embedding().graph.initializer[1])
    return table.astype(float).mean(axis=1)[rows - FIRST_ID]
