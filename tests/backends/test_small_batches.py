"""A few rows, and half a tile, take paths of their own. Both must give a whole tile's bits."""

import _mpiinfer_cpu
import numpy as np
import pytest

from mpiinfer.backends.cpu import CpuBackend
from mpiinfer.rows.arrays import result_spec
from mpiinfer.rows.block import Rows
from tests.support.backends import compute
from tests.support.bf16 import emulating, emulating_library
from tests.support.graphs import every_step_network, random_graph, residual_graph
from tests.support.networks import CONTEST_WIDTHS, random_network, random_rows

NETWORKS = [
    every_step_network(),
    residual_graph(5, 17, 2, 3).network(),
    *map(random_network, (CONTEST_WIDTHS, (1, 1, 2), (3, 130, 64, 7))),
    *(random_graph(seed, 25, 40).network() for seed in range(8)),
]


def backend_for(network, variant):
    if variant in (*_mpiinfer_cpu.variants(), *_mpiinfer_cpu.bf16_variants()):
        return CpuBackend(network, 1, variant)
    with emulating(emulating_library(), variant):
        return CpuBackend(network, 1, variant)


@pytest.mark.parametrize(
    "variant",
    [
        *_mpiinfer_cpu.variants(),
        pytest.param("avx512bf16", marks=pytest.mark.slow),
        pytest.param("amx", marks=pytest.mark.exhaustive),
    ],
)
def test_every_batch_size_gives_the_same_bits(variant):
    for number, network in enumerate(NETWORKS):
        backend = backend_for(network, variant)
        rows = random_rows(64, network.inputs, number, zeros=0.85 * (number % 2))
        rows[1, 0], rows[6], rows[9] = np.nan, 0, 3e38
        for emit in ("scores", "labels"):
            whole = compute(backend, rows, emit)
            for count in (*range(1, 10), 15, 16, 17, 31, 33):
                start = count % 7
                expected, out = whole[start : start + count], np.empty_like(whole[:count])
                for order in "CF":
                    backend.predict(
                        Rows.of(rows[start : start + count].copy(order)),
                        result_spec(backend.network, emit),
                        out,
                    )
                    assert out.tobytes() == expected.tobytes(), (number, emit, count, order)


def test_a_layer_with_no_second_copy_of_its_weights_runs_in_the_tile():
    network = random_network((40, 4200, 4200, 30, 5))
    backend, rows = CpuBackend(network, 1), random_rows(32, 40)
    expected = compute(backend, rows, "scores")[:2]
    assert compute(backend, rows[:2], "scores").tobytes() == expected.tobytes()
