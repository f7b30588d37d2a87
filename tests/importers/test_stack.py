"""safetensors and `.npz` files, as people save them."""

import itertools
import pickle
import re
import zipfile

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import mpiinfer
from mpiinfer.importers import limits
from tests.support.graphs import assert_close

WIDTHS = (3, 5, 4, 2)
ROWS = np.random.default_rng(1).normal(size=(20, 9))


def layers_of(*widths):
    rng = np.random.default_rng(0)
    return [
        (rng.normal(0, inputs**-0.5, (outputs, inputs)), rng.normal(size=outputs))
        for inputs, outputs in itertools.pairwise(widths)
    ]


def state_dict(names, *widths):
    pairs = zip(names, layers_of(*widths), strict=True)
    return {
        f"{name}.{role}": array
        for name, layer in pairs
        for role, array in zip(("weight", "bias"), layer, strict=True)
    }


def batch_norm(name, width):
    values = np.random.default_rng(2).uniform(0.5, 2, (4, width))
    keys = (f"{name}.{role}" for role in ("weight", "bias", "running_mean", "running_var"))
    return dict(zip(keys, values, strict=True)) | {f"{name}.num_batches_tracked": np.array(7)}


def normed(x, epsilon=1e-5):
    gain, bias, mean, variance, _ = batch_norm("", x.shape[1]).values()
    return (x - mean) / np.sqrt(variance + epsilon) * gain + bias


def forward(layers, between=np.tanh, before=lambda x: x):
    x = before(ROWS[:, : layers[0][0].shape[1]])
    for index, (weight, bias) in enumerate(layers):
        x = (between(x) if index else x) @ weight.T + bias
    return x


@pytest.fixture(params=[".safetensors", ".npz"])
def load(request, tmp_path):
    def save_and_load(arrays, activation="tanh", **options):
        path = tmp_path / f"model{request.param}"
        if request.param == ".npz":
            np.savez(path, **arrays)
        else:
            save_file({key: np.array(array, order="C") for key, array in arrays.items()}, path)
        return mpiinfer.load(path, activation=activation, **options)

    return save_and_load


def assert_gives(network, exact):
    assert_close(mpiinfer.Engine(network, "cpu").scores(ROWS[:, : network.inputs]), exact)


@pytest.mark.parametrize(
    ("names", "widths"),
    [
        (["0", "2", "4"], WIDTHS),
        ([f"module.net.{2 * index}" for index in range(12)], [4] * 13),
        ([f"layers.{index}" for index in range(11)], [4] * 12),
        (["block.1.fc2", "block.2.fc1", "block.10.fc1"], [4] * 4),
        (["zeta", "beta_layer", "alpha"], WIDTHS),
        (["input_layer", "hidden0", "hidden1", "head"], [4] * 5),
        (["fc1", "fc2", "fc"], WIDTHS),
        (["dense", "dense_1", "dense_2"], [4] * 4),
        (["net0", "net1.inner", "net2"], [4] * 4),
        (["fc"], (3, 3)),
    ],
)
def test_the_order_comes_from_numbers_shapes_and_names(load, names, widths):
    arrays = state_dict(names, *widths)
    assert_gives(load(dict(sorted(arrays.items()))), forward(layers_of(*widths)))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("weight", "bias"),
    [
        ("W{}", "b{}"),
        ("coefs_{}", "intercepts_{}"),
        ("dense_{}/kernel:0", "dense_{}/bias:0"),
        ("Layer{}_Weights", "Layer{}_Biases"),
    ],
)
def test_names_and_either_orientation(load, weight, bias, transposed):
    arrays = {}
    for number, (matrix, vector) in enumerate(layers_of(*WIDTHS), 9):
        arrays[weight.format(number)] = matrix.T if transposed else matrix
        arrays[bias.format(number)] = vector[None] if transposed else vector
    assert_gives(load(arrays), forward(layers_of(*WIDTHS)))


@pytest.mark.parametrize("in_halves", [False, True])
def test_unnamed_arrays(load, in_halves):
    layers = layers_of(3, 4, 4, 4, 4, 4, 4, 2)
    pairs = [(weight.T, bias) for weight, bias in layers]
    arrays = itertools.chain(*(zip(*pairs, strict=True) if in_halves else pairs))
    assert_gives(load({f"arr_{at}": array for at, array in enumerate(arrays)}), forward(layers))


