"""The real launchers and NVRTC's real PTX, in an interpreter. The shim runs no inline assembly."""

import functools
import re
from dataclasses import replace

import numpy as np
import pytest

from mpiinfer.backends.cuda import LAYERED, source, tensor_plan
from mpiinfer.backends.cuda.launchers import Resident
from mpiinfer.backends.cuda.tensor_plan import make_tensor_plan
from mpiinfer.model.network import reference_buffers
from mpiinfer.rows.arrays import LABELS
from mpiinfer.rows.block import Rows
from mpiinfer.support.resources import KERNELS
from tests.cuda import ptx
from tests.cuda.compiled import cache_lines_read, card_for, ptx_of
from tests.support.backends import assert_near_float64, compute, cuda_backend, redone
from tests.support.graphs import Graph, assert_close
from tests.support.networks import CONTEST_WIDTHS, random_network

# Its widths take products of depth 16 and of depth 8, and its functions both ways to round.
_GRAPH = Graph(35)
_HIDDEN = _GRAPH.Tanh(_GRAPH.dense(_GRAPH.Relu(_GRAPH.dense("x", 35, 20)), 20, 9))
NETWORK, ROWS = _GRAPH.gives(_GRAPH.dense(_HIDDEN, 9, 3)).network(), _GRAPH.rows(150)
ASSEMBLY = {
    "fp32": {"cp.async.ca.shared.global", "cp.async.cg.shared.global", "cp.async.wait_all"},
    **{
        precision: {"cp.async.cg.shared.global", "cp.async.wait_all", "tanh.approx.f32"}
        | {f"cvt.rn{relu}.{kind}x2.f32" for relu in ("", ".relu")}
        | {f"mma.sync.aligned.m16n8k{k}.row.col.f32.{kind}.{kind}.f32" for k in (8, 16)}
        for precision, kind in (("fp16", "f16"), ("bf16", "bf16"))
    },
}
ASSEMBLY["fp16x3"] = {"cvt.f32.f16", "mul.rn.f16x2"} | {
    name for name in ASSEMBLY["fp16"] if "relu" not in name and "tanh" not in name
}
compiled = functools.cache(ptx_of)


@pytest.fixture
def executed(standin, monkeypatch):
    """Puts the interpreter in the shim's place, and collects the instructions that it runs."""
    names = set()
    monkeypatch.setattr(standin, "build", compiled)
    monkeypatch.setattr(standin, "launch", lambda *launch: names.update(ptx.launch(*launch)))
    return names


def check(precision):
    backend = cuda_backend(NETWORK, precision)
    exact = reference_buffers(NETWORK, ROWS)[-1]
    if precision == "fp32":
        assert_close(compute(backend, ROWS, "scores"), exact)
        assert compute(backend, ROWS, "labels").tolist() == exact.argmax(axis=1).tolist()
    else:
        assert_near_float64(backend, ROWS)
    return backend


@pytest.mark.parametrize("precision", ASSEMBLY)
def test_the_ptx_gives_right_answers_through_all_the_inline_assembly(executed, precision):
    check(precision)
    assert executed >= ASSEMBLY[precision]


def test_no_inline_assembly_is_left_out_above():
    sources = "".join(path.read_text() for path in KERNELS.rglob("*.cu*"))
    beginnings = re.findall(r'\basm\b[^"]*"([\w.]+)', sources)
    names = set().union(*ASSEMBLY.values())
    assert len(beginnings) == 10
    assert all(any(name.startswith(text) for name in names) for text in beginnings)


@pytest.mark.parametrize("precision", ["fp16", "fp16x3"])
def test_rows_from_the_host_pass_through_shared_memory_to_the_same_bits(executed, precision):
    backend, scores = cuda_backend(NETWORK, precision), np.empty((len(ROWS), 3), np.float32)
    backend.predict(Rows.of(ROWS), backend.scores, scores)
    assert "st.shared.f32" in executed
    assert scores.tobytes() == compute(backend, ROWS, "scores").tobytes()


@pytest.mark.exhaustive
def test_staging_cuts_the_cache_lines_of_the_contests_rows_to_a_fifth():
    network = random_network(CONTEST_WIDTHS)
    plan = make_tensor_plan(network, "fp16", card_for(90))
    assert cache_lines_read(network, replace(plan, is_staged=False)) > 2400
    assert 225 <= cache_lines_read(network, plan) < 480


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_the_kernels_around_cublas_round_and_redo(executed, monkeypatch, precision):
    monkeypatch.setattr(tensor_plan, "MAX_STEPS", 0)
    backend, rows = check(precision), ROWS[:9].copy()
    rows[4, 0] = 7e4
    assert (backend.kernel, redone(backend, rows)) == (LAYERED, precision == "fp16")
    assert_close(compute(backend, rows, "scores"), reference_buffers(NETWORK, rows)[-1], 3e-2)


