"""Several cases as one model, since starting LLVM and linking cost more than a case's kernels."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from conformance.cases import Case
from packager.onnx_backend import shape_inputs

_DOMAIN = "case"


def ranges_of(cases: Sequence[Case]) -> dict[str, str]:
    """The `dim` of their joined model. No case runs at its typical sizes."""
    return {
        f"{case.name}_{n}": f"{min(n, max(n // 2, 1))}..{n + n // 2 + 5}@{n + 2}"
        for case in cases
        for n in case.opened
    }


def joined(cases: Sequence[Case]) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """The model and its inputs. Each case is a function, so it keeps its own names and opset."""
    graph, functions = onnx.GraphProto(name="batch"), []
    feeds: dict[str, np.ndarray] = {}
    for case in cases:
        model = onnx.ModelProto.FromString(case.model)
        own = dict(zip((info.name for info in model.graph.input), case.inputs, strict=True))
        shaping = [] if case.max_size else shape_inputs(model.graph)
        bound = [numpy_helper.from_array(own.pop(name), name) for name in shaping]
        nodes = [
            helper.make_node("Constant", [], [tensor.name], value=tensor)
            for tensor in (*bound, *model.graph.initializer)
        ]
        results = [info.name for info in model.graph.output]
        functions.append(
            helper.make_function(
                _DOMAIN, case.name, [*own], results, [*nodes, *model.graph.node], model.opset_import
            )
        )
        inputs, outputs = ([f"{case.name}/{name}" for name in names] for names in (own, results))
        feeds.update(zip(inputs, own.values(), strict=True))
        graph.node.append(helper.make_node(case.name, inputs, outputs, domain=_DOMAIN))
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        for name, x in zip(inputs, own.values(), strict=True):
            shape = [f"{case.name}_{n}" if n in case.opened else n for n in x.shape]
            dtype = helper.np_dtype_to_tensor_dtype(x.dtype)
            graph.input.append(helper.make_tensor_value_info(name, dtype, shape))
    opsets = [helper.make_opsetid(_DOMAIN, 1)]
    return helper.make_model(graph, functions=functions, opset_imports=opsets), feeds
