"""The axes of a model's inputs that have no size yet, and the flags that would give them one."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from packager.import_.inputs import UNNAMED, Bindings, Shape, dimension_names
from packager.import_.ranges import size_from_text
from packager.ir import sizes


class Span(NamedTuple):
    """A range, or one size."""

    low: int
    high: int

    @property
    def value(self) -> int | str:
        """As `Bindings` takes it."""
        return self.low if self.low == self.high else f"{self.low}..{self.high}"


@dataclass(frozen=True)
class Axis:
    """Where an open dimension first occurs."""

    name: str  # UNNAMED if it has none
    input: str
    number: int


Spans: TypeAlias = Mapping[str, Span]  # by the names that an import gives its dimensions


class OpenAxes:
    def __init__(self, shapes: Mapping[str, Shape | None], bindings: Bindings) -> None:
        """`shapes` are those of the inputs, as far as `bindings` decide them."""
        self.shapes, self.bindings = shapes, bindings
        names = dimension_names([*shapes.values()])
        ones = dict.fromkeys((*names, *bindings.dim), 1)
        # A name such as `past + new` needs no flag.
        formulas = {
            name
            for name in names
            if not (name.isidentifier() or name.isdecimal())
            and size_from_text(name, ones) is not None
        }
        self.axes: dict[str, Axis] = {}
        for input_, shape in shapes.items():
            for number, size in enumerate(shape or ()):
                if isinstance(size, str) and (size not in formulas or UNNAMED in (shape or ())):
                    self.axes.setdefault(key_of(input_, number, size), Axis(size, input_, number))

    def bind(self, spans: Spans) -> Bindings:
        dim, shapes = self._values(spans)
        given = self.bindings
        return replace(
            given, dim={**given.dim, **dim}, input_shapes={**given.input_shapes, **shapes}
        )

    def flags(self, spans: Spans) -> str:
        """For a shell."""
        dim, shapes = self._values(spans)
        words = [word for name, size in dim.items() for word in ("--dim", f"{name}={size}")]
        texts = [f"{name}:[{','.join(map(str, shape))}]" for name, shape in shapes.items()]
        texts += [f"{name}:[...]" for name, shape in self.shapes.items() if shape is None]
        return shlex.join([*words, "--input-shapes", " ".join(texts)] if texts else words)

    def _values(self, spans: Spans) -> tuple[dict[str, int | str], dict[str, list[int | str]]]:
        """Of --dim, and of --input-shapes for the inputs that have an axis without a name."""
        shapes = {
            name: [
                spans[key_of(name, number, size)].value
                if isinstance(size, str)
                else Span(sizes.lower(size), sizes.upper(size)).value
                for number, size in enumerate(shape)
            ]
            for name, shape in self.shapes.items()
            if shape and UNNAMED in shape
        }
        others = dimension_names([s for name, s in self.shapes.items() if name not in shapes])
        return {name: spans[name].value for name in others if name in spans}, shapes


def key_of(input_: str, number: int, name: str) -> str:
    return f"{input_}[{number}]" if name == UNNAMED else name
