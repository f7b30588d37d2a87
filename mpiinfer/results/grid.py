"""What NetCDF and Zarr results share: a variable for each output, on the inputs' grid."""

import math
import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import mpiinfer
from mpiinfer.arrays import Results
from mpiinfer.grid import BOUNDS, Box, linked_names, shape_of
from mpiinfer.results.base import ResultColumns, Writer

_MAX_NAME_LENGTH = 60


class OutputVariable(NamedTuple):
    output: str  # the model's name for it
    columns: slice  # of the scores
    axis: int | None  # along which a row's values lie, if it has several
    level: str | None = None  # the inputs' dimension for that axis, if they have one

    @property
    def width(self) -> int:
        return int(self.columns.stop - self.columns.start)

    def with_own_axis(self, grid_axes: tuple[Any, ...], own: Any) -> tuple[Any, ...]:
        if self.axis is None:
            return grid_axes
        return (*grid_axes[: self.axis], own, *grid_axes[self.axis :])

    def plane_size(self, shape: tuple[int, ...]) -> int:
        """In a grid of this shape: how many rows adjoin in the file before the next level."""
        return 1 if self.axis is None else math.prod(shape[self.axis :])

    def values_in(self, box: Box, results: Results) -> NDArray[Any]:
        """The results of a box's rows, on this variable's axes."""
        values = results.reshape(len(results), -1)[:, self.columns]
        if self.axis is None:
            return values.reshape(shape_of(box))
        return np.moveaxis(values.reshape(*shape_of(box), self.width), -1, self.axis)


class Declaration(NamedTuple):
    name: str
    sizes: dict[str, int]
    attributes: dict[str, Any]


class GridWriter(Writer):
    def __init__(self, columns: ResultColumns) -> None:
        assert columns.grid
        self._columns, self._grid = columns, columns.grid
        self.notes: list[str] = []
        self._dtype, self._fill = columns.result.dtype, columns.result.missing
        self._variables, first = [], 0
        for name, width in [("label", 1)] if columns.result.is_label else columns.outputs:
            self._variables.append(self._placed(name, slice(first, first + width)))
            first += width

    def prepare(self) -> None:
        """Name the variables, and keep the coordinates that they need."""
        coords = self._grid.coordinates()
        unused = self._grid.feature_sizes.keys() - {each.level for each in self._variables}
        coords = coords.drop_dims([dim for dim in unused if dim in coords.sizes])
        links = {"grid_mapping": coords.attrs.get("grid_mapping")}
        described = {*linked_names(coords.attrs, "grid_mapping"), *coords.sizes}
        for each in coords.variables.values():
            described.update(linked_names(each.attrs, *BOUNDS))
        auxiliary = {n: set(v.dims) for n, v in coords.variables.items() if n not in described}
        taken, self._declarations = {*coords.variables, *coords.sizes, *self._grid.order}, []
        for each in self._variables:
            name = self._free_name(each.output, taken)
            own = each.level or self._free_name(f"{name}_index", taken)
            sizes = dict(each.with_own_axis(tuple(self._grid.sizes.items()), (own, each.width)))
            links["coordinates"] = " ".join(
                n for n, dims in auxiliary.items() if dims <= sizes.keys()
            )
            attributes = {key: value for key, value in links.items() if value}
            names = self._columns.labels
            if self._columns.result.is_label:
                attributes["flag_values"] = np.arange(len(names), dtype=self._dtype)
                attributes["flag_meanings"] = " ".join(re.sub(r"\s|^$", "_", n) for n in names)
            elif self._columns.has_named_scores and each.axis is not None:
                coords = coords.assign_coords({own: np.array(names[each.columns], object)})
            self._declarations.append(Declaration(name, sizes, attributes))
        # As plain variables, so that xarray lists no coordinates for the file as a whole.
        self._coords = coords.reset_coords()
        self._coords.attrs = {"source": f"mpiinfer {mpiinfer.__version__}"}

    def _placed(self, name: str, columns: slice) -> OutputVariable:
        grid, width = self._grid, columns.stop - columns.start
        if width == 1:
            return OutputVariable(name, columns, None)
        alike = [dim for dim in grid.levels if grid.feature_sizes[dim] == width]
        if len(alike) != 1 or self._columns.has_named_scores:
            return OutputVariable(name, columns, len(grid.sizes))
        self.notes.append(f"the {width:,} values of the output {name} were laid along {alike[0]}")
        before = grid.order[: grid.order.index(alike[0])]
        return OutputVariable(name, columns, len(grid.sizes.keys() & before), alike[0])

    def _free_name(self, wanted: str, taken: set[str]) -> str:
        name = re.sub(r"^\W|[^\w.@+-]", "_", wanted[:_MAX_NAME_LENGTH])
        while name in taken or name.startswith("__") or name in ("", "zarr.json"):
            name = f"output_{name}"
        if name != wanted:
            self.notes.append(f"in the results, {wanted} is named {name}")
        taken.add(name)
        return name
