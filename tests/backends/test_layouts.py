"""Where buffers go, on the CPU and on a card."""

from hypothesis import given
from hypothesis import strategies as st

from mpiinfer.backends.cuda.plan import make_plan
from mpiinfer.backends.program import buffer_offsets
from mpiinfer.devices.discovery import Gpu
from mpiinfer.model.network import buffer_widths
from mpiinfer.model.steps import Dense, Pick
from tests.support.graphs import random_graph
from tests.support.networks import CONTEST_WIDTHS, random_network

WIDTHS = st.lists(st.integers(1, 600), min_size=2, max_size=5)


def card_with(kib):
    return Gpu(0, "", "", 132, 2048, kib * 1024, (kib + 1) * 1024, 90)


@given(st.integers(0, 10**6), st.booleans())
def test_no_buffer_is_overwritten_before_its_last_reader(seed, dense_in_place):
    network = random_graph(seed, 20, 9).network()
    offsets = buffer_offsets(network, dense_in_place=dense_in_place)
    spans = [range(at, at + n) for at, n in zip(offsets, buffer_widths(network), strict=True)]
    owners = dict.fromkeys(spans[0], 0)
    for buffer, step in enumerate(network.steps, 1):
        for source in step.sources:
            assert {owners[feature] for feature in spans[source]} == {source}
            if set(spans[source]) & set(spans[buffer]):
                assert not isinstance(step, Pick)
                assert dense_in_place if isinstance(step, Dense) else spans[source] == spans[buffer]
        owners |= dict.fromkeys(spans[buffer], buffer)


@given(WIDTHS, st.sampled_from([48, 64, 99, 163, 227]))
def test_a_plan_fits_its_gpu(widths, kib):
    plan = make_plan(random_network(widths), card_with(kib))
    assert plan.shared_bytes <= kib * 1024 if plan else max(widths[1:]) > 128


def test_the_persistent_grid_is_what_the_gpu_holds_at_once():
    card = card_with(227)
    plan = make_plan(random_network(CONTEST_WIDTHS), card)
    grids = [plan.shape.resident_blocks(plan.shared_bytes, each, card) for each in (64, 128, 129)]
    assert grids == [264, 264, 132]
