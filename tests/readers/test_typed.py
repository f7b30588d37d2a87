"""A graph's inputs from files: each in its own type, and by its name."""

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mpiinfer.errors import InputError
from mpiinfer.model.fields import Field
from mpiinfer.readers.base import ChunkLimits, ReadSpec
from tests.support.samples import open_inputs

BIG = 2**53 + 1
CODE = Field("zip_code", np.dtype(object), (1,), 0, categories={0: ("007", "NA", "a b")})
ID = Field("id", np.dtype(np.int64), (1,), 0)
SIZE = Field("size", np.dtype(np.float64), (1,), 0)
TEXT = Field("text", np.dtype(object), (1,), 0)
TOKENS = Field("tokens", np.dtype(np.int64), (2,), 0)
EXPECTED = [["007", BIG, 0.1], ["NA", -3, 2.5], None, None, ["a b", 0, 1e300]]


def read(path, *fields, **options):
    """Each row's values, or None if a text or a whole number is missing."""
    sizes = {field.name: field.size for field in fields}
    spec = ReadSpec(
        sum(sizes.values()), fields=fields, keeps_types=True, tensor_sizes=sizes, **options
    )
    inputs, found = open_inputs([path], spec), []
    for rows in inputs.read([(0, inputs.count)], ChunkLimits(2)):
        assert rows.numbers.tolist() == list(range(len(found), len(found) + len(rows)))
        values = np.hstack([each.astype(object) for each in rows.values]).tolist()
        found += [
            row if is_valid else None for row, is_valid in zip(values, rows.is_valid, strict=True)
        ]
    return found


@pytest.mark.parametrize(
    "text",
    [
        f"zip_code,id,size\n007,{BIG},0.1\nNA,-3,2.5\n,1,1\n007,,1\na b,0,1e300\n",
        f"Size;Zip Code;other;ID\n0,1;007;x;{BIG},0\n2,5;NA;x;-3,0\n"
        "1;N/A;x;1\n1;007;x;NA\n1e300;a b;x;0\n",
        f"My table\n\nid, zip code, size\r\n{BIG}, 007, 0.1\r\n-3, NA, 2.5\r\n"
        '1, , 1\r\n,007,1\r\n0e0,"a b",1e300',
        f"007\t{BIG}\t0.1\nNA\t-3\t2.5\nnull\t1\t1\n007\t\t1\na b\t0\t1e300\n",
    ],
)
def test_csv_as_people_save_it(tmp_path, text):
    (path := tmp_path / "rows.csv").write_text(text, newline="")
    assert read(path, CODE, ID, SIZE) == EXPECTED


@pytest.mark.parametrize(
    "kind", [pa.string(), pa.large_string(), pa.dictionary(pa.int8(), pa.string())]
)
def test_parquet(tmp_path, kind):
    columns = {
        "size": [0.1, 2.5, 1, 1, 1e300],
        "id": [BIG, -3, 1, None, 0],
        "zip code": pa.array(["007", "NA", None, "007", "a b"], kind),
    }
    pq.write_table(pa.table(columns), path := tmp_path / "rows.parquet", row_group_size=3)
    assert read(path, CODE, ID, SIZE) == EXPECTED


def test_parquet_lists_go_to_the_inputs_of_their_names(tmp_path):
    mask = Field("mask", np.dtype(bool), (3,), 0)
    columns = {"mask": [[1, 0, 1]] * 4, "tokens": [[BIG, 2], None, [None, 1], [4, 5]]}
    pq.write_table(pa.table(columns), path := tmp_path / "rows.parquet")
    assert read(path, TOKENS, mask) == [[BIG, 2, 1, 0, 1], None, None, [4, 5, 1, 0, 1]]


def test_columns_that_count_from_1_go_by_name_too(tmp_path):
    (path := tmp_path / "rows.csv").write_text("tokens_2,tokens_1\n5,4\n")
    assert read(path, TOKENS) == [[4, 5]]


def test_free_text_keeps_its_separators_and_spaces(tmp_path):
    (path := tmp_path / "rows.csv").write_text('text\nso; so\n"good, NA"\nNA\n it | is\n')
    assert read(path, TEXT) == [["so; so"], ["good, NA"], ["NA"], [" it | is"]]
    path.write_text("review\ngood\nbad\n")
    with pytest.raises(InputError, match="may be a row or a header"):
        read(path, TEXT)
    assert read(path, TEXT, header="yes") == [["good"], ["bad"]]


def test_arrays_keep_int64(tmp_path):
    rows = np.array([[BIG, 1], [2, -BIG], [3, 4]])
    np.save(tmp_path / "rows.npy", np.asfortranarray(rows))
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file["rows"] = rows
    with h5py.File(tmp_path / "text.h5", "w") as file:
        file["rows"] = ["é", "007"]
    assert read(tmp_path / "text.h5", TEXT) == [["é"], ["007"]]
    assert (
        read(tmp_path / "rows.npy", TOKENS) == read(tmp_path / "rows.h5", TOKENS) == rows.tolist()
    )
    (folder := tmp_path / "tensors").mkdir()
    (folder / "01out.txt").write_text(f"{2**40 + 1},2")
    assert read(folder, TOKENS) == [[2**40 + 1, 2]]


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        (
            "a.csv",
            "zip_code,id\nNA,1\nNA,2.5\n",
            "line 3, column 'id': '2.5' is not a whole number",
        ),
        ("a.csv", f"zip_code,id\nNA,{2**63}\n", "not a whole number in int64"),
        ("a.csv", "zip_code,key\nNA,1\n", "no column is named 'id'"),
        ("a.parquet", {"zip_code": [7], "id": [1]}, "holds int64, but .* takes text"),
        ("a.parquet", {"zip_code": ["NA"] * 2, "id": [1, 1.5]}, r"row 1 \(counting.* not a whole"),
        ("a.npy", [[1, 2]], "takes text; save the rows as CSV or Parquet"),
    ],
)
def test_refusals(tmp_path, name, content, complaint):
    path = tmp_path / name
    if isinstance(content, dict):
        pq.write_table(pa.table(content), path)
    elif isinstance(content, str):
        path.write_text(content)
    else:
        np.save(path, content)
    with pytest.raises(InputError, match=f"{name}.*{complaint}"):
        read(path, CODE, ID)
