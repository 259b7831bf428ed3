"""Integer arithmetic, logic and bit fields."""

from .function import rule
from .syntax import PtxError, bits_of

BITS = ("b16", "b32", "b64")
SIGNED = ("s16", "s32", "s64")
INTEGERS = (*SIGNED, "u16", "u32", "u64")


def arithmetic(f, i):
    """For the opcodes that floats have too."""
    type_ = i.type(SIGNED if i.opcode in ("neg", "abs") else INTEGERS)
    kind, sign = f"i{bits_of(type_)}", type_[0]
    if i.opcode in ("mul", "mad"):
        return _multiply(f, i, type_)
    if i.opcode in ("neg", "abs"):
        (a,) = f.sources(i, type_)
        result = f.value(f"sub {kind} 0, {a}")
        if i.opcode == "abs":
            result = f.select(f.value(f"icmp slt {kind} {a}, 0"), kind, result, a)
        return f.write(i.operands[0], type_, result)
    a, b = f.sources(i, type_, type_)
    if i.opcode in ("add", "sub"):
        result = f.value(f"{i.opcode} {kind} {a}, {b}")
    elif i.opcode in ("min", "max"):
        result = extreme(f, i.opcode, type_, a, b)
    elif i.opcode in ("div", "rem"):
        result = _divide(f, i.opcode, kind, sign, a, b)
    else:
        raise PtxError("is not for integers")
    return f.write(i.operands[0], type_, result)


rule("rem")(arithmetic)


def extreme(f, which, type_, a, b):
    kind, order = f"i{bits_of(type_)}", "lt" if which == "min" else "gt"
    return f.select(f.value(f"icmp {type_[0]}{order} {kind} {a}, {b}"), kind, a, b)


def _multiply(f, i, type_):
    part, bits = i.take("lo", "hi", "wide", required=True), bits_of(type_)
    if part == "wide" and bits == 64:
        raise PtxError(".wide is for 16 and 32 bits")
    result_type = f"{type_[0]}{2 * bits}" if part == "wide" else type_
    a, b, *addend = f.sources(i, type_, type_, *[result_type] * (i.opcode == "mad"))
    width = bits if part == "lo" else 2 * bits
    a, b = (f.resize(each, bits, width, type_[0] == "s") for each in (a, b))
    result = f.value(f"mul i{width} {a}, {b}")
    if part == "hi":
        result = f.resize(f.value(f"lshr i{width} {result}, {bits}"), width, bits)
    if addend:
        result = f.value(f"add i{bits_of(result_type)} {result}, {addend[0]}")
    f.write(i.operands[0], result_type, result)


def _divide(f, opcode, kind, sign, a, b):
    """A GPU does not trap. By zero, it gives a value that the ISA leaves open: here, all ones."""
    by_zero = f.value(f"icmp eq {kind} {b}, 0")
    divisor = f.select(by_zero, kind, 1, b)
    if sign == "s":
        by_minus_one = f.value(f"icmp eq {kind} {b}, -1")
        a = f.select(by_minus_one, kind, f.value(f"sub {kind} 0, {a}"), a)
        divisor = f.select(by_minus_one, kind, 1, divisor)
    return f.select(by_zero, kind, -1, f.value(f"{sign}{opcode} {kind} {a}, {divisor}"))


@rule("and", "or", "xor", "not")
def _logic(f, i):
    type_ = i.type(("pred", *BITS))
    a, b = (*f.sources(i, type_), -1) if i.opcode == "not" else f.sources(i, type_, type_)
    opcode = "xor" if i.opcode == "not" else i.opcode
    f.write(i.operands[0], type_, f.value(f"{opcode} i{bits_of(type_)} {a}, {b}"))


