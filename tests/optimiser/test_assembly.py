"""The templates' inner loops, read from the assembly, so that no such CPU is needed."""

from functools import cache

import pytest

from benchmarks import inner_loops

GEMMS = {"pointwise", "winograd", "direct", "dense"}
gemm_loops = cache(inner_loops.gemm_loops)


@pytest.mark.parametrize(
    "target",
    [
        *("x86-64-v3", "aarch64", "armv7"),
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("x86-64-v4", "armv7-vfpv4", "neoverse-n1", "raspberry-pi-2")
        ),
    ],
)
def test_inner_loops_are_vector_multiply_adds_in_registers(target):
    found = gemm_loops(target)

    assert set(found) == {*GEMMS, "depthwise"}
    for algorithm, loops in found.items():
        assert loops, algorithm
        for loop in loops:
            assert not loop.spills and not loop.calls, (algorithm, loop.instructions)
        main = max(loops, key=lambda loop: len(loop.multiply_adds))
        assert len(main.multiply_adds) >= 0.45 * len(main.instructions), main.instructions
        if algorithm in GEMMS and not target.startswith("x86"):
            assert main.by_lane == main.multiply_adds


@pytest.mark.parametrize(("target", "fuses"), [("armv7", False), ("armv7-vfpv4", True)])
def test_armv7_fuses_only_with_vfpv4(target, fuses):
    """qemu would run the fused instruction on any ARMv7, so only the assembly can tell."""
    loops = [loop for loops in gemm_loops(target).values() for loop in loops]

    assert any(line.startswith("vfma") for loop in loops for line in loop.instructions) == fuses
