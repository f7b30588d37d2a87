"""The distance from fp32, for a backend whose errors are known."""

import numpy as np
import pytest

from mpiinfer.backends.cpu import CpuBackend
from mpiinfer.backends.precision import SAMPLE_ROWS, PrecisionLoss, combine_losses, measure_loss
from mpiinfer.model.network import Network
from mpiinfer.model.steps import Dense
from mpiinfer.rows.arrays import result_spec
from mpiinfer.rows.block import Rows

COPY = Network(2, (Dense(0, np.eye(2, dtype="f4"), np.zeros(2, "f4")),), ("a", "b"))


class OffByATenth(CpuBackend):
    def predict(self, rows, wanted, out):
        moved = np.where(rows.array == 7, np.nan, rows.array + np.array([0, 0.1]))
        return super().predict(Rows.of(moved), wanted, out)


def gap_of(rows, emit="scores"):
    return measure_loss(
        OffByATenth(COPY, 1), Rows.of(np.array(rows, np.float32)), result_spec(COPY, emit)
    )


def test_neither_a_wild_row_nor_a_large_column_hides_a_difference():
    gap = gap_of([[1e6, 0.9]] * 30 + [[1e6, 1e4]])
    assert (gap.relative_difference, gap.worst_column) == (pytest.approx(0.1), 1)
    assert "at most 10% of their size (in output 1, counting" in gap.describe("fp16", "scores")


def test_a_score_near_zero_is_measured_by_its_column():
    assert gap_of([[1, 99.9]] * 30 + [[1, 0]]).relative_difference == pytest.approx(1e-3, rel=1e-3)


def test_only_rows_with_an_answer_count():
    rows = [[np.nan, 1], [7, 1], [5, 4.95], [5, 4]]
    gaps = gap_of(rows, "scores"), gap_of(rows, "labels")
    assert [(gap.rows, gap.changed_answers) for gap in gaps] == [(3, 1), (3, 2)]
    assert "1 row got an answer in only one" in gap_of(rows[:2]).describe("fp16", "scores")
    assert gap_of(rows[:1]) is None


def test_the_sample_is_drawn_from_all_the_rows():
    gap = gap_of([[5, 4]] * 9000 + [[5, 4.95]] * 1000, "labels")
    assert gap.rows == SAMPLE_ROWS
    assert 0.08 < gap.changed_answers / gap.rows < 0.12


def test_ranks_gaps_add_up():
    assert combine_losses(
        [PrecisionLoss(5, 1, 9.0, 0.1, 3), PrecisionLoss(7, 2, 1.0, 0.2, 4)]
    ) == PrecisionLoss(12, 3, 9.0, 0.2, 4)


@pytest.mark.parametrize(
    ("relative", "words"), [(1.0, "100%"), (9.2e-8, "0.0000092%"), (0.0, "0%")]
)
def test_shares_have_no_exponent(relative, words):
    text = PrecisionLoss(200, 2, 1.0, relative, 0).describe("fp16", "labels")
    assert text.endswith(f"changed 2 labels, and moved scores by at most {words} of their size")
