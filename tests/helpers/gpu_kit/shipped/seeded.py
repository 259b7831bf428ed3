"""Weights and inputs from a seed. Only numpy's RandomState gives the same in every version."""

import math

import numpy as np

_PERIODS = (67, 131, 263, 521, 1031, 2053, 4099)  # primes
_SHIFT = 7


class Weights:
    def __init__(self):
        self._random = np.random.RandomState(0)

    def vector(self, length, mean=0.0):
        return np.float32(mean + 0.05 * self._random.standard_normal(length))

    def matrix(self, rows, columns, *taps, gain=1.0):
        """Each row is one random sequence, shifted by another amount.

        So it has full rank, and a wrong index shows. But however the compiler packs it, it repeats
        the sequence, and an archive holds little more than that.
        """
        period = next((p for p in _PERIODS if p >= max(rows, columns)), _PERIODS[-1])
        sequence = self._random.standard_normal((period, *taps))
        scale = gain / math.sqrt(columns * math.prod(taps))
        shifts = _SHIFT * np.arange(rows, dtype=np.int32)[:, None]
        places = (shifts + np.arange(columns, dtype=np.int32)) % period
        return np.float32((sequence - sequence.mean()) * scale)[places]


def drawn(seed, shape, below=None):
    """An input: normal floats, or with `below` whole numbers from 0."""
    random = np.random.RandomState(seed)
    if below is None:
        return random.standard_normal(shape).astype(np.float32)
    return random.randint(below, size=shape, dtype=np.int64)
