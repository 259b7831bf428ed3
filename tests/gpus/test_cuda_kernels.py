"""The GPU's templates, forced, with random schedules and shapes, and its generic tier."""

import random
import re
from unittest import mock

import float64
import numpy as np
import pytest
from support import Net, assert_close, check, run
from template_cases import CHANNELS, ENDINGS, Cases, forcing

from packager.topi.selection import CUDA_TEMPLATES, Choice, candidates, default_choice

HALF_TOLERANCE = 5e-3
# Loads go through the registers on the first two. The last two have tensor cores.
ARCHITECTURES = (62, 75, 90)
QUICK = {
    "implicit_gemm": [("fp32", 62), ("fp32", 90), ("fp16", 75)],
    "dense_cuda": [("fp32", 62), ("fp16", 90)],
    "matvec_cuda": [("fp16", 90)],
    "attention_cuda": [],
    "depthwise_cuda": [("fp32", 90), ("fp16", 75)],
    "winograd_f2_cuda": [("fp16", 90)],
    "winograd_f4_cuda": [("fp32", 62)],
    "reduction_cuda": [("fp32", 90)],
}


def target_for(driver, architecture):
    driver.require(architecture)
    return {"target": f"cuda -arch=sm_{architecture}", "target_host": "host"}


class CudaCases(Cases):
    def implicit_gemm(self, name):
        if self.chance(0.1):
            return self.conv(name, [2, 1, 3], 3, 10, is_plain=True)
        return self.pick((self.direct, self.direct, self.pointwise, self.grouped))(name)

    def depthwise_cuda(self, name):
        return self.depthwise(name)

    def dense_cuda(self, name):
        return self.dense(name)

    def matvec_cuda(self, name):
        outer = self.pick(((1,), (1,), (2,), (7,), (2, 3)))
        depth, columns = self.pick((*CHANNELS, 300, 1100)), self.pick((*CHANNELS, 300))
        a = self.source((*outer, depth), self.pick((0, len(outer), len(outer))))
        b = self.constant(depth, columns, scale=depth**-0.5)
        return self.op(a.value @ b.value, "MatMul", a, b, name=name), len(outer)

    def attention_cuda(self, name):
        return self.attention(name, self.pick((None, None, 1, 3)))

    def winograd_f2_cuda(self, name):
        kernel = self.pick([[3, 3]] * 4 + [[1, 3], [3, 1], [3], [2, 3]])
        channels, filters = self.pick(CHANNELS[4:]), self.pick(CHANNELS)
        return self.conv(name, kernel, channels, filters, is_plain=True)

    def winograd_f4_cuda(self, name):
        return self.winograd_f4(name)

    def reduction_cuda(self, name):
        shape = [self.pick((1, 2, 3)), self.pick((1, 5, 12, 40)), self.pick((1, 3, 8))]
        axis = self.pick((1, 2))
        shape[axis] = self.pick((17, 32, 49, 100, 197, 768, 4100))
        x = self.source(shape, self.pick((1, 2)))
        kind, v = self.pick(("Softmax", "LayerNormalization", "ReduceMean", "ReduceMax")), x.value
        if kind == "Softmax":
            y = np.exp(v) / np.exp(v).sum(axis, keepdims=True)
            return self.op(y, kind, x, axis=axis, name=name), 2
        if kind == "LayerNormalization":
            axes, scale = tuple(range(axis, 3)), self.constant(*shape[axis:])
            y = (v - v.mean(axes, keepdims=True)) / np.sqrt(v.var(axes, keepdims=True) + 1e-5)
            return self.op(y * scale.value, kind, x, scale, axis=axis, name=name), 2
        y = (np.mean if kind == "ReduceMean" else np.max)(v, axis, keepdims=True)
        return self.op(y, kind, x, self.net.ints(axis), name=name), 2


def forced_cases():
    for algorithm in CUDA_TEMPLATES:
        has_half = algorithm not in ("winograd_f4_cuda", "reduction_cuda")
        has_tf32 = algorithm in ("implicit_gemm", "dense_cuda", "attention_cuda")
        for precision in ("fp32", "fp16", "tf32")[: 1 + has_half + has_tf32]:
            for architecture in ARCHITECTURES[-1:] if precision == "tf32" else ARCHITECTURES:
                for seed in range(3):
                    is_quick = not seed and (precision, architecture) in QUICK[algorithm]
                    marks = () if is_quick else pytest.mark.slow
                    yield pytest.param(algorithm, precision, architecture, seed, marks=marks)


