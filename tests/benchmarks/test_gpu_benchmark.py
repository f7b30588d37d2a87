"""The GPU benchmark's own logic, with the shim as the card and NumPy as CuPy."""

import numpy as np
import pytest

from tests.benchmarks.common import require_right_labels
from tests.benchmarks.gpu import compare
from tests.support.networks import exact_scores, random_network, random_rows

NETWORK, ROWS = random_network((33, 20, 3)), random_rows(200, 33)


def test_it_prints_a_line_for_each_contender(capsys):
    compare("small", NETWORK, ROWS, np, lambda: None, rounds=1)
    title, *lines = capsys.readouterr().out.strip().splitlines()
    assert title.startswith("small")
    assert [line.split(",")[0].strip() for line in lines] == ["mpiinfer", "mpiinfer", "CuPy"]
    assert lines[-1].endswith(" 1.00")


def test_it_refuses_to_time_wrong_answers():
    with pytest.raises(SystemExit, match="wrong labels"):
        require_right_labels("peer", NETWORK, ROWS, exact_scores(NETWORK, ROWS).argmin(axis=1))
