"""Programs in C and Fortran that treat the library as a simulation does."""

import numpy as np
import pytest

import mpiinfer
from tests.support.graphs import assert_close, equation_of_state, every_step_network
from tests.support.library import (
    C_FLAGS,
    FORTRAN_FLAGS,
    SOURCES,
    config,
    exported,
    program_named,
    run,
)
from tests.support.networks import random_network, random_rows
from tests.support.samples import ROOT

pytestmark = pytest.mark.slow


def test_traps_threads_and_allocations_in_c(tmp_path):
    flags = *C_FLAGS, "-fopenmp", *config("cflags", "libs"), "-lm", "-ldl"
    run(program_named("cc"), SOURCES / "host.c", *flags, "-o", tmp_path / "host")
    for network in (every_step_network(), random_network((41, 64, 64, 20))):
        rows = random_rows(40_000, network.inputs)
        rows[::7] *= 1e-39
        rows[2::11] *= 5e37
        rows[3::13, 1], rows[4::17, 2] = np.nan, -np.inf
        rows.view(np.uint32)[5, 0] = 0x7FA00000  # a signalling NaN, as a debug build leaves
        rows.tofile(tmp_path / "rows")
        mpiinfer.Engine(network, "cpu").scores(rows).tofile(tmp_path / "scores")
        words = exported(network, tmp_path), tmp_path / "rows", tmp_path / "scores"
        assert run(tmp_path / "host", *words) == "done\n"


def test_the_header_suits_c_plus_plus(tmp_path):
    (tmp_path / "a.cpp").write_text(
        "#include <mpiinfer.h>\nint main() { return mpiinfer_inputs(nullptr); }"
    )
    run("c++", "a.cpp", *C_FLAGS[1:], *config("cflags", "libs"), cwd=tmp_path)
    assert run(tmp_path / "a.out") == ""


@pytest.mark.parametrize(
    "flags", ["-O3 -ffast-math -fno-finite-math-only", "-g -fcheck=all -fdefault-integer-8"]
)
def test_arrays_and_sections_in_fortran(flags, tmp_path):
    network, rows = random_network((9, 20, 6)), random_rows(50, 9)
    rows[7] *= 3e37
    engine = mpiinfer.Engine(network, "cpu")
    exported(network, tmp_path)
    parts = rows, engine.scores(rows), engine.classify(rows)
    (tmp_path / "expected.bin").write_bytes(b"".join(part.tobytes() for part in parts))
    module, *libraries = config("fortran-source", "libs")
    compiler = program_named("gfortran"), *FORTRAN_FLAGS, *flags.split()
    flags = "-fopenmp", "-ffpe-trap=invalid,overflow,zero", *libraries
    run(*compiler, module, SOURCES / "host.f90", *flags, cwd=tmp_path)
    first, last = "MPIINFER_FEATURES_FIRST", "MPIINFER_FEATURES_LAST"
    assert [line.partition(";")[0] for line in run("./a.out", cwd=tmp_path).splitlines()] == [
        "the model is not loaded",
        "none.mpiinfer: cannot read it (No such file or directory)",
        "fp325",
        f"features has shape (9, 50), but with {last} the model needs (9, 9)",
        f"scores has shape (6, 49), but with {first} the model needs (6, 50)",
        "scores has size 5, but the model needs 6",
        "layout is 0",
        "classes has size 100, but there are 50 columns",
    ]


@pytest.mark.parametrize("flag", ["-freal-4-real-8", "-fdefault-real-8"])
def test_a_float64_model_from_fortran_whose_reals_are_promoted(flag, tmp_path):
    graph, rows = equation_of_state()
    exported(graph.network("fp64"), tmp_path)
    rows.tofile(tmp_path / "rows.bin")
    module, *libraries = config("fortran-source", "libs")
    compiler = program_named("gfortran"), *FORTRAN_FLAGS, flag
    run(*compiler, module, SOURCES / "default_reals.f90", *libraries, cwd=tmp_path)
    assert run("./a.out", cwd=tmp_path) == "fp64\n"
    scores = np.fromfile(tmp_path / "rows.bin")[rows.size :]
    assert_close(scores.reshape(-1, 2), graph.answers(rows), 1e-13)


def test_no_flag_makes_threads_share_the_module_s_variables(tmp_path):
    flags = "-fno-automatic", "-fcheck=all", "-c"
    run(program_named("gfortran"), *flags, *config("fortran-source"), cwd=tmp_path)
    symbols = run("nm", tmp_path / "mpiinfer.o")
    assert "scores_64" in symbols
    assert " b " not in symbols


@pytest.mark.parametrize("name", ["matmul.f90", "one_row.f90"])
def test_a_benchmark_compiles_with_no_warning(name, tmp_path):
    module, *libraries = config("fortran-source", "libs")
    compiler = program_named("gfortran"), *FORTRAN_FLAGS, "-std=f2018"
    assert run(*compiler, module, ROOT / "benchmarks" / name, *libraries, cwd=tmp_path) == ""
