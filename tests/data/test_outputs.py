import csv
import errno
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpiinfer.data.csv import write_csv
from mpiinfer.data.outputs import check_outputs, staged
from mpiinfer.errors import InputError, OutputError


def as_csv(blocks, numbers, labels):
    file = io.BytesIO()
    write_csv(file, blocks, numbers, labels)
    return file.getvalue().decode()


def test_both_forms_of_labels():
    blocks = [np.int32([1, -1]), np.int32([0])]
    assert as_csv(blocks, [3, 9, 100], "Aa") == "image_number, guess\n3, a\n9, \n100, A\n"
    assert as_csv(blocks, None, "Aa") == "row,label\n0,a\n1,\n2,A\n"


@pytest.mark.parametrize("numbers", [None, range(1, 8)])
def test_labels_stay_text(numbers):
    labels = ["=1+1", "@a", "-b", "-1", "a,=b", 'say "hi"', "é;=c"]
    lines = list(csv.reader(io.StringIO(as_csv([np.arange(7, dtype="i4")], numbers, labels))))
    assert [label.strip() for _, label in lines[1:]] == ["'=1+1", "'@a", "'-b", *labels[3:]]


@given(st.lists(st.floats(width=32), min_size=2, max_size=2))
def test_scores_read_back_exactly(values):
    header, line = as_csv([np.float32([values])], None, ["=x", "y"]).splitlines()
    assert header == "row,'=x,y"
    np.testing.assert_array_equal(np.float32(line.split(",")), np.float32([0, *values]))


def test_a_full_disk_leaves_the_earlier_file_and_nothing_else(tmp_path):
    path = tmp_path / "results.csv"
    path.write_text("earlier")

    def fill_the_disk():
        with staged(path) as file:
            file.write(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OutputError, match=r"results\.csv: writing failed \(No space"):
        fill_the_disk()
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_a_link_and_the_permissions_survive(tmp_path):
    target, link = tmp_path / "target.csv", tmp_path / "link.csv"
    target.touch(0o600)
    link.symlink_to(target)
    with staged(link) as file:
        file.write(b"new")
    assert (link.is_symlink(), target.read_text()) == (True, "new")
    assert target.stat().st_mode & 0o777 == 0o600


def test_another_users_file_in_a_sticky_folder_is_refused_before_the_work(tmp_path, monkeypatch):
    results = tmp_path / "results.csv"
    results.touch()
    monkeypatch.setattr("os.geteuid", lambda: results.stat().st_uid + 1)
    check_outputs(results, tmp_path / "report.json", [])
    tmp_path.chmod(0o1777)
    with pytest.raises(InputError, match="another user's"):
        check_outputs(results, tmp_path / "report.json", [])
