"""The engines that Packager is timed against, each at its best for latency."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from packager.commands.checking.reference import import_onnxruntime
from packager.errors import PackagerError
from packager.target import Target

Feed = Mapping[str, np.ndarray]
Run = Callable[[], Sequence[np.ndarray]]  # one inference; the outputs are in the model's order

_OPENVINO_TYPES = {"fp32": "f32", "bf16": "bf16", "fp16": "f16"}
_ONEDNN_LIMITS = {  # by a target's best feature
    "avx512bf16": "AVX512_CORE_BF16",
    "avx512vnni": "AVX512_CORE_VNNI",
    "avx512f": "AVX512_CORE",
    "avxvnni": "AVX2_VNNI",
    "avx2": "AVX2",
}


@dataclass(frozen=True)
class Job:
    model: Path
    dimensions: Mapping[str, int]  # to fix; with none, those of the model stay open
    feed: Feed
    output_shapes: Sequence[tuple[int, ...]]
    threads: int
    precision: str = "fp32"  # of the layers that are not in integers, as for --precision


class UnsupportedError(PackagerError):
    """A peer cannot run this model. The others still race."""


@dataclass(frozen=True)
class Peer:
    name: str  # its distribution's name, by which its version is found
    prepare: Callable[[Job], Run]

    @property
    def version(self) -> str | None:
        """None if it is not installed."""
        try:
            return metadata.version(self.name)
        except metadata.PackageNotFoundError:
            return None


def _onnxruntime(job: Job) -> Run:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = job.threads
    options.log_severity_level = 3  # it would warn of a traced shape in each trip of a loop
    for name, size in job.dimensions.items():  # so that it optimises for fixed shapes, as we do
        options.add_free_dimension_override_by_name(name, size)
    try:
        session = onnxruntime.InferenceSession(str(job.model), options, ["CPUExecutionProvider"])
    except Exception as error:  # its errors share no other base
        raise UnsupportedError(" ".join(str(error).split())) from error
    return lambda: session.run(None, job.feed)


def import_openvino() -> Any:
    """Importing it reports to Intel, unless its telemetry package cannot be imported."""
    modules: dict[str, Any] = sys.modules
    modules["openvino_telemetry"] = None
    import openvino

    sender = getattr(modules.get("openvino.tools.ovc.telemetry_utils"), "tm", None)
    if sender is not None and not sender.__name__.endswith("telemetry_stub"):
        raise PackagerError(
            "OpenVINO's telemetry is on\n  import it only through benchmarks.peers.import_openvino"
        )
    return openvino


def limit_openvino(target: Target) -> None:
    """To the target's instructions. Call it before OpenVINO is imported."""
    if target.architecture != "x86_64":
        raise PackagerError(f"OpenVINO cannot be limited to {target.name}\n  leave out --target")
    limits = (limit for feature, limit in _ONEDNN_LIMITS.items() if feature in target.features)
    os.environ["ONEDNN_MAX_CPU_ISA"] = next(limits, "SSE41")


def _openvino(job: Job) -> Run:
    openvino = import_openvino()
    core, precision = openvino.Core(), _OPENVINO_TYPES[job.precision]
    settings = {
        "INFERENCE_PRECISION_HINT": precision,  # its default is bfloat16 on some CPUs
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": job.threads,
    }
    try:
        model = core.read_model(job.model)
        if job.dimensions:
            model.reshape({name: list(array.shape) for name, array in job.feed.items()})
        compiled = core.compile_model(model, "CPU", settings)
    except RuntimeError as error:
        raise UnsupportedError(" ".join(str(error).split())) from error
    if compiled.get_property("INFERENCE_PRECISION_HINT") != getattr(openvino.Type, precision):
        raise UnsupportedError(f"it would not compute in {job.precision}")
    request, feed = compiled.create_infer_request(), dict(job.feed)
    return lambda: request.infer(feed, share_inputs=True).to_tuple()


def _ncnn(job: Job) -> Run:
    import ncnn

    graph, weights = (job.model.with_suffix(f".ncnn.{part}") for part in ("param", "bin"))
    if not graph.is_file():
        raise UnsupportedError(f"there is no {graph}, which benchmarks/convert_ncnn.py writes")
    if any(array.shape[0] != 1 for array in job.feed.values()):
        raise UnsupportedError("it is only timed at batch 1")
    net = ncnn.Net()
    net.opt.num_threads = job.threads
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    net.opt.use_bf16_packed = net.opt.use_bf16_storage = False
    if net.load_param(str(graph)) or net.load_model(str(weights)):
        raise UnsupportedError(f"it cannot load {graph}")
    inputs = [ncnn.Mat(array[0]).clone() for array in job.feed.values()]

    def run() -> list[np.ndarray]:
        outputs = []
        with net.create_extractor() as extractor:
            for number, matrix in enumerate(inputs):
                extractor.input(f"in{number}", matrix)
            for number, shape in enumerate(job.output_shapes):
                status, matrix = extractor.extract(f"out{number}")
                if status or (output := np.array(matrix)).size != np.prod(shape):
                    raise UnsupportedError("the converted model does not run")
                outputs.append(output.reshape(shape))
        return outputs

    return run


REFERENCE = Peer("onnxruntime", _onnxruntime)  # every engine's outputs are checked against it
PEERS = (REFERENCE, Peer("openvino", _openvino), Peer("ncnn", _ncnn))
