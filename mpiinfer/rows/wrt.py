"""Which inputs a Jacobian is with respect to, and what they are called."""

import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import NamedTuple

from mpiinfer.errors import InputError
from mpiinfer.model.base import Model
from mpiinfer.model.fields import value_names
from mpiinfer.rows.matching import ColumnFinder, NoMatch
from mpiinfer.support.formatting import some_of

_POSITIONS = re.compile(r"([0-9]{1,9})(?: ?- ?([0-9]{1,9}))?")
_Groups = Sequence[tuple[str, int]]  # the names and sizes of inputs that lie side by side


class JacobianNames(NamedTuple):
    outputs: tuple[str, ...]
    inputs: tuple[str, ...]

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(f"d{output}/d{each}" for output in self.outputs for each in self.inputs)


def choose_inputs(
    model: Model, wrt: Iterable[object] | None, in_the_data: _Groups = (), option: str = "--wrt"
) -> Mapping[int, str]:
    """The name at each chosen position, in the order given.

    An input has the model's own name or, where that tells little, that of its column or variable.
    """
    own = [(name, 1) for name in model.feature_names] or list(model.tensor_sizes.items())
    namings = [own, in_the_data] if model.feature_names or len(own) > 1 else [in_the_data, own]
    namings = [each for each in namings if sum(size for _, size in each) == model.inputs]
    namings = namings or [[("input", model.inputs)]]
    names = [name for group in namings[0] for name in value_names(*group)]
    if wrt is None:
        return dict(enumerate(names))
    known = _Names(namings)
    chosen: dict[int, str] = {}
    for word in wrt:
        places = known.places_of(word, option)
        if not places or not 0 <= places[0] <= places[-1] < model.inputs:
            raise InputError(
                f"{option} names {str(word)[:60]!r}, which is none of the model's inputs; choose "
                f"among {some_of(names, 8)}, or their positions, 0 to {model.inputs - 1:,}"
            )
        if twice := [names[place] for place in places if place in chosen]:
            raise InputError(f"{option} picks {twice[0][:60]!r} twice; name each input once")
        chosen |= {place: names[place] for place in places}
    if not chosen:
        raise InputError(f"{option} is empty; name an input, or leave it out for all")
    return chosen


class _Names:
    def __init__(self, namings: Sequence[_Groups]) -> None:
        """Of two inputs with one name, the earlier naming's counts, as it does in the results."""
        self._places: dict[str, Sequence[int]] = {}
        for groups in namings:
            first = 0
            for name, size in groups:
                self._places.setdefault(name, range(first, first + size))
                for place, each in enumerate(value_names(name, size), first):
                    self._places.setdefault(each, [place])
                first += size
        self._names = list(self._places)
        self._finder = ColumnFinder(self._names)

    def places_of(self, word: object, option: str) -> Sequence[int]:
        """In rising order. A number is a position, and a text may be that or a name."""
        if isinstance(word, numbers.Integral) and not isinstance(word, bool):
            return [int(word)]
        if not isinstance(word, str):
            return []
        named, match = self._named(word.strip()), _POSITIONS.fullmatch(word.strip())
        if not match or (named and option != "--wrt"):
            return named
        counted = range(int(match[1]), int(match[2] or match[1]) + 1)
        is_position = any(counted.stop - 1 in places for places in self._places.values())
        if named and is_position and list(named) != list(counted):
            raise InputError(
                f"{option} {word} may be that position, or the input of that name at {named[0]}; "
                f"give a range, {counted[0]}-{counted[-1]} or {named[0]}-{named[-1]}"
            )
        return named or counted

    def _named(self, word: str) -> Sequence[int]:
        if "*" in word and word not in self._places:
            pattern = word.casefold().replace("[", "[[]")
            fitting = (name for name in self._names if fnmatchcase(name.casefold(), pattern))
            return sorted({place for name in fitting for place in self._places[name]})
        with suppress(NoMatch):
            if (found := self._finder.find(word)) is not None:
                return self._places[self._names[found]]
        return []
