"""The scale that each element's error is measured against."""

import numpy as np
import pytest

from packager.commands.checking.comparison import compare
from packager.ir.dtype import DType
from packager.ir.graph import TensorType
from packager.support.tolerance import HALF, HALF_MODEL, SINGLE, error_scales
from packager.topi.workload import Argument
from packager.tune.measure.operands import UNWRITTEN, Operand

ROWS, COLUMNS = np.indices((60, 40))


def softmax(z):
    return (powers := np.exp(z - z.max(-1, keepdims=True))) / powers.sum(-1, keepdims=True)


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


# Each makes an output from standard normal values. Damage reaches only the first argument.
OUTPUTS = {
    "plain": lambda z, _: z,
    "tiny": lambda z, _: z * 1e-12,
    "huge": lambda z, _: z * 1e12,
    "few": lambda z, _: z[0, :4] * 10,
    "one mask value": lambda z, _: np.where(ROWS + COLUMNS == 0, -1e9, z),
    "huge values of every size": lambda z, _: np.where(ROWS == 0, 2.0**COLUMNS, z),
    "causal": lambda z, _: np.where(ROWS < COLUMNS, -3e38, z),
    "masks that add up": lambda z, _: z - 1e4 * (ROWS < COLUMNS) - 1e4 * (COLUMNS > 20),
    "masks times a gain": lambda z, b: (z - 1e9 * (COLUMNS > 15)) * 2 ** np.tanh(COLUMNS / 9 - 3),
    "masks in a running sum": lambda z, _: np.cumsum(z - 1e4 * (COLUMNS > 15), axis=1),
    "masks through a linear layer": lambda z, b: np.where(ROWS < 20, z, 1e9 * b),
    "nearly all masked": lambda z, _: z - 1e9 * (ROWS + COLUMNS > 1),
    "mostly masked by -100": lambda z, _: z - 100 * (ROWS % 4 + COLUMNS % 4 > 0),
    "sparse": lambda z, _: np.maximum(z - 2, 0),
    "sparse and masked": lambda z, _: np.maximum(z - 2, 0) - 1e9 * (ROWS < COLUMNS),
    "softmax": lambda z, _: softmax(4 * z),
    "softmax with a favourite": lambda z, _: softmax(z + 7 * (COLUMNS == 0)),
    "gated": lambda z, _: (4 * z - 6) * sigmoid(4 * z - 6),
    "broadcast": lambda z, _: np.broadcast_to(10 * z.reshape(-1), (16, z.size)),
    "a score beside boxes": lambda z, b: np.where(COLUMNS < 39, 300 * b, sigmoid(z)),
    "low scores beside boxes": lambda z, b: np.where(COLUMNS < 4, 300 * b, sigmoid(z - 4)),
    "scores after boxes": lambda z, b: np.where(ROWS < 45, 300 * b, sigmoid(z)).reshape(-1),
}


@pytest.mark.parametrize("name", OUTPUTS)
@pytest.mark.parametrize(
    ("accuracy", "noise"), [(SINGLE, 3e-6), (HALF, 1e-3)], ids=["single", "half"]
)
def test_rounding_passes_and_other_values_fail(name, accuracy, noise):
    output = OUTPUTS[name]
    for seed in range(20):
        z, boxes, other, *errors = np.random.default_rng(seed).standard_normal((5, *ROWS.shape))
        expected = output(z, boxes)
        rounded = output(z + noise * errors[0], boxes + noise * errors[1])
        assert compare(rounded, expected, accuracy).fault is None, seed
        assert compare(output(other, boxes), expected, accuracy).fault, seed


@pytest.mark.parametrize("name", OUTPUTS)
def test_no_scale_is_above_the_largest_value(name):
    expected = OUTPUTS[name](*np.random.default_rng(0).standard_normal((2, *ROWS.shape)))
    for accuracy in (SINGLE, HALF, HALF_MODEL):
        assert error_scales(expected, accuracy).max() <= np.abs(expected).max()


def test_a_mask_does_not_change_the_error_of_the_rest():
    z, noise = np.random.default_rng(0).standard_normal((2, 50))
    alone = compare(z + 0.01 * noise, z)
    mask = np.full(150, -1e9)
    assert compare(np.append(z + 0.01 * noise, mask), np.append(z, mask)) == alone


def test_the_tuner_sees_past_a_mask():
    operand = Operand(Argument(TensorType(DType.FLOAT32, (8, 8)), (1, 10), is_constant=False))
    expected = np.full(operand.bytes, UNWRITTEN, np.uint8)
    operand.tensor(expected)[...] = np.random.default_rng(0).standard_normal((8, 8))
    operand.tensor(expected)[0, 1:] = -1e9
    actual, tolerances = expected.copy(), operand.tolerances(expected)
    operand.tensor(actual)[2] += 1e-5
    assert operand.mismatches(actual, expected, tolerances) == 0
    operand.tensor(actual)[3] += 0.1
    assert operand.mismatches(actual, expected, tolerances) == 8
