import multiprocessing
import pickle
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from ml_dtypes import bfloat16

import mpiinfer
from mpiinfer.rows.arrays import LABELS
from mpiinfer.rows.block import Rows
from tests.support.commands import environment
from tests.support.graphs import Graph, assert_close
from tests.support.networks import assert_right, random_network, random_rows

NETWORK = random_network((33, 20, 3))
DEVICES = ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]


def warm_engine():
    """After its first call, an engine checks plain arrays in another way."""
    engine = mpiinfer.Engine(NETWORK, "cpu")
    engine.scores(np.zeros((1, 33))), engine.classify(np.zeros((1, 33)))
    return engine


def test_the_import_starts_neither_mpi_nor_cuda():
    code = (
        "import sys; from mpiinfer import *; "
        "assert not {'mpi4py', 'cupy', 'pynvml', 'onnx', 'safetensors'} & set(sys.modules)"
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
    monkeypatch.setattr("mpiinfer.backends.cpu._BATCH_VALUES", 33 * 40)
    monkeypatch.setattr("mpiinfer.backends.cuda.feed.CHUNK_BYTES", 4 * 33 * 40)
    engine = mpiinfer.Engine(NETWORK, device)
    inputs = [random_rows(100, 33, seed) for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        for rows, scores in zip(inputs, pool.map(engine.scores, inputs), strict=True):
            assert_right(NETWORK, rows, scores=scores)


@pytest.mark.parametrize("device", DEVICES)
def test_out_is_filled_and_returned(device, monkeypatch):
    monkeypatch.setattr("mpiinfer.backends.cpu._BATCH_VALUES", 33 * 40)
    monkeypatch.setattr("mpiinfer.backends.cuda.feed.CHUNK_BYTES", 4 * 33 * 40)
    engine, rows = mpiinfer.Engine(NETWORK, device), random_rows(50, 33)
    expected, labels = engine.scores(rows), np.empty(50, np.int32)
    assert engine.classify(rows, out=labels) is labels
    assert_right(NETWORK, rows, labels=labels)
    for out in (
        np.empty((50, 3), "f4"),
        np.empty((50, 3), "f4", "F"),
        rows.ravel()[-150:].reshape(50, 3),
    ):
        assert engine.scores(rows, out=out) is out
        assert out.tolist() == expected.tolist()


def test_out_may_be_any_part_of_the_rows():
    engine, rows = warm_engine(), random_rows(50, 33)
    for place in (np.s_[:, :3], np.s_[:, 30:], np.s_[::-1, :3], np.s_[:, ::11]):
        given = rows.copy()
        assert engine.scores(given, out=given[place]).tolist() == engine.scores(rows).tolist()


def test_tables_with_nullable_and_boolean_columns():
    rows = np.round(random_rows(6, 33)).astype(float)
    rows[:, :2], rows[3, 1], rows[4, 2] = rows[:, :2] > 0, np.nan, np.nan
    plain = pd.DataFrame(rows).rename(columns=str)
    frame = plain.astype({"0": bool, "1": "boolean", "2": "Int64", "3": "Float32", "4": "int8"})
    table = pa.Table.from_pandas(frame, preserve_index=False)
    engine = warm_engine()
    assert np.flatnonzero(engine.classify(frame) < 0).tolist() == [3, 4]
    for same in (
        *(frame, plain.astype({"0": bool}), frame.astype({"4": "category"}), frame.astype(object)),
        *(table, table.to_pandas(types_mapper=pd.ArrowDtype), pl.from_arrow(table)),
        frame.astype(object).where(frame.notna(), None).to_numpy().tolist(),
        np.ma.array(np.nan_to_num(rows).astype(object), mask=np.isnan(rows)),
        pl.Series(rows).cast(pl.Array(pl.Int64, 33), strict=False),
    ):
        assert engine.scores(same).tobytes() == engine.scores(rows).tobytes()
    by_name = replace(NETWORK, tensor_sizes=dict.fromkeys(frame.columns, 1))
    shuffled = frame[frame.columns[::-1]]
    assert (
        mpiinfer.Engine(by_name, "cpu").scores(shuffled).tobytes() == engine.scores(rows).tobytes()
    )


@pytest.mark.parametrize("device", DEVICES)
def test_a_pickled_engine_keeps_its_settings_and_bits(device):
    engine, rows = mpiinfer.Engine(NETWORK, device, threads=2), random_rows(9, 33)
    scores = engine.scores(rows)
    copy = pickle.loads(pickle.dumps(engine))
    assert copy._backend is not engine._backend
    assert (copy.backend, copy._backend.device) == (engine.backend, engine._backend.device)
    assert copy.scores(rows).tobytes() == scores.tobytes()


@pytest.mark.parametrize(("width", "operator"), [(4, "Tanh"), (4, "Floor"), ("n", "Tanh")])
def test_any_model_and_its_engine_go_to_another_process(width, operator, tmp_path):
    g, rows = Graph(width, dtype=np.float32), random_rows(5, 4)
    model = mpiinfer.load(g.gives(getattr(g, operator)("x")).save(tmp_path / "model.onnx"))
    engine = mpiinfer.Engine(model, "cpu")
    expected = engine.scores(rows).tolist()
    assert (
        mpiinfer.Engine(pickle.loads(pickle.dumps(model)), "cpu").scores(rows).tolist() == expected
    )
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(engine.scores, rows).result().tolist() == expected


def test_out_avoids_allocation():
    engine = mpiinfer.Engine(NETWORK, "cpu")
    rows, out = random_rows(100_000, 33), np.empty((100_000, 3), np.float32)
    tracemalloc.start()
    engine.scores(rows, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < out.nbytes / 100


@pytest.mark.parametrize(
    "out",
    [
        np.empty((2, 3)),
        np.empty((3, 2), "f4"),
        np.empty((2, 3), ">f4"),
        np.empty((2, 3), "i4"),
        np.broadcast_to(np.float32(0), (2, 3)),
        [[0] * 3] * 2,
    ],
)
def test_a_wrong_out(out):
    with pytest.raises(mpiinfer.InputError, match=r"^out is .*; pass"):
        warm_engine().scores(np.zeros((2, 33)), out=out)


def test_images_and_short_or_long_floats():
    g = Graph(2, 3, 4)
    engine = mpiinfer.Engine(g.gives(g.dense(g.Flatten("x"), 24, 1)).network(), "cpu")
    rows = np.round(3 * g.rows())
    for same in (
        rows.reshape(-1, 24),
        np.asfortranarray(rows, np.longdouble),
        rows.astype(bfloat16),
    ):
        assert_close(engine.scores(same), g.answers(rows))
    with pytest.raises(mpiinfer.InputError, match=r"takes \(rows, 2, 3, 4\); transpose"):
        engine.scores(rows.transpose(0, 2, 3, 1))
    with pytest.raises(mpiinfer.InputError, match="one output, so every row would get the same"):
        engine.classify(rows)


def test_the_thread_count_changes_no_bit():
    rows = random_rows(60_001, 33, zeros=0.9)
    results = {mpiinfer.Engine(NETWORK, "cpu", threads=n).scores(rows).tobytes() for n in (1, 2, 5)}
    assert len(results) == 1


def test_the_kernel_releases_the_gil():
    backend = mpiinfer.Engine(NETWORK, "cpu")._backend
    rows, labels = random_rows(7, 33), np.full(5_000_000, -2, np.int32)
    worker = threading.Thread(
        target=backend.run_resident, args=(Rows.of(rows), 0, len(labels), LABELS, labels)
    )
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
        (pd.DataFrame([["1", *[1.0] * 32]]), "hold str values; pass real numbers"),
        (pd.DataFrame([[pd.Timestamp(0), *[1.0] * 32]]), "pass real numbers"),
        (np.zeros((2, 33), "datetime64[s]"), "pass real numbers"),
        ([[0] * 33, [0] * 32], "differ in length"),
        ([np.zeros(33), np.zeros(34)], "differ in length"),
        ([[0] * 32 + [[0, 0]]], "differ in length"),
        (pd.Series([[0] * 33, [0] * 32]), "differ in length"),
        (np.array([np.zeros(33), np.zeros(2)], object), "differ in length"),
        ([[10**400] * 33], "no float"),
        (np.array([[np.timedelta64(1), *[0.5] * 32]], object), "pass real numbers"),
        (None, r"shape \(\)"),
    ],
)
def test_bad_rows(rows, complaint):
    with pytest.raises(mpiinfer.InputError, match=complaint):
        warm_engine().classify(rows)


@pytest.mark.parametrize(
    "bad", [{"device": "tpu"}, {"precision": "fp8"}, {"threads": 0}, {"threads": 1.5}]
)
def test_bad_settings(bad):
    with pytest.raises(mpiinfer.InputError, match=next(iter(bad))):
        mpiinfer.Engine(NETWORK, **bad)


def test_a_failed_gpu_is_an_error_or_a_warned_fallback(machine):
    machine(cards=[{"fault": "answers"}])
    with pytest.raises(mpiinfer.DeviceError, match="failed the start-up check"):
        mpiinfer.Engine(NETWORK, "gpu")
    with pytest.warns(UserWarning, match="runs on the CPU: GPU 0"):
        engine = mpiinfer.Engine(NETWORK)
    assert engine.backend == "cpu"
    assert "float64 reference" in engine.fallback_reason


def test_a_failed_fused_kernel_is_a_warned_fallback_to_cublas(machine):
    machine(cards=[{"fault": "fused answers"}])
    with pytest.warns(UserWarning, match="runs through cuBLAS.* failed the start-up check"):
        engine = mpiinfer.Engine(NETWORK, "gpu")
    assert (engine.backend, engine.fallback_reason) == ("cuda", None)
    assert_right(NETWORK, random_rows(5, 33), scores=engine.scores(random_rows(5, 33)))


def test_a_communicator_binds_by_local_rank(job, machine):
    machine(cards=[{}, {}])
    job.files(NETWORK, np.zeros(1))
    code = (
        "import mpiinfer; from mpi4py import MPI; import simulated\n"
        "engine = mpiinfer.Engine(mpiinfer.load('model.txt'), comm=MPI.COMM_WORLD)\n"
        "cards = MPI.COMM_WORLD.gather(simulated.current_device())\n"
        "if cards: print(cards)"
    )
    apart = {"MPIR_CVAR_NOLOCAL": "1"}  # MPICH then says that no two ranks share a host
    assert job.run(ranks=3, gpus="stand-in", program=("-c", code), env=apart) == "[0, 1, 0]\n"
