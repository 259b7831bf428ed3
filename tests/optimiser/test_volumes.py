"""The templates on 3-D inputs, with random shapes and schedules."""

import random

import float64
import numpy as np
import pytest
from guarded import Guarded
from hostile_images import MARKERS, assert_right_for_its_window, hostile_batch
from narrow_cases import QuantisedNet
from ranged_cases import CHANNELS, Layer
from support import RUNNABLE_TARGETS, Net, assert_close, check, reference, run, slow_unless
from template_cases import Cases, check_random_cases, forcing

from packager.topi.selection import Choice, candidates

WINOGRAD = ("winograd_f2", "winograd_f3", "winograd_f4")
PLAIN = ("direct", "pointwise", "grouped", "depthwise", "pooling")
ALGORITHMS = (*PLAIN, "narrow_groups", *WINOGRAD)
TARGETS = (*RUNNABLE_TARGETS[::-1], "aarch64", "armv7")
VIDEO_KERNELS = ([3, 3, 3], [3, 3, 3], [1, 3, 3], [3, 1, 1], [2, 3, 3], [5, 3, 1], [3, 1, 3])


class VolumeCases(Cases):
    def kernel(self, sizes=(1, 2, 3, 3, 3, 5)):
        taps = self.pick(sizes)
        return self.pick(([taps] * 3, [taps, 1, 1], *[self.random.choices(sizes, k=3)] * 2))

    def window(self, kernel, *, is_plain=False):
        """A plain window is so only in the axes that Winograd transforms."""
        extents, attrs = super().window(kernel, is_plain=is_plain)
        if is_plain and max(kernel) > 1:
            planes = int(kernel[1:] == [1, 1])
            attrs["strides"][planes], attrs["dilations"][planes] = self.random.choices((1, 2), k=2)
        spans = np.subtract(kernel, 1) * attrs["dilations"] + 1
        least = spans - np.reshape(attrs["pads"], (2, -1)).sum(axis=0)
        return np.maximum(np.minimum(extents, (7, 9, 60)), least).tolist(), attrs

    def winograd(self, name, kernels):
        channels, filters = self.pick(CHANNELS[1:]), self.pick(CHANNELS)
        return self.conv(name, self.pick(VIDEO_KERNELS), channels, filters, is_plain=True)

    def winograd_f2(self, name):
        if self.chance(0.7):
            return self.winograd(name, ())
        extents, attrs = self.window([3, 3, 3], is_plain=True)
        x, attrs["strides"] = self.source((2, self.pick(CHANNELS[1:]), *extents), 1), [2] * 3
        return self.convolved(x, name, [3, 3, 3], self.pick(CHANNELS), 1, attrs), 1


