"""Find a file's variables and coordinates by name, in any of its groups."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpiinfer.errors import InputError
from mpiinfer.formatting import some_of
from mpiinfer.grid import BOUNDS, linked_names
from mpiinfer.readers.grid import files


class Groups(dict[str, Any]):
    """A file's groups by name, each opened when it is first asked for."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self._path, self._stack = path, stack

    def __missing__(self, group: str) -> Any:
        self[group] = self._stack.enter_context(files.open_group(self._path, group))
        return self[group]

    def spelled(self, given: str) -> str:
        """The variable's own name. Letter case matters only where it tells two apart."""
        group, _, name = given.rpartition("/")
        known = self[group].variables
        near = [name] if name in known else [n for n in known if n.casefold() == name.casefold()]
        if len(near) != 1:
            raise InputError(
                f"{self._path}: has no variable {given[:60]!r}; "
                f"choose among {some_of(data_names(self[group]) or ['those of its groups'], 8)}"
            )
        return f"{group}/{near[0]}".lstrip("/")

    def variable(self, name: str) -> Any:
        group, _, own = name.rpartition("/")
        return self[group].variables[own]

    def is_rising(self, dim: str, beside: str) -> bool | None:
        """None unless the dimension has several numbers for coordinates."""
        found = self._coordinate(dim, beside)
        if found is None or found.ndim != 1 or found.size < 2 or found.dtype.kind not in "iuf":
            return None
        with files.refusing_damage(self._path):
            return bool(found[-1].values > found[0].values)

    def _coordinate(self, dim: str, beside: str) -> Any:
        return self[beside.rpartition("/")[0]].variables.get(dim, self[""].variables.get(dim))

    def values_of(self, dim: str, beside: str) -> NDArray[Any] | None:
        found = self._coordinate(dim, beside)
        with files.refusing_damage(self._path):
            return None if found is None else np.asarray(found.values)


def data_names(dataset: Any) -> list[str]:
    """The variables that are not there to describe the grid."""
    describing = set(dataset.sizes)
    for each in (dataset, *dataset.variables.values()):
        describing.update(linked_names(each.attrs, "coordinates", "grid_mapping", *BOUNDS))
    return [name for name in dataset.variables if name not in describing]
