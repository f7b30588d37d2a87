import decimal
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mpiinfer import InputError
from mpiinfer.errors import ReadError
from mpiinfer.readers.base import ChunkLimits
from mpiinfer.readers.parquet import groups
from tests.support.networks import random_rows
from tests.support.tables import opened, read, save, table_of


@pytest.fixture
def load(tmp_path):
    def load(table, metadata=None, **options):
        pq.write_table(pa.table(table, metadata=metadata), tmp_path / "rows.parquet")
        return read(opened(tmp_path / "rows.parquet", **options))

    return load


@pytest.mark.parametrize("kind", ["f2", "f4", "f8", "u1", "i2", "i8", "?"])
def test_any_type_of_number_and_a_null_in_it(load, kind):
    ones, holed = np.ones(2, kind), pa.array(np.ones(2, kind), mask=np.array([False, True]))
    assert load({"a": ones, "b": ones, "c": holed}) == ([[1, 1, 1], [1, 1, None]],)
    assert load({"a": ones, "b": [0.5, 2], "c": [3, 4]}) == ([[1, 0.5, 3], [1, 2, 4]],)


def test_decimals_categories_and_a_column_of_nulls(load):
    columns = {"a": [decimal.Decimal("1.5")], "b": pa.array([7]).dictionary_encode(), "c": [None]}
    assert load(columns) == ([[1.5, 7, None]],)
    assert load({"a": np.uint64([2**63]), "b": [-1], "c": [2]}) == ([[2**63, -1, 2]],)


def test_lists_that_pack_well_still_come_in_small_batches(tmp_path):
    lists = pa.FixedSizeListArray.from_arrays(np.zeros(3000 * 2000, "f4"), 2000)
    pq.write_table(pa.table({"v": lists}), tmp_path / "rows.parquet")
    chunks = opened(tmp_path / "rows.parquet", width=2000).read([(0, 3000)], ChunkLimits(3000))
    assert max(chunk.array.nbytes for chunk in chunks) < groups.BATCH_BYTES


@pytest.mark.parametrize("kind", ["u1", "f2"])
def test_short_types_stay_short(tmp_path, kind):
    save(tmp_path / "rows.parquet", np.ones((3, 3), kind))
    chunks = opened(tmp_path / "rows.parquet").read([(0, 3)], ChunkLimits(9))
    assert {chunk.array.dtype for chunk in chunks} == {np.dtype(kind)}


def test_a_list_is_as_many_features(load):
    lists = [[1.0, 2.0], None, [None, 4.0]]
    expected = [[1, 2, 7], [None, None, 8], [None, 4, 9]]
    assert load({"v": lists, "x": [7, 8, 9]}) == (expected,)
    fixed = pa.array([[1, 2, 3], [4, 5, 6]], pa.list_(pa.uint8(), 3))
    assert load({"id": ["u", "v"], "v": fixed}, keep=("id",)) == (fixed.to_pylist(), ["u", "v"])


def test_the_index_that_pandas_saved_is_no_feature(load):
    metadata = {"pandas": json.dumps({"index_columns": ["when"]})}
    columns = {"a": [1], "b": [2], "c": [3], "when": [9]}
    assert load(columns, metadata) == ([[1, 2, 3]],)
    assert load(columns, metadata, keep=("when",)) == ([[1, 2, 3]], [9])
    ids = {"kind": "range", "name": "id", "start": 1000, "stop": 1040, "step": 2}
    metadata = {"pandas": json.dumps({"index_columns": [ids]})}
    assert load(dict.fromkeys("abc", [1] * 20), metadata, keep=("id",))[1] == [
        *range(1000, 1040, 2)
    ]
    with pytest.raises(InputError, match="is no column"):  # rows were dropped since pandas saved it
        load({name: [1] * 19 for name in "abc"}, metadata, keep=("id",))


@pytest.mark.parametrize(
    ("columns", "complaint"),
    [
        ({"a": [1], "b": [2]}, "has 2 features"),
        ({"id": ["u"], "a": [1], "b": [2]}, "column 'id' holds string.*--keep"),
        ({"v": [[1, 2, 3], [1, 2, 3], [1, 2]]}, "row 2: 'v' holds 2 values"),
        ({"v": [[1]], "w": [[2, 3]]}, "both lists of no fixed length"),
        ({name: pa.array([], "f4") for name in "abc"}, "holds no rows"),
    ],
)
def test_a_flaw_is_named(load, columns, complaint):
    with pytest.raises(InputError, match=rf"rows\.parquet[:,] .*{complaint}"):
        load(columns)


