"""A network on a device, for use from Python."""

import numbers
import warnings
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np

from mpiinfer.backends import no_usable_gpu, open_backend
from mpiinfer.backends.base import Backend, describe_slower_kernel
from mpiinfer.backends.precision import can_lose, measure_loss
from mpiinfer.config import MAX_THREADS, PRECISIONS, Emit
from mpiinfer.devices.assignment import Binding
from mpiinfer.devices.discovery import discover_gpus, try_claim
from mpiinfer.devices.host import fair_threads
from mpiinfer.errors import InputError
from mpiinfer.model.base import Model, require_classes
from mpiinfer.model.network import Network, require_derivable
from mpiinfer.mpi.world import place_on_host
from mpiinfer.rows.arrays import (
    ResultSpec,
    check_out,
    host_out,
    is_on_gpu,
    result_spec,
    shape_problem,
)
from mpiinfer.rows.block import Rows
from mpiinfer.rows.named import feature_columns, row_shape_of, rows_for
from mpiinfer.rows.wrt import choose_inputs
from mpiinfer.support.formatting import either, printable
from mpiinfer.support.timing import Stopwatch

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_Settings = tuple[Model, str, str | None, int, int]  # the arguments, and the local rank
_Cached = TypeVar("_Cached")
_MAX_CACHED = 4  # shapes of rows, or Jacobians, that an engine stays ready for
_PER_PROCESS = (
    *("_open", "_any_width", "_fitted", "_backend"),
    *("_binding", "_is_unmeasured", "_direct", "_derived"),
)


