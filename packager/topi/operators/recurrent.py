"""LSTM, GRU and RNN. A block of the batch's sequences, in one direction, is a task."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Required, TypeAlias, TypedDict, Unpack

from packager.ir.graph import TensorType
from packager.kernel import expr as e
from packager.kernel.access import guard, reduce
from packager.kernel.builder import Kernel
from packager.kernel.expr import Expr
from packager.kernel.memory import View
from packager.topi.arguments import checked_length
from packager.topi.registry import Kind, Trait, define_tensor, operator
from packager.topi.routine import Write, assign, read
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
_Cell: TypeAlias = Callable[["SequenceBlock"], None]  # advances the states by one step
# Fills a block's `products` for some gates, from a state of each of its sequences.
_Multiply: TypeAlias = Callable[["SequenceBlock", View, range], None]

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

    @property
    def steps(self) -> int:
        return self.x.shape[self.layout]

    @property
    def batch(self) -> int:
        return self.x.shape[1 - self.layout]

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
        steps, batch, rows = self.steps, self.batch, self.gates * size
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

    def routine(self, cell: _Cell, activations: Sequence[_Activation], each: int) -> Recurrence:
        """`cell` has `each` activations of its own."""
        types = self.types()
        directions = len(_BACKWARDS[self.direction])
        require(len(activations) >= directions * each, f"it needs {directions * each} activations")

        def write_blocks(
            k: Kernel, outputs: Sequence[View], block: int, row: int, multiply: _Multiply
        ) -> None:
            def scratch(*outer: int) -> View:
                view = k.scratch([block, *outer, row], self.x.dtype.arithmetic)
                return replace(view, shape=(*view.shape[:-1], self.r.shape[2]))

            task, number = k.parallel(directions, math.ceil(self.batch / block))
            count = e.minimum(self.batch - number * block, block) if self.batch % block else block
            memory = [scratch() for _ in self.initial], scratch(), scratch(self.gates)
            for direction in range(directions):
                with k.when(e.equal(task, direction)):
                    own = activations[direction * each : (direction + 1) * each]
                    place = direction, number * block, count
                    SequenceBlock(k, self, own, multiply, *place, *memory).write(cell, outputs)

        write = partial(write_blocks, block=1, row=self.r.shape[2], multiply=_by_dot_products)
        return Recurrence(types, write, self, write_blocks)


@dataclass(frozen=True)
class Recurrence(Routine):
    layer: _RecurrentLayer
    # As `write`, given the sequences in a task, the stride of their states, and the matmul.
    write_blocks: Callable[[Kernel, Sequence[View], int, int, _Multiply], None]


def _require_type(name: str, tensor: Tensor | None, wanted: TensorType) -> None:
    if tensor is not None:
        misfit = f"its {name} is {tensor.type}, not {wanted}"
        require(tensor.dtype is wanted.dtype, misfit)
        require_equal(tensor.shape, wanted.shape, misfit)


def _by_dot_products(block: SequenceBlock, source: View, gates: range) -> None:
    r, state = block.layer.r, from_view(source)
    size = r.shape[2]

    def entry(member: Expr, number: Expr, unit: Expr) -> Write:
        gate = gates.start + number
        total = reduce(
            "sum", [size], lambda i: state[member, i] * r[block.direction, gate * size + unit, i]
        )
        return Write((member, gate, unit), total)

    assign(block.k, block.products, (block.count, len(gates), size), entry)


@dataclass
class SequenceBlock:
    """Neighbouring sequences, which take their time steps in one direction together."""

    k: Kernel
    layer: _RecurrentLayer
    activations: Sequence[_Activation]
    multiply: _Multiply
    direction: int
    first: Expr
    count: Any  # an expression where the last block may be smaller
    states: Sequence[View]  # [member, unit] each
    spare: View  # likewise
    products: View  # of a state and R: [member, gate, unit]
    step: Expr = field(default=e.index(0))

    def write(self, cell: _Cell, outputs: Sequence[View]) -> None:
        k, layer = self.k, self.layer
        longest = k.local(e.index(0))
        for member in self._members():
            member.start()
            k.set(longest, e.maximum(k.get(longest), member.length))
        with k.loop(layer.steps if layer.sequence_lens is None else k.get(longest)) as self.step:
            cell(self)
            for member in self.running():
                member.store(outputs[0], [member.time], member.states[0].__getitem__)
        for member in self._members():
            member.finish(outputs)

    def _members(self) -> Iterator[_Member]:
        layer = self.layer
        with self.k.loop(self.count) as number:
            length = e.index(layer.steps)
            if layer.sequence_lens is not None:
                given = layer.sequence_lens[self.first + number]
                is_valid, length = checked_length(given, layer.steps, layer.check)
                length = read(self.k, e.clamp(guard(is_valid, length, 0), 0, layer.steps))
            yield _Member(self, number, length)

    def running(self) -> Iterator[_Member]:
        """Loop over the sequences that have this time step."""
        for member in self._members():
            with self.k.when(self.step < member.length):
                yield member

    def recall(self, source: View, gates: range) -> None:
        """Multiply a state by those gates of R."""
        self.multiply(self, source, gates)

    def projected_at(self, number: Expr, gate: Expr, unit: Expr) -> Position:
        """Where X times W has a gate's share for this step, in a sequence of full length."""
        layer, (_, rows, size) = self.layer, self.layer.r.shape
        time = _Member(self, number, e.index(layer.steps)).time
        return layer.ordered(
            [time], self.first + number, self.direction * rows + gate * size + unit
        )


