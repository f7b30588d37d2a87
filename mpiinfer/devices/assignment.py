"""Which of a host's ranks gets which GPU, and which GPUs are idle. It touches no device."""

from collections import Counter
from copy import copy
from dataclasses import dataclass

from mpiinfer.config import Policy
from mpiinfer.devices.discovery import ClaimFailure, Discovery, Gpu
from mpiinfer.devices.telemetry import IDLE_MEMORY_SHARE, GpuStatus
from mpiinfer.errors import InputError
from mpiinfer.support.formatting import plural

SEEMS_TAKEN = ClaimFailure("seems taken by another process", is_taken=True)
_PROHIBITED = ClaimFailure("has the compute mode 'prohibited'")
_MAX_LISTED = 16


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
            self.statuses |= {key: new for key, new in found.statuses.items() if key not in ours}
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
        if failure and failure.is_taken and (holders := self.holders(gpu.identity)):
            failure = ClaimFailure(f"is exclusive, and rank {holders[0]} has it")
        if failure:
            self.failures[gpu.identity] = failure
        else:
            self.claimed[rank] = gpu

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


def idle_ids(host: HostAssignment) -> list[str]:
    """For CUDA_VISIBLE_DEVICES: numbers where CUDA and nvidia-smi agree on them, else UUIDs."""
    idle = [key for key in _usable(host) if obstacle(host, key) is None]
    statuses, gpus = [host.statuses[key] for key in idle], host.gpus
    given = [gpus[key].visible_as if key in gpus else None for key in idle]
    numbers = [str(status.smi_index) for status in statuses if not status.slice_ids]
    if given == numbers and len(set(numbers)) == len(numbers):
        return numbers
    return [name for each, own in zip(statuses, given, strict=True) if (name := each.uuid or own)]


def why_none_is_idle(host: HostAssignment) -> str:
    problems = [found.problem for found in host.discoveries.values() if found.problem]
    return f"no idle GPU on {host.host}: {'; '.join(_describe_obstacles(host) or problems[:1])}"


def why_too_few_are_idle(host: HostAssignment) -> str:
    ranks, others = len(host.claimed) + len(host.unassigned), _describe_obstacles(host)
    idle = sum(obstacle(host, key) is None for key in host.gpus)
    remedies = ["start fewer ranks"] if idle else []
    if host.ranks_worth_waiting():
        remedies.append("--wait longer")
    if host.gpus.keys() - host.failures.keys():
        remedies.append("use --gpus most-free")
    return (
        f"--gpus idle needs {ranks} idle {plural(ranks, 'GPU')} on {host.host}, one for each "
        f"rank, but {idle} of {len(host.gpus)} {'is' if idle == 1 else 'are'} idle"
        f"{''.join(f'; {text}' for text in others)}; "
        f"{', or '.join(remedies) or 'use another host, or --device cpu'}"
    )


def obstacle(host: HostAssignment, identity: str) -> str | None:
    """Why the idle policy would pass a GPU over."""
    status, failure = host.statuses[identity], host.failures.get(identity)
    if not status.is_idle:
        return _activity(status)
    if host.holders(identity):
        return None
    return failure.reason if failure else SEEMS_TAKEN.reason if status.seems_taken else None


def _activity(status: GpuStatus) -> str:
    """Its load and memory use, as words to follow its name."""
    load = "unknown" if status.utilisation is None else f"{status.utilisation}%"
    used = "an unknown share" if status.used_share is None else f"{status.used_share:.1%}"
    text = f"has {load} utilisation and {used} of its memory in use"
    if status.used_includes_reserve and (status.used_share or 0) >= IDLE_MEMORY_SHARE:
        text += " (with the driver's reserve)"
    if status.processes:
        text += f", by {status.processes} {'processes' if status.processes > 1 else 'process'}"
    return text


def _usable(host: HostAssignment) -> list[str]:
    """The GPUs that CUDA shows, or without CuPy NVML's, unless CUDA_VISIBLE_DEVICES is set."""
    if host.gpus or any(each.visible_devices is not None for each in host.discoveries.values()):
        return list(host.gpus)
    return list(host.statuses)


def _describe_obstacles(host: HostAssignment) -> list[str]:
    names = {key: f"{gpu.index} ({gpu.pci_id})" for key, gpu in host.gpus.items()}
    obstacles = {key: obstacle(host, key) for key in _usable(host)}
    texts = [f"GPU {names.get(key, key)} {text}" for key, text in obstacles.items() if text]
    return [*texts[:_MAX_LISTED], "..."] if len(texts) > _MAX_LISTED else texts
