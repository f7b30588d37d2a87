"""bf16 on a CPU: both variants emulated, and for real where this processor has them."""

import contextlib
import ctypes
import itertools
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import _mpiinfer_cpu
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mpiinfer
from mpiinfer.backends.cpu import BF16_VARIANTS, CpuBackend
from mpiinfer.backends.startup_check import startup_check
from mpiinfer.model.network import Network, reference_buffers
from mpiinfer.model.steps import Dense
from tests.support.backends import assert_near_float64, compute, scores_of, spoil_rows_and_check
from tests.support.bf16 import KERNEL_TYPES, emulating, emulating_library
from tests.support.graphs import (
    Graph,
    assert_close,
    every_step_network,
    random_graph,
    residual_graph,
)
from tests.support.networks import network_of, random_network, random_rows
from tests.support.samples import all_rows, sample_files

pytestmark = pytest.mark.slow

SMALL = random_network((33, 20, 3))


@pytest.fixture(
    scope="module", params=itertools.product(["emulated", "real"], BF16_VARIANTS), ids=" ".join
)
def make(request):
    kind, variant = request.param
    if kind == "real" and variant not in _mpiinfer_cpu.bf16_variants():
        pytest.skip(f"needs a processor with {variant}")

    def backend(network, threads=1):
        is_real = kind == "real"
        with contextlib.nullcontext() if is_real else emulating(emulating_library(), variant):
            return CpuBackend(network, threads, variant)

    return backend


def rounded(values):
    return np.asarray(values, np.float32).astype(ml_dtypes.bfloat16).astype(float)


@pytest.mark.parametrize("sample", sample_files())
def test_sample_models_read_their_letters(make, sample):
    model, inputs = sample_files()[sample]
    backend = make(mpiinfer.load(model))
    assert compute(backend, all_rows(inputs, 225), "labels").tolist() == list(range(52))
    startup_check(backend)


def test_operands_are_rounded_to_nearest_and_biases_and_sums_are_fp32(make):
    layer, rows = random_network((91, 11)).steps[0], random_rows(70, 91)
    scores = compute(make(Network(91, (layer,), ())), rows, "scores")
    assert_close(scores, rounded(rows) @ rounded(layer.weight).T + layer.bias, 1e-6)


@settings(max_examples=60)
@given(
    widths=st.lists(st.integers(1, 140), min_size=2, max_size=4),
    count=st.integers(1, 80),
    zeros=st.sampled_from([0, 0.95]),
    activation=st.sampled_from([None, "relu", "abs"]),
    order=st.sampled_from("CF"),
)
def test_whole_numbers_give_exactly_what_rounding_each_layers_inputs_gives(
    make, widths, count, zeros, activation, order
):
    """Their sums are exact in any order, and many of them tie when they are rounded."""
    rng = np.random.default_rng(count)
    rows = exact = rng.integers(-600, 600, (count, widths[0])) * (rng.random(widths[0]) >= zeros)
    steps = []
    for source, shape in enumerate(itertools.pairwise(widths)):
        weight, bias = rng.integers(-2, 3, shape[::-1]), rng.integers(-999, 99, shape[1])
        steps.append(Dense(source, np.float32(weight), np.float32(bias), activation))
        exact = rounded(exact) @ weight.T + bias
        exact = {None: exact, "relu": exact.clip(min=0), "abs": abs(exact)}[activation]
    backend = make(Network(widths[0], tuple(steps), ()))
    np.testing.assert_array_equal(scores_of(backend, rows.astype("f4", order)), exact)


def test_a_weight_that_ties_is_rounded_to_even(make):
    layer = Dense(0, np.float32([[257], [259], [-259]]), np.zeros(3, "f4"))
    assert scores_of(make(Network(1, (layer,), ())), np.ones((1, 1))).tolist() == [[256, 260, -260]]


def test_every_function_and_every_step(make):
    network, rows = every_step_network(), random_rows(200, 5)
    layer = replace(network.steps[0], weight=rounded(network.steps[0].weight))
    exact = reference_buffers(replace(network, steps=(layer, *network.steps[1:])), rounded(rows))
    scores = compute(make(network), rows, "scores")
    np.testing.assert_allclose(scores, exact[-1], rtol=1e-4, atol=2e-5)


def test_scaled_inputs_residuals_and_layer_norm(make):
    graph = residual_graph(301, 24, 2, 5)
    assert_near_float64(make(graph.network()), graph.rows(100))


def test_labels_may_come_from_a_buffer_that_a_later_layer_reads(make):
    g = Graph(5)
    logits = g.dense("x", 5, 3)
    network = g.gives(g.ArgMax(logits, axis=1), g.dense(logits, 3, 2)).network()
    assert_near_float64(make(network), g.rows(100))


@settings(max_examples=40)
@given(seed=st.integers(0, 10**6), size=st.integers(1, 14), widest=st.sampled_from([3, 40]))
def test_random_graphs(make, seed, size, widest):
    graph = random_graph(seed, size, widest)
    backend, rows = make(graph.network()), graph.rows(40)
    startup_check(backend)
    assert scores_of(backend, rows).tobytes() == scores_of(backend, rows.copy("F")).tobytes()


