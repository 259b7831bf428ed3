"""Long float32 sums, in blocks.

Equal terms all round the same way, so a running sum of n of them can be off by n × 2.3e-8.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.builder import Kernel, Local
from packager.kernel.expr import Expr
from packager.kernel.maths.floats import is_finite

# Any float32 accumulator, such as a GEMM's, stays within 1e-4 up to here. Beyond, it is blocked.
MAX_UNBLOCKED_TERMS = 4096
BLOCK_TERMS = 1024
# A reduction or a normalisation can afford float64, and so takes it beyond an error of 2e-5.
MAX_FLOAT32_REDUCTION_TERMS = 2048


def serial_terms(terms: int) -> int:
    """How many of a sum's terms may be added serially, and how many such partial sums."""
    return terms if terms <= MAX_UNBLOCKED_TERMS else MAX_UNBLOCKED_TERMS // 2


def block_rounding(unrolling: Hashable, *terms: int) -> Hashable:
    """What the rounding of sums of these lengths depends on: a long one's blocks follow it."""
    return unrolling if max(map(sizes.upper, terms)) > MAX_UNBLOCKED_TERMS else None


class BlockedSums:
    """Flushes float32 accumulators into totals after each block. Short sums get no code.

    What a total's rounding loses stays in its accumulator, as in Kahan's summation, so the error
    does not grow with the number of blocks.
    """

    def __init__(self, k: Kernel, accumulators: Sequence[Local], terms: int) -> None:
        """`terms` is the most that any of the accumulators will take."""
        self._k = k
        self._earlier = {
            each: k.local(e.splat(e.const(0, each.dtype), each.lanes))
            for each in accumulators
            if sizes.upper(terms) > MAX_UNBLOCKED_TERMS and each.dtype is DType.FLOAT32
        }
        self._pending = k.local(e.index(0)) if self._earlier else None

    @property
    def is_blocked(self) -> bool:
        return self._pending is not None

    def count(self, terms: e.Index) -> None:
        """Call after adding so many to each accumulator: no more than about `BLOCK_TERMS`."""
        if self._pending is None:
            return
        k = self._k
        pending = k.get(self._pending) + terms
        k.set(self._pending, pending)
        with k.when(pending >= BLOCK_TERMS):
            k.set(self._pending, 0)
            for accumulator, earlier in self._earlier.items():
                before, latest = k.get(earlier), k.get(accumulator)
                total = before + latest
                k.set(earlier, total)
                k.set(accumulator, e.select(is_finite(total), latest - (total - before), 0))

    def total(self, accumulator: Local) -> Expr:
        latest = self._k.get(accumulator)
        return self._k.get(self._earlier[accumulator]) + latest if self._earlier else latest
