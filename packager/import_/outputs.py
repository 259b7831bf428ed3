"""Makes tensors of a model's outputs: a sequence becomes an output for each of its elements."""

from __future__ import annotations

from collections.abc import Mapping

import onnx

from packager.import_.cuts import tensor_names
from packager.import_.refusals import Refused, listed
from packager.import_.walker import Slot
from packager.ir.graph import Value


def output_tensors(
    results: Mapping[str, Slot], graph: onnx.GraphProto, notes: list[str]
) -> dict[str, Value | Refused]:
    outputs: dict[str, Value | Refused] = {}
    for name, item in results.items():
        if isinstance(item, Value | Refused):
            outputs[name] = item
        elif not item:
            outputs[name] = _refused(name, f"an empty {'optional' if item is None else 'sequence'}")
        else:
            parts = {f"{name}.{number}": value for number, value in enumerate(item)}
            if taken := sorted(parts.keys() & tensor_names(graph)):
                outputs[name] = _refused(name, f"a sequence, the name {taken[0]!r} is taken")
                continue
            outputs |= parts
            notes.append(f"output {name!r} is a sequence, and the bundle gives {listed(parts)}")
    return outputs


def element_of(output: str) -> tuple[str, int] | None:
    """The sequence and the position that an output would stand for."""
    sequence, _, number = output.rpartition(".")
    return (sequence, int(number)) if number.isdecimal() else None


def _refused(name: str, kind: str) -> Refused:
    return Refused(
        f"output {name!r} is {kind}, and a bundle gives only tensors\n"
        "  choose other outputs with --output-names"
    )
