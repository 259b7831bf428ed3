"""The places where an operator's result must hold: each opt level, on the CPU and on CUDA."""

import pytest
from support import LEVELS

_QUICK = {("host", 0), ("host", 3), ("cuda", 3)}


@pytest.fixture(
    params=[
        pytest.param(
            (target, level),
            id=f"{target}-O{level}",
            marks=[
                *[pytest.mark.slow] * ((target, level) not in _QUICK),
                *[pytest.mark.gpu] * (target == "cuda"),
            ],
        )
        for target in ("host", "cuda")
        for level in LEVELS
    ]
)
def device(request):
    """Keywords for `packager.build`."""
    target, level = request.param
    if target == "cuda":
        target = f"cuda -arch=sm_{request.getfixturevalue('driver').architecture}"
    return {"target": target, "opt_level": level}
