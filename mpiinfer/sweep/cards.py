"""Idle cards for a command of the sweep. None is claimed here."""

import socket
import time

from mpiinfer.devices.cards import survey
from mpiinfer.devices.idle import idle_ids
from mpiinfer.devices.seating import Seating
from mpiinfer.errors import DeviceError, Say
from mpiinfer.job.options import RETRY_SECONDS
from mpiinfer.report.layout import counted


def await_idle_cards(count: int, say: Say) -> str:
    """For CUDA_VISIBLE_DEVICES. It waits for as long as other work is all that is in the way."""
    host, has_said = socket.gethostname(), False
    while True:
        found = survey()
        seating = Seating(host, "idle", {0: found})
        if len(idle := idle_ids(seating)) >= count:
            return ",".join(idle[:count])
        seating.gpus = {key: gpu.without_work() for key, gpu in seating.gpus.items()}
        if (possible := len(idle_ids(seating))) < count:
            reason = found.problem or found.telemetry_problem or "see mpiinfer devices --gpus idle"
            raise DeviceError(
                f"--idle-gpus is {count}, but {host} has {counted(possible, 'GPU')} that could "
                f"become idle ({reason}); {'ask for fewer' if possible else 'leave it out'}"
            )
        if not has_said:
            say(f"waiting for {counted(count, 'idle GPU')} on {host}, which has {len(idle)} now")
            has_said = True
        time.sleep(RETRY_SECONDS)
