"""The C interface gives Engine's bits, in every type and order, and refuses what is wrong."""

import ctypes
import re
from concurrent.futures import ThreadPoolExecutor

import _mpiinfer_cpu
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mpiinfer
from tests.support.graphs import Graph, every_step_network, random_graph
from tests.support.library import (
    BY_COLUMN,
    BY_ROW,
    LIBRARY,
    Failure,
    Model,
    call,
    exported,
    lib,
    program_named,
    run,
)
from tests.support.networks import CONTEST_WIDTHS, assert_right, random_network, random_rows
from tests.support.samples import ROOT

NETWORK = random_network((9, 20, 6))
ENGINE = mpiinfer.Engine(NETWORK, "cpu")
SUFFIXES = {"f4": "float", "f8": "double"}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return exported(NETWORK, tmp_path_factory.mktemp("library"))


@pytest.fixture(scope="module")
def model(path):
    return Model.load(path)


@pytest.mark.parametrize("seed", range(12))
def test_any_network_gives_the_bits_of_python(seed, tmp_path):
    special = {0: every_step_network(), 1: random_network(CONTEST_WIDTHS)}
    network = special.get(seed) or random_graph(seed, 25, 40).network()
    model, engine = Model.load(exported(network, tmp_path)), mpiinfer.Engine(network, "cpu")
    rows = random_rows(70, network.inputs, zeros=0.8 * (seed % 2))
    rows[2, -1] = np.nan
    for count in (1, 3, 7, 70):
        assert model.scores(rows[:count]).tobytes() == engine.scores(rows)[:count].tobytes()
        if network.outputs > 1:
            assert model.classify(rows[:count]).tolist() == engine.classify(rows)[:count].tolist()


def test_what_a_model_says_of_itself(model):
    rows = random_rows(50, 9)
    assert_right(NETWORK, rows, scores=model.scores(rows), labels=model.classify(rows))
    assert (lib.mpiinfer_inputs(model), lib.mpiinfer_outputs(model)) == (9, 6)
    labels = [lib.mpiinfer_label(model, index).decode() for index in range(-1, 7)]
    assert labels == ["", *NETWORK.labels, ""]
    assert lib.mpiinfer_precision(model) == b"fp32"
    assert (lib.mpiinfer_inputs(None), lib.mpiinfer_label(None, 0)) == (0, b"")


@given(
    count=st.integers(0, 70),
    dtype=st.sampled_from(["f4", "f8"]),
    order=st.sampled_from("CF"),
    padding=st.sampled_from([0, 1, 40]),
)
def test_any_type_order_and_leading_dimension(model, count, dtype, order, padding):
    rows = random_rows(count, 9)
    given = np.full((count + padding, 9 + padding), np.nan, dtype, order)
    scores = np.full((count + padding, 6 + padding), 7, dtype, order)
    given[:count, :9] = rows
    code, axis = (BY_ROW, 1) if order == "C" else (BY_COLUMN, 0)
    inputs, classes = (model, code, given, given.shape[axis], count), np.full(count + 1, 7, "i4")
    call(f"scores_{SUFFIXES[dtype]}", *inputs, scores, scores.shape[axis])
    call(f"classify_{SUFFIXES[dtype]}", *inputs, classes)
    assert classes.tolist() == [*ENGINE.classify(rows), 7]
    assert scores[:count, :6].tolist() == ENGINE.scores(rows).tolist()
    scores[:count, :6] = 7
    assert (scores == 7).all()


@pytest.mark.parametrize("code", [BY_ROW, BY_COLUMN])
def test_scores_that_share_memory_with_the_rows_are_right_or_refused(model, code):
    count, accepted = 40, []
    ld = 16 if code == BY_ROW else 96

    def view(memory, start, width):
        strides = (4 * ld, 4) if code == BY_ROW else (4, 4 * ld)
        return np.lib.stride_tricks.as_strided(memory[start:], (count, width), strides)

    for shift in range(-2 * ld, 2 * ld):
        memory = random_rows(1, 4000)[0]
        rows, scores = view(memory, 500, 9), view(memory, 500 + shift, 6)
        expected = ENGINE.scores(rows.copy())
        try:
            call("scores_float", model, code, rows, ld, count, scores, ld)
        except Failure as failure:
            assert "overlap the rows" in str(failure)  # noqa: PT017
            assert np.shares_memory(rows, scores)
        else:
            assert scores.tolist() == expected.tolist()
            accepted.append(shift)
    assert {0, 9 if code == BY_ROW else count} <= set(accepted)