def test_a_missing_bias(load):
    arrays, layers = state_dict("abc", *WIDTHS), layers_of(*WIDTHS)
    del arrays["b.bias"]
    layers[1] = (layers[1][0], 0)
    assert_gives(load(arrays), forward(layers))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_short_floats(tmp_path, dtype):
    arrays = {key: array.astype(dtype) for key, array in state_dict("024", *WIDTHS).items()}
    save_file(arrays, tmp_path / "m.safetensors")
    network = mpiinfer.load(tmp_path / "m.safetensors", activation="tanh")
    rounded = [[a.astype(dtype).astype(float) for a in layer] for layer in layers_of(*WIDTHS)]
    assert_gives(network, forward(rounded))
    assert f"stored in {np.dtype(dtype).name}, and converted to fp32" in network.notes[0]


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("ReLU", lambda x: x.clip(min=0)),
        ("LeakyReLU", lambda x: np.maximum(x, 0.01 * x)),
        ("leaky-relu:0.3", lambda x: np.maximum(x, 0.3 * x)),
        ("logistic", lambda x: 1 / (1 + np.exp(-x))),
        ("swish", lambda x: x / (1 + np.exp(-x))),
        ("identity", lambda x: x),
    ],
)
def test_activations_as_people_type_them(load, name, function):
    assert_gives(load(state_dict("024", *WIDTHS), name), forward(layers_of(*WIDTHS), function))


@pytest.mark.parametrize(
    ("dense", "norm", "between", "before"),
    [
        ("03", "1", lambda x: np.tanh(normed(x)), lambda x: x),
        ("03", "2", lambda x: normed(np.tanh(x)), lambda x: x),
        ("13", "0", np.tanh, normed),
        (["0.fc", "1.1"], "1.0", lambda x: normed(np.tanh(x)), lambda x: x),
    ],
)
def test_a_sequentials_numbers_place_its_batch_norm(load, dense, norm, between, before):
    network = load(state_dict(dense, 5, 5, 2) | batch_norm(norm, 5))
    assert_gives(network, forward(layers_of(5, 5, 2), between, before))


def choices_for(load, arrays, question):
    """The two values of --layers that the refusal prints."""
    with pytest.raises(mpiinfer.InputError, match=question) as refusal:
        load(arrays)
    return re.findall(r"--layers (\S+)", str(refusal.value))


def test_the_place_of_a_named_batch_norm_is_not_guessed(load):
    arrays, layers = state_dict(["fc1", "fc2"], 3, 5, 2) | batch_norm("bn1", 5), layers_of(3, 5, 2)
    norm_first, norm_last = choices_for(load, arrays, "comes before bn1 or after")
    assert_gives(load(arrays, layers=norm_first), forward(layers, lambda x: np.tanh(normed(x))))
    network = load(arrays, None, layers=norm_last)
    assert_gives(network, forward(layers, lambda x: normed(np.tanh(x))))


def test_an_encoder_may_end_in_no_activation(load):
    widths = (6, 4, 2, 4, 6)
    arrays, layers = state_dict(["enc.0", "enc.2", "dec.0", "dec.2"], *widths), layers_of(*widths)
    with_one, with_none = choices_for(load, arrays, r"an activation follows enc\.2")
    assert_gives(load(arrays, layers=with_one), forward(layers))
    network = load(arrays, layers=with_none)
    assert_gives(network, forward(layers[2:], before=lambda _: forward(layers[:2])))


def test_keras_batch_norm_has_its_own_epsilon(load):
    keys = (f"norm/{role}" for role in ("gamma", "beta", "moving_mean", "moving_variance"))
    arrays = state_dict("ac", 3, 5, 2) | dict(zip(keys, batch_norm("", 5).values(), strict=False))
    with pytest.raises(mpiinfer.InputError, match="before norm or after cannot be told"):
        load(arrays)
    network = load(arrays, layers="a, norm, tanh, c")
    assert_gives(network, forward(layers_of(3, 5, 2), lambda x: np.tanh(normed(x, 1e-3))))


def test_what_cannot_be_told_names_the_option_that_settles_it(load):
    layers = layers_of(4, 4, 4)
    square = {"W1": layers[0][0].T, "b1": layers[0][1], "W2": layers[1][0].T, "b2": layers[1][1]}
    with pytest.raises(mpiinfer.InputError, match="--layout out-in for PyTorch"):
        load(square)
    assert_gives(load(square, layout="in-out"), forward(layers))
    unordered = state_dict(["up", "down"], 4, 4, 4)
    with pytest.raises(mpiinfer.InputError, match=r"order of its layers cannot be told.*--layers"):
        load(unordered)
    network = load(unordered, layers="up,down,softmax")
    powers = np.exp(forward(layers))
    assert_gives(network, powers / powers.sum(axis=1, keepdims=True))
    assert network.class_buffer


PLAIN = state_dict("024", *WIDTHS)


