"""What flows along a graph's edges while it is read, and the node that an operator is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mpiinfer.errors import Refusal
from mpiinfer.importers.builder import Builder
from mpiinfer.importers.limits import MAX_WEIGHTS, require_within
from mpiinfer.model.activations import Array


@dataclass(frozen=True, eq=False)
class Rows:
    """A tensor that depends on the input, as the builder's cells for a batch of one row."""

    cells: Array
    axis: int | None  # the one that grows with the batch; a batch fixed at 1 may lose it
    is_float: bool = True
    is_whole: bool = False  # a float that is known to hold whole numbers
    names: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Classes:
    """The name of the largest of `cells`."""

    cells: Array
    names: Array


Tensor = Rows | Array  # an array is a constant


class MixesRows(Refusal):
    def __init__(self) -> None:
        super().__init__(
            "it mixes rows, or treats them by their place in the batch; export a model whose "
            "answer for a row depends on that row alone, with the rows on its first axis"
        )


@dataclass(frozen=True)
class Node:
    inputs: list[Any]  # None for one that is left out
    attributes: dict[str, Any]
    output_count: int
    opset: int
    batch: int
    builder: Builder

    def input(self, index: int) -> Any:
        return self.inputs[index] if index < len(self.inputs) else None

    def setting(self, name: str, index: int | None = None, default: Any = None) -> Any:
        """An attribute, which later opsets may have made the constant input number `index`."""
        value = None if index is None else self.input(index)
        if value is None:
            return self.attributes.get(name, default)
        if not isinstance(value, np.ndarray):
            raise Refusal(f"its {name} must be constant, not computed from the rows; export it so")
        return value.tolist()

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        """The shape that the whole batch has."""
        if not isinstance(tensor, Rows):
            return tensor.shape
        sizes = enumerate(tensor.cells.shape)
        return tuple(size * self.batch if axis == tensor.axis else size for axis, size in sizes)

    def aligned(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], int | None]:
        """The tensors at one rank, with constants cut to one row; and their common batch axis."""
        rank = max(array_of(tensor).ndim for tensor in tensors)
        padded = [with_new_axes(t, range(rank - array_of(t).ndim)) for t in tensors]
        axes = {tensor.axis for tensor in padded if isinstance(tensor, Rows)} - {None}
        if len(axes) > 1:
            raise MixesRows
        axis = axes.pop() if axes else None
        return [t if isinstance(t, Rows) else one_row_of(t, axis, self.batch) for t in padded], axis

    def cells(self, tensor: Tensor) -> Array:
        return tensor.cells if isinstance(tensor, Rows) else self.builder.constant(tensor)


Operator = Callable[[Node], Any]  # gives its one output, or a tuple of them


def array_of(tensor: Tensor) -> Array:
    return tensor.cells if isinstance(tensor, Rows) else tensor


def require_small(shape: Sequence[int]) -> None:
    require_within(int(np.prod(shape, dtype=object)), MAX_WEIGHTS, "values in one tensor")


def one_row_of(constant: Array, axis: int | None, batch: int) -> Array:
    """A constant may be as long as the batch, if it is the same for each row."""
    if axis is None or constant.shape[axis] == 1:
        return constant
    if constant.shape[axis] % batch:
        raise MixesRows
    split = constant.reshape(*constant.shape[:axis], batch, -1, *constant.shape[axis + 1 :])
    first = split.take([0], axis)
    if (split != first).any():
        raise MixesRows
    return first.squeeze(axis)


def own_axes(tensor: Tensor, axes: Sequence[int]) -> tuple[int, ...]:
    """`axes`, counted from the front. None of them may run across the rows."""
    axes = np.lib.array_utils.normalize_axis_tuple(tuple(axes), array_of(tensor).ndim)
    if isinstance(tensor, Rows) and tensor.axis in axes:
        raise MixesRows
    return axes


def rearranged(tensor: Tensor, array: Array, moved: Callable[[int], int] = int) -> Tensor:
    """`array` in the place of the tensor's own. `moved` says where an old axis is now."""
    if not isinstance(tensor, Rows):
        return np.asarray(array)
    axis = None if tensor.axis is None else moved(tensor.axis)
    return replace(tensor, cells=np.asarray(array), axis=axis, names=())


def with_new_axes(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    array = np.expand_dims(array_of(tensor), tuple(axes))
    new = {axis % array.ndim for axis in axes}
    old = [axis for axis in range(array.ndim) if axis not in new]
    return rearranged(tensor, array, old.__getitem__)


def without_axes(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    array = np.squeeze(array_of(tensor), tuple(axes))
    return rearranged(tensor, array, lambda axis: axis - sum(gone < axis for gone in axes))


def transposed(tensor: Tensor, order: Sequence[int] | None = None) -> Tensor:
    order = list(order or reversed(range(array_of(tensor).ndim)))
    return rearranged(tensor, array_of(tensor).transpose(order), order.index)
