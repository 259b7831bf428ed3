"""The expressions that only operator definitions use: loads, branches, checks and reductions.

`vectorize` turns them into statements, and `evaluate` computes them with numpy.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.expr import Expr, Operand
from packager.kernel.memory import Buffer

COMBINE: Mapping[str, Callable[[Expr, Expr], Expr]] = {
    "sum": lambda a, b: a + b,
    "prod": lambda a, b: a * b,
    "max": e.maximum,
    "min": e.minimum,
}


@dataclass(frozen=True)
class Failure:
    """Why a run stops. `node` is a position among the nodes fused into the kernel."""

    node: int
    reason: str


def load(buffer: Buffer, offset: Expr) -> Expr:
    """An element of a buffer that the kernel does not write."""
    return e.node("load", buffer.dtype, (offset,), buffer)


def guard(condition: Expr, value: Expr, otherwise: Operand) -> Expr:
    """Like `select`, but only the chosen side is evaluated, so the other may be out of bounds."""
    fallback = otherwise if isinstance(otherwise, Expr) else e.const(otherwise, value.dtype)
    if condition.op == "const":
        return value if condition.payload else fallback
    return e.node("guard", value.dtype, (condition, value, fallback))


def fallback(condition: Expr, value: Expr, otherwise: Expr) -> Expr:
    """Like `select`, but `otherwise` is rare and slow, so it is evaluated only when needed."""
    return e.node("fallback", value.dtype, (condition, value, otherwise))


def usual_operands(expr: Expr) -> Sequence[Expr]:
    """All but the rare side of a fallback."""
    return expr.args[:2] if expr.op == "fallback" else expr.args


def check(condition: Expr, failure: Failure) -> Expr:
    """`condition` itself. Where it is evaluated and false, the run ends in an error."""
    if condition.op == "const" and condition.payload:
        return condition
    return e.node("check", DType.BOOL, (condition,), failure)


def identity(kind: str, dtype: DType) -> Expr:
    return e.const({"sum": 0, "prod": 1, "max": dtype.lowest, "min": dtype.highest}[kind], dtype)


def reduce(kind: str, extents: Sequence[int], body: Callable[..., Expr]) -> Expr:
    """The sum, prod, max or min of `body(*position)` over all positions within `extents`."""
    position = [e.axis(extent) for extent in extents]
    return _reduction(kind, tuple(i for i in position if i.op == "var"), body(*position))


def _reduction(kind: str, variables: tuple[Expr, ...], body: Expr) -> Expr:
    if any(variable.payload == 0 for variable in variables):
        return identity(kind, body.dtype)
    if not variables:
        return body
    result = e.node("reduce", body.dtype, (body,), (kind, variables))
    result.free = body.free.difference(variables)
    return result


def rebuild(old: Expr, args: Sequence[Expr]) -> Expr:
    """`old` with other operands, which may be vectors, simplified again."""
    match old.op:
        case "affine":
            weights, constant = old.payload
            terms = list(zip(args, weights, strict=True))
            total = e.weighted_sum((term for term in terms if term[0].lanes == 1), constant)
            return sum((arg * weight for arg, weight in terms if arg.lanes > 1), total)
        case "floordiv" | "mod":
            divisor: int = old.payload
            return args[0] // divisor if old.op == "floordiv" else args[0] % divisor
        case "assumed":
            return e.assumed_below(args[0], old.payload)
        case "lt" | "le" | "eq":
            return e.compare(old.op, *args)
        case "cast" | "bitcast":
            return (e.cast if old.op == "cast" else e.bitcast)(args[0], old.dtype)
        case "max" | "min":
            return COMBINE[old.op](*args)
        case "select":
            return e.select(*args)
        case "fma":
            return e.fma(*args)
        case "guard":
            return guard(*args)
        case "fallback":
            return fallback(*args)
        case "load":
            return load(old.payload, args[0])
        case "check":
            return check(args[0], old.payload)
        case "reduce":
            return _reduction(old.payload[0], old.payload[1], args[0])
    return e.unary(old.op, args[0]) if len(args) == 1 else e.binary(old.op, *args)


def substitute(root: Expr, values: Mapping[Expr, Expr]) -> Expr:
    """Replace variables."""
    new = dict(values)
    for expr in e.walk(root, done=lambda expr: expr in values or expr.free.isdisjoint(values)):
        new[expr] = rebuild(expr, [new.get(arg, arg) for arg in expr.args])
    return new.get(root, root)


def eager_operands(expr: Expr) -> Sequence[Expr]:
    """The operands that are evaluated once, before the expression itself."""
    return () if expr.op == "reduce" else unguarded_operands(expr)


def unguarded_operands(expr: Expr) -> Sequence[Expr]:
    """The operands that are sure to be evaluated."""
    return expr.args[:1] if expr.op == "guard" else usual_operands(expr)


def loads(root: Expr) -> list[Expr]:
    return [expr for expr in e.walk(root) if expr.op == "load"]


def stride_along(offset: Expr, variable: Expr) -> int | None:
    """The stride of `offset` along `variable`, or None if it is not constant."""
    atoms, _ = e.linear_form(offset)
    if any(variable in atom.free and atom is not variable for atom in atoms):
        return None
    return atoms.get(variable, 0)
