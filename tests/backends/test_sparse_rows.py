"""Rows that are mostly zeros take another path through the CPU kernel, to the same bits."""

import itertools
from dataclasses import replace

import _mpiinfer_cpu
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpiinfer.backends.cpu import CpuBackend
from mpiinfer.model.network import Network, reference_buffers
from mpiinfer.model.steps import Combine, Dense
from mpiinfer.rows.arrays import LABELS
from mpiinfer.rows.block import Rows
from tests.support.backends import compute, scores_of
from tests.support.networks import assert_right, network_of, random_network, random_rows

pytestmark = pytest.mark.parametrize("variant", _mpiinfer_cpu.variants())


def dense(inputs, outputs, activation=None):
    weight, bias = random_rows(outputs, inputs, 1), random_rows(1, outputs, 2)[0]
    return Dense(source=0, weight=weight, bias=bias, activation=activation)


@settings(max_examples=60)
@given(
    inputs=st.sampled_from([32, 33, 63, 64, 65, 127, 128, 225, 700]),
    outputs=st.integers(1, 300),
    zeros=st.sampled_from([0.6, 0.9, 0.99, 1]),
    activation=st.sampled_from([None, "relu", "tanh"]),
    dtype=st.sampled_from(["f4", "f8", "f2"]),
)
def test_the_bits_are_those_of_the_tile(variant, inputs, outputs, zeros, activation, dtype):
    backend = CpuBackend(Network(inputs, (dense(inputs, outputs, activation),), ()), 1, variant)
    rows = random_rows(70, inputs, zeros=zeros).astype(dtype)
    by_column = np.asfortranarray(rows)  # which is never taken a row at a time
    assert scores_of(backend, rows).tobytes() == scores_of(backend, by_column).tobytes()


@settings(max_examples=60)
@given(
    widths=st.lists(st.sampled_from([20, 32, 33, 65, 128, 270]), min_size=3, max_size=5),
    last=st.sampled_from([None, "relu", "tanh"]),
    is_residual=st.booleans(),
)
def test_hidden_layers_follow_row_by_row_to_the_same_bits(variant, widths, last, is_residual):
    layers = [dense(*shape, "relu") for shape in itertools.pairwise(widths)]
    steps = [
        replace(layer, source=at, weight=layer.weight / 8, bias=layer.bias - 1)
        for at, layer in enumerate(layers)
    ]
    steps[1] = replace(steps[1], activation=last)
    if is_residual:
        steps.append(replace(dense(widths[1], widths[-1]), source=1))
        steps.append(Combine((len(layers), len(steps)), widths[-1], "add"))
    backend = CpuBackend(Network(widths[0], tuple(steps), ()), 1, variant)
    rows = random_rows(70, widths[0], zeros=0.9)
    assert scores_of(backend, rows).tobytes() == scores_of(backend, rows.copy("F")).tobytes()


def test_every_zero_of_a_hidden_layer_is_skipped(variant):
    """Each row lights 8 units of its own, so a tile as a whole has few zeros."""
    backend = CpuBackend(network_of(*[(np.eye(128), np.zeros(128))] * 3), 1, variant)
    rows = np.eye(16, dtype=np.float32).repeat(8, axis=1)
    assert backend.run_resident(Rows.of(rows), 0, 64, LABELS, None).skipped == 3 * 64 * 120 * 128


def test_a_lone_value_counts_in_every_place_and_a_bad_one_cannot_hide(variant):
    network = random_network((141, 90, 7))
    backend, rows = CpuBackend(network, 1, variant), random_rows(141, 141, zeros=0.9)
    np.fill_diagonal(rows, 9)
    assert_right(network, rows, scores=scores_of(backend, rows))
    for bad in (np.nan, -np.inf):
        np.fill_diagonal(rows, bad)
        assert (compute(backend, rows, "labels") == -1).all()


def test_a_later_step_still_finds_the_input(variant):
    residual = Combine(sources=(0, 1), outputs=96, operation="add")
    network, rows = Network(96, (dense(96, 96), residual), ()), random_rows(99, 96, zeros=0.9)
    exact = reference_buffers(network, rows)[-1]
    np.testing.assert_allclose(scores_of(CpuBackend(network, 1, variant), rows), exact, atol=1e-5)
