"""LSTM, GRU and RNN. Each sequence of the batch, in each direction, is a task."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Required, TypeAlias, TypedDict, Unpack

from packager.ir.graph import TensorType
from packager.kernel import expr as e
from packager.kernel.access import guard, reduce
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr
from packager.kernel.memory import View
from packager.topi.arguments import checked_length
from packager.topi.registry import Kind, Trait, define_tensor, operator
from packager.topi.routine import Write, assign, fill, read
from packager.topi.tensor import (
    Check,
    Position,
    Routine,
    Tensor,
    compute,
    from_view,
    require,
    require_equal,
    require_one_of,
)

_Activation: TypeAlias = Callable[[Expr], Expr]

# The coefficients that each activation takes, with their defaults.
_COEFFICIENTS: Mapping[str, Mapping[str, float]] = {
    **{name: {} for name in ("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus")},
    "Affine": {"alpha": 1.0, "beta": 0.0},
    "ScaledTanh": {"alpha": 1.0, "beta": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "ThresholdedRelu": {"alpha": 1.0},
    "Elu": {"alpha": 1.0},
}
_BACKWARDS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


def _activation(name: str, attrs: Mapping[str, Any]) -> _Activation:
    if name == "Affine":
        return lambda x: e.fma(x, attrs["alpha"], attrs["beta"])
    if name == "ScaledTanh":
        return lambda x: (
            _activation("Tanh", {})(x * attrs["beta"]) * e.const(attrs["alpha"], x.dtype)
        )
    return lambda x: define_tensor(name, [compute((), x.dtype, lambda: x)], attrs)[()]


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[_Activation]:
    """Only an activation that takes a coefficient uses one up."""
    spellings = {name.lower(): name for name in _COEFFICIENTS}
    given = {"alpha": iter(alphas), "beta": iter(betas)}
    functions = []
    for written in names:
        name = spellings.get(written.lower(), written)
        require_one_of("activation", name, _COEFFICIENTS)
        attrs = {key: next(given[key], usual) for key, usual in _COEFFICIENTS[name].items()}
        functions.append(_activation(name, attrs))
    return functions


class _LayerAttributes(TypedDict, total=False):
    """The keywords that go to `_RecurrentLayer` as they are."""

    check: Required[Check]
    hidden_size: int
    direction: str
    layout: int
    clip: float


@dataclass(frozen=True)
class _RecurrentLayer:
    """What the three operators share."""

    x: Tensor
    w: Tensor | None  # None where `x` is already multiplied by it, for every direction
    r: Tensor
    b: Tensor | None
    sequence_lens: Tensor | None
    initial: Sequence[Tensor | None]  # of each state, the hidden one first
    gates: int
    check: Check
    hidden_size: int | None = None
    direction: str = "forward"
    layout: int = 0
    clip: float | None = None

    def ordered(self, leading: Sequence[Any], batch: Any, last: Any) -> tuple[Any, ...]:
        """A shape or a position, with the batch where the layout has it."""
        return (batch, *leading, last) if self.layout else (*leading, batch, last)

    def types(self) -> tuple[TensorType, ...]:
        x, r = self.x, self.r
        require_one_of("direction", self.direction, _BACKWARDS)
        require_one_of("layout", self.layout, (0, 1))
        require(x.rank == r.rank == 3, f"its X and R are {x.type} and {r.type}, not of rank 3")
        require(self.clip is None or self.clip >= 0, "its clip must not be negative")
        directions, size = len(_BACKWARDS[self.direction]), self.hidden_size or r.shape[2]
        steps, batch, rows = x.shape[self.layout], x.shape[1 - self.layout], self.gates * size
        state = self.ordered([directions], batch, size)
        for name, tensor, shape in (
            ("X", None if self.w else x, (*x.shape[:2], directions * rows)),
            ("W", self.w, (directions, rows, x.shape[2])),
            ("R", r, (directions, rows, size)),
            ("B", self.b, (directions, 2 * rows)),
            *(("initial state", tensor, state) for tensor in self.initial),
        ):
            _require_type(name, tensor, TensorType(x.dtype, shape))
        if self.sequence_lens is not None:
            require_equal(
                self.sequence_lens.shape, [batch], "it needs one length for each sequence"
            )
        shapes = [self.ordered([steps, directions], batch, size), *[state] * len(self.initial)]
        return tuple(TensorType(x.dtype, shape) for shape in shapes)

    def routine(
        self, cell: Callable[[_TimeStep], None], activations: Sequence[_Activation], each: int
    ) -> Routine:
        """`cell` advances the states by one step, with `each` activations of its own."""
        types = self.types()
        directions = len(_BACKWARDS[self.direction])
        require(len(activations) >= directions * each, f"it needs {directions * each} activations")

        def write(k: Kernel, outputs: Sequence[View]) -> None:
            task, sequence = k.parallel(directions, self.x.shape[1 - self.layout])
            size, dtype = self.r.shape[2], self.x.dtype.arithmetic
            states = [k.scratch([size], dtype) for _ in self.initial]
            for direction_index in range(directions):
                with k.when(e.equal(task, direction_index)):
                    own = activations[direction_index * each : (direction_index + 1) * each]
                    _SequencePass(k, self, direction_index, sequence, states, own).write(
                        cell, outputs
                    )

        return Routine(types, write)


def _require_type(name: str, tensor: Tensor | None, wanted: TensorType) -> None:
    if tensor is not None:
        misfit = f"its {name} is {tensor.type}, not {wanted}"
        require(tensor.dtype is wanted.dtype, misfit)
        require_equal(tensor.shape, wanted.shape, misfit)


@dataclass(frozen=True)
class _SequencePass:
    """One sequence in one direction."""

    k: Kernel
    layer: _RecurrentLayer
    direction_index: int
    sequence: Expr
    states: Sequence[View]
    activations: Sequence[_Activation]

    def write(self, cell: Callable[[_TimeStep], None], outputs: Sequence[View]) -> None:
        k, layer, states = self.k, self.layer, self.states
        steps, length = layer.x.shape[layer.layout], self._length()
        hidden = from_view(states[0])
        for state, initial in zip(states, layer.initial, strict=True):
            self._start(state, initial)
        with k.loop(length) as step:
            time = length - 1 - step if _BACKWARDS[layer.direction][self.direction_index] else step
            cell(_TimeStep(self, time))
            self._store(outputs[0], [time], hidden.__getitem__)
        with k.loop(steps, length) as time:
            self._store(outputs[0], [time], lambda _: e.index(0))
        for output, state in zip(outputs[1:], states, strict=False):
            self._finish(output, from_view(state), length)

    def _length(self) -> Expr:
        layer = self.layer
        steps = layer.x.shape[layer.layout]
        if layer.sequence_lens is None:
            return e.index(steps)
        is_valid, length = checked_length(layer.sequence_lens[self.sequence], steps, layer.check)
        return read(self.k, e.clamp(guard(is_valid, length, 0), 0, steps))

    def _at(self, time: Sequence[Expr], unit: Expr) -> Position:
        return self.layer.ordered([*time, self.direction_index], self.sequence, unit)

    def _start(self, state: View, initial: Tensor | None) -> None:
        fill(self.k, state, lambda unit: initial[self._at((), unit)] if initial else e.index(0))

    def _finish(self, output: View, state: Tensor, length: Expr) -> None:
        """An empty sequence ends in zeros, as in onnxruntime."""
        self._store(output, (), lambda unit: e.select(length > 0, state[unit], 0))

    def _store(self, output: View, time: Sequence[Expr], element: Callable[[Expr], Expr]) -> None:
        assign(self.k, output, output.shape[-1:], lambda i: Write(self._at(time, i), element(i)))


@dataclass(frozen=True)
class _TimeStep:
    run: _SequencePass
    time: Expr

    @property
    def states(self) -> list[Tensor]:
        return list(map(from_view, self.run.states))

    def vector(self, element: Callable[..., Expr], *gates: int) -> Tensor:
        """Compute and keep a value for each hidden unit, of so many gates if that is given."""
        k, state = self.run.k, self.run.states[0]
        view = k.scratch([*gates, *state.shape], state.buffer.dtype)
        fill(k, view, element)
        return from_view(view)

    def update(self, state: int, element: Callable[[Expr], Expr]) -> None:
        fill(self.run.k, self.run.states[state], element)

    def activate(self, number: int, x: Expr) -> Expr:
        clip = self.run.layer.clip
        return self.run.activations[number](x if clip is None else e.clamp(x, -clip, clip))

    def from_input(self, gate: e.Index, unit: Expr) -> Expr:
        """X times W, with its bias."""
        run, x, w = self.run, self.run.layer.x, self.run.layer.w
        _, rows, size = run.layer.r.shape
        row = gate * size + unit

        def given(i: Expr) -> Expr:
            return x[run.layer.ordered([self.time], run.sequence, i)]

        if w is None:
            return self._biased(given(run.direction_index * rows + row), row)
        return self._biased(
            reduce("sum", w.shape[2:], lambda i: given(i) * w[run.direction_index, row, i]), row
        )

    def from_state(self, state: Tensor, gate: e.Index, unit: Expr) -> Expr:
        """A state times R, with its bias."""
        r, direction_index = self.run.layer.r, self.run.direction_index
        row = gate * r.shape[2] + unit
        total = reduce("sum", r.shape[2:], lambda i: state[i] * r[direction_index, row, i])
        return self._biased(total, r.shape[1] + row)

    def sums(self, gates: int) -> Tensor:
        """What the first gates are given before their activation, as [gate, unit]."""
        hidden = self.states[0]
        return self.vector(lambda *i: self.from_input(*i) + self.from_state(hidden, *i), gates)

    def _biased(self, total: Expr, position: Expr) -> Expr:
        b = self.run.layer.b
        return total if b is None else total + b[self.run.direction_index, position]


@operator("RNN", kind=Kind.OPAQUE, traits=Trait.QUADRATIC)
def rnn(
    x: Tensor,
    w: Tensor | None,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    activations: Sequence[str] = ("Tanh",) * 2,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    **settings: Unpack[_LayerAttributes],
) -> Routine:
    def cell(step: _TimeStep) -> None:
        sums = step.sums(1)
        step.update(0, lambda unit: step.activate(0, sums[0, unit]))

    layer = _RecurrentLayer(x, w, r, b, sequence_lens, [initial_h], 1, **settings)
    return layer.routine(cell, _activations(activations, activation_alpha, activation_beta), 1)


@operator("GRU", kind=Kind.OPAQUE, traits=Trait.QUADRATIC)
def gru(
    x: Tensor,
    w: Tensor | None,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    activations: Sequence[str] = ("Sigmoid", "Tanh") * 2,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    linear_before_reset: int = 0,
    **settings: Unpack[_LayerAttributes],
) -> Routine:
    def cell(step: _TimeStep) -> None:
        (hidden,), sums = step.states, step.sums(2)
        gates = step.vector(lambda *i: step.activate(0, sums[i]), 2)  # update and reset
        source = hidden if linear_before_reset else step.vector(lambda i: gates[1, i] * hidden[i])

        def proposal_sum(unit: Expr) -> Expr:
            recalled = step.from_state(source, 2, unit)
            reset = gates[1, unit] * recalled if linear_before_reset else recalled
            return step.from_input(2, unit) + reset

        proposed = step.vector(proposal_sum)
        step.update(
            0, lambda i: (1 - gates[0, i]) * step.activate(1, proposed[i]) + gates[0, i] * hidden[i]
        )

    layer = _RecurrentLayer(x, w, r, b, sequence_lens, [initial_h], 3, **settings)
    return layer.routine(cell, _activations(activations, activation_alpha, activation_beta), 2)


@operator("LSTM", kind=Kind.OPAQUE, traits=Trait.QUADRATIC)
def lstm(
    x: Tensor,
    w: Tensor | None,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activations: Sequence[str] = ("Sigmoid", "Tanh", "Tanh") * 2,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    input_forget: int = 0,
    **settings: Unpack[_LayerAttributes],
) -> Routine:
    def cell(step: _TimeStep) -> None:
        cell_state, sums = step.states[1], step.sums(4)

        def gate(number: int, unit: Expr) -> Expr:
            """Input, output or forget."""
            total = sums[number, unit]
            if peepholes is not None:
                total += (
                    peepholes[step.run.direction_index, number * cell_state.size + unit]
                    * cell_state[unit]
                )
            return step.activate(0, total)

        def remembered(unit: Expr) -> Expr:
            kept = 1 - gate(0, unit) if input_forget else gate(2, unit)
            return kept * cell_state[unit] + gate(0, unit) * step.activate(1, sums[3, unit])

        step.update(1, remembered)
        # The cell state itself is not clipped, as in onnxruntime.
        step.update(0, lambda unit: gate(1, unit) * step.run.activations[2](cell_state[unit]))

    layer = _RecurrentLayer(x, w, r, b, sequence_lens, [initial_h, initial_c], 4, **settings)
    routine = layer.routine(cell, _activations(activations, activation_alpha, activation_beta), 3)
    _require_type("P", peepholes, TensorType(x.dtype, (r.shape[0], 3 * r.shape[2])))
    return routine
