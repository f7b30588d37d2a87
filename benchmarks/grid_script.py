"""What a careful user writes for a column emulator: MODEL STATE.nc RESULTS_STEM BATCH.

Each rank reads its own time steps through xarray, runs ONNX Runtime on one thread, and writes a
NetCDF file of its own, since the netCDF4 that pip installs cannot write one file from several.
"""

import os
import sys

os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import netCDF4
import numpy as np
import onnxruntime
import xarray
from mpi4py import MPI

model, inputs, stem, batch = *sys.argv[1:4], int(sys.argv[4])
world = MPI.COMM_WORLD
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = options.inter_op_num_threads = 1
session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
names = [each.name for each in session.get_outputs()]

state = xarray.open_dataset(inputs, engine="netcdf4", cache=False, decode_times=False)
steps, levels, *plane = state.t.shape
start, stop = (steps * rank // world.size for rank in (world.rank, world.rank + 1))
own = state.isel(time=slice(start, stop))
own.coords.to_dataset().to_netcdf(path := f"{stem}{world.rank}.nc", engine="netcdf4")

points = plane[0] * plane[1]
rows = np.empty((batch, 2 * levels + 1), np.float32)
results = np.empty((len(names), levels, points), np.float32)
with netCDF4.Dataset(path, "a") as file:
    file.set_fill_off()
    outputs = [file.createVariable(name, "f4", state.t.dims, contiguous=True) for name in names]
    for step in range(stop - start):
        t, q, ps = (
            own.variables[name][step].values.reshape(-1, points) for name in ("t", "q", "ps")
        )
        for at in range(0, points, batch):  # a batch is transposed while it is in the cache
            part, feed = slice(at, at + batch), rows[: min(batch, points - at)]
            feed[:, :levels], feed[:, levels:-1], feed[:, -1] = (
                t[:, part].T,
                q[:, part].T,
                ps[0, part],
            )
            for result, values in zip(results, session.run(None, {"x": feed}), strict=True):
                result[:, part] = values.T
        for output, result in zip(outputs, results, strict=True):
            output[step] = result.reshape(levels, *plane)
world.Barrier()
