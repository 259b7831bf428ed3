"""The text that names a workload in a log."""

from paths import DATA

from packager.ir.dtype import DType
from packager.ir.graph import TensorType
from packager.topi.workload import Argument, Stage, Workload
from packager.tune.keys import workload_key
from packager.tune.log_file import read_log


def conv_workload(**spelled_out):
    """Written by hand, as passes may come to give the model another one."""
    x, w, b, y = (
        TensorType(DType.FLOAT32, shape)
        for shape in ((2, 16, 8, 8), (16, 16, 3, 3), (16,), (2, 16, 8, 8))
    )
    attrs = tuple(sorted({"pads": (1, 1, 1, 1), **spelled_out}.items()))
    strides = (1024, 1, 128, 16)
    return Workload(
        (Argument(x, strides), Argument(w, (144, 9, 3, 1), True), Argument(b, (1,), True)),
        (Argument(y, strides),),
        (
            Stage("Conv", attrs, (0, 1, 2), (y,), ("direct",)),
            Stage("Relu", (), (3,), (y,), ()),
        ),
    )


def test_a_layer_has_one_key_however_its_exporter_spells_it():
    plain = workload_key(conv_workload())
    neutral = {"auto_pad": "NOTSET", "dilations": (1, 1), "group": 1, "kernel_shape": (3, 3)}
    assert workload_key(conv_workload(**neutral)) == plain
    assert workload_key(conv_workload(dilations=(1, 2))) != plain


def test_a_layer_keeps_the_key_that_a_release_gave_it():
    first, *_ = read_log(DATA / "release_0.3.0/net.log").records
    assert workload_key(conv_workload()) == first.workload