@pytest.mark.parametrize("widths", [(1, 3), (3, 1)])
def test_one_input_or_output_in_place_by_column(widths, tmp_path):
    g = Graph(widths[0])
    model = Model.load(exported(g.gives(g.dense("x", *widths)).network(), tmp_path))
    memory = np.asfortranarray(random_rows(40, 3))
    expected = model.scores(memory[:, : widths[0]])
    call("scores_float", model, BY_COLUMN, memory, 40, 40, memory, 40)
    assert memory[:, : widths[1]].tolist() == expected.tolist()


def test_threads_of_its_own_change_no_bit(path, model):
    rows = np.asfortranarray(random_rows(100_001, 9), np.float64)
    scores = np.empty((len(rows), 6), order="F")
    count = len(rows)
    call("scores_double", Model.load(path, threads=3), BY_COLUMN, rows, count, count, scores, count)
    assert (scores == model.scores(rows)).all()


def test_bf16_is_used_wherever_python_uses_it(path):
    model, has_bf16 = Model.load(path, "BF16"), bool(_mpiinfer_cpu.bf16_choice()[0])
    precision = lib.mpiinfer_precision(model).decode()
    assert precision == ("bf16" if has_bf16 else "fp32")
    rows, engine = random_rows(40, 9), mpiinfer.Engine(NETWORK, "cpu", precision)
    assert model.scores(rows).tobytes() == engine.scores(rows).tobytes()


ROWS, SCORES = np.zeros((4, 9), "f4"), np.zeros((4, 6), "f4")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ((0, ROWS, 9, 4, SCORES, 6), "order is 0; give MPIINFER_BY_ROW"),
        ((BY_ROW, ROWS, 8, 4, SCORES, 6), "rows_ld is 8, but a row has 9 values"),
        ((BY_ROW, ROWS, 9, 4, SCORES, -6), "scores_ld is -6, but a row has 6 values"),
        ((BY_COLUMN, ROWS, 3, 4, SCORES, 4), "rows_ld is 3, but a column has 4 values"),
        ((BY_ROW, ROWS, 9, -1, SCORES, 6), "count is -1"),
        ((BY_ROW, ROWS, 9, 2**62, SCORES, 6), "which no memory holds"),
        ((BY_ROW, None, 9, 4, SCORES, 6), "rows is NULL"),
        ((BY_ROW, ROWS, 9, 4, None, 6), "scores is NULL"),
    ],
)
def test_a_bad_call_writes_nothing(model, arguments, complaint):
    with pytest.raises(Failure, match=complaint):
        call("scores_float", model, *arguments)
    assert not SCORES.any()


def test_bad_settings(path, tmp_path):
    for settings, complaint in [(("fp16", 1), "'fp32' or 'bf16'"), (("fp32", 0), "threads")]:
        with pytest.raises(Failure, match=complaint):
            Model.load(path, *settings)
    handle = ctypes.c_void_p(1)
    with pytest.raises(Failure, match="the path is empty"):
        call("load", None, ctypes.byref(handle))
    with pytest.raises(Failure, match="the model is not loaded"):
        call("scores", handle, ROWS, 4, SCORES)
    g = Graph(9)
    with pytest.raises(Failure, match="one output, so every row would get the same class"):
        Model.load(exported(g.gives(g.dense("x", 9, 1)).network(), tmp_path)).classify(ROWS)


def test_each_thread_has_its_own_message(model):
    with pytest.raises(Failure, match="count is -5"):
        call("scores", model, ROWS, -5, SCORES)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lib.mpiinfer_last_error).result() == b""


def test_it_exports_its_own_names_and_needs_only_the_c_library():
    header = (ROOT / "kernels" / "library" / "mpiinfer.h").read_text()
    declared = {
        *re.findall(r"(mpiinfer_\w+)\(", header),
        "mpiinfer_fortran_run",
        "mpiinfer_fortran_jacobian",
    }
    listed = run(program_named("nm"), "--dynamic", "--defined-only", LIBRARY)
    assert {line.split()[-1] for line in listed.splitlines()} == declared
    needed = re.findall(r"NEEDED.*\[(.*?)\.so", run(program_named("readelf"), "-d", LIBRARY))
    allowed = {"libc", "libm", "libpthread"}
    if "/" not in run("c++", "-print-file-name=libstdc++.a"):
        allowed |= {"libstdc++", "libgcc_s"}
    assert "libc" in needed
    assert {name for name in needed if not name.startswith("ld-linux")} <= allowed
