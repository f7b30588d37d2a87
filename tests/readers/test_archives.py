"""Grids whose files are joined by their times."""

import fcntl

import netCDF4
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from mpiinfer import InputError
from mpiinfer.errors import ReadError
from tests.support.grids import save_archive, save_grid, stacked, state, xr
from tests.support.tables import opened, read

STATE = state(time=6)
ROWS = stacked(STATE, "tqz", ["lev"])
CUTS = {"t": [0, 2, 6], "q": [0, 3, 5, 6], "z": None}


def archive(folder, part="t,q,z", width=7):
    return opened(f"{folder}:{part}", width=width, feature_dims=("lev",))


@settings(max_examples=15)
@given(st.data())
def test_any_cuts_on_any_calendar(tmp_path_factory, data):
    edges = st.sets(st.integers(1, 5)).map(lambda inner: [0, *sorted(inner), 6])
    cuts = {"t": data.draw(edges), "q": data.draw(edges), "z": None}
    calendar = data.draw(st.sampled_from(["noleap", "360_day", "standard", "julian"]))
    chunks = data.draw(st.sampled_from([None, {"time": 2, "lev": 2, "lat": 5, "lon": 4}]))
    suffix = data.draw(st.sampled_from(["nc", "nc", "nc", "zarr"]))
    folder = save_archive(STATE, tmp_path_factory.mktemp("run"), cuts, calendar, suffix, chunks)
    inputs = archive(data.draw(st.sampled_from([folder, folder / f"*/v1/*.{suffix}"])))
    start = data.draw(st.integers(0, len(ROWS) - 1))
    assert read(inputs, start, None, (data.draw(st.integers(1, 70)), 1)) == (ROWS[start:].tolist(),)
    time = inputs.grid.coordinates()[0].time
    dates = netCDF4.num2date(time.values, time.units, time.calendar)
    assert [str(date) for date in dates] == [f"{2260 + n}-07-01 00:00:00" for n in range(6)]
    assert "valid_range" not in time.attrs or cuts["t"] == [0, 6]


def test_other_variables_links_and_coordinates_as_features(tmp_path):
    save_archive(STATE, tmp_path, CUTS)
    (tmp_path / "t/latest").symlink_to("v1")
    inputs = archive(tmp_path, "t,lat", 4)
    assert read(inputs) == (stacked(STATE, ["t", "lat"], ["lev"]).tolist(),)
    assert "skipped 4 files of other variables" in inputs.notes[0]
    with pytest.raises(InputError, match=r"its time has the units 'days since 2262.*2260"):
        archive(tmp_path, "t,time", 4)
    with pytest.raises(InputError, match="has no variable 'w'; choose among q, t, z"):
        archive(tmp_path, "t,w")


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"cuts": {"q": [0, 3]}}, r"t_97\.nc: has t for 2263-07-01 00:00:00, but q has a gap"),
        ({"cuts": {"q": [1, 6]}}, r"t_99\.nc: has t for 2260-07-01 00:00:00, but q has a gap"),
        ({"calendar": "360_day"}, "its calendar is 360_day, and that of .* noleap"),
        ({"dataset": STATE.isel(lat=slice(None, None, -1))}, "have other values of lat"),
    ],
)
def test_a_variable_that_does_not_fit_the_others(tmp_path, change, complaint):
    save_archive(STATE, tmp_path, {"t": CUTS["t"], "z": None})
    save_archive(**{"dataset": STATE, "folder": tmp_path, "cuts": {"q": CUTS["q"]}} | change)
    with pytest.raises(InputError, match=complaint):
        archive(tmp_path)


def test_an_overlap_and_a_second_version(tmp_path):
    save_archive(STATE, tmp_path, CUTS)
    save_archive(STATE, tmp_path / "old", {"t": [1, 3]})
    for part, width in (("t,q,z", 7), ("t", 3)):
        with pytest.raises(InputError, match=r"its t overlaps that of .* from 2261-07-01"):
            archive(tmp_path, part, width)
    save_archive(STATE, tmp_path / "old", {"z": None})
    with pytest.raises(InputError, match="z has no time coordinate to join it by"):
        opened(f"{tmp_path}:q,z", width=4, feature_dims=("lev",))


def test_shards_go_by_their_times_and_need_the_same_units(tmp_path):
    for name, start in (("jan", 0), ("feb", 2), ("mar", 4)):
        save_grid(STATE.isel(time=slice(start, start + 2)), tmp_path / f"{name}.nc")
    assert read(archive(tmp_path)) == (ROWS.tolist(),)
    with netCDF4.Dataset(tmp_path / "mar.nc", "a") as file:
        file["z"].units = "km"
    with pytest.raises(InputError, match=r"mar\.nc: its z has the units 'km'"):
        archive(tmp_path)
    (tmp_path / "feb.nc").unlink()
    assert "no file has the times between 2020-01-02" in archive(tmp_path, "t", 3).notes[0]


@pytest.mark.parametrize(
    ("shape", "chunks", "complaint"),
    [
        ((10**15, 3), (10, 3), "declares 1,000,000,000,000,000 rows .* limit"),
        ((10, 3), (10**10, 3), "111.8 GiB of it must be read at once, past the limit"),
        ((10**10, 3), (10**6, 3), "n: 74.5 GiB of it must be read at once"),
    ],
)
def test_what_a_small_store_can_declare(tmp_path, shape, chunks, complaint):
    group = zarr.open_group(tmp_path / "a.zarr", mode="w")
    group.create_array("x", shape=shape, chunks=chunks, dtype="f4", dimension_names=("n", "k"))
    group.create_array("n", shape=shape[:1], chunks=(10**6,), dtype="f8", dimension_names=("n",))
    with pytest.raises(InputError, match=rf"a\.zarr.*{complaint}"):
        opened(tmp_path / "a.zarr").grid.coordinates()


def test_a_plain_fill_value_in_zarr_3(tmp_path):
    group, values = zarr.open_group(tmp_path / "a.zarr", mode="w"), np.float32([[1, -9, 3]])
    group.create_array("x", data=values, dimension_names=("n", "k"), attributes={"_FillValue": -9})
    assert read(opened(tmp_path / "a.zarr")) == ([[1, None, 3]],)


def test_a_locked_file_and_a_marker_that_is_no_number(tmp_path):
    path = save_grid(xr.Dataset({"x": ("n", [1.0], {"note": "-99 mm"})}), tmp_path / "a.nc")
    with path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        with pytest.raises(ReadError, match="another program is writing it"):
            opened(path, width=1)
    with netCDF4.Dataset(path, "a") as file:
        file["x"].renameAttribute("note", "missing_value")
    with pytest.raises(InputError, match="its missing_value is the text '-99 mm'"):
        opened(path, width=1)
