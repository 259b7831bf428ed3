"""What the tuner uses of pycuda, over ctypes: the real one takes too long to build in CI.

The slow tests run the same cases through the real one.
"""

import builtins
import ctypes
from types import SimpleNamespace

try:
    _library = ctypes.CDLL("libcuda.so.1")
except OSError as error:
    raise ImportError(str(error)) from None

device_attribute = SimpleNamespace(L2_CACHE_SIZE=38)
function_attribute = SimpleNamespace(MAX_DYNAMIC_SHARED_SIZE_BYTES=8)
_OUT_OF_MEMORY, _NOT_READY = 2, 600


class Error(Exception):
    pass


class MemoryError(Error, builtins.MemoryError):
    pass


def _call(name, *arguments, allowed=()):
    passed = (ctypes.c_uint64(a) if isinstance(a, int) else a for a in arguments)
    if (status := getattr(_library, name)(*passed)) and status not in allowed:
        text = ctypes.c_char_p()
        _library.cuGetErrorString(status, ctypes.byref(text))
        kind = MemoryError if status == _OUT_OF_MEMORY else Error
        raise kind(f"{name} failed: {text.value.decode()}")
    return status


def _make(name, *arguments, kind=ctypes.c_uint64):
    made = kind()
    _call(name, ctypes.byref(made), *arguments)
    return made.value


def init():
    _call("cuInit", 0)


def get_driver_version():
    return _make("cuDriverGetVersion")


class Device:
    def __init__(self, number):
        self._handle = _make("cuDeviceGet", number)

    def name(self):
        text = ctypes.create_string_buffer(256)
        _call("cuDeviceGetName", text, 256, self._handle)
        return text.value.decode()

    def get_attribute(self, which):
        return _make("cuDeviceGetAttribute", which, self._handle)

    def compute_capability(self):
        return self.get_attribute(75), self.get_attribute(76)

    def retain_primary_context(self):
        context = _make("cuDevicePrimaryCtxRetain", self._handle)
        return SimpleNamespace(
            push=lambda: _call("cuCtxPushCurrent_v2", context),
            pop=lambda: _call("cuCtxPopCurrent_v2", None),
        )


class _Allocation(int):
    def __del__(self):
        _library.cuMemFree_v2(ctypes.c_uint64(self))


def mem_alloc(size):
    return _Allocation(_make("cuMemAlloc_v2", size))


def memcpy_htod(address, array):
    _call("cuMemcpyHtoD_v2", address, array.ctypes.data, array.nbytes)


def memcpy_dtoh(array, address):
    _call("cuMemcpyDtoH_v2", array.ctypes.data, address, array.nbytes)


def memcpy_dtod(address, source, size):
    _call("cuMemcpyDtoD_v2", address, source, size)


def memset_d8(address, byte, size):
    _call("cuMemsetD8_v2", address, byte, size)


def module_from_buffer(ptx):
    module = _make("cuModuleLoadData", ptx)
    return SimpleNamespace(
        get_function=lambda name: _Function(_make("cuModuleGetFunction", module, name.encode()))
    )


class _Function:
    def __init__(self, handle):
        self._handle = handle

    def set_attribute(self, which, value):
        _call("cuFuncSetAttribute", self._handle, which, value)

    def prepare(self, types):
        self._count = len(types)

    def prepared_call(self, grid, block, *arguments, shared_size=0):
        values = (ctypes.c_uint64 * self._count)(*arguments)
        places = [ctypes.addressof(values) + 8 * n for n in range(self._count)]
        parameters = (ctypes.c_void_p * self._count)(*places)
        _call("cuLaunchKernel", self._handle, *grid, 1, *block, shared_size, None, parameters, None)


class Event:
    def __init__(self):
        self._handle = _make("cuEventCreate", 0)

    def record(self):
        _call("cuEventRecord", self._handle, None)

    def query(self):
        return not _call("cuEventQuery", self._handle, allowed=[_NOT_READY])

    def synchronize(self):
        _call("cuEventSynchronize", self._handle)

    def time_since(self, start):
        return _make("cuEventElapsedTime", start._handle, self._handle, kind=ctypes.c_float)
