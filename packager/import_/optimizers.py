"""One step of each of ONNX's optimisers, as elementwise operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from packager.import_.call import Item, OperatorCall, handles
from packager.ir.dtype import DType
from packager.ir.graph import Value
from packager.topi.tensor import require, require_one_of

DOMAIN = "ai.onnx.preview.training"
_Term = Value | float


@dataclass(frozen=True)
class _Arithmetic:
    call: OperatorCall
    dtype: DType

    def __call__(self, op: str, *terms: _Term) -> Value:
        call, dtype = self.call, self.dtype
        values = (
            call.cast(x, dtype) if isinstance(x, Value) else call.constant(x, dtype) for x in terms
        )
        return call.emit(op, *values)

    def mix(self, a: _Term, x: _Term, b: _Term, y: _Term) -> Value:
        return self("Add", self("Mul", a, x), self("Mul", b, y))


def _scalars(call: OperatorCall, rate: Value, count: Value) -> tuple[_Arithmetic, Value, Value]:
    """What all tensors share is worked out in float64."""
    require(rate.type.size == count.type.size == 1, "its R and T must be single numbers")
    return _Arithmetic(call, DType.FLOAT64), call.reshape(rate, ()), call.reshape(count, ())


def _updated(
    call: OperatorCall, inputs: Sequence[Value], width: int, update: Callable[..., Sequence[Value]]
) -> Sequence[Item]:
    """The inputs are each tensor, each gradient, then each of every kind of state."""
    count, rest = divmod(len(inputs), width)
    require(count and not rest, f"it needs {width} inputs for each tensor")
    results = []
    for number in range(count):
        x, gradient, *state = group = inputs[number::count]
        require(len({each.dtype for each in group}) == 1, "a tensor and its state differ in type")
        do = _Arithmetic(call, x.dtype)
        gradient = do("Add", do("Mul", call.attrs.get("norm_coefficient", 0), x), gradient)
        results.append(update(do, x, gradient, *state))
    return [value for kind in zip(*results, strict=True) for value in kind]


def _descended(do: _Arithmetic, x: Value, rate: Value, direction: Value, squares: Value) -> Value:
    spread = do("Add", do("Sqrt", squares), do.call.attrs.get("epsilon", 1e-6))
    return do("Sub", x, do("Mul", rate, do("Div", direction, spread)))


@handles(f"{DOMAIN}.Momentum")
def momentum(call: OperatorCall, rate: Value, count: Value, *inputs: Value) -> Sequence[Item]:
    alpha, mode = call.attrs["alpha"], call.attrs["mode"]
    require_one_of("mode", mode, ("standard", "nesterov"))
    wide, rate, count = _scalars(call, rate, count)
    choices = (call.constant(n, wide.dtype) for n in (call.attrs["beta"], 1))
    beta = call.emit("Where", wide("Greater", count, 0), *choices)

    def update(do: _Arithmetic, x: Value, gradient: Value, velocity: Value) -> Sequence[Value]:
        velocity = do.mix(alpha, velocity, beta, gradient)
        direction = do.mix(alpha, velocity, 1, gradient) if mode == "nesterov" else velocity
        return do("Sub", x, do("Mul", rate, direction)), velocity

    return _updated(call, inputs, 3, update)


@handles(f"{DOMAIN}.Adagrad")
def adagrad(call: OperatorCall, rate: Value, count: Value, *inputs: Value) -> Sequence[Item]:
    wide, rate, count = _scalars(call, rate, count)
    rate = wide("Div", rate, wide("Add", wide("Mul", count, call.attrs.get("decay_factor", 0)), 1))

    def update(do: _Arithmetic, x: Value, gradient: Value, squares: Value) -> Sequence[Value]:
        squares = do("Add", squares, do("Mul", gradient, gradient))
        return _descended(do, x, rate, gradient, squares), squares

    return _updated(call, inputs, 3, update)


@handles(f"{DOMAIN}.Adam")
def adam(call: OperatorCall, rate: Value, count: Value, *inputs: Value) -> Sequence[Item]:
    alpha, beta = call.attrs.get("alpha", 0.9), call.attrs.get("beta", 0.999)
    wide, rate, count = _scalars(call, rate, count)
    first, second = (wide("Sub", 1, wide("Pow", decay, count)) for decay in (alpha, beta))
    choices = wide("Div", wide("Sqrt", second), first), call.constant(1, wide.dtype)
    rate = wide("Mul", rate, call.emit("Where", wide("Greater", count, 0), *choices))
    kept = 1 - call.attrs.get("norm_coefficient_post", 0)

    def update(
        do: _Arithmetic, x: Value, gradient: Value, mean: Value, squares: Value
    ) -> Sequence[Value]:
        mean = do.mix(alpha, mean, 1 - alpha, gradient)
        squares = do.mix(beta, squares, 1 - beta, do("Mul", gradient, gradient))
        return do("Mul", kept, _descended(do, x, rate, mean, squares)), mean, squares

    return _updated(call, inputs, 4, update)
