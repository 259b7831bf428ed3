"""On a GPU too, a deep GEMM is summed in blocks."""

from functools import partial

import deep_gemms
import pytest
from deep_gemms import check_deep
from support import run, slow_unless
from test_cuda_kernels import choosing


@pytest.mark.parametrize("level", [0, 3])
@pytest.mark.parametrize(
    "case", [slow_unless(case is deep_gemms.matmul, case) for case in deep_gemms.ALL]
)
def test_equal_values_add_up(driver, case, level):
    check_deep(partial(run, target="cuda", opt_level=level), case)


def test_threads_that_do_not_share_the_depth_take_many_splits(driver):
    with choosing(lambda _, schedule: schedule.slices <= 2):
        result = check_deep(partial(run, target="cuda"), deep_gemms.matmul)
    assert result.graph["nodes"][0]["schedule"]["splits"] > 32
