"""cvt, comparisons and selection."""

from .floats import FLOATS, ROUNDINGS, flushed, half_of, narrowed, pair_of, saturated, widened
from .function import llvm_type, rule
from .integers import BITS, INTEGERS
from .syntax import PtxError, bits_of

_TO_WHOLE = {"rni": "roundeven", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_ORDERS = ("eq", "ne", "lt", "le", "gt", "ge")
_FLOAT_TESTS = {name: f"o{name}" for name in _ORDERS} | {f"{name}u": f"u{name}" for name in _ORDERS}
_FLOAT_TESTS |= {"num": "ord", "nan": "uno"}
_EQUALITY = {"eq": "eq", "ne": "ne"}
_INTEGER_TESTS = {
    "b": _EQUALITY,
    "s": _EQUALITY | {name: f"s{name}" for name in _ORDERS[2:]},
    "u": _EQUALITY
    | {name: f"u{name}" for name in _ORDERS[2:]}
    | {"lo": "ult", "ls": "ule", "hi": "ugt", "hs": "uge"},
}


@rule("cvt")
def _convert(f, i):
    if i.types == ["tf32", "f32"]:
        return _to_tf32(f, i)
    if len(i.types) != 2 or any(type_[0] not in "suf" for type_ in i.types):
        raise PtxError("needs two numeric types")
    to, source = i.types
    if (to, source) == ("f16x2", "f32"):
        f.require(80, 70)
        rounding = i.take("rn", "rz", required=True)
        high, low = (_rounded(f, "f16", source, v, rounding) for v in f.sources(i, "f32", "f32"))
        return f.write(i.operands[0], to, pair_of(f, low, high))
    destination, operand = i.expect(2)
    value = f.read(operand, source, may_be_wider=True)
    flushes, saturates = "f32" in i.types and i.take("ftz"), i.take("sat")
    if flushes and source == "f32":
        value = flushed(f, "float", value)
    if to[0] == "f":
        value = _to_float(f, i, to, source, value)
        value = flushed(f, "float", value) if flushes and to == "f32" else value
        value = saturated(f, llvm_type(to), value) if saturates else value
    elif source[0] == "f":
        value = _float_to_integer(f, i, to, source, value)
    elif saturates:
        value = _clamped(f, to, source, value)
    else:
        value = f.resize(value, bits_of(source), bits_of(to), source[0] == "s")
    return f.write(destination, to, value, may_be_wider=True)


def _to_tf32(f, i):
    """To the nearest number with ten bits of fraction, and ties away from zero."""
    f.require(80, 70)
    i.take("rna", required=True)
    (value,) = f.sources(i, "f32")
    bits = f.value(f"bitcast float {value} to i32")
    rounded = f.value(f"and i32 {f.value(f'add i32 {bits}, {1 << 12}')}, {-1 << 13}")
    is_nan = f.value(f"fcmp uno float {value}, 0.0")
    f.write(i.operands[0], "b32", f.select(is_nan, "i32", 0x7FFF_E000, rounded))


def _to_float(f, i, to, source, value):
    if to == source:
        rounding = i.take(*_TO_WHOLE)
        return f.intrinsic(_TO_WHOLE[rounding], llvm_type(to), value) if rounding else value
    if source[0] == "f" and bits_of(source) < bits_of(to):
        return f.value(f"fpext {llvm_type(source)} {value} to {llvm_type(to)}")
    return _rounded(f, to, source, value, i.take(*ROUNDINGS, required=True))


def _rounded(f, to, source, value, rounding):
    kind, is_signed = llvm_type(to), source[0] == "s"
    if (source, rounding) == ("f32", "rn"):
        return f.value(f"fptrunc float {value} to {kind}")
    if source[0] == "f":
        return narrowed(f, kind, widened(f, llvm_type(source), value), rounding)
    if rounding == "rn" and to != "f16":
        return f.value(f"{source[0]}itofp {llvm_type(source)} {value} to {kind}")
    value = f.resize(value, bits_of(source), 64, is_signed)
    return narrowed(f, kind, value, rounding, "signed" if is_signed else "unsigned")


def _float_to_integer(f, i, to, source, value):
    """It saturates. NaN gives 0, or just the top bit if either type has 64."""
    kind = llvm_type(to)
    value = widened(f, llvm_type(source), value)
    value = f.intrinsic(_TO_WHOLE[i.take(*_TO_WHOLE, required=True)], "double", value)
    result = f.call(kind, f"llvm.fpto{to[0]}i.sat.{kind}.f64", f"double {value}")
    if 64 not in (bits_of(to), bits_of(source)):
        return result
    is_nan = f.value(f"fcmp uno double {value}, 0.0")
    return f.select(is_nan, kind, 1 << bits_of(to) - 1, result)


def _clamped(f, to, source, value):
    bits = bits_of(to)
    lowest = -(1 << bits - 1) if to[0] == "s" else 0
    value = f.resize(value, bits_of(source), 128, source[0] == "s")
    value = f.intrinsic("smax", "i128", value, lowest)
    return f.resize(f.intrinsic("smin", "i128", value, lowest + (1 << bits) - 1), 128, bits)


@rule("setp")
def _compare(f, i):
    type_ = i.type(BITS + INTEGERS + FLOATS)
    tests = _INTEGER_TESTS.get(type_[0], _FLOAT_TESTS)
    test, combine = tests[i.take(*tests, required=True)], i.take("and", "or", "xor")
    a, b, *other = f.sources(i, type_, type_, *["pred"] * bool(combine))
    if type_ == "f16x2":
        halves = [(half_of(f, a, n), half_of(f, b, n)) for n in (0, 1)]
        results = [f.value(f"fcmp {test} half {x}, {y}") for x, y in halves]
    else:
        kind, is_float = llvm_type(type_), type_[0] == "f"
        if is_float and i.take("ftz"):
            a, b = flushed(f, kind, a), flushed(f, kind, b)
        results = [f.value(f"{'f' if is_float else 'i'}cmp {test} {kind} {a}, {b}")]
        if "|" in i.operands[0]:
            results.append(f.value(f"xor i1 {results[0]}, true"))
    for destination, result in zip(i.operands[0].split("|"), results, strict=True):
        combined = f.value(f"{combine} i1 {result}, {other[0]}") if combine else result
        f.write(destination.strip(), "pred", combined)


@rule("selp")
def _select(f, i):
    type_ = i.type((*BITS, *INTEGERS, "f32", "f64"))
    a, b, condition = f.sources(i, type_, type_, "pred")
    f.write(i.operands[0], type_, f.select(condition, llvm_type(type_), a, b))
