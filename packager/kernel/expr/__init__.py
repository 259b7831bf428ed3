"""Pure expressions: the values of operator definitions and of kernels.

Equal expressions are one object, so subterms are shared and `is` compares them. `==` is
therefore not overloaded: use `equal`. Python numbers take the type of the other operand.
"""

from packager.kernel.expr.casts import bitcast, cast, truncation_type
from packager.kernel.expr.core import (
    UNIT,
    Expr,
    Index,
    Operand,
    as_size,
    binary,
    compare,
    const,
    equal,
    index,
    linear_form,
    node,
    select,
    splat,
    unary,
    walk,
    weighted_sum,
)
from packager.kernel.expr.functions import (
    all_of,
    clamp,
    fma,
    iota,
    is_nan,
    maximum,
    minimum,
    shuffle,
)
from packager.kernel.expr.positions import assumed_below, axis, ravel, unravel, variable, within

__all__ = [
    "UNIT",
    "Expr",
    "Index",
    "Operand",
    "all_of",
    "as_size",
    "assumed_below",
    "axis",
    "binary",
    "bitcast",
    "cast",
    "clamp",
    "compare",
    "const",
    "equal",
    "fma",
    "index",
    "iota",
    "is_nan",
    "linear_form",
    "maximum",
    "minimum",
    "node",
    "ravel",
    "select",
    "shuffle",
    "splat",
    "truncation_type",
    "unary",
    "unravel",
    "variable",
    "walk",
    "weighted_sum",
    "within",
]
