"""The commands and their flags. What each does is in `packager.commands`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from packager.commands.console import flags
from packager.commands.console.exits import exit_status
from packager.commands.console.parser import Parser
from packager.runtime.version import VERSION
from packager.support.resources import TEMPLATES

_INPUTS = "the inputs by name, or an .npy file for a single one"


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return the exit status."""
    return exit_status(lambda: _parser().run(argv))


def _parser() -> Parser:
    parser = Parser(
        prog="packager",
        description="Compile an ONNX model ahead of time into a shared library.",
        epilog="`packager COMMAND --help` lists a command's flags.",
        allow_abbrev=False,  # an abbreviation that works today would break when a flag is added
    )
    parser.add_argument("--version", action="version", version=f"packager {VERSION}")
    parser.add_argument(
        "--cmake-dir",
        action=flags.Print,
        const=TEMPLATES / "cmake",
        nargs=0,
        default=argparse.SUPPRESS,
        help="print the folder for Packager_DIR",
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, summary: str, aliases: Sequence[str] = ()) -> argparse.ArgumentParser:
        subparser = commands.add_parser(
            name, aliases=aliases, help=summary, description=summary, allow_abbrev=False
        )
        subparser.set_defaults(module=f"packager.commands.{name}")
        return subparser

    _build_flags(command("build", "compile a model into a bundle", aliases=["compile"]))
    _tune_flags(command("tune", "search for faster schedules, and append them to a log"))
    _run_flags(command("run", "run a bundle once"))
    _bench_flags(command("bench", "time a bundle"))
    _verify_flags(command("verify", "compare a bundle with onnxruntime on its model"))
    _inspect_flags(command("inspect", "describe a bundle, a tuning log, or a model"))
    _json(command("targets", "list the CPUs, GPUs and boards that --target knows"))
    command("example", "write a small model to try").add_argument(
        "model",
        nargs="?",
        type=Path,
        default=Path("digits.onnx"),
        metavar="MODEL.onnx",
        help="default: digits.onnx",
    )
    return parser


def _build_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL.onnx")
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="the bundle's folder")
    _kernel_flags(parser)
    parser.set_defaults(target=None)  # which depends on --wheel
    add("--name", help="of the library and its C functions (default: the file's stem)")
    add(
        "--tuning-log",
        "--tuning-records",
        action="append",
        type=Path,
        default=[],
        metavar="FILE",
        help="take schedules from a log of `packager tune` (repeatable)",
    )
    add(
        "--tuned-for-threads",
        type=flags.count,
        metavar="N",
        help="use the records for this thread count (default: the count with the most)",
    )
    add("--strict-log", action="store_true", help="make a stale or unused log an error")
    add(
        "--force",
        action="store_true",
        help="build even if the bundle is up to date, or the folder holds one of another name",
    )
    add("--embed-params", action="store_true", help="put the weights in the library too")
    add("--static", action="store_true", help="add libNAME.a")
    add(
        "--wheel",
        action="store_true",
        help="add a wheel, for `import NAME`; the default target is then every CPU of this kind",
    )
    add("--wheel-version", metavar="VERSION", help="default: one made from the bundle's id")
    add(
        "--dump-ir",
        type=Path,
        metavar="DIR",
        help="write the graph after each pass, the LLVM IR and the assembly or PTX here",
    )
    add("--depfile", type=Path, metavar="FILE", help="list the files that it read, as a Make rule")
    add("--stamp", type=Path, metavar="FILE", help="touch this on success: the depfile's target")
    _json(parser)


def _tune_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL.onnx")
    add("-o", "--output", type=Path, required=True, metavar="LOG", help="created, or appended to")
    _threads(parser)
    add(
        "--trials",
        type=flags.count,
        metavar="N",
        help="for the whole model, counting those in the log (default: 1000, or the time budget)",
    )
    add(
        "--time-budget", type=flags.seconds, metavar="SECONDS", help="for the search and its checks"
    )
    add(
        "--early-stopping",
        type=flags.count,
        metavar="N",
        help="end a task after N trials in a row without a gain",
    )
    add("--cost-model", choices=("xgboost", "random"), default="xgboost", help="default: xgboost")
    add("--seed", type=flags.whole_number, default=0, metavar="N", help="default: 0")
    add("--scheduler", metavar="ADDRESS", help="compile and measure on this Dask cluster")
    _place(parser)
    _kernel_flags(parser)
    _json(parser)


