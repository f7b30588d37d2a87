"""Jobs across two network namespaces, each with its own host name."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import xarray as xr

from tests.support import faults
from tests.support.clusters import inside
from tests.support.commands import ENDLESS, MPIRUN, calling, name_of
from tests.support.grids import save_grid
from tests.support.machine import BUSY
from tests.support.networks import assert_right, model_text, random_network, random_rows
from tests.support.tables import save

pytestmark = pytest.mark.exhaustive

NETWORK, ROWS = random_network((33, 20, 3)), random_rows(101, 33)
PLACES = [("node1", 0), ("node1", 1), ("node1", 2), ("node2", 0), ("node2", 1)]


@pytest.fixture
def launcher():
    return [*inside("two-hosts.sh"), MPIRUN, "-host", "node1:3,node2:2", "-np", 5]


def on_node2(fault, *arguments):
    return calling(faults.surroundings.on_host, "node2", name_of(fault), *arguments)


def test_local_ranks_shares_gpus_and_results(job, machine, launcher):
    machine(cards=[{}, {}])
    words = (*job.files(NETWORK, ROWS), 2, "--emit", "scores", "-o", "results.npy")
    report = job.run(*words, "--device", "gpu", launcher=launcher, gpus="stand-in")
    assert_right(NETWORK, ROWS, scores=np.load(job.folder / "results.npy"))
    ranks = job.record()["ranks"]
    assert [(rank["host"], rank["local_rank"]) for rank in ranks] == PLACES
    assert [rank["inferences"] for rank in ranks] == [41, 41, 40, 40, 40]
    assert [rank["gpu"]["index"] for rank in ranks] == [0, 1, 0, 0, 1]
    for fact in ("5 ranks, 2 hosts", "4 detected, 4 used", "node1: ranks 0, 2 share GPU 0"):
        assert fact in report


def test_each_host_is_assigned_by_its_own_readings(job, machine, launcher):
    machine(cards=[{}, {}, {}])
    crowded = json.dumps({"cards": [BUSY, {}, BUSY, {}]})
    program = on_node2(faults.surroundings.set_machines, [crowded] * 5)
    words = ("devices", "--gpus", "idle", "--json")
    listing = job.run(*words, launcher=launcher, gpus="stand-in", program=program)
    seats = {h["host"]: [gpu["ranks"] for gpu in h["gpus"]] for h in json.loads(listing)["hosts"]}
    assert seats == {"node1": [[0], [1], [2]], "node2": [[], [3], [], [4]]}


def test_two_hosts_of_one_name_are_assigned_apart(job, machine, launcher):
    machine(cards=[{}, {}, {}])
    cloned = calling(faults.surroundings.name_the_host, "clone")
    listing = job.run("devices", "--json", launcher=launcher, gpus="stand-in", program=cloned)
    seats = {h["host"]: [gpu["ranks"] for gpu in h["gpus"]] for h in json.loads(listing)["hosts"]}
    assert seats == {"clone#0": [[0], [1], [2]], "clone#3": [[3], [4], []]}


def test_other_weights_by_the_same_name(job, files, launcher):
    (job.folder / "node2").mkdir()
    (job.folder / "node2" / "model.txt").write_text(model_text(random_network((33, 20, 3), 1)))
    (job.folder / "node2" / "rows.npy").write_bytes(job.read("rows.npy"))
    program = on_node2(faults.surroundings.change_folder, "node2")
    message = job.fail(*files, ENDLESS, status=2, launcher=launcher, program=program)
    assert "model.txt: different weights on rank 3 (node2) than on rank 0 (node1)" in message


def test_a_fault_on_the_other_host(job, files, launcher):
    program = calling(faults.timed_pass.raise_while_timed, [4])
    message = job.fail(*files, ENDLESS, status=1, launcher=launcher, program=program)
    assert "fan fell off [rank 4 on node2]" in message


def test_the_other_host_needs_no_access_to_the_results(job, launcher):
    model, _ = job.files(NETWORK, ROWS)
    words = (model, save(job.folder / "rows.csv", ROWS), "--emit", "scores", "-o", "results.npy")
    program = on_node2(faults.writing.forbid_writing_pieces)
    job.run(*words, launcher=launcher, program=program)
    assert_right(NETWORK, ROWS, scores=np.load(job.folder / "results.npy"))


def test_each_host_writes_its_own_parts(job, launcher):
    words = (*job.files(NETWORK, ROWS), "--emit", "scores", "-o", "out/")
    job.run(*words, launcher=launcher, program=calling(faults.writing.forbid_sending_results))
    table = pq.read_table(job.folder / "out")
    assert table["row"].to_pylist() == list(range(len(ROWS)))
    assert_right(NETWORK, ROWS, scores=np.column_stack(table.columns[1:]))


def test_a_host_that_does_not_share_the_results_folder(job, launcher):
    (job.folder / "local").mkdir()
    words = (*job.files(NETWORK, ROWS), "--emit", "scores", "-o")
    launch = {"launcher": launcher, "program": on_node2(faults.writing.hide_folder, "local")}
    message = job.fail(*words, "local/out/", status=2, **launch)
    assert "node2 cannot write where the root does" in message
    assert not list((job.folder / "local").iterdir())
    save_grid(xr.Dataset({"x": (("n", "k"), ROWS)}), job.folder / "rows.nc")
    job.run(words[0], "rows.nc", *words[2:], "local/out.nc", **launch)
    assert_right(NETWORK, ROWS, scores=xr.load_dataset(job.folder / "local/out.nc").scores.values)