@pytest.mark.parametrize(("algorithm", "precision", "architecture", "seed"), list(forced_cases()))
def test_any_schedule_computes_any_shape(driver, algorithm, precision, architecture, seed):
    cases = CudaCases(f"{algorithm} {precision} {architecture} {seed}")
    added = [cases.add(algorithm, f"case {n}", ending) for n, ending in enumerate(ENDINGS)]
    model = cases.net.model(*(y.name for y, _ in added), opset=19)
    with forcing(algorithm, cases.random):
        result = run(
            model, cases.net.feeds, precision=precision, **target_for(driver, architecture)
        )

    calls = [node for node in result.graph["nodes"] if node["algorithm"] == algorithm]
    assert len(calls) == len(added)
    for (y, description), call in zip(added, calls, strict=True):
        try:
            assert result.outputs[y.name].dtype == np.float32
            tolerance = 1e-4 if precision == "fp32" else HALF_TOLERANCE
            assert_close(result.outputs[y.name], y.value, tolerance)
        except AssertionError as failure:
            failure.add_note(f"{description}\n{call}")
            raise


def choosing(wanted):
    """A context in which builds take the best schedule of those that `wanted` accepts."""

    def choose(workload, target):
        options = [
            (template.cycles(schedule), Choice(workload, template, schedule))
            for template in candidates(workload, target)
            for schedule in template.space()
            if wanted(template.algorithm, schedule)
        ]
        return min(options, key=lambda x: x[0])[1] if options else default_choice(workload, target)

    return mock.patch("packager.pipeline.default_choice", choose)


@pytest.mark.parametrize(("precision", "architecture"), [("fp32", 62), ("fp16", 90)])
def test_a_depth_shared_among_warps_and_blocks_adds_up(driver, precision, architecture):
    net = Net()
    x, w = net.randn(3, 1100), net.randn(1100, 20)
    y = net.op("Relu", net.op("MatMul", net.input("x", x), net.const(w)))
    with choosing(
        lambda name, s: name == "dense_cuda" and s.splits == 3 and s.slices > 1 and s.stages > 1
    ):
        result = run(
            net.model(y), net.feeds, precision=precision, **target_for(driver, architecture)
        )

    assert result.graph["nodes"][0]["schedule"]["splits"] == 3
    expected = np.maximum(x.astype(np.float64) @ w, 0)
    assert_close(result.outputs[y], expected, HALF_TOLERANCE if precision == "fp16" else 1e-5)


@pytest.mark.slow
def test_a_deep_pipeline_takes_more_shared_memory_than_a_kernel_may_declare(driver, tmp_path):
    net = Net()
    x, w = net.randn(130, 200), net.randn(200, 130)
    y = net.op("MatMul", net.input("x", x), net.const(w))
    with choosing(lambda _, s: (s.rows, s.columns, s.depth, s.stages) == (128, 128, 16, 4)):
        result = run(net.model(y), net.feeds, dump_ir=tmp_path, **target_for(driver, 80))

    (kernel,) = tmp_path.glob("*.ptx")
    assert ".extern .shared" in kernel.read_text()
    assert_close(result.outputs[y], x.astype(np.float64) @ w, 1e-5)


def test_a_long_row_is_shared_among_blocks(driver):
    net = Net()
    x = net.input("x", net.randn(2, 4099))
    outputs = net.op("LogSoftmax", x), net.op("ReduceSumSquare", x)
    with choosing(lambda _, schedule: schedule.parts > 1):
        result = check(net.model(*outputs), net.feeds, target="cuda")
    assert [node["schedule"]["parts"] for node in result.graph["nodes"]] == [4, 4]


