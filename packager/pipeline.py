"""The whole build: ONNX, graph, passes, kernels, objects, bundle."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import onnx
from numpy.typing import ArrayLike

from packager.emit.bundle import check_destination, write_bundle
from packager.emit.destination import Destination
from packager.emit.output_formats import PLAIN, OutputFormats
from packager.emit.provenance import BuildRequest
from packager.errors import PackagerError
from packager.import_.importer import import_model
from packager.import_.inputs import Bindings, each_combination
from packager.import_.source import Source
from packager.passes import chosen_passes, run_passes
from packager.passes.device import CPU, Device
from packager.plan.dump import Dump
from packager.plan.growth import constant_bytes, growth_note
from packager.plan.plan import Plan
from packager.plan.program import Lowered, Settings, plan_program
from packager.plan.sharing import WeightPool, groups_sharing_weights
from packager.plan.storage import plan_calls
from packager.runtime.manifest import describe_dim, read_manifest
from packager.support.arguments import as_list
from packager.support.notices import logger
from packager.target import Target
from packager.topi.selection import default_choice
from packager.tune.advice import Advice

PathLike: TypeAlias = str | os.PathLike[str]
Progress: TypeAlias = Callable[[str, int, int], None]


@contextmanager
def _explain_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise PackagerError(
            "out of memory: a build takes up to three times the model's weights, stored or "
            "computed, and 500 MB\n"
            "  free some, or build on a larger machine: any can build for any --target"
        ) from None


@_explain_lack_of_memory()
def compile_model(recipe: BuildRequest, destination: Destination, report: Progress) -> None:
    flags, (best, *fallbacks) = recipe.flags, recipe.targets
    forms = OutputFormats(flags.static, flags.embed_params, flags.wheel, flags.wheel_version)
    output, may_replace_other = destination.folder, destination.may_replace_other
    check_destination(output, flags.name, forms, may_replace_other)

    before = recipe.record()
    advice = Advice(recipe.logs, flags.tuned_for_threads, flags.strict_log)
    source = Source.of(recipe.model)
    inputs = recipe.files(source.data_files)
    destination.check(flags.name, inputs)
    dump = Dump(destination.dump_ir, inputs)
    record = recipe.with_data_files(before, source.data_files)
    bindings = bindings_of(
        flags.input_shapes, None, flags.const, flags.output_names, flags.input_names
    )
    level, disabled, device = flags.opt_level, flags.disable_pass, device_of(best)
    shapes = lower_shapes(source, bindings, flags.dim, level, disabled, dump, report, device)
    record = recipe.rechecked(record)

    calls = [call for shape in shapes for call in shape.calls]
    if fallbacks or len(shapes) > 1:
        choose = advice.shared_chooser(groups_sharing_weights(calls), (best, *fallbacks))
    else:
        choose = advice.chooser([call.workload for call in calls], best, default_choice)
    settings = Settings(flags.name, best, level, choose, dump, report, tuple(fallbacks))
    plan = emit(shapes, settings, output, forms, record, may_replace_other)
    folded = constant_bytes(shape.graph for shape in shapes)
    packed = read_manifest(output)["params_bytes"]
    if note := growth_note(source.weight_bytes, folded, packed, plan):
        logger.info("%s", note)


@_explain_lack_of_memory()
def lower_shapes(
    model: PathLike | onnx.ModelProto | Source,
    bindings: Bindings,
    dim: Mapping[str, int | Sequence[int]],
    opt_level: int,
    disable_pass: Sequence[str],
    dump: Dump,
    report: Progress,
    device: Device = CPU,
) -> list[Lowered]:
    """Lower the model once for each combination of the sizes in `dim`."""
    combinations, pool, source = each_combination(dim), WeightPool(), Source.of(model)
    shapes: dict[tuple[tuple[int, ...], ...], Lowered] = {}
    for number, sizes in enumerate(combinations):
        own, own_dump = replace(bindings, dim=sizes), dump
        if len(combinations) > 1:
            own_dump = dump.within(f"shape_{number}")
        try:
            lowered = lower(source, own, opt_level, disable_pass, own_dump, report, device)
        except PackagerError as error:
            if len(combinations) == 1:
                raise
            raise PackagerError(f"with {describe_dim(sizes)}, {error}") from None
        twin = shapes.setdefault(tuple(value.shape for value in lowered.graph.inputs), lowered)
        if twin is not lowered:
            raise PackagerError(
                f"{describe_dim(twin.dim)} and {describe_dim(sizes)} give the inputs the same "
                "shapes, so a run could not pick between them\n  build a bundle for each"
            )
        pool.share(lowered.graph)
    return list(shapes.values())


def lower(
    model: PathLike | onnx.ModelProto | Source,
    bindings: Bindings,
    opt_level: int,
    disable_pass: Sequence[str],
    dump: Dump,
    report: Progress,
    device: Device = CPU,
) -> Lowered:
    passes = chosen_passes(opt_level, as_list("disable_pass", disable_pass), device)
    report("importing", 0, 1)
    source = Source.of(model)
    graph, fixed = import_model(source, bindings)
    source.weight_bytes = constant_bytes([graph])
    dump.graph(0, "import", graph)
    for number, (stage, graph) in enumerate(run_passes(graph, passes, device), 1):  # noqa: B020
        report("optimising", number, len(passes))
        dump.graph(number, stage, graph)
    constants = {value.name: value.data.tolist() for value in fixed if value.data is not None}
    calls = plan_calls(graph, share=opt_level > 0)
    return Lowered(graph, calls, constants, bindings.dim, source.metadata)


def emit(
    shapes: Sequence[Lowered],
    settings: Settings,
    output: Path,
    forms: OutputFormats = PLAIN,
    record: Mapping[str, object] | None = None,
    may_replace_other: bool = False,
) -> Plan:
    plan = plan_program(shapes, settings)
    settings.progress("linking", 0, 1)
    write_bundle(plan, output, forms, record, may_replace_other=may_replace_other)
    return plan


def device_of(target: Target) -> Device:
    return Device(is_gpu=target.gpu is not None, stores_half=target.precision == "fp16")


def bindings_of(
    input_shapes: Mapping[str, Sequence[int]] | None,
    dim: Mapping[str, int] | None,
    const: Mapping[str, ArrayLike] | None,
    output_names: Sequence[str] | None,
    input_names: Sequence[str] | None = None,
) -> Bindings:
    outputs = as_list("output_names", output_names or ())
    inputs = as_list("input_names", input_names or ())
    return Bindings(input_shapes or {}, dim or {}, const or {}, outputs, inputs)
