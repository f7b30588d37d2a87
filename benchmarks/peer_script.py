"""What a careful user writes in place of mpiinfer: MODEL ROWS.npy RESULTS.npy labels|scores BATCH.

Each rank maps its own part, runs ONNX Runtime on one thread, and writes its own part.
"""

import io
import os
import sys
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
import onnxruntime
from mpi4py import MPI

model, inputs, results, emit, batch = *sys.argv[1:5], int(sys.argv[5])
world = MPI.COMM_WORLD
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = options.inter_op_num_threads = 1
session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
feed, outputs = session.get_inputs()[0].name, session.get_outputs()[0].shape[1]

rows = np.asarray(np.load(inputs, mmap_mode="r"))
start, stop = (len(rows) * rank // world.size for rank in (world.rank, world.rank + 1))
row_shape, dtype = ((), "<i4") if emit == "labels" else ((outputs,), "<f4")
header = io.BytesIO()
facts = {"descr": dtype, "fortran_order": False, "shape": (len(rows), *row_shape)}
np.lib.format.write_array_header_1_0(header, facts)
descriptor = os.open(f"{results}.tmp", os.O_WRONLY | os.O_CREAT, 0o666)

room = np.empty((max(batch, 16384), *row_shape), dtype)
for first in range(start, stop, len(room)):
    part = rows[first : min(first + len(room), stop)]
    for at in range(0, len(part), batch):
        (scores,) = session.run(None, {feed: part[at : at + batch]})
        room[at : at + len(scores)] = scores.argmax(axis=1) if emit == "labels" else scores
    os.pwrite(descriptor, room[: len(part)], header.tell() + first * room[:1].nbytes)

world.Barrier()
if world.rank == 0:
    os.pwrite(descriptor, header.getvalue(), 0)
    Path(f"{results}.tmp").replace(results)
