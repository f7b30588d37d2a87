"""The CPU kernel under sanitizers, and the instruction sets that this processor may lack."""

import os
import shutil
import subprocess
from pathlib import Path

import _mpiinfer_cpu
import numpy as np
import pytest

import mpiinfer
from mpiinfer.backends.cpu import BF16_VARIANTS, CpuBackend, cpu_program
from mpiinfer.backends.program import only_readers
from mpiinfer.model.network import Network, deciding_buffer, float_type, reference_buffers
from mpiinfer.model.steps import Activate, Pick
from mpiinfer.rows.block import Rows
from tests.support.backends import compute
from tests.support.bf16 import (
    CXX,
    EMULATED,
    FLAGS,
    KERNEL,
    KERNEL_TYPES,
    SANITIZERS,
    emulating,
    emulating_library,
)
from tests.support.graphs import assert_close, functions_in, random_graph
from tests.support.networks import (
    CONTEST_WIDTHS,
    assert_right,
    exact_scores,
    random_network,
    random_rows,
)

HAS_AVX2 = "avx2" in _mpiinfer_cpu.variants()


def toolchain(variant, folder):
    """The compiler with its flags, and the emulator if there is one."""
    if variant == "baseline":
        return [CXX, *SANITIZERS], []
    if variant in BF16_VARIANTS:
        return [CXX, *SANITIZERS, f"-I{EMULATED}"], []
    if variant == "neon":
        if not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")):
            pytest.skip("needs g++-aarch64-linux-gnu and qemu-user")
        return ["aarch64-linux-gnu-g++", "-static"], ["qemu-aarch64"]
    if not HAS_AVX2:
        pytest.skip("needs a processor with AVX2")
    flags = [CXX, *SANITIZERS, "-mavx2", "-mfma"]
    if variant == "avx2":
        return flags, []
    if not Path("/usr/include/simde").is_dir():
        pytest.skip("needs libsimde-dev")
    # SIMDe does each AVX-512 intrinsic with AVX2.
    (folder / "simde.h").write_text(
        "#define SIMDE_ENABLE_NATIVE_ALIASES\n#include <simde/x86/avx512.h>\n"
        + "".join(f"#define __{name} simde__{name}\n" for name in ("m512", "m512d", "m512i"))
    )
    return [*flags, "-include", folder / "simde.h"], []


def request_for(network, rows):
    program = cpu_program(network)
    sizes = len(program.steps), len(program.constants), len(rows)
    form = KERNEL_TYPES.index(rows.dtype), np.isfortran(rows)
    counts = np.int32([network.inputs, deciding_buffer(network), *sizes, *form])
    parts = counts, program.steps, np.array(only_readers(network)), program.constants, rows
    return b"".join(part.tobytes("A") for part in parts)


def every_function(precision):
    """Side by side, on the positive and the negative."""
    names = functions_in(precision)
    steps = [Activate(0, 1, "abs"), Activate(0, 1, "clip", (-6e4, 6e4))]
    sources = {"log": 1, "sqrt": 1, "to_float16": 2}  # which keep these finite
    steps += [Activate(sources.get(name, 0), 1, name, (0.25, 3.0)) for name in names]
    steps += [
        Pick(tuple(range(3, len(steps) + 1)), np.arange(len(names)), np.zeros(len(names), int))
    ]
    return Network(1, tuple(steps), tuple(names)).held_for(precision)


def harness(variant, tmp_path, precision="fp32"):
    """A function from a network and rows to the bytes of their scores and labels."""
    compiler, emulator = toolchain(variant, tmp_path)
    sources = [KERNEL / f"{name}.cpp" for name in ("tile", "packing", "runner")]
    sources.append(Path(__file__).with_name("cpu_harness.cpp"))
    flags = [*FLAGS, "-O0", "-w", f"-DVARIANT={variant}", f"-DVARIANT_{variant}"]
    flags += (
        ["-DIN_FP64", f"-DSYMBOL={variant}_fp64"]
        if precision == "fp64"
        else [f"-DSYMBOL={variant}"]
    )
    subprocess.run([*compiler, *flags, *sources, "-o", tmp_path / "run"], check=True)

    def answers(network, rows):
        return subprocess.run(
            [*emulator, tmp_path / "run"],
            input=request_for(network, rows),
            stdout=subprocess.PIPE,
            check=True,
            env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0"},
        ).stdout

    return answers


