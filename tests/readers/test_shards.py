"""What holds for every format: parts of a file, and several files as one."""

import gzip
import os

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mpiinfer import InputError
from mpiinfer.readers.base import ChunkLimits
from tests.support.networks import random_rows
from tests.support.tables import opened, read, save, table_of

SUFFIXES = ["npy", "csv", "tsv", "parquet", "h5"]
ROWS = random_rows(40, 3)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_shards_go_in_natural_order_however_they_are_named(tmp_path, suffix):
    names = [f"part-{number}.{suffix}" for number in (2, 9, 10, 100)]
    paths = [
        tmp_path / save(tmp_path / n, part)
        for n, part in zip(names, np.split(ROWS, 4), strict=True)
    ]
    for extra in ("_SUCCESS", f".part-2.{suffix}.crc", "README.txt"):
        (tmp_path / extra).touch()
    for given in (sorted(paths), [tmp_path], [tmp_path / f"part-*.{suffix}"]):
        inputs = opened(*given)
        assert read(inputs) == (ROWS.tolist(),)
    for start, stop in ((0, 1), (9, 11), (10, 20), (13, 38), (39, 40)):
        assert read(inputs, start, stop, (4, 3)) == (ROWS[start:stop].tolist(),)


def test_shards_are_matched_by_their_columns_names(tmp_path):
    for name, text in {
        "1": "id,a,b,c\nu,1,2,3\n",
        "2": "id,a,b,c\n",
        "3": "C;a;id;b\n6;4;v;5\n",
    }.items():
        (tmp_path / f"{name}.csv").write_text(text)
    assert read(opened(tmp_path, keep=("id",))) == ([[1, 2, 3], [4, 5, 6]], ["u", "v"])
    (tmp_path / "4.csv").write_text("id,a,b,d\nw,1,2,3\n")
    with pytest.raises(InputError, match=r"4\.csv: its columns \(id, a, b, d\) are not those"):
        opened(tmp_path, keep=("id",))


def test_a_kept_column_gets_one_type(tmp_path):
    save(tmp_path / "1.parquet", ROWS[:1], id=np.int32([1]))
    save(tmp_path / "2.parquet", ROWS[:1], id=[2**40])
    assert read(opened(tmp_path, keep=("id",)))[1] == [1, 2**40]
    save(tmp_path / "3.parquet", ROWS[:1], id=["u"])
    with pytest.raises(InputError, match="disagree on the type"):
        opened(tmp_path, keep=("id",))


@pytest.mark.parametrize(
    ("names", "complaint"),
    [
        (["a.npy", "b.csv"], "cannot be shards of one input"),
        (["a.npy", "link.npy"], "among the inputs twice"),
        (["c-*.npy"], "no file matches"),
        (["."], "holds other folders"),
        (["b.npy.gz"], "unpack it"),
        (["b.xlsx"], "inputs must be"),
        (["pipe.csv"], "a pipe"),
        (["a.npy:rows"], "only HDF5 has datasets"),
        (["missing"], "No such file"),
        (["missing.h5:rows"], "No such file"),
    ],
)
def test_names_that_are_no_input(tmp_path, names, complaint):
    for name in ("b.csv", "b.npy.gz", "b.xlsx"):
        (tmp_path / name).touch()
    (tmp_path / "link.npy").symlink_to(save(tmp_path / "a.npy", ROWS))
    (tmp_path / "inner").mkdir()
    os.mkfifo(tmp_path / "pipe.csv")
    with pytest.raises(InputError, match=complaint):
        opened(*(tmp_path / name for name in names))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_file_that_changed_since_it_was_surveyed(tmp_path, suffix):
    inputs = opened(tmp_path / save(tmp_path / f"rows.{suffix}", ROWS))
    os.truncate(inputs.files[0], 150)
    with pytest.raises(InputError, match="changed during the job"):
        read(inputs)


@pytest.mark.parametrize("suffix", ["npy", "h5"])
@pytest.mark.parametrize("kind", ["u1", "f2"])
def test_short_types_stay_short(tmp_path, suffix, kind):
    inputs = opened(tmp_path / save(tmp_path / f"rows.{suffix}", np.ones((9, 3), kind)))
    assert {chunk.array.dtype for chunk in inputs.read([(0, 9)], ChunkLimits(4))} == {
        np.dtype(kind)
    }
    with pytest.raises(InputError, match="its columns have no names"):
        opened(inputs.files[0], keep=("id",))


