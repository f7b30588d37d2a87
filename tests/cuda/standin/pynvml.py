"""A stand-in for NVML."""

import simulated as _machine


class NVMLError(Exception):
    pass


def nvmlInit():
    pass


def nvmlShutdown():
    pass


def nvmlDeviceGetCount():
    return len(_machine.cards())


def nvmlSystemGetDriverVersion():
    return "580.0"
