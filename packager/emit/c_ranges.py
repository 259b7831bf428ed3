"""A variant's ranges as C: the tables of runtime_c/ranges.h, and its sizes as functions."""

from __future__ import annotations

from collections.abc import Sequence

from packager.emit.c_literals import array, braces, designated, string
from packager.ir.sizes import Atom, Dim, Dimension, dimensions_in, is_ranged
from packager.plan.plan import Port, Variant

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

    def of_many(self, sizes: Sequence[int]) -> str:
        """It writes them from `values[1]` on."""
        body = _Body()
        for number, size in enumerate(sizes, 1):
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
            for monomial, n in size.sorted_terms()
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


def render_ranges(variant: Variant, functions: SizeFunctions) -> str:
    """Return the initialiser of a program's `ranges`."""
    if not variant.dimensions:
        return "NULL"
    names = {each.text: each.name for each in variant.dimensions}
    values: dict[int, int] = {}

    def value(size: int) -> int:
        return values.setdefault(size, len(values) + 1)

    def changes(sizes: Sequence[int]) -> str:
        return array("packager_value", [value(n) if isinstance(n, Dim) else 0 for n in sizes])

    def formula(size: int, text: str) -> str:
        bits = sum(1 << each.index for each in dimensions_in(size))
        return braces((functions.of_one(size), f"{bits}u", string(text)))

    def axes(port: Port) -> str:
        formulas = [
            formula(n, names.get(str(n), str(n))) if isinstance(n, Dim) else "{0}"
            for n in port.shape
        ]
        return array("packager_formula", formulas) if is_ranged(port.shape) else "NULL"

    requirements = [
        braces((formula(each.condition.gap, each.reason), int(each.condition.is_equality)))
        for each in variant.requirements
    ]
    blocks = [braces((b.offset, value(b.bytes), b.first_step, b.last_step)) for b in variant.arena]
    grids = [value(launch.blocks) for step in variant.steps for launch in step.launches]
    dimensions = [_dimension(each, variant.inputs) for each in variant.dimensions]
    fields = {
        "dimensions": array("packager_dimension", dimensions),
        "patterns": array("packager_pattern", [_pattern(each) for each in variant.dimensions]),
        "n_dimensions": len(dimensions),
        "requirements": array("packager_requirement", requirements),
        "n_requirements": len(requirements),
        "axes": array("packager_formula *const", [*map(axes, variant.inputs + variant.outputs)]),
        "tasks": changes([step.tasks for step in variant.steps]),
        "version_tasks": changes([each.tasks for step in variant.steps for each in step.versions]),
        "offsets": changes([each.offset for step in variant.steps for each in step.arguments]),
        "grids": array("packager_value", grids),
        "blocks": array("packager_block", blocks),
        "n_blocks": len(blocks),
        "work_out": functions.of_many(list(values)),
        "n_values": len(values) + 1,
    }
    return f"&(const packager_ranges){designated(fields)}"


def _dimension(dimension: Dimension, inputs: Sequence[Port]) -> str:
    place = next(
        (number, axis)
        for number, port in enumerate(inputs)
        for axis, extent in enumerate(port.shape)
        if str(extent) == dimension.text
    )
    span = dimension.low, dimension.high, dimension.typical
    return braces((string(dimension.name), *span, string(dimension.allowed_text), *place))


def _pattern(dimension: Dimension) -> str:
    period, remainders = dimension.pattern
    return braces((period, array("int64_t", remainders), len(remainders)))