def test_hdf5_datasets(tmp_path):
    path = tmp_path / "rows.h5"
    with h5py.File(path, "w") as file:
        file["a/images"], file["names"] = ROWS.astype(">f8").reshape(-1, 3, 1), [b"u"]
        file.create_dataset("unwritten", (5, 3), "f4")
        layout = h5py.VirtualLayout((5, 3), "f4")
        layout[:] = h5py.VirtualSource("gone.h5", "rows", (5, 3))
        file.create_virtual_dataset("virtual", layout)
    for part in ("a/images", "/a/images"):
        assert read(opened(tmp_path / f"rows.h5:{part}")) == (ROWS.tolist(),)
    for part, complaint in {
        "": "has several datasets; name one of a/images, names",
        ":a": "has no dataset 'a'",
        ":names": "holds object values",
        ":unwritten": "nothing was ever written",
        ":virtual": "lie in other files",
    }.items():
        with pytest.raises(InputError, match=complaint):
            opened(tmp_path / f"rows.h5{part}")
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(InputError, match="not a whole HDF5 file"):
        opened(path)


def test_an_empty_row_at_the_end_of_an_early_shard_is_ambiguous(tmp_path):
    for name in ("1.csv", "2.csv"):
        (tmp_path / name).write_text("a,b,c\n1,2,3\n,,\n")
    with pytest.raises(InputError, match=r"1\.csv, line 3: all its cells are empty"):
        opened(tmp_path)


def test_hdf5_that_was_written_in_part_gets_a_note(tmp_path):
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file.create_dataset("rows", (9, 3), "f4", chunks=(3, 3))[:3] = 1
    assert "parts were never written" in opened(tmp_path / "rows.h5").notes[0]


def test_series_of_other_names_stay_as_typed(tmp_path):
    paths = [tmp_path / f"{name}.npy" for name in ("train10", "train2", "test")]
    for path in paths:
        save(path, ROWS)
    assert opened(*paths).files == [paths[1], paths[0], paths[2]]
    assert opened(tmp_path).files == paths[::-1]
    for names in (["11-2023", "12-2023", "01-2024"], ["a1", "b1", "a2", "b2"]):
        paths = [tmp_path / save(tmp_path / f"{name}.npy", ROWS) for name in names]
        assert opened(*paths).files == paths


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_partitioned_data_set(tmp_path, suffix):
    folders = ("c=2/site=007", "c=10/site=a%2Fb", "c=__HIVE_DEFAULT_PARTITION__/site=5")
    for folder, part in zip(folders, np.float32([[[1, 2]], [[3, 4]], [[5, 6]]]), strict=True):
        (tmp_path / folder).mkdir(parents=True)
        save(tmp_path / folder / f"part-0.{suffix}", part, id=[91])
    inputs = opened(tmp_path, columns=("C", "x*"), keep=("site", "c"))
    rows = [[2, 1, 2], [10, 3, 4], [None, 5, 6]]
    assert read(inputs) == (rows, ["007", "a/b", "5"], [2, 10, None])
    for name in (tmp_path, tmp_path / f"**/*.{suffix}"):
        with pytest.raises(InputError, match=r"key 'c' may be a feature or not, .* --keep c,site"):
            opened(name)
        assert read(opened(name, keep=("c", "site")))[0][0] == [91, 1, 2]
    with pytest.raises(InputError, match="key 'site' is 'a/b', and not a number"):
        opened(tmp_path, columns=("site", "x*"))
    save(tmp_path / f"stray.{suffix}", ROWS)
    with pytest.raises(InputError, match=r"stray.* lies outside the partitions"):
        opened(tmp_path)


def test_empty_shards(tmp_path):
    pq.write_table(pa.table({}), tmp_path / "0.parquet")
    pq.write_table(pa.table({"id": pa.array([], "f8")}), tmp_path / "2.parquet")
    np.save(tmp_path / "0.npy", [])
    (tmp_path / "0.csv").touch()
    for suffix in ("parquet", "npy", "csv"):
        with pytest.raises(InputError, match="holds no rows"):
            opened(tmp_path / f"0.{suffix}")
        save(tmp_path / f"1.{suffix}", ROWS)
        assert read(opened(tmp_path / f"*.{suffix}")) == (ROWS.tolist(),)


