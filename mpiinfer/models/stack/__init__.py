"""Files that hold weights and no graph, read as a plain stack of layers."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mpiinfer.activations import Array
from mpiinfer.models.builder import Builder
from mpiinfer.models.limits import Refusal
from mpiinfer.models.notes import ASSUMED, precision_notes
from mpiinfer.models.stack.functions import NAMES, Function, parse_function
from mpiinfer.models.stack.layers import BatchNorm, Layer, Layout, Linear, find_layers, listed
from mpiinfer.models.stack.order import HERE, Order, arrange
from mpiinfer.network import Network

_CHOICES = f"one of {', '.join(NAMES)}"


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
    items, guessed = _with_functions(order, function)

    names_in_order = (str(item) if isinstance(item, Function) else item.name for item in items)
    notes = [
        *precision_notes(a.dtype.name for a in arrays.values() if "float" in a.dtype.name),
        f"read as --layout {layout} --layers {','.join(names_in_order)}",
    ]
    if guessed and not given:
        notes.append(
            f"{ASSUMED} that {listed(guessed)} come{'s' * (len(guessed) == 1)} before the "
            "activation, which the file does not say; --layers sets the order"
        )
    if epsilons := {layer.epsilon for layer in layers if isinstance(layer, BatchNorm)}:
        notes.append(f"BatchNorm uses the framework's default epsilon, {min(epsilons):g}")
    return replace(_build(items, layout), notes=tuple(notes))


def _no_activation() -> Refusal:
    return Refusal(
        f"it holds weights, but not the function between its layers; give --activation, {_CHOICES}"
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


def _with_functions(
    order: Order, function: Function | None
) -> tuple[list[Layer | Function], list[str]]:
    """`function` goes before each later dense layer that has none. Also the norms it passed."""
    items: list[Layer | Function] = []
    guessed, is_due = [], False
    for item in order:
        if isinstance(item, str) or (is_due and isinstance(item, Linear)):
            named = parse_function(item) if isinstance(item, str) and item != HERE else function
            if named is None:
                raise _no_activation()
            if isinstance(item, Linear) and isinstance(items[-1], BatchNorm):
                guessed.append(items[-1].name)
            items.append(named)
            is_due = False
        if not isinstance(item, str):
            items.append(item)
            is_due |= isinstance(item, Linear)
    return items, guessed


def _build(items: list[Layer | Function], layout: Layout) -> Network:
    first = next(item for item in items if isinstance(item, Linear))
    builder = Builder(first.as_out_in(layout).shape[1])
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
