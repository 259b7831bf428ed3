"""Sizes that vary from run to run, within bounds.

A size is an `int` or a `Dim`: a polynomial over the model's ranged dimensions, and over quotients,
remainders, minima and maxima of such polynomials. A `Dim` stands wherever an `int` is annotated,
as PyTorch's SymInt does, and takes part in `+ - * // %` and `math.ceil(a / b)`.

    a == b, bool(a)     `==` means "for every size", so `a != b` and `bool(a)` mean "not always"
    a < b               a bool if the bounds decide it, or else a `Condition`
    equal(a, b)         likewise; `require` turns a `Condition` into a check before each run
    int(a), range(a)    raise `RangeError`, as does the `bool` of a `Condition`

So no code assumes a size silently. A heuristic asks for `typical(a)`, and memory for `upper(a)`.
"""

from packager.ir.sizes.conditions import Requirement, collect_requirements, demand
from packager.ir.sizes.dim import (
    Atom,
    Condition,
    Dim,
    Dimension,
    RangeError,
    Ratio,
    as_factor,
    common_factor,
    equal,
    evaluated,
    indicator,
    is_sure,
    lower,
    maximum,
    minimum,
    split_multiple,
    typical,
    upper,
)
from packager.ir.sizes.measured import Measured, Origin
from packager.ir.sizes.nested import at, dimensions_in, is_ranged, measured_in, renamed
from packager.ir.sizes.polynomials import Joint

__all__ = [
    "Atom",
    "Condition",
    "Dim",
    "Dimension",
    "Joint",
    "Measured",
    "Origin",
    "RangeError",
    "Ratio",
    "Requirement",
    "as_factor",
    "at",
    "collect_requirements",
    "common_factor",
    "demand",
    "dimensions_in",
    "equal",
    "evaluated",
    "indicator",
    "is_ranged",
    "is_sure",
    "lower",
    "maximum",
    "measured_in",
    "minimum",
    "renamed",
    "split_multiple",
    "typical",
    "upper",
]
