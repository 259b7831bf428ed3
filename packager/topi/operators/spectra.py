"""Fourier transforms and the mel scale."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.ir.graph import TensorType
from packager.ir.limits import TRANSFORM
from packager.kernel import expr as e
from packager.kernel.access import guard, reduce
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr
from packager.kernel.maths import mathlib, trigonometry
from packager.kernel.memory import View
from packager.topi.arguments import fixed, numbered_type, require_all, sole_element, sole_number
from packager.topi.registry import Kind, Trait, operator
from packager.topi.routine import Box, Write, assign, fill, tasks
from packager.topi.tensor import (
    LONGEST_TABLE,
    Position,
    Routine,
    Tensor,
    compute,
    from_view,
    require,
    require_equal,
    table,
)

_RUN = 16  # lines that are transformed together, as the lanes of vectors
_MAX_VECTORISED_SAMPLES = 1 << 16  # samples
_FINE_ROOTS = 1 << 11


def _radices(length: int) -> list[int]:
    """Prime factors, with pairs of twos as fours. A measured length counts as a prime."""
    if sizes.is_ranged(length):
        return [length]
    factors = []
    for factor in (4, *range(2, math.isqrt(length) + 1)):
        while length % factor == 0:
            factors.append(factor)
            length //= factor
    return factors + [length] * (length > 1)


def _tabled_roots(steps: np.ndarray, length: int, inverse: bool) -> Tensor:
    turns = steps / length
    roots = np.stack([np.cos(2 * np.pi * turns), np.sin(2 * np.pi * turns)])
    roots = np.where(turns * 4 % 1 == 0, np.rint(roots), roots)
    return table(roots * [[1], [1 if inverse else -1]])


def _roots(length: int, inverse: bool) -> Tensor:
    """The real and imaginary parts of the roots of unity, exact on the axes."""
    if length <= LONGEST_TABLE:
        return _tabled_roots(np.arange(length), length, inverse)
    # Each is the product of two from short tables. Those on the axes are in the coarse one.
    span = length // math.gcd(length, 4)
    firsts = np.arange(0, length, span)[:, None] + np.arange(0, span, _FINE_ROOTS)
    coarse = _tabled_roots(firsts.ravel(), length, inverse)
    fine = _tabled_roots(np.arange(_FINE_ROOTS), length, inverse)

    def element(part: Expr, turn: Expr) -> Expr:
        c, f = (
            turn // span * firsts.shape[1] + turn % span // _FINE_ROOTS,
            turn % span % _FINE_ROOTS,
        )
        crossed = coarse[1 - part, c] * fine[1, f]
        return e.fma(coarse[part, c], fine[0, f], e.select(part > 0, crossed, -crossed))

    return compute((2, length), DType.FLOAT64, element)


def _computed_roots(k: Kernel, length: int, inverse: bool) -> Tensor:
    """As `_roots`, for a measured length."""

    def element(part: Expr, turn: Expr) -> Expr:
        angle = e.cast(turn, DType.FLOAT64) / length * (math.tau if inverse else -math.tau)
        value = e.select(part > 0, trigonometry.sin(angle), trigonometry.cos(angle))
        return e.select(e.equal(turn * 4 % length, 0), e.unary("round", value), value)

    roots = k.scratch([2, length], DType.FLOAT64)
    fill(k, roots, element)
    return from_view(roots)


def _length(size: int) -> int:
    """A range is refused, since a list of sizes in its place gets fast transforms."""
    return size if sizes.measured_in(size) else fixed(size)


@dataclass(frozen=True)
class _Fft:
    """Stockham's FFT for any length, in double precision.

    A stage's cost grows with its radix, so a length that is a large prime takes quadratic time.
    """

    result: TensorType  # its last axis holds the real part, and perhaps the imaginary one
    along: int
    length: int
    sample: Callable[[Position, Expr], Expr]  # given a position in a signal, and which part
    inverse: bool = False

    @property
    def _lines(self) -> tuple[int, ...]:
        shape = self.result.shape
        return (*shape[: self.along], *shape[self.along + 1 : -1])

    def routine(self) -> Routine:
        TRANSFORM.check(self.length, "its length is {}")
        return Routine((self.result,), self._write)

    def _write(self, k: Kernel, outputs: Sequence[View]) -> None:
        lines = math.prod(self._lines)
        work = 8 * lines * self.length * sum(_radices(self.length))
        tabled = None if sizes.is_ranged(self.length) else _roots(self.length, self.inverse)
        run = _RUN if sizes.upper(self.length) * _RUN <= _MAX_VECTORISED_SAMPLES else 1
        for box in tasks(k, [lines], work, run=run):
            roots = tabled or _computed_roots(k, self.length, self.inverse)
            self._write_lines(k, outputs[0], box, roots)

    def _write_lines(self, k: Kernel, output: View, box: Box, roots: Tensor) -> None:
        (width,) = box.shape

        def at(line: Expr, step: Expr) -> Position:
            position = e.unravel(box.origin[0] + line, self._lines)
            return (*position[: self.along], step, *position[self.along :])

        current, spare = (k.scratch([2, self.length, width], DType.FLOAT64) for _ in range(2))
        fill(k, current, lambda part, step, line: self.sample(at(line, step), part))
        done = 1
        for radix in _radices(self.length):
            self._stage(k, current, spare, done, radix, roots)
            current, spare, done = spare, current, done * radix
        spectrum, divisor = from_view(current), self.length if self.inverse else 1

        def entry(line: Expr, step: Expr, part: Expr) -> Write:
            return Write((*at(line, step), part), spectrum[part, step, line] / divisor)

        assign(k, output, [width, output.shape[self.along], output.shape[-1]], entry)

    def _stage(
        self, k: Kernel, source: View, result: View, done: int, radix: int, roots: Tensor
    ) -> None:
        """Join each `radix` transforms of length `done` into one."""
        length = done * radix
        rest = self.length // length
        row = rest * source.shape[-1]
        x = from_view(View.dense(source.buffer, [2, done, radix, row]))

        def element(part: int, frequency: Expr, i: Expr) -> Expr:
            def term(n: Expr) -> Expr:
                turn = frequency * n % length * rest
                same, other = (x[p, frequency % done, n, i] for p in (part, 1 - part))
                return e.fma(same, roots[0, turn], other * (roots[1, turn] * (2 * part - 1)))

            return reduce("sum", [radix], term)

        joined = View.dense(result.buffer, [2, length, row])
        assign(k, joined, [length, row], lambda *i: Write((0, *i), element(0, *i)))
        assign(k, joined, [length, row], lambda *i: Write((1, *i), element(1, *i)))


def _require_signal(x: Tensor) -> None:
    require(
        x.dtype.is_float and x.rank >= 2 and fixed(x.shape[-1]) in (1, 2),
        f"the input {x.type} does not end in an axis of real, or real and imaginary parts",
    )


@operator("DFT", kind=Kind.OPAQUE, traits=Trait.QUADRATIC)
def dft(
    x: Tensor,
    *,
    dft_length: int | Sequence[int] | None = None,
    axis: int | Sequence[int] | None = None,
    inverse: int = 0,
    onesided: int = 0,
    opset: int,
) -> Routine:
    _require_signal(x)
    along = x.axis((-2 if opset >= 20 else 1) if axis is None else sole_number(axis, "axis"))
    require(along < x.rank - 1, "its axis is the one of real and imaginary parts")
    is_to_real, extent, parts = bool(inverse and onesided), x.shape[along], x.shape[-1]
    require(
        not onesided or parts == 1 + is_to_real,
        "a one-sided transform takes a real signal, and its inverse a complex one",
    )
    usual = 2 * (extent - 1) if is_to_real else extent
    length = _length(usual if dft_length is None else sole_number(dft_length, "dft_length"))
    require(length > 0, f"its length is {length}")

    def sample(position: Position, part: Expr) -> Expr:
        step = position[along]
        source = e.minimum(step, length - step) if is_to_real else step
        given = x[*position[:along], source, *position[along + 1 :], part]
        value = guard((source < extent) & (part < parts), given, 0)
        # The half that a one-sided spectrum leaves out is the conjugate of the other.
        return e.select((source < step) & (part > 0), -value, value)

    shape = [*x.shape[:-1], 1 if is_to_real else 2]
    shape[along] = length // 2 + 1 if onesided and not inverse else length
    result = TensorType(x.dtype, tuple(shape))
    return _Fft(result, along, length, sample, bool(inverse)).routine()


@operator("STFT", kind=Kind.OPAQUE, traits=Trait.QUADRATIC)
def stft(
    signal: Tensor,
    window: Tensor | None = None,
    *,
    frame_step: int | Sequence[int],
    frame_length: int | Sequence[int] | None = None,
    onesided: int = 1,
) -> Routine:
    require(signal.rank in (2, 3), f"the input {signal.type} is no batch of signals")
    x = signal
    if signal.rank == 2:  # real, as PyTorch exports it
        x = compute((*signal.shape, 1), signal.dtype, lambda *i: signal[i[:2]])
    _require_signal(x)
    batch, samples, parts = x.shape
    usual = samples if window is None else window.size
    length = _length(usual if frame_length is None else sole_number(frame_length, "frame_length"))
    hop = sole_number(frame_step, "frame_step")
    if window is not None:
        require_equal(window.shape, (length,), f"its window is not {length} long")
    misfit = f"frames of {length} every {hop} do not fit {x.type}"
    require_all((hop > 0, length > 0, length <= samples), misfit)

    def sample(position: Position, part: Expr) -> Expr:
        n, frame, step = position
        value = e.cast(guard(part < parts, x[n, frame * hop + step, part], 0), DType.FLOAT64)
        return value if window is None else value * e.cast(window[step], DType.FLOAT64)

    shape = (batch, (samples - length) // hop + 1, length // 2 + 1 if onesided else length, 2)
    return _Fft(TensorType(x.dtype, shape), 2, length, sample).routine()


@operator("MelWeightMatrix", kind=Kind.STENCIL)
def mel_weight_matrix(
    sample_rate: Tensor,
    lower_edge_hertz: Tensor,
    upper_edge_hertz: Tensor,
    *,
    num_mel_bins: int | Sequence[int],
    dft_length: int | Sequence[int],
    output_datatype: int = 1,
) -> Tensor:
    bands, length = sole_number(num_mel_bins, "num_mel_bins"), sole_number(dft_length, "dft_length")
    rate, lower, upper = (
        e.cast(sole_element(x, "frequency"), DType.FLOAT64)
        for x in (sample_rate, lower_edge_hertz, upper_edge_hertz)
    )
    growth = mathlib.log((upper + 700) / (lower + 700)) / (bands + 2)

    def edge(number: Expr) -> Expr:
        """The frequency bin of one of the points that are evenly spaced in mels."""
        hertz = (lower + 700) * mathlib.exp(growth * e.cast(number, DType.FLOAT64)) - 700
        return e.unary("floor", e.select(number > 0, hertz, lower) * (length + 1) / rate)

    def element(frequency: Expr, band: Expr) -> Expr:
        at = e.cast(frequency, DType.FLOAT64)
        low, peak, high = (edge(band + n) for n in range(3))
        slope = e.select(at < peak, (at - low) / (peak - low), (high - at) / (high - peak))
        return e.select(e.equal(at, peak), 1, e.select((at > low) & (at < high), slope, 0))

    return compute((length // 2 + 1, bands), numbered_type(output_datatype), element)