def test_a_folder_s_data_is_read_or_refused(tmp_path):
    for name in ("a.dat", "b.data"):
        (tmp_path / name).write_text("1 2 7\n")
    assert opened(tmp_path).count == 2
    save(tmp_path / "day-2.csv", ROWS[20:])
    for name in ("a.dat", "b.data", "day-3.txt", "day-3", "day-3.csv.xz", "day-3.csv.1"):
        (tmp_path / name).write_text("1 2 7\n")
        with pytest.raises(InputError, match=f"{name}: it may hold rows"):
            opened(tmp_path)
        (tmp_path / name).unlink()
    for name in ("README.txt", "LICENSE", "schema.json", "day-2.csv.md5", "SHA256SUMS"):
        (tmp_path / name).write_text("1")
    save(first := tmp_path / "day-1.csv", ROWS[:20])
    (tmp_path / "day-1.csv.gz").write_bytes(gzip.compress(first.read_bytes()))
    assert read(opened(tmp_path)) == (ROWS.tolist(),)  # the one is a copy of the other
    save(first, ROWS[:3])
    with pytest.raises(InputError, match=r"named like a copy of day-1\.csv, but differs"):
        opened(tmp_path)
    first.unlink()
    assert read(opened(tmp_path)) == (ROWS.tolist(),)


def test_parquet_under_any_name(tmp_path):
    names = ("000000_0", "000001_0.parquet", "000002_0.parquet.gzip", "000003_0.gz")
    for name, part in zip(names, np.split(ROWS, 4), strict=True):
        pq.write_table(table_of(part), tmp_path / name)
    (tmp_path / "_temporary/0").mkdir(parents=True)
    save(tmp_path / "_temporary/0/000004_0.parquet", ROWS)
    for name in (tmp_path, tmp_path / "**/0*_0*"):
        assert read(opened(name)) == (ROWS.tolist(),)


def test_only_the_current_version_of_a_delta_table(tmp_path):
    deltalake = pytest.importorskip("deltalake")
    for mode, start in (("error", 0), ("overwrite", 10), ("append", 20)):
        part = table_of(ROWS[start:][:10], id=range(start, start + 10), site=["a b", "c"] * 5)
        deltalake.write_deltalake(tmp_path, part, mode=mode, partition_by="site")
    table = deltalake.DeltaTable(tmp_path)
    table.create_checkpoint()
    table.delete("id = 12")
    ids = table.to_pyarrow_table()["id"].to_pylist()
    sites = [("a b", "c")[n % 2] for n in ids]
    assert read(opened(tmp_path, keep=("id", "site"))) == (ROWS[ids].tolist(), ids, sites)
    assert sorted(read(opened(tmp_path / "**/*.parquet", keep=("id",)))[1]) == sorted(ids)
    assert sorted(read(opened(tmp_path / "site=c", keep=("id",)))[1]) == [*range(11, 30, 2)]
    old = set(tmp_path.glob("site=c/*")) - set(opened(tmp_path, keep=("id",)).files)
    with pytest.raises(InputError, match="an old version of a Delta table"):
        opened(*old)
    table.alter.add_feature(deltalake.TableFeatures.DeletionVectors, True)
    with pytest.raises(InputError, match=r"Delta table cannot be read .*deletionVectors"):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("log", "kind"), [(".hoodie/x", "Hudi"), ("metadata/v1.metadata.json", "Iceberg")]
)
def test_a_table_whose_log_cannot_be_read_is_refused(tmp_path, log, kind):
    for name in (log, "data/2024/a.parquet"):
        (tmp_path / name).parent.mkdir(parents=True)
        pq.write_table(table_of(ROWS), tmp_path / name)
    for name in (".", "data/2024", "**/*.parquet"):
        with pytest.raises(InputError, match=f"{kind} table"):
            opened(tmp_path / name)


def test_shards_with_their_header_in_a_comment(tmp_path):
    np.savetxt(tmp_path / "1.txt", ROWS[:20], header="a b c")
    np.savetxt(tmp_path / "2.txt", ROWS[20:, ::-1], header="c b a")
    assert read(opened(tmp_path / "*.txt")) == (ROWS.tolist(),)


def test_no_array_of_a_npy_is_dropped(tmp_path):
    with (tmp_path / "rows.npy").open("wb") as file:
        np.save(file, ROWS)
        np.save(file, ROWS)
    with pytest.raises(InputError, match=r"rows\.npy: holds several arrays"):
        opened(tmp_path / "rows.npy")
    with (tmp_path / "rows.npy").open("wb") as file:
        np.save(file, ROWS)
        file.write(ROWS[0].tobytes())
    with pytest.raises(InputError, match=r"rows\.npy: 12 bytes follow the rows"):
        opened(tmp_path / "rows.npy")
