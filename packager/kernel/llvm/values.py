"""Writes pure expressions as LLVM instructions."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.kernel import expr as e
from packager.kernel.expr import Expr
from packager.kernel.llvm import narrow
from packager.kernel.llvm.size_values import SizeWriter

# For each operation, the instruction for floats, for signed and for unsigned integers.
_INSTRUCTIONS = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("", "srem", "urem"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "neg": ("fneg", "", ""),
}
_INTRINSICS = {
    "max": ("", "smax", "umax"),
    "min": ("", "smin", "umin"),
    "fma": ("fmuladd", "", ""),
    "abs": ("fabs", "", ""),
    "round": ("roundeven", "", ""),
    **{name: (name, "", "") for name in ("sqrt", "floor", "ceil", "trunc")},
}


def _column(dtype: DType) -> int:
    return 0 if dtype.is_float else 2 if dtype.is_unsigned or dtype is DType.BOOL else 1


def type_name(dtype: DType, lanes: int = 1) -> str:
    if dtype is DType.BOOL:
        scalar = "i1"
    elif dtype.is_float and dtype.size > 2:
        scalar = "float" if dtype.size == 4 else "double"
    else:
        scalar = f"i{8 * dtype.size}"
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def type_suffix(dtype: DType, lanes: int) -> str:
    """How an overloaded intrinsic's name spells a type."""
    scalar = {"float": "f32", "double": "f64"}.get(type_name(dtype), type_name(dtype))
    return scalar if lanes == 1 else f"v{lanes}{scalar}"


def shuffle_mask(picks: Sequence[int]) -> str:
    return f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"