def test_weights_that_come_at_run_time_get_the_implicit_gemm(driver):
    net = Net()
    x, w = net.input("x", net.randn(2, 12, 7, 9)), net.input("w", net.randn(10, 6, 3, 2))
    model = net.model(net.op("Conv", x, w, group=2, pads=[1, 0, 2, 1]))
    assert "implicit_gemm" in check(model, net.feeds, target="cuda").algorithms


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["winograd_f2_cuda", "winograd_f4_cuda"])
@pytest.mark.parametrize("seed", range(2))
def test_inceptions_unpadded_convolution_with_any_schedule(driver, algorithm, seed):
    net = Net()
    x, w = net.randn(1, 80, 73, 73), net.randn(192, 80, 3, 3)
    attrs = {"strides": [1, 1], "dilations": [1, 1], "pads": [0] * 4}
    y = net.op("Conv", net.input("x", x), net.const(w), **attrs)
    with forcing(algorithm, random.Random(seed)):
        result = run(net.model(y), net.feeds, target="cuda")

    assert algorithm in result.algorithms
    assert_close(result.outputs[y], float64.conv(x, w, **attrs))


def generic_kernels():
    """One of each kind that the generic tier writes, in several types."""
    net = Net()
    x, line = net.input("x", net.randn(2, 12, 10, 10)), net.input("line", net.randn(3, 2, 16))
    whole = net.op("Cast", net.op("Mul", x, net.const(20)), to=7)
    places = net.input("places", np.array([[1, 3], [0, 11], [1, 3]]))
    weights = net.weight(1, 32, 16), net.weight(1, 32, 8)
    outputs = [
        net.op("Less", net.op("Tanh", x), net.op("Sin", x)),
        net.op("Cast", x, to=10),
        net.op("Transpose", x, perm=[0, 2, 3, 1]),
        net.op("Transpose", net.op("Cast", whole, to=3), perm=[0, 3, 2, 1]),
        net.op("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4),
        net.op("Pad", x, net.ints(0, 0, 1, 2, 0, 0, 2, 1), mode="reflect"),
        net.op("ReduceSum", whole, net.ints(1, 2, 3)),
        net.op("ArgMax", net.op("Reshape", x, net.ints(2, -1)), axis=1),
        net.op("GatherND", x, places),
        net.op("ScatterND", x, places, net.const(net.randn(3, 10, 10)), reduction="add"),
        net.op("CumSum", x, net.const(1, np.int64)),
        net.op("Det", x),
        *net.op("TopK", x, net.ints(3), out=["best", "where"]),
        net.op("LSTM", line, *weights, hidden_size=8),
    ]
    return net.model(*outputs), net.feeds


@pytest.mark.parametrize("level", [0, pytest.param(3, marks=pytest.mark.slow)])
def test_the_generic_tier_and_the_routines(driver, level):
    result = check(*generic_kernels(), target="cuda", opt_level=level)
    assert level or set(result.algorithms) == {"generic"}


def test_heads_are_joined_a_vector_at_a_time(driver, tmp_path):
    net = Net()
    heads = net.op("Transpose", net.input("x", net.randn(3, 5, 8)), perm=[1, 0, 2])
    model = net.model(net.op("Reshape", heads, net.ints(5, 24)))
    check(model, net.feeds, 0, target="cuda", dump_ir=tmp_path)
    (kernel,) = tmp_path.glob("*.ptx")
    assert re.search(r"ld\.global\.nc\.(v4\.b32|v2\.b64)", kernel.read_text())


def small_network():
    net = Net()
    x = net.op("Relu", net.conv(net.input("x", net.randn(1, 3, 12, 12)), 3, 16, [3, 3]))
    y = net.conv(x, 16, 16, [3, 3], pads=[1] * 4, group=16)
    y = net.op("Add", net.conv(y, 16, 16, [3, 3], pads=[1] * 4), x)
    y = net.op("Concat", net.conv(y, 16, 5, [1, 1]), net.conv(y, 16, 11, [1, 1]), axis=1)
    y = net.op("MaxPool", y, kernel_shape=[2, 2], strides=[2, 2])
    y = net.op("Flatten", net.op("GlobalAveragePool", y))
    return net.model(net.op("Gemm", y, net.weight(10, 16), transB=1)), net.feeds


@pytest.mark.parametrize("level", [0, 3])
def test_half_precision_halves_what_is_stored(driver, level, tmp_path):
    options = {"opt_level": level, "dump_ir": tmp_path, **target_for(driver, 75)}
    half = check(*small_network(), HALF_TOLERANCE, precision="fp16", **options)

    (graph,) = tmp_path.glob("*store_half*")
    assert "float16[1, 16, 10, 10]" in graph.read_text()
    assert "float16[16, 16, 3, 3]" in graph.read_text()
    assert any("mma.sync" in path.read_text() for path in tmp_path.glob("*.ptx")) == bool(level)
    assert "winograd_f4_cuda" not in graph.read_text()
    assert not level or not any("Concat" in ops or "Identity" in ops for ops in half.kernels)


def test_half_precision_leaves_alone_what_would_outgrow_it(driver):
    net = Net()
    x = net.input("x", net.randn(6, 16))
    mask = np.zeros((6, 6), np.float32)
    mask[0] = mask[:, 4] = np.finfo(np.float32).min
    scores = net.op("MatMul", x, net.op("Transpose", x))
    weights = net.op("Softmax", net.op("Add", scores, net.input("mask", mask)))
    outputs = [net.op("MatMul", weights, x)]
    for scale in (1e6, 1e-8):
        stored = net.op("MatMul", x, net.const(net.randn(16, 8, scale=scale)))
        outputs.append(net.op("ReduceMax", stored, axes=[0]))
        outputs.append(net.op("MatMul", net.const(net.randn(5, 6, scale=scale)), weights))
    check(
        net.model(*outputs), net.feeds, HALF_TOLERANCE, precision="fp16", **target_for(driver, 75)
    )


@pytest.mark.parametrize("level", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_half_precision_leaves_alone_all_that_leads_from_a_matmul_to_a_softmax(driver, level):
    net = Net()
    # Half holds these factors exactly, but not their products.
    q, k = (net.input(name, np.float32(net.rng.integers(60, 63, (4, 6, 6)))) for name in "qk")
    padding = np.zeros((6, 6), np.float32)
    padding[0] = padding[:, 4] = np.finfo(np.float32).min
    scores = net.op("MatMul", q, k)
    masked = net.op("Add", net.op("MatMul", k, q), net.input("padding", padding))
    bias = net.input("bias", net.randn(2, 1, 6, 6))
    outputs = []
    for x in (scores, masked):
        by_head = net.op("Mul", net.op("Reshape", x, net.ints(2, 2, 6, 6)), net.const(2**-6))
        outputs.append(net.op("Softmax", net.op("Add", by_head, bias)))
    options = {"precision": "fp16", "opt_level": level, **target_for(driver, 75)}
    check(net.model(*outputs), net.feeds, 1e-4, **options)


@pytest.mark.parametrize("level", [pytest.param(0, marks=pytest.mark.slow), 3])
def test_a_tensor_stored_as_half_serves_any_reader(driver, level):
    net = Net()
    w = net.weight(8, 8)
    half = net.op("MatMul", net.input("x", net.randn(8, 8)), w)
    squared = net.op("Gemm", half, half, half)
    image, filters = (
        net.op("Reshape", x, net.ints(n, 4, -1, 2)) for x, n in ((half, 1), (squared, 4))
    )
    outputs = [
        net.op("Conv", image, filters, net.op("ReduceMean", filters, axes=[1, 2, 3], keepdims=0)),
        net.op("Gather", w, net.input("rows", np.array([1, -2]))),
        net.op("Relu", net.op("Concat", half, net.const(net.randn(8, 3)), squared, axis=1)),
        net.op("Softmax", net.op("Transpose", net.op("MatMul", half, w))),
    ]
    options = {"precision": "fp16", "opt_level": level, **target_for(driver, 80)}
    check(net.model(*outputs), net.feeds, HALF_TOLERANCE, **options)


def test_a_matmul_of_two_inputs_uses_tensor_cores(driver, tmp_path):
    net = Net()
    a, b = net.input("a", net.randn(2, 20, 36)), net.input("b", net.randn(2, 36, 24))
    options = {"precision": "fp16", "dump_ir": tmp_path, **target_for(driver, 75)}
    check(net.model(net.op("MatMul", a, b)), net.feeds, HALF_TOLERANCE, **options)
    (kernel,) = tmp_path.glob("*.ptx")
    assert "mma.sync" in kernel.read_text()
