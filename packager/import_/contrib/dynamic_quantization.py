"""Dynamic quantisation: DynamicQuantizeLinear, MatMulInteger, Cast, Mul and Add."""

from __future__ import annotations

from collections.abc import Sequence

from packager.import_.call import Item, OperatorCall
from packager.import_.contrib.registry import contrib
from packager.import_.contrib.steps import biased, combined, require_rank, require_shape
from packager.ir.graph import Value


@contrib(
    "MatMulIntegerToFloat", "A:A B:B a_scale:T b_scale:T a_zero_point:A? b_zero_point:B? bias:T?"
)
def integer_matmul(
    call: OperatorCall,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None,
    b_zero: Value | None,
    bias: Value | None,
) -> Sequence[Value]:
    real = a_scale.dtype.arithmetic  # the sums outgrow half
    sums = call.cast(call.emit("MatMulInteger", a, b, a_zero, b_zero), real)
    unit = call.emit("Mul", call.cast(a_scale, real), call.cast(b_scale, real))
    y = biased(call, combined(call, "Mul", sums, unit, "scale"), bias and call.cast(bias, real))
    return [call.cast(y, a_scale.dtype)]


@contrib("DynamicQuantizeMatMul", "A:T B:B b_scale:T b_zero_point:B? bias:T?")
def dynamic_matmul(
    call: OperatorCall, a: Value, b: Value, b_scale: Value, b_zero: Value | None, bias: Value | None
) -> Sequence[Value]:
    names = call.outputs[:1] * 3
    codes, scale, zero = call.builder.add("DynamicQuantizeLinear", call.name, [a], {}, names)
    return integer_matmul(call, codes, b, scale, b_scale, zero, b_zero, bias)


@contrib(
    "DynamicQuantizeLSTM",
    "X:T W:A R:B B:T? sequence_lens:Index? initial_h:T? initial_c:T? P:T?"
    " W_scale:T W_zero_point:A R_scale:T R_zero_point:B",
    "activations:strings activation_alpha:floats activation_beta:floats clip:float"
    " direction:string hidden_size:int input_forget:int",
    3,
)
def dynamic_lstm(
    call: OperatorCall, x: Value, w: Value, r: Value, *others: Value | None
) -> Sequence[Item]:
    """The weights are [direction, input, gate]. The hidden state is not quantised."""
    for name, value in (("X", x), ("W", w), ("R", r)):
        require_rank(value, name, 3)
    directions, size, gates = r.shape
    require_shape(w, "W", (directions, x.shape[2], gates))

    def by_gate(parameter: Value | None) -> Value:
        assert parameter
        shape = (directions, gates) if len(parameter.shape) == 2 else (directions,)
        require_shape(parameter, "scale or zero point", shape)
        spread = call.fill(call.reshape(parameter, (*shape, 1)[:2]), (directions, gates))
        return call.reshape(spread, [directions * gates])

    w_scale, w_zero, r_scale, r_zero = map(by_gate, others[-4:])
    w = call.reshape(call.transpose(w, 1, 0, 2), (x.shape[2], directions * gates))
    (projected,) = dynamic_matmul(call, x, w, w_scale, w_zero, None)
    r = call.reshape(call.transpose(r, 0, 2, 1), (directions * gates, size))
    r = call.emit("DequantizeLinear", r, r_scale, r_zero, axis=0)
    inputs = (projected, None, call.reshape(r, (directions, gates, size)), *others[:-4])
    return call.builder.add("LSTM", call.name, inputs, call.attrs, call.outputs)
