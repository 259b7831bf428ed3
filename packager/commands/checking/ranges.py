"""The values that a graph allows in its inputs, found by backward interval propagation.

Each use of a tensor puts a demand on it, such as the rows of the table that it indexes. Demands
pass back through casts, data movement and arithmetic, element by element, so that the columns of
one input may index different tables. The graph is the importer's, which has inlined functions and
the bodies of control flow.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from packager.commands.checking.integer_flow import ORDERING, REARRANGING, IntegerFlow
from packager.ir import sizes
from packager.ir.dtype import DType
from packager.ir.graph import CHECKED, Graph, Node, TensorType, Value
from packager.topi.folding import fold
from packager.topi.registry import OPERATORS, Trait, has_trait, may_fail

_Bound: TypeAlias = np.ndarray | float  # it broadcasts to the tensor

_SMALL = 9  # for a divisor or a base, so that quotients are not all zero and powers do not overflow
_LEAST_MASK_FACTOR = 1e3
_SCATTERING = ("Scatter", "ScatterElements", "ScatterND")
_KEEPING_SIGN = ("Mul", "BitwiseOr", "BitwiseXor")  # no negative result without a negative operand
_SELECTING = ("ReduceMax", "ReduceMin", "MaxPool", "Abs", "Floor", "Ceil", "Round", "Dropout")
_CONVOLVING = ("Conv", "ConvInteger", "QLinearConv", "DequantizeLinear")
_POSITIONS = ("ArgMax", "ArgMin", "TopK")  # whose integers do not grow with their input


@dataclass(frozen=True)
class Demand:
    """Values outside `low` to `high` are illegal. Those from `first` to `last` matter most."""

    low: _Bound = -math.inf
    high: _Bound = math.inf
    first: _Bound = math.inf
    last: _Bound = -math.inf
    table: _Bound = -math.inf  # a number that tells apart the tables that the elements index
    is_mask: bool = False
    is_fallback: bool = False  # narrower than what is legal, for want of a rule

    @property
    def bounds(self) -> tuple[_Bound, ...]:
        return self.low, self.high, self.first, self.last, self.table

    def with_bounds(self, bounds: Iterable[_Bound]) -> Demand:
        low, high, first, last, table = bounds
        return Demand(low, high, first, last, table, self.is_mask)

    @property
    def is_binding(self) -> bool:
        return bool(np.isfinite(self.low).any() or np.isfinite(self.high).any())

    def __and__(self, other: Demand) -> Demand:
        pairs = zip(_MERGES, self.bounds, other.bounds, strict=True)
        merged = self.with_bounds(merge(a, b) for merge, a, b in pairs)
        return replace(merged, is_mask=self.is_mask or other.is_mask)

    def mapped(self, lower: Callable[..., _Bound], upper: Callable[..., _Bound]) -> Demand:
        low, first = lower(self.low), lower(self.first)
        return Demand(low, upper(self.high), first, upper(self.last), self.table)


FREE, _MASK = Demand(), Demand(is_mask=True)
_MERGES = (
    np.maximum,
    np.minimum,
    np.minimum,
    np.maximum,
    np.maximum,
)  # of each of a demand's bounds
_Demands: TypeAlias = Iterator[tuple[Value | None, Demand]]


def input_demands(graph: Graph) -> tuple[dict[str, Demand], dict[str, Node]]:
    """Also, by input, a node that keeps it from most of its range. Constants must be folded."""
    flow = IntegerFlow(graph)
    demands: dict[Value, Demand] = {}
    narrowed: dict[str, Node] = {}
    guards: set[Node] = set()  # their constants say nothing of what is legal
    for number, node in enumerate(reversed(graph.nodes)):
        if node.op == CHECKED and demands.get(node.output, FREE).is_binding:
            guards.add(node)  # its readers say more
        found = [
            (value, replace(own, table=number) if own.is_binding else own)
            for value, own in _own_demands(node)
            if node not in guards
        ]
        if (after := demands.pop(node.output, None)) is not None:
            with np.errstate(all="ignore"):
                found += _passed_back(node, _rounded(after, node.output), flow)
            if node.op == "Where" and after.is_binding:
                guards.update(*(flow.guards(node.operands[0], v) for v in node.operands[1:]))
        for value, demand in found:
            if value is not None and value.data is None and value.type.size:
                demands[value] = demands.get(value, FREE) & _unbroadcast(demand, value.shape)
                if demand.is_fallback and not flow.is_mask(value):
                    narrowed |= dict.fromkeys(sorted(flow.origins(value)), node)
    return {v.name: _rounded(demands.get(v, FREE), v) for v in graph.inputs}, narrowed


def _within(low: _Bound, high: _Bound) -> Demand:
    return Demand(low, high, low, high)


def _least(shape: tuple[int, ...]) -> tuple[int, ...]:
    """An index must fit a measured extent whatever that is, unless it is 0."""
    return tuple(max(sizes.lower(n), 1) if sizes.is_ranged(n) else n for n in shape)


def _own_demands(node: Node) -> _Demands:
    """What an operator asks of its operands, whatever reads its output."""
    if not node.operands:
        return
    x, attrs = node.operands[0], node.attrs
    named = dict(zip(OPERATORS[node.op].inputs, node.inputs, strict=False))
    second = node.operands[min(1, len(node.operands) - 1)]
    shape, made = _least(x.shape), _least(node.output.shape)
    match node.op:
        case "Gather" | "GatherElements" | "ScatterElements" | "Scatter":
            yield second, _within(0, shape[attrs.get("axis", 0)] - 1)
        case "GatherND" | "ScatterND":
            extents = shape[attrs.get("batch_dims", 0) :][: second.shape[-1]]
            yield second, _within(0, np.array(extents) - 1.0)
        case "OneHot":
            yield x, _within(0, made[attrs.get("axis", -1)] - 1)
        case "MaxUnpool":
            yield second, _within(0, math.prod(made) - 1)
        case "RoiAlign":
            yield named["batch_indices"], _within(0, shape[0] - 1)
        case "TensorScatter":
            axis = attrs.get("axis", -2)
            yield (
                named.get("write_indices"),
                _within(0, shape[axis] - sizes.upper(second.shape[axis])),
            )
        case "ReverseSequence" | "RNN" | "GRU" | "LSTM":
            axis = attrs.get("time_axis", attrs.get("layout", 0))
            yield named.get("sequence_lens"), _within(1, shape[axis])
        case "Trilu":
            yield named.get("k"), Demand(first=-shape[-2], last=shape[-1])
        case "BitShift":
            yield second, _within(0, 8 * x.dtype.size - 1)
        case "Div" | "Mod" if x.dtype.is_integer:
            yield second, Demand(low=1, first=1, last=_SMALL)
        case "Pow":
            if second.dtype.is_integer or x.dtype.is_integer:
                yield second, _within(0, 3)
            if x.dtype.is_integer:
                yield x, _within(-_SMALL, _SMALL)
        case "ReduceProd" | "CumProd" if x.dtype.is_integer:
            yield x, _within(-1, 1)
        case "Cast" if node.output.dtype is DType.BOOL:
            yield x, _MASK
        case "Sub" if x.data is not None and (x.data == 1).all():
            yield second, _MASK
        case _ if node.op in ("Mul", "Equal", *ORDERING):
            yield from _against_constant(node)
        case _ if node.op in _CONVOLVING:
            yield x, Demand(first=0, last=255)  # an image, even if it is also tested for zero
        case _ if may_fail(node):
            yield from ((each, _within(0, 1)) for each in node.operands if each.dtype.is_integer)


def _against_constant(node: Node) -> _Demands:
    for x, other in (node.operands, node.operands[::-1]):
        if other.data is None or not other.data.size or x.data is not None:
            continue
        least, most = float(other.data.min()), float(other.data.max())
        if node.op == "Mul":
            if min(abs(least), abs(most)) >= _LEAST_MASK_FACTOR and least == most:
                yield x, _MASK
        elif least == most and 0 <= most <= 1:
            yield x, _MASK
        elif node.op in ORDERING and _is_range(other.data):
            yield x, Demand(0, most + 1, 1, most + 1)  # a length, against the positions
        elif max(-least, most) < 2**31:
            yield x, Demand(first=min(0, 2 * least), last=max(0, 2 * most))


def _is_range(data: np.ndarray) -> bool:
    return np.array_equal(values := np.unique(data), np.arange(len(values)))


def _passed_back(node: Node, demand: Demand, flow: IntegerFlow) -> _Demands:
    """What the operands must be, for the first output to meet `demand`."""
    x = node.operands[0]
    if node.is_ranged:  # where an element goes depends on the data
        demand = _unbroadcast(demand, ())
    if has_trait(node, Trait.RESHAPE):
        spread = (np.broadcast_to(b, node.output.shape) if np.ndim(b) else b for b in demand.bounds)
        yield x, demand.with_bounds(np.reshape(b, x.shape) if np.ndim(b) else b for b in spread)
    elif node.op == "Concat":
        yield from _moved_back(node, node.operands, demand)
    elif node.op in REARRANGING:
        is_static = all(value.data is not None for value in node.operands[1:])
        if is_static and x.data is None:
            yield from _moved_back(node, [x], demand)
        else:
            yield x, _unbroadcast(demand, ())
    elif node.op in ("Identity", "Cast", CHECKED):
        if x.dtype.is_float and node.output.dtype.is_integer:  # it truncates
            demand = demand.mapped(lambda low: low, lambda high: high + 0.5)
        yield x, demand
    elif node.op == "Where":
        # Behind a range check, other values may be legal too: they may be for another table.
        ends = replace(demand, low=FREE.low, high=FREE.high)
        yield from ((v, ends if flow.guards(x, v) else demand) for v in node.operands[1:])
    elif node.op in _SCATTERING and node.attrs.get("reduction", "none") not in ("add", "mul"):
        yield from ((x, demand), (node.operands[2], _unbroadcast(demand, ())))
    elif node.op == "BitwiseAnd":
        yield from ((value, demand) for value in node.operands)
    elif node.op == "Mul" and demand.is_binding and _is_masking(node, flow):
        mask = Demand(float(np.max(demand.low) > 0), 1, is_mask=True)
        yield from ((value, mask if flow.is_mask(value) else demand) for value in node.operands)
    elif node.op in _SELECTING:
        yield x, demand if x.shape == node.output.shape else _unbroadcast(demand, ())
    elif node.op in ("Clip", "Min", "Max"):
        yield from _clamped_back(node, demand)
    elif node.op == "Add" and (counters := flow.last_trips.keys() & node.operands):
        most = max(flow.last_trips[each] for each in counters)
        room = demand.mapped(lambda n: n, lambda n: np.maximum(n - most, demand.low))
        yield from ((value, room) for value in node.operands if value not in counters)
    elif node.op in ("Add", "Sub", "Mul", "Div", "Neg", "Mod"):
        yield from _arithmetic_back(node, demand)
    elif node.op in ("ReduceSum", "CumSum"):
        whole = _unbroadcast(demand, ())
        axis = int(np.ravel(node.attrs.get("axis", 0))[0])
        terms = x.shape[axis] if node.op == "CumSum" else x.type.size // node.output.type.size
        terms = sizes.upper(terms)
        least = np.clip(whole.low, 0, 1) if np.isfinite(whole.low) else whole.low
        yield x, Demand(least, np.maximum(whole.high / terms, 1))
    elif node.output.dtype.is_integer and node.op not in _POSITIONS:
        yield from _kept_small(node, demand)


def _is_masking(node: Node, flow: IntegerFlow) -> bool:
    return all(v.data is None for v in node.operands) and any(map(flow.is_mask, node.operands))


def _kept_small(node: Node, demand: Demand) -> _Demands:
    """For an operator whose result does not bound its operands. Zeros and ones serve for most."""
    if demand.is_binding:
        is_narrowed = bool(np.any(np.maximum(demand.last, demand.high) > 1))
        safe = Demand(float(np.max(demand.low) > 0), 1, is_fallback=is_narrowed)
        if node.op in _KEEPING_SIGN and np.isinf(demand.high).all():  # as in a hash before its Mod
            safe = _unbroadcast(demand, ()) & Demand(low=0)
        yield from ((value, safe) for value in node.operands if value.dtype.is_integer)


def _moved_back(node: Node, sources: Sequence[Value], demand: Demand) -> _Demands:
    """Runs the operator on the elements' numbers, to see where each of them goes."""
    is_free = not demand.is_binding and not any(map(np.ndim, demand.bounds))  # as most activations
    if is_free or node.is_ranged:
        yield from ((value, demand) for value in sources)
        return
    ends = np.cumsum([value.type.size for value in sources]) + 1  # 0 is for padding
    numbers = [
        np.arange(end - value.type.size, end).reshape(value.shape)
        for value, end in zip(sources, ends, strict=True)
    ]
    rest = () if node.op == "Pad" else node.inputs[len(sources) :]
    inputs = (*(Value.constant("", each) for each in numbers), *rest)
    output = Value("", TensorType(DType.INT64, node.output.shape))
    attrs = {name: value for name, value in node.attrs.items() if name != "value"}
    numbered = replace(node, inputs=inputs, outputs=(output,), attrs=attrs)
    (origins,) = fold(numbered, [value and value.data for value in inputs])
    gathered = []
    for merge, free, bound in zip(_MERGES, FREE.bounds, demand.bounds, strict=True):
        gathered.append(np.full(ends[-1], free))
        merge.at(gathered[-1], origins.ravel(), np.broadcast_to(bound, origins.shape).ravel())
    for value, own in zip(sources, numbers, strict=True):
        yield value, demand.with_bounds(bound[own] for bound in gathered)


