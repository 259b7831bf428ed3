"""Kernels that NVIDIA's compiler made give the documented results on the stand-in driver.

So it does not merely share the product's reading of PTX. `make test-gpu` checks these tests.
"""

import math

import numpy as np
import nvrtc
import pytest
from paths import HELPERS
from support import assert_close

CHECKS = HELPERS / "cuda_driver/checks"
BLOCKS, TENSOR_CORES = ((CHECKS / f"{name}.cu").read_text() for name in ("blocks", "tensor_cores"))
COUNT = 256
LANES = np.arange(COUNT) % 32
C_TYPES = {
    "f2": "__half",
    "f4": "float",
    "f8": "double",
    "i1": "signed char",
    "u1": "unsigned char",
}
C_TYPES |= {"i2": "short", "u2": "unsigned short", "i4": "int", "u4": "unsigned"}
C_TYPES |= {"i8": "long long", "u8": "unsigned long long"}


def each(function):
    """On Python's numbers, whose integers do not overflow."""
    return lambda a, b: np.array(list(map(function, a.tolist(), b.tolist())), object)


def lane(source, width=32):
    """The value of lane `source`, or a lane's own if that is outside its group of `width`."""
    source = np.where(source // width == LANES // width, source, LANES)
    return lambda a, b: a[np.arange(COUNT) - LANES + source]


def over_warp(function):
    return lambda a, b: np.repeat([function(warp) for warp in a.reshape(-1, 32)], 32)


def toward(limit, exact):
    """Rounds float64 values to float32, in the direction of `limit`."""
    near = exact.astype("f4")
    is_beyond = (near < exact) if limit > 0 else (near > exact)
    return np.where(is_beyond, np.nextafter(near, np.float32(limit)), near)


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


# By CUDA C++ expression: the type of a and b, the result's, and the result.
EXACT = {
    "a * b - a": ("u4", "u4", lambda a, b: a * b - a),
    "a * b + 7": ("u8", "u8", lambda a, b: a * b + 7),
    "(long long)a * b": ("i4", "i8", lambda a, b: a.astype("i8") * b),
    "__mul64hi(a, b)": ("i8", "i8", each(lambda a, b: a * b >> 64)),
    "__umulhi(a, b)": ("u4", "u4", each(lambda a, b: a * b >> 32)),
    "a / (b >> 20 | 2)": ("i4", "i4", each(lambda a, b: quotient(a, b >> 20 | 2))),
    "a % (b >> 9 | 1)": ("u8", "u8", lambda a, b: a % (b >> 9 | 1)),
    "a / 7 + a % 100": ("u4", "u4", lambda a, b: a // 7 + a % 100),
    "a / -13": ("i8", "i8", each(lambda a, b: quotient(a, -13))),
    "a >> (b & 63)": ("i8", "i8", lambda a, b: a >> (b & 63)),
    "a << (b & 31) ^ ~b >> 3": ("u4", "u4", lambda a, b: a << (b & 31) ^ ~b >> 3),
    "__funnelshift_l(a, b, 5)": ("u4", "u4", lambda a, b: b << 5 | a >> 27),
    "__byte_perm(a, b, 0x1054)": ("u4", "u4", lambda a, b: a << 16 | b & 0xFFFF),
    "a >> 7 & 0x3ff": ("u8", "u8", lambda a, b: a >> 7 & 0x3FF),
    "__popcll(a) + __clzll(b)": (
        "u8",
        "i4",
        each(lambda a, b: a.bit_count() + 64 - b.bit_length()),
    ),
    "__brev(a)": ("u4", "u4", each(lambda a, b: int(f"{a:032b}"[::-1], 2))),
    "min(a, b) + abs(b >> 1)": ("i1", "i4", each(lambda a, b: min(a, b) + abs(b >> 1))),
    "__dp4a(a, b, 7)": (
        "i4",
        "i4",
        lambda a, b: (a.view("i1").astype("i4") * b.view("i1")).reshape(-1, 4).sum(1) + 7,
    ),
    "max(a, b)": ("u8", "u8", np.maximum),
    "a < b ? a : -1": ("u2", "i8", lambda a, b: np.where(a < b, a.astype("i8"), -1)),
    "a * b": ("i2", "i1", lambda a, b: (a * b).astype("i1")),
    "(float)a": ("i8", "f4", lambda a, b: a.astype("f4")),
    "(double)a": ("u8", "f8", lambda a, b: a.astype("f8")),
    "a / b": ("f4", "f4", np.divide),
    "sqrt(a) - 1 / b": ("f8", "f8", lambda a, b: np.sqrt(a) - 1 / b),
    "fminf(a, b)": ("f4", "f4", np.fmin),
    "fmax(fabs(a), -b)": ("f8", "f8", lambda a, b: np.fmax(abs(a), -b)),
    "copysignf(a, b)": ("f4", "f4", np.copysign),
    "fmodf(a, b)": ("f4", "f4", np.fmod),
    "rintf(a) + floorf(b)": ("f4", "f4", lambda a, b: np.rint(a) + np.floor(b)),
    "ceil(a) - trunc(b)": ("f8", "f8", lambda a, b: np.ceil(a) - np.trunc(b)),
    "(a < b) + 2 * !(a >= b)": ("f4", "u1", lambda a, b: (a < b) + 2 * ~(a >= b)),
    "__fmul_rd(a, b)": ("f4", "f4", lambda a, b: toward(-np.inf, a.astype("f8") * b)),
    "__double2float_ru(a)": ("f8", "f4", lambda a, b: toward(np.inf, a)),
    "__saturatef(a)": ("f4", "f4", lambda a, b: np.nan_to_num(a).clip(0, 1)),
    "__float2int_rz(a)": (
        "f4",
        "i4",
        lambda a, b: np.nan_to_num(a.astype("f8")).clip(-(2**31), 2**31 - 1),
    ),
    "__float2half(a)": ("f4", "f2", lambda a, b: a.astype("f2")),
    "__double2half(a)": ("f8", "f2", lambda a, b: a.astype("f2")),
    "__half2float(a)": ("f2", "f4", lambda a, b: a),
    "__low2half(__floats2half2_rn(a, b))": ("f4", "f2", lambda a, b: a.astype("f2")),
    "__high2half(__hmul2(__halves2half2(b, a), __half2half2(b)))": ("f2", "f2", np.multiply),
    "__shfl_xor_sync(~0u, a, 5)": ("i8", "i8", lane(LANES ^ 5)),
    "__shfl_down_sync(~0u, a, 3)": ("i4", "i4", lane(LANES + 3)),
    "__shfl_down_sync(~0u, a, 3, 8)": ("i4", "i4", lane(LANES + 3, 8)),
    "__shfl_up_sync(~0u, a, 2, 16)": ("f4", "f4", lane(LANES - 2, 16)),
    "__shfl_sync(~0u, a, 6, 4)": ("u4", "u4", lane(LANES // 4 * 4 + 2)),
    "__ballot_sync(~0u, a < 0)": ("i4", "u4", over_warp(lambda a: (a < 0) @ 2 ** np.arange(32))),
    "__any_sync(~0u, a == 0)": ("i4", "i4", over_warp(lambda a: (a == 0).any())),
    "__syncthreads_count(a > b)": ("i4", "i4", lambda a, b: np.full(COUNT, (a > b).sum())),
}
# NVIDIA's library builds these from dozens of instructions each, and promises a few last places.
NEAR = {
    "expf(a)": ("f4", "f4", lambda a, b: np.exp(a)),
    "logf(a)": ("f4", "f4", lambda a, b: np.log(a)),
    "sinf(a)": ("f4", "f4", lambda a, b: np.sin(a)),
    "tanhf(a)": ("f4", "f4", lambda a, b: np.tanh(a)),
    "erff(a)": ("f4", "f4", each(lambda a, b: math.erf(a))),
    "powf(a, b)": ("f4", "f4", np.power),
    "atan2f(a, b)": ("f4", "f4", np.arctan2),
    "rsqrtf(a)": ("f4", "f4", lambda a, b: 1 / np.sqrt(a)),
    "exp(a)": ("f8", "f8", lambda a, b: np.exp(a)),
    "log(a)": ("f8", "f8", lambda a, b: np.log(a)),
}
EXPRESSIONS = EXACT | NEAR
SOURCE = "#include <cuda_fp16.h>\n" + "".join(
    f'extern "C" __global__ void k{number}({C_TYPES[given]} *pairs, {C_TYPES[result]} *out) {{'
    f" auto a = pairs[threadIdx.x], b = pairs[{COUNT} + threadIdx.x];"
    f" out[threadIdx.x] = {expression}; }}\n"
    for number, (expression, (given, result, _)) in enumerate(EXPRESSIONS.items())
)


def operands(dtype):
    """Every pair of some special values, and then random ones."""
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        special = [0, -1, 2.5, np.nan, np.inf, -np.inf, limits.max, limits.smallest_subnormal]
        pairs = rng.standard_normal((2, COUNT)) * 10 ** rng.uniform(-3, 3, (2, COUNT))
    else:
        limits = np.iinfo(dtype)
        special = [0, 1, 3, limits.min, limits.max]
        pairs = rng.integers(limits.min, limits.max, (2, COUNT), dtype)
    pairs, special = pairs.astype(dtype), np.array(special, dtype)
    pairs[:, : special.size**2] = np.reshape(np.meshgrid(special, special), (2, -1))
    return pairs


def kernel(driver, source, name, architecture=61):
    driver.require(architecture)
    if driver.make("cuDriverGetVersion") < 12090:
        pytest.skip("NVRTC's PTX needs a driver for CUDA 12.9")
    return driver.kernel(nvrtc.compiled(source, architecture), name)


@pytest.mark.parametrize("architecture", [61, 80])
@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_expression(driver, expression, architecture):
    given, result, function = EXPRESSIONS[expression]
    name, pairs = f"k{list(EXPRESSIONS).index(expression)}", operands(given)
    compiled = kernel(driver, SOURCE, name, architecture)
    out = driver.empty(COUNT, result)
    driver.launch(compiled, 1, COUNT, driver.upload(pairs), out)
    with np.errstate(all="ignore"):
        wide = pairs.astype(np.longdouble) if expression in NEAR else pairs
        expected = function(*wide).astype(result)
    if expression in EXACT:
        np.testing.assert_array_equal(out.get(), expected, strict=True)
    else:
        limits = np.finfo(result)
        np.testing.assert_allclose(out.get(), expected, 4 * limits.eps, limits.smallest_subnormal)


def test_a_product_in_shared_tiles(driver):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape, np.float32) for shape in ((37, 50), (50, 19)))
    c, sizes = driver.empty((37, 19)), np.int32([37, 19, 50])
    product = kernel(driver, BLOCKS, "tiled_product")
    driver.launch(product, (2, 3), (16, 16), driver.upload(a), driver.upload(b), c, *sizes)
    assert_close(c.get(), a.astype("f8") @ b, 1e-6)


def test_a_sort_in_dynamic_shared_memory(driver):
    keys = np.random.default_rng(0).integers(-999, 999, (3, 1024), np.int32)
    on_gpu = driver.upload(keys)
    driver.launch(kernel(driver, BLOCKS, "bitonic_sort"), 3, 1024, on_gpu, shared=4096)
    assert_close(on_gpu.get(), np.sort(keys))


def test_a_histogram_by_atomic_additions(driver):
    data = np.random.default_rng(0).integers(0, 256, 4000, np.uint8)
    counts = driver.upload(np.zeros(256, np.uint32))
    histogram = kernel(driver, BLOCKS, "histogram")
    driver.launch(histogram, 3, 100, driver.upload(data), counts, np.int32(1000))
    assert counts.get().tolist() == np.bincount(data, minlength=256).tolist()


def test_local_and_constant_memory(driver):
    picks, out = np.random.default_rng(0).integers(0, 6, (70, 4), np.int32), driver.empty(70, "i4")
    driver.launch(kernel(driver, BLOCKS, "private_tallies"), 1, 70, driver.upload(picks), out)
    tallies = (picks[:, :3] == picks[:, 3:]).sum(axis=1)
    assert out.get().tolist() == (tallies + (-10) ** (picks[:, 0] % 4)).tolist()


@pytest.mark.parametrize("depth", [8, 16])
@pytest.mark.parametrize("order", ["rows", "columns"])
def test_cutlass_products_on_tensor_cores(driver, order, depth):
    ptx = nvrtc.compiled(TENSOR_CORES, 80)
    assert all(word in ptx for word in ("m16n8k8", "m16n8k16", "x2", "x4.trans", "cp.async.cg"))
    a, b = np.random.default_rng(0).standard_normal((2, 64, 64)).astype(np.float16)
    stored_b, c = driver.upload(b if order == "rows" else b.T), driver.empty((64, 64))
    product = kernel(driver, TENSOR_CORES, f"by_{order}_{depth}", 80)
    driver.launch(product, 1, 64, driver.upload(a), stored_b, c)
    assert_close(c.get(), a.astype("f8") @ b.astype("f8"), 1e-5)


@pytest.mark.parametrize("name", ["tf32_8", "s8_16", "s8_32"])
def test_cutlass_products_in_other_types(driver, name):
    rng = np.random.default_rng(0)
    if name == "tf32_8":  # half has the same digits
        (a, b), sums = np.float32(np.float16(rng.standard_normal((2, 64, 32)))), "f4"
    else:
        (a, b), sums = rng.integers(-128, 128, (2, 64, 128), np.int8), "i4"
    c = driver.empty((64, 64), sums)
    driver.launch(kernel(driver, TENSOR_CORES, name, 80), 1, 64, *map(driver.upload, (a, b)), c)
    assert_close(c.get(), (a.astype("f8") @ b.T.astype("f8")).astype(sums), 1e-5)


def test_rounding_to_tf32(driver):
    source = (
        '#include <mma.h>\nextern "C" __global__ void k(float *x) {'
        " x[threadIdx.x] = nvcuda::wmma::__float_to_tf32(x[threadIdx.x]); }"
    )
    ulp = 2.0**-10
    pairs = {1 + ulp / 2: 1 + ulp, -1 - ulp / 2: -1 - ulp, 1 + ulp / 3: 1, 2 - ulp / 4: 2}
    x = driver.upload(np.float32([*pairs, np.inf, np.nan]))
    driver.launch(kernel(driver, source, "k", 80), 1, 6, x)
    np.testing.assert_array_equal(x.get(), [*pairs.values(), np.inf, np.nan])


@pytest.mark.parametrize(
    ("size", "stride", "conflicts", "sectors"),
    [(4, 1, 1, 4), (4, 2, 2, 8), (4, 3, 1, 12), (4, 32, 32, 32), (16, 1, 1, 16), (16, 4, 4, 32)],
)
def test_bank_conflicts_and_sectors_are_counted(driver, stand_in, size, stride, conflicts, sectors):
    stand_in.configure(traffic=1)
    source, result = driver.upload(np.zeros(32 * 32 * 4, "f4")), driver.empty(32 * 4)
    driver.launch(
        kernel(driver, BLOCKS, f"strided_{size}"), 1, 32, source, result, np.int32(stride)
    )
    result.get()
    passes = 2 * size // 4  # a store and a load
    expected = (conflicts * passes, passes, sectors, size, size, size)
    assert stand_in.traffic() == {f"strided_{size}": expected}
