"""Refuses a model that a 32-bit process cannot hold."""

from __future__ import annotations

import math
from collections.abc import Sequence

from packager.errors import PackagerError
from packager.ir.sizes import upper
from packager.plan.plan import Port
from packager.target import Target

_GIB = 1 << 30
# Offsets are signed words, and the runtime reserves a few huge pages around each mapping.
_LARGEST_PIECE = 2 * _GIB - (8 << 20)
# Linux leaves a process 3 GiB, of which the program, its libraries and its stacks need some.
_LARGEST_TOTAL = 3 * _GIB - _GIB // 4


def check_fits(
    target: Target,
    inputs: Sequence[Port],
    outputs: Sequence[Port],
    working_bytes: int,
    params_bytes: int,
    state_bytes: int,
) -> None:
    if not target.is_32_bit:
        return
    pieces = [
        ("its weights take", params_bytes),
        ("its intermediate tensors take", working_bytes),
        ("its state takes", state_bytes),
        *(
            (f"{role} {port.name!r} takes", upper(math.prod(port.shape)) * port.dtype.size)
            for role, ports in (("input", inputs), ("output", outputs))
            for port in ports
        ),
    ]
    total = sum(size for _, size in pieces)
    limits = [
        *((subject, size, _LARGEST_PIECE) for subject, size in pieces),
        ("its weights and tensors together take", total, _LARGEST_TOTAL),
    ]
    for subject, size, limit in limits:
        if size > limit:
            raise PackagerError(
                f"the model is too large for the 32-bit target {target.name}: "
                f"{subject} {size / _GIB:.2f} GiB, and the limit is {limit / _GIB:.2f} GiB\n"
                "  build for a 64-bit system (--target aarch64), or for smaller inputs"
            )
