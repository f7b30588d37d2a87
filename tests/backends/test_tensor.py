"""The tensor-core kernel's answers: on the shim, or on a card under --gpu."""

from dataclasses import replace

import numpy as np
import pytest

import mpiinfer
from mpiinfer.backends.checksum import expected_checksum
from mpiinfer.backends.cuda import tensor_plan
from mpiinfer.backends.cuda.plan import Shape
from mpiinfer.backends.startup_check import startup_check
from mpiinfer.model.network import Network, reference_buffers
from mpiinfer.rows.arrays import result_spec
from mpiinfer.rows.block import Rows
from tests.support.backends import (
    TYPES,
    assert_near_float64,
    compute,
    cuda_backend,
    redone,
    spoil_rows_and_check,
)
from tests.support.graphs import (
    Graph,
    assert_close,
    every_step_network,
    random_graph,
    residual_graph,
)
from tests.support.networks import (
    assert_right,
    network_of,
    overflow_behind_relu,
    random_network,
    random_rows,
)
from tests.support.samples import all_rows, sample_files

pytestmark = pytest.mark.gpu

SMALL = random_network((33, 20, 3))
SHORT = ["fp16", "bf16", "fp16x3"]
each_precision = pytest.mark.parametrize("precision", SHORT)


def letters(sample):
    model, inputs = sample_files()[sample]
    return mpiinfer.load(model), all_rows(inputs, 225)


@pytest.mark.exhaustive
@each_precision
@pytest.mark.parametrize("sample", sample_files())
def test_sample_models_read_their_letters(sample, precision):
    network, rows = letters(sample)
    backend = cuda_backend(network, precision)
    assert compute(backend, rows, "labels").tolist() == list(range(52))
    assert redone(backend, rows) == 0
    startup_check(backend)


@pytest.mark.exhaustive
@pytest.mark.parametrize("sample", sample_files())
@pytest.mark.parametrize("factor", [200, 1000])
def test_letters_that_overflow_fp16_get_the_labels_of_float64(sample, factor):
    """At 200 the inputs fit, and only the contest model's hidden values overflow."""
    network, rows = letters(sample)
    backend, rows = cuda_backend(network, "fp16"), rows * np.float32(factor)
    exact = reference_buffers(network, rows)
    overflows = np.hstack(exact[:-2]).max(axis=1) > 65_520
    assert redone(backend, rows) == overflows.sum()
    assert overflows.any() or (sample, factor) == ("bundled", 200)
    assert compute(backend, rows, "labels").tolist() == exact[-1].argmax(axis=1).tolist()


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_operands_are_rounded_to_nearest_and_sums_are_fp32(precision):
    layer = random_network((90, 11)).steps[0]
    rows = random_rows(70, 90)
    x, weight = (each.astype(TYPES[precision]).astype(float) for each in (rows, layer.weight))
    backend = cuda_backend(Network(90, (layer,), tuple("abcdefghijk")), precision)
    assert_close(compute(backend, rows, "scores"), x @ weight.T + layer.bias, 3e-6)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "widths",
    [(1, 1, 2), (64, 128, 64), (12, 520, 9), (784, 128, 10), (42, 260, 33), (20, *[9] * 9)],
    ids=lambda widths: "-".join(map(str, widths[:3])),
)
def test_shapes_at_the_edges_of_each_plan(widths):
    backend = cuda_backend(random_network(widths), "fp16")
    assert_near_float64(backend, random_rows(161, widths[0]))


@pytest.mark.parametrize("inputs", [9, 27, 70])
def test_rows_that_pass_through_shared_memory_give_the_bits_of_those_that_do_not(inputs):
    """A warp whose rows go round, as those of a short input do, loads them directly."""
    backend, rows = cuda_backend(random_network((inputs, 9, 3)), "fp16"), random_rows(80, inputs)
    assert backend._launcher._plan.is_staged
    staged, direct = np.empty((2, 80, 3), np.float32)
    backend.predict(Rows.of(rows), backend.scores, staged)
    for start in range(0, 80, 20):
        backend.predict(
            Rows.of(rows[start : start + 20]), backend.scores, direct[start : start + 20]
        )
    assert staged.tobytes() == direct.tobytes()
    assert_close(staged, reference_buffers(backend.network, rows)[-1], 4e-3)


@pytest.mark.seeds(on_a_gpu=30, on_the_shim=3)
def test_random_networks(seed):
    rng = np.random.default_rng(seed)
    widths = rng.integers(2, 150, rng.integers(2, 6)).tolist()
    backend = cuda_backend(random_network(widths, seed), SHORT[seed % 3])
    assert_near_float64(backend, random_rows(rng.integers(20, 400), widths[0], seed))
    startup_check(backend)


@pytest.mark.seeds(on_a_gpu=20, on_the_shim=2)
def test_random_graphs(seed):
    graph = random_graph(seed, size=12, widest=(20, 5)[seed % 2])
    graph.gives(*graph.outputs, graph.dense("x", graph.shape[1], 2))
    backend = cuda_backend(graph.network(), "fp16")
    assert_near_float64(backend, graph.rows(270))
    startup_check(backend)


