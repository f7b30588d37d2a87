"""Works out the layers' order and orientation from their names and shapes, or refuses to guess."""

import itertools
import re
from collections.abc import Iterator, Sequence

from mpiinfer.errors import Refusal
from mpiinfer.importers.stack.layers import EXPORT_A_GRAPH, BatchNorm, Layer, Layout, Linear, listed

HERE = "the activation"  # stands in an order where the file shows its place
Order = list[Layer | str]

_MAX_FAMILIES = 7
_FIRST = re.compile(r"(?<![a-z])(in|inp|input|first|stem|enc|encoder)(?![a-z])", re.IGNORECASE)
_LAST = re.compile(
    r"(?<![a-z])(out|output|head|last|final|classifier|logits|dec|decoder)(?![a-z])", re.IGNORECASE
)
_LAYOUT_BY_KEY: dict[Layout, re.Pattern[str]] = {
    "out-in": re.compile(r"(^|\.)weight$"),  # PyTorch
    "in-out": re.compile("kernel|coefs"),  # Keras, Flax, scikit-learn
}


def arrange(
    layers: list[Layer], given: Order | None, layout: Layout | None
) -> tuple[Order, Layout]:
    dense = [layer for layer in given or layers if isinstance(layer, Linear)]
    families = [dense] if given else _families(dense)
    if len(families) > _MAX_FAMILIES:
        raise _unclear_order(layers)
    layouts = [layout] if layout else list(_LAYOUT_BY_KEY)
    chains = {each: found for each in layouts if (found := _chains(families, each))}
    if not chains:
        shapes = listed(f"{layer.key} {layer.weight.shape}" for layer in itertools.chain(*families))
        raise Refusal(
            f"its weights and biases do not form one chain: {shapes}; check the order, which "
            f"--layers sets, and --layout; or {EXPORT_A_GRAPH}"
        )
    usual = [each for each in chains if all(_LAYOUT_BY_KEY[each].search(d.key) for d in dense)]
    layout, *others = usual or chains
    if others and any(layer.weight.size > 1 for layer in dense):
        raise Refusal(
            "its weights fit both as (out, in) and as (in, out); give --layout out-in for "
            "PyTorch's, or --layout in-out for scikit-learn's and Keras's"
        )
    if given:
        return given, layout
    if len(chains[layout]) > 1:
        raise _unclear_order(layers)
    (chain,) = chains[layout]
    _require_even_steps(chain, layers)
    return _with_norms(chain, layers, layout), layout


def _unclear_order(layers: Sequence[Layer], what: str = "the order of its layers") -> Refusal:
    names = listed((layer.name for layer in sorted(layers, key=_numbers)), 40)
    return Refusal(
        f"{what} cannot be told from the file; list the layers in running order with --layers, "
        f"and each activation in its place, as in fc1,relu,fc2. In no order, they are {names}"
    )


def _pattern(layer: Layer) -> str:
    """Keras counts dense, dense_1, dense_2. But a plain fc may come before fc1, or after."""
    return re.sub(r"\d+", "#", re.sub(r"(?<=dense)_\d+|(?<=normalization)_\d+", "", layer.name))


def _numbers(layer: Layer) -> list[int]:
    return [int(digits[:18]) for digits in re.findall(r"[0-9]+", layer.name)]


def _families(dense: list[Linear]) -> list[list[Linear]]:
    """Layers whose names agree up to a number run in the order of their numbers."""
    families: dict[str, list[Linear]] = {}
    for layer in sorted(dense, key=_numbers):
        families.setdefault(re.sub("#.*", "#", _pattern(layer)), []).append(layer)
    for family in families.values():
        for first, second in itertools.pairwise(family):  # block.0.up beside block.0.down
            if _pattern(first) != _pattern(second) and _numbers(first)[:1] == _numbers(second)[:1]:
                raise _unclear_order(dense)
    return list(families.values())


