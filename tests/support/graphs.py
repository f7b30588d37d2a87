"""ONNX graphs for tests, and their answers from the `onnx` package's own float64 evaluator."""

import itertools
import math
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

import mpiinfer
from mpiinfer.model import steps
from mpiinfer.model.activations import ACTIVATIONS
from mpiinfer.model.network import Network

_ML = {"Scaler", "Normalizer", "Binarizer", "ZipMap", "ArrayFeatureExtractor", "Imputer"}
_ML |= {"LinearClassifier", "LinearRegressor", "LabelEncoder", "OneHotEncoder"}
_ML |= {"TreeEnsembleClassifier"}


# The evaluator's own versions of these three round to float32.


class Erf(OpRun):
    def _run(self, x):
        return (np.vectorize(math.erf)(x).astype(x.dtype),)


class Gelu(OpRun):
    def _run(self, x, approximate):
        smooth = np.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))
        curve = smooth if approximate == "tanh" else np.vectorize(math.erf)(x / 2**0.5)
        return ((x * (1 + curve) / 2).astype(x.dtype),)


class LayerNormalization(OpRun):
    def _run(self, x, gain, bias=0, *, axis, epsilon, stash_type):
        axes = tuple(range(axis % x.ndim, x.ndim))
        mean, inverse = x.mean(axes, keepdims=True), (x.var(axes, keepdims=True) + epsilon) ** -0.5
        return ((x - mean) * inverse * gain + bias, mean, inverse)[: len(self.output)]


