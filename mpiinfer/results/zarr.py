"""Results as a Zarr store. A piece is the bare values, and the root compresses the chunks."""

import json
import math
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from mpiinfer.results.base import Batch
from mpiinfer.results.grid import GridWriter
from mpiinfer.rows.grid import boxes, import_library, shape_of
from mpiinfer.support.folders import listing_digest

CHUNK_BYTES = 2**24  # of all the variables together
_MARK = "mpiinfer_digest"  # the attribute by which a later job knows the store as untouched


class ZarrWriter(GridWriter):
    @staticmethod
    def is_own(folder: Path) -> bool:
        with suppress(OSError, ValueError, KeyError, TypeError):
            attributes = json.loads((folder / "zarr.json").read_bytes())["attributes"]
            return bool(attributes[_MARK] == _digest_of(folder))
        return False

    def prepare(self) -> None:
        self._zarr = import_library("zarr", "Zarr")
        super().prepare()

    def encode(self, batch: Batch) -> memoryview:
        return batch.results.data.cast("B")

    def join_folder(self, folder: Path, pieces: Iterable[bytes]) -> None:
        shape, row_bytes = self._grid.shape, self._columns.result.row_bytes
        most = max(1, CHUNK_BYTES // row_bytes)
        chunk = shape_of(next(boxes(shape, 0, self._columns.count, most))[1])
        with warnings.catch_warnings(action="ignore"):  # on what Zarr 3 has not yet specified
            arrays = self._create(folder, chunk)
            pending, pieces = bytearray(), iter(pieces)
            for _, box in boxes(shape, 0, self._columns.count, most):
                count = math.prod(shape_of(box))
                while len(pending) < count * row_bytes:
                    pending += next(pieces)
                rows = np.frombuffer(pending[: count * row_bytes], self._dtype).reshape(count, -1)
                del pending[: count * row_bytes]
                for variable, array in zip(self._variables, arrays, strict=True):
                    array[variable.with_own_axes(box, slice(None))] = variable.values_in(box, rows)
            self._zarr.open_group(folder, mode="r+").attrs[_MARK] = _digest_of(folder)
            self._zarr.consolidate_metadata(folder)

    def _create(self, folder: Path, chunk: tuple[int, ...]) -> list[Any]:
        self._coords.to_zarr(folder, zarr_format=3, consolidated=False)
        group, arrays = self._zarr.open_group(folder, mode="r+"), []
        for each in self._moving:
            shape, attributes = tuple(each.sizes.values()), _as_json(each.attributes)
            array = group.create_array(
                each.name,
                shape=shape,
                dtype=each.dtype,
                chunks=(1, *shape[1:]),
                fill_value=attributes.pop("_FillValue", None),
                dimension_names=tuple(each.sizes),
                attributes=attributes,
            )
            for box, values in each.pieces():
                array[box] = values
        for variable, (name, sizes, own) in zip(self._variables, self._declarations, strict=True):
            attributes = _as_json(own)
            arrays.append(
                group.create_array(
                    name,
                    shape=tuple(sizes.values()),
                    dtype=self._dtype,
                    chunks=variable.with_own_axes(chunk, *variable.own_sizes),
                    fill_value=self._fill,
                    dimension_names=tuple(sizes),
                    attributes=attributes | ({"_FillValue": -1} if self._fill == -1 else {}),
                )
            )
        return arrays


def _as_json(attributes: dict[str, Any]) -> dict[str, Any]:
    return {key: np.asarray(value).tolist() for key, value in attributes.items()}


def _digest_of(store: Path) -> str:
    return listing_digest(store, lambda name: name == "zarr.json")
