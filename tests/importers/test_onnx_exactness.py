"""Where the fused kernels must round as the file says, and dense layers in other spellings."""

import operator

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

import mpiinfer
from tests.support.graphs import Graph, assert_close, plain_graph

DEVICES = ["cpu", pytest.param("gpu", marks=[pytest.mark.gpu, pytest.mark.exhaustive])]
SCALINGS = [
    lambda f, x: f.Div(x, 10.0),
    lambda f, x: f.Mul(x, 0.1),
    lambda f, x: f.Div(f.Sub(x, 0.7), 3.0),
    lambda f, x: f.Add(f.Mul(f.Mul(x, 1.1), 0.3), 0.2),
    lambda f, x: f.Div(7.0, f.Add(f.Mul(x, x), 1.0)),
    lambda f, x: f.Mul(x, f.Mul(f.Add(0.1, 0.2), 3.0)),
]


class InFloat32:
    """The same operators in NumPy."""

    def __getattr__(self, name):
        function = getattr(operator, name.lower().replace("div", "truediv"))
        return lambda *operands: function(*map(np.float32, operands))


@pytest.mark.parametrize("device", DEVICES)
def test_an_exact_tie_after_scaling_stays_one(device):
    rows = np.arange(1, 41, dtype=np.float32)[:, None]
    g, outputs = Graph(1, dtype=np.float32), []
    for scaling in SCALINGS:
        ties = scaling(InFloat32(), rows).T
        outputs += [g.GreaterOrEqual(scaling(g, "x"), ties), g.Greater(scaling(g, "x"), ties)]
    scores = mpiinfer.Engine(g.gives(*outputs).network(), device).scores(rows)
    on_ties = scores.reshape(40, -1, 2, 40).diagonal(axis1=0, axis2=3)
    assert (on_ties[:, 0].all(), on_ties[:, 1].any()) == (True, False)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("to", "dtype"), [(TensorProto.FLOAT16, np.float16), (TensorProto.BFLOAT16, ml_dtypes.bfloat16)]
)
def test_a_cast_to_16_bits_rounds(device, to, dtype):
    g = Graph(1, dtype=np.float32)
    engine = mpiinfer.Engine(g.gives(g.Cast(g.Cast("x", to=to), to=1)).network(), device)
    bits = np.arange(0, 2**32, 2**12, dtype=np.uint32)[:: 1 if device == "cpu" else 251]
    rows = np.concatenate([bits - 1, bits, bits + 1]).view(np.float32)  # each tie, and beside it
    with np.errstate(all="ignore"):
        exact = rows.astype(dtype).astype(np.float32)
    is_normal = ~(np.abs(rows) < 2**-126)
    expected = np.where(np.isfinite(exact), exact, np.nan)
    np.testing.assert_array_equal(engine.scores(rows)[is_normal, 0], expected[is_normal])


def test_the_start_up_check_allows_for_a_rounding_between_layers():
    g = Graph(40, dtype=np.float32)
    short = g.CastLike(g.dense("x", 40, 900), g.Cast("x", to=TensorProto.BFLOAT16))
    network = g.gives(g.dense(g.Cast(short, to=1), 900, 3)).network()
    assert network.steps[0].activation == "to_bfloat16"
    assert_close(mpiinfer.Engine(network, "cpu").scores(rows := g.rows()), g.answers(rows), 2e-3)


@pytest.mark.parametrize(
    ("value", "to", "expected"),
    [(300, "UINT8", 44), (200, "INT8", -56), (-1, "UINT16", 65535), (2049.0, "FLOAT16", 2048)],
)
def test_a_constants_cast_wraps_and_rounds(value, to, expected):
    g = Graph(1, dtype=np.float32)
    g.gives(g.Add("x", g.Cast(g.Cast(value, to=getattr(TensorProto, to)), to=1)))
    assert mpiinfer.Engine(g.network(), "cpu").scores([0]).item() == expected


@pytest.mark.parametrize("batch", ["rows", 1])
@pytest.mark.parametrize(
    ("shape", "make"),
    [
        ((4, 2), lambda g: g.MatMul(g.normal(3, 4), "x")),
        ((2, 4, 3), lambda g: g.MatMul(g.normal(1, 5, 4), "x")),
        ((4, 2), lambda g: g.MatMul(g.normal(4), "x")),
        ((2, 3, 4), lambda g: g.Conv("x", g.normal(5, 2, 3, 4), g.normal(5), strides=[2, 2])),
        ((6, 1), lambda g: g.Conv(g.Relu(g.Conv("x", g.normal(4, 6, 1))), g.normal(2, 4, 1))),
    ],
)
def test_dense_layers_in_other_spellings(shape, make, batch):
    g = Graph(*shape, batch=batch)
    engine = mpiinfer.Engine(g.gives(make(g)).network(), "cpu")
    assert_close(engine.scores(rows := g.rows()), g.answers(rows))


@pytest.mark.parametrize("settings", [{"pads": [1, 1]}, {"auto_pad": "SAME_UPPER"}])
def test_a_padded_conv_is_no_dense_layer(settings):
    g = Graph(1, 3)
    with pytest.raises(mpiinfer.InputError, match=r"Conv .* slides"):
        g.gives(g.Conv("x", g.normal(2, 1, 3), **settings)).network()


def test_optional_outputs():
    g = Graph(5)
    kept, mask = g.Dropout("x", outputs=2)
    y, mean, inverse = g.LayerNormalization(g.Where(mask, kept, 0.0), g.positive(5), outputs=3)
    engine = mpiinfer.Engine(g.gives(y, mean, inverse).network(), "cpu")
    assert_close(engine.scores(rows := g.rows()), g.answers(rows))


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_a_data_file_may_be_a_link_as_in_a_model_cache(tmp_path, link):
    g, (blobs, snapshot) = plain_graph((30, 40), None), (tmp_path / "blobs", tmp_path / "snapshot")
    blobs.mkdir(), snapshot.mkdir()
    g.save(blobs / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    for name in ("model.onnx", "model.onnx.data"):
        getattr(snapshot / name, link)(blobs / name)
    engine = mpiinfer.Engine(mpiinfer.load(snapshot / "model.onnx"), "cpu")
    assert_close(engine.scores(rows := g.rows()), g.answers(rows))
