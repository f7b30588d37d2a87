import numpy as np
import onnx
import pytest

import mpiinfer
from tests.support.graphs import assert_close

skl2onnx = pytest.importorskip("skl2onnx")

ROWS = np.random.default_rng(0).normal(2, 3, (200, 6))
TARGETS = (ROWS - 2) @ np.random.default_rng(1).normal(size=(6, 3))
CLASSES, ANSWERS = TARGETS.argmax(axis=1) * 5 + 2, np.where(TARGETS[:, 0] > 0, "yes", "no")


def models():
    from sklearn import compose, decomposition, linear_model, neural_network, preprocessing
    from sklearn.pipeline import make_pipeline

    def mlp(kind=neural_network.MLPClassifier):
        return kind(hidden_layer_sizes=(9, 5), max_iter=60, learning_rate_init=0.02, random_state=0)

    columns = compose.make_column_transformer(
        (preprocessing.StandardScaler(), [4, 0]),
        (preprocessing.MinMaxScaler(clip=True), [2]),
        remainder="passthrough",
    )
    reduced = preprocessing.RobustScaler(), decomposition.PCA(4, whiten=True)
    squares = preprocessing.PolynomialFeatures(), linear_model.LinearRegression()
    logistic = preprocessing.Normalizer(), linear_model.LogisticRegression()
    return {
        "three targets": (mlp(neural_network.MLPRegressor), TARGETS),
        "columns": (make_pipeline(columns, mlp()), CLASSES),
        "pca": (make_pipeline(*reduced, mlp()), ANSWERS),
        "polynomial": (make_pipeline(*squares), TARGETS),
        "logistic": (make_pipeline(*logistic), ANSWERS),
        "multi-label": (mlp(), (TARGETS > 0).astype(int)),
    }


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", models())
def test_it_gives_scikit_learns_answers(tmp_path, name, dtype):
    (model, targets), rows = models()[name], ROWS.astype(dtype)
    onnx.save(skl2onnx.to_onnx(model.fit(rows, targets), rows[:1]), tmp_path / "m.onnx")
    network = mpiinfer.load(tmp_path / "m.onnx")
    engine = mpiinfer.Engine(network, "cpu")
    exact = getattr(model, "predict_proba", model.predict)(rows)
    assert_close(engine.scores(rows), exact, 1e-12 if dtype == "float64" else 2e-5)
    if targets.ndim == 1:
        labels = [network.labels[index] for index in engine.classify(rows)]
        assert labels == list(map(str, model.predict(rows)))


def engine_for(model, example, folder):
    onnx.save(skl2onnx.to_onnx(model, example), folder / "m.onnx")
    return mpiinfer.Engine(mpiinfer.load(folder / "m.onnx"), "cpu")


def test_trees_give_scikit_learns_answer_for_a_missing_value_or_none(tmp_path):
    from sklearn import ensemble, tree

    rows = ROWS.astype("float32")
    rows[::3, 0] = np.nan
    for kind in (tree.DecisionTreeRegressor, ensemble.RandomForestRegressor):
        model = kind(max_depth=4, random_state=0).fit(rows, TARGETS[:, 0])
        found = engine_for(model, rows[:1], tmp_path).scores(rows)[:, 0]
        assert np.isnan(found).tolist() == np.isnan(rows[:, 0]).tolist()
        assert_close(found[1::3], model.predict(rows[1::3]))


def test_several_targets_give_their_probabilities(tmp_path):
    from sklearn import linear_model, multioutput

    rows = ROWS.astype("float32")
    model = multioutput.MultiOutputClassifier(linear_model.LogisticRegression())
    engine = engine_for(model.fit(rows, (TARGETS > 0).astype(int)), rows[:1], tmp_path)
    assert_close(engine.scores(rows), np.hstack(model.predict_proba(rows)))
