import types as _types

import hardware as _hardware
import simulated as _machine

cudaDevAttrMultiProcessorCount = 16
cudaDevAttrMaxThreadsPerMultiProcessor = 39
cudaDevAttrMaxSharedMemoryPerMultiprocessor = 81
cudaDevAttrSingleToDoublePrecisionPerfRatio = 87
cudaDevAttrMaxSharedMemoryPerBlockOptin = 97
memoryTypeHost = 1
CUDA_R_32F, CUDA_R_64F, CUDA_R_16F, CUDA_R_16BF = 0, 1, 2, 14


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"cudaError {status}")
        self.status = status


def getDeviceCount():
    if status := _hardware.settings()["cuda_error"]:
        raise CUDARuntimeError(status)
    if not _hardware.cards():
        raise CUDARuntimeError(100)
    return len(_hardware.cards())


def runtimeGetVersion():
    return 13000


def getDeviceProperties(device):
    card = _hardware.cards()[device]
    major, minor = divmod(card["capability"], 10)
    uuid = bytes.fromhex(card["uuid"][4:].replace("-", "")).partition(b"\0")[0]  # as a C string
    return {"name": card["name"].encode(), "major": major, "minor": minor, "uuid": uuid}


def pointerGetAttributes(ptr):
    return _types.SimpleNamespace(type=memoryTypeHost * _machine.is_pinned(ptr))


def deviceGetPCIBusId(device):
    return _hardware.cards()[device]["pci_id"]


def deviceGetAttribute(attrib, device):
    card = _hardware.cards()[device]
    return {
        cudaDevAttrMultiProcessorCount: card["multiprocessors"],
        cudaDevAttrMaxThreadsPerMultiProcessor: 2048,
        cudaDevAttrSingleToDoublePrecisionPerfRatio: card["fp64_slowdown"],
        cudaDevAttrMaxSharedMemoryPerMultiprocessor: card["shared_per_block"] + 1024,
        cudaDevAttrMaxSharedMemoryPerBlockOptin: card["shared_per_block"],
    }[attrib]
