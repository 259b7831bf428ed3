"""A damaged model gets a clear error, or the result that onnxruntime gives it."""

import math
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from capped import OutOfTime, allow_seconds, capped, forked
from mutants import classical_seeds, mutant, readable_weights, seeds
from support import Net, assert_close, check, reference

import packager
from conformance.cases import all_cases
from packager.import_.inputs import Bindings
from packager.pipeline import LoweringOptions, lower

SECONDS = 20  # for one mutant
BUILD_EVERY = 16  # the others go as far as the passes, and are computed by folding
MOST_ELEMENTS = 1 << 16  # of a tensor in a mutant that is run


def lowered(path, level, const=None):
    bindings = Bindings(const=const or {})
    return lower(path, LoweringOptions(bindings, level)).graph


def results(path, feeds, number):
    """None if it is too large to run, or takes other inputs."""
    level = (3, 3, 0, 1, 2)[number % 5]
    graph = lowered(path, level)
    given = {name: (array.dtype, array.shape) for name, array in feeds.items()}
    if given != {value.name: (value.dtype.numpy, value.shape) for value in graph.inputs} or any(
        math.prod(filter(None, value.shape)) > MOST_ELEMENTS for value in graph.values()
    ):
        return None
    if number % BUILD_EVERY:
        outputs = {name: value.data for name, value in lowered(path, 1, feeds).outputs.items()}
        return None if any(data is None for data in outputs.values()) else outputs
    packager.build(path, path.with_name("out"), opt_level=level)
    with packager.load(path.with_name("out"), threads=1) as model:
        return model.run(feeds)


def verdict(number, folder, pool):
    content, feeds = mutant(number, pool)
    (folder / "model.onnx").write_bytes(content)
    try:
        actual = results(folder / "model.onnx", feeds, number)
    except packager.PackagerError as error:
        if "report this" in str(error) or "out of memory" in str(error):
            raise
        return "refused"
    if actual is None:
        return "accepted"
    # onnxruntime itself crashes on some.
    expected = forked(reference, folder / "model.onnx", feeds, seconds=5)
    if expected is None:
        return "accepted"
    assert list(actual) == list(expected)
    is_open = leaves_values_open(onnx.ModelProto.FromString(content), feeds)
    for name, given in expected.items():
        is_float8 = actual[name].dtype.name.startswith("float8")  # onnxruntime gives its bytes
        array = given.view(actual[name].dtype) if is_float8 and given.dtype == np.uint8 else given
        assert (actual[name].dtype, actual[name].shape) == (array.dtype, array.shape)
        # What is all but zero is rounding alone.
        if not is_open and not np.allclose(actual[name], array, rtol=0, atol=1e-6):
            assert_close(actual[name], array, 2e-2 if array.dtype.itemsize == 2 else 1e-3)
    return "accepted" if is_open else "agreed"


def leaves_values_open(model, feeds):
    """Whether ONNX fails to say what the values are, so that runtimes differ."""
    nodes = model.graph.node
    attributes = [attribute for node in nodes for attribute in node.attribute]
    arrays = [*feeds.values(), *readable_weights(model).values()]
    numbers = [*arrays, *(np.array([each.f, *each.floats]) for each in attributes)]
    operators = {node.op_type for node in nodes}
    return (
        any(not (abs(x) < np.float32(1e30)).all() for x in numbers if x.dtype.kind not in "biu")
        or any(each.name == "sorted" and each.i != 1 for each in attributes)
        # A window is cut to whole numbers where it is 1 to within rounding.
        or any(each.name == "output_datatype" and each.i not in (1, 11) for each in attributes)
        or ("ReduceMean" in operators and not all(array.size for array in arrays))
    )


def campaign(numbers, pool=seeds):
    verdicts, failures = Counter(), {}
    warnings.simplefilter("error", RuntimeWarning)
    with tempfile.TemporaryDirectory() as folder:
        for number in numbers:
            allow_seconds(SECONDS)
            try:
                verdicts[verdict(number, Path(folder), pool)] += 1
            except (Exception, OutOfTime):  # noqa: BLE001 - this is what is being looked for
                failures[number] = traceback.format_exc(limit=-4)
    return verdicts, failures


@pytest.mark.filterwarnings("error")
def test_a_scale_that_would_overflow_the_weights_is_not_folded_into_them():
    net = Net()
    x = net.input("x", net.randn(1, 2, 3, 3, scale=1e-30))
    y = net.op("Conv", x, net.const(net.randn(2, 2, 1, 1, scale=1e20)))
    check(net.model(net.op("Mul", y, net.const(1e30))), net.feeds)


@pytest.mark.parametrize(
    "numbers",
    [
        range(400),
        *(
            pytest.param(range(n, n + 2000), marks=pytest.mark.slow)
            for n in range(400, 10400, 2000)
        ),
    ],
    ids=str,
)
def test_a_mutant_is_refused_or_right(numbers):
    all_cases()  # generated here, if they are not in the cache
    verdicts, failures = capped(campaign, numbers, seconds=SECONDS)
    assert not failures
    assert min(verdicts["refused"], verdicts["agreed"]) > len(numbers) / 10, verdicts


@pytest.mark.slow
def test_a_mutant_of_a_classical_model_is_refused_or_right():
    all_cases()
    verdicts, failures = capped(campaign, range(500), classical_seeds, seconds=SECONDS)
    assert not failures
    assert min(verdicts["refused"], verdicts["agreed"]) > 50, verdicts
