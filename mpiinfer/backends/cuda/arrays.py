"""A caller's GPU arrays: taken by DLPack, and used on the caller's own stream."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import cupy
import numpy as np

from mpiinfer.backends.cuda.feed import restoring_stream
from mpiinfer.devices.discovery import Gpu, claim
from mpiinfer.devices.kernel_cache import compiling
from mpiinfer.errors import InputError
from mpiinfer.model.network import Network, float_type
from mpiinfer.rows.arrays import ResultSpec, check_out, require_real, torch_of


def predict_on_gpu(
    network: Network,
    gpu: Gpu,
    enqueue: Callable[[ResultSpec, Any, Any], None],
    rows: Any,
    wanted: ResultSpec,
    out: Any,
) -> Any:
    """Returns `out`, or else an array of PyTorch's for its rows and of CuPy's for any other."""
    for name, array in (("rows", rows), ("out", out)):
        if array is not None and (index := array.__dlpack_device__()[1]) != gpu.index:
            raise InputError(f"{name} is on GPU {index}; move it to the engine's {gpu}")
    claim(gpu)
    shape, dtype = (rows.shape[0], *wanted.shape), wanted.dtype
    torch = torch_of(rows)
    with _as_the_caller(rows, out, gpu.index):
        source = _as_cupy(rows)
        require_real(source.dtype)
        for field in (each for each in network.fields if each.dtype.kind != "f"):
            if not np.can_cast(source.dtype, field.dtype):  # to look at them would mean waiting
                raise InputError(
                    f"rows hold {source.dtype} values, but the model's input {field.name[:60]!r} "
                    f"takes {field.dtype}; cast them to that, or copy them to the host"
                )
        row_type = float_type(network.precision)
        if out is None and torch:
            out = torch.empty(shape, dtype=getattr(torch, dtype.name), device=rows.device)
        elif out is None:
            out = cupy.empty(shape, dtype)
        target = _as_cupy(out, must_share=True)
        check_out(target, shape, dtype)
        if rows.shape[0]:
            source = compiling(cupy.ascontiguousarray, source, row_type).reshape(len(source), -1)
            is_direct = target.flags.c_contiguous and not cupy.may_share_memory(source, target)
            results = target if is_direct else cupy.empty(shape, dtype)
            enqueue(wanted, source, results)
            if not is_direct:
                compiling(cupy.copyto, target, results)
        # Any other library, or a second one, has a stream of its own that knows nothing of ours.
        if not all(torch_of(a) if torch else isinstance(a, cupy.ndarray) for a in (rows, out)):
            cupy.cuda.get_current_stream().synchronize()
    return out


def _as_cupy(array: Any, must_share: bool = False) -> Any:
    if isinstance(array, cupy.ndarray):
        return array
    if torch_of(array):
        array = array.detach()
        if array.is_floating_point() and array.element_size() < 4 and not must_share:
            array = array.float()  # PyTorch has float types that CuPy lacks
    return cupy.from_dlpack(array)


@dataclass(frozen=True)
class _ForeignStream:
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:  # PyTorch's streams lack this in older releases
        return 0, self.handle


@contextmanager
def _as_the_caller(rows: Any, out: Any, index: int) -> Iterator[None]:
    """Work on the stream that the rows were made on, with GPU `index` current for PyTorch too."""
    torch = torch_of(rows) or torch_of(out)
    # PyTorch may keep a current device of its own, and exports no tensor that lies on another.
    with torch.cuda.device(index) if torch else nullcontext(), restoring_stream():
        if torch_of(rows):
            handle = torch.cuda.current_stream(rows.device).cuda_stream
            cupy.cuda.Stream.from_external(_ForeignStream(handle)).use()
        yield
