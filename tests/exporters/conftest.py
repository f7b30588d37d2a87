"""Fresh exports from the real frameworks. Only `make test-exporters` runs these."""

import importlib.util
import os

os.environ.setdefault(
    "KERAS_BACKEND", "tensorflow" if importlib.util.find_spec("tensorflow") else "torch"
)