def test_a_row_has_the_same_bits_in_any_type_order_place_and_thread(make):
    network, rng = random_network((141, 90, 70, 7)), np.random.default_rng(0)
    pixels = rng.integers(256, size=(1400, 141))
    pixels[:700] *= rng.random((700, 141)) > 0.9  # these tiles are run a row at a time
    alone, threaded = make(network), make(network, threads=3)
    whole = scores_of(alone, pixels.astype("f4"))
    shuffled = rng.permutation(len(pixels))
    assert scores_of(threaded, pixels[shuffled].astype("f4")).tobytes() == whole[shuffled].tobytes()
    for dtype, order in itertools.product([*KERNEL_TYPES, "i8"], "CF"):
        rows = pixels[633:734].astype(dtype, order)
        assert scores_of(alone, rows).tobytes() == whole[633:734].tobytes()


def test_a_subnormal_bias_gives_the_same_bits_whether_or_not_zeros_are_skipped(make):
    layer = Dense(0, np.ones((1, 40), "f4"), np.float32([1e-40]))
    backend, rows = make(Network(40, (layer,), ())), np.tri(2, 40, -1, "f4")
    assert scores_of(backend, rows[:1])[0].tobytes() == scores_of(backend, rows)[0].tobytes()


@pytest.mark.parametrize("widths", [(33, 20, 3), (7, 130, 5, 70, 3)])
def test_a_row_that_is_not_finite_gets_no_answer_and_harms_no_other(make, widths):
    """Nor the row that takes its lane in the next tile, through padding that it left behind."""
    spoil_rows_and_check(make(random_network(widths)), random_rows(40, widths[0]))


def test_relu_hides_neither_an_infinite_input_nor_an_overflow(make):
    first = np.zeros((20, 33))
    first[19] = -4
    backend = make(network_of((first, np.zeros(20)), (np.ones((3, 20)), [0, 1, 0])))
    rows = np.zeros((4, 33), np.float32)
    rows[:, 0] = 1, np.inf, 3e38, -np.nan
    assert compute(backend, rows, "labels").tolist() == [1, -1, -1, -1]


def test_the_startup_check_catches_a_lost_input(make):
    layers = [(step.weight * (np.arange(step.inputs) != 7), step.bias) for step in SMALL.steps[:2]]
    backend = make(network_of(*layers))
    backend.network = SMALL
    with pytest.raises(mpiinfer.DeviceError, match="differ from the float64 reference"):
        startup_check(backend)


@pytest.mark.parametrize(
    ("support", "outcome"),
    [
        ("vectors amx allowed", "amx"),
        ("vectors amd", "avx512bf16"),
        ("vectors amx", "the system refused AMX"),
        ("vectors", "this processor has no AMX, and its AVX512-BF16 is no faster"),
        ("amd", "bf16 needs a GPU's tensor cores, or a CPU with AMX or AMD's AVX512-BF16"),
    ],
)
def test_the_choice_of_a_variant(support, outcome):
    choose = ctypes.CDLL(emulating_library()).choose
    choose.restype = ctypes.c_char_p
    flags = (word in support.split() for word in ("vectors", "amd", "amx", "allowed"))
    assert choose(*flags).decode().startswith(outcome)


def test_the_instructions_that_linux_lists_are_found():
    flags, (choice, reason) = Path("/proc/cpuinfo").read_text().split(), _mpiinfer_cpu.bf16_choice()
    assert "avx512_bf16" not in flags or "avx512bf16" in _mpiinfer_cpu.bf16_variants()
    if {"avx512_bf16", "amx_bf16"} <= set(flags):
        assert choice == "amx" or "refused" in reason
    assert bool(choice) != bool(reason)


def test_an_engine_computes_in_bf16_or_says_why_not():
    rows, g = random_rows(50, 33), Graph(5)
    with emulating(emulating_library(), "amx"):
        engine = mpiinfer.Engine(SMALL, "cpu", "bf16", threads=2)
        with pytest.warns(UserWarning, match="computes in fp32: the network has no dense layer"):
            mpiinfer.Engine(g.gives(g.Tanh("x")).network(), "cpu", "bf16")
        with pytest.warns(UserWarning, match="may not suit bf16: .* failed the start-up check"):
            huge = mpiinfer.Engine(network_of(([[3.4e38, 0], [0, 1]], [0, 0])), "cpu", "bf16")
    assert (engine.precision, huge.precision) == ("bf16", "fp32")
    assert 1e-4 < np.abs(engine.scores(rows) - reference_buffers(SMALL, rows)[-1]).max() < 0.03
    with (
        patch.object(_mpiinfer_cpu, "bf16_choice", lambda: ("", "no way")),
        pytest.warns(UserWarning, match="computes in fp32: no way"),
    ):
        assert mpiinfer.Engine(SMALL, "cpu", "bf16").precision == "fp32"
