"""Give each rank its card. The root decides for every host, and the ranks claim when told."""

import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from mpiinfer.devices.cards import Survey, survey, try_claim
from mpiinfer.devices.idle import why_too_few_are_idle
from mpiinfer.devices.seating import Binding, Policy, Seating
from mpiinfer.engines.placement import no_usable_gpu
from mpiinfer.errors import DeviceError
from mpiinfer.job.options import RETRY_SECONDS, Options
from mpiinfer.job.world import World
from mpiinfer.stopwatch import Stopwatch

_LONG_WAIT_SECONDS = 10.0


def bind(
    options: Options, world: World, clock: Stopwatch, say: Callable[[str], None]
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
        if not world.is_root:
            while not isinstance(order := world.receive(0), Binding):
                world.send(obey(order))
            return order, []
        _seat(seatings, options.wait, ask, world, say)
        for seating in seatings:
            if seating.lacks_idle_cards:
                raise DeviceError(why_too_few_are_idle(seating))
        bindings = {rank: seating.binding(rank) for seating in seatings for rank in seating.ranks}
        for rank in range(1, world.size):
            world.send(bindings[rank], rank)
    return bindings[world.rank], seatings


def gather_seatings(world: World, policy: Policy, found: Survey | None) -> list[Seating]:
    """One for each host, on the root."""
    hosts: defaultdict[str, dict[int, Survey | None]] = defaultdict(dict)
    for rank, (node, theirs) in enumerate(world.gather((world.node, found))):
        hosts[node][rank] = theirs
    return [Seating(node, policy, surveys) for node, surveys in hosts.items()]


def _seat(
    seatings: list[Seating],
    patience: float,
    ask: Callable[[dict[int, Callable[[], Any]]], dict[int, Any]],
    world: World,
    say: Callable[[str], None],
) -> None:
    def claim_what_is_free() -> list[Seating]:
        while claims := [(host, *pair) for host in seatings for pair in host.next_claims().items()]:
            refusals = ask({rank: partial(try_claim, card) for _, rank, card in claims})
            for host, rank, card in claims:
                host.note(rank, card, refusals[rank])
        return [host for host in seatings if host.may_gain_by_waiting]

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
