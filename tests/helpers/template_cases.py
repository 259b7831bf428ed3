"""Random cases for each kernel template, with their results in float64.

One model holds several cases, since a build costs more than a kernel does.
"""

import ctypes
import mmap
import random
from dataclasses import dataclass
from unittest import mock

import float64
import numpy as np
from narrow_cases import n_bit_matmul, whole_bytes
from support import Net, assert_close, run

from packager.topi.selection import Choice, candidates

# What becomes of the result, for each case of a model.
ENDINGS = ("output", "channels last", "concat") * 2
# Below, at and above the vector widths and their multiples.
CHANNELS = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 47, 48, 64, 65, 83, 130)
EXTENTS = (1, 2, 3, 4, 5, 6, 7, 8, 11, 13, 14, 17, 23, 29)


def forcing(algorithm, rng):
    """A context in which builds use `algorithm` wherever it applies, with any of its schedules."""

    def choose(workload, target):
        for template in candidates(workload, target):
            if template.algorithm == algorithm:
                return Choice(workload, template, rng.choice(list(template.space())))
        return Choice(workload)

    return mock.patch("packager.pipeline.default_choice", choose)


def fenced(array, at_end):
    """A copy with an unreadable page right after or before it, so that a stray read crashes."""
    page = mmap.PAGESIZE
    room = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for fence in (0, page + room):
        address = ctypes.c_void_p(memory.ctypes.data + fence)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = page + (room - array.nbytes if at_end else 0)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@dataclass(frozen=True)
class Known:
    """A tensor of the model, and what it should hold."""

    name: str
    value: np.ndarray