def test_every_function_and_every_step():
    network, rows = every_step_network(), random_rows(200, 5)
    backend = cuda_backend(network, "fp16")
    assert redone(backend, rows) == 0
    # The one dense step is rounded as the kernel does it, so each column can be held tightly.
    layer, rounded = network.steps[0], rows.astype(np.float16)
    layer = replace(layer, weight=layer.weight.astype(np.float16))
    exact = reference_buffers(replace(network, steps=(layer, *network.steps[1:])), rounded)[-1]
    np.testing.assert_allclose(compute(backend, rows, "scores"), exact, rtol=1e-3, atol=2e-5)
    rows[:, 0] = 1e-6 * rows[:, 1]
    rows[:, 1:] = 0  # too small for fp16, so the same steps now run in fp32
    assert redone(backend, rows) == len(rows)
    assert_close(compute(backend, rows, "scores"), reference_buffers(network, rows)[-1])


@each_precision
def test_scaled_inputs_residuals_and_layer_norm(precision):
    graph = residual_graph(301, 24, 1, 5)
    backend = cuda_backend(graph.network(), precision)
    assert_near_float64(backend, graph.rows(100))
    startup_check(backend)


def test_inputs_are_centred_before_they_are_rounded():
    g = Graph(4, dtype=np.float32)
    network = g.gives(g.dense(g.Tanh(g.dense(g.Sub("x", 1e6), 4, 9)), 9, 2)).network()
    assert_near_float64(cuda_backend(network, "fp16"), g.rows(50) + np.float32(1e6))


def test_scaling_that_was_folded_into_the_weights_may_be_far_outside_fp16():
    ins, outs = np.array([1e-9, 1e-5, 1, 1e5, 1e9]), np.array([1e-9, 1, 1e9])
    g = Graph(5)
    network = g.gives(g.Mul(g.dense(g.Tanh(g.dense(g.Div("x", ins), 5, 9)), 9, 3), outs)).network()
    assert len(network.steps) == 2
    backend, rows = cuda_backend(network, "fp16"), (g.rows(50) * ins).astype(np.float32)
    assert redone(backend, rows) == 0
    scores = compute(backend, rows, "scores") / outs.astype(np.float32)
    assert_close(scores, g.answers(rows) / outs, 3e-3)
    startup_check(backend)


UNITS = np.array([1e-9, 1e-9, 1e-9, 1])


def scaled_on_a_second_branch(g):
    branch = g.dense(g.Div(g.Gather("x", [3, 2, 1, 0], axis=1), UNITS[::-1]), 4, 9)
    return g.Add(g.dense("x", 4, 9), branch)


def centred_and_then_scaled_by_the_weights(g):
    return g.Gemm(g.Sub("x", UNITS), g.normal(4, 9) / UNITS[:, None], g.normal(9))


@pytest.mark.parametrize(
    "head", [scaled_on_a_second_branch, centred_and_then_scaled_by_the_weights]
)
def test_tiny_inputs_keep_their_bits_wherever_their_large_weights_are(head):
    g = Graph(4)
    backend = cuda_backend(g.gives(g.dense(g.Tanh(head(g)), 9, 3)).network(), "fp16")
    assert_near_float64(backend, (g.rows(60) * UNITS).astype(np.float32))


def test_hidden_values_that_are_too_small_are_redone():
    g = Graph(8)
    gated = g.Mul(g.MatMul("x", g.normal(8, 12)), g.MatMul("x", g.normal(8, 12)))
    backend = cuda_backend(g.gives(g.MatMul(gated, g.normal(12, 3))).network(), "fp16")
    rows = g.rows(40) / np.float32(2000)
    assert redone(backend, rows) == 40
    assert_close(compute(backend, rows, "scores"), g.answers(rows))
    assert_near_float64(backend, g.rows(40))
    startup_check(backend)


def test_a_sine_keeps_its_digits_after_many_turns():
    g = Graph(3)
    backend = cuda_backend(g.gives(g.dense(g.Add(g.Sin("x"), g.Cos("x")), 3, 2)).network(), "fp16")
    assert_near_float64(backend, g.rows(40) * np.float32(1e7))
    startup_check(backend)


def test_the_startup_check_passes_a_model_that_takes_only_positive_rows():
    g = Graph(20)
    backend = cuda_backend(g.gives(g.dense(g.Log("x"), 20, 2)).network(), "bf16")
    startup_check(backend)
    assert_near_float64(backend, np.abs(g.rows(40)))


