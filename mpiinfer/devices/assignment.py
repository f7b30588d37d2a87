"""Which of a host's ranks gets which GPU. It decides for them all, and touches no device."""

from collections import Counter
from copy import copy
from dataclasses import dataclass

from mpiinfer.config import Policy
from mpiinfer.devices.discovery import ClaimFailure, Discovery, Gpu
from mpiinfer.devices.telemetry import GpuStatus
from mpiinfer.errors import InputError

SEEMS_TAKEN = ClaimFailure("seems taken by another process", is_taken=True)
_PROHIBITED = ClaimFailure("has the compute mode 'prohibited'")


@dataclass(frozen=True)
class Binding:
    """What a rank is to run on."""

    discovery: Discovery | None = None  # None if no GPU was looked for
    gpu: Gpu | None = None  # already claimed
    reason: str | None = None  # why it has none


class HostAssignment:
    """Call `next_claims`, try each, and call `record_claim`, until no claim is left."""

    def __init__(self, host: str, policy: Policy, discoveries: dict[int, Discovery | None]) -> None:
        """`discoveries` has all the host's ranks in order, with None for any that wants no GPU."""
        self.host, self.policy, self.ranks = host, policy, list(discoveries)
        self.discoveries = {rank: found for rank, found in discoveries.items() if found}
        self.gpus = {gpu.identity: gpu for f in self.discoveries.values() for gpu in f.gpus}
        self.statuses: dict[str, GpuStatus] = {}
        self.claimed: dict[int, Gpu] = {}
        self.failures: dict[str, ClaimFailure] = {}  # by identity
        self.refresh(self.discoveries)
        if isinstance(policy, tuple):
            self._check_list(policy)

    def refresh(self, discoveries: dict[int, Discovery]) -> None:
        # The readings of a GPU that we hold would show our own context.
        ours = {gpu.identity for gpu in self.claimed.values()}
        for found in discoveries.values():
            self.statuses |= {
                key: status for key, status in found.statuses.items() if key not in ours
            }
        self.failures = {key: why for key, why in self.failures.items() if not why.is_taken}
        for key, status in self.statuses.items():
            if status.compute_mode == "prohibited":
                self.failures[key] = _PROHIBITED

    @property
    def unassigned(self) -> list[int]:
        return [r for r, found in self.discoveries.items() if found.gpus and r not in self.claimed]

    @property
    def lacks_idle_gpus(self) -> bool:
        return self.policy == "idle" and bool(self.unassigned)

    def ranks_worth_waiting(self) -> list[int]:
        """The ranks with no GPU that would get one if all other programs ended."""
        if not self.unassigned:
            return []
        freed = copy(self)
        freed.claimed = dict(self.claimed)
        freed.failures = {key: why for key, why in self.failures.items() if not why.is_taken}
        freed.statuses = {key: status.without_work() for key, status in self.statuses.items()}
        freed.simulate()
        return [rank for rank in self.unassigned if rank in freed.claimed]

    def next_claims(self) -> dict[int, Gpu]:
        plan = self._plan()
        if self.policy == "idle" and len(plan) < len(self.unassigned):
            return {}  # hold no GPU while waiting for the rest
        # One rank goes first on each GPU, so that a race never decides who has an exclusive one.
        ours = {gpu.identity for gpu in self.claimed.values()}
        first = {gpu.identity: rank for rank, gpu in sorted(plan.items(), reverse=True)}
        return {r: c for r, c in plan.items() if c.identity in ours or first[c.identity] == r}

    def record_claim(self, rank: int, gpu: Gpu, failure: ClaimFailure | None) -> None:
        if failure is None:
            self.claimed[rank] = gpu
        elif failure.is_taken and (holders := self.holders(gpu.identity)):
            self.failures[gpu.identity] = ClaimFailure(
                f"is exclusive, and rank {holders[0]} has it"
            )
        else:
            self.failures[gpu.identity] = failure

    def holders(self, identity: str) -> list[int]:
        return sorted(rank for rank, gpu in self.claimed.items() if gpu.identity == identity)

    def simulate(self) -> None:
        """Assign the GPUs with no real claim, as the readings suggest that the claims would go."""
        while claims := self.next_claims():
            for rank, gpu in claims.items():
                status = self.statuses[gpu.identity]
                is_ours = status.compute_mode == "exclusive" and self.holders(gpu.identity)
                self.record_claim(rank, gpu, SEEMS_TAKEN if status.seems_taken or is_ours else None)

    def bindings(self) -> dict[int, Binding]:
        waiting = self.ranks_worth_waiting()
        return {rank: self._binding(rank, rank in waiting) for rank in self.ranks}

    def _binding(self, rank: int, is_worth_waiting: bool) -> Binding:
        found = self.discoveries.get(rank)
        if found is None or rank in self.claimed:
            return Binding(found, self.claimed.get(rank))
        if not found.gpus:
            return Binding(found, None, found.problem)
        if self.policy == "idle":
            return Binding(found, None, "too few GPUs are idle")
        gpu = next(gpu for gpu in self._candidates(rank) if gpu.identity in self.failures)
        text = f"{gpu} {self.failures[gpu.identity].reason}"
        if is_worth_waiting:
            if not isinstance(self.policy, tuple):
                text += ", and no other is free"
            text += "; a longer --wait would keep trying"
        return Binding(found, None, text)

    def _candidates(self, rank: int) -> list[Gpu]:
        """The GPUs that the policy could give a rank, its first choice first."""
        gpus, place = self.discoveries[rank].gpus, self.ranks.index(rank)
        if isinstance(self.policy, tuple):
            return [gpus[self.policy[place % len(self.policy)]]]
        if self.policy == "most-free":
            return sorted(gpus, key=lambda gpu: _fullness(self.statuses[gpu.identity]))
        own = place % len(gpus) if self.policy == "local-rank" else 0
        return [*gpus[own:], *gpus[:own]]

    def _available(self, rank: int) -> list[Gpu]:
        return [
            gpu
            for gpu in self._candidates(rank)
            if gpu.identity not in self.failures
            and (self.policy != "idle" or self.statuses[gpu.identity].is_idle)
        ]

    def _plan(self) -> dict[int, Gpu]:
        plan: dict[int, Gpu] = {}
        if self.policy not in ("idle", "most-free"):
            wishes = {rank: self._candidates(rank)[0] for rank in self.unassigned}
            plan = {r: gpu for r, gpu in wishes.items() if gpu.identity not in self.failures}
        load = Counter(gpu.identity for gpu in (*self.claimed.values(), *plan.values()))
        choices = {rank: self._available(rank) for rank in self.unassigned if rank not in plan}
        for rank in sorted(choices, key=lambda rank: len(choices[rank])):
            gpu = min(choices[rank], key=lambda gpu: load[gpu.identity], default=None)
            if gpu and load[gpu.identity] < self._ranks_per_gpu(rank):
                plan[rank] = gpu
                load[gpu.identity] += 1
        return plan

    def _ranks_per_gpu(self, rank: int) -> int:
        """GPUs are shared because ranks outnumber them, and never because one is taken."""
        if self.policy != "most-free":
            return 1
        return -(-len(self.discoveries) // len(self.discoveries[rank].gpus))

    def _check_list(self, indices: tuple[int, ...]) -> None:
        for rank, found in self.discoveries.items():
            count = len(found.gpus)
            if count and (bad := [index for index in indices if not 0 <= index < count]):
                valid = f"valid ids are 0 to {count - 1}" if count > 1 else "the only valid id is 0"
                if found.visible_devices is not None:
                    valid += f" (ids count within CUDA_VISIBLE_DEVICES={found.visible_devices})"
                raise InputError(
                    f"--gpus names GPU {bad[0]}, but for rank {rank} on {self.host} {valid}; "
                    "see mpiinfer devices"
                )


def _fullness(status: GpuStatus) -> tuple[bool, float, int]:
    return status.free_share is None, -(status.free_share or 0), status.utilisation or 0