def test_a_damaged_file(tmp_path):
    path = tmp_path / "rows.parquet"
    pq.write_table(table_of(random_rows(500, 3)), path, write_page_checksum=True)
    whole = path.read_bytes()
    for damaged in (whole[:-9], whole[:200] + bytes(50) + whole[250:]):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="not a whole Parquet file"):
            read(opened(path))


def test_columns_past_the_memory_budget_go_through_a_file(tmp_path, monkeypatch):
    rows, ids = random_rows(3000, 40), list(map(str, range(3000)))
    save(tmp_path / "rows.parquet", rows, id=ids)
    monkeypatch.setattr(groups, "OPEN_COLUMN_BYTES", 1)
    monkeypatch.setattr(groups, "BATCH_BYTES", 2**14)
    inputs = opened(tmp_path / "rows.parquet", width=40, keep=("id",))
    assert read(inputs, 750, 2100, (99, 2)) == (rows[750:2100].tolist(), ids[750:2100])
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    with pytest.raises(ReadError, match="TMPDIR"):
        read(inputs)


def test_a_share_starts_at_the_next_group_if_that_saves_time(tmp_path):
    save(tmp_path / "rows.parquet", np.zeros((300, 3)))
    cut = opened(tmp_path / "rows.parquet").cheaper_cut
    assert [cut(row, 100, 2**20) for row in (100, 110, 160, 180)] == [100, 110, 160, 200]
    assert (cut(180, 40, 2**20), cut(180, 100, 3)) == (180, 180)


@pytest.mark.parametrize("kind", [pa.decimal128(10, 2), pa.decimal256(50, 20)])
def test_a_decimal_is_the_float_that_its_digits_give(load, kind):
    digits = [f"{n / 100:.2f}" for n in range(-300, 300)]
    column = pa.array(list(map(decimal.Decimal, digits)), kind)
    lists = pa.FixedSizeListArray.from_arrays(column, 1)
    (found,) = load({"a": column, "b": lists, "c": [0.0] * len(digits)})
    assert found == [[value, value, 0] for value in np.float32(digits).tolist()]


def test_the_fields_of_a_struct(load):
    points = [{"x": 1, "in": {"v": [2.0, 3.0], "name": "u"}}, None, {"x": 4, "in": None}]
    found = load({"p": points}, columns=("p.in.v", "P.x"), keep=("p.in.name", "p"))
    assert found == ([[2, 3, 1], [None] * 3, [None, None, 4]], ["u", None, None], points)
    pairs = {"a": [1], "pair": [{"x": 2, "y": 3}]}
    assert load(pairs, columns=("a", "pair.*"), keep=("pa*",)) == ([[1, 2, 3]], pairs["pair"])
    with pytest.raises(InputError, match=r"'pair' is a struct.*pair\.x, pair\.y"):
        load(pairs)


def test_tensors_and_nested_lists(load):
    images = np.arange(18, dtype="f4").reshape(3, 2, 3)
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(images)
    for column in (tensors, images.tolist()):
        assert load({"v": column}, width=6) == (images.reshape(3, 6).tolist(),)
        with pytest.raises(InputError, match="transpose its axes"):
            load({"v": column}, width=6, row_shape=(3, 2))
    holed = [None, [[1], None, [3]], [[4], [5], [None]]]
    assert load({"v": holed}) == ([[None] * 3, [1, None, 3], [4, 5, None]],)
    with pytest.raises(InputError, match="row 2: 'v' holds 1 values, but the model needs 2"):
        load({"v": [[[1, 2], [3, 4]], None, [[1], [2, 3, 4]]]}, width=4)
    permuted = pa.FixedShapeTensorArray.from_numpy_ndarray(images.transpose(0, 2, 1))
    with pytest.raises(InputError, match="permuted axes"):
        load({"v": permuted}, width=6)


def test_a_long_text_that_repeats_comes_in_small_batches(tmp_path):
    save(tmp_path / "rows.parquet", np.ones((3000, 3)), note=[""] * 99 + ["x" * 10**5] * 2901)
    chunks = opened(tmp_path / "rows.parquet", keep=("note",)).read([(0, 3000)], ChunkLimits(3000))
    assert max(chunk.carried[0].nbytes for chunk in chunks) < groups.BATCH_BYTES
