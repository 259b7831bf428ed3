"""Dropout's mask. ONNX's tests and reference fix it for a seed, by the Mersenne Twister."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from packager.ir.dtype import DType
from packager.ir.graph import TensorType
from packager.kernel import expr as e
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr
from packager.kernel.memory import View
from packager.topi.arguments import sole_element
from packager.topi.registry import Kind, operator
from packager.topi.routine import fill, put, read
from packager.topi.tensor import Check, Routine, Tensor, from_view

DROPOUT_MASK = "DropoutMask"
# MT19937, of Matsumoto and Nishimura.
_WORDS, _MIDDLE, _TWIST, _SPREAD = 624, 397, 0x9908B0DF, 1812433253
_GOLDEN = 0x9E3779B1  # odd, so that 2^32 runs get different seeds


def _twister(k: Kernel, seed: Expr) -> Callable[[Expr], Expr]:
    """Gives the word of each number, which must be asked for in order."""
    state = k.scratch([_WORDS], DType.UINT32)
    words = from_view(state)
    put(k, state, [0], seed)
    with k.loop(_WORDS, 1) as n:
        last = words[n - 1]
        put(k, state, [n], (last ^ last >> 30) * _SPREAD + e.cast(n, DType.UINT32))

    def word(number: Expr) -> Expr:
        own, following, far = (words[(number + n) % _WORDS] for n in (0, 1, _MIDDLE))
        y = own & 0x80000000 | following & 0x7FFFFFFF
        y = read(k, far ^ y >> 1 ^ (y & 1) * _TWIST)
        put(k, state, [number % _WORDS], y)
        y = y ^ y >> 11
        y = y ^ y << 7 & 0x9D2C5680
        y = y ^ y << 15 & 0xEFC60000
        return y ^ y >> 18

    return word


@operator(DROPOUT_MASK, kind=Kind.OPAQUE)
def dropout_mask(
    training: Tensor,
    ratio: Tensor,
    seeding: Tensor,
    own: Tensor,
    *trips: Tensor,
    shape: Sequence[int],
    check: Check,
) -> Routine:
    """The elements that stay, and their gain. A handle's first run has the node's `own` seed."""
    given = e.cast(sole_element(ratio, "ratio"), DType.FLOAT64)
    is_valid = check((given >= 0) & (given < 1), "its ratio must be at least 0 and below 1")
    chance = e.select(is_valid & sole_element(training, "training mode"), given, 0)
    seed = e.const(0, DType.UINT32)
    for part in (seeding[0] >> 32, seeding[0], seeding[1], *(x[()] for x in (*trips, own))):
        seed = seed * _GOLDEN + e.cast(part, DType.UINT32)

    def write(k: Kernel, outputs: Sequence[View]) -> None:
        mask, dropped = outputs[0], read(k, chance)
        put(k, outputs[1], (), 1 / (1 - dropped))
        fill(k, mask, lambda *_: e.const(True, DType.BOOL))
        with k.when(dropped > 0):
            word = _twister(k, seed)
            with k.loop(math.prod(shape)) as i:
                high, low = (e.cast(word(2 * i + n) >> 5 + n, DType.FLOAT64) for n in range(2))
                put(k, mask, e.unravel(i, shape), (high * 2.0**26 + low) * 2.0**-53 >= dropped)

    return Routine((TensorType(DType.BOOL, tuple(shape)), TensorType(DType.FLOAT64, ())), write)
