"""The sizes that a variant takes. Its refusals are worded as those of runtime_c/tensors.c."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from packager.errors import RequestError, escape, quote
from packager.runtime.expressions import parse_size, symbols_in


@dataclass(frozen=True)
class Dimension:
    """As graph.json has it, with the first input and axis whose size it is."""

    name: str
    symbol: str
    low: int
    high: int
    typical: int
    period: int
    remainders: frozenset[int]
    allowed: str
    input: int
    axis: int

    def allows(self, size: int) -> bool:
        return self.low <= size <= self.high and size % self.period in self.remainders


@dataclass(frozen=True)
class Ranges:
    """Everywhere, `sizes` maps the dimensions' names to numbers."""

    dimensions: tuple[Dimension, ...]
    requirements: Sequence[Mapping[str, Any]]
    inputs: Sequence[Mapping[str, Any]]

    @staticmethod
    def of(variant: Mapping[str, Any]) -> Ranges:
        """A variant with fixed shapes has no dimensions."""
        inputs = variant["inputs"]
        dimensions = tuple(_dimension(each, inputs) for each in variant.get("dimensions") or ())
        return Ranges(dimensions, variant.get("requirements") or (), inputs)

    def allows(self, sizes: Mapping[str, int]) -> bool:
        is_within = all(each.allows(sizes[each.name]) for each in self.dimensions)
        return is_within and self._broken(self._symbols(sizes)) is None

    def evaluate(self, size: int | str, sizes: Mapping[str, int]) -> int:
        """Of a size in graph.json, or in a TensorInfo's shape."""
        try:
            return self.shapes([[size]], sizes)[0][0]
        except (ValueError, KeyError):  # a name that is no identifier
            return sizes[str(size)]

    def shapes(
        self, shapes: Iterable[Sequence[int | str]], sizes: Mapping[str, int]
    ) -> list[tuple[int, ...]]:
        """Of shapes in graph.json."""
        symbols = self._symbols(sizes)
        return [
            tuple([parse_size(n)(symbols) if isinstance(n, str) else n for n in shape])
            for shape in shapes
        ]

    def label(self, size: int | str) -> int | str:
        """A size in graph.json as users see it: by its name, if it is a dimension."""
        return next((each.name for each in self.dimensions if each.symbol == size), size)

    def sizes_of(
        self, input_shapes: Sequence[Sequence[int]] | Mapping[str, Sequence[int]]
    ) -> dict[str, int]:
        """Of shapes by name or in the model's order. Raises RequestError as a run would."""
        if isinstance(input_shapes, Mapping):
            input_shapes = [input_shapes[port["name"]] for port in self.inputs]
        shapes = [tuple(map(int, shape)) for shape in input_shapes]

        def refusal(number: int, fault: str) -> RequestError:
            name = quote(self.inputs[number]["name"])
            return RequestError(f"input {name} has shape {list(shapes[number])}, {fault}")

        for number, port in enumerate(self.inputs):
            if not fits(shapes[number], port["shape"]):
                expected = shape_text(map(self.label, port["shape"]))
                raise refusal(number, f"expected {expected}\n  {ONLY_NAMED_AXES}")
        sizes = {each.name: shapes[each.input][each.axis] for each in self.dimensions}
        for each in self.dimensions:
            if not each.allows(sizes[each.name]):
                raise refusal(
                    each.input,
                    f"so {quote(each.name)} is {sizes[each.name]}, and must be {each.allowed}\n"
                    "  resize or pad the input, or build for another range",
                )
        for number, shape in enumerate(self.shapes((p["shape"] for p in self.inputs), sizes)):
            if shape != shapes[number]:
                axis = next(n for n, size in enumerate(shape) if size != shapes[number][n])
                text = self.inputs[number]["shape"][axis]
                raise refusal(
                    number,
                    f"but its axis {axis} is {escape(str(self.label(text)))}, and must be "
                    f"{shape[axis]}\n  give sizes that agree: {self._sources(text, sizes)}",
                )
        if broken := self._broken(self._symbols(sizes)):
            raise refusal(
                self._read_by(broken["gap"])[-1].input,
                f"which the model cannot take: {broken['reason']}\n"
                f"  give other sizes: {self._sources(broken['gap'], sizes)}",
            )
        return sizes

    def _symbols(self, sizes: Mapping[str, int]) -> dict[str, int]:
        return {each.symbol: sizes[each.name] for each in self.dimensions}

    def _broken(self, symbols: Mapping[str, int]) -> Mapping[str, Any] | None:
        for each in self.requirements:
            gap = parse_size(each["gap"])(symbols)
            if gap < 0 or (gap and each["is_equality"]):
                return each
        return None

    def _read_by(self, text: str) -> list[Dimension]:
        return [each for each in self.dimensions if each.symbol in symbols_in(text)]

    def _sources(self, text: str, sizes: Mapping[str, int]) -> str:
        return ", ".join(
            f"{quote(d.name)} is {sizes[d.name]} in input {quote(self.inputs[d.input]['name'])}"
            for d in self._read_by(text)
        )


ONLY_NAMED_AXES = "only the named axes vary: resize the input, or build for this shape"


def fits(given: Sequence[int], shape: Sequence[int | str]) -> bool:
    """By the rank, and the axes that are fixed."""
    return len(given) == len(shape) and all(
        size == n or isinstance(n, str) for size, n in zip(given, shape, strict=True)
    )


def shape_text(shape: Iterable[int | str]) -> str:
    return f"[{', '.join(escape(str(size)) for size in shape)}]"


def _dimension(fields: Mapping[str, Any], inputs: Sequence[Mapping[str, Any]]) -> Dimension:
    symbol = fields["symbol"]
    number = next(n for n, port in enumerate(inputs) if symbol in port["shape"])
    return Dimension(
        **{key: fields[key] for key in ("name", "low", "high", "typical", "period", "allowed")},
        symbol=symbol,
        remainders=frozenset(fields["remainders"]),
        input=number,
        axis=inputs[number]["shape"].index(symbol),
    )
