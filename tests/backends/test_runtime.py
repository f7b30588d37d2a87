"""The ONNX Runtime backend: bits, rejected rows, typed inputs, and its CUDA provider."""

from unittest.mock import Mock

import numpy as np
import onnx
import pyarrow as pa
import pytest
from onnx import TensorProto, helper

import mpiinfer
from mpiinfer.backends.onnxruntime.batches import batch_size
from mpiinfer.rows.typed import from_side_by_side
from tests.support import other_models as models
from tests.support.graphs import Graph, assert_close
from tests.support.runtime_standin import pretend_cuda


@pytest.fixture
def load(tmp_path):
    def load(model, **options):
        onnx.save(model, tmp_path / "model.onnx")
        return mpiinfer.load(tmp_path / "model.onnx", **options)

    return load


@pytest.mark.parametrize("seed", range(5))
def test_a_row_has_the_same_bits_in_any_part_of_a_job_and_on_any_threads(load, seed):
    rng, model, ids = (
        np.random.default_rng(seed),
        load(models.embedding()),
        models.embedding_rows(30_000),
    )
    whole = mpiinfer.Engine(model, "cpu").scores(ids)
    assert_close(whole, models.embedding_scores(ids))
    backend = mpiinfer.Engine(model, "cpu", threads=int(rng.integers(1, 4)))._backend
    start, stop = np.sort(rng.choice(len(ids), 2, replace=False))
    part = np.empty_like(whole[start:stop])
    backend.predict(from_side_by_side(model.fields, ids)[start:stop], backend.scores, part)
    assert part.tobytes() == whole[start:stop].tobytes()


def test_a_call_of_one_row_runs_one_batch_after_the_first(load, monkeypatch):
    engine, row = mpiinfer.Engine(load(models.embedding()), "cpu"), models.embedding_rows(1)
    engine.scores(row)
    batches = engine._backend._batches
    monkeypatch.setattr(batches, "run", run := Mock(wraps=batches.run))
    assert_close(engine.scores(row), models.embedding_scores(row))
    assert run.call_count == 1


def test_a_rejected_row_is_named_and_changes_no_other(load):
    engine, ids = mpiinfer.Engine(load(models.embedding()), "cpu"), models.embedding_rows(20_000)
    clean, bad = engine.scores(ids), [0, 1, 9000, 19_999]
    ids[bad, 1] += 9
    with pytest.warns(UserWarning, match=r"row \d+ was rejected: Gather .* bounds") as said:
        found = engine.scores(ids)
    assert [int(str(each.message).split()[2]) for each in said] == bad
    clean[bad] = np.nan
    assert found.tobytes() == clean.tobytes()


def test_a_null_does_not_round_the_ids_beside_it(load):
    g = Graph()
    model = load(models.model_of(g.gives(g.Sub("x", 2**60)), x=(TensorProto.INT64, 1)))
    found = mpiinfer.Engine(model, "cpu").scores(pa.table({"x": [2**60 + 1, None]}))
    np.testing.assert_array_equal(found, [[1], [np.nan]])


def test_rows_by_name_in_every_form(load):
    engine, table = mpiinfer.Engine(load(models.table_pipeline()), "cpu"), models.table_rows(40)
    columns = table.to_pydict()
    in_order = list(zip(*(columns[name] for name in ("age", "plan", "spend")), strict=True))
    records = np.array(in_order, [("Age", "f8"), ("plan", "U20"), ("spend", "f4")])
    for rows in (table, columns, in_order, records):
        assert_close(engine.scores(rows), models.table_scores(table))
    assert engine.scores(table[:0]).shape == (0, 3)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"plan": [7]}, "row 0: .* 'plan' takes text, and '7' is not text"),
        ({"age": ["old"]}, "'age' takes float32, and 'old' is text"),
        ({"age": [1, 2]}, "have 1 and 2 rows"),
        ({"age": [[1, 2]]}, "input 'age' has shape"),
        ({"age": None}, "no column is named 'age'"),
    ],
)
def test_rows_that_do_not_fit(load, change, complaint):
    rows = {"age": [1], "plan": ["NA"], "spend": [1]} | change
    engine = mpiinfer.Engine(load(models.table_pipeline()), "cpu")
    with pytest.raises(mpiinfer.InputError, match=complaint):
        engine.scores({name: values for name, values in rows.items() if values})


