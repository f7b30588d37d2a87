"""Survey the GPUs, choose one, and claim it. Only claiming opens a CUDA context."""

import ctypes
from dataclasses import dataclass, field

from mpiinfer.errors import describe


@dataclass(frozen=True)
class Card:
    index: int  # CUDA's, among the visible cards
    name: str
    pci_id: str
    multiprocessors: int
    threads_per_multiprocessor: int
    shared_per_block: int
    shared_per_multiprocessor: int
    capability: int  # 90 for 9.0

    def __str__(self) -> str:
        return f"GPU {self.index} ({self.name})"


@dataclass(frozen=True)
class Survey:
    detected: int = 0  # on the host, whether or not this process may use them
    cards: tuple[Card, ...] = ()
    problem: str | None = None  # why there are no cards
    versions: dict[str, str] = field(default_factory=dict)


def choose(cards: tuple[Card, ...], local_rank: int) -> Card:
    return cards[local_rank % len(cards)]


def claim(card: Card) -> None:
    import cupy

    # Not `with Device(...)`: leaving that block would open a context on card 0 as well.
    cupy.cuda.Device(card.index).use()


def survey() -> Survey:
    detected, versions = _ask_nvml()
    # CuPy takes most of a second to import, so look for a driver first.
    if not versions and not _has_cuda_driver():
        return Survey(problem="no NVIDIA driver is installed")
    try:
        import cupy

        runtime = cupy.cuda.runtime
        cards = tuple(_describe_card(index) for index in range(runtime.getDeviceCount()))
        cuda = runtime.runtimeGetVersion()
        versions |= {"CuPy": cupy.__version__, "CUDA": f"{cuda // 1000}.{cuda % 1000 // 10}"}
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            problem = "CuPy is not installed; install mpiinfer's cuda12 or cuda13 extra"
        elif isinstance(error, OSError):  # importing CuPy creates its cache folder
            problem = (
                f"CuPy cannot start ({describe(error)}); set CUPY_CACHE_DIR to a writable folder"
            )
        else:
            problem = (
                f"CUDA cannot start ({describe(error)}); "
                "check CUDA_VISIBLE_DEVICES, and that CuPy suits the driver"
            )
        return Survey(detected, problem=problem, versions=versions)
    no_cards = None if cards else "CUDA lists no GPU; check CUDA_VISIBLE_DEVICES"
    return Survey(max(detected, len(cards)), cards, no_cards, versions)


def _ask_nvml() -> tuple[int, dict[str, str]]:
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            return pynvml.nvmlDeviceGetCount(), {"driver": pynvml.nvmlSystemGetDriverVersion()}
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return 0, {}


def _has_cuda_driver() -> bool:
    """Some containers are given CUDA without NVML."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _describe_card(index: int) -> Card:
    import cupy

    runtime = cupy.cuda.runtime

    def attribute(which: int) -> int:
        return int(runtime.deviceGetAttribute(which, index))

    properties = runtime.getDeviceProperties(index)
    return Card(
        index=index,
        name=properties["name"].decode(errors="replace"),
        pci_id=runtime.deviceGetPCIBusId(index),
        multiprocessors=attribute(runtime.cudaDevAttrMultiProcessorCount),
        threads_per_multiprocessor=attribute(runtime.cudaDevAttrMaxThreadsPerMultiProcessor),
        shared_per_block=attribute(runtime.cudaDevAttrMaxSharedMemoryPerBlockOptin),
        shared_per_multiprocessor=attribute(runtime.cudaDevAttrMaxSharedMemoryPerMultiprocessor),
        capability=10 * properties["major"] + properties["minor"],
    )
