"""Layers for each template with their batch, length, height and width left open."""

import random

import numpy as np
from narrow_cases import n_bit_matmul, whole_bytes
from support import Net

CHANNELS = (3, 5, 8, 16, 17, 24, 33, 48, 70)
LOW, HIGH = 1, 70


def opened(model, shapes):
    """The model with these shapes, which hold names, for some of its inputs."""
    for info in model.graph.input:
        for dim, size in zip(
            info.type.tensor_type.shape.dim, shapes.get(info.name, ()), strict=False
        ):
            if isinstance(size, str):
                dim.dim_param = size
    return model


class Layer:
    """One random layer for the template whose algorithm names a method."""

    def __init__(self, algorithm, seed, net=Net, opset=19):
        self.random = random.Random(f"{algorithm} {seed}")
        self.pick, self.net, self.shapes = self.random.choice, net(seed), {}
        y = getattr(self, algorithm)()
        self.model = opened(self.net.model(y, opset=opset), self.shapes)
        names = dict.fromkeys(
            n for shape in self.shapes.values() for n in shape if isinstance(n, str)
        )
        self.dim = {
            name: "1..3" if name == "batch" else f"{LOW}..{HIGH}@{self.pick((5, 14, 28, 64))}"
            for name in names
        }

    def feeds(self, sizes):
        return {
            name: self.net.randn(*(sizes.get(n, n) for n in shape))
            for name, shape in self.shapes.items()
        }

    def input(self, *shape):
        name = f"x{len(self.shapes)}"
        self.shapes[name] = shape
        return self.net.input(
            name, self.net.randn(*(1 if isinstance(n, str) else n for n in shape))
        )

    def image(self, channels):
        height = self.pick(("height", "height", 9))
        x = self.input("batch", height, "width", channels)
        return self.net.op("Transpose", x, perm=[0, 3, 1, 2])

    def window(self, kernel, strides=(1, 1, 2, 3), dilations=(1, 1, 1, 2)):
        attrs = {"strides": [self.pick(strides)] * 2, "dilations": [self.pick(dilations)] * 2}
        form = self.pick(("same", "same", "none", "any", "auto"))
        if form == "auto" and attrs["dilations"][0] == 1:
            return attrs | {"auto_pad": self.pick(("SAME_UPPER", "SAME_LOWER"))}
        most = [taps - 1 for taps in kernel] * 2
        pads = {"none": [0] * 4, "any": [self.random.randint(0, n) for n in most]}
        return attrs | {"pads": pads.get(form, [n // 2 for n in most])}

    def finished(self, y):
        """With an epilogue, and as an NHWC output or else an NCHW one."""
        y = self.net.op(self.pick(("Relu", "Tanh", "Neg")), y)
        return self.net.op("Transpose", y, perm=[0, 2, 3, 1]) if self.pick((0, 1)) else y

    def conv(self, kernel, channels, filters, group=1, **choices):
        x, attrs = self.image(channels * group), self.window(kernel, **choices)
        return self.finished(
            self.net.conv(x, channels * group, filters * group, kernel, group=group, **attrs)
        )

    def kernel(self):
        return self.pick(([3, 3], [3, 3], [5, 5], [2, 2], [1, 7], [3, 1], [4, 3]))

    def direct(self):
        return self.conv(self.kernel(), self.pick(CHANNELS), self.pick(CHANNELS))

    def pointwise(self):
        return self.conv([1, 1], self.pick((*CHANNELS, 1100)), self.pick(CHANNELS))

    def grouped(self):
        return self.conv(self.kernel(), self.pick((3, 5, 17)), self.pick((6, 18)), group=3)

    def narrow_groups(self):
        width = self.pick((2, 4, 8))
        return self.conv(self.kernel(), width, width, group=5)

    def depthwise(self):
        return self.conv(self.kernel(), 1, 1, group=self.pick(CHANNELS))

    def winograd_f2(self):
        return self.conv(
            [3, 3], *self.random.sample(CHANNELS[2:], 2), strides=(1, 1, 2), dilations=[1]
        )

    def winograd_f3(self):
        kernel = self.pick(([3, 3], [1, 7], [4, 4]))
        return self.conv(kernel, *self.random.sample(CHANNELS[2:], 2), strides=[1], dilations=[1])

    def winograd_f4(self):
        return self.conv([3, 3], *self.random.sample(CHANNELS[2:], 2), strides=[1], dilations=[1])

    def pooling(self):
        kernel, kind = self.pick(([2, 2], [3, 3], [5, 3])), self.pick(("MaxPool", "AveragePool"))
        attrs = self.window(kernel, strides=(1, 2), dilations=[1])
        attrs |= {} if "auto_pad" in attrs else {"ceil_mode": self.pick((0, 1))}
        x = self.image(self.pick(CHANNELS))
        return self.finished(self.net.op(kind, x, kernel_shape=kernel, **attrs))

    def chain(self):
        net, (narrow, wide), kernel = (
            self.net,
            self.random.sample(CHANNELS, 2),
            [self.pick((3, 5))] * 2,
        )
        y = net.op("Relu", net.conv(self.image(narrow), narrow, wide, [1, 1]))
        y = net.op("Relu", net.conv(y, wide, wide, kernel, group=wide, **self.window(kernel)))
        if self.pick((0, 1)):
            return net.op("Mul", y, net.op("GlobalAveragePool", y))
        return self.finished(net.conv(y, wide, narrow, [1, 1]))

    def prepared_pointwise(self):
        channels = self.pick(CHANNELS[1:])
        x = self.net.op("Mul", self.image(channels), self.input("batch", channels, 1, 1))
        return self.finished(self.net.conv(x, channels, self.pick(CHANNELS), [1, 1]))

    def dense(self):
        depth, columns = (self.pick((name, self.pick(CHANNELS))) for name in ("depth", "columns"))
        is_fixed = not any(isinstance(n, str) for n in (depth, columns))
        b = self.net.weight(depth, columns) if is_fixed else self.input("batch", depth, columns)
        return self.net.op("Tanh", self.net.op("MatMul", self.input("batch", "rows", depth), b))

    def dense_blocked(self):
        depth, columns = 8 * self.pick((1, 12, 137)), self.pick((64, 83, 300))
        y = self.net.op(
            "MatMul", self.input("batch", "rows", depth), self.net.weight(depth, columns)
        )
        return self.net.op("Add", y, self.input("batch", "rows", columns))

    def dense_block_scaled(self):
        depth, columns = 16 * self.pick((1, 2, 3, 36)), self.pick(CHANNELS)
        x = whole_bytes(self.net, self.input("batch", "rows", depth))
        y, _ = n_bit_matmul(self.net, x, depth, columns, self.pick, accuracy_level=4)
        return self.net.op("Tanh", y)

    def attention_rows(self):
        return self.attention()

    def attention(self):
        op, keys = self.net.op, self.pick(("queries", "keys"))
        depth, channels = self.random.sample(CHANNELS, 2)
        k = op("Transpose", self.input("batch", 2, keys, depth), perm=[0, 1, 3, 2])
        scores = op("MatMul", self.input("batch", 2, "queries", depth), k)
        mask = self.input("batch", 1, self.pick((1, "queries")), keys)
        weights = op("Softmax", op("Add", op("Mul", scores, self.net.const(depth**-0.5)), mask))
        y = op("MatMul", weights, self.input("batch", 2, keys, channels))
        return op("Transpose", y, perm=[0, 2, 1, 3])

    def sampling(self):
        x, grid = self.image(self.pick(CHANNELS[1:])), self.input("batch", 3, "points", 2)
        padding = self.pick(("zeros", "border", "reflection"))
        mode = self.pick(("bilinear", "bilinear", "bicubic"))
        points = self.net.op("Concat", *[grid] * 9, axis=1)  # so that they are not sparse
        return self.finished(self.net.op("GridSample", x, points, mode=mode, padding_mode=padding))

    def recurrent(self):
        (kind, gates), size = self.pick((("GRU", 3), ("LSTM", 4))), self.pick(CHANNELS)
        direction, ways = self.pick((("forward", 1), ("bidirectional", 2)))
        x = self.input("steps", "sequences", 5)
        w, r = (self.net.weight(ways, gates * size, depth) for depth in (5, size))
        return self.net.op(kind, x, w, r, hidden_size=size, direction=direction)


def sizes_to_try(dimensions, rng, count):
    """Both ends, and then with the last dimension at its first `count` sizes, which pass every
    tile's edge, and at every fifth. The others are random."""
    yield {each.name: each.low for each in dimensions}
    yield {each.name: each.high for each in dimensions}
    for varied in dimensions[-1:]:
        for size in np.unique([*varied.allowed[:count], *varied.allowed[::-5]]):
            others = {
                each.name: int(rng.choice(each.allowed[: rng.choice((24, HIGH))]))
                for each in dimensions
            }
            yield others | {varied.name: int(size)}
