"""Seeded random graphs, in which layouts, fusion, views and in-place Concats meet.

Every operator keeps its values near 1, so that one tolerance fits all of a graph's outputs.
"""

import math
import random
from dataclasses import dataclass

import numpy as np
from support import Net

_EXTENTS = (1, 1, 2, 3, 4, 5, 6, 8, 9)
_CHANNELS = (1, 3, 4, 8, 16, 17, 24, 32)
_MOST_ELEMENTS = 20_000


@dataclass(frozen=True)
class _Tensor:
    name: str
    shape: tuple

    @property
    def rank(self):
        return len(self.shape)

    @property
    def size(self):
        return math.prod(self.shape)


def random_graph(seed, steps=24):
    """A model and its inputs."""
    grower = _Grower(seed)
    while len(grower.tensors) < steps:
        grower.grow()
    return grower.finish()


def _with(shape, axis, extent):
    return (*shape[:axis], extent, *shape[axis + 1 :])


class _Grower:
    """Each move takes a tensor and gives a new one, or None where it does not apply."""

    def __init__(self, seed):
        self.net, self.random = Net(seed), random.Random(seed)
        self.pick = self.random.choice
        self.tensors, self.weights = [], {}
        self.input((self.pick((1, 1, 2)), self.pick(_CHANNELS), *self.extents(2)))
        if self.chance(0.4):
            self.input(self.extents(self.random.randint(0, 5)))
        moves = {self.unary: 3, self.binary: 5, self.diamond: 1, self.where: 1, self.batchnorm: 1}
        moves |= {self.concat: 5, self.slice: 2, self.split: 1, self.transpose: 4, self.reshape: 3}
        moves |= {self.copy: 1, self.expand: 1, self.pad: 1, self.gather: 1, self.resize: 1}
        moves |= {self.conv: 6, self.pool: 2, self.matmul: 3, self.reduce: 1, self.softmax: 1}
        # Each graph has its own mix, so that some are long runs of a few operators.
        self.moves = {move: weight * self.random.random() ** 2 for move, weight in moves.items()}

    def chance(self, probability):
        return self.random.random() < probability

    def extents(self, rank):
        return tuple(self.pick(_EXTENTS) for _ in range(rank))

    def axis(self, x):
        """An axis, and one of the two ways to write it."""
        axis = 1 if x.rank > 2 and self.chance(0.4) else self.random.randrange(x.rank)
        return axis, self.pick((axis, axis - x.rank))

    def grow(self):
        x = self.tensors[-1] if self.chance(0.55) else self.pick(self.tensors)
        (move,) = self.random.choices(list(self.moves), self.moves.values())
        if x.size <= _MOST_ELEMENTS and (x.size or self.chance(0.3)):
            move(x)

    def finish(self):
        read = {name for node in self.net.nodes for name in node.input}
        outputs = [t.name for t in self.tensors if t.name not in read or self.chance(0.08)]
        self.random.shuffle(outputs)
        return self.net.model(*outputs), self.net.feeds

    def add(self, name, shape):
        self.tensors.append(_Tensor(name, tuple(shape)))
        return self.tensors[-1]

    def op(self, shape, kind, *inputs, **attrs):
        names = [x.name if isinstance(x, _Tensor) else x for x in inputs]
        return self.add(self.net.op(kind, *names, **attrs), shape)

    def input(self, shape):
        return self.add(self.net.input(f"x{len(self.net.feeds)}", self.net.randn(*shape)), shape)

    def constant(self, shape, scale=1.0):
        """Often one that another node uses too."""
        if (shape, scale) not in self.weights or self.chance(0.3):
            self.weights[shape, scale] = self.net.const(self.net.randn(*shape, scale=scale))
        return _Tensor(self.weights[shape, scale], shape)

    def operand(self, shape):
        """A tensor of that shape: one from the graph, a constant, or a new input."""
        known = [t for t in self.tensors if t.shape == shape]
        if known and self.chance(0.75):
            return self.pick(known)
        if self.chance(0.3):
            return self.input(shape)
        constant = self.constant(shape)
        return self.unary(constant) if self.chance(0.1) else constant

    def broadcastable(self, x):
        if self.chance(0.5):
            return self.operand(x.shape)
        if x.rank > 1 and self.chance(0.4):
            return self.operand((x.shape[1], *[1] * (x.rank - 2)))
        kept = x.shape[self.random.randint(0, x.rank) :]
        return self.operand(
            tuple(self.pick((n, 1)) if n > 1 else self.pick((1, 2)) if n else 0 for n in kept)
        )

    def unary(self, x):
        return self.op(x.shape, self.pick(("Relu", "Sigmoid", "Tanh", "Neg", "LeakyRelu")), x)

    def binary(self, x):
        pair = self.random.sample((x, self.broadcastable(x)), 2)
        kind = self.pick(("Add", "Add", "Mul", "Mul", "Max"))
        return self.op(np.broadcast_shapes(*(t.shape for t in pair)), kind, *pair)

    def diamond(self, x):
        return self.op(x.shape, self.pick(("Add", "Mul")), self.unary(x), self.unary(x))

    def where(self, x):
        """Its condition is a tensor of bytes. It compares an input, which no rounding can tip."""
        source, other = self.input(x.shape), self.broadcastable(x)
        condition = self.net.op("Less", source.name, self.net.const(0.1))
        return self.op(np.broadcast_shapes(x.shape, other.shape), "Where", condition, x, other)

    def batchnorm(self, x):
        if x.rank > 1 and x.size:
            self.add(self.net.batchnorm(x.name, x.shape[1]), x.shape)

    def concat(self, x):
        if not x.rank:
            return
        axis, written = self.axis(x)
        fitting = [
            t
            for t in self.tensors
            if t.rank == x.rank and _with(t.shape, axis, 0) == _with(x.shape, axis, 0)
        ]

        def part():
            if self.chance(0.5):
                return self.pick(fitting)
            if self.chance(0.6):
                return self.unary(self.pick(fitting))
            return self.operand(_with(x.shape, axis, self.pick((0, *_EXTENTS))))

        parts = [x, *(part() for _ in range(self.pick((0, 1, 1, 1, 2, 3))))]
        if self.chance(0.5):
            self.random.shuffle(parts)
        for count in range(2 if self.chance(0.2) else len(parts), len(parts) + 1):
            shape = _with(x.shape, axis, sum(t.shape[axis] for t in parts[:count]))
            self.op(shape, "Concat", *parts[:count], axis=written)

    def slice(self, x):
        if not x.rank or not x.size:
            return
        axis, written = self.axis(x)
        extent, step = x.shape[axis], self.pick((1, 1, 1, 2, 3, -1, -2))
        low = self.pick((0, self.random.randrange(extent)))
        high = low if self.chance(0.05) else self.random.randint(low + 1, extent)
        start, end = (low, high) if step > 0 else (max(high - 1, 0), low - extent - 1)
        shape = _with(x.shape, axis, len(range(extent)[start:end:step]))
        self.op(shape, "Slice", x, *map(self.net.ints, (start, end, written, step)))

    def split(self, x):
        if not x.rank or not x.size:
            return
        axis, written = self.axis(x)
        cut = self.random.randint(1, x.shape[axis])
        sizes = (cut, x.shape[axis] - cut)
        names = [f"t{len(self.net.nodes)}_{n}" for n in range(2)]
        self.net.op("Split", x.name, self.net.ints(*sizes), axis=written, out=names)
        for name, size in zip(names, sizes, strict=True):
            self.add(name, _with(x.shape, axis, size))

    def transpose(self, x):
        order = self.random.sample(range(x.rank), x.rank)
        if x.rank == 4 and self.chance(0.6):
            order = self.pick(([0, 2, 3, 1], [0, 3, 1, 2]))
        if x.rank:
            self.op([x.shape[axis] for axis in order], "Transpose", x, perm=order)

    def reshape(self, x):
        shape = list(x.shape)
        for _ in range(self.random.randint(1, 2)):
            at = self.random.randrange(len(shape) + 1)
            if len(shape) > at + 1 and (len(shape) > 4 or self.chance(0.5)):
                shape[at : at + 2] = [shape[at] * shape[at + 1]]
            elif at < len(shape) < 5 and shape[at]:
                factor = self.pick([n for n in range(1, shape[at] + 1) if shape[at] % n == 0])
                shape[at : at + 1] = [factor, shape[at] // factor]
        if self.chance(0.15):
            self.random.shuffle(shape)
        self.op(shape, "Reshape", x, self.net.ints(*shape), allowzero=1)

    def copy(self, x):
        self.op(x.shape, "Identity", x)

    def expand(self, x):
        shape = [self.pick((1, 3, 8)) if extent == 1 else extent for extent in x.shape]
        if x.size:
            self.op(shape, "Expand", x, self.net.ints(*shape))

    def pad(self, x):
        if not x.rank or not x.size:
            return
        first = 2 if x.rank > 2 and self.chance(0.7) else 0
        before, after = (
            [self.pick((0, 1, 1, 2)) * (axis >= first) for axis in range(x.rank)] for _ in range(2)
        )
        shape = list(map(sum, zip(x.shape, before, after, strict=True)))
        fill = [self.net.const(self.pick((0, 0.5)))] * self.chance(0.4)
        mode = self.pick(("constant", "constant", "constant", "edge"))
        padded = self.op(shape, "Pad", x, self.net.ints(*before, *after), *fill, mode=mode)
        if self.chance(0.5) and padded.size <= _MOST_ELEMENTS:
            self.conv(padded)

    def gather(self, x):
        if not x.rank or not x.size:
            return
        axis, written = self.axis(x)
        picks = self.net.rng.integers(
            -x.shape[axis], x.shape[axis], self.extents(self.pick((0, 1)))
        )
        if self.chance(0.5):
            indices = self.net.const(picks, np.int64)
        else:
            indices = self.net.input(f"x{len(self.net.feeds)}", np.asarray(picks))
        shape = (*x.shape[:axis], *picks.shape, *x.shape[axis + 1 :])
        self.op(shape, "Gather", x, indices, axis=written)

    def resize(self, x):
        if x.rank == 4 and x.size:
            shape = (*x.shape[:2], 2 * x.shape[2], 2 * x.shape[3])
            mode = self.pick(("nearest", "linear"))
            self.op(shape, "Resize", x, "", self.net.const([1, 1, 2, 2]), mode=mode)

    def window(self, x):
        """The spatial extents of the output, and the attributes."""
        kernel, strides, before, after, extents = [], [], [], [], []
        usual, stride = self.pick((1, 1, 2, 3, 3, 3)), self.pick((1, 1, 1, 2))
        for extent in x.shape[2:]:
            taps = usual if self.chance(0.85) else self.pick((1, 2, 5))
            low, high = (
                (taps // 2, (taps - 1) // 2) if taps > extent or self.chance(0.7) else (0, 0)
            )
            values = (taps, stride, low, high, (extent + low + high - taps) // stride + 1)
            for items, value in zip((kernel, strides, before, after, extents), values, strict=True):
                items.append(value)
        return extents, {"kernel_shape": kernel, "strides": strides, "pads": before + after}

    def conv(self, x):
        if x.rank < 3 or not x.size or x.shape[1] > 128:
            return
        (extents, attrs), channels = self.window(x), x.shape[1]
        group = self.pick((1, 1, 1, channels, math.gcd(channels, 4)))
        filters = channels if self.chance(0.5) else max(1, self.pick(_CHANNELS) // group) * group
        shape = (filters, channels // group, *attrs["kernel_shape"])
        weights = self.constant(shape, math.prod(shape[1:]) ** -0.5)
        if self.chance(0.05):
            weights = self.op(shape, "Mul", weights, self.input(()))
        bias = [self.operand((filters,))] if self.chance(0.6) else []
        shape = (x.shape[0], filters, *extents)
        y = self.op(shape, "Conv", x, weights, *bias, group=group, **attrs)
        if self.chance(0.2):
            self.transpose(y)

    def pool(self, x):
        if x.rank > 2 and x.size:
            extents, attrs = self.window(x)
            self.op((*x.shape[:2], *extents), self.pick(("MaxPool", "AveragePool")), x, **attrs)

    def matmul(self, x):
        if not x.rank or not x.size or x.shape[-1] > 128:
            return
        depth = x.shape[-1]
        columns = self.pick((depth, self.pick(_CHANNELS)))
        if x.rank > 1 and x.shape[-2] < 64 and self.chance(0.3):  # as attention does
            order = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
            keys = self.operand(x.shape)
            b = self.op([x.shape[axis] for axis in order], "Transpose", keys, perm=order)
            product = self.net.op("MatMul", x.name, b.name)
            self.op((*x.shape[:-1], x.shape[-2]), "Mul", product, self.net.const(depth**-0.5))
        elif x.rank == 2 and self.chance(0.5):
            weights = self.constant((columns, depth), depth**-0.5)
            shape = (x.shape[0], columns)
            self.op(shape, "Gemm", x, weights, self.operand(shape[self.pick((0, 1)) :]), transB=1)
        else:
            weights = self.constant((depth, columns), depth**-0.5)
            self.op((*x.shape[:-1], columns), "MatMul", x, weights)

    def reduce(self, x):
        if not x.rank or not x.size:
            return
        axes = self.random.sample(range(x.rank), self.random.randint(1, min(2, x.rank)))
        keep = self.pick((0, 1, 1))
        shape = [1 if d in axes else n for d, n in enumerate(x.shape) if keep or d not in axes]
        kind = self.pick(("ReduceMean", "ReduceMax"))
        reduced = self.op(shape, kind, x, axes=axes, keepdims=keep)
        if keep and self.chance(0.5):
            self.op(x.shape, "Add", x, reduced)

    def softmax(self, x):
        if x.rank and x.size:
            self.op(x.shape, "Softmax", x, axis=self.axis(x)[1])


class _OpenGrower(_Grower):
    """Leaves sizes to the run wherever an exporter could: it takes shapes from Shape, and gives
    a constant no extent but the channels'."""

    def operand(self, shape):
        known = [t for t in self.tensors if t.shape == shape]
        if known and self.chance(0.6):
            return self.pick(known)
        return self.constant(shape) if set(shape) <= {1, *_CHANNELS[3:]} else self.input(shape)

    def extents(self, rank):
        return tuple(self.pick((2, 5, 6, 7, 9)) for _ in range(rank))

    def reshape(self, x):
        if x.rank < 2 or not x.size:
            return
        at, op = self.random.randrange(x.rank - 1), self.net.op
        shape = op("Shape", x.name)
        front, back = (
            op("Slice", shape, *map(self.net.ints, ends)) for ends in ((0, at), (at + 2, 9))
        )
        merged = (*x.shape[:at], x.shape[at] * x.shape[at + 1], *x.shape[at + 2 :])
        y = self.op(merged, "Reshape", x, op("Concat", front, self.net.ints(-1), back, axis=0))
        if self.chance(0.5):
            self.op(x.shape, "Reshape", self.unary(y), shape)

    def split(self, x):
        """Off the first element."""
        if x.rank and x.size:
            axis, written = self.axis(x)
            bounds = map(self.net.ints, (1, 2**63 - 1, written))
            self.op(_with(x.shape, axis, x.shape[axis] - 1), "Slice", x, *bounds)

    gather = split


def open_graph(seed, steps=14):
    """A model, and its inputs' shapes. An extent of n is the dimension `dn`, unless it is 1."""
    grower = _OpenGrower(seed)
    while len(grower.tensors) < steps:
        grower.grow()
    model, feeds = grower.finish()
    return model, {name: [f"d{n}" if n > 1 else n for n in x.shape] for name, x in feeds.items()}
