"""An `onnx.backend` that runs each model as a real compiled bundle.

It is there for ONNX's own tests, and is no part of the public interface.
"""

from __future__ import annotations

import tempfile
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend import base

from packager.building import build
from packager.import_.inputs import fed_inputs
from packager.import_.survey import nested_nodes
from packager.remote.model import RemoteModel
from packager.remote.site import site_of
from packager.runtime.model import load

# Input positions that decide a shape or an axis. Every Reduce* has (1,) too. The list is kept
# apart from what definitions ask for, so that none can pass a test by having its data bound.
_SHAPE_INPUTS = {
    "AffineGrid": (1,),
    "BlackmanWindow": (0,),
    "CenterCropPad": (1,),
    "Col2Im": (1, 2),
    "ConstantOfShape": (0,),
    "CumProd": (1,),
    "CumSum": (1,),
    "DFT": (1, 2),
    "Expand": (1,),
    "HammingWindow": (0,),
    "HannWindow": (0,),
    "LogCumSumExp": (1,),
    "Loop": (0, 1),
    "MaxUnpool": (2,),
    "MelWeightMatrix": (0, 1),
    "OneHot": (1,),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (1, 2, 3),
    "STFT": (1, 3),
    "Slice": (1, 2, 3, 4),
    "Split": (1,),
    "Squeeze": (1,),
    "Tile": (1,),
    "TopK": (1,),
    "Unpack": (1,),
    "Unsqueeze": (1,),
    "Upsample": (1,),
}
# These read only the shape or type of the inputs from this position on.
_VALUES_END = {"Shape": 0, "Size": 0, "EyeLike": 0, "CastLike": 1}


class Backend(base.Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> PreparedModel:
        """`options` are keywords of `packager.build`, and `runner` as in `packager run`.

        With a `max_size`, the inputs that decide a shape stay inputs.
        """
        return PreparedModel(model, options)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device == "CPU"


class PreparedModel(base.BackendRep):
    """Builds when it is run, since only then are the inputs that decide a shape known."""

    def __init__(self, model: onnx.ModelProto, options: Mapping[str, Any]) -> None:
        self._model, self._options = model, dict(options)
        self._site = site_of(self._options.pop("runner", None), None)

    def run(self, inputs: Any, **_: Any) -> tuple[np.ndarray, ...]:
        graph = self._model.graph
        if not isinstance(inputs, Mapping):
            inputs = dict(zip((info.name for info in fed_inputs(graph)), inputs, strict=True))
        feeds = {name: as_array(value) for name, value in inputs.items()}
        shapes = {} if self._options.get("dim") else {name: x.shape for name, x in feeds.items()}
        bound = [] if self._options.get("max_size") else shape_inputs(graph)
        const = {name: feeds.pop(name) for name in bound}
        with tempfile.TemporaryDirectory(prefix="packager-backend-") as folder:
            options: dict[str, Any] = {"input_shapes": shapes, **self._options}
            build(self._model, folder, const=const, **options)
            with RemoteModel(folder, None, self._site) if self._site else load(folder) as bundle:
                return tuple(bundle.run(feeds).values())


def as_array(value: Any) -> np.ndarray:
    is_proto = isinstance(value, onnx.TensorProto)
    return numpy_helper.to_array(value) if is_proto else np.asarray(value)


def _subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def shape_inputs(graph: onnx.GraphProto) -> list[str]:
    """The graph's inputs whose values reach a position that decides a shape."""
    sources: defaultdict[str, list[str]] = defaultdict(list)
    pending = []
    for node in nested_nodes(graph.node):
        reads = list(node.input[: _VALUES_END.get(node.op_type)])
        reads += [info.name for body in _subgraphs(node) for info in body.output]
        for name in filter(None, node.output):
            sources[name] += reads
        default = (1,) if node.op_type.startswith("Reduce") else ()
        positions = _SHAPE_INPUTS.get(node.op_type, default)
        pending += [name for position, name in enumerate(node.input) if position in positions]
    seen = set()
    while pending:
        name = pending.pop()
        if name not in seen:
            seen.add(name)
            pending += sources[name]
    return [info.name for info in fed_inputs(graph) if info.name in seen]
