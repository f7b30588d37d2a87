"""Give each rank its card. The root decides for every host, and the ranks claim when told."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from mpiinfer.devices.cards import Survey, survey, try_claim
from mpiinfer.devices.idle import why_too_few_are_idle
from mpiinfer.devices.seating import Binding, Policy, Seating
from mpiinfer.engines.placement import no_usable_gpu
from mpiinfer.errors import DeviceError, Say
from mpiinfer.job.options import RETRY_SECONDS, Options
from mpiinfer.job.world import Node, World
from mpiinfer.stopwatch import Stopwatch

_LONG_WAIT_SECONDS = 10.0


def bind(
    options: Options, world: World, clock: Stopwatch, say: Say
) -> tuple[Binding, list[Seating]]:
    """This rank's binding and, on the root, every host's seating."""
    with clock.phase("setup"):
        found = None if options.device == "cpu" else survey()
    if found and found.problem and options.device == "gpu":
        raise no_usable_gpu(found.problem)

    def obey(order: Callable[[], Any]) -> Any:
        with clock.phase("setup"):
            return order()

    def ask(orders: dict[int, Callable[[], Any]]) -> dict[int, Any]:
        for rank in orders.keys() - {world.rank}:
            world.send(orders[rank], rank)
        return {
            rank: obey(order) if rank == world.rank else world.receive(rank)
            for rank, order in sorted(orders.items())
        }

    with clock.phase("wait"):
        seatings = gather_seatings(world, options.gpus, found)
        devices = world.gather(options.device)
        if not world.is_root:
            while not isinstance(order := world.receive(0), Binding):
                world.send(obey(order))
            return order, []
        _seat(seatings, devices, options.wait, ask, world, say)
        bindings = dict(pair for seating in seatings for pair in seating.bindings().items())
        for rank in range(1, world.size):
            world.send(bindings[rank], rank)
    return bindings[world.rank], seatings


def gather_seatings(world: World, policy: Policy, found: Survey | None) -> list[Seating]:
    """One for each host, on the root."""
    hosts: defaultdict[Node, dict[int, Survey | None]] = defaultdict(dict)
    for rank, (node, theirs) in enumerate(world.gather((world.node, found))):
        hosts[node][rank] = theirs
    namesakes = Counter(node.name for node in hosts)  # cloned machines may have one name
    return [
        Seating(node.name + f"#{node.first_rank}" * (namesakes[node.name] > 1), policy, surveys)
        for node, surveys in hosts.items()
    ]


def _seat(
    seatings: list[Seating],
    devices: list[str],
    patience: float,
    ask: Callable[[dict[int, Callable[[], Any]]], dict[int, Any]],
    world: World,
    say: Say,
) -> None:
    def claim_what_is_free() -> list[Seating]:
        while claims := [(host, *pair) for host in seatings for pair in host.next_claims().items()]:
            refusals = ask({rank: partial(try_claim, card) for _, rank, card in claims})
            for host, rank, card in claims:
                host.note(rank, card, refusals[rank])
        hopeful = {host: host.hopeful() for host in seatings}
        for host in seatings:  # no wait for a job that is lost already
            _require_cards(host, [r for r in host.unseated if r not in hopeful[host]], devices)
        return [host for host in seatings if hopeful[host]]

    waiting = claim_what_is_free()
    deadline = time.monotonic() + patience
    if waiting and patience > _LONG_WAIT_SECONDS:
        say(f"waiting up to {patience:,.0f} s for a GPU on {waiting[0].host}")
    while waiting and (left := deadline - time.monotonic()) > 0:
        world.sleep(min(RETRY_SECONDS, left))
        surveys = ask({rank: survey for host in waiting for rank in host.unseated})
        for host in waiting:
            host.look_again({rank: surveys[rank] for rank in host.unseated})
        waiting = claim_what_is_free()
    for host in waiting:
        _require_cards(host, host.unseated, devices)


def _require_cards(host: Seating, without: list[int], devices: list[str]) -> None:
    if without and host.lacks_idle_cards:
        raise DeviceError(why_too_few_are_idle(host))
    for rank in without:
        if devices[rank] == "gpu":
            raise no_usable_gpu(f"for rank {rank} on {host.host}, {host.bindings()[rank].reason}")
