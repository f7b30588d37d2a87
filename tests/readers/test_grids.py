"""NetCDF and Zarr as rows, and the masks and packing that HDF5 shares with them."""

import collections
import itertools
import math
import os

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

from mpiinfer import InputError
from mpiinfer.errors import ReadError
from mpiinfer.readers.grid import reader, tiles
from mpiinfer.rows.grid import boxes
from tests.support.grids import SIZES, save_grid, stacked, state
from tests.support.tables import opened, read

STATE = state()
ROWS = stacked(STATE, "tqz", ["lev"])


@given(st.lists(st.integers(1, 5), max_size=4), st.integers(1, 50), st.data())
def test_boxes_hold_the_rows_in_order(shape, most, data):
    numbers = np.arange(math.prod(shape)).reshape(shape)
    start = data.draw(st.integers(0, numbers.size - 1))
    stop = data.draw(st.integers(start + 1, numbers.size))
    parts = {first: np.ravel(numbers[box]) for first, box in boxes(shape, start, stop, most)}
    assert np.concatenate([*parts.values()]).tolist() == list(range(start, stop))
    assert all(part[0] == first and len(part) <= most for first, part in parts.items())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.nc", {}),
        ("a.NC4", {"unlimited_dims": ["time"]}),
        *(("a.nc", {"format": f"NETCDF3_{kind}"}) for kind in ("CLASSIC", "64BIT")),
        *(("a.zarr", {"zarr_format": version}) for version in (2, 3)),
    ],
)
def test_variables_lie_side_by_side_and_match_by_dimension(tmp_path, name, options):
    path = save_grid(STATE, tmp_path / name, **options)
    inputs = opened(f"{path}:T, q,z", width=7, feature_dims=("Lev",))
    assert read(inputs) == (ROWS.tolist(),)
    assert (inputs.grid.sizes, inputs.features) == ({"time": 4, "lat": 5, "lon": 6}, [*"tqz"])


