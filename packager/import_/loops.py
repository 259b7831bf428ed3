"""A loop whose body is imported once, between a LoopStart and a Repeat."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from packager.errors import PackagerError
from packager.import_.branches import as_guard, rule_out
from packager.import_.call import OperatorCall, Tensors
from packager.import_.inputs import declared_shape
from packager.import_.refusals import BlockedError, sure_failure
from packager.import_.size_arithmetic import Unknown
from packager.import_.tensors import element_type
from packager.ir import sizes
from packager.ir.dtype import DType
from packager.ir.graph import LOOP_START, REPEAT, Value
from packager.topi.tensor import require

_MOST_ROWS = 1 << 16  # a higher trip count only says "until the condition fails"
_ONE_RANK = "export the model with one rank and type for each carried value"


class Trip(NamedTuple):
    going: Value
    results: Tensors  # the next state, then a row of each scan output


class _Axis(NamedTuple):
    """One whose extent the trips decide. Its tensor is stored at its bound."""

    result: int
    axis: int


class _WidenedError(Exception):
    """The body must be imported again, since an axis needs more room than it was given."""


def rolled(
    call: OperatorCall,
    initial: Tensors,
    limit: Value | None,
    going: Value,
    body: Callable[[Value, Tensors], Trip],
) -> Tensors:
    """The last state, and the scan outputs. `body` takes the trip's number and the state."""
    loop = _Loop(call, initial, limit, going, body, {}, set(), set())
    while True:
        try:
            with call.builder.trial():
                return loop.add()
        except _WidenedError:
            pass
        except BlockedError as blocked:
            return loop.without_trips(blocked)


def declared_rows(call: OperatorCall, blocked: BlockedError, first: int) -> Tensors:
    """Stand-ins for the scan outputs of a body that is sure to fail. Open axes are empty."""
    if not sure_failure(blocked.refused):
        raise blocked
    rows = []
    for info in call.attrs["body"].declared[first:]:
        try:
            dtype = element_type(info.type.tensor_type.elem_type, info.name)
        except PackagerError:
            raise blocked from None
        shape = [n if isinstance(n, int) else 0 for n in declared_shape(info) or ()]
        rows.append(call.fill(call.constant(0, dtype), shape))
    return tuple(rows)


def is_true(call: OperatorCall, condition: Value) -> bool:
    known = call.builder.evaluate(condition)
    return known is not None and bool(known.all())


