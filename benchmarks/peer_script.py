"""What a careful user writes in place of mpiinfer: MODEL ROWS RESULTS.npy labels|scores BATCH.

Each rank maps its own part of a .npy, or reads its own row groups of a Parquet file. It runs ONNX
Runtime on one thread, and writes its own part.
"""

import io
import os
import sys
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
from mpi4py import MPI

model, inputs, results, emit, batch = *sys.argv[1:5], int(sys.argv[5])
world = MPI.COMM_WORLD
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = options.inter_op_num_threads = 1
session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
feeds = [each.name for each in session.get_inputs()]
outputs = session.get_outputs()[0].shape[1]
PART = max(batch, 16384)


def own_share(count):
    return (count * rank // world.size for rank in (world.rank, world.rank + 1))


def parts_of_array():
    start, stop = own_share(len(rows))
    for first in range(start, stop, PART):
        yield first, [rows[first : min(first + PART, stop)]]


def parts_of_table():
    start, stop = own_share(file.num_row_groups)
    first = sum(file.metadata.row_group(group).num_rows for group in range(start))
    names = feeds if len(feeds) > 1 else None
    for part in file.iter_batches(PART, range(start, stop), names, use_threads=False):
        if names:
            yield first, [part[name].to_numpy(zero_copy_only=False)[:, None] for name in names]
        else:
            yield first, [np.asarray(part.to_tensor().to_numpy())]
        first += len(part)


if inputs.endswith(".npy"):
    rows = np.asarray(np.load(inputs, mmap_mode="r"))
    count, parts = len(rows), parts_of_array()
else:
    import pyarrow.parquet

    texts = [each.name for each in session.get_inputs() if "string" in each.type]
    file = pyarrow.parquet.ParquetFile(inputs, read_dictionary=texts)
    count, parts = file.metadata.num_rows, parts_of_table()
row_shape, dtype = ((), "<i4") if emit == "labels" else ((outputs,), "<f4")
header = io.BytesIO()
facts = {"descr": dtype, "fortran_order": False, "shape": (count, *row_shape)}
np.lib.format.write_array_header_1_0(header, facts)
descriptor = os.open(f"{results}.tmp", os.O_WRONLY | os.O_CREAT, 0o666)

room = np.empty((PART, *row_shape), dtype)
for first, columns in parts:
    size = len(columns[0])
    for at in range(0, size, batch):
        feed = {name: each[at : at + batch] for name, each in zip(feeds, columns, strict=True)}
        (scores,) = session.run(None, feed)
        room[at : at + len(scores)] = scores.argmax(axis=1) if emit == "labels" else scores
    os.pwrite(descriptor, room[:size], header.tell() + first * room[:1].nbytes)

world.Barrier()
if world.rank == 0:
    os.pwrite(descriptor, header.getvalue(), 0)
    Path(f"{results}.tmp").replace(results)
