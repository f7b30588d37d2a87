"""Each column reaches its own input, from a file or a table, on either runtime."""

import json

import numpy as np
import onnx
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from onnx import TensorProto, helper

import mpiinfer
from tests.support.graphs import Graph
from tests.support.other_models import model_of

FLOAT, TEXT = (TensorProto.FLOAT, 1), (TensorProto.STRING, 1)
TABLES = pd.DataFrame, pl.DataFrame, pa.table
RUNTIMES = pytest.mark.parametrize("runtime", ["fused", "onnxruntime"])


def save(folder, graph, feature_names=None, producer="", **inputs):
    model = model_of(graph, **inputs)
    model.producer_name = producer
    if feature_names is not None:
        helper.set_model_props(model, {"feature_names": json.dumps(feature_names)})
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def copy_of(width):
    g = Graph(width, dtype="f4")
    return g.gives(g.Relu("x"))


def answers(job, runtime, columns, *words):
    """The one row's scores, which a job and every kind of table must agree on."""
    pd.DataFrame(columns).to_csv(job.folder / "rows.csv", index=False)
    job.run("model.onnx", "rows.csv", "--runtime", runtime, "-o", "out.npy", *words)
    found = np.load(job.folder / "out.npy").tolist()
    engine = mpiinfer.Engine(mpiinfer.load(job.folder / "model.onnx", runtime=runtime), "cpu")
    assert [engine.scores(kind(columns)).tolist() for kind in TABLES] == [found] * 3
    return found[0]


def assert_refused(job, runtime, columns, complaint):
    pd.DataFrame(columns).to_csv(job.folder / "rows.csv", index=False)
    assert complaint in job.fail("model.onnx", "rows.csv", "--runtime", runtime, status=2)
    engine = mpiinfer.Engine(mpiinfer.load(job.folder / "model.onnx", runtime=runtime), "cpu")
    for kind in TABLES:
        with pytest.raises(mpiinfer.InputError, match=complaint):
            engine.scores(kind(columns))


@RUNTIMES
def test_inputs_that_have_names(job, runtime):
    g = Graph(1, dtype="f4")
    save(job.folder, g.gives(g.Concat("age", "income", axis=1)), age=FLOAT, income=FLOAT)
    assert answers(job, runtime, {"Income": [2], "zip_code": [7], "age": [1]}) == [1, 2]
    assert_refused(job, runtime, {"age": [1], "zip_code": [7]}, "no column is named 'income'")


@RUNTIMES
def test_the_numbered_columns_of_a_lone_input(job, runtime):
    save(job.folder, copy_of(12))
    columns = dict(sorted((f"x_{n}", [n]) for n in range(12)))
    assert answers(job, runtime, columns, "--columns", "x_*") == list(range(12))
    columns["other"] = columns.pop("x_5")
    assert_refused(job, runtime, columns, "no column is named 'x_5'")


@RUNTIMES
def test_feature_names(job, runtime):
    save(job.folder, copy_of(2), ["Height (m)", "weight"])
    assert answers(job, runtime, {"id": [9], "weight": [2], "height (M)": [1]}) == [1, 2]
    assert answers(job, runtime, {"0": [1.5], "1": [2.5]}, "--header", "yes") == [1.5, 2.5]
    assert_refused(job, runtime, {"a": [1], "b": [2]}, "no column is named 'Height ")


def test_feature_names_survive_an_export(job):
    job.run("export", save(job.folder, copy_of(2), ["a", "b"]), "-o", "model.mpiinfer")
    engine = mpiinfer.Engine(mpiinfer.load(job.folder / "model.mpiinfer"), "cpu")
    assert engine.scores({"b": [2], "a": [1]}).tolist() == [[1, 2]]


@pytest.mark.parametrize("names", ["a,b", ["a"], ["a", "a"], [["a"], "b"]])
def test_bad_feature_names(tmp_path, names):
    with pytest.raises(mpiinfer.InputError, match=r"model\.onnx: its feature_names"):
        mpiinfer.load(save(tmp_path, copy_of(2), names))


