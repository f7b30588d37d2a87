"""The checksum of timed inferences, worked out from stored results as kernels/checksum.h does."""

import numpy as np

from mpiinfer.rows.arrays import Results

MODULUS = 2**64
_WORDS_AT_ONCE = 2**18


def expected_checksum(results: Results, count: int) -> int:
    """The checksum of `count` inferences that go round the rows of `results`, from row 0."""
    if count == 0:
        return 0
    rounds, rest = divmod(count, len(results))
    return (rounds * checksum_of(results) + checksum_of(results[:rest])) % MODULUS


def checksum_of(results: Results, first_row: int = 0, rows: int = 0) -> int:
    """The sum of a term for each result, which depends on its bits and its row's number.

    If the count of `rows` is given, the numbers go round.
    """
    words = (results[:, None] if results.ndim == 1 else results).view(np.uint32)
    width = words.shape[1]
    powers = np.full(width, 0x9E3779B97F4A7C15, np.uint64)
    powers[0] = 1
    powers = powers.cumprod()[::-1]
    total = 0
    block = max(1, _WORDS_AT_ONCE // width)
    for start in range(0, len(words), block):
        digests = words[start : start + block].astype(np.uint64) @ powers
        ordinals = np.arange(len(digests), dtype=np.uint64) + (first_row + start)
        ordinals = (ordinals % rows if rows else ordinals) + 1
        mixed = digests + ordinals * np.uint64(0xD1B54A32D192ED03)
        mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
        total += int((mixed ^ (mixed >> np.uint64(29))).sum())
    return total
