"""Sequences and optionals, which exist only at build time."""

from __future__ import annotations

from collections.abc import Sequence

from packager.import_.call import Item, OperatorCall, Tensors, handles, tensors
from packager.ir.dtype import DType
from packager.ir.graph import Value
from packager.topi.arguments import fixed
from packager.topi.tensor import normalize_axis, require


@handles("SequenceEmpty", "SequenceConstruct")
def construct(_: OperatorCall, *parts: Value) -> Sequence[Item]:
    return [parts]


@handles("SequenceLength")
def length(call: OperatorCall, parts: Tensors) -> Sequence[Item]:
    return [call.constant(len(parts), DType.INT64)]


def _position(call: OperatorCall, position: Value | None, parts: Tensors, last: int) -> int:
    """`last` is the highest position that is allowed, and the default."""
    at: int = last if position is None else fixed(call.number(position, "position"))
    require(-len(parts) <= at <= last, f"a sequence of {len(parts)} has no position {at}")
    return at + len(parts) if at < 0 else at


@handles("SequenceAt")
def element_at(call: OperatorCall, parts: Tensors, position: Value) -> Sequence[Item]:
    if not call.builder.is_constant(position) and len({part.type for part in parts}) == 1:
        return [call.emit("Gather", call.stack(parts, 0), call.reshape(position, ()))]
    return [parts[_position(call, position, parts, len(parts) - 1)]]


@handles("SequenceInsert")
def insert(
    call: OperatorCall, parts: Tensors, new: Value, position: Value | None = None
) -> Sequence[Item]:
    require(not parts or parts[0].dtype is new.dtype, f"the sequence holds no {new.dtype}")
    call.make_room(len(parts) + 1)
    at = _position(call, position, parts, len(parts))
    return [(*parts[:at], new, *parts[at:])]


@handles("SequenceErase")
def erase(call: OperatorCall, parts: Tensors, position: Value | None = None) -> Sequence[Item]:
    at = _position(call, position, parts, len(parts) - 1)
    return [parts[:at] + parts[at + 1 :]]


@handles("SplitToSequence")
def split(call: OperatorCall, x: Value, sizes: Value | None = None) -> Sequence[Item]:
    axis = normalize_axis(call.attrs.get("axis", 0), len(x.shape))
    if sizes is None and not call.attrs.get("keepdims", 1):
        return [call.unstack(x, axis)]
    lengths: Sequence[int] = (1,) if sizes is None else call.numbers(sizes, "split")
    if sizes is None or not sizes.shape:
        (each,) = lengths
        require(each > 0, "its split must be positive")
        whole, rest = divmod(x.shape[axis], each)
        call.make_room(fixed(whole))
        lengths = [each] * whole + ([rest] if rest > 0 else [])
    return [call.split(x, axis, lengths)]


@handles("ConcatFromSequence")
def concat(call: OperatorCall, parts: Tensors) -> Sequence[Item]:
    require(parts, "its sequence is empty")
    axis = call.attrs["axis"]
    if call.attrs.get("new_axis"):
        return [call.stack(parts, axis)]
    return [call.emit("Concat", *parts, axis=axis)]


@handles("SequenceMap")
def map_(call: OperatorCall, parts: Tensors, *others: Value | Tensors) -> Sequence[Item]:
    columns = [parts, *(x if isinstance(x, tuple) else (x,) * len(parts) for x in others)]
    require(len(set(map(len, columns))) == 1, "its sequences differ in length")
    body = call.attrs["body"]
    rows = [call.run(body, [c[n] for c in columns], f"[{n}]") for n in call.trips(len(parts))]
    return [tensors([row[n] for row in rows], "results") for n in range(len(body.outputs))]


@handles("Optional")
def optional(_: OperatorCall, element: Item = None) -> Sequence[Item]:
    return [element]


@handles("OptionalHasElement")
def has_element(call: OperatorCall, element: Item = None) -> Sequence[Item]:
    return [call.constant(element is not None)]


@handles("OptionalGetElement")
def get_element(_: OperatorCall, element: Item) -> Sequence[Item]:
    require(element is not None, "its input is empty")
    return [element]