def _clamped_back(node: Node, demand: Demand) -> _Demands:
    """A bound that the clamp enforces is none of its operand's, which should reach past it."""
    limits = [value and value.data for value in node.inputs]
    if node.op == "Clip":
        floors, ceilings = (
            [*limits[1:2], node.attrs.get("min")],
            [*limits[2:], node.attrs.get("max")],
        )
    else:
        floors, ceilings = (limits, []) if node.op == "Max" else ([], limits)
    low, high = demand.low, demand.high
    for floor in (each for each in floors if each is not None):
        low = np.where(floor >= low, -np.inf, low)
    for ceiling in (each for each in ceilings if each is not None):
        high = np.where(ceiling <= high, np.inf, high)
    past = Demand(low, high, demand.first - 1, demand.last + 1, demand.table)
    if not demand.is_mask:
        yield from ((value, past) for value in node.operands[: 1 if node.op == "Clip" else None])


def _arithmetic_back(node: Node, demand: Demand) -> _Demands:
    a, b = node.operands[0], node.operands[-1]
    if node.op == "Neg":
        yield a, _scaled(demand, -1.0)
    elif node.op == "Mod":  # several times round, and no negative remainders
        yield a, Demand(low=0, first=demand.first, last=4 * (demand.last + 1), table=demand.table)
    elif a.data is None and b.data is None:
        yield from _shared(node, demand)
    elif node.op == "Div" and a.data is not None:
        yield from _kept_small(node, demand)
    else:
        x, other = (a, b) if a.data is None else (b, a)
        constant = np.asarray(other.data, np.float64)
        if node.op == "Mul":
            yield x, _scaled(demand, np.where(constant == 0, np.nan, 1 / constant))
        elif node.op == "Div":
            spare = 1 - 0.5 / np.abs(constant) if x.dtype.is_integer else 0  # it truncates
            yield x, _scaled(demand.mapped(lambda n: n, lambda n: n + spare), constant)
        else:
            offset = constant if node.op == "Sub" and x is a else -constant
            moved = demand.mapped(lambda n: n + offset, lambda n: n + offset)
            moved = _scaled(moved, -1.0) if node.op == "Sub" and x is b else moved
            yield x, replace(moved, is_mask=demand.is_mask and bool((abs(constant) == 1).all()))


