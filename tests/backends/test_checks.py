"""The start-up check and the checksum must be able to fail, and must not fail a sound device."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mpiinfer
from mpiinfer.backends.checksum import expected_checksum
from mpiinfer.backends.cpu import CpuBackend
from mpiinfer.backends.startup_check import startup_check
from mpiinfer.model.network import dense_steps
from mpiinfer.rows.block import Rows
from tests.support.graphs import Graph
from tests.support.networks import CONTEST_WIDTHS, network_of, random_network
from tests.support.samples import sample_files

NETWORKS = {name: mpiinfer.load(model) for name, (model, _) in sample_files().items()}
NETWORKS["random"] = random_network(CONTEST_WIDTHS)


def changed(network, change):
    layers = [(step.weight, step.bias) for step in dense_steps(network)]
    return network_of(*(change(index, *layer) for index, layer in enumerate(layers)))


@pytest.mark.parametrize("network", NETWORKS.values(), ids=NETWORKS)
@pytest.mark.parametrize(
    "fault",
    [
        lambda index, weight, bias: (weight.astype(np.float16), bias),
        lambda index, weight, bias: (weight, bias * (index != 3)),
        lambda index, weight, bias: (weight * (np.arange(weight.shape[1]) != 112), bias),
    ],
    ids=["half precision", "a lost bias", "a lost input"],
)
def test_the_startup_check_catches_wrong_arithmetic(network, fault):
    backend = CpuBackend(changed(network, fault), threads=1)
    backend.network = network
    with pytest.raises(mpiinfer.DeviceError, match="differ from the float64 reference"):
        startup_check(backend)


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda out: out[-1:].fill(0), "different positions"),
        (lambda out: None, "checksum does not match"),
    ],
)
def test_the_startup_check_catches_a_device_that_contradicts_itself(spoil, complaint):
    class Faulty(CpuBackend):
        def run_resident(self, held, first, count, wanted, out):
            done = super().run_resident(held, first, count, wanted, out)
            spoil(out)
            return dataclasses.replace(done, checksum=done.checksum + 1)

    with pytest.raises(mpiinfer.DeviceError, match=complaint):
        startup_check(Faulty(NETWORKS["random"], threads=1))


@pytest.mark.parametrize("spoilt", ["labels", "scores"])
def test_the_startup_check_catches_an_answer_to_a_row_that_holds_nan(spoilt):
    class Faulty(CpuBackend):
        def run_resident(self, held, first, count, wanted, out):
            rows = Rows.of(np.nan_to_num(held.array)) if wanted.name == spoilt else held
            return super().run_resident(rows, first, count, wanted, out)

    with pytest.raises(mpiinfer.DeviceError, match="a row that holds NaN got an answer"):
        startup_check(Faulty(NETWORKS["random"], threads=1))


def test_the_startup_check_catches_one_bit_of_a_row_from_the_host():
    class Faulty(CpuBackend):
        def predict(self, rows, wanted, out):
            super().predict(rows, wanted, out)
            out.view(np.uint32)[3, 0] ^= 1

    with pytest.raises(mpiinfer.DeviceError, match="rows from the host gave other results"):
        startup_check(Faulty(NETWORKS["random"], threads=1))


def test_the_startup_check_catches_wrong_labels_beside_right_scores():
    network = NETWORKS["random"]
    shifted = changed(network, lambda n, *layer: [np.roll(a, n == 6, axis=0) for a in layer])

    class Faulty(CpuBackend):
        def run_resident(self, held, first, count, wanted, out):
            backend = CpuBackend(shifted, 1) if wanted.is_label else super()
            return backend.run_resident(held, first, count, wanted, out)

    with pytest.raises(mpiinfer.DeviceError, match="differ from the float64 reference"):
        startup_check(Faulty(network, threads=1))


def normalised_exp(width, factor, epsilon=1e-5):
    g = Graph(width)
    values = g.Exp(g.Mul("x", np.full(width, factor)))
    return g.gives(g.LayerNormalization(values, np.ones(width), epsilon=epsilon)).network()


def test_the_startup_check_passes_a_model_whose_variance_overflows(make_backend):
    backend = make_backend(normalised_exp(16, 0.25))
    assert startup_check(backend) == startup_check(backend)


@settings(max_examples=40)
@given(st.integers(2, 40), st.floats(0.05, 2), st.sampled_from([1e-5, 1e-12, 0.0]))
def test_the_startup_check_passes_any_variance(width, factor, epsilon):
    assert mpiinfer.Engine(normalised_exp(width, factor, epsilon), "cpu").backend == "cpu"


@pytest.mark.parametrize(
    ("width", "function"), [(36, "Cos"), (24, "Abs"), (28, "Sigmoid"), (31, "Exp")]
)
def test_the_startup_check_passes_a_model_that_divides_by_its_own_rounding(width, function):
    """For large rows all the values are equal, so their variance is 0 or next to it."""
    g = Graph(width)
    values = getattr(g, function)(g.Erf(g.Abs("x")))
    network = g.gives(g.LayerNormalization(values, np.ones(width), epsilon=0.0)).network()
    assert mpiinfer.Engine(network, "cpu").backend == "cpu"


def test_the_startup_check_still_checks_a_model_whose_variance_overflows():
    backend = CpuBackend(normalised_exp(16, 0.251), threads=1)
    backend.network = normalised_exp(16, 0.25)
    with pytest.raises(mpiinfer.DeviceError, match="differ from the float64 reference"):
        startup_check(backend)


@pytest.mark.parametrize("scale", [0, 1e-20, 1e-3, 30, 1e4, 1e20])
def test_the_startup_check_passes_a_sound_device_whatever_the_size_of_the_weights(scale):
    network = changed(NETWORKS["random"], lambda _, weight, bias: (weight * scale, bias * scale))
    assert mpiinfer.Engine(network, "cpu").backend == "cpu"


def test_the_startup_check_passes_a_model_whose_large_terms_cancel():
    rng = np.random.default_rng(0)
    weight = rng.normal(size=(5, 40))
    network = network_of(
        (rng.normal(size=(40, 8)), np.full(40, 1e5)), (weight, -1e5 * weight.sum(axis=1))
    )
    assert mpiinfer.Engine(network, "cpu").backend == "cpu"


def test_the_checksum_sees_one_bit_a_swap_and_a_missing_inference():
    scores = np.random.default_rng(0).random((9, 4), np.float32)
    nudged = scores.copy()
    nudged[8, 0] = np.nextafter(nudged[8, 0], 2)
    sums = [
        expected_checksum(scores, 10**12),
        expected_checksum(scores, 10**12 - 1),
        expected_checksum(nudged, 10**12),
        expected_checksum(scores[[0, 2, 1, *range(3, 9)]], 10**12),
        expected_checksum(scores[:, [1, 0, 2, 3]].copy(), 10**12),
    ]
    assert len(set(sums)) == len(sums)
