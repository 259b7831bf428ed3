"""Time CUDA bundles beside PyTorch on cuDNN at batch 1, and print a Markdown table.

python -m benchmarks.cuda build MODELS_DIR BUNDLES_DIR [NAME ...] [--target TARGET]
python -m benchmarks.cuda time BUNDLES_DIR

`build` needs no GPU. `time` needs one, with torch, torchvision, numpy and cffi, and no compiler.
"""

from __future__ import annotations

import argparse
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import packager
from benchmarks.turns import take_turns
from packager.commands.checking.comparison import compare
from packager.commands.console import flags
from packager.commands.console.exits import exit_status
from packager.commands.console.terminal import plural, report
from packager.commands.running.inputs import random_inputs
from packager.commands.running.timing import repeat, seconds_of
from packager.runtime.manifest import precision_of, read_manifest
from packager.runtime.signature import TensorInfo
from packager.support.tolerance import HALF, SINGLE

_NETWORKS = ("resnet18", "resnet50", "mobilenet_v2")
_ACCURACIES = {"fp32": SINGLE, "fp16": HALF}
REFERENCE_FILE = "reference.npz"  # beside a model's bundles: an input, and onnxruntime's output
OURS, _EAGER, _GRAPH = "Packager", "eager", "graph"
_WARM_UP_RUNS = 10
_TURN_SECONDS, _TURN_RUNS = 0.2, 10

Run = Callable[[], object]  # returns once the GPU has finished


def build(options: argparse.Namespace) -> None:
    from benchmarks.models import find_models  # only here, since these need the compiler
    from packager.commands.checking.reference import reference_outputs

    for model in find_models(options.models, options.names or _NETWORKS):
        folder = options.bundles / model.stem
        log = options.logs and options.logs / f"{model.stem}.log"
        for precision in _ACCURACIES:
            packager.build(
                model,
                folder / precision,
                target=options.target,
                target_host=options.target_host,
                precision=precision,
                tuning_log=log,
            )
            report(model.stem, f"built in {precision}")
        manifest = read_manifest(folder / "fp32")
        (port,), (result,) = manifest["inputs"], manifest["outputs"]
        feed = random_inputs([TensorInfo(port["name"], np.dtype("float32"), tuple(port["shape"]))])
        outputs = reference_outputs(model, feed, [result["name"]], {})
        np.savez(folder / REFERENCE_FILE, image=feed[port["name"]], scores=outputs[result["name"]])


def checked_run(model: packager.Model, bundle: Path, torch: Any) -> tuple[Run, float]:
    """A run on tensors that stay on the GPU, and its error. A wrong result is not worth timing."""
    with np.load(bundle.parent / REFERENCE_FILE) as reference:
        image, expected = reference["image"], reference["scores"]
    scores = torch.from_numpy(np.zeros_like(expected)).cuda()
    feed = {model.inputs[0].name: torch.from_numpy(image).cuda()}
    out = {model.outputs[0].name: scores}
    model.run(feed, out=out)
    accuracy = _ACCURACIES[precision_of(read_manifest(bundle))]
    difference = compare(scores.cpu().numpy(), expected, accuracy)
    if difference.fault:
        raise packager.PackagerError(
            f"{bundle} differs from onnxruntime: its output {difference.fault}\n"
            "  run `make test-gpu` to find the kernel at fault"
        )
    return lambda: model.run(feed, out=out), difference.error


def _torch_runs(
    name: str, shape: tuple[int, ...], precision: str, torch: Any
) -> Iterator[tuple[str, Run]]:
    """In both memory layouts, each as plain calls and replayed as a CUDA graph."""
    import torchvision

    dtype = torch.float16 if precision == "fp16" else torch.float32
    for layout in (torch.contiguous_format, torch.channels_last):
        network = torchvision.models.get_model(name, weights=None).eval()
        network = network.to("cuda", dtype, memory_format=layout)
        image = torch.randn(shape).to("cuda", dtype, memory_format=layout)
        for mode, run in _eager_and_graph(network, image, torch).items():
            yield f"{mode} {layout}", run


def _eager_and_graph(network: Any, image: Any, torch: Any) -> dict[str, Run]:
    # cuDNN picks its algorithms in the first runs, which may not be captured.
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        for _ in range(_WARM_UP_RUNS):
            network(image)
        torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        network(image)

    def eager() -> None:  # which also keeps alive the tensors that the graph reads
        network(image)
        torch.cuda.synchronize()

    def replay() -> None:
        graph.replay()
        torch.cuda.synchronize()

    return {_EAGER: eager, _GRAPH: replay}


