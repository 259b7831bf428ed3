"""CDist, which skl2onnx writes for neighbours and Gaussian processes with `optim="cdist"`."""

from __future__ import annotations

from collections.abc import Sequence

from packager.import_.call import Item, OperatorCall
from packager.import_.contrib.registry import contrib
from packager.import_.contrib.steps import require_rank, require_shape
from packager.ir.graph import Value
from packager.topi.operators.classical import SQUARED_DISTANCES
from packager.topi.tensor import require_one_of


@contrib("CDist", "A:T B:T", "metric:string")
def distances(call: OperatorCall, a: Value, b: Value) -> Sequence[Item]:
    """By differences. onnxruntime takes a GEMM, whose cancellation shows between close points."""
    metric = call.attrs.get("metric", "sqeuclidean")
    require_one_of("metric", metric, ("euclidean", "sqeuclidean"))
    require_rank(a, "A", 2)
    require_rank(b, "B", 2)
    require_shape(b, "B", (b.shape[0], a.shape[1]))
    squares = call.emit(SQUARED_DISTANCES, a, call.transpose(b, 1, 0))
    return [call.emit("Sqrt", squares) if metric == "euclidean" else squares]
