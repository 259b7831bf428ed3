"""The whole build: ONNX, graph, passes, kernels, objects, bundle."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import onnx
from numpy.typing import ArrayLike

from packager.emit.bundle import check_destination, write_bundle
from packager.emit.dump import Dump
from packager.emit.forms import PLAIN, Forms
from packager.emit.naming import check_name, default_name
from packager.emit.program import Lowered, Settings, plan_program
from packager.emit.sharing import WeightPool, groups_sharing_weights
from packager.emit.storage import plan_calls
from packager.errors import PackagerError
from packager.import_.importer import import_model
from packager.import_.inputs import Bindings, each_combination
from packager.import_.model_file import read_model
from packager.manifest import describe_dim
from packager.passes import chosen_passes, run_passes
from packager.passes.device import CPU, Device
from packager.target import Target, resolve_variants
from packager.topi.selection import default_choice
from packager.tune.advice import Advice

PathLike: TypeAlias = str | os.PathLike[str]
Progress: TypeAlias = Callable[[str, int, int], None]


def build(
    model: PathLike | onnx.ModelProto,
    output: PathLike,
    *,
    target: str = "host",
    target_host: str | None = None,
    libc: str | None = None,
    precision: str = "fp32",
    opt_level: int = 3,
    name: str | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    dim: Mapping[str, int | Sequence[int]] | None = None,
    const: Mapping[str, ArrayLike] | None = None,
    output_names: Sequence[str] | None = None,
    disable_pass: Sequence[str] = (),
    tuning_log: PathLike | Sequence[PathLike] | None = None,
    tuned_for_threads: int | None = None,
    strict_log: bool = False,
    embed_params: bool = False,
    static: bool = False,
    wheel: bool = False,
    wheel_version: str | None = None,
    dump_ir: PathLike | None = None,
    progress: Progress | None = None,
) -> None:
    """Compile an ONNX model into a bundle in the folder `output`.

    The keywords mirror the flags of `packager build`. `progress(stage, done, total)` is called
    as the build goes.
    """
    report = progress or (lambda *_: None)
    best, *fallbacks = resolve_variants(target, libc, host=target_host, precision=precision)
    if name is None:
        name = default_name("model" if isinstance(model, onnx.ModelProto) else Path(model).stem)
    check_name(name)
    forms = Forms(static, embed_params, wheel, wheel_version)
    check_destination(Path(output), name, forms)
    advice = Advice(tuning_log, tuned_for_threads, strict_log)
    dump = Dump(None if dump_ir is None else Path(dump_ir))

    bindings = bindings_of(input_shapes, None, const, output_names)
    device = device_of(best)
    shapes = lower_shapes(model, bindings, dim or {}, opt_level, disable_pass, dump, report, device)
    calls = [call for shape in shapes for call in shape.calls]
    if fallbacks or len(shapes) > 1:
        choose = advice.shared_chooser(groups_sharing_weights(calls), (best, *fallbacks))
    else:
        choose = advice.chooser([call.workload for call in calls], best, default_choice)
    settings = Settings(name, best, opt_level, choose, dump, report, tuple(fallbacks))
    emit(shapes, settings, Path(output), forms)


def lower_shapes(
    model: PathLike | onnx.ModelProto,
    bindings: Bindings,
    dim: Mapping[str, int | Sequence[int]],
    opt_level: int,
    disable_pass: Sequence[str],
    dump: Dump,
    report: Progress,
    device: Device = CPU,
) -> list[Lowered]:
    """Lower the model once for each combination of the sizes in `dim`."""
    combinations, pool = each_combination(dim), WeightPool()
    shapes: dict[tuple[tuple[int, ...], ...], Lowered] = {}
    for number, sizes in enumerate(combinations):
        own, own_dump = replace(bindings, dim=sizes), dump
        if len(combinations) > 1:
            own_dump = dump.within(f"shape_{number}")
        try:
            lowered = lower(model, own, opt_level, disable_pass, own_dump, report, device)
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
    model: PathLike | onnx.ModelProto,
    bindings: Bindings,
    opt_level: int,
    disable_pass: Sequence[str],
    dump: Dump,
    report: Progress,
    device: Device = CPU,
) -> Lowered:
    passes = chosen_passes(opt_level, _as_list(disable_pass), device)
    report("importing", 0, 1)
    if isinstance(model, onnx.ModelProto):
        graph, fixed = import_model(model, None, bindings)
    else:
        graph, fixed = import_model(read_model(model), Path(model).parent, bindings)
    dump.graph(0, "import", graph)
    for number, (stage, graph) in enumerate(run_passes(graph, passes, device), 1):  # noqa: B020
        report("optimising", number, len(passes))
        dump.graph(number, stage, graph)
    constants = {value.name: value.data.tolist() for value in fixed if value.data is not None}
    return Lowered(graph, plan_calls(graph, share=opt_level > 0), constants, bindings.dim)


def emit(shapes: Sequence[Lowered], settings: Settings, output: Path, forms: Forms = PLAIN) -> None:
    plan = plan_program(shapes, settings)
    settings.progress("linking", 0, 1)
    write_bundle(plan, output, forms)


def device_of(target: Target) -> Device:
    return Device(is_gpu=target.gpu is not None, stores_half=target.precision == "fp16")


def bindings_of(
    input_shapes: Mapping[str, Sequence[int]] | None,
    dim: Mapping[str, int] | None,
    const: Mapping[str, ArrayLike] | None,
    output_names: Sequence[str] | None,
) -> Bindings:
    return Bindings(input_shapes or {}, dim or {}, const or {}, _as_list(output_names or ()))


def _as_list(names: Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
