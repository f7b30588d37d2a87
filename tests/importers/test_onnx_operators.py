"""Each way to write a dense network in ONNX, against the `onnx` package's own evaluator."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import mpiinfer
from mpiinfer.model.steps import operation_name
from tests.support.graphs import Graph, assert_close

END = 2**63 - 1


def check(graph):
    network, rows = graph.network(), graph.rows()
    assert_close(mpiinfer.Engine(network, "cpu").scores(rows), graph.answers(rows), 3e-6)
    return network


def step_names(network):
    return " ".join(
        operation_name(step) + f":{step.activation}"
        if isinstance(getattr(step, "activation", None), str)
        else operation_name(step)
        for step in network.steps
    )


def batch_size(g):
    return g.Unsqueeze(g.Gather(g.Shape("x"), 0), [0])


def squeezed_if_single(g, x):
    def branch(operator, *inputs):
        output = helper.make_tensor_value_info(operator, TensorProto.DOUBLE, None)
        node = helper.make_node(operator, [x, *inputs], [operator])
        return helper.make_graph([node], operator, [], [output])

    is_single = g.Equal(g.Gather(g.Shape(x), [1]), [1])
    return g.If(
        is_single, then_branch=branch("Squeeze", g.constant([1])), else_branch=branch("Neg")
    )


ON_SIX_VALUES = {
    "gemm with factors": lambda g: g.Gemm("x", g.normal(6, 3), g.normal(1, 3), alpha=0.5, beta=2.0),
    "gemm of transposes": lambda g: g.Gemm(g.Transpose("x"), g.normal(3, 6), transA=1, transB=1),
    "weights on the left": lambda g: g.Transpose(g.MatMul(g.normal(3, 6), g.Transpose("x"))),
    "a vector of weights": lambda g: g.MatMul("x", g.normal(6)),
    "computed weights": lambda g: g.MatMul(
        "x", g.Div(w := g.constant(g.normal(6, 2)), g.ReduceL2(w, [0]))
    ),
    "constants on the left": lambda g: g.Div(g.normal(6), g.Sub(9.0, g.Max(g.normal(6), "x"))),
    "selu, celu, prelu": lambda g: g.PRelu(g.Celu(g.Selu("x"), alpha=0.5), g.normal(6)),
    "hard curves": lambda g: g.Sum(g.HardSwish("x"), g.HardSigmoid("x"), g.Softsign("x")),
    "mish and sign": lambda g: g.Mean(g.Mish("x"), g.Sign("x"), g.Neg("x")),
    "one bound": lambda g: g.Add(g.Clip("x", "", 0.5), g.Clip("x", -0.25)),
    "powers": lambda g: g.Sum(g.Pow("x", 3.0), g.Pow(10.0, "x"), g.Pow(g.Softplus("x"), -1.5)),
    "a cube root, also of 0": lambda g: g.Pow(g.Relu("x"), 1 / 3),
    "logic": lambda g: g.Where(
        g.And(g.LessOrEqual("x", 1.0), g.Not(g.Less("x", g.normal(6)))), "x", 7.0
    ),
    "an unused branch that is NaN": lambda g: g.Where(g.Greater("x", 0.0), g.Log("x"), "x"),
    "a constant choice": lambda g: g.Where(np.arange(6) % 2 == 0, "x", g.Tanh("x")),
    "a mask as floats": lambda g: g.Mul("x", g.Cast(g.GreaterOrEqual("x", 0.5), to=11)),
    "reductions": lambda g: g.Concat(
        *(getattr(g, f"Reduce{kind}")("x", [-1]) for kind in ("Mean", "Min", "Prod", "SumSquare")),
        axis=1,
    ),
    "unit length": lambda g: g.LpNormalization("x"),
    "uneven split": lambda g: g.Mul(*g.Split("x", [2, 3, 1], axis=1, outputs=3)[1:]),
    "even split": lambda g: g.Split("x", axis=-1, num_outputs=3, outputs=3)[2],
    "a sequence": lambda g: g.SequenceAt(g.SplitToSequence("x", axis=1, keepdims=0), -2),
    "slices": lambda g: g.Slice(g.Slice("x", [0, 1], [END, END]), [-1], [-END], [1], [-2]),
    "gather through transposes": lambda g: g.Transpose(g.GatherND(g.Transpose("x"), [[4], [0]])),
    "tile and expand": lambda g: g.Add(
        g.Tile("x", [1, 2]), g.Expand(g.Gather("x", [3], axis=1), [12])
    ),
    "a column of ones": lambda g: g.Concat(
        "x",
        g.ConstantOfShape(
            g.Concat(batch_size(g), [1], axis=0), value=numpy_helper.from_array(np.ones(1))
        ),
        axis=1,
    ),
    "targets in one column": lambda g: g.Reshape(g.dense("x", 6, 3), [-1, 1]),
    "a constant branch": lambda g: squeezed_if_single(g, g.dense("x", 6, 1)),
    "nothing": lambda g: g.Dropout(g.Cast(g.Identity("x"), to=11)),
}
ON_IMAGES = {
    "flatten": lambda g: g.dense(g.Flatten("x"), 24, 2),
    "view by shape": lambda g: g.dense(
        g.Reshape("x", g.Concat(batch_size(g), [-1], axis=0)), 24, 2
    ),
    "channels last": lambda g: g.dense(
        g.Reshape(g.Transpose("x", perm=[0, 2, 3, 1]), [0, -1]), 24, 2
    ),
    "dense on the last axis": lambda g: g.Tanh(g.MatMul("x", g.normal(4, 5))),
    "tokens as rows": lambda g: g.Softmax(g.dense(g.Reshape("x", [-1, 4]), 4, 3)),
    "norm by channel": lambda g: g.BatchNormalization("x", *g.positive(4, 2)),
    "instance norm": lambda g: g.InstanceNormalization("x", *g.normal(2, 2)),
    "layer norm of two axes": lambda g: g.LayerNormalization("x", g.normal(3, 4), axis=-2),
    "softmax of a middle axis": lambda g: g.LogSoftmax("x", axis=2),
    "mean of two axes": lambda g: g.ReduceMean("x", [1, 3], keepdims=0),
}


@pytest.mark.parametrize("batch", ["rows", 1, 6])
@pytest.mark.parametrize("name", ON_SIX_VALUES | ON_IMAGES)
def test_with_a_free_or_a_baked_in_batch(name, batch):
    g = Graph(*((2, 3, 4) if name in ON_IMAGES else (6,)), batch=batch)
    check(g.gives((ON_SIX_VALUES | ON_IMAGES)[name](g)))


@pytest.mark.parametrize("batch", [1, 4])
def test_a_batch_that_is_baked_into_shapes_and_constants(batch):
    g = Graph(2, 3, batch=batch)
    flat = g.Add(g.Reshape("x", [batch, 6]), np.tile(g.normal(6), (batch, 1)))
    check(g.gives(g.Squeeze(g.dense(g.Slice(flat, [0], [batch]), 6, 1))))


def test_a_model_that_flattens_its_one_row_to_a_vector():
    g = Graph(2, 3, batch=1)
    check(g.gives(g.Softmax(g.MatMul(g.Reshape("x", [-1]), g.normal(6, 3)), axis=0)))


def test_a_model_that_was_traced_on_a_single_row():
    g = Graph(batch=6)
    weight, rows = g.normal(6, 2), g.normal(5, 6)
    network = g.gives(g.MatMul("x", weight)).network()
    assert_close(mpiinfer.Engine(network, "cpu").scores(rows), rows @ weight)


def test_a_huge_baked_in_batch_costs_nothing():
    g = Graph(600, batch=789_444)
    assert g.gives(g.Reshape(g.dense("x", 600, 4), [789_444, 2, 2])).network().outputs == 4


def test_settings_as_attributes_at_opset_9():
    g = Graph(2, 3, opset=9)
    part = g.Slice(g.Clip("x", min=-0.5, max=1.0), starts=[1], ends=[3], axes=[2])
    left, right = g.Split(g.Flatten(part), axis=1, split=[1, 3], outputs=2)
    total = g.Unsqueeze(g.ReduceSum(right, axes=[1], keepdims=0), axes=[1])
    check(g.gives(g.Concat(total, g.Squeeze(g.Unsqueeze(left, axes=[2]), axes=[2]), axis=1)))


def test_softmax_before_opset_13_takes_in_all_later_axes():
    g = Graph(2, 3, opset=11)
    scores = mpiinfer.Engine(g.gives(g.Softmax("x")).network(), "cpu").scores(rows := g.rows())
    powers = np.exp(rows.reshape(-1, 6).astype(float))
    assert_close(scores, powers / powers.sum(axis=1, keepdims=True))


def layer_norm_by_hand(g, x, gain_first=False):
    gaps = g.Sub(x, g.ReduceMean(x, [-1]))
    variance = g.ReduceMean(g.Pow(gaps, 2.0), [-1])
    if gain_first:  # as Keras writes it
        inverse = g.Reciprocal(g.Sqrt(g.Add(g.Max(variance, 0.0), 1e-3)))
        return g.Add(g.Mul(gaps, g.Mul(inverse, g.normal(8))), g.normal(8))
    return g.Add(g.Mul(g.Div(gaps, g.Sqrt(g.Add(variance, 1e-5))), g.normal(8)), g.normal(8))


def gelu_by_hand(g, x, root=2**0.5):
    return g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, root)), 1.0)), 0.5)


def tanh_gelu_by_hand(g, x):
    inner = g.Mul(g.Add(x, g.Mul(0.044715, g.Pow(x, 3.0))), 0.7978845608)
    return g.Mul(g.Mul(0.5, x), g.Add(1.0, g.Tanh(inner)))


def softplus_by_hand(g, x, threshold=20.0):
    return g.Where(g.Greater(x, threshold), x, g.Softplus(x))


@pytest.mark.parametrize(
    ("middle", "steps"),
    [
        (gelu_by_hand, "dense:gelu dense"),
        (tanh_gelu_by_hand, "dense:gelu_tanh dense"),
        (softplus_by_hand, "dense:softplus dense"),
        (lambda g, x: g.Mul(g.Sigmoid(x), x), "dense:silu dense"),
        (lambda g, x: g.Div(1.0, g.Add(1.0, g.Exp(g.Neg(x)))), "dense:sigmoid dense"),
        (layer_norm_by_hand, "dense normalise dense"),
        (lambda g, x: layer_norm_by_hand(g, x, gain_first=True), "dense normalise dense"),
        (lambda g, x: g.Relu(g.BatchNormalization(x, *g.positive(4, 8))), "dense:relu dense"),
        (lambda g, x: g.Mul(g.Sin(g.Mul(x, 3.0)), g.normal(8)), "dense:sin dense"),
        (lambda g, x: (g.Conv(x, g.normal(2)), g.Tanh(x), x)[-1], "dense dense"),
    ],
)
def test_what_is_spelled_out_is_fused_and_what_is_dead_is_dropped(middle, steps):
    g = Graph(5, dtype="f4")
    g.gives(g.dense(middle(g, g.dense("x", 5, 8)), 8, 2))
    assert step_names(g.network()) == steps
    g.nodes = [node for node in g.nodes if node.op_type != "Conv"]
    check(g)


@pytest.mark.parametrize(
    "middle",
    [
        lambda g, x: gelu_by_hand(g, x, root=1.414),
        lambda g, x: softplus_by_hand(g, x, threshold=1.0),
        lambda g, x: g.Mul(x, g.Sigmoid(g.Mul(x, np.r_[np.ones(7), 2]))),
        lambda g, x: g.Div(x, g.Sqrt(g.Add(g.ReduceMean(g.Mul(x, x), [1]), g.ReduceL1(x, [1])))),
    ],
)
def test_a_near_miss_is_left_as_it_is(middle):
    g = Graph(5)
    assert len(check(g.gives(middle(g, g.dense("x", 5, 8)))).steps) > 3


def test_a_tiny_constant_that_guards_a_log_survives():
    g = Graph(1)
    chance = g.Sigmoid("x")
    others = g.Add(g.Mul(chance, -1.0), 1.0)
    g.gives(g.Log(g.Add(chance, 1e-20)), g.Log(g.Add(others, 1e-8)))
    rows = np.float32([[-200], [0], [200]])
    assert_close(mpiinfer.Engine(g.network(), "cpu").scores(rows), g.answers(rows))


def test_a_value_with_two_readers_is_not_fused_away():
    g = Graph(5)
    sums = g.dense("x", 5, 8)
    check(g.gives(g.Relu(sums), g.Mul(sums, 2.0), sums))


def test_unused_outputs_of_a_layer_are_not_computed():
    g = Graph(5)
    half, _ = g.Split(g.Tanh(g.dense("x", 5, 8)), [3, 5], axis=1, outputs=2)
    assert [step.weight.shape for step in check(g.gives(half)).steps] == [(3, 5)]


def test_inputs_far_from_zero_keep_their_digits():
    g = Graph(4)
    g.gives(g.dense(g.Div(g.Sub("x", np.full(4, 2.0**20)), 0.3), 4, 3))
    rows = g.rows() + np.float32(2**20)
    assert_close(mpiinfer.Engine(g.network(), "cpu").scores(rows), g.answers(rows), 1e-6)


def test_a_bad_value_in_an_unused_column_costs_no_answer():
    g = Graph(3)
    engine = mpiinfer.Engine(g.gives(g.Softmax(g.Gather("x", [2, 0], axis=1))).network(), "cpu")
    assert engine.classify([[1, 0, 2], [3, np.nan, 2], [np.nan, 0, 2]]).tolist() == [0, 1, -1]
