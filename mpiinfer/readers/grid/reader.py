"""Variables on a grid as rows: each point is one, with the variables' values side by side."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mpiinfer.errors import InputError
from mpiinfer.readers.base import (
    ANY_WIDTH,
    ChunkLimits,
    EmptyShard,
    NoRows,
    ReadSpec,
    Shard,
    ShareOut,
)
from mpiinfer.readers.conventions import decoding_notes
from mpiinfer.readers.grid.archive import Stretch, stretches_of
from mpiinfer.readers.grid.coordinates import NO_ONE_GRID, read_coordinates
from mpiinfer.readers.grid.files import load_libraries, quietly, refusing_damage
from mpiinfer.readers.grid.groups import Groups
from mpiinfer.readers.grid.survey import Coordinate, Variable, survey
from mpiinfer.readers.grid.tiles import TileCache, TiledVariable, tile_shape
from mpiinfer.rows.block import Rows
from mpiinfer.rows.grid import Box, Grid, MovingCoordinate, boxes, shape_of
from mpiinfer.support.formatting import counted, exported_name, some_of

_CACHE_LINE_VALUES = 16


class GridShard(Shard):
    """One file, or a stretch of time in which each variable comes from one file."""

    grid: Grid

    def __init__(self, stretch: Stretch, spec: ReadSpec) -> None:
        super().__init__(stretch.files[0].path, spec, stretch.files[0].size)
        self._stretch = stretch
        self._variables = [v._replace(sizes=stretch.sizes_of(v)) for v in stretch.variables]
        self.part = ",".join(each.name for each in self._variables)
        self.name = f"{self.path}:{self.part}"
        self.notes += decoding_notes({each.name: each.coding for each in self._variables})
        self._set_dimensions(spec)
        self._require_one_grid(spec)
        self.count = math.prod(self._rows.values())
        self._check_values(spec)

    @classmethod
    def load_libraries(cls, path: Path) -> None:
        load_libraries(path)

    @classmethod
    def open_all(
        cls, files: Sequence[tuple[Path, ReadSpec]], share_out: ShareOut
    ) -> tuple[list[Shard], list[str]]:
        found = share_out([partial(survey, *each, is_alone=len(files) == 1) for each in files])
        spec, is_nested = files[0][1], any(spec.is_nested for _, spec in files)
        stretches, notes = stretches_of(found, spec.feature_dims, is_nested)
        shards: list[Shard] = []
        listed: set[Path] = set()
        for stretch in stretches:
            try:
                shard: Shard = cls(stretch, spec)
            except NoRows:
                shards.append(EmptyShard(stretch.files[0].path, spec))
                continue
            own = [v.path / v.name if v.is_zarr else v.path for v in stretch.variables]
            shard.files = [path for path in dict.fromkeys(own) if path not in listed]
            listed.update(own if stretch.dim else ())
            shards.append(shard)
        if readable := [shard for shard in shards if isinstance(shard, cls)]:
            cls.finish_opening(readable, share_out)
        return shards, notes

    @classmethod
    def finish_opening(cls, shards: list[Self], share_out: ShareOut) -> None:
        """Give every shard the first one's order of dimensions, and join them along the first."""
        first = shards[0]
        for shard in shards[1:]:
            shard._follow(first)
        sizes = dict(first._rows)
        for dim in list(sizes)[:1]:
            sizes[dim] = sum(shard._rows[dim] for shard in shards)
        stored = (each for shard in shards for each in shard._variables if each.is_zarr)
        first.grid = Grid(
            sizes,
            first._features,
            tuple(dict.fromkeys(dim for each in first._variables for dim in each.sizes)),
            tuple(each.name for each in first._variables),
            tuple(first._feature_shapes()),
            first._rising(),
            first._stretch.files[0].unlimited,
            list(dict.fromkeys(path for each in stored for path in each.coordinate_files)),
            partial(_coordinates, shards, [*first._rows, *first._features]),
        )

    def block_around(self, row: int) -> tuple[int, int]:
        chunks = self._variables[0].chunks
        lengths = dict(zip(self._variables[0].sizes, chunks or (), strict=False))
        step = self.count
        for dim, size in self._rows.items():
            span, step = step, step // size
            if lengths.get(dim, 1) > 1 and size > 1:
                start = row - row % span % (lengths[dim] * step)
                return start, min(start + lengths[dim] * step, row - row % span + span)
        return row, row + 1

    def read(self, start: int, stop: int, limits: ChunkLimits) -> Iterator[Rows]:
        with ExitStack() as stack:
            cache = stack.enter_context(TileCache())
            groups = {each.path: Groups(each.path, stack) for each in self._variables}
            with quietly():
                readers = [
                    self._reader(each, groups[each.path], first_time, cache, (start, stop))
                    for each, first_time in zip(self._variables, self._stretch.starts, strict=True)
                ]
            for first, box in boxes(list(self._rows.values()), start, stop, limits.rows):
                end = first + math.prod(shape_of(box))
                parts = [
                    read(self._own_box(each, box), end)
                    for each, read in zip(self._variables, readers, strict=True)
                ]
                cache.drop_before(end)
                yield Rows.of(self._side_by_side(parts, shape_of(box)))

    def _set_dimensions(self, spec: ReadSpec) -> None:
        first, *others = self._variables
        sizes = {
            dim: size for each in reversed(self._variables) for dim, size in each.sizes.items()
        }
        spellings = {dim.casefold(): dim for dim in sizes} | {dim: dim for dim in sizes}
        features = [spellings.get(d, spellings.get(d.casefold(), d)) for d in spec.feature_dims]
        if odd := next((dim for dim in features if dim not in sizes), None):
            raise InputError(
                f"{self.name}: has no dimension {odd[:60]!r}, which --feature-dims names; "
                f"choose among {some_of(list(sizes), 8)}"
            )
        if not (features or others) and len(sizes) == 2 and spec.width not in (0, 1):
            features = list(sizes)[1:]
        self._features = {dim: sizes[dim] for dim in features}
        rows = [dim for dim in first.sizes if dim not in features]
        rows.sort(key=lambda dim: dim != self._stretch.dim)  # stretches follow each other in time
        if spec.inputs_grid and spec.inputs_grid.sizes.keys() == set(rows):
            rows = list(spec.inputs_grid.sizes)
        self._rows = {dim: sizes[dim] for dim in rows}
        for each in others:
            for dim, size in each.sizes.items():
                if dim not in first.sizes and dim not in features:
                    raise InputError(
                        f"{self.name}: {each.name} has the dimension {dim}, and {first.name} has "
                        "not; name it in --feature-dims or, if it numbers rows, put a variable "
                        "that has it first"
                    )
                if size != sizes[dim]:
                    raise InputError(
                        f"{self.name}: {dim} has the lengths {sizes[dim]:,} and {size:,}, in "
                        f"{each.path}:{each.name}; name variables of one grid"
                    )

    def _coordinate(self, name: str) -> Coordinate | None:
        found = (each.coordinates.get(name) for each in self._variables)
        return next(filter(None, found), None)

    def _rising(self) -> dict[str, bool | None]:
        def is_rising(found: Coordinate | None) -> bool | None:
            if not found or found.values.ndim != 1 or found.values.size < 2:
                return None
            values = found.values
            return bool(values[-1] > values[0]) if values.dtype.kind in "iuf" else None

        return {dim: is_rising(self._coordinate(dim)) for dim in self._rows}

    def _require_one_grid(self, spec: ReadSpec) -> None:
        """Other files and groups, and a file of true labels, have coordinates of their own."""
        seen: dict[str, Variable] = {}
        for each in self._variables:
            for name, own in each.coordinates.items():
                if not own.dims or self._stretch.dim in own.dims:
                    continue
                first = seen.setdefault(name, each)
                if first is not each and not own.is_like(first.coordinates[name]):
                    other = each.name if each.path == first.path else f"{each.path}:{each.name}"
                    raise InputError(
                        f"{first.path}: {first.name} and {other} have other values of {name}; "
                        "name variables of one grid"
                    )
        if grid := spec.inputs_grid:
            is_flipped = any(
                {grid.rising.get(d), up} == {True, False} for d, up in self._rising().items()
            )
            if is_flipped or (len(self._rows) > 1 and self._rows.keys() != grid.sizes.keys()):
                raise InputError(
                    f"{self.name}: its dimensions ({', '.join(self._rows)}) have other names or "
                    f"directions than the inputs' ({', '.join(grid.sizes)}); save it on their grid"
                )

    def _check_values(self, spec: ReadSpec) -> None:
        names, shapes = [each.name for each in self._variables], self._feature_shapes()
        width = sum(map(math.prod, shapes))
        if spec.width not in (0, ANY_WIDTH, width):
            each = [
                f"{name}({', '.join(v.sizes)})"
                for name, v in zip(names, self._variables, strict=True)
            ]
            raise InputError(
                f"{self.name}: gives {counted(width, 'value')} a row, from {some_of(each, 6)}, but "
                f"the model takes {spec.width:,}; name the dimensions within a row with "
                "--feature-dims, and all its variables after one colon"
            )
        self._require_order(spec, list(map(math.prod, shapes)))
        shape = shapes[0] if len(shapes) == 1 else (width,)
        if len(shapes) > len(set(shapes)) == 1 and shapes[0]:  # they are like an image's channels
            merged = len(shapes) * shapes[0][0], *shapes[0][1:]
            shape = merged if merged == spec.row_shape else (len(shapes), *shapes[0])
        dtypes = [each.coding.dtype for each in self._variables]
        dtype = next((each for each in dtypes if each.kind not in "biuf"), None)
        self.check_array((self.count, *(shape or (1,))), dtype or np.result_type(*dtypes), spec)
        self._keeps_types = bool(spec.fields) or spec.by_column or not spec.width

    def _require_order(self, spec: ReadSpec, widths: list[int]) -> None:
        """With a variable for each of the model's inputs, their names and sizes must not clash."""
        named = dict.fromkeys(spec.feature_names, 1) or spec.tensor_sizes
        inputs, sizes = list(map(exported_name, named)), named.values()
        if len(inputs) != len(widths) or len(inputs) < 2:
            return
        for each, width, name, size in zip(self._variables, widths, inputs, sizes, strict=True):
            own = exported_name(each.name.rpartition("/")[2])
            if (own != name and own in inputs) or size not in (0, width):
                raise InputError(
                    f"{self.name}: {each.name}, with {counted(width, 'value')}, would go to the "
                    f"model's input {name!r}, of {size:,}; name the variables in the order of its "
                    f"inputs, {some_of(list(named), 8)}"
                )

    def _follow(self, first: "GridShard") -> None:
        def layout(shard: GridShard) -> object:
            return set(shard._rows), shard._features, shard._feature_shapes()

        if self.part != first.part and not self._stretch.files[0].are_names_given:
            raise InputError(
                f"{self.name}: it is another variable than {first.name}; name the variables "
                "of a row after a colon, as in FOLDER:a,b"
            )
        if layout(self) != layout(first):
            raise InputError(
                f"{self.name}: its dimensions are not those of {first.name}; "
                "give every shard the same ones"
            )
        self._rows = {dim: self._rows[dim] for dim in first._rows}
        for dim in self._features:
            levels, theirs = self._coordinate(dim), first._coordinate(dim)
            if levels and theirs and not levels.is_like(theirs):
                raise InputError(
                    f"{self.name}: its {dim} has other values, or another order, than in "
                    f"{first.path}; save every shard on the same {dim}"
                )
        for own, other in zip(self._variables, first._variables, strict=True):
            if own.units != other.units:
                raise InputError(
                    f"{own.path}: its {own.name} has the units {own.units!r}, and in {other.path} "
                    f"{other.units!r}; convert it or, if they mean the same, spell them alike"
                )

    def _feature_shapes(self) -> list[tuple[int, ...]]:
        return [
            tuple(size for dim, size in self._features.items() if dim in each.sizes)
            for each in self._variables
        ]

    def _own_box(self, variable: Variable, box: Box) -> Box:
        parts = dict(zip(self._rows, box, strict=True))
        return tuple(parts.get(dim, slice(0, size)) for dim, size in variable.sizes.items())

    def _reader(
        self,
        variable: Variable,
        groups: Groups,
        first_time: int,
        cache: TileCache,
        span: tuple[int, int],
    ) -> Callable[[Box, int], NDArray[Any]]:
        """A function that takes a box on the variable's own axes, and the row after it."""
        stored, shape = groups.variable(variable.name), tuple(self._rows.values())
        dims = list(variable.sizes)
        shifts = [first_time if dim == self._stretch.dim else 0 for dim in dims]

        def in_file(box: Box) -> Box:
            return tuple(slice(p.start + n, p.stop + n) for p, n in zip(box, shifts, strict=True))

        def fetch(box: Box) -> NDArray[Any]:
            with refusing_damage(variable.path):
                return np.asarray(stored[box].values)

        def last_row_of(box: Box) -> int:
            ends = {dim: part.stop - n for dim, part, n in zip(dims, box, shifts, strict=True)}
            index = [ends.get(dim, size) - 1 for dim, size in self._rows.items()]
            return int(np.ravel_multi_index(index, shape)) if shape else 0

        if not variable.chunks:
            return lambda box, _: fetch(in_file(box))
        axes = [dims.index(dim) for dim in (*self._rows, *self._features) if dim in dims]
        tile = tile_shape(variable.chunks, stored.shape, axes, stored.dtype.itemsize)
        bounds = in_file(self._own_box(variable, _around(shape, *span)))
        tiled = TiledVariable(fetch, tile, bounds, last_row_of, cache)
        return lambda box, next_row: tiled.read(in_file(box), next_row)

    def _side_by_side(self, parts: list[NDArray[Any]], shape: tuple[int, ...]) -> NDArray[Any]:
        """The rows of a box of that shape, from each variable's stored values."""
        count, order, aligned = math.prod(shape), [*self._rows, *self._features], []
        for each, part in zip(self._variables, parts, strict=True):
            dims = list(each.sizes)
            values = each.coding.decode(part).transpose([dims.index(d) for d in order if d in dims])
            lacking = [at for at, dim in enumerate(self._rows) if dim not in dims]
            aligned.append(np.expand_dims(values, lacking))
        if len(aligned) == 1 and aligned[0].flags.c_contiguous:
            return aligned[0].reshape(count, -1)
        dtype = np.result_type(*aligned) if self._keeps_types else self.dtype
        widths = list(map(math.prod, self._feature_shapes()))
        if any(dim in self._features for dim in list(self._variables[0].sizes)[-1:]):
            rows = np.empty((count, sum(widths)), dtype)
        else:  # the kernels take columns too. The gap keeps them in different sets of the cache.
            rows = np.empty((sum(widths), count + _CACHE_LINE_VALUES), dtype)[:, :count].T
        for values, columns in zip(aligned, np.split(rows, np.cumsum(widths)[:-1], 1), strict=True):
            with np.errstate(over="ignore"):  # such a value makes its row invalid
                columns.reshape(shape + values.shape[len(shape) :])[...] = values
        return rows


def _around(shape: tuple[int, ...], start: int, stop: int) -> Box:
    """The smallest box that holds these rows."""
    box, step = [slice(0, size) for size in shape], math.prod(shape)
    for axis, size in enumerate(shape):
        step //= size
        box[axis] = slice(start // step % size, (stop - 1) // step % size + 1)
        if start // step != (stop - 1) // step:
            break
    return tuple(box)


def _coordinates(
    shards: Sequence[GridShard], dims: list[str]
) -> tuple[Any, list[MovingCoordinate]]:
    first = shards[0]
    for shard in shards[1:]:
        if not first._rows or list(shard._rows.values())[1:] != list(first._rows.values())[1:]:
            raise InputError(f"{shard.name}: its grid is not that of {first.path}, {NO_ONE_GRID}")
    # A file may serve several stretches, and is used from the first of them.
    leading = [each._variables[0] for each in shards if each.count and not each._stretch.starts[0]]
    others = {each.path: each for each in first._variables if each.path != first.path}
    return read_coordinates(
        [(each.path, each.name) for each in leading],
        [(each.path, each.name) for each in others.values()],
        dims,
    )
