"""The whole build: ONNX, graph, passes, kernels, objects, bundle."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import onnx
from numpy.typing import ArrayLike

from packager.emit.bundle import check_destination, write_bundle
from packager.emit.dump import Dump
from packager.emit.naming import check_name, default_name
from packager.emit.program import Settings, plan_program
from packager.emit.storage import Call, plan_calls
from packager.import_.importer import import_model
from packager.import_.inputs import Bindings
from packager.import_.model_file import read_model
from packager.ir.graph import Graph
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
    dim: Mapping[str, int] | None = None,
    const: Mapping[str, ArrayLike] | None = None,
    output_names: Sequence[str] | None = None,
    disable_pass: Sequence[str] = (),
    tuning_log: PathLike | Sequence[PathLike] | None = None,
    tuned_for_threads: int | None = None,
    strict_log: bool = False,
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
    check_destination(Path(output), name)
    advice = Advice(tuning_log, tuned_for_threads, strict_log)
    dump = Dump(None if dump_ir is None else Path(dump_ir))

    bindings = bindings_of(input_shapes, dim, const, output_names)
    lowered = lower(model, bindings, opt_level, disable_pass, dump, report, device_of(best))
    workloads = [call.workload for call in lowered.calls]
    if fallbacks:
        choose = advice.shared_chooser(workloads, (best, *fallbacks))
    else:
        choose = advice.chooser(workloads, best, default_choice)
    settings = Settings(name, best, opt_level, choose, dump, report, tuple(fallbacks))
    emit(lowered, settings, Path(output))


@dataclass(frozen=True)
class Lowered:
    """A model as kernel calls. No schedule has had a say in it, so any schedules fit it."""

    graph: Graph
    calls: Sequence[Call]
    constants: Mapping[str, object]  # the inputs that `const` fixed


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
    return Lowered(graph, plan_calls(graph, share=opt_level > 0), constants)


def emit(lowered: Lowered, settings: Settings, output: Path) -> None:
    plan = plan_program(lowered.graph, lowered.calls, settings, lowered.constants)
    settings.progress("linking", 0, 1)
    write_bundle(plan, output)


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
