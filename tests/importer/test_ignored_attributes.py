"""Attributes that onnx's checker allows and that mean nothing are accepted."""

import onnx
from onnx import helper
from onnx_text import feeds_for, parse, refusal
from support import check


def test_they_change_nothing():
    model = parse(
        """g (float[1, 2, 5, 5] x, float[2, 2, 3, 3] w, float[5] s) => (float[1, 2, 5, 5] y) {
            a = Conv<auto_pad = "", pads = [1, 1, 1, 1]>(x, w)
            b = MaxPool<auto_pad = "", kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(a)
            c = AveragePool<auto_pad = "", kernel_shape = [1, 1]>(b)
            d = LayerNormalization<exporter = "any">(c, s)
            two = Constant<value = float {2}>()
            e = Div(d, two)
            y = MeanVarianceNormalization(e)
        }"""
    )
    for node in model.graph.node:
        node.attribute.append(helper.make_attribute("__note", "from the exporter"))
    onnx.checker.check_model(model)
    check(model, feeds_for(model))


def test_other_unknown_attributes_are_refused():
    for attribute in ("_note", "auto_pad"):
        model = parse(f'g (float[2] x) => (float y) {{ y = Relu<{attribute} = "">(x) }}')
        assert f"it has no attribute '{attribute}'" in refusal(model)