class VolumeLayer(Layer):
    def image(self, channels):
        x = self.input("batch", "depth", self.pick(("height", 5)), "width", channels)
        return self.net.op("Transpose", x, perm=[0, 4, 1, 2, 3])

    def finished(self, y):
        y = self.net.op("Relu", y)
        return self.net.op("Transpose", y, perm=[0, 2, 3, 4, 1]) if self.pick((0, 1)) else y

    def window(self, kernel, strides=(1, 1, 2), dilations=(1, 1, 2)):
        attrs = {"strides": [self.pick(strides)] * 3, "dilations": [self.pick(dilations)] * 3}
        pads = [self.pick((taps // 2, self.random.randrange(taps))) for taps in kernel * 2]
        return attrs | {"pads": pads}

    def conv(self, kernel, channels, filters, group=1, **choices):
        kernel = [1, 1, 1] if kernel == [1, 1] else self.pick(VIDEO_KERNELS)
        choices |= {"strides": [1]} if choices else {}
        channels += -channels % 4 * (isinstance(self.net, QuantisedNet) and channels > 1)
        return super().conv(kernel, channels, filters, group, **choices)

    def pooling(self):
        kernel, kind = self.pick(([2] * 3, *VIDEO_KERNELS)), self.pick(("MaxPool", "AveragePool"))
        attrs = self.window(kernel, dilations=[1]) | {"ceil_mode": self.pick((0, 1))}
        x = self.image(self.pick(CHANNELS))
        return self.finished(self.net.op(kind, x, kernel_shape=kernel, **attrs))


def seeds(algorithms, count, quick):
    return [slow_unless(n == 0 and a in quick, a, n) for a in algorithms for n in range(count)]


@pytest.mark.parametrize(("algorithm", "seed"), seeds(ALGORITHMS, 5, ("direct", "pooling")))
def test_any_schedule_computes_any_volume(algorithm, seed):
    check_random_cases(seed, algorithm, TARGETS[seed % len(TARGETS)], kind=VolumeCases)


def check_ranged(layer, algorithm, seed, tolerance=1e-4):
    rng = random.Random(seed)

    def choose(call, target):
        for template in candidates(call.workload, target):
            if template.algorithm == algorithm:
                return Choice(call.workload, template, rng.choice(list(template.space())))
        return Choice(call.workload)

    dim = {name: "1..2" if name == "batch" else "1..19@12" for name in layer.dim}
    guarded = Guarded(layer.model, TARGETS[seed % len(TARGETS)], choose=choose, dim=dim)
    assert algorithm in [each.algorithm for each in guarded.choices.values()]
    dimensions = guarded.lowered.graph.dimensions
    for pick in (min, max, *[rng.choice] * 6):
        feeds = layer.feeds({each.name: int(pick(each.allowed)) for each in dimensions})
        outputs = guarded.run(feeds, at_end=rng.random() < 0.6)
        for name, expected in reference(layer.model, feeds).items():
            assert_close(outputs[name], expected, tolerance)
    return guarded


@pytest.mark.parametrize(("algorithm", "seed"), seeds(ALGORITHMS, 4, ("depthwise", "winograd_f4")))
def test_one_kernel_serves_every_volume(algorithm, seed):
    check_ranged(VolumeLayer(algorithm, seed), algorithm, seed)


@pytest.mark.parametrize(("algorithm", "seed"), seeds(PLAIN, 4, ()))
def test_a_quantised_volume_has_exact_sums(algorithm, seed):
    guarded = check_ranged(VolumeLayer(algorithm, seed, QuantisedNet), algorithm, seed, 1e-6)
    anchors = [call.node.anchor for call in guarded.lowered.calls if call.node.anchor]
    assert anchors[-1].operands[0].dtype.size == 1


@pytest.mark.parametrize("algorithm", [slow_unless(a == "winograd_f2", a) for a in WINOGRAD])
@pytest.mark.parametrize("kernel", [[3, 3, 3], slow_unless(False, [3, 1, 1])], ids=str)
def test_the_guard_sees_every_plane_of_a_window(algorithm, kernel):
    net = Net()
    x = hostile_batch(net, 11, (11, 10, 13), MARKERS, 1e-4, [1] * 11)
    w = net.randn(9, 11, *kernel, scale=0.002)
    attrs = {"strides": [1] * 3, "dilations": [1] * 3, "pads": [n // 2 for n in kernel] * 2}
    y = net.op("Conv", net.input("x", x), net.const(w), **attrs)
    with forcing(algorithm, random.Random(0)):
        result = run(net.model(y), net.feeds)

    assert result.algorithms_with("Conv") == {algorithm}
    assert_right_for_its_window(result.outputs[y], x, w, attrs, 5e-4)


@pytest.mark.slow
def test_a_deep_window_is_sliced_by_rows():
    net, attrs = Net(), {"strides": [2] * 3, "dilations": [1] * 3, "pads": [1] * 6}
    x, w = net.randn(1, 160, 5, 6, 9), net.randn(40, 160, 3, 3, 3)
    y = net.op("Conv", net.input("x", x), net.const(w), **attrs)

    class Slicing(random.Random):
        def choice(self, schedules):
            return super().choice([each for each in schedules if each.order == 3])

    with forcing("direct", Slicing(0)):
        result = run(net.model(y), net.feeds)
    assert result.algorithms_with("Conv") == {"direct"}
    assert_close(result.outputs[y], float64.conv(x, w, **attrs))


@pytest.mark.parametrize(
    ("group", "stride", "algorithms"),
    [
        slow_unless(False, 1, 2, ("dense",)),
        (2, 2, ("grouped",)),
        slow_unless(False, 1, 1, ("winograd", "direct")),
        slow_unless(False, 2, 1, ("grouped",)),
        slow_unless(False, 32, 1, ("depthwise",)),
    ],
)
def test_a_transposed_convolution_takes_a_template(group, stride, algorithms):
    net = Net()
    x, w = net.input("x", net.randn(2, 32, 4, 5, 6)), net.weight(32, 32 // group, 3, 2, 3)
    attrs = {"strides": [stride] * 3, "pads": [1, 0, 2, 0, 1, 1], "dilations": [2, 1, 1]}
    y = net.op("ConvTranspose", x, w, net.weight(32), group=group, **attrs)
    result = check(net.model(y), net.feeds, strict_speed=True)
    assert any(name.startswith(algorithms) for name in result.algorithms)
