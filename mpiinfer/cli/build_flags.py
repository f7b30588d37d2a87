"""`mpiinfer config`: how to build against the C library that came with this install."""

import shlex
from collections.abc import Sequence

from mpiinfer.support.resources import library_prefix


def build_flags(wanted: Sequence[str]) -> str:
    """Quoted as a shell or a Makefile needs, but for a lone path, which goes within "$(...)"."""
    prefix = library_prefix()
    libraries = prefix / "lib"
    flags = {
        "cflags": [f"-I{prefix / 'include'}"],
        "libs": [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lmpiinfer"],
    }
    paths = {
        "cmake-dir": [str(libraries / "cmake" / "mpiinfer")],
        "fortran-source": [str(prefix / "share" / "mpiinfer" / "mpiinfer.f90")],
    }
    words = [word for name in wanted for word in (flags | paths)[name]]
    is_lone_path = len(wanted) == 1 and wanted[0] in paths
    return f"{words[0] if is_lone_path else shlex.join(words)}\n"
