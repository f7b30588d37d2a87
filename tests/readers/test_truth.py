import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mpiinfer import InputError
from mpiinfer.readers import CSV
from mpiinfer.readers.inputs import in_turn
from mpiinfer.readers.locate import locate
from mpiinfer.readers.truth import TruthFile, open_truth
from mpiinfer.rows.block import Rows

NAMES = ("cat", "big dog", "A", "a")


def truth_in(path, names=NAMES, rows=3):
    file = open_truth(locate([path], CSV)[0], names, rows, in_turn, 0)
    truth = TruthFile(file, names, [(0, file.count)])
    chunks = (Rows.of(np.empty((count, 0))) for count in (1, file.count - 1))
    return [index for chunk in chunks for index in truth.indices(chunk)]


@pytest.mark.parametrize(
    "text",
    [
        "big dog\na\ncat\n",
        "\ufeffBig Dog \r\n\r\na\r\nCAT",
        "1\n3\n0\n",
        "1.0\n3.0\n0.0\n",
        "species\nbig dog\na\ncat\n",
        "0\n1\n3\n0\n",
        ",0\n0,1\n1,3\n2,0\n",
        ",kind\n0,big dog\n1,a\n2,cat\n",
        "row,label\n0,big dog\n1,a\n2,cat\n",
        "image_number, guess\n1, big dog\n2, a\n3, cat\n",
    ],
)
def test_as_text(tmp_path, text):
    (tmp_path / "truth.txt").write_text(text)
    assert truth_in(tmp_path / "truth.txt") == [1, 3, 0]


def test_as_arrays_and_with_none_known(tmp_path):
    for values in ([1, -1, 0], [[1.0], [np.nan], [0]], ["big dog", "NA", "cat"]):
        np.save(tmp_path / "truth.npy", values)
        assert truth_in(tmp_path / "truth.npy") == [1, -1, 0]
    with h5py.File(tmp_path / "t.h5", "w") as file:
        file["y"] = ["a", "cat"]
    assert truth_in(tmp_path / "t.h5:y", rows=2) == [3, 0]
    pq.write_table(pa.table({"n": [5, 6, 7], "k": ["a", None, "A"]}), tmp_path / "t.parquet")
    assert truth_in(tmp_path / "t.parquet:k") == [3, -1, 2]
    with pytest.raises(InputError, match=r"name the one with the true labels, as in .*parquet:k"):
        truth_in(tmp_path / "t.parquet")


def test_numbers_are_names_where_the_classes_are_numbers(tmp_path):
    np.save(tmp_path / "truth.npy", [1, -1, 2])
    assert truth_in(tmp_path / "truth.npy", ("2", "-1", "1")) == [2, 1, 0]
    with pytest.raises(InputError, match=r"truth\.npy, row 2 .*'2' is none of the classes"):
        truth_in(tmp_path / "truth.npy", ("0", "1", "7"))
