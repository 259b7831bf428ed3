"""Names a workload in a log. Logs outlive releases, so every part of the text is spelled here."""

from __future__ import annotations

import itertools
import json
import re

import numpy as np

from packager.ir import sizes
from packager.ir.graph import TensorType
from packager.topi.workload import Argument, Stage, Workload

_SHAPE = re.compile(r"\[((?:\d{1,18}(?:,\d{1,18})*)?)\]@")
_RANGE = re.compile(r"\d{1,18}\.\.\d{1,18}@")  # what comes before a ranged extent's typical size
_OPERATOR = re.compile(r"\b(\w+)\(%")
# Exporters differ in whether they spell these out.
_DEFAULTS = {
    **dict.fromkeys(("strides", "dilations", "group"), 1),
    **dict.fromkeys(("pads", "ceil_mode", "storage_order", "transa", "transb"), 0),
    "auto_pad": "NOTSET",
}


def workload_key(workload: Workload) -> str:
    """`INPUTS | OPERATORS | OUTPUTS`.

    It leaves out the algorithms that the opt level allows, and the values of constants, so that
    a log serves other levels and a retrained model. A ranged size is `LOW..HIGH@TYPICAL`, and a
    ranged stride its typical value.
    """
    parts = (
        map(_argument, workload.inputs),
        map(_stage, workload.stages),
        map(_argument, workload.outputs),
    )
    return " | ".join(map(" ".join, parts))


def shapes_in(key: str) -> list[tuple[int, ...]]:
    """Of the inputs, then the outputs, at the typical sizes."""
    shapes = _SHAPE.findall(_RANGE.sub("", key))
    return [tuple(map(int, filter(None, found.split(",")))) for found in shapes]


def label_of(key: str) -> str:
    """Short enough for a table: the operators, the first input's shape and the output's."""
    shapes = ["x".join(map(str, shape)) for shape in shapes_in(key)]
    # A kernel that reads half begins by widening it.
    operators = list(itertools.dropwhile("Cast".__eq__, _OPERATOR.findall(key)))
    if not shapes or not operators:
        return key[:60]
    window = ""
    if pooled := re.search(r"kernel_shape=\[([\d,]+)\]", key):
        window = pooled[1].replace(",", "x")
    elif operators[0] == "Conv" and len(shapes) > 2:
        window = shapes[1].split("x", 2)[-1]
    names = "+".join(operators[:3]) + ("+..." if len(operators) > 3 else "")
    return " ".join(filter(None, (names, window, shapes[0], "->", shapes[-1])))


def _argument(argument: Argument) -> str:
    kind = "const:" if argument.is_constant else ""
    return f"{kind}{_type(argument.type)}@{_value(sizes.at(argument.strides))}"


def _stage(stage: Stage) -> str:
    operands = ["_" if number is None else f"%{number}" for number in stage.inputs]
    if stage.op == "Conv" and operands[3:] == ["_"]:  # only a quantised one has a fill
        del operands[3]
    attributes = [
        f"{name}={_value(value)}"
        for name, value in stage.attrs
        if not _is_redundant(stage.op, name, value)
    ]
    return f"{stage.op}({','.join(operands + attributes)}):{','.join(map(_type, stage.outputs))}"


def _is_redundant(op: str, name: str, value: object) -> bool:
    # The weights give the first, and the second costs nothing but in a guarded tile.
    if value is None or (op == "Conv" and name in ("kernel_shape", "phase_taps")):
        return True
    items = value if isinstance(value, tuple) else (value,)
    return name in _DEFAULTS and all(item == _DEFAULTS[name] for item in items)


def _type(tensor: TensorType) -> str:
    return f"{tensor.dtype}{_value(tensor.shape)}"


def _value(value: object) -> str:
    match value:
        case sizes.Dim():
            return f"{sizes.lower(value)}..{sizes.upper(value)}@{value.typical}"
        case sizes.Ratio():
            return _value(sizes.at(value))
        case tuple() | list():
            return f"[{','.join(map(_value, value))}]"
        case int() | np.integer() | np.bool_():
            return str(int(value))
        case float() | np.floating():
            return f"{float(value):.9g}"  # as many digits as tell float32 values apart
        case bytes():
            return value.hex()
    text = str(value)
    return text if text.isidentifier() and text.isascii() else json.dumps(text)
