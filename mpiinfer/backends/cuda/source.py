"""The CUDA sources as NVRTC gets them."""

import re
import sys
from pathlib import Path

from mpiinfer.backends.program import Program
from mpiinfer.model.network import Network
from mpiinfer.support.resources import KERNELS

THREADS = 256  # a block's in layered.cu
CHECKSUM_PARTS = 512  # a thread adds to one of them, so no block may have more
# The compiler might fuse a product and a sum in one unrolled copy of a row and not in another,
# and a row's bits would then depend on its place. The kernels call fmaf where they want that.
NVRTC_OPTIONS = ("--fmad=false",)


def read_source(name: str) -> str:
    return _with_includes(KERNELS / "cuda" / name)


def with_settings(name: str, **settings: int | str) -> str:
    defines = (
        f"#define {setting} {value if isinstance(value, str) else int(value)}\n"
        for setting, value in settings.items()
    )
    return "".join(defines) + read_source(name)


def layered_source(precision: str) -> str:
    return with_settings("layered.cu", IN_FP64=precision == "fp64")


def rounded_layered_source(network: Network, precision: str) -> str:
    return with_settings(
        "layered_rounded.cu",
        IS_BF16=precision == "bf16",
        INPUTS=network.inputs,
        REDONE_SLOT=CHECKSUM_PARTS,
    )


def step_list(program: Program) -> str:
    """The steps as C++ initialisers."""
    return ", ".join(
        f"{{Operation({operation}), Function({function}), {', '.join(map(str, numbers))}, "
        f"{_literal(a)}, {_literal(b)}}}"
        for operation, function, *numbers, a, b in program.steps.tolist()
    )


def _literal(value: float) -> str:
    """C++ has none for an infinity. The largest double becomes one as a float."""
    return repr(min(max(value, -sys.float_info.max), sys.float_info.max))


def _with_includes(path: Path) -> str:
    """Paste the headers in: CuPy keys its cache on the text, which a new header must change."""
    return re.sub(
        r'^#include "(.+)"$',
        lambda include: _with_includes(path.parent / include[1]),
        path.read_text(encoding="utf-8"),
        flags=re.MULTILINE,
    )
