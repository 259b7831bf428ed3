"""ARM bundles under qemu, on two threads, against the references of the other tests."""

import emulation
import numpy as np
import onnx
import pytest
from edge_cases import CASES
from networks import mobilenet_v2, resnet18, retinaface
from random_graphs import random_graph
from support import Net, assert_close, check, reference, run, slow_unless
from template_cases import check_random_cases
from test_examples import IMAGES, MODEL
from test_networks import TOLERANCE
from test_published_models import MINILM, download, padded_batch

from conformance.cases import all_cases
from conformance.runner import Verdict, run_case, run_cases
from packager.topi.selection import TEMPLATES

EVERY_ARM = (*emulation.ARM, "armv7-vfpv4")
on_both = pytest.mark.parametrize("target", emulation.ARM)
QUICK_TEMPLATES = {
    "aarch64": set(TEMPLATES) - {"attention", "dense_blocked"},
    "armv7": {"dense", "depthwise", "direct", "winograd_f2"},
}


@pytest.mark.parametrize(
    ("seed", "target", "algorithm"),
    [
        slow_unless(n == 0 and name in QUICK_TEMPLATES.get(target, ()), n, target, name)
        for n in range(2)
        for target in EVERY_ARM
        for name in TEMPLATES
    ],
)
def test_any_schedule_computes_any_shape(seed, target, algorithm):
    check_random_cases(seed, algorithm, target, threads=2)


def side_by_side(names):
    """The edge cases as one model, each a function with its own opset, and what it should give."""
    graph, functions, feeds, expected = onnx.GraphProto(name="cases"), [], {}, {}
    for name in names:
        net = Net(list(name.encode()))
        model = CASES[name](net)
        outputs = reference(model, net.feeds)
        constants = [
            onnx.helper.make_node("Constant", [], [tensor.name], value=tensor)
            for tensor in model.graph.initializer
        ]
        body = [*constants, *model.graph.node]
        functions.append(
            onnx.helper.make_function("case", name, net.feeds, outputs, body, model.opset_import)
        )
        given, results = (
            {f"{name}/{side}/{key}": x for key, x in arrays.items()}
            for side, arrays in (("in", net.feeds), ("out", outputs))
        )
        graph.node.append(onnx.helper.make_node(name, given, results, domain="case"))
        feeds |= given
        expected |= results
    for name, x in feeds.items():
        dtype = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, x.shape))
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in expected)
    opsets = [onnx.helper.make_opsetid("case", 1)]
    return onnx.helper.make_model(graph, functions=functions, opset_imports=opsets), feeds, expected


@pytest.mark.parametrize(
    ("share", "level", "target"),
    [
        slow_unless(level == 3 and n % 2 == number, n, level, target)
        for n in range(4)
        for level in (0, 3)
        for number, target in enumerate(emulation.ARM)
    ],
)
def test_edge_cases(share, level, target):
    model, feeds, expected = side_by_side(list(CASES)[share::4])
    actual = run(model, feeds, target=target, opt_level=level).outputs
    assert list(actual) == list(expected)
    for name, array in expected.items():
        assert actual[name].dtype == array.dtype, name
        try:
            assert_close(actual[name], array)
        except AssertionError as failure:
            failure.add_note(name)
            raise


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_random_graph(seed):
    check(*random_graph(seed), target=EVERY_ARM[seed % len(EVERY_ARM)])


@pytest.mark.parametrize("target", EVERY_ARM)
def test_the_demo_model(target):
    *pixels, digit = np.loadtxt(IMAGES, np.float32, delimiter=",", max_rows=1)
    result = check(MODEL, {"image": np.reshape(pixels, (1, 1, 8, 8))}, target=target)
    [scores] = result.outputs.values()
    assert scores.argmax() == digit


@pytest.mark.parametrize("target", ["aarch64", slow_unless(False, "armv7")])
def test_the_detector(target):
    result = check(*retinaface(75, 107), TOLERANCE, target=target)
    assert {"direct", "depthwise", "pointwise"} <= set(result.algorithms)
    assert any(node["tasks"] > 1 for node in result.graph["nodes"]), "one thread did it all"


@pytest.mark.slow
@on_both
def test_resnet18(target):
    result = check(*resnet18(96), TOLERANCE, target=target)
    assert any(algorithm.startswith("winograd") for algorithm in result.algorithms)


@pytest.mark.slow
@on_both
def test_mobilenet_v2(target):
    result = check(*mobilenet_v2(96), TOLERANCE, target=target)
    assert {"chain", "pointwise"} <= set(result.algorithms)
    assert "generic" not in result.algorithms_with("Conv")


@pytest.mark.slow
@on_both
def test_minilm(target):
    sizes = {"batch_size": 3, "sequence_length": 16}
    model = download(MINILM, "model.onnx")
    result = check(model, padded_batch(), TOLERANCE, target=target, dim=sizes)
    assert "dense_blocked" in result.algorithms
    assert "generic" not in result.algorithms_with("MatMul")


@pytest.mark.slow
@pytest.mark.parametrize("share", range(4))
def test_the_conformance_cases_on_aarch64(share):
    options = {"target": "aarch64", "runner": emulation.plainest_runner("aarch64")}
    results = list(run_cases(all_cases()[share::4], 3, jobs=1, batch=32, **options))
    faults = {c.name: o.detail for c, o in results if o.verdict in (Verdict.WRONG, Verdict.CRASH)}
    assert not faults
    for case, outcome in results:
        if outcome.verdict is Verdict.REFUSED:
            assert run_case(case, 3) == outcome, "it is refused only for ARM"
    assert sum(o.verdict is Verdict.PASS for _, o in results) >= 0.9 * len(results)