@rule("shl", "shr")
def _shift(f, i):
    """An amount beyond the width shifts everything out."""
    type_ = i.type(BITS if i.opcode == "shl" else BITS + INTEGERS)
    a, amount = f.sources(i, type_, "u32")
    bits = bits_of(type_)
    opcode = "shl" if i.opcode == "shl" else "ashr" if type_[0] == "s" else "lshr"
    if amount.isdigit() and int(amount) < bits:
        result = f.value(f"{opcode} i{bits} {a}, {amount}")
    else:
        is_within = f.value(f"icmp ult i32 {amount}, {bits}")
        amount = f.resize(f.select(is_within, "i32", amount, bits - 1), 32, bits)
        result = f.value(f"{opcode} i{bits} {a}, {amount}")
        result = result if opcode == "ashr" else f.select(is_within, f"i{bits}", result, 0)
    f.write(i.operands[0], type_, result)


@rule("shf")
def _funnel_shift(f, i):
    low, high, amount = f.sources(i, i.type(["b32"]), "b32", "u32")
    if i.take("wrap", "clamp", required=True) == "wrap":
        amount = f.value(f"and i32 {amount}, 31")
    amount = f.resize(extreme(f, "min", "u32", amount, 32), 32, 64)
    both = f.value(f"shl i64 {f.resize(high, 32, 64)}, 32")
    both = f.value(f"or i64 {both}, {f.resize(low, 32, 64)}")
    if i.take("l", "r", required=True) == "l":
        both, amount = f.value(f"shl i64 {both}, {amount}"), 32
    f.write(i.operands[0], "b32", f.resize(f.value(f"lshr i64 {both}, {amount}"), 64, 32))


@rule("popc", "clz", "brev")
def _count_bits(f, i):
    type_ = i.type(("b32", "b64"))
    (a,), bits = f.sources(i, type_), bits_of(type_)
    if i.opcode == "brev":
        return f.write(i.operands[0], type_, f.intrinsic("bitreverse", f"i{bits}", a))
    if i.opcode == "popc":
        count = f.intrinsic("ctpop", f"i{bits}", a)
    else:
        count = f.call(f"i{bits}", f"llvm.ctlz.i{bits}", f"i{bits} {a}", "i1 false")
    return f.write(i.operands[0], "u32", f.resize(count, bits, 32))


@rule("dp4a")
def _dot_of_bytes(f, i):
    f.require(61, 50)
    if len(i.types) != 2 or not set(i.types) <= {"s32", "u32"}:
        raise PtxError("needs two types, each .s32 or .u32")
    *words, total = f.sources(i, "b32", "b32", "b32")
    for shift in range(0, 32, 8):
        a, b = (
            f.resize(f.resize(f.value(f"lshr i32 {word}, {shift}"), 32, 8), 8, 32, type_ == "s32")
            for word, type_ in zip(words, i.types, strict=True)
        )
        total = f.value(f"add i32 {total}, {f.value(f'mul i32 {a}, {b}')}")
    f.write(i.operands[0], "b32", total)


@rule("prmt")
def _permute(f, i):
    sources = f.sources(i, i.type(["b32"]), "b32", "b32")
    f.write(i.operands[0], "b32", f.call("i32", "ptx_permute", *(f"i32 {s}" for s in sources)))


@rule("bfe")
def _extract_field(f, i):
    type_ = i.type(("u32", "s32", "u64", "s64"))
    (a, start, length), bits = f.sources(i, type_, "u32", "u32"), bits_of(type_)
    rest = (f"i32 {each}" for each in (start, length, bits, int(type_[0] == "s")))
    field = f.call("i64", "ptx_extract_field", f"i64 {f.resize(a, bits, 64)}", *rest)
    f.write(i.operands[0], type_, f.resize(field, 64, bits))


@rule("bfi")
def _insert_field(f, i):
    type_ = i.type(("b32", "b64"))
    (*words, start, length), bits = f.sources(i, type_, type_, "u32", "u32"), bits_of(type_)
    words = [f"i64 {f.resize(word, bits, 64)}" for word in words]
    result = f.call("i64", "ptx_insert_field", *words, f"i32 {start}", f"i32 {length}")
    f.write(i.operands[0], type_, f.resize(result, 64, bits))
