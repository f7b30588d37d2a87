"""A graph's outputs as a network's scores, labels and column names."""

from dataclasses import replace
from typing import Any

import numpy as np

from mpiinfer.models.builder import Builder
from mpiinfer.models.limits import Refusal
from mpiinfer.models.onnx.values import Classes, Rows, one_row_of
from mpiinfer.network import Network


def network_giving(builder: Builder, outputs: dict[str, Any], batch: int) -> Network:
    classes = [value for value in outputs.values() if isinstance(value, Classes)]
    if len(classes) > 1:
        raise Refusal("it has several ArgMax outputs; export the scores instead")
    if not (classes or any(isinstance(value, Rows) for value in outputs.values())):
        raise Refusal("none of its outputs depends on its input; export it again")
    rows = {}
    for name, value in outputs.items():
        is_constant = isinstance(value, np.ndarray) and value.dtype.kind == "f"
        if is_constant and value.shape[:1] == (batch,):  # a policy's fixed spread, say
            value = Rows(builder.constant(one_row_of(value, 0, batch)), 0)
        if isinstance(value, Rows):
            rows[name] = value
    scores = {name: value for name, value in rows.items() if value.is_float} or rows
    scores = scores or {"score": Rows(classes[0].cells, None)}
    cells = [
        (value.cells if value.axis is None else np.moveaxis(value.cells, value.axis, 0)).ravel()
        for value in scores.values()
    ]
    if not all(part.size for part in cells):
        raise Refusal("an output holds no values; export the model without it")
    network = builder.finish(np.concatenate(cells), classes[0].cells if classes else None)
    labels = tuple(map(str, classes[0].names.tolist())) if classes else network.labels
    names = tuple(column for pair in scores.items() for column in _column_names(*pair))
    if not network.class_buffer:
        labels = names if len(scores) > 1 else labels
    elif len(scores) == 1 and len(labels) == len(names):
        names = labels
    left_out = [n for n, v in outputs.items() if n not in scores and not isinstance(v, Classes)]
    note = f"outputs that are not floats for each row are left out: {', '.join(left_out)}"
    notes = [note] if left_out else []
    return replace(network, labels=labels, output_names=names, notes=tuple(notes))


def _column_names(name: str, value: Rows) -> tuple[str, ...]:
    if value.cells.size == 1:
        return (name,)
    return value.names or tuple(f"{name}_{column}" for column in range(value.cells.size))
