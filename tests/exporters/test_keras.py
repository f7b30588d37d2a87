import numpy as np
import pytest

import mpiinfer
from tests.support.graphs import assert_close

keras = pytest.importorskip("keras")
layers = keras.layers
ROWS = np.random.default_rng(0).standard_normal((20, 2, 3), np.float32)


def curves(x):
    for name in ("elu", "selu", "gelu", "silu", "softplus", "mish", "hard_sigmoid", "log_softmax"):
        x = layers.Dense(7, name)(x)
    return x


def norms(x):
    x = layers.Dense(8, use_bias=False)(layers.Rescaling(np.arange(1.0, 7.0).tolist(), -1)(x))
    x = layers.Dense(8)(layers.LeakyReLU(0.1)(layers.BatchNormalization()(x)))
    return layers.Dense(3)(layers.LayerNormalization()(x))


def heads(x):
    hidden = layers.Dense(6, "tanh")(x)
    joined = layers.Concatenate()([layers.Add()([x, hidden]), x[:, 1:4]])
    return [layers.Dense(2)(joined), layers.Dense(3, "softmax")(joined)]


@pytest.mark.parametrize("body", [curves, norms, heads])
def test_it_gives_keras_answers(tmp_path, body):
    keras.utils.set_random_seed(0)
    images = keras.Input((2, 3))
    model = keras.Model(images, body(layers.Flatten()(images)))
    expected = np.hstack(keras.tree.flatten(model.predict(ROWS, verbose=0)))
    signature = [keras.InputSpec(shape=(1, 2, 3), dtype="float32")] if body is norms else None
    model.export(str(tmp_path / "m.onnx"), format="onnx", input_signature=signature)
    assert_close(mpiinfer.Engine(mpiinfer.load(tmp_path / "m.onnx"), "cpu").scores(ROWS), expected)
