"""Jacobians from an exported file, in C and in Fortran."""

import itertools
import re

import numpy as np
import pytest

import mpiinfer
from mpiinfer.cli.export import export_model
from mpiinfer.config import ModelFile
from tests.support.derivatives import assert_right_jacobian, exact_jacobian
from tests.support.graphs import Graph, plain_graph, residual_graph
from tests.support.library import (
    BY_COLUMN,
    BY_ROW,
    FORTRAN_FLAGS,
    SOURCES,
    Failure,
    Model,
    call,
    config,
    lib,
    program_named,
    run,
)
from tests.support.samples import ROOT

WRT = [8, 0, 3, 4]


def export(graph, folder, wrt=(), has_jacobian=True):
    file, path = ModelFile(graph.save(folder / "model.onnx")), folder / "model.mpiinfer"
    export_model(file, path, has_jacobian=has_jacobian, wrt=list(map(str, wrt)))
    return path


def build(source, folder):
    module, *libraries = config("fortran-source", "libs")
    run(
        program_named("gfortran"),
        *FORTRAN_FLAGS,
        "-fcheck=bounds",
        module,
        source,
        *libraries,
        cwd=folder,
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_either_order_gives_engine_s_bits_and_leaves_the_gaps(dtype, tmp_path):
    graph = residual_graph(9, 40, 1, 6, dtype=dtype)
    model = Model.load(path := export(graph, tmp_path, WRT), "auto", threads=2)
    assert [lib.mpiinfer_wrt(model, k) for k in range(-1, 5)] == [-1, *WRT, -1]
    rows = graph.rows(2000).astype(dtype)
    scores, jacobian = mpiinfer.Engine(mpiinfer.load(path), "cpu").jacobian(rows, wrt=WRT)
    assert_right_jacobian(jacobian[:50], exact_jacobian(graph, rows[:50])[..., WRT])
    name = "jacobian_float" if dtype == np.float32 else "jacobian_double"
    for count, (order, layout) in itertools.product(
        (1, 5, 2000), ((BY_ROW, "C"), (BY_COLUMN, "F"))
    ):
        both = np.full((count + 1, 41), 7, dtype, order=layout)
        both[:count, :9], ld = rows[:count], max(both.strides) // both.itemsize
        call(name, model, order, both, ld, count, both[:, 9:], ld, both[:, 16:], ld)
        np.testing.assert_array_equal(both[:count, 9:15], scores[:count])
        np.testing.assert_array_equal(both[:count, 16:40], jacobian[:count].reshape(count, -1))
        assert (both[count] == 7).all()
        assert (both[:, [15, 40]] == 7).all()


def test_misuse_gets_a_message(tmp_path):
    graph = plain_graph((3, 5, 2), "Relu", dtype=np.float32)
    rows, scores, jacobian = (np.ones((4, width), "f4") for width in (3, 2, 6))
    model = Model.load(export(graph, tmp_path, has_jacobian=False))
    with pytest.raises(
        Failure, match="has no Jacobian; write it with `mpiinfer export --jacobian`"
    ):
        call("jacobian", model, rows, 4, scores, jacobian)
    model = Model.load(export(graph, tmp_path), "bf16")
    assert lib.mpiinfer_precision(model) == b"fp32"
    for arguments, message in (
        (("jacobian", model, rows, 4, scores, None), "jacobian is NULL"),
        (("jacobian", model, rows, 4, jacobian[1:], jacobian), "overlap"),
        (("jacobian_float", model, BY_ROW, rows, 3, 4, scores, 2, jacobian, 5), "jacobian_ld is 5"),
    ):
        with pytest.raises(Failure, match=message):
            call(*arguments)
    call("jacobian", model, rows, 4, scores, jacobian)
    assert_right_jacobian(jacobian.reshape(4, 2, 3), exact_jacobian(graph, rows))
    assert scores.tobytes() == model.scores(rows).tobytes()


def test_the_file_holds_no_weights_for_each_direction(tmp_path):
    graph = plain_graph((30, 256, 256, 30), "Tanh", dtype=np.float32)
    plain = export(graph, tmp_path, has_jacobian=False).stat().st_size
    assert export(graph, tmp_path).stat().st_size < 4.5 * plain


@pytest.mark.slow
def test_every_form_in_fortran(tmp_path):
    graph = plain_graph((9, 20, 6), "Tanh", dtype=np.float32)
    engine = mpiinfer.Engine(mpiinfer.load(export(graph, tmp_path, WRT)), "cpu")
    scores, jacobian = engine.jacobian(rows := graph.rows(50), wrt=WRT)
    parts = rows, scores, jacobian.swapaxes(1, 2)
    (tmp_path / "expected.bin").write_bytes(b"".join(part.tobytes() for part in parts))
    build(SOURCES / "jacobian.f90", tmp_path)
    assert [line.partition(";")[0] for line in run("./a.out", cwd=tmp_path).splitlines()] == [
        " 4 9 1 4 5 0",
        "jacobian has shape (6, 3, 50), but the model needs (6, 4, 50)",
        "jacobian has shape (4, 5), but the model needs (6, 4)",
    ]


@pytest.mark.slow
def test_the_newton_example_converges_quadratically(job):
    g = Graph(4, dtype=np.float32)
    g.gives(g.Add("x", g.dense(g.Tanh(g.dense("x", 4, 32, gain=6)), 32, 4, gain=0.25)))
    g.save(job.folder / "model.onnx")
    job.run("export", "model.onnx", "--precision", "fp64", "--jacobian", "-o", "model.mpiinfer")
    build(ROOT / "examples" / "newton.f90", job.folder)
    *steps, last = run("./a.out", "model.mpiinfer", cwd=job.folder).splitlines()
    residuals = [float(re.split(" +", line)[-1]) for line in steps]
    assert 4 <= len(residuals) <= 8
    assert all(after <= 5 * before**2 + 1e-15 for before, after in itertools.pairwise(residuals))
    np.testing.assert_allclose(np.float64(last.split()[1:]), 0.5 / np.arange(1, 5), 0, 1e-13)