def _median_seconds(run: Run) -> float:
    repeat(run, 0, _WARM_UP_RUNS)
    return statistics.median(repeat(lambda: seconds_of(run), _TURN_SECONDS, _TURN_RUNS))


def result_cells(medians: Mapping[str, list[float]]) -> list[str]:
    """Our milliseconds, then PyTorch's and the speed-up for each mode, in its faster layout."""
    cells = [f"{statistics.median(medians[OURS]) * 1e3:.3f}"]
    for mode in (_EAGER, _GRAPH):
        best = min(
            (t for name, t in medians.items() if name.startswith(mode)), key=statistics.median
        )
        ratios = [theirs / ours for theirs, ours in zip(best, medians[OURS], strict=True)]
        cells.append(f"{statistics.median(best) * 1e3:.3f}")
        cells.append(f"{statistics.median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f})")
    return cells


def _time_bundles(options: argparse.Namespace) -> None:
    folders = sorted(path.parent for path in options.bundles.glob(f"*/{REFERENCE_FILE}"))
    if not folders:
        raise packager.PackagerError(
            f"{options.bundles} has no bundles\n  make them with `python -m benchmarks.cuda build`"
        )
    torch = _torch_on_cudnn(options.tf32)
    print(
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, cuDNN "
        f"{torch.backends.cudnn.version()}, TF32 {'on' if options.tf32 else 'off'}. "
        f"Medians of {plural(options.rounds, 'interleaved round')}, in ms.\n\n"
        "| model | precision | target | Packager | PyTorch | speed-up "
        "| PyTorch as a CUDA graph | speed-up | error |\n" + "| --- " * 3 + "| ---: " * 6 + "|"
    )
    for bundle in (folder / precision for folder in folders for precision in _ACCURACIES):
        name, precision = bundle.parent.name, bundle.name
        with packager.load(bundle) as model, torch.no_grad():
            ours, error = checked_run(model, bundle, torch)
            theirs = dict(_torch_runs(name, model.inputs[0].shape, precision, torch))
            engines = {OURS: ours} | theirs
            turns = {engine: partial(_median_seconds, run) for engine, run in engines.items()}
            cells = result_cells(take_turns(turns, options.rounds))
        row = (name, precision, read_manifest(bundle)["target"], *cells, f"{error:.1e}")
        print(f"| {' | '.join(row)} |", flush=True)


def _torch_on_cudnn(tf32: bool) -> Any:
    install = "\n  on a machine with an NVIDIA GPU: pip install torch torchvision numpy cffi"
    try:
        import torch
    except ImportError:
        raise packager.PackagerError(f"PyTorch is not installed{install}") from None
    if not (torch.cuda.is_available() and torch.backends.cudnn.is_available()):
        raise packager.PackagerError(f"PyTorch finds no GPU with cuDNN{install}")
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32
    return torch


def main() -> None:
    parser = argparse.ArgumentParser(description="Time CUDA bundles beside PyTorch on cuDNN.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    building = commands.add_parser("build", help="build the bundles, on any machine")
    building.set_defaults(command=build)
    add = building.add_argument
    add("models", type=Path, metavar="MODELS_DIR", help="holds NAME.onnx files")
    add("bundles", type=Path, metavar="BUNDLES_DIR")
    add("names", nargs="*", metavar="NAME", help=f"torchvision's; default: {' '.join(_NETWORKS)}")
    add("--target", default="cuda", help="name the GPU: plain cuda has no tensor cores")
    add("--target-host", metavar="TARGET", help="the CPU beside it")
    add("--logs", type=Path, metavar="DIR", help="take schedules from DIR/NAME.log")
    timing = commands.add_parser("time", help="time them, on the GPU")
    timing.set_defaults(command=_time_bundles)
    add = timing.add_argument
    add("bundles", type=Path, metavar="BUNDLES_DIR")
    add("--rounds", type=flags.count, default=7, help="default: 7")
    add("--tf32", action="store_true", help="let PyTorch round float32 matmuls to 10 bits")
    options = parser.parse_args()
    options.command(options)


if __name__ == "__main__":
    sys.exit(exit_status(main))
