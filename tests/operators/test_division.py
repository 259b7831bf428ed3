"""An integer division by zero is an error that names the node, and no other division is."""

import numpy as np
import pytest
from numerics import INTEGERS
from onnx import TensorProto
from onnx_text import parse, refusal
from support import Net, assert_close, check, reference, slow_unless

import packager
from packager import PackagerError

FORMS = {"div": ("Div", {}), "mod": ("Mod", {}), "fmod": ("Mod", {"fmod": 1})}


def assert_each_zero_fails(net, outputs, divisors, folder, **options):
    """`divisors` names inputs, each with the node that divides by it."""
    whole = net.model(*outputs)
    packager.build(whole, folder, **options)
    with packager.load(folder, threads=2) as model:
        for name, node in divisors.items():
            for place in (0, -1):
                faulty = net.feeds[name].copy()
                faulty.flat[place] = 0
                with pytest.raises(PackagerError, match=f"{node} node '{name}'.*divided by zero"):
                    model.run({**net.feeds, name: faulty})
        results = model.run(net.feeds)
    for name, array in reference(whole, net.feeds).items():
        assert_close(results[name], array)


@pytest.mark.parametrize("dtypes", [INTEGERS[1::5], slow_unless(False, INTEGERS)])
def test_a_fed_zero_fails_the_run(dtypes, device, tmp_path):
    net, outputs, divisors = Net(), [], {}
    for dtype in dtypes:
        x = net.input(dtype.__name__, net.rng.integers(0, 100, (3, 37), dtype))
        for (form, (op, attrs)), shape in zip(FORMS.items(), [(3, 37), (3, 1), ()], strict=True):
            name = net.input(f"{form} {x}", net.rng.integers(1, 9, shape, dtype, endpoint=True))
            net.feeds[name] = np.asarray(net.feeds[name])
            outputs.append(net.op(op, x, name, name=name, **attrs))
            divisors[name] = op
    assert_each_zero_fails(net, outputs, divisors, tmp_path, **device)


def test_a_zero_fails_the_run_whatever_the_division_is_fused_with(device, tmp_path):
    net = Net()
    x = net.input("x", net.rng.integers(-99, 99, (5, 19)))
    readers = {
        "inner": lambda q: net.op("Slice", q, net.ints(1, 1), net.ints(3, 3)),
        "added": lambda q: net.op("Add", q, x),
        "summed": lambda q: net.op("ReduceSum", q, net.ints(1)),
        "turned": lambda q: net.op("Transpose", q),
        "padded": lambda q: net.op("Pad", q, net.ints(1, 2, 3, 4)),
        "masked": lambda q: net.op("Where", net.const(np.eye(5, 19, 1), bool), q, x),
    }
    outputs = []
    for name, reader in readers.items():
        divisor = net.op("Neg", net.input(name, net.rng.integers(1, 9, (5, 19))))
        outputs.append(reader(net.op("Div", x, divisor, name=name)))
    assert_each_zero_fails(net, outputs, dict.fromkeys(readers, "Div"), tmp_path, **device)


def test_padding_lanes_and_tiles_are_no_divisors(device):
    """Each divisor comes from a kernel whose lanes beyond the tensor hold zero."""
    net = Net()
    image = net.input("image", np.ones((1, 19, 9, 11), np.float32))
    rows = net.input("rows", np.ones((7, 301), np.float32))
    quarter = np.float32(0.26)
    sources = [
        net.op("Conv", image, net.const(np.full((21, 19, 3, 3), quarter)), pads=[1] * 4),
        net.op("MaxPool", image, kernel_shape=[2, 2]),
        net.op("MatMul", rows, net.const(np.full((301, 13), quarter))),
        net.op("ReduceSum", rows, net.ints(1)),
        net.op("ReduceSum", rows, net.ints(0)),
        net.op("Transpose", rows),
    ]
    dividend = net.const(10_000, np.int32)
    outputs = [net.op("Div", dividend, net.op("Cast", x, to=TensorProto.INT32)) for x in sources]
    check(net.model(*outputs), net.feeds, **device)


@pytest.mark.parametrize("level", [0, 3])
@pytest.mark.parametrize("dividend", ["x", "seven"])
@pytest.mark.parametrize("op", ["Div", "Mod"])
def test_a_constant_zero_fails_the_build(op, dividend, level):
    model = parse(f"""
    g (int64[2] x) => (int64[2] y) <int64[2] seven = {{7, 7}}, int64[2] other = {{1, 7}}> {{
        divisor = Sub(seven, other)
        y = {op}({dividend}, divisor)
    }}""")
    message = refusal(model, opt_level=level)
    assert f"{op} node 'y' fails on the model's constants: an integer is divided by zero" in message


def test_a_constant_divisor_without_a_zero_is_not_checked(tmp_path):
    net = Net()
    x = net.input("x", np.arange(-8, 8))
    divisors = net.const(3, np.int64), net.op("Neg", net.ints(*range(1, 17)))
    outputs = [net.op(op, x, divisor) for op in ("Div", "Mod") for divisor in divisors]
    packager.build(net.model(*outputs), tmp_path, opt_level=0)
    (library,) = tmp_path.glob("*.so")
    assert b"divided by zero" not in library.read_bytes()


def test_a_branch_that_is_not_taken_may_divide_by_zero(device, tmp_path):
    whole = parse("""
    g (int64[5] x, int64 d, bool outer, bool inner) => (int64[5] y) <int64 zero = {0}> {
        y = If(outer) <
            then_branch = a () => (int64[5] p) {
                p = If(inner) <
                    then_branch = c () => (int64[5] quotient) { quotient = Div(x, d) },
                    else_branch = d () => (int64[5] never) { never = Mod(x, zero) }
                >
            },
            else_branch = b () => (int64[5] q) { q = Neg(x) }
        >
    }""")
    packager.build(whole, tmp_path, **device)

    def feeds(d, outer, inner):
        settings = {"d": d, "outer": outer, "inner": inner}
        return {"x": np.arange(5) * 7} | {name: np.array(x) for name, x in settings.items()}

    with packager.load(tmp_path) as model:
        for inner in (False, True):
            assert_close(model.run(feeds(0, False, inner))["y"], np.arange(5) * -7)
        assert_close(model.run(feeds(3, True, True))["y"], np.arange(5) * 7 // 3)
        with pytest.raises(PackagerError, match="Div node 'quotient'"):
            model.run(feeds(0, True, True))
        with pytest.raises(PackagerError, match="Mod node 'never'"):
            model.run(feeds(3, True, False))