class Cases:
    """Adds cases to one model, and works out their results as it goes."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick, self.net = self.random.choice, Net(self.random.getrandbits(32))
        self.notes = []
        self.planar = set()  # the convolutions that can write NCHW with no copy after them
        self.projected = set()  # the layers whose input first goes through a matmul of their name

    def chance(self, probability):
        return self.random.random() < probability

    def input(self, *shape):
        array = self.net.randn(*shape)
        return Known(self.net.input(f"x{len(self.net.feeds)}", array), array.astype(np.float64))

    def constant(self, *shape, scale=1.0):
        array = self.net.randn(*shape, scale=scale)
        return Known(self.net.const(array), array.astype(np.float64))

    def op(self, value, kind, *inputs, **attrs):
        names = [x.name if isinstance(x, Known) else x for x in inputs]
        shapes = [list(x.value.shape) for x in inputs if isinstance(x, Known)]
        self.notes.append(f"{kind}{shapes} {attrs or ''}")
        return Known(self.net.op(kind, *names, **attrs), value)

    def relu(self, x):
        return self.op(np.maximum(x.value, 0), "Relu", x)

    def transposed(self, x, order):
        return self.op(x.value.transpose(order), "Transpose", x, perm=order)

    def source(self, shape, innermost):
        return self.input(*shape) if self.chance(0.4) else self.view(shape, innermost)

    def view(self, shape, innermost):
        """Of an input that is contiguous along `innermost`, and may be wider."""
        order = [axis for axis in range(len(shape)) if axis != innermost] + [innermost]
        *outer, width = (shape[axis] for axis in order)
        if self.chance(0.6):
            x = self.input(*outer, width)
        else:
            wide, bounds = self.input(*outer, width + 5), map(self.net.ints, (3, width + 3, -1))
            x = self.op(wide.value[..., 3 : width + 3], "Slice", wide, *bounds)
        return self.transposed(x, np.argsort(order).tolist())

    def window(self, kernel, *, is_plain=False):
        """Extents of an input that the kernel fits, and the attributes."""
        strides = [1 if is_plain else self.pick((1, 1, 2, 2, 3)) for _ in kernel]
        dilations = [1 if is_plain else self.pick((1, 1, 1, 2, 3)) for _ in kernel]
        spans = [(taps - 1) * step + 1 for taps, step in zip(kernel, dilations, strict=True)]
        pads = self.pick(
            (
                [0] * 2 * len(kernel),
                [span // 2 for span in spans] * 2,
                [self.random.randint(0, span + 1) for span in spans * 2],
            )
        )
        least = np.subtract(spans, np.reshape(pads, (2, -1)).sum(axis=0))
        extents = [max(int(n), self.pick(EXTENTS)) for n in least]
        if self.chance(0.15):
            extents[-1] += 50
        return extents, {"strides": strides, "dilations": dilations, "pads": pads}

    def conv(self, name, kernel, channels, filters, group=1, **window):
        extents, attrs = self.window(kernel, **window)
        x = self.source((self.pick((1, 1, 2, 3)), channels * group, *extents), innermost=1)
        y = self.convolved(x, name, kernel, filters, group, attrs)
        if min(np.prod(kernel), y.value.shape[-1], channels * filters) > 1:
            self.planar.add(name)
        return y, 1

    def convolved(self, x, name, kernel, filters, group=1, attrs=None):
        channels = x.value.shape[1] // group
        attrs = attrs or {"strides": [1, 1], "dilations": [1, 1], "pads": [0] * 4}
        scale = (channels * np.prod(kernel)) ** -0.5
        w = self.constant(filters * group, channels, *kernel, scale=scale)
        y = float64.conv(x.value, w.value, group=group, **attrs)
        bias = [self.constant(filters * group)] if self.chance(0.7) else []
        y = y + sum(b.value.reshape(-1, *[1] * len(kernel)) for b in bias)
        return self.op(y, "Conv", x, w, *bias, name=name, group=group, **attrs)

    def kernel(self, sizes=(1, 2, 3, 3, 3, 4, 5, 7)):
        if self.chance(0.15):
            return [self.pick(sizes)]
        return [self.pick(sizes)] * 2 if self.chance(0.5) else self.random.choices(sizes, k=2)

    def direct(self, name):
        kernel = self.kernel()
        kernel[-1] += max(kernel) == 1
        return self.conv(name, kernel, self.pick(CHANNELS), self.pick(CHANNELS[1:]))

    def pointwise(self, name):
        kernel, channels = self.kernel([1]), self.pick((*CHANNELS, 300, 1100))
        return self.conv(name, kernel, channels, self.pick(CHANNELS[1:]), is_plain=self.chance(0.5))

    def grouped(self, name):
        channels = self.pick(CHANNELS[:14])
        filters = self.pick(CHANNELS[channels == 1 : 15])
        y = self.conv(name, self.kernel(), channels, filters, group=self.pick((2, 3, 4, 8)))
        if channels == filters:
            self.planar.discard(name)
        return y

    def narrow_groups(self, name):
        width, groups = self.pick((2, 4, 8)), self.pick((3, 4, 8, 13))
        y = self.conv(name, self.kernel((1, 2, 3, 3, 3, 5)), width, width, groups)
        self.planar.discard(name)
        return y

    def depthwise(self, name):
        return self.conv(name, self.kernel(), 1, 1, self.pick(CHANNELS), is_plain=self.chance(0.3))

    def winograd(self, name, kernels):
        channels, filters = self.pick(CHANNELS[4:]), self.pick(CHANNELS)
        kernel = self.pick([[3, 3]] * 6 + [[1, 7], [7, 1], [1, 3], [5, 1], [3], [2, 3], *kernels])
        return self.conv(name, kernel, channels, filters, is_plain=True)

    def winograd_f2(self, name):
        if self.chance(0.35):
            extents, attrs = self.window([3, 3], is_plain=True)
            x = self.source((self.pick((1, 2)), self.pick(CHANNELS[4:]), *extents), innermost=1)
            attrs["strides"] = [2, 2]
            return self.convolved(x, name, [3, 3], self.pick(CHANNELS), 1, attrs), 1
        return self.winograd(name, [[5, 5], [5, 5], [3, 5], [4, 4]])

    def winograd_f3(self, name):
        return self.winograd(name, [[4, 4], [3, 4]])

    def winograd_f4(self, name):
        return self.winograd(name, [[2, 2]])

    def pooling(self, name):
        kind, kernel = self.pick(("MaxPool", "AveragePool")), self.kernel((1, 2, 2, 3, 3, 3, 5))
        extents, attrs = self.window(kernel, is_plain=self.chance(0.2))
        # Every window must meet the input.
        spans = np.subtract(kernel, 1) * attrs["dilations"] + 1
        extents = np.maximum(extents, spans).tolist()
        attrs["pads"] = np.minimum(attrs["pads"], np.tile(kernel, 2) - 1).tolist()
        attrs |= {"kernel_shape": kernel, "ceil_mode": self.pick((0, 1))}
        if kind == "AveragePool":
            attrs["count_include_pad"] = self.pick((0, 1))
        x = self.source((self.pick((1, 1, 2)), self.pick(CHANNELS), *extents), innermost=1)
        return self.op(float64.pool(kind, x.value, **attrs), kind, x, name=name, **attrs), 1

    def chain(self, name):
        """Expand, window and project, where one end may be missing or a gate may come instead."""
        form = self.pick(("EWP", "EWP", "EW", "WP", "EWG", "WG", "EM", "EMP"))
        kernel, channels = self.random.choices((1, 2, 3, 3, 3, 5), k=2), self.pick(CHANNELS[1:])
        (height, width), attrs = self.window(kernel, is_plain=self.chance(0.3))
        if "M" in form:
            kernel, attrs = [3, 3], {"strides": [2, 2], "dilations": [1, 1], "pads": [1] * 4}
        width += 80 if "P" in form else 4 if "G" in form else 0
        batch = self.pick((1, 1, 2))
        if "E" in form:
            stride, taps = self.pick(((1, 1), (1, 1), (2, 1), (2, 3)))
            shape = (batch, self.pick(CHANNELS[:14]), height * stride, width * stride)
            steps = {"strides": [stride] * 2, "dilations": [1, 1], "pads": [taps // 2] * 4}
            x = self.convolved(self.source(shape, 1), name, [taps] * 2, channels, attrs=steps)
            x, name = self.epilogue(x, 1), f"{name} window"
        else:
            x = self.source((batch, channels, height, width), 1)
        if "M" in form:
            attrs |= {"kernel_shape": kernel, "ceil_mode": 0}
            y = self.op(float64.pool("MaxPool", x.value, **attrs), "MaxPool", x, **attrs)
        else:
            y = self.convolved(x, name, kernel, 1, channels, attrs)
        if "P" in form:
            y = self.epilogue(y, 1)
            return self.convolved(y, f"{name} project", [1, 1], self.pick(CHANNELS[1:])), 1
        if "G" in form:
            y = self.epilogue(y, 1)
            mean = self.op(y.value.mean((2, 3), keepdims=True), "GlobalAveragePool", y)
            return self.op(y.value * mean.value, "Mul", y, mean), 1
        return y, 1

    def prepared_pointwise(self, name):
        batch, channels = self.pick((1, 1, 2)), self.pick((*CHANNELS[4:], 300))
        x = self.view((batch, channels, self.pick(EXTENTS), self.pick(EXTENTS)), 1)
        gate = self.input(batch, channels, 1, 1)
        x = self.epilogue(self.op(x.value * gate.value, "Mul", x, gate), 1, kinds=3)
        return self.convolved(x, name, [1, 1], self.pick(CHANNELS[1:])), 1

    def dense(self, name):
        rows, columns = self.pick((1, 1, *EXTENTS, 50, 197)), self.pick((*CHANNELS, 300))
        depth = self.pick((*CHANNELS, 300, 1100))

        def right(*shape):
            if self.chance(0.6):
                return self.constant(*shape, scale=depth**-0.5)
            return self.source(shape, len(shape) - self.pick((1, 2)))

        if self.chance(0.6):
            left_batch, right_batch = self.pick(
                (((), ()), ((3,), ()), ((2, 3), ()), ((2, 3), (2, 3)), ((2, 1), (3,)), ((), (2,)))
            )
            a = self.source((*left_batch, rows, depth), len(left_batch) + self.pick((0, 1, 1)))
            b = right(*right_batch, depth, columns)
            y = a.value @ b.value
            return self.op(y, "MatMul", a, b, name=name), y.ndim - 1
        flip_a, flip_b = self.pick((0, 0, 1)), self.pick((0, 1))
        a = self.source((depth, rows) if flip_a else (rows, depth), 1)
        b = right(*((columns, depth) if flip_b else (depth, columns)))
        c = self.constant(*self.pick(((columns,), (rows, 1), (rows, columns), ())))
        alpha, beta = self.pick((1.0, 1.0, 0.5)), self.pick((1.0, 1.0, -2.0))
        product = (a.value.T if flip_a else a.value) @ (b.value.T if flip_b else b.value)
        attrs = {"alpha": alpha, "beta": beta, "transA": flip_a, "transB": flip_b}
        return self.op(alpha * product + beta * c.value, "Gemm", a, b, c, name=name, **attrs), 1

    def dense_blocked(self, name):
        outer = self.pick(((16,), (17,), (50,), (197,), (3, 7), (2, 3, 11)))
        depth, columns = 8 * self.pick((1, 3, 12, 49, 137)), self.pick((64, 65, 83, 130, 300))
        a = self.source((*outer, depth), self.pick((0, len(outer), len(outer))))
        if len(outer) > 1 or self.chance(0.5):
            b = self.constant(depth, columns, scale=depth**-0.5)
            return self.op(a.value @ b.value, "MatMul", a, b, name=name), len(outer)
        b, c = self.constant(columns, depth, scale=depth**-0.5), self.constant(columns)
        y = 0.5 * a.value @ b.value.T + c.value
        return self.op(y, "Gemm", a, b, c, name=name, alpha=0.5, transB=1), 1

    def dense_block_scaled(self, name):
        outer = self.pick(((1,), (1,), (2,), (7,), (17,), (50,), (2, 3, 5)))
        depth, columns = 16 * self.pick((1, 2, 3, 8, 36)), self.pick((*CHANNELS, 300))
        a = self.source((*outer, depth), len(outer))
        x = whole_bytes(self.net, a.name)
        y, w = n_bit_matmul(self.net, x, depth, columns, self.pick, accuracy_level=4, name=name)
        self.notes.append(f"MatMulNBits{[*outer, depth, columns]}")
        return Known(y, np.clip(np.round(a.value * 256), -127, 127) @ w), len(outer)

    def repeated(self, x, group):
        """Each head so many times, as grouped-query attention is exported."""
        *batch, heads, rows, columns = x.value.shape
        y = self.op(x.value[..., None, :, :], "Unsqueeze", x, self.net.ints(-3))
        shape = (*batch, heads, group, rows, columns)
        y = self.op(np.broadcast_to(y.value, shape), "Expand", y, self.net.ints(*shape))
        shape = (*batch, heads * group, rows, columns)
        return self.op(y.value.reshape(shape), "Reshape", y, self.net.ints(*shape))

    def attention_rows(self, name):
        return self.attention(name, self.pick((1, 1, 1, 2, 7)))

    def attention(self, name, few_queries=None):
        heads = self.pick(((), (3,), (2, 2), (2, 6)))
        shared = tuple(self.pick((n, n, 1)) for n in heads)[self.pick((0, 0, 1)) :]
        queries = few_queries or self.pick((8, 9, 17, 24, 33, 70))
        keys = self.pick((*EXTENTS[1:], 70, 128, 150, 531) if few_queries else (*EXTENTS, 70))
        depth, channels = self.pick(CHANNELS[bool(few_queries) : 19]), self.pick(CHANNELS[:19])
        q = self.source((*heads, queries, depth), len(heads) + 1)
        if heads == (2, 6):
            group = self.pick((2, 3, 6))
            k, v = (
                self.repeated(self.source((2, 6 // group, keys, n), 3), group)
                for n in (depth, channels)
            )
            k = self.transposed(k, [0, 1, 3, 2])
        else:
            rank = len(shared)
            if few_queries:
                k = self.transposed(
                    self.input(*shared, keys, depth), [*range(rank), rank + 1, rank]
                )
            else:
                k = self.source((*shared, depth, keys), rank + self.pick((0, 0, 1)))
            v = self.source((*shared, keys, channels), rank + 1)
        q = self.op(q.value * 0.25, "Mul", q, self.net.const(0.25))
        scores = self.op(q.value @ k.value, "MatMul", q, k)
        if self.chance(0.7):
            bias = self.input(*(self.pick((n, n, 1)) for n in scores.value.shape))
            scores = self.op(scores.value + bias.value, "Add", scores, bias)
        powers = np.exp(scores.value - scores.value.max(-1, keepdims=True))
        weights = self.op(powers / powers.sum(-1, keepdims=True), "Softmax", scores, name=name)
        y = self.op(weights.value @ v.value, "MatMul", weights, v)
        if len(heads) == 2:
            y = self.transposed(y, [2, 0, 1, 3])
        return y, len(heads) + 1

    def sampling(self, name):
        rank, batch = self.pick((1, 2, 2, 2, 3)), self.pick((1, 1, 2))
        extents = self.random.choices(EXTENTS[1:6], k=rank)
        points = (*self.random.choices(EXTENTS[1:5], k=rank - 1), self.pick(EXTENTS[1:]))
        x = self.source((batch, self.pick(CHANNELS[3:]), *extents), 1)
        grid = self.source((batch, *points, rank), self.pick((1, rank + 1)))
        padding, corners = self.pick(("zeros", "border")), self.pick((0, 1))
        share = (grid.value[..., ::-1] + 1) / 2
        at = share * np.subtract(extents, 1) if corners else share * extents - 0.5
        attrs = {"padding_mode": padding, "align_corners": corners, "name": name}
        return self.op(float64.sample(x.value, at, padding), "GridSample", x, grid, **attrs), 1

    def recurrent(self, name):
        kind, gates = self.pick((("RNN", 1), ("GRU", 3), ("LSTM", 4)))
        direction, ways = self.pick(
            (("forward", [1]), ("forward", [1]), ("reverse", [-1]), ("bidirectional", [1, -1]))
        )
        size, depth = self.pick((*CHANNELS, 300)), self.pick(CHANNELS[:9])
        x = self.input(self.pick(EXTENTS[:5]), self.pick((*EXTENTS, 70)), depth)
        w, r = (self.constant(len(ways), gates * size, n, scale=n**-0.5) for n in (depth, size))
        b = self.constant(len(ways), 2 * gates * size, scale=0.3)
        attrs = {"linear_before_reset": self.pick((0, 1))} if kind == "GRU" else {}
        passes = [
            float64.recurrent(kind, x.value[::way], *weights, **attrs)[::way]
            for way, *weights in zip(ways, w.value, r.value, b.value, strict=True)
        ]
        self.projected.add(name)
        attrs |= {"hidden_size": size, "direction": direction, "name": name}
        return self.op(np.stack(passes, 1), kind, x, w, r, b, **attrs), 3

    def epilogue(self, y, axis, kinds=6):
        """What networks put after such an operator, whose channel axis is `axis`."""
        shape = y.value.shape
        for step in self.random.choices(range(kinds), k=self.pick((0, 1, 2, 3))):
            if step == 0:
                y = self.relu(y)
            elif step == 1:
                bounds = map(self.net.const, (-8, 30))
                y = self.op(np.clip(y.value, -8, 30), "Clip", y, *bounds)
            elif step == 2:
                gate = self.op(0.5 + 0.5 * np.tanh(y.value / 2), "Sigmoid", y)
                y = self.op(y.value * gate.value, "Mul", y, gate)
            elif step == 3:
                residual = self.source(shape, axis)
                y = self.op(residual.value + y.value, "Add", residual, y)
            elif step == 4:
                scale = self.constant(shape[axis], *[1] * (len(shape) - axis - 1))
                y = self.op(y.value * scale.value, "Mul", y, scale)
            else:
                mask = self.input(*(self.pick((n, 1)) for n in shape))
                y = self.op(y.value * mask.value, "Mul", y, mask)
        return y

    def between_neighbours(self, y, axis):
        """The kernel writes into a Concat, where a store too many spoils what is there already."""
        shape, nodes = y.value.shape, self.net.nodes
        earlier = len(nodes)
        shapes = [(*shape[:axis], width, *shape[axis + 1 :]) for width in (3, 2)]
        left, right = (self.relu(self.view(side, axis)) for side in shapes)
        nodes[:] = nodes[earlier:] + nodes[:earlier]  # so that the neighbours are written first
        parts = (left, y, right)
        joined = np.concatenate([part.value for part in parts], axis)
        whole = self.op(joined, "Concat", *parts, axis=axis)
        return self.op(joined * 2, "Add", whole, whole)

    def add(self, algorithm, name, ending):
        """The case's result, and its description."""
        self.notes = []
        y, axis = getattr(self, algorithm)(name)
        y = self.epilogue(y, axis)
        if ending == "concat":
            y = self.between_neighbours(y, axis)
        elif ending == "channels last":
            y = self.transposed(y, [*np.delete(range(y.value.ndim), axis).tolist(), axis])
        return y, "\n".join(self.notes)


