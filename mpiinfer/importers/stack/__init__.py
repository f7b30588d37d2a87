"""Files that hold weights and no graph, read as a plain stack of layers."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mpiinfer.config import ModelFile
from mpiinfer.errors import Refusal
from mpiinfer.importers.builder import Builder
from mpiinfer.importers.limits import require_small_file
from mpiinfer.importers.notes import precision_notes
from mpiinfer.importers.stack.files import read_npz, read_safetensors
from mpiinfer.importers.stack.functions import NAMES, Function, parse_function
from mpiinfer.importers.stack.layers import BatchNorm, Layer, Layout, Linear, find_layers, listed
from mpiinfer.importers.stack.order import HERE, Order, arrange, leaves_a_sequential
from mpiinfer.model.activations import Array
from mpiinfer.model.network import Network

_CHOICES = f"one of {', '.join(NAMES)}"


def read_stack(file: ModelFile) -> Network:
    path, layers, layout = file.path, file.layers, file.layout
    if layout not in (None, "out-in", "in-out"):
        raise Refusal(f"--layout is {layout!r}; give out-in or in-out")
    if isinstance(layers, str):
        layers = [name.strip() for name in layers.split(",") if name.strip()]
    require_small_file(path)
    arrays = read_npz(path) if path.suffix.lower() == ".npz" else read_safetensors(path)
    return build_stack(arrays, file.activation, layers, layout)  # type: ignore[arg-type]


def build_stack(
    arrays: dict[str, Array],
    activation: str | None,
    names: Sequence[str] | None,
    layout: Layout | None,
) -> Network:
    layers = find_layers(arrays)
    given = None if names is None else _named_order(names, layers)
    function = None if activation is None else parse_function(activation)
    if activation is not None and function is None:
        raise Refusal(f"--activation {activation[:40]!r} is unknown; give {_CHOICES}")
    if function is None and not any(isinstance(item, str) for item in given or ()):
        raise _no_activation()
    order, layout = arrange(layers, given, layout)
    is_spelled_out = bool(given) and _names_an_inner_function(order)
    items, guessed = _with_functions(order, function, is_spelled_out)

    _require_no_guess(items, guessed, is_given=bool(given))

    stored_types = {array.dtype.name for array in arrays.values() if "float" in array.dtype.name}
    is_float64 = "float64" in stored_types
    notes = [
        *([] if is_float64 else precision_notes(stored_types)),
        f"read as a plain stack: --layout {layout} --layers {_as_layers(items)}",
    ]
    if epsilons := {layer.epsilon for layer in layers if isinstance(layer, BatchNorm)}:
        notes.append(f"BatchNorm uses the framework's default epsilon, {min(epsilons):g}")
    return replace(_build(items, layout, is_float64), notes=tuple(notes))


def _no_activation() -> Refusal:
    return Refusal(
        f"it holds weights, but not the function between its layers; give --activation, {_CHOICES}"
    )


def _as_layers(items: list[Layer | Function]) -> str:
    return ",".join(str(item) if isinstance(item, Function) else item.name for item in items)


def _require_no_guess(
    items: list[Layer | Function], guessed: list[BatchNorm], is_given: bool
) -> None:
    """`guessed` are the norms whose place beside an activation the file does not show."""
    dense = [item for item in items if isinstance(item, Linear)]
    pairs = [] if is_given else list(itertools.pairwise(dense))
    ends = {first: second for first, second in pairs if leaves_a_sequential(first, second)}
    other = list(items)
    if guessed:
        question = f"the activation comes before {listed(norm.name for norm in guessed)} or after"
        for at in map(items.index, guessed):
            other[at], other[at + 1] = items[at + 1], items[at]
    elif ends:
        question = f"an activation follows {listed(layer.name for layer in ends)}"
        for first, second in ends.items():
            for at in range(items.index(first), items.index(second)):
                other[at] = (
                    Function("identity", None) if isinstance(items[at], Function) else items[at]
                )
    else:
        return
    raise Refusal(
        f"whether {question} cannot be told from the file; give --layers {_as_layers(items)} "
        f"or --layers {_as_layers(other)}"
    )


def _named_order(names: Sequence[str], layers: list[Layer]) -> Order:
    by_name = {name: layer for layer in layers for name in (layer.key, layer.name)}
    for name in names:
        if name not in by_name and not parse_function(name):
            raise Refusal(
                f"--layers names {name[:60]!r}, which is no activation, and none of its layers: "
                f"{listed((layer.name for layer in layers), 40)}"
            )
    order: Order = [by_name.get(name, name) for name in names]
    if missing := [layer.name for layer in layers if layer not in order]:
        raise Refusal(f"--layers leaves {listed(missing)} over; name every layer")
    return order


def _names_an_inner_function(order: Order) -> bool:
    places = [at for at, item in enumerate(order) if isinstance(item, Linear)]
    return any(isinstance(item, str) for item in order[places[0] : places[-1]])


def _with_functions(
    order: Order, function: Function | None, is_spelled_out: bool
) -> tuple[list[Layer | Function], list[BatchNorm]]:
    """`function` goes before each later dense layer that has none. Also the norms it passed."""
    items: list[Layer | Function] = []
    guessed, is_due = [], False
    for item in order:
        if isinstance(item, Linear) and is_due and is_spelled_out:
            if function:
                raise Refusal(
                    f"--layers names some activations, but none before {item.name[:60]}; "
                    "name that one too, or leave --activation out if there is none"
                )
        elif isinstance(item, str) or (is_due and isinstance(item, Linear)):
            named = parse_function(item) if isinstance(item, str) and item != HERE else function
            if named is None:
                raise _no_activation()
            if isinstance(item, Linear) and isinstance(items[-1], BatchNorm):
                guessed.append(items[-1])
            items.append(named)
            is_due = False
        if not isinstance(item, str):
            items.append(item)
            is_due |= isinstance(item, Linear)
    return items, guessed


def _build(items: list[Layer | Function], layout: Layout, is_float64: bool) -> Network:
    first = next(item for item in items if isinstance(item, Linear))
    builder = Builder(first.as_out_in(layout).shape[1], is_float64)
    cells = builder.input
    for item in items:
        if isinstance(item, Function):
            cells = item.apply(builder, cells)
        elif isinstance(item, Linear):
            cells = builder.dense(cells, item.as_out_in(layout))
            cells = builder.scale(cells, shift=0 if item.bias is None else item.bias)
        else:
            if len(item.mean) != len(cells) or item.variance.min() < 0:
                raise Refusal(
                    f"{item.name[:60]} is no BatchNorm of the {len(cells)} values at its place; "
                    "check the order, which --layers sets"
                )
            factor = item.gain / np.sqrt(item.variance + item.epsilon)
            cells = builder.scale(cells, item.mean, factor, item.bias)
    return builder.finish(cells)
