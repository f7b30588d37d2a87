"""Masks and packing, as the CF conventions state them in a variable's attributes.

xarray unpacks the values. It would leave out the valid range and NetCDF's default fill value, and
miss a float64 marker in float32 data, so the masks are made here.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpiinfer.errors import InputError
from mpiinfer.rows.grid import import_library
from mpiinfer.support.formatting import some_of
from mpiinfer.support.textfiles import is_number

_PACKING = ("scale_factor", "add_offset")
_MARKERS = ("_FillValue", "missing_value")
_LIMITS = ("valid_range", "valid_min", "valid_max")
# What NetCDF gives for a value that was never written. Bytes have none.
_DEFAULT_FILLS = {
    **dict.fromkeys(("f4", "f8"), 9.9692099683868690e36),
    **{"i2": 1 - 2**15, "i4": 1 - 2**31, "i8": 2 - 2**63},
    **{"u2": 2**16 - 1, "u4": 2**32 - 1, "u8": 2**64 - 2},
}


class Coding:
    def __init__(
        self, name: str, attributes: Mapping[str, Any], stored: np.dtype[Any], is_netcdf: bool
    ) -> None:
        self._name, self._stored = name, stored.newbyteorder("=")
        known = (*_PACKING, *_MARKERS, *_LIMITS) if stored.kind in "iuf" else ()
        given = {key: _numbers(name, key, attributes[key]) for key in known if key in attributes}
        flag = "".join(np.ravel(attributes.get("_Unsigned", "")).astype(str)).lower()
        kind = {"itrue": "u", "ufalse": "i"}.get(stored.kind + flag)
        self._meant = np.dtype(f"{kind}{stored.itemsize}") if kind else self._stored
        packing = {key: given[key][0] for key in _PACKING if key in given}
        self.ignored = [key for key, value in packing.items() if np.isnan(value)]
        if self.ignored and is_netcdf:
            raise InputError(f"{name}: its {self.ignored[0]} is not one number; correct that")
        # With a whole number for a factor, xarray would overflow the stored type.
        self._packing = {
            key: value if isinstance(value, np.floating) else np.float64(value)
            for key, value in packing.items()
            if not self.ignored
        }
        markers = [value for key in _MARKERS for value in given.get(key, ()) if not np.isnan(value)]
        if self._stored == np.float64:  # -99.9 in float32 may stand for either number
            markers += [np.float64(str(each)) for each in markers if each.dtype == np.float32]
        if is_netcdf and "_FillValue" not in given and stored.str[1:] in _DEFAULT_FILLS:
            markers.append(self._stored.type(_DEFAULT_FILLS[stored.str[1:]]))
        self._markers = set(map(self._as_meant, markers))
        low, high = given.get("valid_range", (None, None))
        limits = given.get("valid_min", [low])[0], given.get("valid_max", [high])[0]
        # By the conventions the range is of packed values, but many files give it unpacked.
        self._is_range_unpacked = (
            stored.kind != "f"
            and bool(self._packing)
            and any(isinstance(limit, np.floating) and not np.isnan(limit) for limit in limits)
        )
        self._low, self._high = (
            limit if limit is None or self._is_range_unpacked else self._as_meant(limit)
            for limit in limits
        )
        used = [key for key, values in given.items() if not np.isnan(values).all()]
        self.applied = [key for key in used if key not in _PACKING or self._packing]
        self.applied += ["_Unsigned"] if kind else []
        self.dtype = self._unpacked(np.zeros(1, self._meant)).dtype  # where nothing is missing

    def notes(self, subject: str) -> list[str]:
        problem = "is not one number, so it was read as it is stored"
        return [f"the {key} of {subject} {problem}" for key in self.ignored]

    def decode(self, stored: NDArray[Any]) -> NDArray[Any]:
        """The values that are meant, with NaN where one is missing."""
        if stored.dtype.kind not in "iuf":
            return stored
        raw = stored.astype(self._stored, copy=False).view(self._meant)
        values = self._unpacked(raw)
        tests = [raw == marker for marker in self._markers]
        ranged = values if self._is_range_unpacked else raw
        tests += [] if self._low is None else [ranged < self._low]
        tests += [] if self._high is None else [ranged > self._high]
        for is_missing in tests:
            if is_missing.any():
                values = np.where(is_missing, np.float32("nan"), values)
        return values

    def _unpacked(self, raw: NDArray[Any]) -> NDArray[Any]:
        if not self._packing:
            return raw
        xarray = import_library("xarray", self._name)
        packed = xarray.Dataset({"values": ("index", raw.ravel(), self._packing)})
        return np.asarray(xarray.decode_cf(packed)["values"]).reshape(raw.shape)

    def _as_meant(self, value: Any) -> Any:
        """An attribute's number as the data would hold it."""
        if self._stored.kind == "f":
            with np.errstate(over="ignore"):
                return self._stored.type(value)
        is_signed = self._meant.kind == "u" != self._stored.kind and value < 0
        return value.item() + 2 ** (8 * self._stored.itemsize) if is_signed else value.item()


def decoding_notes(codings: Mapping[str, Coding]) -> list[str]:
    """One note for all these variables, and any on what could not be applied."""
    decoded = [name for name, each in codings.items() if each.applied]
    keys = ", ".join(dict.fromkeys(key for each in codings.values() for key in each.applied))
    notes = [f"decoded {some_of(decoded, 8)} by {keys}"] if decoded else []
    return notes + [note for name, each in codings.items() for note in each.notes(name)]


def _numbers(name: str, key: str, value: Any) -> NDArray[Any]:
    """An attribute's numbers. NaN if it has none, or too many: no value can equal or pass that."""
    numbers, count = np.ravel(value), 2 if key == "valid_range" else 1
    if numbers.dtype.kind not in "iuf":
        texts = (
            each.decode(errors="replace") if isinstance(each, bytes) else str(each)
            for each in numbers
        )
        words = " ".join(texts).replace(", ", " ").split()
        if not any(char.isdigit() for word in words for char in word):
            return np.full(count, np.nan)
        # As ncdump prints them, with a letter for the type.
        bare = [re.sub(r"(?i)(?<=[\d.])(f|d|u?(b|s|ll?))$", "", word) for word in words]
        if not all(map(is_number, bare)):
            raise InputError(
                f"{name}: its {key} is the text {' '.join(words)[:40]!r}; store it as a number"
            )
        numbers = np.array(bare, np.float32 if words[0][-1] in "fF" else np.float64)
    return numbers if len(numbers) == count or key in _MARKERS else np.full(count, np.nan)