def _kernel_flags(parser: argparse.ArgumentParser) -> None:
    """What decides a model's kernels, so `tune` needs the same as `build`."""
    add = parser.add_argument
    add("-O", "--opt-level", type=int, choices=range(4), default=3, help="default: 3")
    add("--target", default="host", help="one that `packager targets` lists (default: host)")
    add(
        "--target-host",
        metavar="TARGET",
        help="the CPU beside a GPU (default: a Jetson's own, or any of this machine's kind)",
    )
    add(
        "--precision",
        choices=("fp32", "fp16"),
        default="fp32",
        help="fp16 stores half and sums in float32, on a GPU (default: fp32)",
    )
    add("--libc", choices=("glibc", "musl"), help="the target's C library (default: glibc)")
    add(
        "--input-shapes",
        action=flags.Merge,
        type=flags.input_shapes,
        metavar="SHAPES",
        help='fix the shapes of inputs, as in "x:[1,3,224,224] mask:[1,128]"',
    )
    add(
        "--dim",
        action=flags.Merge,
        type=flags.dimension,
        metavar="NAME=SIZES",
        help="fix a named dimension, to several sizes too, as in batch=1,4,8 (repeatable)",
    )
    add(
        "--const",
        action=flags.Merge,
        type=flags.constant,
        metavar="NAME=VALUE",
        help="fix an input's value (repeatable)",
    )
    add(
        "--input-names",
        action="extend",
        type=flags.names,
        metavar="A,B",
        help="start the model at these tensors; A:float32 gives a type that it does not say",
    )
    add(
        "--output-names",
        action="extend",
        type=flags.names,
        metavar="A,B",
        help="end the model at these tensors",
    )
    add(
        "--disable-pass",
        action="extend",
        type=flags.names,
        default=[],
        metavar="PASS",
        help="skip a pass, such as winograd (repeatable)",
    )


def _run_flags(parser: argparse.ArgumentParser) -> None:
    _bundle_and_inputs(parser)
    _threads(parser)
    add = parser.add_argument
    add("--outputs", type=Path, metavar="OUT.npz", help="save the outputs, by name")
    add("--print-top", type=flags.count, metavar="K", help="list each output's K largest values")
    _json(parser)


def _bench_flags(parser: argparse.ArgumentParser) -> None:
    _bundle_and_inputs(parser)
    _threads(parser)
    parser.add_argument("--profile", action="store_true", help="time each kernel too")
    _json(parser)


def _verify_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL.onnx")
    parser.add_argument("bundle", type=Path, metavar="DIR")
    samples = parser.add_mutually_exclusive_group()
    samples.add_argument(
        "--inputs",
        action="append",
        type=Path,
        metavar="IN.npz",
        help=f"{_INPUTS} (repeatable; default: random values)",
    )
    samples.add_argument(
        "--samples",
        type=flags.count,
        metavar="N",
        help="of random inputs, for each shape (default: 5 to 32, by the model's size)",
    )
    parser.add_argument(
        "--tolerance",
        type=flags.tolerance,
        metavar="T",
        help="the largest error that matches (default: 1e-3, or 2e-2 for --precision fp16)",
    )
    _shape_and_place(parser)
    _json(parser)


def _inspect_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="DIR|MODEL.onnx|LOG")
    parser.add_argument("--tensors", action="store_true", help="list those to cut a model at")
    _json(parser)
    parser.add_argument(
        "--html",
        type=Path,
        metavar="FILE",
        help="write a page: a bundle's graph, times and memory plan, or a log's progress",
    )
    _inputs(parser)
    _threads(parser)


def _bundle_and_inputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path, metavar="DIR")
    _inputs(parser)


def _inputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--inputs", type=Path, metavar="IN.npz", help=f"{_INPUTS} (default: random values)"
    )
    _shape_and_place(parser)


def _shape_and_place(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dim",
        action=flags.Merge,
        type=flags.dimension,
        metavar="NAME=SIZES",
        help="choose among the shapes of a bundle that has several (repeatable)",
    )
    _place(parser)


def _place(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--runner",
        metavar="COMMAND",
        help='run the model behind this, as in "qemu-aarch64-static -L /usr/aarch64-linux-gnu"',
    )
    add("--ssh", metavar="HOST", help="run the model on that machine, as in pi@board")


def _threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threads",
        type=flags.whole_number,
        default=0,
        metavar="N",
        help="default: the cores this process may use",
    )


def _json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", dest="as_json", action="store_true", help="print JSON")
