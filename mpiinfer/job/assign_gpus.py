"""Give each rank its GPU. The root decides for every host, and the ranks claim when told."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from mpiinfer.backends import no_usable_gpu
from mpiinfer.config import RETRY_SECONDS, JobConfig, Policy
from mpiinfer.devices.assignment import Binding, HostAssignment, why_too_few_are_idle
from mpiinfer.devices.discovery import Discovery, discover_gpus, try_claim
from mpiinfer.errors import DeviceError
from mpiinfer.mpi.world import Machine, World
from mpiinfer.support.console import say
from mpiinfer.support.timing import Stopwatch

_LONG_WAIT_SECONDS = 10.0


def assign_gpus(
    config: JobConfig, world: World, clock: Stopwatch
) -> tuple[Binding, list[HostAssignment]]:
    """Return this rank's binding and, on the root, every host's assignment."""
    with clock.phase("setup"):
        found = None if config.device == "cpu" else discover_gpus()
    if found and found.problem and config.device == "gpu":
        raise no_usable_gpu(found.problem)

    def run_here(call: Callable[[], Any]) -> Any:
        with clock.phase("setup"):
            return call()

    def run_on_ranks(calls: dict[int, Callable[[], Any]]) -> dict[int, Any]:
        """From the root: have each of these ranks make its call, and return what each gave."""
        for rank in calls.keys() - {world.rank}:
            world.send(calls[rank], rank)
        return {
            rank: run_here(call) if rank == world.rank else world.receive(rank)
            for rank, call in sorted(calls.items())
        }

    with clock.phase("wait"):
        hosts = gather_hosts(world, config.gpus, found)
        devices = world.gather(config.device)
        if not world.is_root:
            while not isinstance(call := world.receive(0), Binding):
                world.send(run_here(call))
            return call, []
        _assign(hosts, devices, config.wait, run_on_ranks, world)
        bindings = dict(pair for host in hosts for pair in host.bindings().items())
        for rank in range(1, world.size):
            world.send(bindings[rank], rank)
    return bindings[world.rank], hosts


def gather_hosts(world: World, policy: Policy, found: Discovery | None) -> list[HostAssignment]:
    """On the root, an assignment for each host, with no GPU claimed yet."""
    hosts: defaultdict[Machine, dict[int, Discovery | None]] = defaultdict(dict)
    for rank, (machine, theirs) in enumerate(world.gather((world.machine, found))):
        hosts[machine][rank] = theirs
    namesakes = Counter(machine.name for machine in hosts)  # cloned machines may have one name
    return [
        HostAssignment(f"{name}#{first}" if namesakes[name] > 1 else name, policy, discoveries)
        for (name, first), discoveries in hosts.items()
    ]


def _assign(
    hosts: list[HostAssignment],
    devices: list[str],
    timeout: float,
    run_on_ranks: Callable[[dict[int, Callable[[], Any]]], dict[int, Any]],
    world: World,
) -> None:
    def claim_what_is_free() -> list[HostAssignment]:
        """Returns the hosts on which waiting could still get a rank its GPU."""
        while claims := [(host, *pair) for host in hosts for pair in host.next_claims().items()]:
            failures = run_on_ranks({rank: partial(try_claim, gpu) for _, rank, gpu in claims})
            for host, rank, gpu in claims:
                host.record_claim(rank, gpu, failures[rank])
        waiting = {host: host.ranks_worth_waiting() for host in hosts}
        for host in hosts:  # no wait for a job that is lost already
            _require_gpus(host, [r for r in host.unassigned if r not in waiting[host]], devices)
        return [host for host in hosts if waiting[host]]

    waiting = claim_what_is_free()
    deadline = time.monotonic() + timeout
    if waiting and timeout > _LONG_WAIT_SECONDS:
        say(f"waiting up to {timeout:,.0f} s for a GPU on {waiting[0].host}")
    while waiting and (left := deadline - time.monotonic()) > 0:
        world.sleep(min(RETRY_SECONDS, left))
        found = run_on_ranks({rank: discover_gpus for host in waiting for rank in host.unassigned})
        for host in waiting:
            host.refresh({rank: found[rank] for rank in host.unassigned})
        waiting = claim_what_is_free()
    for host in waiting:
        _require_gpus(host, host.unassigned, devices)


def _require_gpus(host: HostAssignment, without: list[int], devices: list[str]) -> None:
    if without and host.lacks_idle_gpus:
        raise DeviceError(why_too_few_are_idle(host))
    for rank in without:
        if devices[rank] == "gpu":
            raise no_usable_gpu(f"for rank {rank} on {host.host}, {host.bindings()[rank].reason}")