@pytest.mark.exhaustive
@pytest.mark.parametrize("variant", BF16_VARIANTS)
def test_a_bf16_variant_keeps_within_its_memory(variant, tmp_path):
    answers = harness(variant, tmp_path)
    shapes = [CONTEST_WIDTHS, (1, 1), (17, 33, 49, 2), (64, 270, 3), (32, 32, 32)]
    graphs = [random_graph(seed, 20, 30).network() for seed in range(4)]
    for network in (*map(random_network, shapes), *graphs):
        with emulating(emulating_library(), variant):
            backend = CpuBackend(network, 1, variant)
        for count, zeros, order in ((35, 0, "F"), (44, 0, "C"), (44, 0.95, "C"), (8, 0, "C")):
            rows = random_rows(count, network.inputs, zeros=zeros)
            expected = (compute(backend, rows, emit).tobytes() for emit in ("scores", "labels"))
            assert answers(network, rows.copy(order)) == b"".join(expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("variant", ["baseline", "avx2", "avx512", "neon"])
@pytest.mark.parametrize("precision", ["fp32", "fp64"])
def test_variant_is_right_and_keeps_within_its_memory(variant, precision, tmp_path):
    answers, real = harness(variant, tmp_path, precision), float_type(precision)
    network, pixels = (
        random_network((7, 3)).held_for(precision),
        np.arange(37 * 7).reshape(37, 7) % 256,
    )
    forms = (pixels.astype(dtype, order) for dtype in KERNEL_TYPES for order in "CF")
    assert len({answers(network, rows) for rows in forms}) == 1

    def run(network, rows):
        rows = np.vstack([rows, np.full(network.inputs, -np.inf)], dtype=real)
        output = answers(network, rows)
        scores = np.frombuffer(output[: -4 * len(rows)], real).reshape(len(rows), -1)
        labels = np.frombuffer(output[-4 * len(rows) :], np.int32)
        assert labels[-1] == -1
        if variant != "baseline" and HAS_AVX2:  # all that have FMA round in the same way
            assert (
                scores.tobytes()
                == mpiinfer.Engine(network, "cpu", precision).scores(rows).tobytes()
            )
        return scores[:-1], labels[:-1]

    shapes = [CONTEST_WIDTHS, (1, 1), (3, 2), (4, 13, 7), tuple(range(5, 27)), (64, 270, 3)]
    for widths, count in zip(shapes, (701, 1, 33, 64, 95, 35), strict=True):
        network, rows = random_network(widths), random_rows(count, widths[0], zeros=0.9)
        scores, labels = run(network.held_for(precision), rows)
        assert_right(network, rows, labels=labels)
        assert_close(scores, exact_scores(network, rows))
    for graph in (random_graph(seed, 20, 30) for seed in range(8)):
        rows = graph.rows(40)
        assert_close(run(graph.network(precision), rows)[0], graph.answers(rows))
        for count in (1, 3, 7):
            assert_close(
                run(graph.network(precision), rows[:count])[0], graph.answers(rows[:count])
            )
    network, rows = (
        every_function(precision),
        np.r_[-20:20:400j, -1e5, -3e7].astype(np.float32)[:, None],
    )
    exact = reference_buffers(network, rows)[-1]
    rtol, atol = (1e-14, 2e-15) if precision == "fp64" else (1e-6, 3e-7)
    np.testing.assert_allclose(run(network, rows)[0], exact, rtol, atol)


@pytest.mark.parametrize("variant", _mpiinfer_cpu.variants())
def test_every_float16_and_any_strides_give_the_bits_of_float32(variant):
    backend = CpuBackend(Network(2, (Activate(0, 2, "leaky_relu", (0.5, 0)),), ()), 2, variant)
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).repeat(2).reshape(-1, 2)
    with np.errstate(invalid="ignore"):
        wide = np.asfortranarray(halves.repeat(2, axis=1), np.float64)
        forms = (halves, np.asfortranarray(halves)[3:], wide[5:, ::2], halves[::-1], halves[::3])
        for rows in (*forms, np.broadcast_to(halves[9], (40, 2))):
            scores = np.empty(rows.shape, np.float32)
            backend.predict(Rows.of(rows), backend.scores, scores)
            plain = np.ascontiguousarray(rows, np.float32)
            assert scores.tobytes() == compute(backend, plain, "scores").tobytes()
