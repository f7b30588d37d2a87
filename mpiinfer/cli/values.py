"""The values of options, in the ways that people type them."""

import argparse
import csv
import re
from fractions import Fraction

from mpiinfer.config import MAX_SECONDS, POLICIES, Policy
from mpiinfer.errors import InputError

# A point only before an exponent: 100.000 may mean a hundred or a hundred thousand.
_COUNT = re.compile(r"\d{1,30}|\d{1,3}([,_]\d{3}){1,9}|\d{1,9}(\.\d{1,9})?[eE]\+?\d\d?", re.ASCII)
_TIME = re.compile(r"([0-9]{1,9}|[0-9]{0,9}\.[0-9]{1,9}) ?(s|sec|m|min|h|d)?")


def parse_policy(text: str) -> Policy:
    name = re.sub("[_ ]", "-", text.strip().lower())
    if name in POLICIES:
        return name
    items = re.split(r"[,;\s]+", text.strip(" ,;[]"))
    if not all(re.fullmatch(r"-?[0-9]{1,9}", item) for item in items):
        raise InputError(
            f"--gpus is {text[:40]!r}; give {', '.join(POLICIES)}, or a list of ids such as 0,0,2 "
            "(a UUID goes in CUDA_VISIBLE_DEVICES)"
        )
    return tuple(map(int, items))


def parse_seconds(name: str, text: str) -> float:
    match = _TIME.fullmatch(text.strip().lower())
    if not match:
        raise InputError(f"{name} is {text[:40]!r}; give seconds, or a time such as 90s, 5m or 1h")
    return float(match[1]) * {"m": 60, "h": 3600, "d": 86_400}.get((match[2] or "s")[0], 1)


def parse_count(name: str, text: str) -> int:
    """100000, 100,000, 100_000 and 1e5 are all the same count."""
    is_count = _COUNT.fullmatch(text.strip())
    count = Fraction(re.sub("[,_]", "", text)) if is_count else Fraction(0)
    if count < 1 or count.denominator > 1:
        raise InputError(f"{name} is {text[:40]!r}; give a whole number of at least 1")
    return int(count)


def parse_percent(text: str) -> float:
    match = re.fullmatch(r"([0-9]{1,2}(?:\.[0-9]{1,9})?) ?%?", text.strip())
    if not match:
        raise InputError(
            f"--max-slowdown is {text[:40]!r}; give a percentage below 100, such as 10 or 2.5"
        )
    return float(match[1])


def parse_names(text: str) -> list[str]:
    """Split a list of columns. A name that holds a comma goes in double quotes."""
    cells = next(csv.reader([" ".join(text.splitlines())], skipinitialspace=True))
    if not (names := [name for name in cells if name.strip()]):
        raise argparse.ArgumentTypeError("give column names, with commas between them")
    return names


def parse_duration(text: str) -> float:
    seconds = parse_seconds("--seconds", text)
    if not 0 < seconds <= MAX_SECONDS:
        raise InputError(f"--seconds is {text!r}; give more than 0, and at most 30 days")
    return seconds