@settings(max_examples=40)
@given(st.data())
def test_any_rows_of_any_layout_decode_no_chunk_twice(tmp_path_factory, data):
    dataset = STATE.assign(t=STATE.t.transpose(*data.draw(st.permutations([*SIZES]))))
    chunks = {dim: data.draw(st.integers(1, size)) for dim, size in SIZES.items()}
    features = tuple(data.draw(st.lists(st.sampled_from([*SIZES]), min_size=1, unique=True)))
    suffix = data.draw(st.sampled_from(["nc", "nc", "nc", "zarr"]))
    path = save_grid(dataset, tmp_path_factory.mktemp("grid") / f"a.{suffix}", chunks)
    rows = stacked(dataset, "tqz", features)
    start = data.draw(st.integers(0, len(rows) - 1))
    stop = data.draw(st.integers(start + 1, len(rows)))
    decoded = collections.Counter()

    names = iter("tqz")

    def counting(fetch, *rest):
        dims = dataset[name := next(names)].dims

        def counted(box):
            pairs = zip(box, map(chunks.get, dims), strict=True)
            each_axis = (range(part.start // n, -(-part.stop // n)) for part, n in pairs)
            decoded.update((name, index) for index in itertools.product(*each_axis))
            return fetch(box)

        return tiles.TiledVariable(counted, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "HELD_BYTES", data.draw(st.sampled_from([0, 200, 10**6])))
        patch.setattr(tiles, "TILE_BYTES", data.draw(st.sampled_from([1, 100, 10**6])))
        patch.setattr(reader, "TiledVariable", counting)
        inputs = opened(f"{path}:t,q,z", width=rows.shape[1], feature_dims=features)
        found = read(inputs, start, stop, (data.draw(st.integers(1, 40)), 1))
    assert found == (rows[start:stop].tolist(),)
    assert set(decoded.values()) == {1}


def test_tiles_are_dropped_once_they_are_read_or_need_room_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "TILE_BYTES", 1)
    monkeypatch.setattr(tiles, "HELD_BYTES", STATE.t[0].nbytes)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    for steps in (1, 4):
        save_grid(STATE, tmp_path / f"{steps}.nc", SIZES | {"time": steps, "lev": 1})
    by_step, whole = (opened(tmp_path / f"{n}.nc:t", feature_dims=("lev",)) for n in (1, 4))
    assert read(by_step) == (ROWS[:, :3].tolist(),)
    assert by_step.shards[0].block_around(37) == (30, 60)
    with pytest.raises(ReadError, match="TMPDIR"):
        read(whole)


def test_rows_with_no_option(tmp_path):
    table = xr.Dataset({"x": (("n", "k"), ROWS)}, {"n": np.arange(len(ROWS))})
    assert read(opened(save_grid(table, tmp_path / "a.nc"), width=7)) == (ROWS.tolist(),)
    path = save_grid(STATE, tmp_path / "b.nc")
    assert read(opened(f"{path}:z,lat", width=2))[0] == stacked(STATE, ["z", "lat"], []).tolist()
    named = opened(path, width=2, tensor_sizes={"q": 1, "t": 1})
    assert read(named)[0] == stacked(STATE, "qt", []).tolist()
    save_grid(table, path, mode="a", group="run/7")
    assert read(opened(f"{path}:/run/7/x", width=7)) == (ROWS.tolist(),)


@pytest.mark.parametrize("suffix", ["nc", "h5"])
@pytest.mark.parametrize(
    ("kind", "attributes", "stored", "meant"),
    [
        ("i2", {"scale_factor": 0.25, "add_offset": 273.0}, [30, -32767], [280.5, None]),
        ("i2", {"scale_factor": np.float32(2), "_FillValue": 7}, [-32767, 7], [-65534, None]),
        ("f4", {"_FillValue": -9999}, [-9999, 1], [None, 1]),
        (">f8", {"missing_value": [-1, -2]}, [-2, -1, 0], [None, None, 0]),
        ("f4", {"missing_value": np.float64(1e20)}, [1e20, 1], [None, 1]),
        ("f4", {"missing_value": "-999"}, [-999, 1], [None, 1]),
        ("f4", {}, [netCDF4.default_fillvals["f4"], 1], [None, 1]),
        ("u1", {}, [255, 0], [255, 0]),
        ("f4", {"valid_range": [0, 5]}, [-1, 5, 6], [None, 5, None]),
        ("i2", {"scale_factor": 2.0, "valid_max": np.int16(3)}, [3, 4], [6, None]),
        ("i2", {"scale_factor": 2.0, "valid_max": 6.5}, [3, 4], [6, None]),
        ("i2", {"valid_range": "0s, 5s", "missing_value": "NA"}, [-1, 5], [None, 5]),
        ("f4", {"missing_value": "-99.9f"}, [-99.9, 1], [None, 1]),
        ("f8", {"missing_value": "-99.9f"}, [-99.9, np.float32(-99.9), 1], [None, None, 1]),
        ("i2", {"scale_factor": np.int16(10)}, [10_000], [100_000]),
        ("i1", {"_Unsigned": "true", "_FillValue": -1}, [-2, -1], [254, None]),
    ],
)
def test_masks_and_packing(tmp_path, suffix, kind, attributes, stored, meant):
    attributes, endian = dict(attributes), "big" if ">" in kind else "native"
    with netCDF4.Dataset(tmp_path / f"a.{suffix}", "w") as file:
        file.createDimension("n", len(stored))
        fill = attributes.pop("_FillValue", None)
        variable = file.createVariable("t", kind, ("n",), fill_value=fill, endian=endian)
        variable[:] = stored
        variable.setncatts(attributes)
    assert read(opened(tmp_path / f"a.{suffix}:t", width=1)) == ([[value] for value in meant],)


@pytest.mark.parametrize("version", [2, 3])
def test_masks_and_packing_in_zarr(tmp_path, version):
    table = xr.Dataset({n: (("n", "k"), [[280.5, np.nan, 273]]) for n in "ab"})
    packed = {"dtype": "i2", "scale_factor": 0.25, "add_offset": 273, "_FillValue": -9}
    encoding = {"a": packed, "b": {"_FillValue": -9999.0}}
    path = save_grid(table, tmp_path / "a.zarr", encoding=encoding, zarr_format=version)
    for name in "ab":
        assert read(opened(f"{path}:{name}")) == ([[280.5, None, 273]],)


def test_plain_hdf5_has_no_default_fill_value(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["rows"] = np.uint16([[65535, 0, 1]])
        file["rows"].attrs["scale_factor"] = [1, 2, 3]
    assert read(inputs := opened(tmp_path / "a.h5")) == ([[65535, 0, 1]],)
    assert "scale_factor of rows is not one number" in inputs.notes[0]


def joined_coordinates(folder, *shards):
    for number, shard in enumerate(shards):
        save_grid(shard, folder / f"{number}.nc")
    return xr.decode_cf(opened(f"{folder}:z", width=1).grid.coordinates()[0])


def test_shards_times_are_compared_and_joined_as_dates(tmp_path):
    z = STATE.t.isel(lev=0, drop=True).to_dataset(name="z")
    later = z.assign_coords(time=z.time + np.timedelta64(31 * 24 + 1, "h"))
    times = joined_coordinates(tmp_path, z, later).time.values
    assert times.tolist() == np.append(z.time, later.time).tolist()
    assert joined_coordinates(tmp_path, z, later.isel(time=[])).time.equals(z.time)
    other_month = z.assign_coords(time=z.time + np.timedelta64(31, "D"))
    with pytest.raises(InputError, match=r"1\.nc: its time is not that of"):
        joined_coordinates(tmp_path, z.transpose("lon", ...), other_month)
    with pytest.raises(InputError, match="joined along time, but some have the same"):
        joined_coordinates(tmp_path, z, later, later)


def test_time_steps_are_not_stacked_along_a_dimension_of_space(tmp_path):
    z = xr.Dataset({"z": (("y", "x"), np.ones((2, 3)))}, {"lat": (("y", "x"), np.eye(2, 3))})
    with pytest.raises(InputError, match="joined along y, but some have the same"):
        joined_coordinates(tmp_path, z.assign_coords(time=1), z.assign_coords(time=2))


def test_coordinates_are_copied_as_they_are_stored(tmp_path):
    z = xr.Dataset({"z": ("cell", [1.0])}, {"cell": ("cell", [2**60 + 1], {"_FillValue": -1})})
    cells = opened(save_grid(z, tmp_path / "a.nc"), width=1).grid.coordinates()[0].cell
    assert cells.values.tolist() == [2**60 + 1]


def test_variables_and_true_labels_of_another_grid(tmp_path):
    path, flipped = tmp_path / "a.nc", STATE.isel(lat=slice(None, None, -1))
    save_grid(flipped, save_grid(STATE, path), mode="a", group="other")
    with pytest.raises(InputError, match="z and other/z have other values of lat"):
        opened(f"{path}:z,other/z", width=2)
    with pytest.raises(InputError, match="other names or directions than the inputs'"):
        opened(f"{path}:other/z", width=0, inputs_grid=opened(f"{path}:z", width=1).grid)


@pytest.mark.parametrize("suffix", ["nc", "zarr"])
def test_shards_follow_the_first_ones_dimensions(tmp_path, suffix):
    later = STATE.isel(time=[1, 2, 3]).transpose("lon", "lat", "lev", "time")
    save_grid(STATE.isel(time=[0]), tmp_path / f"day9.{suffix}")
    last = save_grid(later, tmp_path / f"day10.{suffix}")
    for name in (f"{tmp_path}:t,q,z", f"{tmp_path}/day*.{suffix}:t,q,z"):
        assert read(opened(name, width=7, feature_dims=("lev",))) == (ROWS.tolist(),)
    for other, complaint in (
        (later.isel(lev=[2, 1, 0]), "its lev has other values, or another order"),
        (later.rename(lon="x"), "its dimensions are not those of"),
    ):
        save_grid(other, last)
        with pytest.raises(InputError, match=rf"day10\.{suffix}:t,q,z: {complaint}"):
            opened(name, width=7, feature_dims=("lev",))


@pytest.mark.parametrize(
    ("part", "options", "complaint"),
    [
        ("", {}, "has several variables; name those of a row among t, q, z"),
        (":t,w", {}, "has no variable 'w'; choose among t, q, z"),
        (":a/t", {}, "has no group 'a'"),
        (":t", {}, r"gives 1 value a row, from t\(time, lev, lat, lon\).*--feature-dims"),
        (":t", {"feature_dims": ("level",)}, "has no dimension 'level'.*time, lev, lat, lon"),
        (":z,t", {"feature_dims": ("lev",)}, "t has the dimension time, and z has not"),
        (
            ":t,q",
            {"width": 2, "tensor_sizes": {"q": 1, "t": 1}},
            "t, with 1 value, would go to the model's input 'q'",
        ),
        (":z", {"width": 30, "feature_dims": ("lat", "lon"), "row_shape": (6, 5)}, "transpose"),
        (":t,q", {"width": 6, "feature_dims": ("lev",), "row_shape": (3, 2)}, "transpose"),
        (":t,z", {"width": 4, "feature_dims": ("lev",), "tensor_sizes": {"a": 1, "b": 3}}, "of 1"),
        (":t", {"keep": ("lat",)}, "its columns have no names"),
    ],
)
def test_a_bad_choice(tmp_path, part, options, complaint):
    with pytest.raises(InputError, match=complaint):
        opened(f"{save_grid(STATE, tmp_path / 'a.nc')}{part}", **options)


@pytest.mark.parametrize("kind", ["NETCDF3_CLASSIC", "NETCDF3_64BIT", "NETCDF4"])
def test_a_file_that_was_cut_short(tmp_path, kind):
    path = save_grid(STATE, tmp_path / "a.nc", format=kind)
    with netCDF4.Dataset(path) as file:
        assert file.data_model.startswith(kind)
    for size in (path.stat().st_size - 4, 900, 3, 0):
        os.truncate(path, size)
        with pytest.raises(InputError, match="not a whole NetCDF file"):
            opened(f"{path}:t", feature_dims=("lev",))


def test_a_damaged_chunk(tmp_path):
    path = save_grid(STATE, tmp_path / "a.zarr", SIZES)
    (path / "t/c/0/0/0/0").write_bytes(b"broken")
    with pytest.raises(InputError, match=r"a\.zarr: not a whole Zarr store"):
        read(opened(f"{path}:t", feature_dims=("lev",)))


@pytest.mark.parametrize(("suffix", "remedy"), [("h5", "hdf5plugin"), ("nc", "HDF5_PLUGIN_PATH")])
def test_a_missing_filter_is_named(tmp_path, suffix, remedy):
    with h5py.File(tmp_path / f"a.{suffix}", "w") as file:
        options = {"compression": 32999, "allow_unknown_filter": True, "chunks": (2, 3)}
        file.create_dataset("t", (2, 3), "f4", **options).id.write_direct_chunk((0, 0), b"x" * 9)
    with pytest.raises(InputError, match=f"HDF5 filter.*number 32999.*{remedy}"):
        read(opened(tmp_path / f"a.{suffix}:t"))


def test_a_name_before_a_colon_is_never_said_not_to_exist(tmp_path):
    (tmp_path / "a.grib").touch()
    with pytest.raises(InputError, match=r"a\.grib: inputs must be .*\.nc"):
        opened(tmp_path / "a.grib:t")
