"""Sizes that depend on the data."""

from __future__ import annotations

from dataclasses import dataclass

from packager.errors import quote
from packager.ir.sizes.dim import Dimension
from packager.ir.sizes.polynomials import Joint


@dataclass(frozen=True)
class Origin:
    """Of a measured size, for messages."""

    node: str  # as in "Range node 'name'"
    tensor: str
    part: str  # as in "axis 0"
    is_flagged: bool = False  # whether --max-size can raise its bound

    @property
    def subject(self) -> str:
        return f"{self.part} of {quote(self.tensor)}"


class Measured(Dimension):
    """One whose size a kernel writes to the list of sizes, during the run."""

    is_measured = True

    def __init__(
        self, origin: Origin, index: int, span: tuple[int, int], typical: int, joint: Joint | None
    ) -> None:
        self.origin, self.joint = origin, joint
        super().__init__(origin.subject, f"measured_{index}", index, span, typical)

    def __repr__(self) -> str:
        return self.text
