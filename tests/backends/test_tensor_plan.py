"""Which networks and cards the tensor-core kernel serves, and what it says of the rest."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpiinfer.backends.base import Unsupported
from mpiinfer.backends.cuda.tensor_balance import balanced
from mpiinfer.backends.cuda.tensor_plan import make_tensor_plan, plan_or_cublas, tensor_kernel
from mpiinfer.model.network import deciding_buffer, dense_steps, reference_buffers
from tests.cuda.compiled import TARGETS, card_for
from tests.support.graphs import Graph
from tests.support.networks import CONTEST_WIDTHS, network_of, random_network, random_rows


@pytest.mark.parametrize(
    ("widths", "target", "reason"),
    [
        ((3, 2), 75, "fp16 needs compute capability 8.0 or later, and GPU 0 .sm_75. has 7.5"),
        ((784, 75, 10), 86, r"needs 1\d\d KiB of shared memory for this network, and .* has 99$"),
        ((64, 512, 512, 10), 90, "too wide for the registers"),
        ((3, *[2] * 100), 90, "takes 101 steps"),
        ((3, 5000, 2), 90, "5,004 values a row"),
    ],
)
def test_a_refusal_gives_the_limit(widths, target, reason):
    with pytest.raises(Unsupported, match=reason):
        make_tensor_plan(random_network(widths), "fp16", card_for(target))


@pytest.mark.parametrize(
    ("widths", "target", "reason"),
    [
        (CONTEST_WIDTHS, 80, r"fp16x3 kernel needs 1\d\d KiB of shared memory .* has 163$"),
        ((16, 256, 128, 4), 90, "too wide for the registers of the fp16x3 kernel"),
        ((1025, 2), 90, "1,025 inputs in all, and fp16x3 stays close to fp32 only up to 1,024"),
    ],
)
def test_what_is_too_large_for_fp16x3_is_not_left_to_cublas(widths, target, reason):
    with pytest.raises(Unsupported, match=reason):
        plan_or_cublas(random_network(widths), "fp16x3", card_for(target))


def test_rows_are_staged_only_if_that_helps_and_there_is_room():
    def is_staged(*widths, target=90):
        return make_tensor_plan(random_network(widths), "fp16", card_for(target)).is_staged

    assert [is_staged(inputs, 9) for inputs in (7, 9, 64, 66, 225)] == [0, 1, 0, 1, 1]
    assert is_staged(*CONTEST_WIDTHS, target=86)
    assert not is_staged(33, *[96] * 5, 40, target=86)


def test_a_linear_model_with_far_scaled_weights_is_left_to_bf16():
    """Nothing in it says whether its first input is tiny or its first output huge."""
    network = network_of(([[1e8, 1], [0, 1e5]], [0, 0]))
    make_tensor_plan(network, "bf16", card_for(90))
    with pytest.raises(Unsupported, match="too large or too small for fp16; bf16 can"):
        make_tensor_plan(network, "fp16", card_for(90))


def test_the_usual_mnist_network_fits_an_h100_with_fewer_warps():
    plan = make_tensor_plan(random_network((784, 128, 10)), "fp16", card_for(90))
    assert plan.shape.threads == 128


def test_a_network_with_no_dense_step_is_refused():
    g = Graph(5)
    with pytest.raises(Unsupported, match="no dense layer"):
        make_tensor_plan(g.gives(g.Tanh("x")).network(), "bf16", card_for(90))


@given(
    st.lists(st.integers(1, 100), min_size=2, max_size=4),
    st.sampled_from(list(TARGETS)[1:]),
    st.sampled_from(["fp16", "fp16x3"]),
)
def test_a_plan_has_room_for_just_its_constants_and_its_redone_rows(widths, target, precision):
    network, card = random_network(widths), card_for(90 if precision == "fp16x3" else target)
    plan = make_tensor_plan(network, precision, card)
    needed = tensor_kernel(network, plan)[1].nbytes + plan.shape.threads // 8 * plan.warp_floats
    assert needed == plan.shared_bytes <= card.shared_per_block


@given(st.integers(0, 999), st.integers(0, 8))
def test_balancing_keeps_the_answers_and_brings_the_weights_into_range(seed, decades):
    rng = np.random.default_rng(seed)

    widths = (6, 5, 4, 3)
    units = [10.0 ** rng.uniform(-decades, decades, width) for width in widths]  # of each value
    layers = zip(dense_steps(random_network(widths, seed)), units, units[1:], strict=False)
    network = network_of(
        *((s.weight * outs[:, None] / ins, s.bias * outs) for s, ins, outs in layers)
    )
    after, rows = balanced(network), random_rows(9, 6)
    for step in dense_steps(after):
        assert (
            2.0**-13 <= np.abs(step.weight).max(axis=1).min() <= np.abs(step.weight).max() < 65504
        )
    logits = (reference_buffers(each, rows)[deciding_buffer(each)] for each in (network, after))
    np.testing.assert_allclose(*logits, rtol=1e-9)


def test_ordinary_weights_and_dead_units_are_left_alone():
    network = random_network((225, 98, 65, 52))
    layers = dense_steps(network)
    for before, after in itertools.pairwise(layers):
        before.weight[7] *= 1e-8
        after.weight[:, 7] *= 1e-8
    assert list(map(type, balanced(network).steps)) == list(map(type, network.steps))
    layers[-1].weight[0, 7] = 1
    assert len(balanced(network).steps) > len(network.steps)
