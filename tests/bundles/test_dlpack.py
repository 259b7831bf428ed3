"""The loader takes other libraries' tensors by DLPack. numpy is the producer here."""

import ctypes
import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
from onnx_text import parse

import packager

MODEL = parse("g (float[n, 3] x) => (float[n, 3] y) { y = Add(x, x) }")
X = np.arange(6, dtype=np.float32).reshape(2, 3)
# Where a DLManagedTensorVersioned has these on a 64-bit machine.
DATA, DEVICE_TYPE, TYPE_CODE = 32, 40, 52

pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Tensor:
    """Offers an array by DLPack alone. `patches` make it one that numpy could not describe."""

    def __init__(self, array, patches=None):
        self._array, self._patches = array, patches or {}

    def __dlpack__(self, **options):
        capsule = self._array.__dlpack__(**options)
        for offset, value in self._patches.items():
            address = pointer_in(capsule, b"dltensor_versioned") + offset
            ctypes.memmove(address, value.tobytes(), value.nbytes)
        return capsule


class OldTensor(Tensor):
    def __dlpack__(self, stream=None):
        return self._array.__dlpack__()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dlpack")
    packager.build(MODEL, folder, dim={"n": [0, 2]})
    with packager.load(folder, threads=1) as opened:
        yield opened


@pytest.mark.parametrize("producer", [Tensor, OldTensor])
@pytest.mark.parametrize("x", [X, np.asfortranarray(X), X[::-1], X[:0]])
def test_tensors_serve_as_inputs_and_as_buffers(model, producer, x):
    y = np.zeros(x.shape, np.float32)
    out = {"y": producer(y)}
    assert model.run({"x": producer(x)}, out=out)["y"] is out["y"]
    np.testing.assert_array_equal(y, 2 * x)


def test_a_tensor_is_read_in_place_and_let_go(model):
    x = X.copy()
    with pytest.raises(packager.PackagerError, match='output "y" overlaps input "x"'):
        model.run({"x": Tensor(x)}, out={"y": Tensor(x)})
    is_alive = weakref.ref(x)
    del x
    gc.collect()
    assert is_alive() is None


class Refusing:
    def __dlpack__(self, **_):
        raise BufferError("it requires a gradient")


class Negated(Tensor):
    def is_neg(self):
        return True


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (Negated(X), None, "has a pending negation"),
        (Tensor(X.astype(float)), None, 'input "x" has dtype float64, expected float32'),
        (Tensor(X.T), None, r"has shape \[3, 2\], which the model was not built for"),
        (Tensor(X, {DEVICE_TYPE: np.int32(2)}), None, "is on a GPU, and this model runs on the"),
        (Tensor(X, {DEVICE_TYPE: np.int32(7)}), None, "is on a device of type 7"),
        (Refusing(), None, 'input "x" cannot be shared by DLPack: it requires a gradient'),
        (X, Tensor(np.broadcast_to(X.copy(), (2, 3))), "is read-only"),
        (X, Tensor(np.asfortranarray(X)), "is not C-contiguous"),
        (X, Tensor(X.astype(np.int32)), 'output "y" has dtype int32'),
        (X, Tensor(X[:1].copy()), r"has shape \[1, 3\], expected \[2, 3\]"),
    ],
)
def test_a_wrong_tensor_is_refused(model, x, y, message):
    with pytest.raises(packager.PackagerError, match=message):
        model.run({"x": x}, out=y and {"y": y})


def test_what_dlpack_cannot_give_may_still_convert_itself(model):
    class Converting(Refusing):
        def __array__(self, dtype=None, copy=None):
            return X

    np.testing.assert_array_equal(model.run({"x": Converting()})["y"], 2 * X)


def test_bfloat16(tmp_path):
    packager.build(parse("g (bfloat16[2, 3] x) => (bfloat16[2, 3] y) { y = Add(x, x) }"), tmp_path)
    x, y = X.astype(ml_dtypes.bfloat16), np.zeros((2, 3), ml_dtypes.bfloat16)
    inputs, out = (Tensor(a.view(np.uint16), {TYPE_CODE: np.uint8(4)}) for a in (x, y))
    packager.load(tmp_path).run({"x": inputs}, out={"y": out})
    np.testing.assert_array_equal(y.astype(np.float32), 2 * X)


def test_tensors_on_the_gpu(driver, tmp_path):
    packager.build(MODEL, tmp_path, dim={"n": [1, 2]}, target="cuda")
    x, y = driver.upload(X), driver.empty((2, 3))
    inputs, out = (
        Tensor(np.zeros_like(X), {DATA: np.uint64(array.pointer), DEVICE_TYPE: np.int32(2)})
        for array in (x, y)
    )
    with packager.load(tmp_path) as model:
        model.run({"x": inputs}, out={"y": out})
    np.testing.assert_array_equal(y.get(), 2 * X)


class Ordering(Tensor):
    """As PyTorch's on a GPU: its array interface names no stream, and DLPack takes one."""

    def __init__(self, array):
        patches = {DATA: np.uint64(array.pointer), DEVICE_TYPE: np.int32(2)}
        super().__init__(np.zeros_like(X), patches)
        self.__cuda_array_interface__, self.streams = array.__cuda_array_interface__, []

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream=None, **options):
        self.streams.append(stream)
        return super().__dlpack__(**options)


def test_a_producer_on_the_gpu_is_told_the_stream(driver, tmp_path):
    packager.build(MODEL, tmp_path, dim={"n": 2}, target="cuda")
    x = driver.upload(X)
    side = driver.make("cuStreamCreate", 1, undo="cuStreamDestroy_v2")
    for stream, told in ((None, 1), (0, 1), (side, side)):
        y = driver.empty((2, 3))
        given, out = Ordering(x), Ordering(y)
        with packager.load(tmp_path, stream=stream) as model:
            model.run({"x": given}, out={"y": out})
            model.run({"x": Tensor(X)})  # numpy refuses a stream
        assert given.streams == out.streams == [told]
        np.testing.assert_array_equal(y.get(), 2 * X)
