"""Put a network on a GPU or the CPU, and prove the device before anyone uses it."""

from dataclasses import dataclass

from mpiinfer.devices.cards import Card, Survey, choose, claim, survey
from mpiinfer.engines.backend import Backend
from mpiinfer.engines.cpu import CpuBackend
from mpiinfer.engines.probe import probe
from mpiinfer.errors import DeviceError, describe
from mpiinfer.network import Network
from mpiinfer.stopwatch import Stopwatch


@dataclass(frozen=True)
class Placement:
    backend: Backend
    survey: Survey | None  # None if no GPU was looked for
    card: Card | None = None
    fallback_reason: str | None = None


def place(
    network: Network, device: str, threads: int, local_rank: int, clock: Stopwatch
) -> Placement:
    found, reason = None, None
    if device != "cpu":
        found = survey()
        reason = found.problem
        if found.cards:
            card = choose(found.cards, local_rank)
            try:
                return Placement(_start_card(network, card, clock), found, card)
            except DeviceError as error:
                reason = str(error)
            except Exception as error:  # CuPy's errors have no base class of their own
                reason = f"{card} failed: {describe(error)}"
        if device == "gpu":
            raise DeviceError(f"no usable GPU: {reason}. Device 'auto' or 'cpu' runs without one")
    backend = CpuBackend(network, threads)
    with clock.phase("warmup"):
        probe(backend)
    return Placement(backend, found, fallback_reason=reason)


def _start_card(network: Network, card: Card, clock: Stopwatch) -> Backend:
    from mpiinfer.engines.cuda.backend import CudaBackend

    claim(card)  # here, so that opening the context does not count as compiling
    with clock.phase("compile"):
        backend = CudaBackend(network, card)
    with clock.phase("warmup"):
        probe(backend)
    return backend
