"""The GPU benchmark's own logic, with the shim as the card and NumPy as CuPy."""

import numpy as np
import pytest

from mpiinfer.activations import ACTIVATIONS
from tests.benchmarks.common import require_right_labels, require_right_scores
from tests.benchmarks.gpu import compare, compare_scores
from tests.support.graphs import residual_graph
from tests.support.networks import exact_scores, random_network, random_rows

NETWORK, ROWS = random_network((33, 20, 3)), random_rows(200, 33)


def test_it_prints_a_line_for_each_contender(capsys):
    compare("small", NETWORK, ROWS, np, lambda: None, rounds=1)
    title, *lines = capsys.readouterr().out.strip().splitlines()
    assert title.startswith("small")
    assert [line.split(",")[0].strip() for line in lines] == ["mpiinfer", "mpiinfer", "CuPy"]
    assert lines[-1].endswith(" 1.00")


def test_it_times_a_graph_beside_its_steps(capsys):
    graph = residual_graph(701, 24, 1, 5)  # another test's too, so that the shim builds it once
    gelu = ACTIVATIONS["gelu"]
    compare_scores("graph", graph.network(), graph.rows(), np, lambda: None, gelu, rounds=1)
    assert capsys.readouterr().out.count(", ") == 2


def test_it_refuses_to_time_wrong_answers():
    with pytest.raises(SystemExit, match="wrong labels"):
        require_right_labels("peer", NETWORK, ROWS, exact_scores(NETWORK, ROWS).argmin(axis=1))
    with pytest.raises(SystemExit, match="wrong scores"):
        require_right_scores("peer", NETWORK, ROWS, exact_scores(NETWORK, ROWS) * 1.001)
