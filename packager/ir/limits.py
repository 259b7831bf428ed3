"""How large a model may be. docs/limits.md has the same table, and a test holds it to this one.

A few bytes of ONNX can declare any amount of work, so each limit is checked before that work.
"""

from __future__ import annotations

from dataclasses import dataclass

from packager.errors import PackagerError
from packager.ir.sizes import is_ranged, upper

_MIB, _GIB = 1 << 20, 1 << 30
_CHECK_SHAPES = "check the shapes that the model and the flags give"


class LimitError(PackagerError):
    """Ends an import at once, where other errors only refuse a node."""


@dataclass(frozen=True)
class Limit:
    name: str
    most: int
    way_out: str
    is_bytes: bool = False

    def __str__(self) -> str:
        return self.amount(self.most)

    def amount(self, number: int) -> str:
        if number >= 1 << 80:  # no digit of it is of use
            return f"over 2^{number.bit_length() - 1}{' bytes' * self.is_bytes}"
        if not self.is_bytes:
            return f"{number:,}"
        size, unit = (_GIB, "GiB") if number >= _GIB else (_MIB, "MiB")
        return f"{number / size:,.1f}".removesuffix(".0") + f" {unit}"

    def check(self, number: int, subject: str) -> None:
        """`subject` says what has that number, with a `{}` for it at its last such place."""
        if upper(number) > self.most:
            before, _, after = subject.rpartition("{}")
            largest = " at the top of the range" * is_ranged(number)
            raise self.error(f"{before}{self.amount(upper(number))}{largest}{after}")

    def error(self, excess: str) -> LimitError:
        return LimitError(f"{excess}, and the limit on {self.name} is {self}\n  {self.way_out}")


NODES = Limit("nodes", 1 << 18, "package one trip of a loop or a part of the model, and repeat it")
NESTING = Limit("nesting", 64, "export the model with its functions inlined, and none recursive")
# Protobuf reads 100 messages within one another, and a subgraph takes three of them.
SUBGRAPHS = Limit("subgraphs within subgraphs", 30, "export the model with fewer levels of them")
_ONE_TRIP = "package one trip of the loop, and call it repeatedly"
TRIPS = Limit("unrolled trips", 4096, _ONE_TRIP)
# How long such loops are shows only as they are unrolled, which takes time.
OPEN_TRIPS = Limit("trips on a computed condition", 1 << 14, _ONE_TRIP)
LIST = Limit("a list's length", 1 << 14, "export the model with fewer, larger tensors")
RANK = Limit("rank", 32, "merge some of its axes, and export the model again")
TENSOR = Limit("a tensor's size", 1024 * _GIB, _CHECK_SHAPES, is_bytes=True)
PORT = Limit("an input or output", 32 * _GIB, _CHECK_SHAPES, is_bytes=True)
ARENA = Limit("the arena", 128 * _GIB, "build for smaller inputs, or at -O3", is_bytes=True)
STATE = Limit("the state", 128 * _GIB, "give its length a narrower range", is_bytes=True)
WINDOW = Limit("a window", 1 << 24, "check the node's kernel, strides, dilations and pads")
TABLE = Limit("a table", 1 << 24, _CHECK_SHAPES)
TRANSFORM = Limit("a Fourier transform", 1 << 24, _CHECK_SHAPES)
SHAPES = Limit("shapes in a bundle", 1024, "give --dim fewer sizes, or build several bundles")
DIMENSIONS = Limit("ranged dimensions", 64, "give equal dimensions one name, or fix some")
MEASURED = Limit("measured sizes", 1 << 14, "export the model with a Loop, not a copy of each trip")
_FIX_IT = "fix the input that they come from with --const"
AXES_CHOICES = Limit("choices of computed axes", 64, _FIX_IT)
# Their bounds, multiplied, would soon be beyond any memory.
JOINT = Limit("several axes under --max-size", 1 << 26, _FIX_IT)

_STORE_IT = "check the shapes, or store the constant in the model"
CONSTANT = Limit("a computed constant", 4 * _GIB, _STORE_IT, is_bytes=True)
CONSTANTS = Limit("all computed constants", 64 * _GIB, _STORE_IT, is_bytes=True)
# These two grow with the model's stored weights. Past them, a constant is computed in each run,
# unless the build itself needs it.
FOLDED = Limit("folded constants", 640 * _MIB, _STORE_IT, is_bytes=True)
FOLDING_WORK = Limit("operations in folding", 1 << 31, _STORE_IT)
MOST_GROWTH = 8  # bytes folded for each one stored, as from 4-bit weights to float32
WORK_PER_BYTE = 128  # enough to dequantise weights, or to merge an adapter into them
