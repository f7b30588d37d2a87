"""Results on the inputs' grid, and the hard cases of inputs."""

import json
import random
import re

import netCDF4
import numpy as np
import onnx
import pytest
import zarr

from tests.support import faults
from tests.support.commands import calling
from tests.support.graphs import Graph
from tests.support.grids import save_archive, save_grid, stacked, state, xr
from tests.support.networks import assert_right, exact_scores, random_network

WEIGHT = np.random.default_rng(0).normal(size=(7, 6)).astype("f4")
WORDS = ("model.onnx", "state*.nc:t,q,z", "--feature-dims", "lev", "--output-dims", "lev", "-o")
STATE = state(time=9)
STATE["t"][1, 2, 3, 4] = np.nan
STATE["t"].attrs["grid_mapping"], STATE["crs"] = "crs", 0
STATE["lat"].attrs["bounds"] = "lat_bounds"
STATE["lat_bounds"] = ("lat", "ends"), np.add.outer(STATE.lat.values, [-15, 15])
STATE.coords["y"] = ("lat", "lon"), np.arange(30.0).reshape(5, 6)
STATE.coords["zone"] = "lat", [*"abcde"]


@pytest.fixture
def emulator(job):
    """Outputs of three, one and two values. The second has the name of a coordinate."""
    graph = Graph(7, dtype=np.float32)
    heating, y, pair = (graph.MatMul("x", part) for part in np.split(WEIGHT, [3, 4], axis=1))
    model = graph.gives(**{"heating": heating, "y": y, "/fc/pair": pair}).model()
    onnx.save(model, job.folder / "model.onnx")
    for name, steps in (("state1.nc", slice(4)), ("state2.nc", slice(4, None))):
        save_grid(STATE.isel(time=steps), job.folder / name)  # each counts days from its own first


def assert_on_the_grid(path):
    results = xr.load_dataset(path)
    assert {name: results[name].dims for name in ("heating", "output_y", "_fc_pair")} == {
        "heating": ("time", "lev", "lat", "lon"),
        "output_y": ("time", "lat", "lon"),
        "_fc_pair": ("time", "lat", "lon", "_fc_pair_index"),
    }
    found = stacked(results, ["heating", "output_y", "_fc_pair"], ["lev", "_fc_pair_index"])
    np.testing.assert_allclose(
        found, stacked(STATE, "tqz", ["lev"]) @ WEIGHT.astype("f8"), atol=1e-5
    )
    assert np.isnan(found).sum() == 6
    for name in ("time", "lev", "lat", "y", "zone", "lat_bounds", "crs"):
        assert results[name].variable.identical(STATE[name].variable), name
    assert {"y", "zone"} < set(results.heating.coords)
    assert results.heating.attrs == {"grid_mapping": "crs"}


@pytest.mark.parametrize("name", ["out.nc", "out.zarr"])
def test_results_have_the_grid_and_its_coordinates(job, emulator, name):
    job.run(*WORDS, name, ranks=3, program=calling(faults.sizes.small_pieces))
    assert_on_the_grid(job.folder / name)
    job.run(*WORDS[:2], 2, *WORDS[2:], name, "--runtime", "onnxruntime", ranks=2)
    assert_on_the_grid(job.folder / name)


@pytest.mark.parametrize("name", ["out.nc", "out.zarr"])
def test_an_archive_gives_results_that_are_ready_to_publish(job, emulator, name):
    moving = STATE.t.isel(lev=0, drop=True).variable  # a map for each time, as WRF has
    cuts = {"t": [0, 4, 9], "q": [0, 2, 7, 9], "z": None}
    save_archive(STATE.assign_coords(height=moving), job.folder / "run", cuts)
    given = {"heating": {"units": "K s-1", "levels": [1, 2]}, "": {"title": "Température"}}
    (job.folder / "attrs.json").write_text(json.dumps(given))
    words = (WORDS[0], "run:t,q,z", *WORDS[2:], name, "--attrs", "attrs.json")
    job.run(*words, ranks=2, program=calling(faults.sizes.small_netcdf_chunks))
    results = xr.load_dataset(job.folder / name, decode_times=xr.coders.CFDatetimeCoder(True))
    expected = stacked(STATE, "tqz", ["lev"]) @ WEIGHT[:, :3].astype("f8")
    np.testing.assert_allclose(stacked(results, ["heating"], ["lev"]), expected, atol=1e-5)
    assert (results.heating.units, results.title) == ("K s-1", "Température")
    assert results.history.endswith(f": mpiinfer {' '.join(words)}")
    assert results.heating.height.variable.equals(moving)
    assert results.time.dt.year.values.tolist() == [*range(2260, 2269)]
    if name == "out.nc":
        with netCDF4.Dataset(job.folder / name) as file:
            assert (file.dimensions["time"].isunlimited(), file["time"][:].count()) == (True, 9)
        (job.folder / "attrs.json").write_text('{"heat": {}}')
        assert "names 'heat', which the results will not have" in job.fail(*words, status=2)


