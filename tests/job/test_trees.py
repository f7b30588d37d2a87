"""Boosted trees, against their own libraries on the DataFrame that they were trained on."""

import json

import numpy as np
import pandas as pd
import pytest

import mpiinfer

lightgbm, xgboost = map(pytest.importorskip, ("lightgbm", "xgboost"))

pytestmark = pytest.mark.filterwarnings("ignore:mpiinfer runs on the CPU")
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "monthly fee": np.where(RNG.random(400) < 0.1, np.nan, RNG.normal(size=400)),
        "flag": RNG.integers(2, size=400),
        "plan": pd.Categorical(RNG.choice(["plus", "007", "NA", None], 400), ["plus", "NA", "007"]),
        "shop": pd.Categorical(RNG.choice([30, 10, 20], 400), [30, 10, 20]),
    }
)
CLASSES = ((TABLE.plan == "007") + 0 + (TABLE.shop == 10) + TABLE["monthly fee"].isna()) % 3


def trained(library, path, objective, table=TABLE, **options):
    """Returns the library's own scores."""
    target = CLASSES if "multi" in objective else CLASSES > 0
    options |= {"objective": objective} | ({"num_class": 3} if "multi" in objective else {})
    if library == "xgboost":
        rows = xgboost.DMatrix(table, target, enable_categorical=True)
        booster = xgboost.train(options | {"nthread": 1}, rows, 8)
    else:
        rows, options = table, options | {"verbose": -1, "num_threads": 1, "min_data_per_group": 5}
        booster = lightgbm.train(options, lightgbm.Dataset(table, target), 8)
    booster.save_model(path)
    if objective == "multi:softmax":
        powers = np.exp(booster.predict(rows, output_margin=True))
        return powers / powers.sum(axis=1, keepdims=True)
    scores = booster.predict(rows).reshape(len(table), -1)
    return np.hstack([1 - scores, scores]) if "binary" in objective else scores


def scrambled(table):
    """Other codes, and another order of columns."""
    table = table[table.columns[::-1]].copy()
    for name in table.select_dtypes("category"):
        table[name] = table[name].cat.reorder_categories(sorted(table[name].cat.categories))
    return table


@pytest.mark.parametrize("columns", [list(TABLE), ["monthly fee", "shop"], ["monthly fee", "flag"]])
@pytest.mark.parametrize(
    ("library", "name", "objective"),
    [
        ("xgboost", "model.json", "binary:logistic"),
        ("xgboost", "model.ubj", "multi:softmax"),
        ("xgboost", "model.ubj", "count:poisson"),
        ("lightgbm", "model.txt", "binary"),
        ("lightgbm", "model.lgb", "multiclass"),
        ("lightgbm", "model.txt", "regression"),
    ],
)
def test_engine_gives_the_library_s_answers(library, name, objective, columns, tmp_path):
    expected = trained(library, tmp_path / name, objective, TABLE[columns])
    engine = mpiinfer.Engine(mpiinfer.load(tmp_path / name), threads="auto")
    np.testing.assert_allclose(engine.scores(scrambled(TABLE)), expected, 1e-6, 1e-7)
    with pytest.raises(mpiinfer.InputError, match=r"no column is named 'monthly.fee'"):
        engine.scores(TABLE[columns].set_axis([*"abcd"][: len(columns)], axis=1))


@pytest.mark.parametrize(
    ("library", "name", "objective", "suffix"),
    [
        ("xgboost", "model.json", "multi:softprob", "csv"),
        ("lightgbm", "model.txt", "multiclass", "jsonl"),
        pytest.param("xgboost", "m.ubj", "multi:softprob", "parquet", marks=pytest.mark.exhaustive),
    ],
)
def test_a_job_ranks_and_grades(job, library, name, objective, suffix):
    expected = trained(library, job.folder / name, objective)
    table, path = scrambled(TABLE).assign(truth=expected.argmax(axis=1)), job.folder / f"t.{suffix}"
    if suffix == "jsonl":
        rows = table.astype(object).where(table.notna(), None).to_dict("records")
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        getattr(table, f"to_{suffix}")(path, index=False)
    report = job.run(name, path.name, "--top", 1, "--truth", "truth", "-o", "out.parquet", ranks=2)
    assert "100.00%: 400 of 400" in report
    np.testing.assert_array_equal(
        pd.read_parquet(job.folder / "out.parquet").score, expected.max(1)
    )
    assert "plus, NA, 007" in job.run("inspect", name)