@dataclass(frozen=True)
class _Loop:
    call: OperatorCall
    initial: Tensors
    limit: Value | None
    going: Value
    body: Callable[[Value, Tensors], Trip]
    bounds: dict[_Axis, int]
    flagged: set[_Axis]  # those that only --max-size bounds
    summed: set[_Axis]  # those whose bound is the most that all trips can add

    def add(self) -> Tensors:
        call, builder, count = self.call, self.call.builder, len(self.initial)
        starts = [
            *self.initial,
            *(self._extent(each, self.initial) for each in self.bounds),
            call.reshape(self.going, ()),
            call.constant(0, DType.INT64),
        ]
        shapes = tuple(self._stored(n, x.shape) if n < count else () for n, x in enumerate(starts))
        variables = call.emit_many(len(starts), LOOP_START, *starts, shapes=shapes)
        *extents, goes_on, counter = variables[count:]
        now = {
            each: self._of(each.result).measure(value, f"axis {each.axis}", bound)
            for (each, bound), value in zip(self.bounds.items(), extents, strict=True)
        }
        if self.limit:
            goes_on = call.emit(
                "And", goes_on, call.emit("Less", counter, call.reshape(self.limit, ()))
            )
        going = call.measure(goes_on, "the condition", 1)
        with builder.guarded(going, call.name), builder.counting(counter):
            state = tuple(self._filled(n, x, now) for n, x in enumerate(variables[:count]))
            trip = self.body(counter, state)
            self._check_fit(state, trip.results, now, going)
            following = call.emit("Add", counter, call.constant(1, DType.INT64))
            rows = trip.results[count:]
            room, is_exact = self._room(trip, following) if rows else (0, True)
            nexts = [
                *trip.results[:count],
                *(self._extent(each, trip.results) for each in self.bounds),
                call.reshape(trip.going, ()),
                following,
            ]
            for each, size in now.items():
                if each.result >= count:
                    self._require_alike(each, size, trip.results, counter)
        stacks = tuple((room, *self._stored(n, x.shape)) for n, x in enumerate(rows, count))
        attrs = {
            "variables": len(starts),
            "going": going,
            "within": builder.guards,
            "stacks": stacks,
            "checked": tuple(sorted({each.result for each in self.flagged})),
        }
        ends = call.emit_many(len(starts) + len(rows), REPEAT, *variables, *nexts, *rows, **attrs)
        results = [self._filled(n, x, now) for n, x in enumerate(ends[:count])]
        trips = room if is_exact else self._of(count).measure(ends[len(starts) - 1], "axis 0", room)
        for number, stack in enumerate(ends[len(starts) :], count):
            stack = stack if is_exact else self._of(number).front(stack, 0, trips)
            results.append(self._filled(number, stack, now, shift=1))
        return tuple(results)

    def without_trips(self, blocked: BlockedError) -> Tensors:
        """For a body that is sure to fail, which matters only if it has a first trip."""
        call = self.call
        rows = declared_rows(call, blocked, len(self.initial) + (call.op == "Loop"))
        starts = call.reshape(self.going, ())
        if self.limit:
            zero = call.constant(0, DType.INT64)
            starts = call.emit("And", starts, call.emit("Less", zero, call.reshape(self.limit, ())))
        if not sizes.is_ranged(guard := as_guard(call, starts)):
            raise blocked
        rule_out(call, guard, sure_failure(blocked.refused))
        return (*self.initial, *(call.fill(call.constant(0, x.dtype), (0, *x.shape)) for x in rows))

    def _of(self, result: int) -> OperatorCall:
        names = self.call.outputs[result : result + 1]
        return self.call.giving(next(filter(None, names), self.call.name))

    def _stored(self, result: int, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.bounds.get(_Axis(result, axis), n) for axis, n in enumerate(shape))

    def _filled(self, result: int, x: Value, now: dict[_Axis, int], shift: int = 0) -> Value:
        for each, size in now.items():
            if each.result == result:
                x = self._of(result).front(x, each.axis + shift, size)
        return x

    def _bounded(self, result: int, axis: int, number: Value) -> int:
        """Fails a run in which it is beyond --max-size."""
        return self._of(result).extents([*[1] * axis, Unknown(number)])[-1]

    def _extent(self, axis: _Axis, results: Tensors) -> Value:
        if axis.result >= len(results):  # of a row, before the first trip
            return self.call.sizes(0)
        size = self.call.sizes(results[axis.result].shape[axis.axis])
        return self.call.sizes(self._bounded(*axis, size)) if axis in self.flagged else size

    def _check_fit(
        self, state: Tensors, results: Tensors, now: dict[_Axis, int], going: int
    ) -> None:
        before = dict(self.bounds)
        first_inner = sizes.measured_in((going, *now.values()))[0].index
        for number, new in enumerate(results):
            old = state[number] if number < len(state) else None
            if old and (old.dtype, len(old.shape)) != (new.dtype, len(new.shape)):
                require(False, f"a trip makes {new.type} of {old.type}\n  {_ONE_RANK}")
            for axis, extent in enumerate(new.shape):
                each, most = _Axis(number, axis), max(sizes.upper(extent), 1)
                if each in self.flagged or most <= self.bounds.get(each, 0):
                    continue
                if each in self.bounds:  # it grows by what it was
                    if not self._has_room_to_grow(each, extent - now[each]):
                        before.clear()
                elif old and extent != old.shape[axis]:
                    self.bounds[each] = max(most, sizes.upper(old.shape[axis]))
                elif not old and any(n.index >= first_inner for n in sizes.measured_in(extent)):
                    self.bounds[each] = most
        if self.bounds != before:
            raise _WidenedError

    def _has_room_to_grow(self, each: _Axis, growth: int) -> bool:
        """If not, it gets a bound: from the trip count if it can, and else from --max-size."""
        measurements, tensor = self.call.builder.measurements, self._of(each.result).outputs[0]
        trips = self._most_trips()
        if each.result < len(self.initial) and trips is not None:
            first = self.initial[each.result].shape[each.axis]
            total = sizes.upper(first) + sizes.upper(trips) * sizes.upper(growth)
            if total <= self.bounds[each]:
                return True
            if each not in self.summed and total <= (
                measurements.flagged_bound(tensor) or _MOST_ROWS
            ):
                self.summed.add(each)
                self.bounds[each] = total
                return False
        self.flagged.add(each)
        self.bounds[each] = measurements.bound(tensor, each.axis)
        return False

    def _most_trips(self) -> int | None:
        if not self.limit or self.call.is_computed(self.limit):
            return None
        return sizes.maximum(self.call.number(self.limit, "trip count"), 0)

    def _room(self, trip: Trip, following: Value) -> tuple[int, bool]:
        """The rows of a scan output, and whether every run fills them all."""
        call = self.call
        if (most := self._most_trips()) is not None:
            is_exact = is_true(call, self.going) and is_true(call, trip.going)
            if is_exact or sizes.upper(most) <= _MOST_ROWS:
                return most, is_exact
        return sizes.upper(self._bounded(len(self.initial), 0, following)), False

    def _require_alike(self, axis: _Axis, last: int, results: Tensors, counter: Value) -> None:
        call = self._of(axis.result)
        is_later = call.emit("Greater", counter, call.constant(0, DType.INT64))
        change = results[axis.result].shape[axis.axis] - last
        change *= call.measure(is_later, "whether an earlier trip gave a row", 1)
        require(sizes.equal(change, 0), "its scan outputs differ in shape from trip to trip")
