"""Turns kernel calls into compiled code and the steps that run it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from packager.ir.graph import Graph, Node
from packager.kernel.llvm.compiler import Compiled, Compiler
from packager.plan.address_space import check_fits
from packager.plan.arena import arena_blocks, plan_arena
from packager.plan.code import Code, cpu_code, gpu_code, unaligned_arguments
from packager.plan.dataflow import trace_dataflow
from packager.plan.dump import NO_DUMP, Dump
from packager.plan.plan import Address, Plan, Port, Region, Step, StepVersion, Variant
from packager.plan.storage import Allocation, KernelCall
from packager.plan.traffic import traffic
from packager.plan.weights import PackedWeights, unpacked_bytes
from packager.support.notices import Progress, ignore_progress
from packager.target import Target
from packager.topi.selection import Choice, Chooser, needs_of
from packager.topi.versions import Version, other_versions


@dataclass(frozen=True)
class Lowered:
    """A model as kernel calls. No schedule has had a say in it, so any schedules fit it."""

    graph: Graph
    calls: Sequence[KernelCall]
    constants: Mapping[str, object]  # the inputs that `const` fixed
    dim: Mapping[str, int]
    metadata: Mapping[str, str]  # the model's `metadata_props`


@dataclass(frozen=True)
class Settings:
    name: str
    target: Target
    opt_level: int
    choose: Chooser
    dump: Dump = NO_DUMP
    progress: Progress = ignore_progress
    fallbacks: tuple[Target, ...] = ()  # `choose` gives each the same algorithms as `target`


@dataclass(frozen=True)
class _Function:
    """The kernel of one workload, which all calls with that workload share."""

    choice: Choice
    symbol: str
    code: Code
    flops: int
    compiled: Future[Compiled]
    versions: tuple[tuple[Version, _Function], ...] = ()

    @property
    def with_versions(self) -> list[_Function]:
        return [self, *(function for _, function in self.versions)]


def plan_program(shapes: Sequence[Lowered], settings: Settings) -> Plan:
    """`shapes` is one model, lowered for each set of shapes."""
    calls = [call for shape in shapes for call in shape.calls]
    arena: dict[Allocation, Address] = {}
    blanks = []
    for shape in shapes:
        offsets, arena_bytes = plan_arena(shape.calls)
        blanks.append(_blank_variant(shape, settings.target, offsets, arena_bytes))
        if shape.graph.dimensions:
            blocks = arena_blocks(shape.calls, offsets)
            blanks[-1] = replace(blanks[-1], arena=tuple(blocks.values()))
            arena |= {each: Address(Region.ARENA, 0, n) for n, each in enumerate(blocks)}
        else:
            arena |= {each: Address(Region.ARENA, offset) for each, offset in offsets.items()}
        # Packing takes long, and only enlarges weights.
        _check_fits(blanks[-1], unpacked_bytes(shape.calls))
    weights = PackedWeights(unpacked_bytes(shapes[0].calls))
    addresses: dict[Node, tuple[Address, ...]] = {}
    variants: list[Variant] = []
    objects: list[bytes] = []
    modules: dict[str, str] = {}
    for target in (settings.target, *settings.fallbacks):
        with Compiler(target, listings=settings.dump.is_wanted) as compiler:
            functions = _write_functions(calls, settings, target, compiler)
            if not variants:  # while the workers compile; the fallbacks read the same weights
                for call in calls:
                    settings.progress("packing weights", len(addresses), len(calls))
                    choice = functions[call.node].choice
                    addresses[call.node] = _addresses(call, choice, arena, weights)
            pending = {
                f.symbol: f.compiled for main in functions.values() for f in main.with_versions
            }
            for number, (symbol, future) in enumerate(pending.items()):
                settings.progress(_stage("compiling", settings, target), number, len(pending))
                compiled = future.result()
                settings.dump.write(f"{symbol}.{'ptx' if target.gpu else 's'}", compiled.assembly)
                if target.gpu:
                    modules[symbol] = compiled.assembly
                else:
                    objects.append(compiled.object_file)
        for shape, blank in zip(shapes, blanks, strict=True):
            nodes = [call.node for call in shape.calls]
            steps = tuple(_step(node, functions[node], addresses[node], weights) for node in nodes)
            scratch = max(
                (f.code.scratch_bytes for node in nodes for f in functions[node].with_versions),
                default=0,
            )
            variants.append(replace(blank, target=target, steps=steps, scratch_bytes=scratch))
            _check_fits(variants[-1], weights.size)
    return Plan(
        name=settings.name,
        opt_level=settings.opt_level,
        variants=tuple(variants),
        params=tuple(weights.params),
        objects=tuple(objects),
        modules=modules,
        metadata=shapes[0].metadata,
    )


def _blank_variant(
    shape: Lowered, target: Target, arena: Mapping[Allocation, int], arena_bytes: int
) -> Variant:
    """All that is known before a kernel is written."""
    inputs = tuple(Port(value.name, value.dtype, value.shape) for value in shape.graph.inputs)
    outputs = tuple(Port(name, v.dtype, v.shape) for name, v in shape.graph.outputs.items())
    flow = trace_dataflow(shape.graph, shape.calls, arena)
    ranges = shape.graph.dimensions, shape.graph.requirements
    return Variant(
        target, inputs, outputs, (), arena_bytes, 0, shape.constants, shape.dim, flow, *ranges
    )


def _check_fits(variant: Variant, params_bytes: int) -> None:
    working_bytes = variant.arena_bytes + variant.scratch_bytes
    check_fits(variant.target, variant.inputs, variant.outputs, working_bytes, params_bytes)


def _stage(verb: str, settings: Settings, target: Target) -> str:
    return f"{verb} kernels for {target.name}" if settings.fallbacks else f"{verb} kernels"


def _write_functions(
    calls: Sequence[KernelCall], settings: Settings, target: Target, compiler: Compiler
) -> dict[Node, _Function]:
    """By each call's node."""
    keys = [(call.workload, unaligned_arguments(call) if target.gpu else ()) for call in calls]
    distinct = dict.fromkeys(keys)
    level = f"_{target.name.replace('-', '_')}" if settings.fallbacks else ""

    def write(choice: Choice, name: str, unaligned: tuple[int, ...] = ()) -> _Function:
        symbol = f"packager_kernel_{name}_{choice.algorithm}{level}"
        code = (
            gpu_code(choice, target, symbol, unaligned)
            if target.gpu
            else cpu_code(choice, target, symbol)
        )
        settings.dump.write(f"{symbol}.ll", code.text)
        return _Function(choice, symbol, code, choice.flops, compiler.submit(code.text))

    functions = {}
    for number, (workload, unaligned) in enumerate(distinct):
        settings.progress(_stage("writing", settings, target), number, len(distinct))
        main = write(settings.choose(workload, target), str(number), unaligned)
        others = enumerate(other_versions(main.choice, target), 1)
        versions = tuple((each, write(each.choice, f"{number}v{n}")) for n, each in others)
        functions[workload, unaligned] = replace(main, versions=versions)
    return {call.node: functions[key] for call, key in zip(calls, keys, strict=True)}


