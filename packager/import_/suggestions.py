"""Suggests sizes for a model's open dimensions, by importing it with guesses.

An import narrows each range to what the operators take, so the first guess usually settles all.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from packager.errors import PackagerError
from packager.import_.inputs import Bindings
from packager.import_.open_axes import Axis, OpenAxes, Span, Spans, key_of
from packager.import_.refusals import Cause, NeedsFixedSize, OpenShape, Unsupported
from packager.ir import sizes
from packager.ir.graph import Graph
from packager.ir.sizes import Condition, Dimension
from packager.support.notices import silenced

Importer: TypeAlias = Callable[[Bindings], tuple[Graph, Sequence[Cause]]]

_BATCH, _CHANNELS, _SIDE = Span(1, 8), Span(1, 4), Span(32, 1024)
_LENGTH, _PAST, _SOUND = Span(1, 512), Span(0, 512), Span(1, 160_000)
_BY_WORD = {
    "batch": _BATCH,
    **dict.fromkeys(("past", "cache"), _PAST),
    "channel": _CHANNELS,
    **dict.fromkeys(("height", "width"), _SIDE),
    **dict.fromkeys(("seq", "len", "token", "time", "frame"), _LENGTH),
}
_ONE_SIZE = {_BATCH: 1, _CHANNELS: 3, _SIDE: 224, _LENGTH: 128, _PAST: 128, _SOUND: 16_000}
# With a state, as for a chat: one sequence, and room for several turns.
_WITH_STATE = {_BATCH: Span(1, 1), _PAST: Span(0, 2048)}
_ONE_SIZE |= {wider: _ONE_SIZE[usual] for usual, wider in _WITH_STATE.items()}
_OTHER_SIZES = (32, 8, 1)
_WIDE, _WIDEST, _NARROW = 1 << 12, 1 << 16, 64
_MOST_ELEMENTS = 1 << 31  # of an input in a guess, which keeps it within the limit on inputs
_MOST_BYTES = 1 << 30  # of a tensor at the top of the ranges, which leaves the arena room
_MOST_IMPORTS = 16


@dataclass(frozen=True)
class Suggestion:
    spans: Spans
    flags: str
    causes: Sequence[Cause] | None  # of refusal with those flags; None if sizes may be to blame


@dataclass(frozen=True)
class _Trial:
    spans: Spans  # as the import narrowed them
    faults: float = math.inf  # how many causes of refusal came with these sizes
    graph: Graph | None = None
    causes: Sequence[Cause] = ()
    unranged: Collection[Dimension] = ()


def suggest_sizes(axes: OpenAxes, importer: Importer, known: Collection[Cause]) -> Suggestion:
    """`known` are the causes of refusal that no size changes."""
    search = _Search(axes, importer, known)
    with silenced():
        best = search.run()
    spans = search.trimmed(best)
    return Suggestion(spans, axes.flags(spans), None if best.faults else best.causes)


def _usual_span(axis: Axis, axes: OpenAxes) -> Span:
    """By what its name or its place suggests."""
    name, shape = axis.name.lower(), axes.shapes[axis.input] or ()
    input_ = axis.input.lower()
    if span := next((span for word, span in _BY_WORD.items() if word in name), None):
        return span
    if axis.number == 0 and len(shape) > 1:
        return _BATCH
    if "past" in input_ or "cache" in input_:
        return _PAST
    if "sample" in name or "audio" in input_ or "wav" in input_:
        return _SOUND
    if len(shape) < 4:
        return _LENGTH
    has_channels_last = isinstance(shape[-1], int) and shape[-1] <= _CHANNELS.high
    return _CHANNELS if axis.number == 1 and not has_channels_last else _SIDE


class _Search:
    def __init__(self, axes: OpenAxes, importer: Importer, known: Collection[Cause]) -> None:
        self._axes, self._importer, self._known = axes, importer, known
        self._usual = {key: _usual_span(axis, axes) for key, axis in axes.axes.items()}
        if axes.bindings.state:
            self._usual = {key: _WITH_STATE.get(span, span) for key, span in self._usual.items()}
        self._tried: list[Spans] = []
        # Those that must have one size, as a constant's do.
        self._fixed = {
            key_of(name, number, size): 1
            for name in axes.bindings.const
            for number, size in enumerate(axes.shapes.get(name) or ())
            if isinstance(size, str)
        }

    def run(self) -> _Trial:
        best = _Trial(self._usual | self._pinned())
        for guess in self._ranged_guesses():
            trial = self._try_fixing(guess)
            if trial.faults < best.faults or not trial.faults:
                best = trial
            if not trial.faults and not self._is_cramped(trial):
                break
        return self._with_fixed_sizes(best) if best.faults else best

    def _pinned(self) -> dict[str, Span]:
        return {key: Span(size, size) for key, size in self._fixed.items() if key in self._usual}

    def _ranged_guesses(self) -> Iterator[Spans]:
        usual = self._usual
        yield usual
        for top in (_WIDE, _WIDEST, _NARROW):
            yield {
                key: span if span == _BATCH and top != _WIDEST else Span(min(span.low, 1), top)
                for key, span in usual.items()
            }

    def _is_cramped(self, trial: _Trial) -> bool:
        """Whether a least size leaves little of a guess, as 400 samples of sound do of 1..512."""
        return any(
            low < high == self._usual[key].high < 2 * low
            for key, (low, high) in trial.spans.items()
        )

    def _try_fixing(self, guess: Spans) -> _Trial:
        """Gives one size to each dimension that turns out to need it."""
        while (trial := self._try(self._within_limit({**guess, **self._pinned()}))).unranged:
            needy = {each.name: each for each in trial.unranged if each.name in self._usual}
            if needy.keys() <= self._fixed.keys():
                break
            for key, dimension in needy.items():
                self._fixed[key] = _at_most(dimension, _ONE_SIZE[self._usual[key]])
        return trial

    def _with_fixed_sizes(self, best: _Trial) -> _Trial:
        """Tries other sizes for those that need one, and then one size for every dimension."""
        settled = {k for k, span in best.spans.items() if span.low == span.high} - {*self._fixed}
        for keys in ({*self._fixed}, self._usual.keys() - settled):
            for size in (None, *_OTHER_SIZES) if keys else ():
                guess = dict(best.spans)
                for key in keys & guess.keys():
                    usual = _ONE_SIZE[self._usual[key]]
                    guess[key] = Span(*[min(usual, size or usual)] * 2)
                if not (trial := self._try(guess)).faults:
                    return self._reopened(trial, keys - self._fixed.keys())
        return best

    def _reopened(self, trial: _Trial, keys: Collection[str]) -> _Trial:
        for key in filter(keys.__contains__, self._usual):
            if not (wider := self._try({**trial.spans, key: self._usual[key]})).faults:
                trial = wider
        return trial

    def _within_limit(self, guess: Spans) -> Spans:
        spans = dict(guess)
        for name, shape in self._axes.shapes.items():
            keys = [key_of(name, n, s) for n, s in enumerate(shape or ()) if isinstance(s, str)]
            keys = [key for key in keys if key in spans]
            rest = math.prod(sizes.upper(s) for s in shape or () if not isinstance(s, str))
            while rest * math.prod(spans[key].high for key in keys) > _MOST_ELEMENTS:
                if not (wide := [key for key in keys if spans[key].low < spans[key].high]):
                    break
                low, high = spans[key := max(wide, key=lambda key: spans[key].high)]
                spans[key] = Span(low, max(low, high // 2))
        return spans

    def _try(self, guess: Spans) -> _Trial:
        if guess in self._tried or len(self._tried) >= _MOST_IMPORTS:
            return _Trial(guess)
        self._tried.append(guess)
        try:
            graph, causes = self._importer(self._axes.bind(guess))
        except PackagerError:
            return _Trial(guess)
        faults = [cause for cause in causes if not self._is_known(cause)]
        shapes, spans = {value.name: value.shape for value in graph.inputs}, dict(guess)
        for key, axis in self._axes.axes.items():
            if axis.input in shapes:
                size = shapes[axis.input][axis.number]
                spans[key] = Span(sizes.lower(size), sizes.upper(size))
        unranged = [d for c in faults if isinstance(c, NeedsFixedSize) for d in c.dimensions]
        # A failed one's graph would only keep its weights in memory.
        return _Trial(spans, len(faults), None if faults else graph, causes, unranged)

    def _is_known(self, cause: Cause) -> bool:
        if isinstance(cause, Unsupported):  # the tensors that it lists depend on the sizes
            return any(isinstance(k, Unsupported) and k.node == cause.node for k in self._known)
        return isinstance(cause, OpenShape) or cause in self._known

    def trimmed(self, trial: _Trial) -> Spans:
        """Cuts wide guesses to usual sizes, then until the largest sizes are fit to run."""
        if (graph := trial.graph) is None:
            return trial.spans
        spans, ours = dict(trial.spans), [d for d in graph.dimensions if d.name in trial.spans]
        top = {each.index: each.high for each in (*graph.dimensions, *graph.measured)}
        for each in ours:
            usual = self._usual[each.name].high
            top[each.index] = _at_most(each, usual if 2 * each.low <= usual else 64 * each.low)
        nbytes = {value.type.nbytes for value in graph.values()}
        needs = [each.condition for each in graph.requirements if not each.checked_after]
        for need in (*needs, *(Condition(_MOST_BYTES - n) for n in nbytes if sizes.is_ranged(n))):
            top = _lowered(top, need, [d for d in sizes.dimensions_in(need.gap) if d in ours])
        return spans | {each.name: Span(each.low, top[each.index]) for each in ours}


def _lowered(
    top: dict[int, int], need: Condition, dimensions: Sequence[Dimension]
) -> dict[int, int]:
    """Halves the widest range until the need holds. If it never does, runs will check it."""
    lowered = dict(top)
    while not need.holds(lowered):
        if not (wide := [each for each in dimensions if lowered[each.index] > each.low]):
            return top
        widest = max(wide, key=lambda each: lowered[each.index])
        lowered[widest.index] = _at_most(widest, lowered[widest.index] // 2)
    return lowered


def _at_most(dimension: Dimension, size: int) -> int:
    """The largest that the model takes, or else its least."""
    size = min(max(size, dimension.low), dimension.high)
    allowed = dimension.allowed
    return size if allowed is None else int(allowed[allowed <= size][-1])
