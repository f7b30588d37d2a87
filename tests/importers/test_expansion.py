"""A small file that asks for endless memory or time is refused, under a cap on memory."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.support import faults
from tests.support.commands import calling
from tests.support.graphs import Graph
from tests.support.other_models import model_of


def doubled(g, x, axis):
    for _ in range(40):
        x = g.Concat(x, x, axis=axis)
    return x


def plus_sum_of(g, large):
    return g.Add("x", g.ReduceSum(large, [-1]))


def loop(g, step):
    """It never ends."""
    value = helper.make_tensor_value_info
    flags = [value(name, TensorProto.BOOL, []) for name in ("goes_on", "still")]
    body = helper.make_graph(
        [helper.make_node("Identity", ["goes_on"], ["still"]), step],
        "body",
        [value("turn", TensorProto.INT64, []), flags[0], value("old", TensorProto.FLOAT, None)],
        [flags[1], value("new", TensorProto.FLOAT, None)],
    )
    return g.Loop("", True, "x", body=body)


def size_from_the_rows(g):
    return g.Cast(g.Mul(g.Add(g.ReduceMax(g.Reshape("x", [-1])), 1.0), 2e9), to=TensorProto.INT64)


GRAPHS = {
    "Concat": lambda g: plus_sum_of(g, doubled(g, "x", 1)),
    "Concat of constants": lambda g: plus_sum_of(g, doubled(g, [1.0], 0)),
    "Concat of shapes": lambda g: plus_sum_of(g, g.Cast(doubled(g, g.Shape("x"), 0), to=1)),
    "ConstantOfShape": lambda g: plus_sum_of(g, g.Tan(g.ConstantOfShape([2**31]))),
    "a computed shape": lambda g: plus_sum_of(g, g.Cos(g.ConstantOfShape(g.Mul([2**15], [2**15])))),
    "a computed shape, not fused": lambda g: plus_sum_of(
        g, g.Add(g.ConstantOfShape(g.Mul([2**15], [2**15])), g.Floor(g.Tan([1.0])))
    ),
    "Expand": lambda g: plus_sum_of(g, g.Expand("x", [1, 2**30])),
    "Range": lambda g: plus_sum_of(g, g.Range(0.0, 3e9, 1.0)),
    "a size from the rows": lambda g: plus_sum_of(g, g.Expand("x", size_from_the_rows(g))),
    "a Loop that grows": lambda g: loop(
        g, helper.make_node("Concat", ["old"] * 2, ["new"], axis=1)
    ),
    "a Loop with no end": lambda g: loop(g, helper.make_node("Neg", ["old"], ["new"])),
}


def assert_refused(job, model, seconds=30):
    onnx.save(model, job.folder / "model.onnx")
    program = calling(faults.surroundings.cap_memory, seconds)
    message = job.fail("inspect", "model.onnx", status=2, program=program)
    assert "model.onnx: " in message
    assert "limit of" in message


@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph(job, name):
    g = Graph(1, dtype="f4", batch=1 if "from the rows" in name else "rows")
    assert_refused(job, model_of(g.gives(GRAPHS[name](g))), 0.5 if "no end" in name else 30)


@pytest.mark.parametrize(("depth", "constant_bytes"), [(40, 4), (12, 2**20)])
def test_functions_that_call_each_other(job, depth, constant_bytes):
    g, opsets = Graph(1, dtype="f4"), [helper.make_opsetid("", 20), helper.make_opsetid("own", 1)]
    model = model_of(g.gives(getattr(g, f"f{depth}")("x", domain="own")))
    model.opset_import.append(opsets[1])
    constant = numpy_helper.from_array(np.ones(constant_bytes // 4, "f4"))
    body = [helper.make_node("Constant", [], ["b"], value=constant)]
    body.append(helper.make_node("Add", ["a", "b"], ["c"]))
    for level in range(depth + 1):
        model.functions.append(helper.make_function("own", f"f{level}", ["a"], ["c"], body, opsets))
        body = [helper.make_node(f"f{level}", [a], [b], domain="own") for a, b in ("ab", "bc")]
    assert_refused(job, model)
