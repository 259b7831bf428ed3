"""Runs a model's kernels in another process, with unreadable pages around every buffer.

A bundle packs its intermediates and its weights side by side, where a stray access shows nothing.
"""

from contextlib import closing
from dataclasses import replace

import emulation
import numpy as np
from handmade import C_FILES

from packager.backends import CPU
from packager.emit.link import link_module
from packager.import_.inputs import Bindings
from packager.ir import sizes
from packager.kernel.llvm.compiler import Compiler
from packager.pipeline import LoweringOptions, device_of, lower
from packager.plan.plan import Region
from packager.plan.program import packed_arguments
from packager.remote.abi import Abi
from packager.remote.driver import Driver
from packager.remote.site import site_of
from packager.target import resolve_target
from packager.topi.selection import default_choice

_POISON = 0xFF  # NaN, so that what a kernel reads without anyone having written it shows too
_FINDER = """
__attribute__((visibility("default"))) packager_kernel *const guarded_kernels[] = {{{}}};
"""


class Guarded:
    def __init__(self, model, target, level=3, choose=None, dim=None, precision="fp32"):
        """`choose(call, target)` gives a call its schedule."""
        self.target = resolve_target(target, precision=precision)
        self.lowered = lower(
            model, LoweringOptions(Bindings(dim=dim or {}), level, device=device_of(self.target))
        )
        choose = choose or (lambda call, target: default_choice(call.workload, target))
        workloads = {call.workload: call for call in self.lowered.calls}
        self.choices = {workload: choose(call, self.target) for workload, call in workloads.items()}
        symbols = [f"kernel{number}" for number in range(len(workloads))]
        self.codes = {
            workload: CPU.code(choice, self.target, symbol)
            for (workload, choice), symbol in zip(self.choices.items(), symbols, strict=True)
        }
        with Compiler(self.target) as compiler:
            pending = [compiler.submit(code.text) for code in self.codes.values()]
            objects = [each.result().object_file for each in pending]
        declarations = "".join(f"packager_kernel {symbol};\n" for symbol in symbols)
        source = (C_FILES / "small_stack.c").read_text() + declarations
        source += _FINDER.format(", ".join([*symbols, "0"]))
        exports = "{ global: guarded_*; local: *; };"
        self.library = link_module(source, exports, objects, self.target.link_triple)

    @property
    def algorithms(self):
        return {choice.algorithm for choice in self.choices.values()}

    def with_less_scratch(self):
        self.codes = {
            workload: replace(code, scratch_bytes=code.scratch_bytes // 2)
            for workload, code in self.codes.items()
        }
        return self

    def run(self, feeds, *, at_end):
        """Every buffer touches the guard after it, or the one before. A crash raises."""
        is_arm = self.target.architecture in emulation.ARM
        runner = emulation.plainest_runner(self.target.name) if is_arm else "env"
        with closing(Driver(site_of(runner, None), Abi.of_target(self.target))) as driver:
            return _Run(self, driver, feeds, at_end).outputs()


class _Run:
    def __init__(self, guarded, driver, feeds, at_end):
        self.graph, self.driver, self.feeds, self.at_end = (
            guarded.lowered.graph,
            driver,
            feeds,
            at_end,
        )
        self.blocks = {}
        extents = [
            pair
            for v in self.graph.inputs
            for pair in zip(v.shape, np.shape(feeds[v.name]), strict=True)
        ]
        self.sizes = [dict(extents)[each.size] for each in self.graph.dimensions]
        library = driver.load(guarded.library, "guarded.so")
        entry, table = (driver.symbol(library, f"guarded_{name}") for name in ("call", "kernels"))
        word = len(driver.words(0))
        kernels = {
            workload: int.from_bytes(driver.read(table + number * word, word), "little")
            for number, workload in enumerate(guarded.codes)
        }
        for call in guarded.lowered.calls:
            choice, code = guarded.choices[call.workload], guarded.codes[call.workload]
            arguments = self.holding(driver.words(*self.addresses(call, choice)))
            scratch = self.empty(code.scratch_bytes)
            tasks = self.at(code.tasks)
            try:
                assert driver.call(entry, kernels[call.workload], arguments, scratch, tasks) == 0
            except Exception as crash:
                operators = [member.op for member in call.node.members]
                crash.add_note(
                    f"in {call.node.name}: {operators} {choice.algorithm} {choice.knobs}"
                )
                raise

    def at(self, size):
        return sizes.at(size, self.sizes)

    def empty(self, size):
        block = self.driver.map(size)
        self.driver.fill(block.start, block.bytes, _POISON)
        return block.start + (block.bytes - size if self.at_end else 0)

    def holding(self, content):
        address = self.empty(len(content))
        self.driver.write(address, content)
        return address

    def addresses(self, call, choice):
        packed = packed_arguments(call.node, choice)
        for number, place in enumerate(call.placements):
            value = place.allocation.value
            if place.allocation.region is Region.PARAMS:
                data = value.data.transpose(value.layout)
                if choice.template and number in packed:
                    data = choice.template.pack_argument(number, data)
                start = self.holding(data.tobytes())
            else:
                start = self.start_of(place.allocation)
            yield start + self.at(place.offset) * value.dtype.size
        if call.workload.is_ranged:
            yield self.holding(np.int64(self.sizes).tobytes())

    def start_of(self, block):
        if block not in self.blocks:
            value = block.value
            if block.region is Region.INPUT:
                self.blocks[block] = self.holding(np.asarray(self.feeds[value.name]).tobytes())
            else:
                self.blocks[block] = self.empty(self.at(value.type.nbytes))
        return self.blocks[block]

    def outputs(self):
        starts = {b.index: at for b, at in self.blocks.items() if b.region is Region.OUTPUT}
        results = {}
        for number, (name, value) in enumerate(self.graph.outputs.items()):
            size = self.at(value.type.nbytes)
            content = self.driver.read(starts[number], size) if size else b""
            results[name] = np.frombuffer(content, value.dtype.numpy).reshape(self.at(value.shape))
        return results
