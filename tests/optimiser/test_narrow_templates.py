"""Each dot instruction and weight format in each template, between guard pages."""

import random

import ml_dtypes
import numpy as np
import pytest
from guarded import Guarded
from narrow_cases import NarrowWeightsNet, QuantisedNet, with_rounded_operands
from ranged_cases import Layer, sizes_to_try
from support import Net, assert_close, reference, slow_unless

from packager.target import resolve_target
from packager.topi.selection import Choice, candidates

GEMMS = ("direct", "pointwise", "grouped", "chain", "prepared_pointwise", "dense", "dense_blocked")
X86 = ("x86-64-v4+avx512vnni+avx512bf16", "x86-64-v3+avxvnni", "x86-64-v4", "x86-64-v3")
ARM = ("aarch64+dotprod+i8mm+bf16+fp16fml", "aarch64+dotprod", "aarch64", "armv7")
_HOST = set(resolve_target("host").features)
TARGETS = [name for name in X86 if set(resolve_target(name).features) <= _HOST]
TARGETS += [*ARM, "x86-64-v2+avx", "x86-64-v1"]


class NarrowLayer(Layer):
    def grouped(self):
        return self.conv(self.kernel(), self.pick((4, 8, 20)), self.pick((6, 18)), group=3)

    def prepared_pointwise(self):
        """Padded channels keep the prologue apart, as do zero points, whose sums read it too."""
        self.net.has_weight_zero_points, channels = False, self.pick((8, 20, 64))
        x = self.net.op("Mul", self.image(channels), self.input("batch", channels, 1, 1))
        return self.finished(self.net.conv(x, channels, self.pick((6, 33, 48)), [1, 1]))

    def dense(self):
        depth, columns = self.pick((5, 24, 70)), self.pick((3, 17, 70))
        y = self.net.op(
            "MatMul", self.input("batch", "rows", depth), self.net.weight(depth, columns)
        )
        return self.net.op("Tanh", y)

    def dense_blocked(self):
        depth, columns = 32 * self.pick((1, 3, 37)), self.pick((64, 83, 300))
        y = self.net.op(
            "MatMul", self.input("batch", "rows", depth), self.net.weight(depth, columns)
        )
        return self.net.op("Add", y, self.input("batch", "rows", columns))


def cases(algorithms, count, quick):
    return [
        slow_unless((name, seed) in quick, name, seed)
        for name in algorithms
        for seed in range(count)
    ]


def run(layer, algorithm, seed, expected_of, precision="fp32", tolerance=1e-4):
    """With a random schedule. Half of the seeds have ranged sizes. Returns the layer's operands."""
    rng, target = random.Random(f"{algorithm} {seed}"), TARGETS[seed % len(TARGETS)]

    def choose(call, target):
        templates = candidates(call.workload, target)
        named = [each for each in templates if each.algorithm == algorithm] or templates
        if not named:
            return Choice(call.workload)
        return Choice(call.workload, named[0], rng.choice(list(named[0].space())))

    fixed = {
        name: rng.randint(2, 3) if name == "batch" else rng.randint(9, 30) for name in layer.dim
    }
    is_ranged = rng.random() < 0.5
    dim = layer.dim if is_ranged else fixed
    guarded = Guarded(layer.model, target, choose=choose, dim=dim, precision=precision)
    model, dimensions = expected_of(guarded.target), guarded.lowered.graph.dimensions
    for sizes in sizes_to_try(dimensions, rng, count=6) if is_ranged else [fixed]:
        feeds = layer.feeds(sizes)
        outputs = guarded.run(feeds, at_end=rng.random() < 0.7)
        for name, expected in reference(model, feeds).items():
            assert_close(outputs[name], expected, tolerance)
    nodes = (
        call.node
        for call in guarded.lowered.calls
        if guarded.choices[call.workload].algorithm.endswith((algorithm, "dense_block_scaled"))
    )
    return [str(value.dtype) for value in list(nodes)[-1].anchor.operands[:2]]


@pytest.mark.parametrize(
    ("algorithm", "seed"),
    cases(
        (*GEMMS, "depthwise", "pooling"),
        20,
        {("direct", 0), ("direct", 4), ("chain", 3), ("dense_blocked", 1)},
    ),
)
def test_integer_sums_are_exact(algorithm, seed):
    layer = NarrowLayer(algorithm, seed, QuantisedNet)
    operands = run(layer, algorithm, seed, lambda _: layer.model, tolerance=1e-6)
    assert operands[0].endswith("int8")


@pytest.mark.parametrize(
    ("algorithm", "seed"), cases((*GEMMS, "depthwise"), 20, {("dense", 0), ("dense_blocked", 3)})
)
def test_narrow_weights_are_widened_in_the_kernel(algorithm, seed):
    layer = NarrowLayer(algorithm, seed, NarrowWeightsNet, opset=21)
    x, weights = run(layer, algorithm, seed, lambda _: layer.model)
    assert x in ("float32", "int16")
    assert weights != "float32"


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(("algorithm", "seed"), cases(GEMMS, 10, {("pointwise", 0)}))
def test_precision_rounds_only_the_operands(algorithm, seed, precision):
    layer = NarrowLayer(algorithm, seed, Net)
    dtype = np.dtype(ml_dtypes.bfloat16 if precision == "bf16" else np.float16)

    def expected(target):
        has_dot = precision == "bf16" or "fp16fml" in target.features
        return with_rounded_operands(layer.model, dtype, has_dot)

    # In a chain, the last place of a sum can decide which way the next operand is rounded.
    tolerance = 4e-3 if algorithm == "chain" else 1e-4
    assert run(layer, algorithm, seed, expected, precision, tolerance)[1] == dtype.name
