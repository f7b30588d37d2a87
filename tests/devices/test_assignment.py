"""The policies, on hosts that exist only as data."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpiinfer import InputError
from mpiinfer.config import POLICIES
from mpiinfer.devices.assignment import HostAssignment, why_too_few_are_idle
from mpiinfer.devices.discovery import ClaimFailure
from tests.support.machine import discovery_of

BUSY = {"utilisation": 87, "used_bytes": 50, "free_bytes": 50, "processes": 2}
EXCLUSIVE = {"compute_mode": "exclusive"}
TAKEN = EXCLUSIVE | {"processes": 1}
PROHIBITED = {"compute_mode": "prohibited"}
UNKNOWN = dict.fromkeys(("utilisation", "used_bytes", "free_bytes", "total_bytes"))


def assign(policy, cards, ranks):
    """Claims go as on a real host. Gives the assignment, and each rank's card or None."""
    host = HostAssignment("node", policy, dict.fromkeys(range(ranks), discovery_of(cards)))
    while claims := host.next_claims():
        for rank, card in claims.items():
            assert rank not in host.claimed, "a second context"
            reading = cards[card.index]
            assert reading != PROHIBITED
            is_taken = reading == TAKEN or (reading == EXCLUSIVE and host.holders(card.identity))
            rivals = [other for other in claims.values() if other == card]
            assert len(rivals) == 1 or host.holders(card.identity), "a race for a card"
            host.record_claim(
                rank, card, ClaimFailure("is taken", is_taken=True) if is_taken else None
            )
    held = map(host.claimed.get, range(ranks))
    return host, [card and card.index for card in held]


@pytest.mark.parametrize(
    ("policy", "cards", "expected"),
    [
        ("local-rank", [BUSY, {}], [0, 1, 0]),
        ("local-rank", [TAKEN, {}, {}], [2, 1]),
        ("local-rank", [TAKEN, {}], [None, 1]),
        ("local-rank", [PROHIBITED, {}], [1]),
        ("local-rank", [EXCLUSIVE], [0, None]),
        ("idle", [{}, {}, {}], [0, 1, 2]),
        ("idle", [BUSY, UNKNOWN, TAKEN, {}], [3]),
        ("idle", [BUSY, {}], [None, None]),
        ("most-free", [{}, {}, {}], [0, 1, 2]),
        ("most-free", [BUSY, UNKNOWN, {}], [2, 0, 1, 2]),
        ("most-free", [{"total_bytes": 1000, "free_bytes": 600}, {"free_bytes": 70}], [1]),
        ("most-free", [TAKEN, BUSY], [1]),
        ("most-free", [{"utilisation": 90}, {}], [1]),
        ((2, 2, 0), [{}, {}, {}], [2, 2, 0, 2]),
        ((0,), [TAKEN, {}], [None]),
    ],
)
def test_who_gets_which(policy, cards, expected):
    assert assign(policy, cards, len(expected))[1] == expected


@given(
    st.sampled_from(POLICIES),
    st.lists(st.sampled_from([{}, BUSY, EXCLUSIVE, TAKEN, PROHIBITED, UNKNOWN]), min_size=1),
    st.integers(1, 9),
)
def test_any_host_is_assigned_fairly(policy, cards, ranks):
    host, chosen = assign(policy, cards, ranks)
    load = Counter(index for index in chosen if index is not None)
    closed = [TAKEN, PROHIBITED, *([BUSY, UNKNOWN] if policy == "idle" else [])]
    usable = {index for index, card in enumerate(cards) if card not in closed}
    assert set(load) <= usable
    assert max(load.values(), default=0) <= -(-ranks // len(cards))
    if len(usable) >= ranks:
        assert len(load) == ranks
    elif policy != "idle":
        assert set(load) == usable
    assert all(bool(host.bindings()[r].reason) == (chosen[r] is None) for r in range(ranks))

    forecast = HostAssignment("node", policy, host.discoveries)
    forecast.simulate()
    assert forecast.claimed == host.claimed


def test_a_list_counts_by_a_ranks_place_on_its_host():
    host = HostAssignment("node", (2, 0), dict.fromkeys([5, 7, 9], discovery_of([{}] * 3)))
    host.simulate()
    assert {rank: card.index for rank, card in host.claimed.items()} == {5: 2, 7: 0, 9: 2}


@pytest.mark.parametrize("bad", [3, -1])
def test_a_bad_id_names_the_range(bad):
    with pytest.raises(InputError, match=f"names GPU {bad}, .* on node valid ids are 0 to 2"):
        assign((0, bad), [{}] * 3, 1)


def test_too_few_idle_gpus_says_what_the_others_are_doing():
    host, _ = assign("idle", [{}, BUSY, UNKNOWN, PROHIBITED], 2)
    assert why_too_few_are_idle(host).split("; ") == [
        "--gpus idle needs 2 idle GPUs on node, one for each rank, but 1 of 4 is idle",
        "GPU 1 (0000:01:00.0) has 87% utilisation and 50.0% of its memory in use, by 2 processes",
        "GPU 2 (0000:02:00.0) has unknown utilisation and an unknown share of its memory in use",
        "GPU 3 (0000:03:00.0) has the compute mode 'prohibited'",
        "start fewer ranks, or --wait longer, or use --gpus most-free",
    ]


def test_no_policy_is_offered_for_gpus_that_none_can_use():
    assert why_too_few_are_idle(assign("idle", [PROHIBITED], 1)[0]).endswith("or --device cpu")


@pytest.mark.parametrize(
    ("policy", "cards", "ranks", "ranks_worth_waiting"),
    [
        ("local-rank", [TAKEN], 1, [0]),
        ("local-rank", [EXCLUSIVE], 2, []),
        ("local-rank", [EXCLUSIVE, TAKEN], 4, [1]),
        ("local-rank", [PROHIBITED], 1, []),
        ("idle", [BUSY, {}], 2, [0, 1]),
        ("idle", [UNKNOWN], 1, []),
        ("idle", [UNKNOWN | {"utilisation": 90}], 1, []),
        ("idle", [{}], 2, []),
        ("idle", [{}, BUSY], 3, []),
    ],
)
def test_waiting_is_only_for_what_may_come_free(policy, cards, ranks, ranks_worth_waiting):
    host, _ = assign(policy, cards, ranks)
    assert host.ranks_worth_waiting() == ranks_worth_waiting
    if policy != "idle":
        assert [
            r for r, b in host.bindings().items() if "--wait" in str(b.reason)
        ] == ranks_worth_waiting
