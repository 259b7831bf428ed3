"""A table that is read from a matmul's packed weights."""

from __future__ import annotations

from collections.abc import Sequence

from packager.kernel.expr import Expr
from packager.topi.arguments import numbered_type
from packager.topi.operators.weight_blocks import code_in
from packager.topi.registry import Kind, operator
from packager.topi.tensor import Tensor, compute

PANEL_ROWS = "PanelRows"


@operator(PANEL_ROWS, kind=Kind.MOVEMENT)
def panel_rows(
    panels: Tensor, *, shape: Sequence[int], to: int, bits: int = 0, size: int = 0
) -> Tensor:
    """`panels` is [N / width, K, width]. With `bits`, it holds words as `pack_words` makes them."""
    width, dtype = panels.shape[-1], numbered_type(to)

    def element(row: Expr, depth: Expr) -> Expr:
        if not bits:
            return panels[row // width, depth, row % width]
        word = panels[row // width, depth // (panels.dtype.bits // bits), row % width]
        return code_in(word, depth, bits, size) + int(dtype.lowest)

    return compute(shape, dtype, element)