def test_an_unknown_category_is_missing_to_lightgbm_and_an_error_to_xgboost(tmp_path):
    trained("lightgbm", tmp_path / "m.txt", "regression")
    trained("xgboost", tmp_path / "m.json", "reg:squarederror")
    rows = TABLE[:2].assign(plan=pd.Categorical(["zebra", "plus"]))
    expected = lightgbm.Booster(model_file=tmp_path / "m.txt").predict(rows)
    scores = mpiinfer.Engine(mpiinfer.load(tmp_path / "m.txt")).scores(rows)
    assert scores[:, 0].tolist() == expected.tolist()
    with pytest.raises(xgboost.core.XGBoostError, match="not in the training set"):
        xgboost.Booster(model_file=tmp_path / "m.json").inplace_predict(rows)
    with pytest.warns(UserWarning, match="row 0 was rejected: 'zebra' is none of the categories"):
        scores = mpiinfer.Engine(mpiinfer.load(tmp_path / "m.json")).scores(rows)
    assert np.isnan(scores[:, 0]).tolist() == [True, False]


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_a_model_trained_on_an_array_goes_by_position(library, tmp_path):
    rows, path = TABLE[["monthly fee", "flag"]].to_numpy(), tmp_path / "model"
    path = path.with_suffix(".ubj" if library == "xgboost" else ".txt")
    expected = trained(library, path, "reg:absoluteerror" if library == "xgboost" else "l1", rows)
    np.testing.assert_array_equal(mpiinfer.Engine(mpiinfer.load(path)).scores(rows), expected)


def test_lightgbm_s_ordered_categories_are_placed_or_refused(tmp_path):
    table = TABLE.assign(plan=TABLE.plan.cat.as_ordered())
    expected = trained("lightgbm", path := tmp_path / "m.txt", "binary", table.drop(columns="flag"))
    np.testing.assert_array_equal(mpiinfer.Engine(mpiinfer.load(path)).scores(TABLE), expected)
    trained("lightgbm", path, "binary", table[["plan", "shop", "flag"]])
    with pytest.raises(mpiinfer.InputError, match="does not say which features"):
        mpiinfer.load(path)


def test_lightgbm_s_categories_beside_a_categorical_column_of_integers(tmp_path):
    def train(other):
        table = TABLE[[other]].assign(code=TABLE.flag)
        rows = lightgbm.Dataset(
            table, CLASSES, categorical_feature=["code"] + ["plan"] * (other == "plan")
        )
        lightgbm.train({"verbose": -1, "num_threads": 1}, rows, 3).save_model(tmp_path / "m.txt")
        return table, lightgbm.Booster(model_file=tmp_path / "m.txt").predict(table)

    table, expected = train("plan")
    scores = mpiinfer.Engine(mpiinfer.load(tmp_path / "m.txt")).scores(table)
    np.testing.assert_array_equal(scores[:, 0], expected)
    train("shop")
    with pytest.raises(mpiinfer.InputError, match="does not say which features"):
        mpiinfer.load(tmp_path / "m.txt")


def test_a_file_that_lacks_what_the_answers_need_is_refused(tmp_path):
    def refusal(name, content=None):
        if content is not None:
            (tmp_path / name).write_text(content)
        with pytest.raises(mpiinfer.InputError) as raised:
            mpiinfer.load(tmp_path / name)
        return str(raised.value)

    trained("xgboost", path := tmp_path / "m.json", "binary:logistic")
    whole = json.loads(path.read_text())
    assert "XGBoost cannot read it" in refusal("cut.json", path.read_text()[:-500])
    whole["learner"]["attributes"] = {"best_iteration": "2"}
    assert "its best 3 rounds or with all 8" in refusal("early.json", json.dumps(whole))
    whole["learner"]["attributes"]["scikit_learn"] = "{}"
    path.write_text(json.dumps(whole))
    expected = xgboost.Booster(model_file=path).inplace_predict(TABLE, iteration_range=(0, 3))
    np.testing.assert_array_equal(
        mpiinfer.Engine(mpiinfer.load(path)).scores(TABLE)[:, 1], expected
    )
    del whole["learner"]["gradient_booster"]["model"]["cats"]
    assert "codes of 'plan', but not the categories" in refusal("old.json", json.dumps(whole))
    table = TABLE.assign(plan=TABLE.plan.cat.rename_categories(["Zürich", "b", "c"]))
    trained("xgboost", path, "binary:logistic", table)
    assert "not ASCII" in refusal("m.json")
    assert "no model of XGBoost's" in refusal("config.json", '{"layers": 3}')
    trained("lightgbm", path := tmp_path / "m.txt", "binary")
    text = path.read_text()
    for cut in (text[: len(text) // 3], text[:-20], text.partition("parameters:")[0]):
        assert "cut short" in refusal("cut.txt", cut)
