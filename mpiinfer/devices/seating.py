"""Which of a host's ranks gets which card. It decides for them all, and touches no device."""

from collections import Counter
from copy import copy
from dataclasses import dataclass

from mpiinfer.devices.cards import Card, Refusal, Survey
from mpiinfer.devices.telemetry import Gpu
from mpiinfer.errors import InputError

POLICIES = ("local-rank", "idle", "most-free")
Policy = str | tuple[int, ...]  # or a list of CUDA's indices

SEEMS_TAKEN = Refusal("seems taken by another process", is_taken=True)
_PROHIBITED = Refusal("has the compute mode 'prohibited'")


@dataclass(frozen=True)
class Binding:
    """What a rank is to run on."""

    survey: Survey | None = None  # None if no GPU was looked for
    card: Card | None = None  # already claimed
    reason: str | None = None  # why it has none


class Seating:
    """Ask `next_claims` and tell `note` what came of each, until there are no more."""

    def __init__(self, host: str, policy: Policy, surveys: dict[int, Survey | None]) -> None:
        """`surveys` has every rank of the host in order, with None for those that want no GPU."""
        self.host, self.policy, self.ranks = host, policy, list(surveys)
        self.surveys = {rank: found for rank, found in surveys.items() if found}
        self.cards = {card.identity: card for f in self.surveys.values() for card in f.cards}
        self.gpus: dict[str, Gpu] = {}
        self.held: dict[int, Card] = {}
        self.refused: dict[str, Refusal] = {}  # by identity
        self.look_again(self.surveys)
        if isinstance(policy, tuple):
            self._check_list(policy)

    def look_again(self, surveys: dict[int, Survey]) -> None:
        # The readings of a card that we hold would show our own context.
        ours = {card.identity for card in self.held.values()}
        for found in surveys.values():
            self.gpus |= {key: gpu for key, gpu in found.gpus.items() if key not in ours}
        self.refused = {key: why for key, why in self.refused.items() if not why.is_taken}
        for key, gpu in self.gpus.items():
            if gpu.compute_mode == "prohibited":
                self.refused[key] = _PROHIBITED

    @property
    def unseated(self) -> list[int]:
        return [r for r, found in self.surveys.items() if found.cards and r not in self.held]

    @property
    def lacks_idle_cards(self) -> bool:
        return self.policy == "idle" and bool(self.unseated)

    def hopeful(self) -> list[int]:
        """The ranks with no card that would get one if all other programs ended."""
        if not self.unseated:
            return []
        freed = copy(self)
        freed.held = dict(self.held)
        freed.refused = {key: why for key, why in self.refused.items() if not why.is_taken}
        freed.gpus = {key: gpu.without_work() for key, gpu in self.gpus.items()}
        freed.rehearse()
        return [rank for rank in self.unseated if rank in freed.held]

    def next_claims(self) -> dict[int, Card]:
        plan = self._plan()
        if self.policy == "idle" and len(plan) < len(self.unseated):
            return {}  # hold no card while waiting for the rest
        # One rank goes first on each card, so that a race never decides who has an exclusive one.
        ours = {card.identity for card in self.held.values()}
        first = {card.identity: rank for rank, card in sorted(plan.items(), reverse=True)}
        return {r: c for r, c in plan.items() if c.identity in ours or first[c.identity] == r}

    def note(self, rank: int, card: Card, refusal: Refusal | None) -> None:
        if refusal is None:
            self.held[rank] = card
        elif refusal.is_taken and (holders := self.holders(card.identity)):
            self.refused[card.identity] = Refusal(f"is exclusive, and rank {holders[0]} has it")
        else:
            self.refused[card.identity] = refusal

    def holders(self, identity: str) -> list[int]:
        return sorted(rank for rank, card in self.held.items() if card.identity == identity)

    def rehearse(self) -> None:
        """Seat the ranks as the readings suggest that the claims would go."""
        while claims := self.next_claims():
            for rank, card in claims.items():
                gpu = self.gpus[card.identity]
                is_ours = gpu.compute_mode == "exclusive" and self.holders(card.identity)
                self.note(rank, card, SEEMS_TAKEN if gpu.seems_taken or is_ours else None)

    def bindings(self) -> dict[int, Binding]:
        hopeful = self.hopeful()
        return {rank: self._binding(rank, rank in hopeful) for rank in self.ranks}

    def _binding(self, rank: int, is_hopeful: bool) -> Binding:
        found = self.surveys.get(rank)
        if found is None or rank in self.held:
            return Binding(found, self.held.get(rank))
        if not found.cards:
            return Binding(found, None, found.problem)
        if self.policy == "idle":
            return Binding(found, None, "too few GPUs are idle")
        refused = [card for card in self._reach(rank) if card.identity in self.refused]
        card = refused[0]
        text = f"{card} {self.refused[card.identity].reason}"
        if is_hopeful:
            text += ", and no other is free" * (not isinstance(self.policy, tuple))
            text += "; a longer --wait would keep trying"
        return Binding(found, None, text)

    def _reach(self, rank: int) -> list[Card]:
        """The cards that the policy could give a rank, its first choice first."""
        cards, place = self.surveys[rank].cards, self.ranks.index(rank)
        if isinstance(self.policy, tuple):
            return [cards[self.policy[place % len(self.policy)]]]
        if self.policy == "most-free":
            return sorted(cards, key=lambda card: _fullness(self.gpus[card.identity]))
        own = place % len(cards) if self.policy == "local-rank" else 0
        return [*cards[own:], *cards[:own]]

    def _open_cards(self, rank: int) -> list[Card]:
        return [
            card
            for card in self._reach(rank)
            if card.identity not in self.refused
            and (self.policy != "idle" or self.gpus[card.identity].is_idle)
        ]

    def _plan(self) -> dict[int, Card]:
        plan: dict[int, Card] = {}
        if self.policy not in ("idle", "most-free"):
            wishes = {rank: self._reach(rank)[0] for rank in self.unseated}
            plan = {r: card for r, card in wishes.items() if card.identity not in self.refused}
        load = Counter(card.identity for card in (*self.held.values(), *plan.values()))
        choices = {rank: self._open_cards(rank) for rank in self.unseated if rank not in plan}
        for rank in sorted(choices, key=lambda rank: len(choices[rank])):
            card = min(choices[rank], key=lambda card: load[card.identity], default=None)
            if card and load[card.identity] < self._ranks_a_card(rank):
                plan[rank] = card
                load[card.identity] += 1
        return plan

    def _ranks_a_card(self, rank: int) -> int:
        """Cards are shared because ranks outnumber them, and never because one is taken."""
        if self.policy != "most-free":
            return 1
        return -(-len(self.surveys) // len(self.surveys[rank].cards))

    def _check_list(self, indices: tuple[int, ...]) -> None:
        for rank, found in self.surveys.items():
            count = len(found.cards)
            if count and (bad := [index for index in indices if not 0 <= index < count]):
                valid = f"valid ids are 0 to {count - 1}" if count > 1 else "the only valid id is 0"
                if found.visible_devices is not None:
                    valid += f" (ids count within CUDA_VISIBLE_DEVICES={found.visible_devices})"
                raise InputError(
                    f"--gpus names GPU {bad[0]}, but for rank {rank} on {self.host} {valid}; "
                    "see mpiinfer devices"
                )


def _fullness(gpu: Gpu) -> tuple[bool, float, int]:
    return gpu.free_share is None, -(gpu.free_share or 0), gpu.utilisation or 0
