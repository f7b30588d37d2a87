"""Random networks, their files, and a float64 reference that shares no code with the product."""

import itertools

import numpy as np

from mpiinfer.importers.labels import default_labels
from mpiinfer.model.network import classifier, dense_steps

CONTEST_WIDTHS = (225, 98, 65, 50, 30, 25, 40, 52)


def network_of(*layers):
    layers = [(np.array(w, np.float32), np.array(b, np.float32)) for w, b in layers]
    return classifier(layers, default_labels(len(layers[-1][1])))


def random_network(widths, seed=0):
    rng = np.random.default_rng(seed)
    return network_of(
        *(
            (rng.normal(0, (2 / inputs) ** 0.5, (outputs, inputs)), rng.normal(0, 0.1, outputs))
            for inputs, outputs in itertools.pairwise(widths)
        )
    )


def random_rows(count, width, seed=0, zeros=0.0):
    rng = np.random.default_rng(seed)
    rows = rng.standard_normal((count, width), np.float32)
    rows[rng.random(rows.shape) < zeros] = 0
    return rows


def overflow_behind_relu():
    """Infinity times -1 is cut to 0, where the true sum is 70,000 - 65,000 on the other side."""
    first, second = np.zeros((8, 33)), np.zeros((8, 8))
    first[0, 0] = first[1, 1] = first[2, 1] = 2
    second[:, :3] = -1, 1, 1
    network = network_of(
        (first, np.zeros(8)), (second, np.zeros(8)), (np.eye(2, 8) * [[0], [1]], [1, 0])
    )
    rows = np.zeros((2, 33), np.float32)
    rows[:, :2] = [35_000, 20_000], [35_000, 100]
    return network, rows


def model_text(network):
    def line(array):
        return ",".join(map(repr, array.ravel().tolist()))

    return "".join(
        f"fc{number}.weight:\n{line(step.weight)}\nfc{number}.bias:\n{line(step.bias)}\n"
        for number, step in enumerate(dense_steps(network), 1)
    )


def exact_scores(network, rows):
    values = np.asarray(rows, np.float64)
    for index, step in enumerate(dense_steps(network)):
        values = np.einsum("ri,oi->ro", values.clip(min=0) if index else values, step.weight)
        values += step.bias
    return np.exp(values - np.logaddexp.reduce(values, axis=1, keepdims=True))


def assert_right(network, rows, *, scores=None, labels=None):
    exact = exact_scores(network, rows)
    if scores is not None:
        assert (scores.dtype, scores.shape) == (np.float32, exact.shape)
        assert np.abs(scores - exact).max() <= 2e-5 * exact.max(), "scores are off"
    if labels is not None:
        assert (labels.dtype, labels.shape) == (np.int32, exact.shape[:1])
        assert labels.min() >= 0
        chosen = exact[np.arange(len(exact)), labels]
        assert (chosen >= exact.max(axis=1) * (1 - 2e-5)).all()
