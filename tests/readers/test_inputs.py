import numpy as np
import pytest

from mpiinfer import InputError
from tests.support.tables import opened, read


def read_folder(folder, files):
    for name, text in files.items():
        (folder / name).write_bytes(text.encode())
    source = opened(folder)
    return source, read(source)[0]


def test_tensors_go_by_number_and_other_files_are_skipped(tmp_path):
    names = {"100out.txt": 100, "99OUT.TXT": 99, "007out.txt": 7, "0out.txt": 0}
    files = {name: f"{number},0,0" for name, number in names.items()}
    others = {".DS_Store": "", "._1out.txt": "", "README.txt": "", "007out.txt~": ""}
    source, rows = read_folder(tmp_path, files | others)
    assert source.numbers == [row[0] for row in rows] == [0, 7, 99, 100]
    (note,) = source.notes
    assert note.endswith("NNout.txt: 007out.txt~, README.txt")


@pytest.mark.parametrize(
    "text",
    [
        *("1,2.5,3\r\n", "\ufeff1,2.5,3", "\n\n 1 , 2.5 , 3 \n\n", "1,\n2.5\n,3,", "1;2.5;3"),
        *(
            "1\t2.5\t3",
            "1 2.5 3",
            '"1","2.5","3"',
            "+1e0,25E-1,3.",
            "Scan 12\n,,\np0,p1,p2\n1,2.5,3",
        ),
    ],
)
def test_how_a_tensor_was_saved_changes_nothing(tmp_path, text):
    assert read_folder(tmp_path, {"1out.txt": text})[1] == [[1, 2.5, 3]]


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({}, "holds no inputs"),
        ({".1out.txt": "1,2,3"}, "holds no inputs"),
        ({"1out.txt": ""}, r"1out\.txt: holds 0 values, but the model takes 3"),
        ({"1out.txt": "1,2"}, r"1out\.txt: holds 2 values, but the model takes 3"),
        ({"1out.txt": "1,2,3\n1,2,3"}, "holds 6 values"),
        ({"1out.txt": "\nx,2,3"}, r"1out\.txt, line 2, value 1: 'x' is not a number"),
        ({"1out.txt": "x,2,3\n1,2,3"}, "line 1, value 1: 'x'"),
        ({"1out.txt": "hello"}, "'hello' is not a number"),
        ({"1out.txt": "1,,3"}, "value 2: it is empty"),
        ({"1out.txt": '"1,5","2"'}, "decimal point"),
        ({"1out.txt": "1,5;2"}, "decimal point"),
        ({"1out.txt": "", "01out.txt": ""}, r"01out\.txt and 1out\.txt are both number 1"),
        ({"1out.txt": "", "2out (1).txt": ""}, r"2out \(1\)\.txt: not named like"),
    ],
)
def test_a_bad_folder(tmp_path, files, complaint):
    with pytest.raises(InputError, match=complaint):
        read_folder(tmp_path, files)


@pytest.mark.parametrize("dtype", ["f2", "f4", ">f4", "f8", "u1", "i8"])
@pytest.mark.parametrize("order", "CF")
def test_npy_of_any_type_and_order(tmp_path, monkeypatch, dtype, order):
    array = np.arange(24).reshape(4, 2, 3)
    np.save(tmp_path / "rows.npy", array.astype(dtype, order))
    source = opened(tmp_path / "rows.npy", width=6)
    assert (read(source, 1, 3)[0], source.count) == (array.reshape(4, 6)[1:3].tolist(), 4)
    monkeypatch.setattr("os.RWF_NOWAIT", 2**30)  # which no file system supports: nothing is mapped
    assert read(source, 1, 3)[0] == array.reshape(4, 6)[1:3].tolist()
    assert bool(source.notes) == (dtype in ("f2", "f8", "i8"))


@pytest.mark.parametrize(
    ("array", "complaint"),
    [
        (np.zeros((2, 4)), r"has shape \(2, 4\).*rows hold 4 values, and must hold 3"),
        (np.zeros(3), r"has shape \(3,\)"),
        (np.zeros((0, 3)), "holds no rows"),
        (np.zeros((2, 3), complex), "holds complex128"),
        (np.full((2, 3), None), "not a whole .npy file of numbers"),
    ],
)
def test_a_bad_array(tmp_path, array, complaint):
    np.save(tmp_path / "rows.npy", array)
    with pytest.raises(InputError, match=rf"rows\.npy: {complaint}"):
        opened(tmp_path / "rows.npy")


def test_a_npy_file_cut_anywhere(tmp_path):
    path = tmp_path / "rows.npy"
    np.save(path, np.zeros((2, 3)))
    whole = path.read_bytes()
    for end in range(len(whole)):
        path.write_bytes(whole[:end])
        with pytest.raises(InputError, match="not a whole"):
            opened(path)
