"""The CUDA sources as NVRTC gets them."""

import re
from pathlib import Path

from mpiinfer.resources import KERNELS

THREADS = 256  # a block's in layered.cu, and the most in a fused plan
FUSED, LAYERED = "fused CUDA", "cuBLAS, layer by layer"


def read_source(name: str) -> str:
    return _with_includes(KERNELS / "cuda" / name)


def _with_includes(path: Path) -> str:
    """CuPy keys its cache on the text it is given, so a changed header must change that text."""
    return re.sub(
        r'^#include "(.+)"$',
        lambda include: _with_includes(path.parent / include[1]),
        path.read_text(encoding="utf-8"),
        flags=re.MULTILINE,
    )