def test_only_a_name_lays_an_output_along_a_dimension(job, emulator):
    words = (*WORDS[:4], "-o", "out.nc")
    report = " ".join(job.run(*words).split())
    assert "give --output-dims heating=lev" in report
    assert not re.search("A billion|Arithmetic|Iterations|Imbalance", report)
    assert xr.load_dataset(job.folder / "out.nc").heating.dims[-1] == "heating_index"
    assert "no output of 3 values" in job.fail(*words, "--output-dims", "y=lev", status=2)
    model = onnx.load(job.folder / "model.onnx")
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("heating", 1, ["n", "lev"]))
    onnx.save(model, job.folder / "model.onnx")
    job.run(*words)
    assert_on_the_grid(job.folder / "out.nc")


def test_a_job_is_not_resumed_on_other_coordinates(job, emulator):
    save_grid(STATE, job.folder / "state.zarr")
    words = (WORDS[0], "state.zarr:t,q,z", *WORDS[2:], "out.nc", "--resume")
    job.finish(job.start(*words, program=calling(faults.writing.kill_at_step, 8, rank=0)))
    zarr.open_array(job.folder / "state.zarr/lat")[:] += 1
    assert "the inputs' coordinates changed" in job.fail(*words, status=2)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["out.nc", "out.zarr"])
def test_kills_at_random_points_on_any_rank_count(job, emulator, name):
    rng = random.Random(name)
    for ranks, step in ((2, rng.randint(2, 4)), (None, rng.randint(14, 16))):
        program = calling(faults.writing.kill_at_step, step, rank=rng.randrange(ranks or 1))
        done = job.finish(job.start(*WORDS, name, "--resume", ranks=ranks, program=program))
        job.assert_no_process_is_left()
        assert (done.returncode != 0, (job.folder / name).exists()) == (True, False)
    assert "were finished before" in job.run(*WORDS, name, "--resume", ranks=3)
    assert_on_the_grid(job.folder / name)
    assert "is complete" in job.run(*WORDS, name, "--resume")
    assert not list(job.folder.glob(".*"))


@pytest.mark.parametrize("suffix", ["nc", "zarr"])
def test_labels_and_true_labels_on_a_grid(job, suffix):
    network, rows = random_network((3, 8, 3)), stacked(STATE, "t", ["lev"])
    truth = exact_scores(network, np.nan_to_num(rows)).argmax(axis=1).reshape(9, 5, 6)
    dataset = STATE.assign(truth=(("lon", "lat", "time"), truth.T))
    inputs = save_grid(dataset, job.folder / f"state.{suffix}").name
    words = (job.files(network, rows)[0], f"{inputs}:t", "--feature-dims", "lev")
    assert "269 of 270" in job.run(*words, "--truth", f"{inputs}:truth", "-o", f"out.{suffix}")
    labels = xr.load_dataset(job.folder / f"out.{suffix}").label
    assert (labels.flag_meanings, "lev" in labels.coords) == ("0 1 2", False)
    is_valid = np.isfinite(rows).all(axis=1)
    assert (labels.notnull().values.ravel() == is_valid).all()
    assert_right(network, rows[is_valid], labels=np.int32(labels.values.ravel()[is_valid]))
    job.run(*words, "--emit", "scores", "-o", f"out.{suffix}")  # as many classes as levels
    scores = xr.load_dataset(job.folder / f"out.{suffix}").scores
    assert (scores.dims[-1], scores.scores_index.values.tolist()) == ("scores_index", [*"012"])


def test_what_has_no_one_grid_or_is_not_ours_is_refused(job, emulator):
    job.run(*WORDS, "out.zarr")
    means = xr.load_dataset(job.folder / "out.zarr")[["heating"]].mean("time", keep_attrs=True)
    save_grid(means, job.folder / "theirs.zarr")
    assert "is not replaced" in job.fail(*WORDS, "theirs.zarr", status=2)
    np.save(job.folder / "rows.npy", np.zeros((2, 7)))
    assert "rows.npy has none" in job.fail("model.onnx", "rows.npy", "-o", "out.nc", status=2)
    assert "one of the job's inputs" in job.fail(*WORDS, "state3.nc", status=2)
    save_grid(STATE.isel(lat=slice(None, None, -1)), job.folder / "state2.nc")
    assert "is not that of state1.nc" in job.fail(*WORDS, "out.nc", status=2, ranks=2)
