"""Where buffers go, on the CPU and on a card."""

from hypothesis import given
from hypothesis import strategies as st

from mpiinfer.devices.cards import Card
from mpiinfer.engines.cpu import buffer_offsets
from mpiinfer.engines.cuda.plan import make_plan, resident_blocks
from tests.support.networks import CONTEST_WIDTHS, random_network

WIDTHS = st.lists(st.integers(1, 600), min_size=2, max_size=5)


def card_with(kib):
    return Card(0, "", "", 132, 2048, kib * 1024, (kib + 1) * 1024)


@given(WIDTHS)
def test_no_cpu_step_writes_over_its_input(widths):
    offsets = buffer_offsets(random_network(widths))
    sizes = [*widths, widths[-1]]
    spans = [set(range(at, at + size)) for at, size in zip(offsets, sizes, strict=True)]
    assert not any(spans[index] & spans[index + 1] for index in range(len(widths)))


@given(WIDTHS, st.sampled_from([48, 64, 99, 163, 227]))
def test_a_plan_fits_its_card(widths, kib):
    plan = make_plan(random_network(widths), card_with(kib))
    assert plan.shared_bytes <= kib * 1024 if plan else max(widths[1:]) > 128


def test_the_persistent_grid_is_what_the_card_holds_at_once():
    card = card_with(227)
    plan = make_plan(random_network(CONTEST_WIDTHS), card)
    assert [resident_blocks(plan, card, registers) for registers in (64, 128, 129)] == [
        264,
        264,
        132,
    ]
