"""Checks and times the bundles in this archive on GPU 0, and writes the results as JSON."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import summary
from .cases import Case, read_index
from .native import Gpu, KitError
from .timing import copy_bandwidth, timed

_MOST_CHILDREN = 8


def _count(text):
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 on")
    return int(text)


def _parser():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("-o", "--output", type=Path, default=Path("gpu-kit.json"), help="default: gpu-kit.json")
    add("--only", default="", metavar="TEXT", help="take the bundles with this in their name")
    add("--seconds", type=_count, default=290, help="stop after so many; default: 290")
    add(
        "--rounds",
        type=_count,
        default=7,
        help="of each timing, and repeats of a check; default: 7",
    )
    add("--compile", action="store_true", help="time torch.compile too, which needs more --seconds")
    add("--turn", type=float, default=0.1, metavar="SECONDS", help="of an engine in a round")
    add("--child", nargs=3, help=argparse.SUPPRESS)
    return parser


def _serve(archive, options):
    """One stage of one case. After a kernel's fault, CUDA is of no use to the whole process."""
    stage, name, work = options.child
    index, gpu = read_index(archive), Gpu()
    case = Case(archive, next(each for each in index["cases"] if each["name"] == name), Path(work))
    if stage == "check":
        outputs = sum(len(run["outputs"]) for run in case.runs)
        result = {"outputs": outputs, "wrong": case.check(gpu, options.rounds)}
    else:
        result = {"timing": timed(case, gpu, index, options)}
    (case.folder / f"{stage}.json").write_text(json.dumps(result))


def _in_child(archive, stage, name, work, end):
    # So the timing finds the kernels that the check has compiled.
    cache = {"CUDA_CACHE_PATH": str(work / "cache"), "CUDA_CACHE_MAXSIZE": str(4 << 30)}
    command = [sys.executable, str(archive), *sys.argv[1:], "--child", stage, name, str(work)]
    late = {"error": f"no time was left to {stage} it\n  give more --seconds"}
    if (left := end - time.monotonic()) <= 0:
        return late
    try:
        done = subprocess.run(command, env=os.environ | cache, capture_output=True, timeout=left)
    except subprocess.TimeoutExpired:
        return late
    print(f"{stage} {name}", file=sys.stderr, flush=True)
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()[-2000:]
        return {"error": f"its {stage} ended with status {done.returncode}: {said}"}
    return json.loads((work / name / f"{stage}.json").read_text())


def _refuse_unfit(index, gpu):
    if gpu["capability"] < index["capability"]:
        raise KitError(
            f"{gpu['name']} is sm_{gpu['capability']}, and this kit is for {index['target']}\n"
            f"  make one with TARGET=cuda-sm_{gpu['capability']}"
        )


def _run_all(archive, options):
    start, index, gpu = time.monotonic(), read_index(archive), Gpu()
    entries = [each for each in index.pop("cases") if options.only in each["name"]]
    if not entries:
        raise KitError(f"no bundle has {options.only!r} in its name\n  leave out --only")
    results = index | {"gpu": gpu.description()}
    _refuse_unfit(index, results["gpu"])
    end, names = start + options.seconds, [each["name"] for each in entries]
    size = max(16 * results["gpu"]["l2_bytes"], 1 << 24)
    results["copy_bytes_per_second"] = copy_bandwidth(gpu, size, options.turn)
    # Beside the results, since a library may not be loaded from every temporary folder.
    with tempfile.TemporaryDirectory(prefix="gpu-kit-", dir=options.output.parent) as folder:
        work = Path(folder).resolve()
        # Most of a check's time goes to the driver's compiler, which runs on the CPU.
        with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_CHILDREN)) as pool:
            checks = pool.map(lambda name: _in_child(archive, "check", name, work, end), names)
            results["cases"] = cases = dict(zip(names, checks, strict=True))
        for name in (each["name"] for each in entries if each["timing"]):
            if cases[name].get("wrong") == []:  # a wrong result is not worth timing
                cases[name] |= _in_child(archive, "time", name, work, end)
    results["elapsed_seconds"] = round(time.monotonic() - start)
    options.output.write_text(json.dumps(results, indent=1))
    print(*summary.lines(results), f"wrote {options.output}", sep="\n")
    return summary.is_sound(results)


def main(archive):
    options = _parser().parse_args()
    try:
        if options.child:
            return _serve(archive, options)
        return int(not _run_all(archive, options))
    except KitError as error:
        return f"error: {error}"
    except OSError as error:
        return f"error: {error}\n  give an --output in a folder with 2 GB free"