def test_rows_that_overflow_fp16_are_redone_from_the_host(executed):
    backend, rows = cuda_backend(NETWORK, "fp16"), ROWS[:9].copy()
    rows[4, 0], scores = 7e4, np.empty((9, 3), np.float32)
    assert (
        backend.predict(Rows.of(rows), backend.scores, scores).redone == redone(backend, rows) == 1
    )
    assert_close(scores[4:5], reference_buffers(NETWORK, rows[4:5])[-1])
    assert scores.tobytes() == compute(backend, rows, "scores").tobytes()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_products_and_sums_are_not_left_to_contract(standin, monkeypatch, precision):
    """With no rounding named, the assembler is free to fuse the two."""
    texts = []
    monkeypatch.setattr(standin, "build", lambda *given: texts.append(compiled(*given)))
    cuda_backend(NETWORK, precision)
    forms = set(re.findall(r"\b(?:add|sub|mul)((?:\.\w+)*)\.f32", texts[0]))
    assert forms == {".rn.ftz"}


def test_a_wait_that_was_emptied_in_the_source_is_caught(executed, monkeypatch):
    without = source.read_source("fused.cu").replace("cp.async.wait_all;", "")
    monkeypatch.setattr(source, "read_source", lambda name: without)
    with pytest.raises(AssertionError, match="copies under way"):
        check("fp32")


@pytest.mark.parametrize(
    ("precision", "pattern", "fault"),
    [
        ("fp32", r"(cp\.async\.cg.*), 16;", r"\1, 8;"),
        ("fp32", r"cp\.async\.wait_all;((?s:.*)cp\.async\.wait_all;)", r"\1"),
        ("fp16", r"(cvt\.rn\.f16x2\.f32 \S+) (\S+), (\S+);", r"\1 \3, \2;"),
        ("fp16", r"\.relu", ""),
        ("fp16", r"(m16n8k16.*?\}, \{)(\S+), (\S+),", r"\1\3, \2,"),
        ("fp16", r"(m16n8k8\S+)\.f16\.f16", r"\1.bf16.bf16"),
        ("fp16", r"tanh\.approx", "abs"),
        ("fp16x3", r"mul(\.rn\.f16x2)", r"add\1"),
    ],
    ids=["short copy", "late wait", "halves", "no ReLU", "rows", "type", "no tanh", "no shrinking"],
)
def test_a_planted_fault_is_caught(executed, standin, monkeypatch, precision, pattern, fault):
    monkeypatch.setattr(standin, "build", lambda *given: re.sub(pattern, fault, compiled(*given)))
    with pytest.raises(AssertionError, match="scores are off"):
        check(precision)


def checksum_term(row, label):
    mixed = (int(label) + (row + 1) * 0xD1B54A32D192ED03) % 2**64
    mixed = (mixed ^ mixed >> 32) * 0xBF58476D1CE4E5B9 % 2**64
    return mixed ^ mixed >> 29


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_rows_results_and_inferences_are_counted_in_64_bits(
    executed, standin, monkeypatch, precision
):
    """One block of a vast grid, whose three tiles lie 2**31 inferences apart."""
    import cupy

    backend, launches = cuda_backend(NETWORK, precision), []
    tile = backend._launcher._kernel._shape.tile_rows
    rows = np.resize(ROWS, (tile, NETWORK.inputs))
    labels = compute(backend, rows, "labels")
    monkeypatch.setattr(standin, "launch", lambda *launch: launches.append(launch))
    backend.run_resident(Resident(cupy.asarray(rows)), 0, 1, LABELS, None)
    ((code, name, _, threads, shared_bytes, arguments),) = launches

    grid, first = 2**31 // tile, 2**32 + 5
    starts = [2**31 * number - tile for number in (1, 2, 3)]
    results, tallies = {start: np.full(tile, -2, "i4") for start in starts}, np.zeros(513, "u8")
    arguments[1 if precision == "fp32" else 2] = {first + start: rows for start in starts}
    counts, flags = np.int64([2**34, first, 3 * 2**31]), np.int32([False, True])
    arguments[-7:] = *counts, *flags, results, tallies
    ptx.launch(code, name, (grid,), threads, shared_bytes, arguments, blocks=[grid - 1])
    assert all(part.tolist() == labels.tolist() for part in results.values())
    terms = (checksum_term(first + s + n, label) for s in starts for n, label in enumerate(labels))
    assert int(tallies.sum()) == sum(terms) % 2**64