def check_random_cases(seed, algorithm, target, threads=None, kind=Cases):
    cases = kind(f"{algorithm} {target} {seed}")
    endings = {f"{ending} {n}": ending for n, ending in enumerate(ENDINGS)}
    added = {name: cases.add(algorithm, name, ending) for name, ending in endings.items()}
    model = cases.net.model(*(y.name for y, _ in added.values()), opset=19)
    feeds = {name: fenced(array, cases.chance(0.7)) for name, array in cases.net.feeds.items()}
    with forcing(algorithm, cases.random):
        result = run(model, feeds, threads=threads or cases.pick((1, 2, 3)), target=target)

    copied = {node["name"] for node in result.graph["nodes"] if node["ops"] == ["LayoutTransform"]}
    for name, (y, description) in added.items():
        named = (node for node in result.graph["nodes"] if node["name"] == name)
        calls = [node for node in named if node["ops"] != ["QuantizeBlocks"]]
        try:
            own = calls[name in cases.projected :]
            assert [call["algorithm"] for call in own] == [algorithm]
            assert_close(result.outputs[y.name], y.value)
            if endings[name] == "output" and name in cases.planar:
                assert y.name not in copied
        except AssertionError as failure:
            failure.add_note(f"{description}\n{calls}")
            raise
    joined_by_copy = {node["name"] for node in result.graph["nodes"] if "Identity" in node["ops"]}
    assert len(joined_by_copy) < ENDINGS.count("concat"), "no kernel wrote into a Concat"
