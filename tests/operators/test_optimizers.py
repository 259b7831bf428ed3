"""Adam, Adagrad and Momentum, against ONNX's reference: onnxruntime does not have them."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_text import feeds_for, parse, refusal
from support import assert_close

import packager

DOMAIN = "ai.onnx.preview.training"
PORTS = """g (float r, int64 t, float[3, 37] x, float[5] y, float[3, 37] gx, float[5] gy,
              float[3, 37] vx, float[5] vy, float[3, 37] hx, float[5] hy)"""
FIRST = "r, t, x, y, gx, gy"
MOMENTUM = f"Momentum<alpha=0.8, beta=0.3, norm_coefficient=0.1, mode={{}}>({FIRST}, vx, vy)"
STEPS = {
    f"Adam<norm_coefficient = 0.1, norm_coefficient_post = 0.2>({FIRST}, vx, vy, hx, hy)": 6,
    f"Adagrad<decay_factor = 0.4, epsilon = 0.01>({FIRST}, hx, hy)": 4,
    MOMENTUM.format('"standard"'): 4,
    MOMENTUM.format('"nesterov"'): 4,
}


def model_of(steps):
    names = [[f"out{n}_{k}" for k in range(count)] for n, count in enumerate(steps.values())]
    nodes = " ".join(f"{', '.join(o)} = {DOMAIN}.{s}" for o, s in zip(names, steps, strict=True))
    outputs = ", ".join(name for each in names for name in each)
    return parse(f"{PORTS} => ({outputs}) {{ {nodes} }}", **{DOMAIN: 1})


def test_the_first_step_and_later_ones(tmp_path):
    model = model_of(STEPS)
    feed = {
        name: np.array(abs(x)) if name[0] in "hr" else x for name, x in feeds_for(model).items()
    }
    packager.build(model, tmp_path)
    with packager.load(tmp_path) as bundle:
        for count in (0, 1, 70):
            feed["t"] = np.array(count)
            expected = ReferenceEvaluator(model).run(None, feed)
            for ours, theirs in zip(bundle.run(feed).values(), expected, strict=True):
                assert_close(ours, theirs.astype(np.float32), 1e-5)


@pytest.mark.parametrize(
    ("step", "message"),
    [("Adam(r, t, x, gx, vx)", "4 inputs for each tensor"), (MOMENTUM.format('"x"'), "mode 'x'")],
)
def test_a_step_that_does_not_fit_is_refused(step, message):
    assert message in refusal(model_of({step: 3}))
