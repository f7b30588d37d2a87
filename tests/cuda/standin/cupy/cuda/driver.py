import simulated as _machine


def ctxGetCurrent():
    return int(hasattr(_machine.thread, "device"))
