"""The GPU benchmark's own logic, with the shim as the card and NumPy in the peers' place."""

import itertools
import re

import numpy as np
import pytest

from benchmarks import common
from benchmarks.common import require_right_labels, require_right_scores
from benchmarks.gpu import BYTES_A_ROW, REHEARSAL, Sizes, publish
from benchmarks.gpu_peers import NumPy
from benchmarks.gpu_tables import Benchmark, verdict
from mpiinfer.backends.cuda.plan import Shape
from mpiinfer.model.activations import ACTIVATIONS
from tests.support.graphs import residual_graph
from tests.support.networks import exact_scores, random_network, random_rows

NETWORK, ROWS = random_network((33, 20, 3)), random_rows(200, 33)


class Missing(NumPy):
    name = "Missing"

    def __init__(self, *_):
        raise ImportError("not installed")


def benchmark(*peers):
    return Benchmark(NETWORK, ROWS[:5], REHEARSAL, peers, np, lambda: None)


@pytest.mark.exhaustive
def test_it_writes_every_table(tmp_path, capsys, monkeypatch):
    microseconds = itertools.count()  # each timing takes one
    monkeypatch.setattr(common, "perf_counter", lambda: next(microseconds) / 1e6)
    shapes = {"fp16": (Shape(64, 32, 1), Shape(256, 256, 16))}
    graphs = [("residual", residual_graph(301, 24, 1, 5))]
    sections = benchmark(NumPy, Missing).sections(shapes, graphs, ACTIVATIONS["gelu"])
    publish(sections, tmp_path / "new" / "table.md")
    text = (tmp_path / "new" / "table.md").read_text()
    assert text == capsys.readouterr().out
    assert text.count("### ") == 10
    assert text.index("| bf16 | 0 of 5;") < text.index("ceilings")
    assert "| Pinned host memory to the GPU | 16.9 GB/s | 128.0 |" in text
    assert text.count("| fp32 | 128.0 | 128.0 | - | 1.00 |") == 2
    assert text.count("| fp16x3 | 128.0 | 128.0 | - | 1.00 |") == 2
    assert "| fp16 from fp32 rows | 128.0 | 1.00 | - |" in text
    assert "| bf16 | cuBLAS, layer by layer | 16.0 | 1.00 |" in text
    assert "| fp16 | 64.0 | 64.0 | - | 1.00 | 50% | 64.0 (50%) |" in text
    assert re.search(
        r"### A job of 128 rows from .npy.*\n\n.*\n.*\n\| fp32 \| [\d.]+ \| 64.0 \|", text
    )
    assert "| fp16 | 64, 32, 1 | 128.0 |" in text
    assert "| fp16 | 256, 256, 16 | does not fit |" in text
    assert "| residual | 64.0 | 64.0 | 64.0 |" in text
    assert text.count("- Missing did not run in fp16: ImportError: not installed") == 1


@pytest.mark.parametrize(("gib", "rows"), [(79, 2**21), (15.5, 2**20), (7.5, 2**19), (2.5, 2**15)])
def test_the_sizes_fit_the_gpu(gib, rows):
    sizes = Sizes.fitting(gib * 2**30)
    assert sizes.rows == rows < gib * 2**30 / BYTES_A_ROW
    assert all(rows % batch == 0 for batch in sizes.batches + sizes.streamed_batches)
    with pytest.raises(SystemExit, match="too little"):
        Sizes.fitting(2**31)


def test_a_table_that_fails_does_not_end_the_others():
    broken = benchmark()
    broken.answers = broken.ceilings = lambda: np.empty(2**60, np.uint8)
    texts = list(broken.sections({}, [], None))
    assert texts[0].startswith("The table of answers FAILED: ")
    assert (texts[-2].startswith("### Exported models"), broken.has_failed) == (True, True)


def test_tables_that_there_is_no_time_for_are_named():
    late = benchmark()
    late.deadline = 0
    (text,) = late.sections({}, [], None)
    assert (text.count("No time was left for the table of"), late.has_failed) == (10, False)


def test_a_gpu_in_exclusive_mode_is_not_asked_for_a_second_process(machine):
    machine(cards=[{"mode": "exclusive"}])
    assert benchmark().from_a_file().startswith("No job was timed")


def test_a_rate_is_held_to_its_target():
    cells = [verdict(3e9, target) for target in (2.5e9, 4e9, None)]
    assert cells == ["2,500.0: met", "4,000.0: MISSED", "-"]


def test_the_ratio_is_over_the_faster_peer():
    cells = benchmark(NumPy, Missing).beside_peers(
        "fp16", {"ours": 9e6, "NumPy": 1e6, "Missing": 3e6}
    )
    assert cells == ["fp16", "9.0", "1.0", "3.0", "3.00"]


def test_a_gpu_with_no_tensor_cores_is_timed_in_fp32(machine):
    machine(cards=[{"capability": 75}])
    old = benchmark()
    assert "fp16" not in old.answers() + old.plans({"fp16": ()})
    assert "fp16 needs compute capability 8.0" in old.gaps[0]


def test_it_refuses_to_time_wrong_answers():
    class Wrong(NumPy):
        def dense(self, *layer):
            return -super().dense(*layer)

    wrong = benchmark(Wrong)
    wrong.answers()
    assert re.search(r"\| fp32 \| [\d.]+ \| - \|", wrong.resident("", wrong.rows))
    assert "NumPy gave wrong labels in fp32, so it was not timed" in wrong.gaps
    wrong.peers, wrong.labels["fp32", 64][9] = (), 7
    with pytest.raises(SystemExit, match="timed fp32 labels changed"):
        wrong.resident("", wrong.rows)
    wrong.ceiling["bus"] = 1
    with pytest.raises(SystemExit, match="streamed fp32 labels changed"):
        wrong.streamed()
    with pytest.raises(SystemExit, match="labels from a file changed"):
        wrong.from_a_file()
    with pytest.raises(SystemExit, match="wrong labels"):
        require_right_labels("peer", NETWORK, ROWS, exact_scores(NETWORK, ROWS).argmin(1), "bf16")
    with pytest.raises(SystemExit, match="wrong scores"):
        require_right_scores("peer", NETWORK, ROWS, exact_scores(NETWORK, ROWS) * 1.001)
