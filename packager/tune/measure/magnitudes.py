"""How large a quantised layer's random operands may be, for its outputs not to saturate."""

from __future__ import annotations

import math

import numpy as np

from packager.ir.dtype import DType
from packager.topi.operators.activation_blocks import SCALED_MATMUL
from packager.topi.operators.requantization import REQUANTIZE, RESCALE, SUBTRACT_PRODUCT
from packager.topi.operators.weight_blocks import BLOCK_MATMUL
from packager.topi.workload import Stage, Workload

_SCALINGS = (RESCALE, REQUANTIZE)
_CODE = 128  # the typical magnitude of a random 8-bit activation
_STEPS = 48  # and the one that we want of a requantised output
_OFFSET = 32  # the largest of the integers that are added to sums


def magnitudes(workload: Workload) -> dict[int, float]:
    """The largest, by input. An input that is left out takes the usual one for its type."""
    types = workload.types
    found: dict[int, float] = {}
    for stage in workload.stages:
        x, scale = (*stage.inputs, None, None)[:2]
        if has_exact_sums(workload) and stage.op in (SUBTRACT_PRODUCT, "Add", "Sub", *_SCALINGS):
            given = (n for n in stage.inputs if n is not None)
            found |= {n: _OFFSET for n in given if types[n].dtype is DType.INT32}
        if stage.op in _SCALINGS and scale is not None and types[x or 0].dtype.is_integer:
            found[scale] = _STEPS / _CODE / 2
    for position, stage in enumerate(workload.stages):
        if stage.algorithms and stage.op in ("Conv", "MatMul", BLOCK_MATMUL, SCALED_MATMUL):
            found |= _of_product(workload, position)
    return found


def grid_values(workload: Workload) -> dict[int, float]:
    """For the scalars that place codes in their range. At random, they could clip every code."""
    found: dict[int, float] = {}
    for stage in workload.stages:
        if stage.op in ("QuantizeLinear", "DequantizeLinear"):
            scale, zero = (*stage.inputs, None)[1:3]
            places = {zero: 0.5}
            found |= {} if scale is None else {scale: 1 / _STEPS}
        elif stage.op == REQUANTIZE:  # its zero point and its limits
            places = dict(zip(stage.inputs[3:], (0.5, 0.05, 0.95), strict=False))
        else:
            continue
        for number, place in places.items():
            if number is not None and (dtype := workload.types[number].dtype).is_integer:
                found[number] = round(dtype.lowest + place * (dtype.highest - dtype.lowest))
    scalars = (n for n, each in enumerate(workload.inputs) if each.type.size == 1)
    return {n: found[n] for n in scalars if n in found}


def has_exact_sums(workload: Workload) -> bool:
    return all(stage.outputs[0].dtype.is_integer for stage in workload.stages if stage.algorithms)


def _of_product(workload: Workload, position: int) -> dict[int, float]:
    """For a convolution's or a matmul's integer weights, and for the scale of its sums."""
    stage, types = workload.stages[position], workload.types
    (x, weights, scales), attrs = (n or 0 for n in (*stage.inputs, 0)[:3]), dict(stage.attrs)
    depth = math.prod(types[weights].shape[1:]) if stage.op == "Conv" else types[x].shape[-1]
    gain = math.sqrt(depth or 1) * (_CODE if types[x].dtype.is_integer else 1) / 4
    if stage.op == BLOCK_MATMUL:
        return {scales: 1 / gain / 2 ** attrs["bits"]}
    if stage.op == SCALED_MATMUL:
        return {weights: 2**14, scales: 1 / _CODE, stage.inputs[3] or 0: 1 / gain}
    if not types[weights].dtype.is_integer:
        return {}
    most = 64 if attrs.get("pairs_fit") else 127
    if not (scaling := _scaling_of(workload, position)):
        return {weights: most}
    scale, wanted = scaling
    is_input = scale < len(workload.inputs)
    if not is_input or (scalar := workload.inputs[scale].scalar) is None:
        return {weights: most, scale: wanted / gain / most}
    # The model's own scale is in the code, so the weights give way.
    spread = gain * abs(float(np.frombuffer(scalar, types[scale].dtype.numpy)[0]))
    return {weights: most if spread * most <= wanted else max(1, wanted / spread)}


def _scaling_of(workload: Workload, position: int) -> tuple[int, float] | None:
    """Which tensor scales a stage's sums, and the magnitude that it should give them."""
    sums: set[int | None] = set()
    number = len(workload.inputs)
    for index, stage in enumerate(workload.stages):
        if stage.op in _SCALINGS and stage.inputs[0] in sums:
            is_in_steps = stage.op == REQUANTIZE or _is_shift(number, workload.stages)
            return stage.inputs[1] or 0, _STEPS if is_in_steps else 1
        if index == position or not sums.isdisjoint(stage.inputs):
            sums.add(number)
        number += len(stage.outputs)
    return None


def _is_shift(number: int, stages: tuple[Stage, ...]) -> bool:
    return any(stage.op in _SCALINGS and stage.inputs[2] == number for stage in stages)
