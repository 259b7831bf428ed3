"""Convolutions, matmuls and activations with their neighbours fused in."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from packager.import_.call import Item, OperatorCall
from packager.import_.contrib.registry import contrib
from packager.import_.contrib.steps import (
    CONV,
    attributes_but,
    biased,
    channels_first,
    combined,
    on_image,
    require_rank,
    require_shape,
    scaled,
)
from packager.import_.variants import clip
from packager.ir.graph import Value
from packager.topi.tensor import normalize_axis, require, require_one_of

_MATMUL = "alpha:float transA:int transB:int"
# With their parameters, in the order of FusedConv's list.
_ACTIVATIONS: Mapping[str, Sequence[str]] = {
    **dict.fromkeys(("HardSwish", "Relu", "Sigmoid", "Silu", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "ParametricSoftplus", "ScaledTanh"), ("alpha", "beta")),
    "Clip": ("min", "max"),
    "Selu": ("alpha", "gamma"),
}


def _parameter_names(call: OperatorCall) -> Sequence[str]:
    if name := call.attrs.get("activation"):
        require_one_of("activation", name, sorted(_ACTIVATIONS))
    return _ACTIVATIONS[name] if name else ()


def _activated(call: OperatorCall, x: Value, parameters: Mapping[str, float]) -> Sequence[Item]:
    name = call.attrs.get("activation")
    if name == "Clip":
        return clip(replace(call, attrs=parameters), x)
    return [call.emit("Swish" if name == "Silu" else name, x, **parameters) if name else x]


@contrib("FusedConv", "X:T W:T B:T? Z:T?", f"{CONV} activation:string activation_params:floats")
def fused_conv(
    call: OperatorCall, x: Value, w: Value, bias: Value | None, residual: Value | None
) -> Sequence[Item]:
    names, numbers = _parameter_names(call), call.attrs.get("activation_params", ())
    require(len(numbers) == len(names), f"its activation_params must be {list(names)}")
    y = call.emit("Conv", x, w, bias, **attributes_but(call, "activation"))
    y = combined(call, "Add", y, residual, "Z")
    return _activated(call, y, dict(zip(names, numbers, strict=True)))


@contrib("NhwcConv", "X:T W:T B:T?", CONV)
def nhwc_conv(call: OperatorCall, x: Value, w: Value, bias: Value | None) -> Sequence[Item]:
    def conv(image: Value) -> Value:
        return call.emit("Conv", image, channels_first(call, w), bias, **call.attrs)

    return [on_image(call, x, conv, channels_last=True)]


@contrib(
    "FusedGemm",
    "A:T B:T C:T?",
    f"{_MATMUL} beta:float activation:string"
    " activation_alpha:float activation_beta:float activation_gamma:float",
)
def fused_gemm(call: OperatorCall, a: Value, b: Value, c: Value | None) -> Sequence[Item]:
    names, prefix = _parameter_names(call), "activation_"
    given = {key.removeprefix(prefix): n for key, n in call.attrs.items() if key.startswith(prefix)}
    wanted = [prefix + name for name in names]
    require(given.keys() == set(names), f"its activation takes the attributes {wanted}")
    return _activated(call, call.emit("Gemm", a, b, c, **attributes_but(call, "activation")), given)


@contrib("FusedMatMul", "A:T B:T", f"{_MATMUL} transBatchA:int transBatchB:int")
@contrib("TransposeMatMul", "A:T B:T", _MATMUL)
def fused_matmul(call: OperatorCall, a: Value, b: Value) -> Sequence[Item]:
    def oriented(x: Value, side: str) -> Value:
        order = list(range(len(x.shape)))
        if call.attrs.get(f"transbatch{side}"):  # the rows come before the batch
            require(len(order) > 2, f"its {side.upper()} is {x.type}, which has no batch")
            order.insert(-1, order.pop(0))
        if call.attrs.get(f"trans{side}"):
            order[-2:] = order[-2:][::-1]
        return call.transpose(x, *order)

    product = call.emit("MatMul", oriented(a, "a"), oriented(b, "b"))
    return [scaled(call, product, call.attrs.get("alpha", 1))]


@contrib("Gelu", "X:T")
@contrib("BiasGelu", "A:T B:T")
def gelu(call: OperatorCall, x: Value, bias: Value | None = None) -> Sequence[Item]:
    return [call.emit("Gelu", biased(call, x, bias))]


@contrib("FastGelu", "X:T bias:T?")
def fast_gelu(call: OperatorCall, x: Value, bias: Value | None) -> Sequence[Item]:
    return [call.emit("Gelu", biased(call, x, bias), approximate="tanh")]


@contrib("GemmFastGelu", "X:T W:T bias:T?")
def gemm_fast_gelu(call: OperatorCall, x: Value, w: Value, bias: Value | None) -> Sequence[Item]:
    return fast_gelu(call, call.emit("MatMul", x, w), bias)


@contrib("QuickGelu", "X:T", "alpha:float")
def quick_gelu(call: OperatorCall, x: Value) -> Sequence[Item]:
    return [call.emit("Swish", x, alpha=call.attrs.get("alpha", 1.702))]


@contrib("BiasSplitGelu", "X:T bias:T")
def bias_split_gelu(call: OperatorCall, x: Value, bias: Value) -> Sequence[Item]:
    require_rank(x, "input", 3)
    values, gates = call.split(biased(call, x, bias), 2, [x.shape[2] // 2] * 2)
    return [call.emit("Mul", values, call.emit("Gelu", gates))]


@contrib("BiasAdd", "X:T bias:T skip:T")
def bias_add(call: OperatorCall, x: Value, bias: Value, skip: Value) -> Sequence[Item]:
    require_shape(skip, "skip", x.shape)
    return [call.emit("Add", biased(call, x, bias), skip)]


@contrib("BiasSoftmax", "data:T bias:T", "axis:int is_inner_broadcast:int!")
def bias_softmax(call: OperatorCall, x: Value, bias: Value) -> Sequence[Item]:
    """The bias has whole rows, for the first axes of the batch or else for its last."""
    axis = normalize_axis(call.attrs.get("axis", 1), len(x.shape))
    is_inner = call.attrs["is_inner_broadcast"]
    kept = (range(n) if is_inner else range(n, axis) for n in range(axis + 1))
    shapes = [[n if d in axes or d >= axis else 1 for d, n in enumerate(x.shape)] for axes in kept]
    fitting = [shape for shape in shapes if math.prod(shape) == bias.type.size]
    require(fitting, f"its bias is {bias.type}, which does not fit {x.type}")
    logits = call.emit("Add", x, call.reshape(bias, fitting[0]))
    return [call.emit("Softmax", logits, opset=11, axis=axis)]
