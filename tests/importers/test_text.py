import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mpiinfer
from mpiinfer.importers.labels import read_labels
from mpiinfer.model.network import dense_steps
from tests.support.networks import model_text, random_network

CLEAN = "fc1.weight:\n1,2,3,4,5,6\nfc1.bias:\n0.5,-1e-3\nfc2.weight:\n7,8,0,1\nfc2.bias:\n9,0\n"


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "model.txt"

    def load_text(text, **options):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return mpiinfer.load(path, **options)

    return load_text


def test_weights_are_row_major_with_relu_between_layers(load):
    first, second = dense_steps(load(CLEAN))
    assert first.weight.tolist() == [[1, 2, 3], [4, 5, 6]]
    assert first.bias.tolist() == [0.5, np.float32(-1e-3)]
    assert (second.weight.tolist(), second.bias.tolist()) == ([[7, 8], [0, 1]], [9, 0])
    assert (first.activation, second.activation) == ("relu", None)


@given(st.lists(st.integers(1, 9), min_size=2, max_size=13))
def test_any_depth_and_widths_read_back_exactly(load, widths):
    network = random_network((*widths, 2))
    assert load(model_text(network)).digest() == network.digest()


SAME = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": "\ufeff" + CLEAN,
    "blank lines": "\n" + CLEAN.replace("\n", "\n \n\n"),
    "spaces": CLEAN.replace(",", " ,\t").replace("\n", "  \n "),
    "wrapped after commas": CLEAN.replace(",", ",\n"),
    "wrapped before commas": CLEAN.replace(",", "\n,"),
    "one value a line": CLEAN.replace(",", "\n"),
    "padded by a spreadsheet": ",,,\n" + CLEAN.replace("\n", ",,,\n,,,\n"),
    "quoted": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "upper case": CLEAN.upper(),
    "no last newline": CLEAN.rstrip(),
    "title and comments": "Letter model, run 3\n" + CLEAN.replace("fc2.w", "# head\nfc2.w"),
    "values beside names": CLEAN.replace(":\n", ": "),
    "sorted keys": "fc10.bias:\n9,0\nfc10.weight:\n7,8,0,1\n"
    + CLEAN.split("fc2")[0].replace("1.", "2."),
    "other names": CLEAN.replace("fc1", "z.net.0").replace("fc2", "head"),
}


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_how_it_was_saved_changes_nothing(load, text):
    assert load(text).digest() == load(CLEAN).digest()


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("fc.weight:\n1,2\nfc.bias:\n0\n", "one output, and text weights end in a softmax"),
        ("", "holds no 'name.weight:' line"),
        ("1,2,3\n" + CLEAN, "line 1: values come before"),
        (CLEAN.replace("3", "3x"), "line 2, value 3: '3x' is not a number"),
        (CLEAN.replace("3", "3_0"), "line 2, value 3: '3_0' is not a number"),
        (CLEAN.replace("3", ""), "line 2, value 3: it is empty"),
        (CLEAN.replace("0.5,-1e-3", "0,5;1,5"), "line 4, value 1: '0,5' .* decimal point"),
        (CLEAN.replace("0.5,-1e-3", "0,5\t1,5"), "line 4, value 2: .* decimal point"),
        (CLEAN.replace("8", "nan"), "line 6, value 2: nan in fc2.weight is not a finite"),
        (CLEAN.replace("9", "-inf"), "line 8, value 1: -inf in fc2.bias is not a finite"),
        (CLEAN.replace("8", "1e39"), "1e39 in fc2.weight is not a finite float32"),
        (CLEAN.replace(",6", ""), "line 1: fc1.weight has 5 values and fc1.bias has 2"),
        (
            CLEAN.replace("7,8", "7,8,9,9"),
            "line 5: .* takes 3 inputs, but the one before it gives 2",
        ),
        (CLEAN.replace("fc1", "fc3"), "line 5: fc2 stands after fc3, so the order is unclear"),
        (CLEAN.replace("fc1", "fc10") + "out.weight:\n1\nout.bias:\n1", "fc2 stands after fc10"),
        (CLEAN + CLEAN, "line 9: fc1.weight appears twice"),
        (CLEAN + "bn.running_mean:\n1\n", "line 9, value 1: 'bn.running_mean:'"),
        (CLEAN.encode("utf-16"), "not UTF-8 text"),
        (model_text(random_network([1] * 258)), "limit of 256 layers"),
        (model_text(random_network([65_537, 1])), "65,537 wide, past the limit of 65,536"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_model_is_refused_with_its_place(load, text, complaint):
    with pytest.raises(mpiinfer.InputError, match=rf"model\.txt.*{complaint}"):
        load(text)


def test_a_file_cut_anywhere_in_its_last_layer_is_refused(load):
    text = model_text(random_network((3, 2, 4)))
    for end in range(text.index("fc2") + 1, text.rindex(",") + 2):
        with pytest.raises(mpiinfer.InputError):
            load(text[:end])


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(2**36)
    with pytest.raises(mpiinfer.InputError, match="limit of 256 MiB"):
        mpiinfer.load(tmp_path / "huge.txt")


def test_text_weights_take_no_other_activation(load):
    assert load(CLEAN, activation="ReLU").outputs == 2
    with pytest.raises(mpiinfer.InputError, match="use relu, not 'tanh'"):
        load(CLEAN, activation="tanh")


def test_labels(load, tmp_path):
    letters = load(model_text(random_network((2, 52)))).labels
    assert (letters[:4], letters[-2:]) == (("A", "a", "B", "b"), ("Z", "z"))
    assert load(model_text(random_network((2, 3)))).labels == ("0", "1", "2")
    path = tmp_path / "labels.txt"
    path.write_bytes("\ufeffcat \r\n\r\nsea lion\r\n".encode())
    assert read_labels(path, 2) == ("cat", "sea lion")
    with pytest.raises(mpiinfer.InputError, match="holds 2 labels, but the model has 3"):
        read_labels(path, 3)
