"""What NVML says of a host's GPUs. It opens no context, and any of its queries may fail."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

IDLE_MEMORY_SHARE = 0.05
_COMPUTE_MODES = {0: "default", 1: "exclusive", 2: "prohibited", 3: "exclusive"}


@dataclass(frozen=True)
class GpuStatus:
    """NVML's readings of a GPU or a MIG slice, which CUDA may not show. None is unknown."""

    smi_index: int | None = None
    name: str | None = None
    pci_id: str | None = None
    uuid: str | None = None
    slice_ids: tuple[str, ...] = ()  # the names that CUDA_VISIBLE_DEVICES may give a slice
    capability: int | None = None  # 90 for 9.0
    total_bytes: int | None = None
    free_bytes: int | None = None
    used_bytes: int | None = None
    used_includes_reserve: bool = False
    utilisation: int | None = None
    compute_mode: str | None = None
    processes: int | None = None

    @property
    def identity(self) -> str:
        """A name that is unique on the host. MIG slices share their GPU's PCI id."""
        return self.slice_ids[0] if self.slice_ids else self.pci_id or f"#{self.smi_index}"

    @property
    def free_share(self) -> float | None:
        return _share(self.free_bytes, self.total_bytes)

    @property
    def used_share(self) -> float | None:
        return _share(self.used_bytes, self.total_bytes)

    @property
    def is_idle(self) -> bool | None:
        if self.utilisation or (self.used_share or 0) >= IDLE_MEMORY_SHARE:
            return False
        return None if self.utilisation is None or self.used_share is None else True

    @property
    def seems_taken(self) -> bool:
        """A guess, until a claim is tried: an MPS server is one process, yet lets others in."""
        return self.compute_mode == "exclusive" and bool(self.processes)

    def without_work(self) -> "GpuStatus":
        """These readings as they would be if all programs ended. What is unknown stays so."""
        used, load = self.used_bytes and 0, self.utilisation and 0
        return replace(self, used_bytes=used, utilisation=load, processes=0)


@dataclass(frozen=True)
class Telemetry:
    statuses: tuple[GpuStatus, ...] = ()
    versions: dict[str, str] = field(default_factory=dict)
    problem: str | None = None  # why NVML did not start


def read_telemetry() -> Telemetry:
    import pynvml

    try:
        pynvml.nvmlInit()
    except Exception as error:
        return Telemetry(problem=str(error))
    try:
        cuda = _ask(pynvml.nvmlSystemGetCudaDriverVersion)
        versions = {
            "driver": _ask(pynvml.nvmlSystemGetDriverVersion) or "unknown",
            "driver's CUDA": cuda_version(cuda) if cuda else "unknown",
        }
        indices = range(_ask(pynvml.nvmlDeviceGetCount) or 0)
        return Telemetry(tuple(gpu for index in indices for gpu in _read_gpu(index)), versions)
    finally:
        _ask(pynvml.nvmlShutdown)


def cuda_version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def standard_pci_id(text: str) -> str:
    """NVML writes the domain with eight digits, and CUDA with four."""
    domain, rest = text.upper().split(":", 1)
    return f"{domain.lstrip('0'):0>4}:{rest}"


def _read_gpu(index: int) -> list[GpuStatus]:
    """The GPU, or its slices if it is cut up."""
    import pynvml

    handle = _ask(pynvml.nvmlDeviceGetHandleByIndex, index)
    if handle is None:
        return [GpuStatus(index)]
    capability = _ask(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    whole = GpuStatus(
        smi_index=index,
        pci_id=_ask(lambda: standard_pci_id(pynvml.nvmlDeviceGetPciInfo(handle).busId)),
        capability=capability and 10 * capability[0] + capability[1],
        compute_mode=_COMPUTE_MODES.get(_ask(pynvml.nvmlDeviceGetComputeMode, handle)),
    )
    status, slices = _with_readings(whole, handle), []
    is_cut, _pending = _ask(pynvml.nvmlDeviceGetMigMode, handle) or (False, False)
    for place in range((is_cut and _ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle)) or 0):
        part = _ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, place)
        if part is not None:
            gpu = _with_readings(whole, part)
            instance = _ask(pynvml.nvmlDeviceGetGpuInstanceId, part)
            unit = _ask(pynvml.nvmlDeviceGetComputeInstanceId, part)
            names = (
                gpu.uuid or f"{status.identity}/{place}",
                f"MIG-{status.uuid}/{instance}/{unit}",
            )
            slices.append(replace(gpu, slice_ids=names))
    return slices or [status]


def _with_readings(gpu: GpuStatus, handle: Any) -> GpuStatus:
    import pynvml

    # The older query counts the driver's reserve as used: 0.9 GB on an idle A100.
    without_reserve = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    memory = without_reserve or _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    rates = _ask(pynvml.nvmlDeviceGetUtilizationRates, handle)
    processes = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    return replace(
        gpu,
        name=_ask(pynvml.nvmlDeviceGetName, handle),
        uuid=_ask(pynvml.nvmlDeviceGetUUID, handle),
        total_bytes=memory and memory.total,
        free_bytes=memory and memory.free,
        used_bytes=memory and memory.used,
        used_includes_reserve=memory is not without_reserve,
        utilisation=rates and rates.gpu,
        processes=None if processes is None else len(processes),
    )


def _ask(query: Callable[..., Any], *arguments: object) -> Any:
    try:
        return query(*arguments)
    except Exception:  # not only NVMLError: an old driver lacks functions, and WSL's garbles names
        return None


def _share(part: int | None, whole: int | None) -> float | None:
    return part / whole if part is not None and whole else None
