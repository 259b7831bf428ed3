"""On a GPU too, Winograd's algorithm gives what direct convolution does."""

import math

import pytest
from hostile_images import check_guard, check_that_only_spoiled_tiles_are_guarded
from support import slow_unless

SMALL = [([3, 3], 1), ([1, 3], 1), ([2, 3], 1), ([3], 1)]
LARGE = [([5, 5], 1), ([1, 7], 1), ([7, 1], 1)]
KINDS = [("winograd_f2_cuda", "fp32"), ("winograd_f4_cuda", "fp32"), ("winograd_f2_cuda", "fp16")]


@pytest.mark.parametrize(("algorithm", "precision"), KINDS)
@pytest.mark.parametrize("seed", [slow_unless(seed == 0, seed) for seed in range(3)])
def test_each_output_is_right_for_its_own_window(driver, algorithm, precision, seed):
    if precision == "fp16":  # these fit half, but the last marker's transform does not
        limits = {"markers": (math.nan, -9999, 6e4), "faint": 1e-2, "tolerance": 2e-2}
        check_guard(
            algorithm, SMALL[: 4 if seed else 1], seed, target="cuda", precision="fp16", **limits
        )
    else:
        layers = SMALL + LARGE[algorithm == "winograd_f4_cuda" :]
        check_guard(algorithm, layers if seed else layers[::4], seed, target="cuda")


@pytest.mark.parametrize(
    ("algorithm", "precision"), [slow_unless(n == 1, *kind) for n, kind in enumerate(KINDS)]
)
def test_only_spoiled_tiles_are_guarded(driver, algorithm, precision):
    check_that_only_spoiled_tiles_are_guarded(algorithm, target="cuda", precision=precision)
