"""A variant's ranges as C: the tables of runtime_c/ranges.h, and its sizes as functions."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence

from packager.emit.c_literals import array, braces, designated, string
from packager.errors import escape
from packager.ir.sizes import (
    Atom,
    Dim,
    Dimension,
    Measured,
    Requirement,
    dimensions_in,
    is_ranged,
    measured_in,
)
from packager.plan.plan import IN_TURN, Variant

_OPERATIONS = {"//": "quotient", "%": "remainder", "min": "min", "max": "max"}


class SizeFunctions:
    """Those of all variants. Equal ones are written once."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}

    def __str__(self) -> str:
        return "".join(f"static {kind} {name}{rest}" for (kind, rest), name in self._names.items())

    def of_one(self, size: int) -> str:
        body = _Body()
        body.lines.append(f"return {body.expression(size)};")
        return self._name("int64_t", f"(const int64_t *sizes) {body}")

    def of_many(self, sizes: Mapping[int, int]) -> str:
        """It writes each to its number in `values`."""
        body = _Body()
        for size, number in sizes.items():
            body.lines.append(f"values[{number}] = {body.expression(size)};")
        return self._name("void", f"(const int64_t *sizes, int64_t *values) {body}")

    def _name(self, kind: str, rest: str) -> str:
        return self._names.setdefault((kind, rest), f"packager_size_{len(self._names)}")


class _Body:
    """Each atom is a temporary, since a size spelled out can repeat one hundreds of times."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._temporaries: dict[Atom, str] = {}

    def __str__(self) -> str:
        return "{\n" + "".join(f"    {line}\n" for line in self.lines) + "}\n\n"

    def expression(self, size: int) -> str:
        if not isinstance(size, Dim):
            return str(size)
        return " + ".join(
            " * ".join([str(n)] * (n != 1 or not monomial) + [*map(self._temporary, monomial)])
            for monomial, n in size.terms.items()
        )

    def _temporary(self, atom: Atom) -> str:
        if atom not in self._temporaries:
            if isinstance(atom, Dimension):
                value = f"sizes[{atom.index}]"
            else:
                operands = ", ".join(map(self.expression, atom.operands))
                value = f"packager_{_OPERATIONS[atom.op]}({operands})"
            self._temporaries[atom] = name = f"t{len(self._temporaries)}"
            self.lines.append(f"const int64_t {name} = {value};")
        return self._temporaries[atom]


def _formula(size: int, text: str, functions: SizeFunctions) -> str:
    return braces((functions.of_one(size), f"{_bits(size)}u", string(text)))


def _bits(item: object) -> int:
    return sum(1 << each.index for each in dimensions_in(item) if not isinstance(each, Measured))


def _axes(shape: Sequence[int], variant: Variant, functions: SizeFunctions) -> str:
    names = {each.text: each.name for each in variant.dimensions}
    formulas = [
        _formula(n, names.get(str(n), str(n)), functions) if isinstance(n, Dim) else "{0}"
        for n in shape
    ]
    return array("packager_formula", formulas) if is_ranged(shape) else "NULL"


def render_states(variant: Variant, functions: SizeFunctions) -> str:
    """Return the initialiser of a program's `states`."""
    entries, first_axis = [], 0
    for each in variant.states:
        port, axis, shape = each.input, each.axis, array("int64_t", each.max_shape)
        info = string(port.name), port.dtype.value, len(port.shape), shape, each.bytes
        fields = {
            "info": braces(info),
            "axes": _axes(port.shape, variant, functions),
            "first_axis": first_axis,
            "axis": -1 if axis is None else axis,
            "length": "NULL" if axis is None else functions.of_one(each.output.shape[axis]),
            "is_measured": int(each.output.is_measured),
            "offset": each.offset,
            "is_appended": int(each.is_appended),
        }
        entries.append(designated(fields))
        first_axis += len(port.shape)
    return array("packager_state", entries)