@pytest.mark.parametrize(
    ("rows", "outcome"),
    [
        ([3.0, np.nan, -np.inf], [3, np.nan, np.nan]),
        (np.ma.array([3, 999], mask=[0, 1]), [3, np.nan]),
        (pa.table({"x": [True, None]}), [1, np.nan]),
        ([1, 2.5], "row 1: .*'2.5' is not a whole number"),
        ([2**31], "out of that range"),
        (np.float32([2**24]), "too large to be exact"),
    ],
)
def test_whole_numbers(load, rows, outcome):
    g = Graph()
    model = load(models.model_of(g.gives(g.Abs("x")), x=(TensorProto.INT32, 1)))
    engine = mpiinfer.Engine(model, "cpu")
    if isinstance(outcome, str):
        with pytest.raises(mpiinfer.InputError, match=outcome):
            engine.scores(rows)
    else:
        np.testing.assert_array_equal(engine.scores(rows)[:, 0], outcome)


def test_on_a_gpu_it_takes_the_ranks_device_with_no_tf32(load, standin, monkeypatch):
    model, given = load(models.embedding()), pretend_cuda(monkeypatch.setattr)
    engine, ids = mpiinfer.Engine(model, "gpu"), models.embedding_rows(9)
    assert (engine.backend, given[0]["device_id"], given[0]["use_tf32"]) == ("cuda", "0", "0")
    exact = models.embedding_scores(ids)
    ids[4, 0] += 9  # which CUDA would let pass
    with pytest.warns(UserWarning, match="row 4 was rejected"):
        found = engine.scores(ids)
    assert np.isnan(found[4]).all()
    assert_close(np.delete(found, 4, 0), np.delete(exact, 4, 0))


def test_on_a_gpu_no_index_goes_unchecked(load, standin, monkeypatch):
    pretend_cuda(monkeypatch.setattr)
    g, ids = Graph(1, dtype=np.float32), {"x": (TensorProto.INT64, 1)}
    model = load(models.model_of(g.gives(g.GatherElements(g.normal(9, 1), "x")), **ids))
    assert batch_size(model, is_gpu=True) < 65_536  # from which cuDNN's BatchNormalization fails
    with pytest.warns(UserWarning, match="row 1 was rejected"):
        found = mpiinfer.Engine(model, "gpu").scores([[8], [9], [-9]])
    assert np.isnan(found[:, 0]).tolist() == [False, True, False]

    g = Graph(1, dtype=np.float32)
    lookup = helper.make_node("Gather", [g.constant(g.normal(9)), "x"], ["inner"])
    body = helper.make_graph([lookup], "body", [], [helper.make_empty_tensor_value_info("inner")])
    model = load(models.model_of(g.gives(g.If(True, then_branch=body, else_branch=body)), **ids))
    with pytest.warns(UserWarning, match="runs on the CPU: Gather .* lies inside"):
        assert mpiinfer.Engine(model).backend == "cpu"


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("no provider", "built without CUDA; run `pip uninstall"),
        ("no libraries", r"could not start CUDA: lib\w+\.so.*: cannot open .*>=1\.27"),
        ("other CUDA", "built for CUDA 12, and CuPy for 13"),
        ("tf32", "its answers differ"),
        ("crash", "launch failure"),
        ("no kernel", "no CUDA kernel for Imputer"),
    ],
)
def test_a_gpu_that_it_would_not_really_use(load, standin, monkeypatch, fault, reason):
    g = Graph(3, dtype=np.float32)
    imputed = g.Imputer("x", imputed_value_floats=[1.0], replaced_value_float=np.nan)
    model = load(models.model_of(g.gives(imputed) if fault == "no kernel" else models.small_cnn()))
    if fault == "no provider":
        monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])
    else:
        pretend_cuda(monkeypatch.setattr, fault)
    with pytest.raises(mpiinfer.DeviceError, match=reason):
        mpiinfer.Engine(model, "gpu")
    with pytest.warns(UserWarning, match=f"runs on the CPU: .*{reason}"):
        assert mpiinfer.Engine(model).backend == "cpu"
