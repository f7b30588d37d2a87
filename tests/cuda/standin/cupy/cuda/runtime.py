import types as _types

import simulated as _machine

cudaDevAttrMultiProcessorCount = 16
cudaDevAttrMaxThreadsPerMultiProcessor = 39
cudaDevAttrMaxSharedMemoryPerMultiprocessor = 81
cudaDevAttrMaxSharedMemoryPerBlockOptin = 97
memoryTypeHost = 1


class CUDARuntimeError(RuntimeError):
    pass


def getDeviceCount():
    if not _machine.cards():
        raise CUDARuntimeError(100)
    return len(_machine.cards())


def runtimeGetVersion():
    return 13000


def getDeviceProperties(device):
    card = _machine.cards()[device]
    major, minor = divmod(card["capability"], 10)
    return {"name": card["name"].encode(), "major": major, "minor": minor}


def pointerGetAttributes(ptr):
    return _types.SimpleNamespace(type=memoryTypeHost * _machine.is_pinned(ptr))


def deviceGetPCIBusId(device):
    return _machine.cards()[device]["pci_id"]


def deviceGetAttribute(attrib, device):
    card = _machine.cards()[device]
    return {
        cudaDevAttrMultiProcessorCount: card["multiprocessors"],
        cudaDevAttrMaxThreadsPerMultiProcessor: 2048,
        cudaDevAttrMaxSharedMemoryPerMultiprocessor: card["shared_per_block"] + 1024,
        cudaDevAttrMaxSharedMemoryPerBlockOptin: card["shared_per_block"],
    }[attrib]
