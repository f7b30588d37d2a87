"""A stand-in for NVML. A handle is a card of `hardware`."""

import functools as _functools
from types import SimpleNamespace as _Struct

import hardware as _hardware

nvmlMemory_v2 = 0x02000028


class NVMLError(Exception):
    pass


class NVMLLibraryMismatchError(Exception):
    """As in the real one, it is no NVMLError."""


def _fail_if_told(name):
    if text := _hardware.settings()["nvml_errors"].get(name):
        raise (NVMLLibraryMismatchError if text == "Old Driver" else NVMLError)(text)


def _query(function):
    @_functools.wraps(function)
    def fallible(*arguments):
        _fail_if_told(function.__name__)
        return function(*arguments)

    return fallible


@_query
def nvmlInit():
    pass


@_query
def nvmlShutdown():
    pass


@_query
def nvmlSystemGetDriverVersion():
    return _hardware.settings()["driver"]


@_query
def nvmlSystemGetCudaDriverVersion():
    return 13010


@_query
def nvmlDeviceGetCount():
    return len(_hardware.physical_cards())


@_query
def nvmlDeviceGetHandleByIndex(index):
    return _hardware.physical_cards()[index]


@_query
def nvmlDeviceGetName(handle):
    return handle["name"]


@_query
def nvmlDeviceGetUUID(handle):
    return handle["uuid"]


@_query
def nvmlDeviceGetPciInfo(handle):
    return _Struct(busId=f"0000{handle['pci_id'].upper()}")


@_query
def nvmlDeviceGetCudaComputeCapability(handle):
    return divmod(handle["capability"], 10)


@_query
def nvmlDeviceGetComputeMode(handle):
    return {"default": 0, "prohibited": 2, "exclusive": 3}[handle["mode"]]


@_query
def nvmlDeviceGetMemoryInfo(handle, version=None):
    total, used, reserved = (handle[name] for name in ("memory", "used", "reserved"))
    if version:
        _fail_if_told("v2")
    return _Struct(total=total, free=total - used - reserved, used=used + reserved * (not version))


@_query
def nvmlDeviceGetUtilizationRates(handle):
    if handle["slices"] or "instance" in handle:
        raise NVMLError("Not Supported")
    return _Struct(gpu=handle["utilisation"])


@_query
def nvmlDeviceGetComputeRunningProcesses(handle):
    return [_Struct()] * handle["processes"]


@_query
def nvmlDeviceGetMigMode(device):
    return [int(bool(device["slices"]))] * 2


@_query
def nvmlDeviceGetMaxMigDeviceCount(device):
    return 7


@_query
def nvmlDeviceGetMigDeviceHandleByIndex(device, index):
    if index >= device["slices"]:
        raise NVMLError("Not Found")
    return _hardware.slices_of(device)[index]


@_query
def nvmlDeviceGetGpuInstanceId(device):
    return device["instance"]


@_query
def nvmlDeviceGetComputeInstanceId(device):
    return 0
