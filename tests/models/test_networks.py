"""Whole networks against onnxruntime."""

import pytest
from networks import LIGHT_MODELS, light_model, retinaface, tensorflow_mobilenet
from support import LEVELS, RUNNABLE_TARGETS, check, slow_unless

TOLERANCE = 1e-3
QUICK = {("squeezenet", 0), ("resnet50", 3)}


@pytest.mark.parametrize(
    ("name", "level"),
    [slow_unless((name, n) in QUICK, name, n) for name in LIGHT_MODELS for n in LEVELS],
)
def test_classifier(name, level):
    result = check(*light_model(name), TOLERANCE, opt_level=level)
    (logits,) = result.outputs.values()
    assert logits.std() > 0.01 * abs(logits).max(), "equal outputs would prove little"
    if level == 3:
        assert "generic" not in result.algorithms_with("Conv")


@pytest.mark.parametrize(
    ("height", "width", "batch", "level", "target"),
    [
        (96, 128, 1, 0, "host"),
        (107, 75, 2, 3, "host"),
        *(slow_unless(False, 107, 75, 3, level, "host") for level in LEVELS),
        *(slow_unless(False, 480, 640, 1, 3, target) for target in RUNNABLE_TARGETS),
    ],
)
@pytest.mark.slow
def test_detector_with_several_outputs(height, width, batch, level, target):
    result = check(*retinaface(height, width, batch), TOLERANCE, opt_level=level, target=target)
    if level == 3:
        assert {"chain", "pointwise"} <= set(result.algorithms)
        assert "generic" not in result.algorithms_with("Conv")
        assert not any("BatchNormalization" in ops for ops in result.kernels)


@pytest.mark.parametrize(
    ("height", "width", "batch", "thinning", "level"),
    [
        (64, 96, 1, 4, 0),
        (96, 72, 3, 4, 3),
        *(slow_unless(False, 224, 224, 1, 1, level) for level in LEVELS),
    ],
)
def test_model_converted_from_tensorflow(height, width, batch, thinning, level):
    model, feeds = tensorflow_mobilenet(height, width, batch, thinning)
    result = check(model, feeds, TOLERANCE, opt_level=level)
    if level == 3:
        body = [ops for ops in result.kernels if "Clip" in ops]
        assert sum("+".join(ops).count("Conv+Clip") for ops in body) == 27
        assert "chain" in result.algorithms
        assert len(result.kernels) <= len(body) + 3, "the first Pad, the mean and the classifier"
