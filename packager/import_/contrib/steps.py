"""The steps and checks that several expansions share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from packager.import_.call import OperatorCall
from packager.ir.dtype import DType
from packager.ir.graph import CHECKED, COUNTING, Value
from packager.ir.sizes import equal
from packager.topi.tensor import require, require_equal

WINDOW = "auto_pad:string pads:ints strides:ints"
CONV = f"{WINDOW} dilations:ints kernel_shape:ints group:int"


def attributes_but(call: OperatorCall, *prefixes: str) -> dict[str, Any]:
    return {name: value for name, value in call.attrs.items() if not name.startswith(prefixes)}


def require_rank(x: Value, what: str, *ranks: int) -> None:
    wanted = " or ".join(map(str, ranks))
    require(len(x.shape) in ranks, f"its {what} is {x.type}, not of rank {wanted}")


def require_shape(x: Value | None, what: str, shape: Sequence[int]) -> None:
    if x is not None:
        require_equal(x.shape, shape, f"its {what} is {x.type}, not of the shape {list(shape)}")


def require_single(what: str, *values: Value | None) -> None:
    for value in filter(None, values):
        require(equal(value.type.size, 1), f"its {what} is {value.type}, not a single number")


def combined(call: OperatorCall, op: str, x: Value, other: Value | None, what: str) -> Value:
    """`other` broadcasts to the shape of x, if it is there."""
    if other is None:
        return x
    misfit = f"its {what} is {other.type}, which does not fit {x.type}"
    require(len(other.shape) <= len(x.shape), misfit)
    for own, extent in zip(other.shape[::-1], x.shape[::-1], strict=False):
        require(own == 1 or equal(own, extent), misfit)
    return call.emit(op, x, other)


def biased(call: OperatorCall, x: Value, bias: Value | None) -> Value:
    require_shape(bias, "bias", x.shape[-1:])
    return combined(call, "Add", x, bias, "bias")


def scaled(call: OperatorCall, x: Value, factor: float) -> Value:
    return x if factor == 1 else call.emit("Mul", x, call.constant(factor, x.dtype))


def counting(call: OperatorCall, count: int, dtype: DType) -> Value:
    start, step = (call.constant(n, dtype) for n in (0, 1))
    return call.builder.shared(
        (COUNTING, count, dtype), lambda: call.emit(COUNTING, start, step, count=count)
    )


def checked(call: OperatorCall, x: Value, condition: Value, reason: str) -> Value:
    """x, for a run that fails unless the condition holds everywhere."""
    return call.emit(CHECKED, x, condition, reason=reason)


def channels_first(call: OperatorCall, x: Value) -> Value:
    require(len(x.shape) > 2, f"the input {x.type} has no spatial axis")
    last = len(x.shape) - 1
    return call.transpose(x, 0, last, *range(1, last))


def on_image(
    call: OperatorCall, x: Value, operator: Callable[[Value], Value], channels_last: int
) -> Value:
    """`operator` takes and gives the channels first."""
    if not channels_last:
        return operator(x)
    return call.transpose(operator(channels_first(call, x)), 0, *range(2, len(x.shape)), 1)
