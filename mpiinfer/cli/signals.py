"""Turn Ctrl-C, SIGTERM and SIGHUP into an orderly stop."""

import os
import signal
import threading
import time
from collections.abc import Callable

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_STOP_SECONDS = 8.5  # more than an orderly stop can take


def hold_back() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)


def raise_interrupts(on_stuck: Callable[[], None]) -> None:
    """Raise `KeyboardInterrupt` on a signal. If the process is stuck in one call, end it anyway."""
    readable, writable = os.pipe()
    os.set_blocking(writable, False)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)

    def watch() -> None:
        while os.read(readable, 1)[0] not in _STOP_SIGNALS:
            pass
        time.sleep(_STOP_SECONDS)
        on_stuck()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    handle_with(signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)


def handle_with(handler: "signal._HANDLER") -> None:
    for number in _STOP_SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, handler)
