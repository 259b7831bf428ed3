"""Einstein summation."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce as fold_left
from typing import TypeAlias

from packager.ir import sizes
from packager.kernel.access import reduce
from packager.kernel.expr import Expr
from packager.topi.registry import Kind, operator
from packager.topi.tensor import Tensor, broadcast_shape, compute, require

Labels: TypeAlias = tuple[str, ...]  # one for each axis

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


@dataclass(frozen=True)
class Equation:
    """With its ellipses expanded. An axis of one element broadcasts."""

    inputs: tuple[Labels, ...]
    output: Labels
    extents: Mapping[str, int]


def _labels(term: str, rank: int | None, widest: int = 0) -> Labels:
    """The ellipsis takes the axes that `rank` leaves, or else `widest` of them."""
    match = _TERM.fullmatch(term)
    require(match, f"{term!r} is no term of an equation")
    assert match
    front, dots, back = match.groups()
    count = widest if rank is None else rank - len(front + back)
    # Numbered from the last, as broadcasting aligns them.
    labels = (*front, *(f".{n}" for n in reversed(range(count if dots else 0))), *back)
    require(rank in (None, len(labels)), f"the term {term!r} does not fit {rank} axes")
    return labels


def parse_equation(equation: str, shapes: Sequence[Sequence[int]]) -> Equation:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    require(len(terms) == len(shapes), f"the equation {equation!r} needs {len(terms)} inputs")
    inputs = tuple(_labels(term, len(shape)) for term, shape in zip(terms, shapes, strict=True))
    extents: dict[str, int] = {}
    for labels, shape in zip(inputs, shapes, strict=True):
        own: dict[str, int] = {}
        for label, extent in zip(labels, shape, strict=True):
            is_square = sizes.equal(own.setdefault(label, extent), extent)
            require(is_square, f"the diagonal {label} is not square")
            (extents[label],) = broadcast_shape([extents.get(label, 1)], [extent])
    if not arrow:
        right = "..." + "".join(sorted(c for c, n in Counter(left).items() if n == 1 and c != ","))
    output = _labels(right, None, sum(label.startswith(".") for label in extents))
    require(
        len(set(output)) == len(output) and extents.keys() >= set(output),
        f"the output of {equation!r} repeats a letter, or has one that no input has",
    )
    return Equation(inputs, output, extents)


@operator("Einsum", kind=Kind.STENCIL)
def einsum(*operands: Tensor, equation: str) -> Tensor:
    require(len({x.dtype for x in operands}) == 1, "its inputs differ in type")
    parsed = parse_equation(equation, [x.shape for x in operands])
    summed = [label for label in parsed.extents if label not in parsed.output]

    def element(*i: Expr) -> Expr:
        def term(*inner: Expr) -> Expr:
            at = dict(zip((*parsed.output, *summed), (*i, *inner), strict=True))
            pairs = zip(operands, parsed.inputs, strict=True)
            return fold_left(Expr.__mul__, (x[[at[name] for name in names]] for x, names in pairs))

        return reduce("sum", [parsed.extents[label] for label in summed], term)

    return compute([parsed.extents[label] for label in parsed.output], operands[0].dtype, element)
