"""Find the GPUs that CUDA shows this process, or say why there are none, and claim one.

Only claiming opens a context.
"""

import ctypes
import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from mpiinfer.devices import kernel_cache
from mpiinfer.devices.telemetry import (
    GpuStatus,
    Telemetry,
    cuda_version,
    read_telemetry,
    standard_pci_id,
)
from mpiinfer.errors import describe

NO_SIGN_OF_A_GPU = "no NVIDIA driver is installed"  # stored records hold these words
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_DRIVER_TOO_OLD, _DEVICE_UNAVAILABLE, _NO_DEVICE = 35, 46, 100  # CUDA's error numbers


@dataclass(frozen=True)
class Gpu:
    """A GPU that CUDA shows this process."""

    index: int  # CUDA's, among the visible GPUs
    name: str
    pci_id: str
    multiprocessors: int
    threads_per_multiprocessor: int
    shared_per_block: int
    shared_per_multiprocessor: int
    capability: int  # 90 for 9.0
    slice_id: str | None = None
    visible_as: str = ""  # its entry in CUDA_VISIBLE_DEVICES, or its index if that is not set
    fp64_slowdown: int = 2  # how many times slower than in fp32 it multiplies

    @property
    def identity(self) -> str:
        """The same in every process of a host, and equal to its `GpuStatus`'s."""
        return self.slice_id or self.pci_id

    def __str__(self) -> str:
        return f"GPU {self.index} ({self.name})"


@dataclass(frozen=True)
class Discovery:
    """What one process found."""

    detected: int = 0  # on the host, whether or not this process may use them
    gpus: tuple[Gpu, ...] = ()
    problem: str | None = None  # why there are no GPUs
    versions: dict[str, str] = field(default_factory=dict)
    statuses: dict[str, GpuStatus] = field(default_factory=dict)  # by identity; each GPU has one
    telemetry_problem: str | None = None
    visible_devices: str | None = None


@dataclass(frozen=True)
class ClaimFailure:
    reason: str
    is_taken: bool = False  # and so may come free


def claim(gpu: Gpu) -> None:
    """Open a context on it, and make it this thread's current device."""
    import cupy

    # Not `with Device(...)`: leaving that block would open a context on GPU 0 as well.
    cupy.cuda.Device(gpu.index).use()


def try_claim(gpu: Gpu) -> ClaimFailure | None:
    try:
        claim(gpu)
    except Exception as error:  # CuPy's errors have no base class of their own
        if getattr(error, "status", None) == _DEVICE_UNAVAILABLE:
            return ClaimFailure("is taken by another process", is_taken=True)
        return ClaimFailure(f"failed: {describe(error)}")
    return None


def discover_gpus() -> Discovery:
    telemetry, visible = read_telemetry(), os.environ.get("CUDA_VISIBLE_DEVICES")
    # CuPy takes most of a second to import, so look for a driver first.
    if telemetry.problem and not _has_cuda_driver():
        return Discovery(problem=_why_no_driver(telemetry.problem), visible_devices=visible)
    versions = dict(telemetry.versions)
    gpus: list[Gpu] = []
    try:
        cupy = kernel_cache.import_cupy()
        runtime = cupy.cuda.runtime
        versions["CuPy"] = cupy.__version__
        versions["NVRTC"] = _nvrtc_version()
        for index in range(runtime.getDeviceCount()):
            gpus.append(_describe_gpu(index, visible, telemetry.statuses, gpus))
        versions["CUDA"] = cuda_version(runtime.runtimeGetVersion())
        problem = None if gpus else _why_none_is_visible()
    except Exception as error:
        gpus, problem = [], _why_no_cuda(error, telemetry)

    # A reading with no PCI id may be of one of the GPUs, and must not be listed beside it.
    statuses = {
        status.identity: status for status in telemetry.statuses if status.pci_id or not gpus
    }
    for gpu in gpus:
        unread = GpuStatus(
            pci_id=gpu.pci_id,
            uuid=gpu.visible_as if gpu.visible_as.startswith("MIG-") else None,
            slice_ids=(gpu.slice_id,) if gpu.slice_id else (),
        )
        status = statuses.get(gpu.identity, unread)
        statuses[gpu.identity] = replace(status, name=gpu.name, capability=gpu.capability)
    detected = max(len(telemetry.statuses), len(gpus))
    return Discovery(detected, tuple(gpus), problem, versions, statuses, telemetry.problem, visible)


