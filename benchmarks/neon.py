"""Estimate how near the AArch64 inner loops come to the multiply-add peak, with llvm-mca.

    python -m benchmarks.neon [--llvm-mca PROGRAM]

These are a simulator's figures for data in L1, and no measurement.
"""

from __future__ import annotations

import argparse
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence

from benchmarks.inner_loops import Loop, gemm_loops
from benchmarks.tables import markdown
from packager import PackagerError
from packager.commands.console.exits import exit_status

_CORES = ("neoverse-n1", "cortex-a57", "cortex-a55", "cortex-a53")
_ITERATIONS = 300
_INDEPENDENT = tuple(f"fmla v{register}.4s, v30.4s, v31.s[0]" for register in range(24))


def _cycles(program: str, core: str, lines: Sequence[str]) -> float:
    command = [program, "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={_ITERATIONS}"]
    result = subprocess.run(
        command, input="\n".join(lines), text=True, capture_output=True, check=False
    )
    found = re.search(r"Total Cycles:\s+(\d+)", result.stdout)
    if not found:
        raise PackagerError(f"{program} failed: {result.stderr.strip()}\n  use llvm-mca 22")
    return int(found[1]) / _ITERATIONS


def _share_of_peak(program: str, core: str, loop: Loop) -> float:
    """The peak is what the same model gives for nothing but independent multiply-adds."""
    least = _cycles(program, core, _INDEPENDENT) / len(_INDEPENDENT) * len(loop.multiply_adds)
    return least / _cycles(program, core, [f"{loop.label}:", *loop.instructions])


def main() -> None:
    parser = argparse.ArgumentParser(description="Estimate the AArch64 inner loops' efficiency.")
    parser.add_argument("--llvm-mca", default="llvm-mca-22", metavar="PROGRAM")
    program = parser.parse_args().llvm_mca
    if not shutil.which(program):
        raise PackagerError(f"{program} is not installed\n  install LLVM, or give --llvm-mca")
    shares = {
        core: {
            algorithm: _share_of_peak(program, core, max(loops, key=lambda x: len(x.multiply_adds)))
            for algorithm, loops in gemm_loops(f"aarch64-{core}").items()
        }
        for core in _CORES
    }
    algorithms = list(shares[_CORES[0]])
    rows = [[core, *(f"{shares[core][name]:.0%}" for name in algorithms)] for core in _CORES]
    print(markdown(["core", *algorithms], rows))


if __name__ == "__main__":
    sys.exit(exit_status(main))
