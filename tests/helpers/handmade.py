"""Plans made by hand from the kernels in c/kernels.c, to test the runtime without the compiler."""

import functools
import os
import platform
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import numpy as np
from paths import HELPERS, ROOT

from packager.emit.cache import cache_entry
from packager.ir.dtype import DType
from packager.plan.plan import Address, Param, Plan, Port, Region, Step, Variant
from packager.target import resolve_target

C_FILES = Path(__file__).parent / "c"
TARGET = resolve_target("aarch64" if platform.machine() == "aarch64" else "x86-64-v2")

AWKWARD_NAMES = (
    'a "quoted" \\ name',
    "*/ #error /*",
    "%s%n%d",
    "two\nlines\\",
    "??/ ??) ${name}",
    "größe→1",
    "a/b",
    "a_b",
    "int",
    "nul\0inside",
)


def zig_cc(*arguments, driver="cc"):
    """Compile with clang from the ziglang wheel, sharing the stubs that builds have cached."""
    with tempfile.TemporaryDirectory() as folder:
        key = f"zig-{metadata.version('ziglang')}-{TARGET.link_triple}"
        caches = {
            "ZIG_GLOBAL_CACHE_DIR": str(cache_entry(key, Path(folder))),
            "ZIG_LOCAL_CACHE_DIR": folder,
        }
        command = [sys.executable, "-m", "ziglang", driver, "-target", TARGET.link_triple, "-O2"]
        subprocess.run([*command, *arguments], env=os.environ | caches, check=True)


@functools.cache
def kernel_object():
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "kernels.o"
        zig_cc("-g0", "-fPIC", "-c", C_FILES / "kernels.c", "-o", output)
        return output.read_bytes()


def run_python(script, *arguments, **options):
    """Run a script in a fresh process, which can import this module, and return what it prints."""
    paths = [str(HELPERS), str(ROOT)]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | options.pop("env", {})
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    result = subprocess.run(
        command, capture_output=True, text=True, env=env, timeout=300, **options
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def input_at(index, offset=0):
    return Address(Region.INPUT, offset, index)


def output_at(index, offset=0):
    return Address(Region.OUTPUT, offset, index)


def arena_at(offset):
    return Address(Region.ARENA, offset)


def params_at(offset):
    return Address(Region.PARAMS, offset)


def step(symbol, tasks, *arguments, name=None, failures=()):
    return Step(
        name=symbol if name is None else name,
        ops=("Add",),
        algorithm="generic",
        schedule={"rows": 2},
        schedule_source="default",
        symbol=symbol,
        tasks=tasks,
        arguments=arguments,
        failures=failures,
        flops=tasks,
        output_shape=(tasks,),
    )


def plan(inputs=(), outputs=(), steps=(), params=(), name="net", arena=0, scratch=64):
    variant = Variant(TARGET, tuple(inputs), tuple(outputs), tuple(steps), arena, scratch)
    return Plan(name, 3, (variant,), tuple(params), (kernel_object(),) if steps else ())


def retargeted(plan, target):
    return replace(plan, variants=tuple(replace(each, target=target) for each in plan.variants))


def adding_plan(addend=1.0, name="net", size=8):
    """y = x + addend + addend, through the arena."""
    return plan(
        inputs=[Port("x", DType.FLOAT32, (size,))],
        outputs=[Port("y", DType.FLOAT32, (size,))],
        steps=[
            step("add", size, input_at(0), params_at(64), arena_at(0)),
            step("add", size, arena_at(0), params_at(64), output_at(0)),
        ],
        params=[Param(64, np.full(size, addend, np.float32))],
        name=name,
        arena=4 * size,
    )
