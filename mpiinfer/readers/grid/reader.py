"""Variables on a grid as rows: each point is one, with the variables' values side by side."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from mpiinfer.errors import InputError
from mpiinfer.formatting import counted, exported_name, some_of
from mpiinfer.grid import Box, Grid, boxes, shape_of
from mpiinfer.readers.base import ANY_WIDTH, Chunk, ChunkLimits, ReadSpec, Shard, ShareOut
from mpiinfer.readers.conventions import Coding
from mpiinfer.readers.grid import files
from mpiinfer.readers.grid.coordinates import NO_ONE_GRID, read_coordinates
from mpiinfer.readers.grid.groups import Groups, data_names
from mpiinfer.readers.grid.tiles import TileCache, TiledVariable, tile_shape

_CACHE_LINE_VALUES = 16


class Variable(NamedTuple):
    name: str  # after any groups, as in forecast/t
    sizes: dict[str, int]  # of its dimensions, in its own order
    chunks: tuple[int, ...] | None  # if it is compressed
    coding: Coding
    units: str


class GridShard(Shard):
    grid: Grid

    def __init__(self, path: Path, spec: ReadSpec) -> None:
        super().__init__(path, spec)
        with ExitStack() as stack, files.quietly():
            groups = Groups(path, stack)
            if not path.is_dir():
                files.require_whole_classic(path, groups[""])
            names = [name.strip().strip("/") for name in spec.dataset.split(",") if name.strip()]
            names = list(map(groups.spelled, names)) or self._only_choice(groups[""], spec)
            self.part = ",".join(names)
            self.name = f"{path}:{self.part}"
            self._variables = [self._described(name, groups.variable(name)) for name in names]
            self._set_dimensions(spec)
            self._levels = {dim: groups.values_of(dim, names[0]) for dim in self._features}
            self._are_features_named, self._is_named = bool(spec.feature_dims), bool(spec.dataset)
            self._rising = {dim: groups.is_rising(dim, names[0]) for dim in self._rows}
            self._require_one_grid(groups, spec)
        self.count = math.prod(self._rows.values())
        self._check_values(spec)
        if path.is_dir():
            self.files = [path / name for name in names]

    @classmethod
    def load_libraries(cls, path: Path) -> None:
        files.load_libraries(path)

    @classmethod
    def finish_opening(cls, shards: list[Self], share_out: ShareOut) -> None:
        """Give every shard the first one's order of dimensions, and join them along the first."""
        first = shards[0]
        for shard in shards[1:]:
            shard._follow(first)
        dims = [*first._rows, *first._features]
        sizes = dict(first._rows)
        for dim in list(sizes)[:1]:
            sizes[dim] = sum(shard._rows[dim] for shard in shards)
        order = [dim for each in first._variables for dim in each.sizes]
        names = tuple(each.name for each in first._variables)
        levels = tuple(first._features) if first._are_features_named else ()
        coordinates = partial(_coordinates, shards, dims)
        first.grid = Grid(
            sizes,
            first._features,
            levels,
            tuple(dict.fromkeys(order)),
            names,
            first._rising,
            coordinates,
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

    def read(self, start: int, stop: int, limits: ChunkLimits) -> Iterator[Chunk]:
        with ExitStack() as stack:
            groups, cache = Groups(self.path, stack), stack.enter_context(TileCache())
            with files.quietly():
                readers = [
                    self._reader(each, groups.variable(each.name), cache, start, stop)
                    for each in self._variables
                ]
            for first, box in boxes(list(self._rows.values()), start, stop, limits.rows):
                end = first + math.prod(shape_of(box))
                parts = [
                    read(self._own_box(each, box), end)
                    for each, read in zip(self._variables, readers, strict=True)
                ]
                cache.drop_before(end)
                yield Chunk(self._side_by_side(parts, shape_of(box)), [])

    def _only_choice(self, dataset: Any, spec: ReadSpec) -> list[str]:
        """With no names given: the model's inputs by name, or the only variable."""
        names = data_names(dataset)
        by_input = {exported_name(name): name for name in dataset.variables}
        inputs = list(map(exported_name, spec.feature_names or spec.tensor_sizes))
        if len(inputs) > 1 and set(inputs) <= by_input.keys():
            return [by_input[name] for name in inputs]
        if len(names) == 1:
            return names
        if not names:
            raise InputError(
                f"{self.path}: holds no variable outside any groups; "
                f"name one as in {self.path}:group/name"
            )
        raise InputError(
            f"{self.path}: has several variables; name those of a row among {some_of(names, 8)}, "
            f"in the model's order, as in {self.path}:{names[0]},{names[1]}"
        )

    def _described(self, name: str, variable: Any) -> Variable:
        place = f"{self.path}:{name}"
        if len(set(variable.dims)) < variable.ndim:
            raise InputError(f"{place}: has one dimension twice; give each axis its own")
        coding = Coding(place, variable.attrs, variable.dtype, is_netcdf=not self.path.is_dir())
        self.notes += coding.notes(name)
        units = str(variable.attrs.get("units", ""))
        return Variable(
            name, dict(variable.sizes), files.compressed_chunks(variable), coding, units
        )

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
                        f"{self.name}: {dim} has the lengths {sizes[dim]:,} and {size:,} in "
                        "different groups; name variables of one grid"
                    )

    def _require_one_grid(self, groups: Groups, spec: ReadSpec) -> None:
        """Other groups, and a file of true labels, have coordinates of their own."""
        first, *others = self._variables
        for each in others:
            is_apart = each.name.rpartition("/")[0] != first.name.rpartition("/")[0]
            for dim in each.sizes if is_apart else ():
                if not _are_alike(*(groups.values_of(dim, v.name) for v in (first, each))):
                    raise InputError(
                        f"{self.name}: {first.name} and {each.name} have other values of {dim}; "
                        "name variables of one grid"
                    )
        if grid := spec.inputs_grid:
            is_flipped = any(
                {grid.rising.get(d), up} == {True, False} for d, up in self._rising.items()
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
                "--feature-dims, and all its variables from one file"
            )
        self._require_order(spec, list(map(math.prod, shapes)))
        shape = shapes[0] if len(shapes) == 1 else (width,)
        if len(shapes) > len(set(shapes)) == 1 and shapes[0]:  # they are like an image's channels
            merged = len(shapes) * shapes[0][0], *shapes[0][1:]
            shape = merged if merged == spec.row_shape else (len(shapes), *shapes[0])
        dtypes = [each.coding.dtype for each in self._variables]
        dtype = next((each for each in dtypes if each.kind not in "biuf"), None)
        self.check_array((self.count, *(shape or (1,))), dtype or np.result_type(*dtypes), spec)
        self._keeps_types = bool(spec.fields) or not spec.width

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

        if self.part != first.part and not self._is_named:
            raise InputError(
                f"{self.name}: it is another variable than {first.name}; shards follow each "
                "other, and the variables of a row must be in one file"
            )
        if layout(self) != layout(first):
            raise InputError(
                f"{self.name}: its dimensions are not those of {first.name}; "
                "give every shard the same ones"
            )
        self._rows = {dim: self._rows[dim] for dim in first._rows}
        for dim, levels in self._levels.items():
            if not _are_alike(levels, first._levels[dim]):
                raise InputError(
                    f"{self.name}: its {dim} has other values, or another order, than in "
                    f"{first.path}; save every shard on the same {dim}"
                )
        for own, theirs in zip(self._variables, first._variables, strict=True):
            if own.units != theirs.units:
                self.notes.append(
                    f"{own.name} is in {own.units!r}, and in the first shard {theirs.units!r}"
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
        self, variable: Variable, stored: Any, cache: TileCache, start: int, stop: int
    ) -> Callable[[Box, int], NDArray[Any]]:
        """A function that takes a box on the variable's own axes, and the row after it."""

        def fetch(box: Box) -> NDArray[Any]:
            with files.refusing_damage(self.path):
                return np.asarray(stored[box].values)

        def last_row_of(box: Box) -> int:
            ends = {dim: part.stop for dim, part in zip(variable.sizes, box, strict=True)}
            index = [ends.get(dim, size) - 1 for dim, size in self._rows.items()]
            return int(np.ravel_multi_index(index, shape)) if shape else 0

        if not variable.chunks:
            return lambda box, _: fetch(box)
        shape, dims = tuple(self._rows.values()), list(variable.sizes)
        axes = [dims.index(dim) for dim in (*self._rows, *self._features) if dim in dims]
        tile = tile_shape(variable.chunks, stored.shape, axes, stored.dtype.itemsize)
        bounds = self._own_box(variable, _around(shape, start, stop))
        return TiledVariable(fetch, tile, bounds, last_row_of, cache).read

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


def _are_alike(one: NDArray[Any] | None, other: NDArray[Any] | None) -> bool:
    if one is None or other is None:  # a dimension need not have coordinates
        return True
    if one.shape == other.shape and one.dtype.kind == other.dtype.kind == "f":
        return bool(np.allclose(one, other, rtol=1e-6, atol=0, equal_nan=True))
    return bool(np.array_equal(one, other))


def _around(shape: tuple[int, ...], start: int, stop: int) -> Box:
    """The smallest box that holds these rows."""
    box, step = [slice(0, size) for size in shape], math.prod(shape)
    for axis, size in enumerate(shape):
        step //= size
        box[axis] = slice(start // step % size, (stop - 1) // step % size + 1)
        if start // step != (stop - 1) // step:
            break
    return tuple(box)


def _coordinates(shards: Sequence[GridShard], dims: list[str]) -> Any:
    first = shards[0]
    for shard in shards[1:]:
        if not first._rows or list(shard._rows.values())[1:] != list(first._rows.values())[1:]:
            raise InputError(f"{shard.name}: its grid is not that of {first.path}, {NO_ONE_GRID}")
    with_rows = [(each.path, each._variables[0].name) for each in shards if each.count]
    return read_coordinates(with_rows, dims)
