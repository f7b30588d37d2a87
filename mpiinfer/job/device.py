"""A rank's device, with the model on it."""

from collections.abc import Collection
from contextlib import closing

from mpiinfer.backends import open_backend
from mpiinfer.backends.base import Backend
from mpiinfer.config import JobConfig
from mpiinfer.devices.assignment import Binding, HostAssignment
from mpiinfer.devices.host import fair_threads
from mpiinfer.job.assign_gpus import assign_gpus
from mpiinfer.model.base import Model
from mpiinfer.mpi.world import World
from mpiinfer.readers.base import ChunkLimits
from mpiinfer.readers.columns import ColumnInputs
from mpiinfer.support.timing import Stopwatch


class Device:
    """Every rank makes each call."""

    binding: Binding
    hosts: list[HostAssignment]  # on the root

    def __init__(self, config: JobConfig, world: World, clock: Stopwatch) -> None:
        self._config, self._world, self._clock = config, world, clock
        self._backend: Backend | None = None
        cores = world.cores_by_local_rank
        self.threads = config.threads or fair_threads(cores[world.local_rank], cores)

    def open(self, model: Model, resumed_in_fp32: Collection[str] = ()) -> Backend:
        """Bind to a GPU or to none, load the model and check its answers, unless that is done."""
        if not self._backend:
            config, clock = self._config, self._clock
            self.binding, self.hosts = assign_gpus(config, self._world, clock)
            with clock.phase("setup"):
                choices = config.device, config.precision or model.own_precision, self.threads
                self._backend = open_backend(model, self.binding, *choices, clock, resumed_in_fp32)
        return self._backend

    def learn_outputs(self, model: Model, inputs: ColumnInputs) -> Model:
        """For a model that `takes_columns`: the root runs its first batch."""
        model = model.for_columns(tuple(inputs.features), inputs.batch_rows, inputs.row_values)
        backend = self.open(model)
        if self._world.is_root:
            first_rows = inputs.read([(0, inputs.count)], ChunkLimits(inputs.batch_rows))
            with self._clock.phase("warmup"), closing(first_rows):
                model = backend.learn_outputs(first_rows)
        with self._clock.phase("wait"):
            backend.adopt(self._world.broadcast(model))
        return backend.model
