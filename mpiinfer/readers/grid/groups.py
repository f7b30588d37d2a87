"""Find a file's variables and coordinates by name, in any of its groups."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mpiinfer.readers.grid import files
from mpiinfer.rows.grid import BOUNDS, linked_names


class Groups(dict[str, Any]):
    """A file's groups by name, each opened when it is first asked for."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self.path, self._stack = path, stack

    def __missing__(self, group: str) -> Any:
        self[group] = self._stack.enter_context(files.open_group(self.path, group))
        return self[group]

    def spelled(self, given: str) -> str | None:
        """The variable's own name, if it is there. Letter case matters only to tell two apart."""
        group, _, name = given.rpartition("/")
        known = self[group].variables
        near = [name] if name in known else [n for n in known if n.casefold() == name.casefold()]
        return f"{group}/{near[0]}".lstrip("/") if len(near) == 1 else None

    def variable(self, name: str) -> Any:
        group, _, own = name.rpartition("/")
        return self[group].variables[own]

    def coordinate(self, name: str, group: str) -> Any:
        return self[group].variables.get(name, self[""].variables.get(name))


def data_names(dataset: Any, *more_links: str) -> list[str]:
    """The variables that are not there to describe the grid."""
    describing, links = set(dataset.sizes), ("grid_mapping", *BOUNDS, *more_links)
    for each in (dataset, *dataset.variables.values()):
        describing.update(linked_names(each.attrs, "coordinates", *links))
    return [name for name in dataset.variables if name not in describing]