def _chains(families: list[list[Linear]], layout: Layout) -> list[list[Linear]]:
    """The orders of families in which widths match. Names such as `head` settle a tie."""

    def links(first: Linear, second: Linear) -> bool:
        return len(first.as_out_in(layout)) == len(second.as_out_in(layout).T)

    for family in families:
        biased = (layer for layer in family if layer.bias is not None)
        if any(len(layer.as_out_in(layout)) != len(layer.bias) for layer in biased):  # type: ignore[arg-type]
            return []
        if not all(itertools.starmap(links, itertools.pairwise(family))):
            return []
    orders = [
        order
        for order in itertools.permutations(families)
        if all(links(first[-1], second[0]) for first, second in itertools.pairwise(order))
    ]

    def stage(family: list[Linear]) -> int:
        return bool(_LAST.search(family[0].name)) - bool(_FIRST.search(family[0].name))

    by_name = [order for order in orders if list(map(stage, order)) == sorted(map(stage, order))]
    return [list(itertools.chain(*order)) for order in by_name or orders]


def _modules_between(first: Layer, second: Layer) -> int | None:
    """Known if both are numbered in one container, such as a Sequential."""
    before, after = _numbers(first), _numbers(second)
    if before and after and (_pattern(first), before[:-1]) == (_pattern(second), after[:-1]):
        return after[-1] - before[-1] - 1
    return None


def leaves_a_sequential(first: Linear, second: Linear) -> bool:
    """Its keys cannot show whether an activation ends it, and an encoder often has none."""
    is_numbered = re.fullmatch(r".+\.\d+", first.name) is not None
    return is_numbered and _modules_between(first, second) is None


def _require_even_steps(chain: list[Linear], layers: list[Layer]) -> None:
    """Layers 0, 2, 3 have no activation between the last two, or one is missing."""
    if any(layer.key.startswith("arr_") for layer in chain):
        return
    has_room: dict[str, set[bool]] = {}
    for first, second in itertools.pairwise(chain):
        if (between := _modules_between(first, second)) is not None:
            has_room.setdefault(_pattern(first), set()).add(between > 0)
    if any(len(kinds) > 1 for kinds in has_room.values()):
        raise _unclear_order(layers, "its layers are numbered unevenly, so where activations go")


def _with_norms(chain: list[Linear], layers: list[Layer], layout: Layout) -> Order:
    widths = [chain[0].as_out_in(layout).shape[1], *(len(d.as_out_in(layout)) for d in chain)]
    norms = sorted((layer for layer in layers if isinstance(layer, BatchNorm)), key=_numbers)
    gaps: list[Order] = [[] for _ in widths]  # gap i lies before dense layer i
    for family in {_pattern(norm): None for norm in norms}:
        members = [norm for norm in norms if _pattern(norm) == family]
        siblings = [(at, layer) for at, layer in enumerate(chain) if _pattern(layer) == family]
        if siblings:
            places = [
                siblings[0][0] + sum(_numbers(layer) < _numbers(norm) for _, layer in siblings)
                for norm in members
            ]
        else:
            places = list(_first_fit(members, list(enumerate(widths))))
            from_the_end = list(_first_fit(members[::-1], list(enumerate(widths))[::-1]))
            if len(places) < len(members) or places != from_the_end[::-1]:
                raise _unclear_order(layers, f"the place of {members[0].name[:60]}")
        for norm, place in zip(members, places, strict=True):
            if gaps[place]:
                raise _unclear_order(layers, f"the place of {norm.name[:60]}")
            gaps[place] = _around(norm, chain, place, layers)
    return [*gaps[0], *(item for d, gap in zip(chain, gaps[1:], strict=True) for item in (d, *gap))]


def _first_fit(norms: list[BatchNorm], gaps: list[tuple[int, int]]) -> Iterator[int]:
    remaining = iter(gaps)
    for norm in norms:
        yield from itertools.islice((at for at, width in remaining if width == len(norm.mean)), 1)


def _around(norm: BatchNorm, chain: list[Linear], place: int, layers: list[Layer]) -> Order:
    """A Sequential's numbers can show on which side of the BatchNorm its activation is."""
    before = _modules_between(chain[place - 1], norm) if place else None
    after = _modules_between(norm, chain[place]) if place < len(chain) else None
    if before is None and after == 0 and place > 0:
        return [HERE, norm]
    if before is None or (before == 0 and (after == 0 or place == len(chain))):
        return [norm]
    if before == 0:
        return [norm, HERE]
    if after == 0:
        return [HERE, norm]
    raise _unclear_order(layers, f"whether {norm.name[:60]} comes before the activation or after")
