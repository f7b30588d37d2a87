"""--jacobian in a job, through each kind of result."""

import numpy as np
import pandas as pd
import pytest

from tests.support import faults
from tests.support.commands import calling
from tests.support.derivatives import assert_right_jacobian, exact_jacobian
from tests.support.graphs import Graph, assert_close
from tests.support.grids import save_grid, stacked, state, xr
from tests.support.other_models import small_cnn

GRAPH = Graph(7, dtype=np.float32)
GRAPH.gives(y=GRAPH.dense(GRAPH.Tanh(GRAPH.dense("x", 7, 12)), 12, 3))
ROWS = GRAPH.rows(300)
EXACT = exact_jacobian(GRAPH, ROWS)


@pytest.fixture
def job(job):
    GRAPH.save(job.folder / "model.onnx")
    np.save(job.folder / "rows.npy", ROWS)
    return job


def test_it_follows_the_scores_and_resumes_to_the_same_bytes_on_other_ranks(job):
    words = "model.onnx", "rows.npy", "--jacobian", "-o", "out.npy"
    assert "Jacobian of 3 outputs by 7 inputs, in reverse mode" in job.run(*words, ranks=3)
    both, expected = np.load(job.folder / "out.npy"), job.read("out.npy")
    assert_close(both[:, :3], GRAPH.answers(ROWS))
    assert_right_jacobian(both[:, 3:].reshape(-1, 3, 7), EXACT)
    (job.folder / "out.npy").unlink()
    job.finish(job.start(*words, program=calling(faults.writing.kill_at_step, 12)))
    assert "--wrt (then not given)" in job.fail(*words, "--wrt", "0-6", "--resume", status=2)
    job.run(*words, "--resume")
    assert job.record("out.timing.json")["resumed_rows"] > 0
    assert job.read("out.npy") == expected


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_table_s_columns_name_the_inputs(job, suffix):
    table = pd.DataFrame(ROWS, columns=[*"abcdefg"])
    table.loc[5, "a"] = np.nan
    table.to_parquet(job.folder / "rows.parquet")
    job.run("model.onnx", "rows.parquet", "--jacobian", "--wrt", "G,1", "-o", f"out.{suffix}")
    found = getattr(pd, f"read_{suffix}")(job.folder / f"out.{suffix}").set_index("row")
    assert list(found)[2:7] == ["y_2", "dy_0/dg", "dy_0/db", "dy_1/dg", "dy_1/db"]
    assert found.loc[5].isna().all()
    jacobian = found.drop(5).to_numpy("f4")[:, 3:].reshape(-1, 3, 2)
    assert_right_jacobian(jacobian, np.delete(EXACT, 5, 0)[..., [6, 1]])


@pytest.mark.parametrize("name", ["out.nc", pytest.param("out.zarr", marks=pytest.mark.exhaustive)])
def test_on_a_grid_it_has_dimensions_of_its_own(job, name):
    save_grid(dataset := state(), job.folder / "state.nc", unlimited_dims=["time"])
    words = "state.nc:t,q,z", "--feature-dims", "lev", "--output-dims", "lev", "-o", name
    job.run("model.onnx", *words, "--jacobian", "--wrt", "z,q", ranks=2)
    rows = stacked(dataset, [*"tqz"], ["lev"])
    with xr.open_dataset(job.folder / name) as found:
        assert found.y.dims == ("time", "lev", "lat", "lon")
        assert found.jacobian.dims == ("time", "lat", "lon", "jacobian_output", "jacobian_input")
        assert found.jacobian_input.values.tolist() == ["z", "q_0", "q_1", "q_2"]
        assert found.jacobian_output.values.tolist() == ["y_0", "y_1", "y_2"]
        jacobian = found.jacobian.values.reshape(-1, 3, 4)
    assert_right_jacobian(jacobian, exact_jacobian(GRAPH, rows)[..., [6, 3, 4, 5]])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model.onnx rows.npy --wrt 1", "add --jacobian"),
        ("model.onnx rows.npy --jacobian --wrt 7", "among x_0, x_1"),
        ("model.onnx rows.npy --jacobian --emit labels", "--emit labels would replace"),
        ("--jacobian", "a MODEL and INPUTS"),
        ("model.onnx rows.npy --jacobian --precision bf16", "use fp32 or fp64"),
        ("cnn.onnx rows.npy --jacobian", "cnn.onnx: a Jacobian needs a dense network"),
        ("model.onnx odd.csv --header yes --jacobian --wrt 2", "give a range, 2-2 or 1-1"),
    ],
)
def test_a_mistake_gets_one_message(job, words, message):
    small_cnn().save(job.folder / "cnn.onnx")
    (job.folder / "odd.csv").write_text("1,2,3,4,5,6,7\n" + "0.5,1,1,1,1,1,1\n" * 3)
    assert message in job.fail(*words.split(), status=2)