def _shared(node: Node, demand: Demand) -> _Demands:
    """Two operands that both vary share the room that their result has."""
    a, b = node.operands
    half = demand.mapped(lambda n: n / 2, lambda n: n / 2)
    if node.op == "Add":
        yield from ((a, half), (b, half))
    elif node.op == "Sub" and np.isfinite(demand.low).all():
        room = np.where(np.isfinite(demand.high), (demand.high - demand.low) // 2, _SMALL)
        yield b, _within(0, room)
        yield a, Demand(demand.low + room, demand.high, demand.low + room, demand.low + 2 * room)
    elif demand.is_mask and node.op == "Mul":
        yield from ((a, _MASK), (b, _MASK))
    else:
        yield from _kept_small(node, demand)


def _scaled(demand: Demand, factor: _Bound) -> Demand:
    turned = demand.high, demand.low, demand.last, demand.first
    low, high, first, last = (
        np.where(np.less(factor, 0), other, own) * factor
        for own, other in zip(demand.bounds, turned, strict=False)
    )
    return Demand(low, high, first, last, demand.table)


def _rounded(demand: Demand, value: Value) -> Demand:
    if not value.dtype.is_integer:
        return demand
    return replace(demand.mapped(np.ceil, np.floor), is_mask=demand.is_mask)


def _unbroadcast(demand: Demand, shape: tuple[int, ...]) -> Demand:
    """Merge the demands on all the copies that broadcasting made of an element."""
    bounds = []
    for merge, free, bound in zip(_MERGES, FREE.bounds, demand.bounds, strict=True):
        rank = np.ndim(bound)
        extents = ((1,) * rank + shape)[len(shape) :]
        axes = tuple(
            axis for axis in range(rank) if extents[axis] == 1 or sizes.is_ranged(extents[axis])
        )
        known = np.where(np.isnan(bound), free, bound)  # NaN comes of a factor of zero, or of NaN
        merged = merge.reduce(known, axes, keepdims=True, initial=free)
        bounds.append(np.reshape(merged, np.shape(merged)[max(0, rank - len(shape)) :]))
    return demand.with_bounds(bounds)
