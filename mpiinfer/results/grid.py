"""What NetCDF and Zarr results share: a variable for each output, on the inputs' grid."""

import math
import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mpiinfer.errors import InputError
from mpiinfer.results.base import ResultColumns, Writer
from mpiinfer.rows.arrays import Results
from mpiinfer.rows.grid import BOUNDS, Box, linked_names, shape_of
from mpiinfer.support.formatting import some_of

_MAX_NAME_LENGTH = 60


class OutputVariable(NamedTuple):
    output: str  # the model's name for it
    columns: slice  # of the scores
    axis: int | None  # along which a row's values lie, if it has several
    level: str | None = None  # the inputs' dimension for that axis, if they have one
    own_shape: tuple[int, ...] = ()  # of a Jacobian, whose two axes stand for that one

    @property
    def width(self) -> int:
        return int(self.columns.stop - self.columns.start)

    @property
    def own_sizes(self) -> tuple[int, ...]:
        return self.own_shape or (self.width,)

    def with_own_axes(self, grid_axes: tuple[Any, ...], *own: Any) -> tuple[Any, ...]:
        if self.axis is None:
            return grid_axes
        return (*grid_axes[: self.axis], *own, *grid_axes[self.axis :])

    def plane_size(self, shape: tuple[int, ...]) -> int:
        """In a grid of this shape: how many rows adjoin in the file before the next level."""
        return 1 if self.axis is None else math.prod(shape[self.axis :])

    def values_in(self, box: Box, results: Results) -> NDArray[Any]:
        """The results of a box's rows, on this variable's axes."""
        values = results.reshape(len(results), -1)[:, self.columns]
        if self.axis is None:
            return values.reshape(shape_of(box))
        if self.own_shape:
            return values.reshape(*shape_of(box), *self.own_shape)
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
        widths = {"label": 1} if columns.result.is_label else dict(columns.outputs)
        levels = self._levels(widths)
        for name, width in widths.items():
            self._variables.append(
                self._placed(name, slice(first, first + width), levels.get(name))
            )
            first += width
        sizes = () if columns.has_named_scores else self._grid.feature_sizes.items()
        unnamed = [each for each in self._variables if each.width > 1 and not each.level]
        if pairs := [f"{e.output}={dim}" for e in unnamed for dim, n in sizes if n == e.width]:
            self.notes.append(
                "an output has a dimension of its own; if its values lie along the inputs', "
                f"give --output-dims {','.join(pairs)}"
            )
        if columns.jacobian:
            shape, rest = tuple(map(len, columns.jacobian)), slice(first, columns.result.size)
            axis = len(self._grid.sizes)
            self._variables.append(OutputVariable("jacobian", rest, axis, own_shape=shape))

    def prepare(self) -> None:
        """Name the variables, and keep the coordinates that they need."""
        coords, self._moving = self._grid.coordinates()
        unused = self._grid.feature_sizes.keys() - {each.level for each in self._variables}
        coords = coords.drop_dims([dim for dim in unused if dim in coords.sizes])
        links = {"grid_mapping": coords.attrs.get("grid_mapping")}
        described = {*linked_names(coords.attrs, "grid_mapping"), *coords.sizes}
        for each in coords.variables.values():
            described.update(linked_names(each.attrs, *BOUNDS))
        auxiliary = {n: set(v.dims) for n, v in coords.variables.items() if n not in described}
        self._moving = [each for each in self._moving if unused.isdisjoint(each.sizes)]
        auxiliary |= {each.name: set(each.sizes) for each in self._moving}
        taken, self._declarations = (
            {*auxiliary, *coords.variables, *coords.sizes, *self._grid.order},
            [],
        )
        given = dict(self._columns.attributes)
        for each in self._variables:
            name = self._free_name(each.output, taken)
            words = ("output", "input") if each.own_shape else ("index",)
            own = [each.level or self._free_name(f"{name}_{word}", taken) for word in words]
            own_sizes = zip(own, each.own_sizes, strict=True)
            sizes = dict(each.with_own_axes(tuple(self._grid.sizes.items()), *own_sizes))
            links["coordinates"] = " ".join(
                n for n, dims in auxiliary.items() if dims <= sizes.keys()
            )
            attributes = {key: value for key, value in links.items() if value}
            names = self._columns.labels
            if self._columns.result.is_label:
                attributes["flag_values"] = np.arange(len(names), dtype=self._dtype)
                attributes["flag_meanings"] = " ".join(re.sub(r"\s|^$", "_", n) for n in names)
            elif each.own_shape:
                for dim, texts in zip(own, self._columns.jacobian or (), strict=True):
                    coords = coords.assign_coords({dim: np.array(texts, object)})
            elif self._columns.has_named_scores and each.axis is not None and not each.level:
                coords = coords.assign_coords({own[0]: np.array(names[each.columns], object)})
            attributes |= given.pop(each.output if each.output in given else name, {})
            self._declarations.append(Declaration(name, sizes, attributes))
        # As plain variables, so that xarray lists no coordinates for the file as a whole.
        self._coords = coords.reset_coords()
        self._coords.attrs = dict(given.pop("", {}))
        for name, own_attributes in given.items():
            if name not in self._coords.variables:
                raise InputError(
                    f"--attrs names {name[:60]!r}, which the results will not have; "
                    f"choose among {some_of([each.name for each in self._declarations], 8)}"
                )
            self._coords.variables[name].attrs |= own_attributes

    def _levels(self, widths: dict[str, int]) -> dict[str, str]:
        """The dimension that each output lies along, by the model's word or the user's."""
        sizes = self._grid.feature_sizes
        spelled = {dim.casefold(): dim for dim in sizes} | {dim: dim for dim in sizes}
        axes = ((n, spelled.get(axis.casefold())) for n, axis in self._columns.output_axes.items())
        levels = {name: dim for name, dim in axes if dim and sizes[dim] == widths.get(name)}
        for word in sorted(self._columns.output_dims, key=lambda word: "=" in word):
            name, _, given = map(str.strip, word.rpartition("="))
            if not (dim := spelled.get(given, spelled.get(given.casefold()))):
                raise InputError(
                    f"--output-dims names {given[:60]!r}, which is no dimension within a row; "
                    f"choose among {some_of(list(sizes) or ['those of --feature-dims'], 8)}"
                )
            fitting = [n for n, width in widths.items() if width == sizes[dim] and name in ("", n)]
            if not fitting:
                outputs = [f"{name} ({width:,})" for name, width in widths.items()]
                raise InputError(
                    f"--output-dims {word[:80]}: that is no output of {sizes[dim]:,} values, as "
                    f"{dim} has; choose among {some_of(outputs, 8)}"
                )
            levels |= dict.fromkeys(fitting, dim)
        return levels

    def _placed(self, name: str, columns: slice, level: str | None) -> OutputVariable:
        grid, width = self._grid, columns.stop - columns.start
        if level:
            before = grid.order[: grid.order.index(level)]
            return OutputVariable(name, columns, len(grid.sizes.keys() & before), level)
        return OutputVariable(name, columns, len(grid.sizes) if width > 1 else None)

    def _free_name(self, wanted: str, taken: set[str]) -> str:
        name = re.sub(r"^\W|[^\w.@+-]", "_", wanted[:_MAX_NAME_LENGTH])
        while name in taken or name.startswith("__") or name in ("", "zarr.json"):
            name = f"output_{name}"
        if name != wanted:
            self.notes.append(f"in the results, {wanted} is named {name}")
        taken.add(name)
        return name