def render_ranges(variant: Variant, functions: SizeFunctions) -> str:
    """Return the initialiser of a program's `ranges`."""
    if not (variant.dimensions or variant.measured):
        return "NULL"
    values: dict[int, int] = {}

    def value(size: int) -> int:
        return values.setdefault(size, len(values) + 1)

    def changes(sizes: Sequence[int]) -> str:
        return array("packager_value", [value(n) if isinstance(n, Dim) else 0 for n in sizes])

    requirements: defaultdict[Measured | None, list[str]] = defaultdict(list)
    for each in variant.requirements:
        requirements[each.checked_after].append(_requirement(each, functions))
    axes = [_axes(p.buffer_shape, variant, functions) for p in variant.inputs + variant.outputs]
    true_axes = [_axes(port.shape, variant, functions) for port in variant.outputs]
    numbers = {each: number for number, each in enumerate(variant.measured, 1)}
    controls = [
        braces(
            (
                value(c.guard) if c.guard != 1 else 0,
                numbers[c.measures] if c.measures else 0,
                c.back_to or 0,
            )
        )
        for c in (step.control for step in variant.steps)
    ]
    lengths = [each.input.shape[each.axis] for each in variant.states if each.axis is not None]
    blocks = [braces((b.offset, value(b.bytes), b.first_step, b.last_step)) for b in variant.arena]
    grids = [value(launch.blocks) for step in variant.steps for launch in step.launches]
    dimensions = [_dimension(each, variant) for each in variant.dimensions]
    fields = {
        "dimensions": array("packager_dimension", dimensions),
        "patterns": array("packager_pattern", [_pattern(each) for each in variant.dimensions]),
        "n_dimensions": len(dimensions),
        "growing": f"{_bits(lengths)}u",
        "requirements": array("packager_requirement", requirements[None]),
        "n_requirements": len(requirements[None]),
        "true_axes": array("packager_formula *const", true_axes),
        "controls": array("packager_control", controls)
        if any(s.control != IN_TURN for s in variant.steps)
        else "NULL",
        "axes": array("packager_formula *const", axes),
        "tasks": changes([step.tasks for step in variant.steps]),
        "version_tasks": changes([each.tasks for step in variant.steps for each in step.versions]),
        "offsets": changes([each.offset for step in variant.steps for each in step.arguments]),
        "grids": array("packager_value", grids),
        "blocks": array("packager_block", blocks),
        "n_blocks": len(blocks),
    }
    due: defaultdict[Measured | None, dict[int, int]] = defaultdict(dict)
    for size, number in values.items():
        due[next(reversed(measured_in(size)), None)][size] = number
    measurements = [
        _measurement(each, requirements[each], functions.of_many(due[each]))
        for each in variant.measured
    ]
    fields |= {
        "work_out": functions.of_many(due[None]),
        "n_values": len(values) + 1,
        "measurements": array("packager_measurement", measurements),
        "n_measurements": len(measurements),
    }
    return f"&(const packager_ranges){designated(fields)}"


def _requirement(requirement: Requirement, functions: SizeFunctions) -> str:
    gap, is_equality = requirement.condition.gap, requirement.condition.is_equality
    return braces((_formula(gap, requirement.reason, functions), int(is_equality)))


def _measurement(size: Measured, requirements: Sequence[str], work_out: str) -> str:
    origin = size.origin
    flag = string(escape(shlex.quote(origin.tensor))) if origin.is_flagged else "NULL"
    texts = string(origin.node), string(origin.subject), flag
    needs = array("packager_requirement", requirements), len(requirements)
    return braces((size.low, size.high, *texts, *needs, work_out))


def _dimension(dimension: Dimension, variant: Variant) -> str:
    states = enumerate(variant.states, len(variant.inputs))
    axes = [
        *((n, s.axis, s.input) for n, s in states if s.axis is not None),
        *((n, axis, p) for n, p in enumerate(variant.inputs) for axis in range(len(p.shape))),
    ]
    place = next((n, axis) for n, axis, port in axes if str(port.shape[axis]) == dimension.text)
    span = dimension.low, dimension.high, dimension.typical
    return braces((string(dimension.name), *span, string(dimension.allowed_text), *place))


def _pattern(dimension: Dimension) -> str:
    period, remainders = dimension.pattern
    return braces((period, array("int64_t", remainders), len(remainders)))