@dataclass(frozen=True)
class _Member:
    """One sequence of a block, at the block's time step."""

    block: SequenceBlock
    number: Expr
    length: Expr

    @property
    def time(self) -> Expr:
        block = self.block
        is_backwards = _BACKWARDS[block.layer.direction][block.direction]
        return self.length - 1 - block.step if is_backwards else block.step

    @property
    def states(self) -> list[Tensor]:
        return list(map(self.own, self.block.states))

    def own(self, view: View) -> Tensor:
        whole = from_view(view)
        return compute(view.shape[1:], whole.dtype, lambda *i: whole[self.number, *i])

    def update(self, view: View, element: Callable[[Expr], Expr], *gate: int) -> None:
        def entry(unit: Expr) -> Write:
            return Write((self.number, *gate, unit), element(unit))

        assign(self.block.k, view, view.shape[-1:], entry)

    def _at(self, time: Sequence[Expr], unit: Expr) -> Position:
        block = self.block
        return block.layer.ordered([*time, block.direction], block.first + self.number, unit)

    def store(self, output: View, time: Sequence[Expr], element: Callable[[Expr], Expr]) -> None:
        k = self.block.k
        assign(k, output, output.shape[-1:], lambda i: Write(self._at(time, i), element(i)))

    def start(self) -> None:
        def element(initial: Tensor | None, unit: Expr) -> Expr:
            return initial[self._at((), unit)] if initial else e.index(0)

        for state, initial in zip(self.block.states, self.block.layer.initial, strict=True):
            self.update(state, partial(element, initial))

    def finish(self, outputs: Sequence[View]) -> None:
        """An empty sequence ends in zeros, as in onnxruntime."""

        def last(state: Tensor, unit: Expr) -> Expr:
            return e.select(self.length > 0, state[unit], 0)

        with self.block.k.loop(self.block.layer.steps, self.length) as time:
            self.store(outputs[0], [time], lambda _: e.index(0))
        for output, state in zip(outputs[1:], self.states, strict=False):
            self.store(output, (), partial(last, state))

    def activate(self, number: int, x: Expr) -> Expr:
        clip = self.block.layer.clip
        return self.block.activations[number](x if clip is None else e.clamp(x, -clip, clip))

    def from_input(self, gate: int, unit: Expr) -> Expr:
        """X times W, with its bias."""
        block, layer, w = self.block, self.block.layer, self.block.layer.w
        _, rows, size = layer.r.shape
        row = gate * size + unit

        def given(i: Expr) -> Expr:
            return layer.x[layer.ordered([self.time], block.first + self.number, i)]

        if w is None:
            return self._biased(given(block.direction * rows + row), row)
        total = reduce("sum", w.shape[2:], lambda i: given(i) * w[block.direction, row, i])
        return self._biased(total, row)

    def from_state(self, gate: int, unit: Expr) -> Expr:
        """What the block has recalled, with its bias."""
        _, rows, size = self.block.layer.r.shape
        return self._biased(self.own(self.block.products)[gate, unit], rows + gate * size + unit)

    def total(self, gate: int, unit: Expr) -> Expr:
        """What a gate is given before its activation."""
        return self.from_input(gate, unit) + self.from_state(gate, unit)

    def gate(self, gate: int, element: Callable[[Expr], Expr]) -> Tensor:
        """Keeps a value for each unit in place of the gate's product.

        A short loop for each gate overlaps better in a core than one long chain does.
        """
        self.update(self.block.products, element, gate)
        kept = self.own(self.block.products)
        return compute(kept.shape[1:], kept.dtype, lambda unit: kept[gate, unit])

    def _biased(self, total: Expr, position: Expr) -> Expr:
        b = self.block.layer.b
        return total if b is None else total + b[self.block.direction, position]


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
    def advance(member: _Member) -> None:
        member.update(member.block.states[0], lambda i: member.activate(0, member.total(0, i)))

    def cell(block: SequenceBlock) -> None:
        block.recall(block.states[0], range(1))
        for member in block.running():
            advance(member)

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
    def reset(member: _Member) -> None:
        """The gate, or else what it leaves of the state."""

        def element(i: Expr) -> Expr:
            gate = member.activate(0, member.total(1, i))
            return gate if linear_before_reset else gate * member.states[0][i]

        member.update(member.block.spare, element)

    def advance(member: _Member) -> None:
        (hidden,), gate = member.states, member.own(member.block.spare)

        def proposal(i: Expr) -> Expr:
            recalled = member.from_state(2, i)
            recalled = gate[i] * recalled if linear_before_reset else recalled
            return member.activate(1, member.from_input(2, i) + recalled)

        kept = member.gate(0, lambda i: member.activate(0, member.total(0, i)))
        new = member.gate(2, proposal)
        member.update(
            member.block.states[0], lambda i: (1 - kept[i]) * new[i] + kept[i] * hidden[i]
        )

    def cell(block: SequenceBlock) -> None:
        block.recall(block.states[0], range(3 if linear_before_reset else 2))
        for member in block.running():
            reset(member)
        if not linear_before_reset:
            block.recall(block.spare, range(2, 3))
        for member in block.running():
            advance(member)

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
    def advance(member: _Member) -> None:
        block, cell_state = member.block, member.states[1]

        def gate(number: int) -> Tensor:
            """Input, output or forget."""

            def element(i: Expr) -> Expr:
                total = member.total(number, i)
                if peepholes is not None:
                    total += (
                        peepholes[block.direction, number * cell_state.size + i] * cell_state[i]
                    )
                return member.activate(0, total)

            return member.gate(number, element)

        admitted, forget = gate(0), None if input_forget else gate(2)
        new = member.gate(3, lambda i: member.activate(1, member.total(3, i)))

        def remembered(i: Expr) -> Expr:
            kept = 1 - admitted[i] if forget is None else forget[i]
            return kept * cell_state[i] + admitted[i] * new[i]

        member.update(block.states[1], remembered)
        shown = gate(1)
        # The cell state itself is not clipped, as in onnxruntime.
        member.update(block.states[0], lambda i: shown[i] * block.activations[2](cell_state[i]))

    def cell(block: SequenceBlock) -> None:
        block.recall(block.states[0], range(4))
        for member in block.running():
            advance(member)

    layer = _RecurrentLayer(x, w, r, b, sequence_lens, [initial_h, initial_c], 4, **settings)
    routine = layer.routine(cell, _activations(activations, activation_alpha, activation_beta), 3)
    _require_type("P", peepholes, TensorType(x.dtype, (r.shape[0], 3 * r.shape[2])))
    return routine