def _has_cuda_driver() -> bool:
    """Look for CUDA itself, since some containers have it without NVML."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _nvrtc_version() -> str:
    """The version of the compiler that CuPy found, which need not be that of its CUDA."""
    import cupy

    try:
        return ".".join(map(str, cupy.cuda.nvrtc.getVersion()))
    except Exception:  # the GPUs are still to be listed, and compiling will give the cause
        return "missing"


def _describe_gpu(
    index: int, visible: str | None, statuses: tuple[GpuStatus, ...], earlier: list[Gpu]
) -> Gpu:
    import cupy

    runtime = cupy.cuda.runtime

    def attribute(which: int) -> int:
        return int(runtime.deviceGetAttribute(which, index))

    properties = runtime.getDeviceProperties(index)
    entries = visible.split(",") if visible else []
    gpu = Gpu(
        index=index,
        name=properties["name"].decode(errors="replace"),
        pci_id=standard_pci_id(runtime.deviceGetPCIBusId(index)),
        multiprocessors=attribute(runtime.cudaDevAttrMultiProcessorCount),
        threads_per_multiprocessor=attribute(runtime.cudaDevAttrMaxThreadsPerMultiProcessor),
        shared_per_block=attribute(runtime.cudaDevAttrMaxSharedMemoryPerBlockOptin),
        shared_per_multiprocessor=attribute(runtime.cudaDevAttrMaxSharedMemoryPerMultiprocessor),
        capability=10 * properties["major"] + properties["minor"],
        visible_as=entries[index].strip() if index < len(entries) else str(index),
        fp64_slowdown=attribute(runtime.cudaDevAttrSingleToDoublePrecisionPerfRatio),
    )
    slices = [status for status in statuses if status.slice_ids and status.pci_id == gpu.pci_id]
    if known := _find_slice(slices, gpu.visible_as, properties.get("uuid", b"")):
        return replace(gpu, slice_id=known.identity)
    if gpu.visible_as.startswith("MIG-"):
        return replace(gpu, slice_id=gpu.visible_as)
    if slices or any(other.pci_id == gpu.pci_id for other in earlier):
        return replace(gpu, slice_id=f"{gpu.pci_id} slice {index}")
    return gpu


def _find_slice(slices: list[GpuStatus], entry: str, cuda_uuid: bytes) -> GpuStatus | None:
    # CuPy reads the UUID as a C string, so it may come cut short or run long.
    digits = f"MIG{cuda_uuid[:16].hex()}"
    clues = (
        [status for status in slices if entry in status.slice_ids],
        [
            status
            for status in slices
            if entry.startswith("MIG-") and status.identity.startswith(entry)
        ],
        [status for status in slices if status.identity.replace("-", "").startswith(digits)],
        slices,
    )
    return next((matches[0] for matches in clues if len(matches) == 1), None)


def _why_no_driver(nvml_problem: str) -> str:
    if "Library Not Found" not in nvml_problem:
        return f"NVIDIA's driver does not start ({nvml_problem}); see what nvidia-smi says"
    if count := _gpus_on_the_bus():
        return (
            f"no NVIDIA driver is installed, though the PCI bus has {count} of NVIDIA's GPUs; "
            "install the driver, or give this container the GPUs"
        )
    return NO_SIGN_OF_A_GPU


def _why_no_cuda(error: Exception, telemetry: Telemetry) -> str:
    status, extra = getattr(error, "status", None), _cupy_extra(telemetry)
    if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
        return f"CuPy is not installed; install {extra}"
    if status == _NO_DEVICE:
        return _why_none_is_visible()
    if status == _DRIVER_TOO_OLD:
        return (
            "the driver is too old for CuPy's CUDA, or its libcuda.so.1 is missing; "
            f"update the driver, or check that CuPy came from {extra}"
        )
    return (
        f"CUDA cannot start ({describe(error)}); "
        "check CUDA_VISIBLE_DEVICES, and that CuPy suits the driver"
    )


def _why_none_is_visible() -> str:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return "CUDA lists no GPU, and CUDA_VISIBLE_DEVICES is not set; ask the scheduler for one"
    return f"CUDA_VISIBLE_DEVICES is {visible[:200]!r}, which shows no GPU; correct or unset it"


def _cupy_extra(telemetry: Telemetry) -> str:
    """The extra to install. CUDA 13 needs driver 580 and compute capability 7.5."""
    driver = telemetry.versions.get("driver", "").split(".")[0]
    if not driver.isdecimal():
        return "mpiinfer's cuda12 or cuda13 extra"
    is_old = int(driver) < 580 or any((gpu.capability or 75) < 75 for gpu in telemetry.statuses)
    major = 12 if is_old else 13
    return f'mpiinfer\'s cuda{major} extra (pip install "cupy-cuda{major}x[ctk]")'


def _gpus_on_the_bus() -> int:
    count = 0
    for device in _PCI_DEVICES.glob("*"):
        with suppress(OSError):
            if (device / "vendor").read_text().startswith(_NVIDIA):
                count += (device / "class").read_text().startswith(_DISPLAY_CLASS)
    return count