def _literal(constant: Expr) -> str:
    dtype, value = constant.dtype, constant.payload
    if dtype is DType.BOOL:
        return "true" if value else "false"
    if dtype.arithmetic is not dtype:
        return str(dtype.numpy.type(value).view(f"int{8 * dtype.size}"))
    if dtype.is_float:
        return "0x" + struct.pack(">d", value).hex()
    span = 1 << (8 * dtype.size)
    return str((value + span // 2) % span - span // 2)


class ValueWriter:
    """The text of a function's body so far, and the names of the values in scope."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self._names: dict[Expr, str] = {}
        self._count = 0
        self.sizes = SizeWriter()

    def fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def assign(self, instruction: str) -> str:
        name = self.fresh("%v")
        self.lines.append(f"  {name} = {instruction}")
        return name

    def call(self, result: str, intrinsic: str, args: Sequence[tuple[str, str]]) -> str:
        """The text of a call, given each argument's type and value."""
        types = ", ".join(kind for kind, _ in args)
        self.declarations[f"declare {result} @llvm.{intrinsic}({types})"] = None
        return f"call {result} @llvm.{intrinsic}({', '.join(map(' '.join, args))})"

    def bind(self, expr: Expr, name: str) -> None:
        self._names[expr] = name

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Forget afterwards what was computed within, as it does not dominate what follows."""
        outer = len(self._names)
        yield
        while len(self._names) > outer:
            self._names.popitem()

    def name(self, root: Expr) -> str:
        names = self._names
        if root not in names:
            for expr in e.walk(root, done=names.__contains__):
                names[expr] = self._write(expr)
        return names[root]

    def typed(self, expr: Expr) -> str:
        return f"{type_name(expr.dtype, expr.lanes)} {self.name(expr)}"

    def _write(self, expr: Expr) -> str:
        op, args = expr.op, expr.args
        kind = type_name(expr.dtype, expr.lanes)
        if op in _INSTRUCTIONS:
            instruction = _INSTRUCTIONS[op][_column(args[0].dtype)]
            operands = ", ".join([self.typed(args[0]), *map(self.name, args[1:])])
            return self.assign(f"{instruction} {operands}")
        if op in _INTRINSICS:
            name = f"{_INTRINSICS[op][_column(expr.dtype)]}.{type_suffix(expr.dtype, expr.lanes)}"
            return self.assign(self.call(kind, name, [(kind, self.name(arg)) for arg in args]))
        match op:
            case "const":
                return _literal(expr)
            case "assumed":
                return self.name(args[0])
            case "iota":
                return f"<{', '.join(f'i64 {lane}' for lane in range(expr.lanes))}>"
            case "splat" if args[0].op == "const":
                return f"splat ({self.typed(args[0])})"
            case "splat":
                first = self.assign(f"insertelement {kind} poison, {self.typed(args[0])}, i32 0")
                picks = f"<{expr.lanes} x i32> zeroinitializer"
                return self.assign(f"shufflevector {kind} {first}, {kind} poison, {picks}")
            case "shuffle":
                return self._shuffle(expr)
            case "select":
                return self.assign(f"select {', '.join(map(self.typed, args))}")
            case "any":
                bits = self.assign(f"bitcast {self.typed(args[0])} to i{args[0].lanes}")
                return self.assign(f"icmp ne i{args[0].lanes} {bits}, 0")
            case "affine":
                return self._affine(expr)
            case "unit":
                return "1"
            case "floordiv":
                return self._floor_divide(args[0], expr.payload)
            case "mod" if args[0].low >= 0:
                return self.assign(f"urem {self.typed(args[0])}, {self._divisor(expr.payload)}")
            case "mod":
                quotient = self._floor_divide(args[0], expr.payload)
                multiple = self.assign(f"mul i64 {quotient}, {self._divisor(expr.payload)}")
                return self.assign(f"sub {self.typed(args[0])}, {multiple}")
            case "bitcast":
                return self.assign(f"bitcast {self.typed(args[0])} to {kind}")
            case "cast":
                return self._cast(args[0], expr.dtype)
        raise TypeError(f"{expr} is out of scope here, or did not go through an Emitter")

    def _shuffle(self, expr: Expr) -> str:
        first, second = expr.args
        if expr.lanes == 1:
            source, lane = divmod(expr.payload[0], first.lanes)
            return self.assign(f"extractelement {self.typed(expr.args[source])}, i32 {lane}")
        picks = shuffle_mask(expr.payload)
        return self.assign(f"shufflevector {self.typed(first)}, {self.typed(second)}, {picks}")

    def _affine(self, expr: Expr) -> str:
        weights, constant = expr.payload
        terms = list(map(self._weighted, expr.args, weights))
        total = terms[0]
        for term in [*terms[1:], *([str(constant)] if constant else [])]:
            total = self.assign(f"add i64 {total}, {term}")
        return total

    def _weighted(self, atom: Expr, weight: int) -> str:
        if atom is e.UNIT or weight == 1:
            return self.sizes.name(weight) if atom is e.UNIT else self.name(atom)
        return self.assign(f"mul {self.typed(atom)}, {self.sizes.name(weight)}")

    def _divisor(self, divisor: int) -> str:
        return self.sizes.name(sizes.maximum(divisor, 1))

    def _floor_divide(self, value: Expr, divisor: int) -> str:
        kind = type_name(value.dtype, value.lanes)
        by = self.name(e.splat(e.index(sizes.maximum(divisor, 1)), value.lanes))
        if value.low >= 0:
            return self.assign(f"udiv {self.typed(value)}, {by}")
        # For negative x, floor(x / n) is ~(~x / n).
        sign = self.name(value >> 63)
        flipped = self.assign(f"xor {self.typed(value)}, {sign}")
        quotient = self.assign(f"udiv {kind} {flipped}, {by}")
        return self.assign(f"xor {kind} {quotient}, {sign}")

    def _cast(self, value: Expr, dtype: DType) -> str:
        source, kind = value.dtype, type_name(dtype, value.lanes)
        if source.arithmetic is not source:
            return self.name(narrow.widen(value))
        if dtype.arithmetic is not dtype:
            return self.name(narrow.narrow(value, dtype))
        signed = _column(source) == 1
        if source.is_float and dtype.is_float:
            instruction = "fpext" if dtype.size > source.size else "fptrunc"
        elif dtype.is_float:
            instruction = "sitofp" if signed else "uitofp"
        elif source.is_float:
            return self.name(self._truncated(value, dtype))
        elif source is DType.BOOL or dtype.size > source.size:
            instruction = "sext" if signed else "zext"
        else:
            instruction = "trunc" if dtype.size < source.size else "bitcast"
        return self.assign(f"{instruction} {self.typed(value)} to {kind}")

    def _truncated(self, value: Expr, dtype: DType) -> Expr:
        """A float as an integer. LLVM's own saturating conversion would go lane by lane."""
        signed = e.truncation_type(dtype)
        end = -signed.lowest
        in_upper_half = (value >= end) & (dtype is DType.UINT64)
        if dtype is DType.UINT64:
            value = e.select(in_upper_half, value - end, value)
        safe = e.select(value < end, e.maximum(value, -end), 0)
        converted = Expr("value", signed, lanes=value.lanes)
        kind = type_name(signed, value.lanes)
        self.bind(converted, self.assign(f"fptosi {self.typed(safe)} to {kind}"))
        result = e.cast(e.select(value >= end, signed.highest, converted), dtype)
        return e.select(in_upper_half, result + end, result) if dtype is DType.UINT64 else result