class Graph:
    """`graph.Relu(x)` adds a node and gives its output's name. Other inputs become constants."""

    def __init__(self, *row_shape, batch="rows", opset=20, dtype=np.float64, seed=0):
        self.shape, self.opset, self.dtype = (batch, *row_shape), opset, np.dtype(dtype)
        self.rng = np.random.default_rng(seed)
        self.nodes, self.tensors, self.outputs = [], [], []
        self._numbers = itertools.count()

    def __getattr__(self, operator):
        def add(*inputs, outputs=1, **attributes):
            names = [f"v{next(self._numbers)}" for _ in range(outputs)]
            inputs = [each if isinstance(each, str) else self.constant(each) for each in inputs]
            attributes.setdefault("domain", "ai.onnx.ml" if operator in _ML else "")
            self.nodes.append(helper.make_node(operator, inputs, names, **attributes))
            return names[0] if outputs == 1 else names

        return add

    def constant(self, values):
        array = np.asarray(values)
        if array.dtype.kind == "f":
            array = array.astype(self.dtype)
        self.tensors.append(numpy_helper.from_array(array, f"c{next(self._numbers)}"))
        return self.tensors[-1].name

    def normal(self, *shape, scale=1.0):
        return self.rng.normal(0, scale, shape)

    def positive(self, *shape):
        return self.rng.uniform(0.5, 2, shape)

    def dense(self, x, inputs, outputs, gain=1.0):
        weight = self.normal(outputs, inputs, scale=(gain / inputs) ** 0.5)
        return self.Gemm(x, weight, self.normal(outputs, scale=0.1), transB=1)

    def gives(self, *outputs, **named):
        self.outputs = list(outputs)
        for name, value in named.items():
            self.nodes.append(helper.make_node("Identity", [value], [name]))
            self.outputs.append(name)
        return self

    def model(self):
        kind = helper.np_dtype_to_tensor_dtype(self.dtype)
        graph = helper.make_graph(
            self.nodes,
            "test",
            [helper.make_tensor_value_info("x", kind, self.shape)],
            [helper.make_tensor_value_info(n, kind, None) for n in self.outputs],
            self.tensors,
        )
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("ai.onnx.ml", 2)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=9)

    def save(self, path, **options):
        onnx.save(self.model(), path, **options)
        return path

    def network(self, precision="fp32"):
        """As if it were stored in that precision. The graph is float64 for the reference's sake."""
        with tempfile.TemporaryDirectory() as folder:
            network = mpiinfer.load(self.save(Path(folder) / "model.onnx"), runtime="fused")
        return replace(network.held_for(precision), is_float64=precision == "fp64")

    def rows(self, count=24):
        return self.normal(count, *self.shape[1:]).astype(np.float32)

    def answers(self, rows):
        """The outputs side by side."""
        evaluator = ReferenceEvaluator(self.model(), new_ops=[Erf, Gelu, LayerNormalization])
        size = self.shape[0] if isinstance(self.shape[0], int) else len(rows)
        batches = np.split(rows.astype(self.dtype), len(rows) // size)
        with np.errstate(all="ignore"):
            results = [evaluator.run(None, {"x": batch}) for batch in batches]
        return np.vstack([np.hstack([np.reshape(y, (size, -1)) for y in ys]) for ys in results])


def assert_close(scores, exact, tolerance=None):
    """By default, as close as the scores' own type should be."""
    assert scores.shape == exact.shape
    tolerance = tolerance or {"float32": 2e-5, "float64": 1e-13}[scores.dtype.name]
    assert np.abs(scores - exact).max() <= tolerance * np.abs(exact).max(), "scores are off"


def residual_graph(inputs, width, blocks, outputs, **options):
    """Scaled inputs, then pre-norm blocks of LayerNorm, dense, GELU and dense."""
    g = Graph(inputs, **options)
    x = g.dense(g.Div(g.Sub("x", g.normal(inputs)), g.positive(inputs)), inputs, width)
    for _ in range(blocks):
        normed = g.LayerNormalization(
            x, g.positive(width), g.normal(width, scale=0.1), epsilon=2.0**-17
        )
        x = g.Add(x, g.dense(g.Gelu(g.dense(normed, width, width, 2)), width, width))
    return g.gives(g.dense(x, width, outputs))


def equation_of_state():
    """A float64 graph and its rows: pressures of 101325 +- 0.05 Pa, which it standardises."""
    g, centre, spread = Graph(3), np.array([101325, 293.15, 0]), np.array([0.05, 0.001, 1])
    hidden = g.Tanh(g.dense(g.Div(g.Sub("x", centre), spread), 3, 16))
    return g.gives(y=g.dense(hidden, 16, 2)), centre + spread * g.normal(120, 3)


def plain_graph(widths, activation, **options):
    g, x = Graph(widths[0], **options), "x"
    for index, sizes in enumerate(itertools.pairwise(widths)):
        x = g.dense(getattr(g, activation)(x) if index else x, *sizes, gain=2)
    return g.gives(x)


def functions_in(precision):
    return [name for name in ACTIVATIONS if name != "to_float32" or precision == "fp64"]


def every_step_network(precision="fp32"):
    """Each function and each other kind of step, on 3 values that a dense step keeps positive."""
    rng = np.random.default_rng(0)
    weight, ones = rng.uniform(-0.2, 0.2, (3, 5)).astype("f4"), np.ones(3, "f4")
    program = [
        steps.Dense(0, weight, np.float32([2, 3, 4])),
        steps.Scale(1, 3 * ones, np.float32([3, -2, 1]), -ones / 2),
        steps.Reduce(2, "sum"),
        steps.Reduce(2, "largest"),
    ]
    for name in functions_in(precision):
        source = 1 if name in ("log", "sqrt", "reciprocal", "positive") else 2
        program.append(steps.Activate(source, 3, name, (0.25, 3.0)))
    sources = itertools.cycle([(2, 1), (3, 2), (2, 4)])  # 3 and 4 are 1 wide
    program += [steps.Combine(next(sources), 3, name) for name in steps.COMBINATIONS]
    program += [steps.Softmax(2, 3), steps.Softmax(2, 3, True), steps.Normalise(2, 3, 0.5)]
    cells = np.array([(n, j) for n, step in enumerate(program) for j in range(step.outputs)])
    program.append(steps.Pick(tuple(range(1, len(program) + 1)), *cells.T))
    network = Network(5, tuple(program), tuple(map(str, range(len(cells)))))
    return replace(network.held_for(precision), is_float64=precision == "fp64")


_CURVES = [
    *(
        lambda g, x, name=name: getattr(g, name)(x)
        for name in ("Relu", "Tanh", "Sigmoid", "Gelu", "Softplus", "Sin", "Cos", "Erf", "Abs")
    ),
    lambda g, x: g.LeakyRelu(x, alpha=0.25),
    lambda g, x: g.Elu(x, alpha=0.5),
    lambda g, x: g.Gelu(x, approximate="tanh"),
    lambda g, x: g.Mul(x, g.Sigmoid(x)),
    lambda g, x: g.Exp(g.Clip(x, -3.0, 1.5)),
    lambda g, x: g.Log(g.Sqrt(g.Add(g.Mul(x, x), 1.5))),
    lambda g, x: g.Softmax(x),
    lambda g, x: g.LogSoftmax(x),
    lambda g, x: g.Sub(x, g.ReduceMax(x, [1])),
    lambda g, x: g.Div(x, g.Add(g.ReduceL1(x, [1]), 1.0)),
    lambda g, x: g.Where(g.Greater(x, 0.0), x, g.Tanh(x)),
]


def random_graph(seed, size, widest):
    """Each move may read any earlier value, so buffers overlap in life in every way."""
    rng = np.random.default_rng(seed)
    inputs = int(rng.integers(1, widest + 1))
    g = Graph(inputs, seed=seed)
    values, unread = [("x", inputs)], set()

    def take():
        name, width = values[-1] if rng.random() < 0.7 else values[rng.integers(len(values))]
        unread.discard((name, width))
        return name, width

    for _ in range(size):
        (x, width), move = take(), rng.integers(10)
        if move < 2:
            outputs = int(rng.integers(1, widest + 1))
            x, width = g.dense(x, width, outputs), outputs
        elif move < 5:
            x = _CURVES[rng.integers(len(_CURVES))](g, x)
        elif move == 5:
            norm = g.positive(width), g.normal(width), g.normal(width), g.positive(width)
            x = g.BatchNormalization(x, *norm, epsilon=2.0**-17)
        elif move == 6:  # a large epsilon keeps a nearly constant row well-conditioned
            x = g.LayerNormalization(x, g.positive(width), g.normal(width), epsilon=0.125)
        elif move == 7:
            other, other_width = take()
            if other_width not in (1, width):
                other = g.dense(other, other_width, width)
            x = getattr(g, rng.choice(["Add", "Sub", "Mul", "Max", "Min"]))(x, other)
        elif move == 8:
            columns = rng.integers(width, size=rng.integers(1, width + 1))
            x, width = g.Gather(x, columns, axis=1), len(columns)
        else:
            other, other_width = take()
            x, width = g.Concat(x, other, axis=1), width + other_width
        values.append((x, width))
        unread.add((x, width))
    return g.gives(*(name for name, _ in sorted(unread)))