class Engine:
    """Runs `network` on a GPU or the CPU, after checking that device's answers.

    `device` is "auto", "gpu" or "cpu". `precision` is the model's own, unless it is given: "fp64",
    "fp32", "bf16", or for a GPU's tensor cores "fp16" or "fp16x3". `threads` applies to the CPU,
    and "auto" is this process's share of the cores. With `comm`, every rank of it must make this
    call, and each binds to a GPU by its local rank.
    """

    def __init__(
        self,
        network: Model,
        device: str = "auto",
        precision: str | None = None,
        threads: int | Literal["auto"] = 1,
        *,
        comm: "Intracomm | None" = None,
    ) -> None:
        local_rank, cores = place_on_host(comm)
        if isinstance(threads, str) and threads == "auto":
            threads = fair_threads(cores[local_rank], cores)
        if not isinstance(network, Model):
            raise InputError(f"got a {type(network).__name__}; pass what mpiinfer.load returns")
        if network.takes_columns:
            raise InputError("a Python model needs no Engine; call it yourself, or run it in a job")
        if device not in ("auto", "gpu", "cpu"):
            raise InputError(f"device is {device!r}; use 'auto', 'gpu' or 'cpu'")
        if precision is not None and precision not in PRECISIONS:
            raise InputError(
                f"precision is {precision!r}; use {either(list(map(repr, PRECISIONS)))}"
            )
        if not isinstance(threads, numbers.Integral) or not 1 <= threads <= MAX_THREADS:
            raise InputError(f"threads is {threads!r}; use 'auto', or 1 to {MAX_THREADS}")
        self._settings: _Settings = network, device, precision, int(threads), local_rank
        self._start()

    def _start(self) -> None:
        network, device, precision, threads, local_rank = self._settings
        binding = Binding() if device == "cpu" else _bind(local_rank)
        self._open: Callable[[Model], Backend] = partial(_open, binding, device, precision, threads)
        self._any_width: Model | None = None if network.inputs else network
        self._fitted: dict[object, Backend] = {}  # for such a model, by the shape of its rows
        self._backend: Backend | None = self._open(network) if network.inputs else None
        self._binding: Binding = binding
        self._is_unmeasured: bool = True
        # Filled in once nothing is left to check but the arrays.
        self._direct: dict[Emit, tuple[Backend, ResultSpec]] = {}
        self._derived: dict[object, Engine] = {}  # for Jacobians, by their inputs
        if device == "gpu" and not binding.gpu:
            raise no_usable_gpu(binding.reason)

    def __getstate__(self) -> dict[str, Any]:
        """A copy opens a device of its own, and checks it."""
        return {name: value for name, value in vars(self).items() if name not in _PER_PROCESS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    @property
    def backend(self) -> str:
        """Either "cuda" or "cpu"."""
        return self._backend.kind if self._backend else "cuda" if self._binding.gpu else "cpu"

    @property
    def precision(self) -> str:
        """What it computes in: the model's own precision, the one asked for, or else "fp32"."""
        return self._backend.precision if self._backend else "fp32"

    @property
    def fallback_reason(self) -> str | None:
        """Why device "auto" took the CPU, if it did."""
        return self._backend.fallback_reason if self._backend else self._binding.reason

    def classify(self, rows: Any, *, out: Any = None) -> Any:
        """Each row's int32 class index, or -1 where its input or output is not finite.

        Rows on the host give a NumPy array. Rows on the GPU give an array there, without waiting.
        """
        return self._run(rows, "labels", out)

    def scores(self, rows: Any, *, out: Any = None) -> Any:
        """(rows, outputs) of float32, or in fp64 float64. A row that is not finite gets all NaN."""
        return self._run(rows, "scores", out)

    def jacobian(self, rows: Any, *, wrt: Any = None) -> tuple[Any, Any]:
        """The scores, and their derivatives shaped (rows, outputs, inputs): views of one array.

        `wrt` picks inputs by name or position. The first call with it prepares and checks a kernel.
        """
        model = self._fit(self._any_width, rows).model if self._any_width else self._settings[0]
        model = require_derivable(model, self.precision, "the model")
        places = None if wrt is None else _input_places(model, wrt, rows)
        key = model, places
        engine = self._derived.pop(key, None) or self._derive(model, places)
        self._derived = _most_recent(self._derived, key, engine)
        both, outputs = engine.scores(rows), model.outputs
        shape = both.shape[0], outputs, both.shape[1] // outputs - 1
        return both[:, :outputs], both[:, outputs:].reshape(shape)

    def _derive(self, network: Network, wrt: tuple[int, ...] | None) -> "Engine":
        from mpiinfer.model.jacobian import with_jacobian

        _, device, _, threads, local_rank = self._settings
        larger = with_jacobian(network.held_for(self.precision), wrt or range(network.inputs))
        engine = Engine.__new__(Engine)
        device = "cpu" if self.backend == "cpu" else device
        engine.__setstate__({"_settings": (larger, device, self.precision, threads, local_rank)})
        return engine

    def _run(self, rows: Any, emit: Emit, out: Any) -> Any:
        if (
            type(rows) is np.ndarray
            and (out is None or type(out) is np.ndarray)
            and (direct := self._direct.get(emit))
            and (results := direct[0].predict_directly(rows, direct[1], out)) is not None
        ):
            return results
        backend = self._fit(self._any_width, rows) if self._any_width else self._backend
        assert backend
        model, on_gpu = backend.model, is_on_gpu(rows)
        wanted = result_spec(model, emit)
        if wanted.is_label:
            require_classes(model, "the model", "call scores")
        if out is not None and is_on_gpu(out) != on_gpu:
            raise InputError("only one of rows and out is on a GPU; put both in one place")
        if on_gpu:
            if problem := shape_problem(rows.shape, model.inputs, model.row_shape):
                raise InputError(f"rows have {problem}")
            return backend.predict_on_gpu(rows, wanted, out)
        rows = rows_for(model, rows)
        self._warn_if_far_off(backend, rows, wanted)
        if not (self._any_width or model.fields or (self._is_unmeasured and can_lose(backend))):
            self._direct[emit] = backend, wanted
        return _run_from_host(backend, rows, wanted, out)

    def _fit(self, model: Model, rows: Any) -> Backend:
        found = row_shape_of(model.tensor_sizes, rows)
        key = found.shape, *found.lists.items()
        backend = self._fitted.pop(key, None) or self._open(model.fitted(lambda: found))
        self._fitted = _most_recent(self._fitted, key, backend)
        self._backend = backend
        return backend

    def _warn_if_far_off(self, backend: Backend, rows: Rows, wanted: ResultSpec) -> None:
        """Measure once, on the first valid rows from the host, since a caller sees no report."""
        is_due = self._is_unmeasured and can_lose(backend)
        if is_due and len(rows) and (loss := measure_loss(backend, rows, wanted)):
            self._is_unmeasured = False
            if loss.is_large(wanted.name):
                text = loss.describe(backend.precision, wanted.name, backend.model.own_precision)
                warnings.warn(f"mpiinfer: {text}", stacklevel=4)


def _most_recent(
    cache: dict[object, _Cached], key: object, value: _Cached
) -> dict[object, _Cached]:
    """A new cache that ends with this entry, and has dropped the oldest if it was full."""
    return dict([*cache.items(), (key, value)][-_MAX_CACHED:])


def _input_places(model: Model, wrt: Any, rows: Any) -> tuple[int, ...]:
    given = tuple(wrt) if np.iterable(wrt) and not isinstance(wrt, str) else (wrt,)
    are_places = all(type(each) is int and 0 <= each < model.inputs for each in given)
    if are_places and 0 < len(given) == len(set(given)):
        return given  # a solver calls in a loop, and looking names up would be slow
    return tuple(choose_inputs(model, given, feature_columns(model, rows), "wrt"))


def _open(
    binding: Binding, device: str, precision: str | None, threads: int, model: Model
) -> Backend:
    model, precision = model.held_for(precision), precision or model.own_precision
    backend = open_backend(model, binding, device, precision, threads, Stopwatch())
    if backend.fallback_reason and binding.discovery and binding.discovery.detected:
        warnings.warn(f"mpiinfer runs on the CPU: {backend.fallback_reason}", stacklevel=4)
    if backend.precision_reason:
        warnings.warn(
            f"mpiinfer computes in {backend.precision}: {backend.precision_reason}", stacklevel=4
        )
    if backend.kernel_reason:
        slower = describe_slower_kernel(backend.kernel, backend.kernel_reason)
        warnings.warn(f"mpiinfer runs {slower}", stacklevel=4)
    if backend.cache_problem:
        warnings.warn(f"mpiinfer: {backend.cache_problem}", stacklevel=4)
    return backend


def _bind(local_rank: int) -> Binding:
    """Claim the local rank's GPU and no other, since the caller's arrays are likely there."""
    found = discover_gpus()
    if not found.gpus:
        return Binding(found, None, found.problem)
    gpu = found.gpus[local_rank % len(found.gpus)]
    if failure := try_claim(gpu):
        return Binding(found, None, f"{gpu} {failure.reason}")
    return Binding(found, gpu)


def _run_from_host(backend: Backend, rows: Rows, wanted: ResultSpec, out: Any) -> Any:
    shape, dtype = (len(rows), *wanted.shape), wanted.dtype
    results = target = np.empty(shape, dtype) if out is None else host_out(out)
    check_out(target, shape, dtype)
    if not (target.flags.c_contiguous and target.flags.aligned) or any(
        np.may_share_memory(each, target) for each in rows.values
    ):
        results = np.empty(shape, dtype)
    if len(rows):
        backend.rejections = {}
        backend.predict(rows, wanted, results)
        for row, reason in backend.rejections.items():
            warnings.warn(f"mpiinfer: row {row} was rejected: {printable(reason)}", stacklevel=4)
    if results is not target:
        target[...] = results
    return target if out is None else out