def packed_arguments(node: Node, choice: Choice) -> tuple[int, ...]:
    """Which of the kernel's arguments its template packs."""
    pairs = zip(node.members, choice.workload.stages, strict=True) if choice.template else ()
    slots = ((needs_of(member).packed_input, stage) for member, stage in pairs if stage.algorithms)
    numbers = (stage.inputs[slot] for slot, stage in slots if slot is not None)
    return tuple(number for number in numbers if number is not None)


def _addresses(
    call: KernelCall, choice: Choice, arena: Mapping[Allocation, Address], weights: PackedWeights
) -> tuple[Address, ...]:
    packed = packed_arguments(call.node, choice)
    addresses = []
    for number, placement in enumerate(call.placements):
        allocation, start, index = placement.allocation, 0, placement.allocation.index
        if allocation.region is Region.ARENA:
            start, index = arena[allocation].offset, arena[allocation].index
        elif allocation.value.data is not None:
            pack: Callable[[np.ndarray], np.ndarray] = np.asarray
            if choice.template and number in packed:
                pack = partial(choice.template.pack_argument, number)
            start = weights.add(allocation.value.data.transpose(allocation.value.layout), pack)
        offset = start + placement.offset * allocation.value.dtype.size
        addresses.append(Address(allocation.region, offset, index))
    return (*addresses, *[Address(Region.SIZES, 0)] * call.workload.is_ranged)


def _step(
    node: Node, function: _Function, addresses: tuple[Address, ...], weights: PackedWeights
) -> Step:
    members, choice = node.members, function.choice
    return Step(
        name=node.name,
        ops=tuple(member.op for member in members),
        algorithm=choice.algorithm,
        schedule=choice.knobs,
        schedule_source=choice.source,
        symbol=function.symbol,
        tasks=function.code.tasks,
        arguments=addresses,
        failures=tuple(
            f"{members[failure.node].op} node {members[failure.node].name!r}: {failure.reason}"
            for failure in function.code.failures
        ),
        flops=function.flops,
        output_shape=node.output.shape,
        traffic=traffic(node, addresses, weights),
        launches=function.code.launches,
        versions=tuple(
            StepVersion(
                f.choice.algorithm,
                f.choice.knobs,
                f.symbol,
                f.code.tasks * v.applies,
                v.min_threads,
            )
            for v, f in function.versions
        ),
    )