def test_the_startup_check_reaches_the_tensor_cores_of_a_model_with_far_scaled_inputs(monkeypatch):
    layers = [(step.weight, step.bias) for step in SMALL.steps[:2]]
    network = network_of((layers[0][0] * np.geomspace(1, 1e12, 33), layers[0][1]), layers[1])
    startup_check(cuda_backend(network, "fp16"))
    pack = tensor_plan.pack_dense
    monkeypatch.setattr(
        tensor_plan,
        "pack_dense",
        lambda step, *rest: pack(replace(step, weight=-step.weight), *rest),
    )
    with pytest.raises(mpiinfer.DeviceError, match="rows of the model's own scale differ"):
        startup_check(cuda_backend(network, "fp16"))
    monkeypatch.setattr("mpiinfer.backends.startup_check._fitted", lambda network, rows: rows)
    with pytest.raises(mpiinfer.DeviceError, match="no test row stayed within the range of fp16"):
        startup_check(cuda_backend(network, "fp16"))


@pytest.mark.parametrize("shape", [None, Shape(64, 32, 1)], ids=["32 a warp", "16 a warp"])
@pytest.mark.parametrize("emit", ["labels", "scores"])
def test_a_row_has_the_same_bits_wherever_it_is_and_however_it_is_held(emit, shape):
    backend, rows = cuda_backend(SMALL, "fp16", shape), random_rows(3000, 33)
    rows[::50] *= 1e5
    rows[7::50] *= 1e-6
    rows[-9, 4] = np.nan
    whole = compute(backend, rows, emit)
    assert backend.upload(Rows.of(rows)).rounded is not None
    wanted, unrounded = result_spec(SMALL, emit), np.empty_like(whole)
    backend.predict(Rows.of(rows), wanted, unrounded)
    assert unrounded.tobytes() == whole.tobytes()
    for count in (1, 31, 33, 257):
        assert compute(backend, rows[-count:], emit).tobytes() == whole[-count:].tobytes()

    for count in (1, 7, 52):  # going round, from any start
        stored, held = wanted.empty(1100), backend.upload(Rows.of(rows[:count]))
        backend.run_resident(held, 5 % count, 1100, wanted, stored)
        assert stored.tobytes() == whole[(5 + np.arange(1100)) % count].tobytes()
        assert backend.run_resident(held, 0, 1100, wanted, None).checksum == expected_checksum(
            whole[:count], 1100
        )


def test_rows_too_large_or_too_small_for_fp16_are_as_exact_as_in_fp32():
    unbiased = network_of(*((step.weight, 0 * step.bias) for step in SMALL.steps[:2]))
    backend, rows = cuda_backend(unbiased, "fp16"), random_rows(90, 33)
    rows[:30] *= 1e-9
    rows[30:60, 32] = -7e4
    rows[60:] = 0
    assert redone(backend, rows) == 60
    logits = reference_buffers(unbiased, rows)[-2]
    assert compute(backend, rows, "labels").tolist() == logits.argmax(axis=1).tolist()
    assert_right(unbiased, rows, scores=compute(backend, rows, "scores"))


def test_relu_does_not_hide_an_overflow():
    network, rows = overflow_behind_relu()
    backend = cuda_backend(network, "fp16")
    assert compute(backend, rows, "labels").tolist() == [1, 0]
    assert redone(backend, rows) == 2


@each_precision
def test_a_row_that_is_not_finite_gets_no_answer_and_harms_no_other(precision):
    backend, rows = cuda_backend(SMALL, precision), random_rows(40, 33)
    spoil_rows_and_check(backend, rows)
    assert redone(backend, rows) == 0


def test_a_sum_that_overflows_fp32_is_invalid_in_bf16_too():
    first = np.zeros((20, 33))
    first[19] = -4
    backend = cuda_backend(network_of((first, np.zeros(20)), (np.ones((3, 20)), [0, 1, 0])), "bf16")
    rows = np.zeros((2, 33), np.float32)
    rows[:, 0] = 1, 3e38
    assert compute(backend, rows, "labels").tolist() == [1, -1]


def test_a_tie_goes_to_the_first_class_and_padding_never_wins():
    biases = np.full(21, -5.0)
    biases[[3, 10, 11, 20]] = -1
    backend = cuda_backend(network_of((np.zeros((21, 2)), biases)), "fp16")
    assert compute(backend, random_rows(33, 2), "labels").tolist() == [3] * 33


@pytest.mark.parametrize("emit", ["labels", "scores"])
def test_rows_on_the_gpu_may_start_anywhere_and_nothing_is_written_past_the_results(emit):
    import cupy

    backend, rows = cuda_backend(random_network((64, 128, 64)), "fp16"), random_rows(33, 64)
    rows[-1] *= 1e5
    expected = compute(backend, rows, emit)
    off_by_one = cupy.asarray(np.append(np.float32(0), rows))[1:].reshape(33, 64)
    results = cupy.asarray(np.full((300, *expected.shape[1:]), 77, expected.dtype))
    backend._enqueue(result_spec(backend.network, emit), off_by_one, results)
    assert results.get()[:33].tobytes() == expected.tobytes()
    assert (results.get()[33:] == 77).all()