def imputed(g, x, replaced=np.nan):
    return g.Imputer(x, imputed_value_floats=[7.0], replaced_value_float=replaced)


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda g: imputed(g, g.Clip("x", -1.0, 2.0)), [7, 2, -1]),
        (lambda g: imputed(g, "x", np.inf), [np.nan, 7, np.nan]),
        (lambda g: g.Where(g.IsInf("x"), 5.0, "x"), [np.nan, 5, 5]),
        (lambda g: g.Where(g.Less(g.Abs("x"), np.inf), "x", 5.0), [5, 5, 5]),
        (lambda g: g.Clip(g.Neg("x"), 0.0, 3.0), [np.nan, 0, 3]),
        (lambda g: g.Tanh(g.Max("x", 0.0)), [np.nan, np.nan, 0]),
        (lambda g: g.Tanh(imputed(g, "x")), [1, np.nan, np.nan]),
    ],
)
def test_a_row_keeps_its_answer_where_the_model_replaces_a_value(tmp_path, build, expected):
    g = Graph(1, dtype="f4")
    engine = mpiinfer.Engine(mpiinfer.load(save(tmp_path, g.gives(build(g)))), "cpu")
    np.testing.assert_allclose(engine.scores([[np.nan], [np.inf], [-np.inf]])[:, 0], expected, 1e-5)


@pytest.mark.parametrize(
    ("producer", "way", "expected"), [("skl2onnx", 0, np.nan), ("skl2onnx", 1, 1), ("other", 0, 2)]
)
def test_a_tree_takes_nan_only_if_its_file_kept_the_way(tmp_path, producer, way, expected):
    g = Graph(1, dtype="f4")
    nodes = {"treeids": [0] * 3, "nodeids": [0, 1, 2], "featureids": [0] * 3, "values": [0.0] * 3}
    nodes |= {"modes": ["BRANCH_LEQ", "LEAF", "LEAF"], "missing_value_tracks_true": [way, 0, 0]}
    nodes |= {"truenodeids": [1, 0, 0], "falsenodeids": [2, 0, 0]}
    leaves = {"treeids": [0, 0], "nodeids": [1, 2], "ids": [0, 0], "weights": [1.0, 2.0]}
    settings = {f"nodes_{k}": v for k, v in nodes.items()}
    settings |= {f"target_{k}": v for k, v in leaves.items()}
    g.gives(g.TreeEnsembleRegressor("x", domain="ai.onnx.ml", n_targets=1, **settings))
    engine = mpiinfer.Engine(mpiinfer.load(save(tmp_path, g, producer=producer)), "cpu")
    np.testing.assert_array_equal(engine.scores([[np.nan], [-1]])[:, 0], [expected, 1])


@pytest.mark.parametrize(
    ("categories", "cells"),
    [
        (["False", "True"], ["false", "TRUE"]),
        (["1.0", "2.5"], ["1", "2.50"]),
        (["7", "None"], ["7.0", None]),
    ],
)
def test_a_category_is_matched_by_its_value_and_unknown_ones_are_counted(job, categories, cells):
    g = Graph(1, dtype="f4")
    g.gives(g.Flatten(g.OneHotEncoder("kind", cats_strings=categories, zeros=1)))
    model = mpiinfer.load(save(job.folder, g, kind=TEXT))
    table, expected = pd.DataFrame({"kind": [*cells, "007"], "id": 1}), [[1, 0], [0, 1], [0, 0]]
    assert mpiinfer.Engine(model, "cpu").scores(table).tolist() == expected
    table.to_csv(job.folder / "rows.csv", index=False)
    table.to_parquet(job.folder / "rows.parquet")
    for words in (["rows.csv"], ["rows.parquet", 2]):
        assert "categories: 1 in kind" in job.run("model.onnx", *words, "-o", "out.npy", ranks=2)
        assert np.load(job.folder / "out.npy").tolist() == expected


def test_a_list_of_probabilities_gives_the_scores_and_the_labels_do_not(tmp_path):
    g = Graph(2, dtype="f4")
    chances = g.Softmax("x"), g.Softmax(g.Neg("x"))
    labels = g.Concat(*(g.ArgMax(each, axis=1) for each in chances), axis=1)
    path = save(tmp_path, g.gives(labels, g.SequenceConstruct(*chances)))
    found = mpiinfer.Engine(mpiinfer.load(path), "cpu").scores([[0, np.log(3)]])
    np.testing.assert_allclose(found, [[0.25, 0.75, 0.75, 0.25]], 1e-6)