@pytest.mark.parametrize(
    ("arrays", "options", "complaint"),
    [
        (PLAIN, {"activation": None}, "give --activation, one of relu"),
        (PLAIN, {"activation": "rellu"}, "'rellu' is unknown"),
        (PLAIN, {"activation": "relu:2"}, "is unknown"),
        (PLAIN, {"activation": None, "layers": "0,2,4,softmax"}, "give --activation"),
        (PLAIN, {"layers": "0,relu,2,4"}, "none before 4"),
        (state_dict(["fc1", "fc2", "fc"], 4, 9, 4, 4), {}, "order of its layers cannot be told"),
        (state_dict(["b.0.in", "b.0.out", "b.1.in", "b.1.out"], *[4] * 5), {}, "order of its"),
        (PLAIN, {"layers": "0,2"}, "leaves 4 over"),
        (PLAIN, {"layers": "0,2,5"}, "names '5'"),
        (PLAIN, {"layers": "2,0,4"}, "do not form one chain"),
        (PLAIN, {"layout": "in-out"}, "do not form one chain"),
        (PLAIN, {"layout": "rows"}, "give out-in or in-out"),
        (PLAIN | {"x_mean": np.ones(3)}, {}, "x_mean: left over"),
        (PLAIN | {"1.weight": np.ones(5), "1.bias": np.ones(5)}, {}, r"1\.\w+, 1\.\w+: left over"),
        (PLAIN | {"6.bias": np.ones(2)}, {}, r"6\.bias: left over"),
        (PLAIN | state_dict(["other"], 4, 7), {}, "do not form one chain"),
        (state_dict("023", *WIDTHS), {}, "numbered unevenly.*--layers"),
        (state_dict("04", 3, 5, 2) | batch_norm("2", 5), {}, "before the activation or after"),
        (state_dict("024", 4, 4, 4, 2) | batch_norm("bn", 4), {}, "the place of bn"),
        (state_dict("03", 3, 5, 2) | batch_norm("1", 6), {}, "no BatchNorm of the 5 values"),
        (PLAIN | {"c.weight": np.ones((2, 1, 3, 3))}, {}, r"convolution \(Conv\)"),
        (PLAIN | {"rnn.weight_ih_l0": np.ones((8, 3))}, {}, "LSTM"),
        (PLAIN | {"2.weight": np.full((4, 5), np.inf)}, {}, r"2\.weight holds NaN or infinity"),
        (PLAIN | {"2.weight": np.ones((4, 5), np.int8)}, {}, "of type int8"),
        (state_dict("0", 65_537, 1), {}, "limit of 65,536"),
        (state_dict(map(str, range(257)), *[1] * 258), {}, "limit of 256"),
        ({}, {}, "no dense layer"),
    ],
)
def test_refusals(load, arrays, options, complaint):
    with pytest.raises(mpiinfer.InputError, match=rf"model\.\w+: .*{complaint}"):
        load(arrays, **options)


def test_damaged_and_oversized_files(load, tmp_path, monkeypatch):
    load(PLAIN)
    (path,) = tmp_path.iterdir()
    whole = path.read_bytes()
    for size in (0, 5, 40, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(mpiinfer.InputError, match="not a whole"):
            mpiinfer.load(path, activation="relu")
    monkeypatch.setattr(limits, "MAX_FILE_MIB", 0)
    with pytest.raises(mpiinfer.InputError, match="larger than the limit"):
        load(PLAIN)


def test_an_archive_that_unpacks_past_the_limit(tmp_path):
    with zipfile.ZipFile(tmp_path / "m.npz", "w") as archive:
        archive.writestr("W0.npy", "")
        archive.filelist[0].file_size = 2**31 - 1
    with pytest.raises(mpiinfer.InputError, match="unpacked, is past the limit"):
        mpiinfer.load(tmp_path / "m.npz", activation="relu")


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("m.pt", r"never opened.*torch\.onnx\.export"),
        ("m.PKL", r"never opened.*skl2onnx\.to_onnx"),
        ("m.keras", r"model\.export"),
        ("m.npz", r"np\.savez"),
        ("m.safetensors", "save it again"),
        ("m.onnx", "export it again"),
    ],
)
def test_a_pickle_never_runs_under_any_name(tmp_path, name, remedy):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    (tmp_path / name).write_bytes(pickle.dumps(Trap()))
    if name == "m.npz":
        np.savez(tmp_path / name, W0=np.array([Trap()]))
    with pytest.raises(mpiinfer.InputError, match=remedy):
        mpiinfer.load(tmp_path / name, activation=None if name == "m.onnx" else "relu")
    assert not (tmp_path / "sprung").exists()
