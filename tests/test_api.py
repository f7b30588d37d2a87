import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mpiinfer
from tests.support.commands import environment
from tests.support.networks import assert_right, random_network, random_rows

NETWORK = random_network((33, 20, 3))
DEVICES = ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]


def test_the_import_starts_neither_mpi_nor_cuda():
    code = (
        "import sys; from mpiinfer import *; "
        "assert not {'mpi4py', 'cupy', 'pynvml'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], env=environment()).returncode == 0


@pytest.mark.parametrize("device", DEVICES)
def test_rows_of_any_type_and_stride(device):
    engine = mpiinfer.Engine(NETWORK, device=device, precision="fp32", threads=1)
    assert (engine.backend, engine.fallback_reason) == (device.replace("gpu", "cuda"), None)
    rows = np.round(random_rows(20, 33) * 3)
    scores = engine.scores(rows)
    assert_right(NETWORK, rows, scores=scores, labels=engine.classify(rows))
    unaligned = np.frombuffer(b"\0" + rows.tobytes(), np.float32, offset=1).reshape(rows.shape)
    for same in (rows.astype(">f8"), rows.astype("i1"), rows.T.copy().T, rows.tolist(), unaligned):
        assert engine.scores(same).tobytes() == scores.tobytes()
    assert engine.scores(rows[::-2]).tobytes() == scores[::-2].tobytes()
    assert (engine.scores(rows[:0]).shape, engine.classify(rows[:0]).shape) == ((0, 3), (0,))
    masked = np.ma.array(rows)
    masked[3, 3] = np.ma.masked
    assert np.flatnonzero(engine.classify(masked) < 0).tolist() == [3]
    assert engine.classify(np.full((1, 33), 1e300)).tolist() == [-1]


@pytest.mark.parametrize("device", DEVICES)
def test_one_engine_serves_several_threads_in_batches(device, monkeypatch):
    monkeypatch.setattr("mpiinfer.api._BATCH_VALUES", 33 * 40)
    engine = mpiinfer.Engine(NETWORK, device)
    inputs = [random_rows(100, 33, seed) for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        for rows, scores in zip(inputs, pool.map(engine.scores, inputs), strict=True):
            assert_right(NETWORK, rows, scores=scores)


def test_the_thread_count_changes_no_bit():
    rows = random_rows(60_001, 33, zeros=0.9)
    results = {mpiinfer.Engine(NETWORK, "cpu", threads=n).scores(rows).tobytes() for n in (1, 2, 5)}
    assert len(results) == 1


def test_the_kernel_releases_the_gil():
    backend = mpiinfer.Engine(NETWORK, "cpu")._placement.backend
    rows, labels = random_rows(7, 33), np.full(5_000_000, -2, np.int32)
    worker = threading.Thread(target=backend.run, args=(rows, 0, len(labels), "labels", labels))
    worker.start()
    seen_half_done = False
    while worker.is_alive():
        seen_half_done |= bool(labels[0] != -2 and labels[-1] == -2)
    assert seen_half_done


@pytest.mark.parametrize(
    ("rows", "complaint"),
    [
        (np.zeros((2, 34)), r"\(2, 34\), but the model takes \(rows, 33\)"),
        (np.zeros(33), r"shape \(33,\)"),
        (np.zeros((2, 33), complex), "pass real numbers"),
        ([["1"] * 33], "pass real numbers"),
    ],
)
def test_bad_rows(rows, complaint):
    with pytest.raises(mpiinfer.InputError, match=complaint):
        mpiinfer.Engine(NETWORK, "cpu").classify(rows)


@pytest.mark.parametrize(
    "bad", [{"device": "tpu"}, {"precision": "fp8"}, {"threads": 0}, {"threads": 1.5}]
)
def test_bad_settings(bad):
    with pytest.raises(mpiinfer.InputError, match=next(iter(bad))):
        mpiinfer.Engine(NETWORK, **bad)


def test_a_failed_card_is_an_error_or_a_warned_fallback(machine):
    machine(cards=[{"fault": "answers"}])
    with pytest.raises(mpiinfer.DeviceError, match="failed the start-up check"):
        mpiinfer.Engine(NETWORK, "gpu")
    with pytest.warns(UserWarning, match="runs on the CPU: GPU 0"):
        engine = mpiinfer.Engine(NETWORK)
    assert engine.backend == "cpu"
    assert "float64 reference" in engine.fallback_reason


def test_a_communicator_binds_by_local_rank(job, machine):
    machine(cards=[{}, {}])
    job.files(NETWORK, np.zeros(1))
    code = (
        "import mpiinfer; from mpi4py import MPI; import simulated\n"
        "engine = mpiinfer.Engine(mpiinfer.load('model.txt'), comm=MPI.COMM_WORLD)\n"
        "cards = MPI.COMM_WORLD.gather(simulated.current_device())\n"
        "if cards: print(cards)"
    )
    assert job.run(ranks=3, gpus="stand-in", program=("-c", code)) == "[0, 1, 0]\n"
