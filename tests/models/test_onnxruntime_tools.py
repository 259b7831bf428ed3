"""Models as onnxruntime's optimiser and quantisers write them."""

import onnx
import onnxruntime
import pytest
from onnxruntime import quantization
from support import Net, check

pytestmark = pytest.mark.slow


def image_model(net):
    x = net.input("x", net.randn(2, 8, 10, 10))
    t = net.op("Relu", net.conv(x, 8, 16, [3, 3], pads=[1] * 4))
    t = net.op("Add", t, net.op("LeakyRelu", net.conv(t, 16, 16, [1, 1])))
    t = net.op("Mul", t, net.op("Sigmoid", t))
    t = net.op(
        "Concat", t, net.op("Clip", net.conv(x, 8, 8, [1, 1]), *map(net.const, (0, 6))), axis=1
    )
    t = net.op("GlobalAveragePool", net.op("AveragePool", t, kernel_shape=[2, 2], strides=[2, 2]))
    t = net.op("Gemm", net.op("Flatten", t), net.weight(12, 24), net.const(net.randn(12)), transB=1)
    return net.op("Softmax", net.op("Tanh", t))


def text_model(net):
    ids = net.input("ids", net.rng.integers(0, 40, (2, 9)))
    x = net.op("Gather", net.const(net.randn(40, 64)), ids)
    t = net.op("Add", net.op("MatMul", x, net.weight(64, 64)), net.const(net.randn(64)))
    t = net.op("Gelu", t)
    t = net.op("Add", net.op("MatMul", t, net.weight(64, 64)), x)
    t = net.op("LayerNormalization", t, net.const(net.randn(64)), net.const(net.randn(64)))
    scores = net.op("MatMul", t, net.op("Transpose", x, perm=[0, 2, 1]))
    return net.op("Div", scores, net.const(8))


def recurrent_model(net):
    x = net.input("x", net.randn(5, 2, 12))
    weights = (net.const(net.randn(2, 32, n, scale=0.3)) for n in (12, 8))
    return net.op("LSTM", x, *weights, hidden_size=8, direction="bidirectional")


def optimised(source, target, _feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def static(source, target, feeds):
    class Calibration(quantization.CalibrationDataReader):
        batches = iter([feeds])

        def get_next(self):
            return next(self.batches, None)

    quantization.quantize_static(
        source,
        target,
        Calibration(),
        quantization.QuantFormat.QOperator,
        activation_type=quantization.QuantType.QUInt8,
        per_channel=True,
        reduce_range=True,
    )


def dynamic(source, target, feeds):
    quantization.quantize_dynamic(source, target, per_channel=True, reduce_range=True)
    optimised(target, target, feeds)


@pytest.mark.parametrize(
    ("make", "tool", "written", "tolerance"),
    [
        (image_model, optimised, {"FusedConv", "FusedGemm", "QuickGelu"}, 1e-4),
        (text_model, optimised, {"FusedMatMul", "SkipLayerNormalization"}, 1e-4),
        (image_model, static, {"QLinearAdd", "QLinearConcat", "QGemm", "QLinearSoftmax"}, 2e-2),
        (text_model, dynamic, {"DynamicQuantizeMatMul"}, 2e-3),
        (recurrent_model, dynamic, {"DynamicQuantizeLSTM"}, 2e-2),
    ],
)
def test_what_a_tool_writes_agrees_with_onnxruntime(make, tool, written, tolerance, tmp_path):
    net, source, target = Net(), tmp_path / "float.onnx", tmp_path / "model.onnx"
    model = net.model(make(net), opset=21)
    onnx.save(onnx.shape_inference.infer_shapes(model), source)
    tool(source, target, net.feeds)
    assert written <= {node.op_type for node in onnx.load(target).graph.node}
    check(target, net.feeds, tolerance)
