"""Writes a GPU kernel as a module of LLVM IR, which LLVM turns into PTX."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence

from packager.ir import sizes
from packager.ir.dtype import DType
from packager.kernel import builder as b
from packager.kernel import expr as e
from packager.kernel.expr import Expr
from packager.kernel.gpu import statements as gpu
from packager.kernel.gpu.builder import GpuKernel
from packager.kernel.gpu.hardware import WARP, WIDEST_ACCESS
from packager.kernel.llvm.control import ControlWriter, stored_type, table_text
from packager.kernel.llvm.legalize import fits_word
from packager.kernel.llvm.values import type_name
from packager.kernel.memory import Buffer, MemorySpace

_GLOBAL, _SHARED = "ptr addrspace(1)", "ptr addrspace(3)"
_HALVES = "<2 x half>"
_MMA_TYPES = {DType.FLOAT16: "f32.f32", DType.FLOAT32: "tf32", DType.INT8: "s8"}
_MAX_UNROLLED = 160  # statements, in a loop that is unrolled in full
_NARROWEST_COPY = 4  # bytes
# Once the launch before has ended, the next may start and come as far as this.
_OVERLAP = tuple(
    f'  call void asm sideeffect "griddepcontrol.{action};", "~{{memory}}"()'
    for action in ("wait", "launch_dependents")
)


def entry_name(symbol: str, launch: int) -> str:
    return f"{symbol}_{launch}"


def ptx_module_text(kernel: GpuKernel, symbol: str, unaligned: Collection[int] = ()) -> str:
    """A module with an entry for each launch.

    Each takes the addresses of the kernel's arguments, of its scratch memory, and of a word in
    which to store the number of a failure. All are multiples of 16 but the arguments numbered
    in `unaligned`, and the word.
    """
    lines: dict[str, None] = {}
    for number, launch in enumerate(kernel.launches):
        writer = _EntryWriter(kernel, launch, entry_name(symbol, number), unaligned)
        writer.block(launch.body)
        lines |= writer.declarations
        lines[writer.finish()] = None
    unroll = ["!0 = distinct !{!0, !1}", '!1 = !{!"llvm.loop.unroll.full"}']
    return "\n".join([f'target triple = "{kernel.target.llvm_triple}"', *lines, *unroll, ""])


def _unrolled_size(statements: Sequence[b.Statement]) -> float:
    size = 0.0
    for statement in statements:
        if isinstance(statement, b.Loop):
            trips = statement.stop - statement.start
            size += trips.payload * _unrolled_size(statement.body) if _known(trips) else math.inf
        elif isinstance(statement, b.Branch):
            size += 1 + _unrolled_size(statement.body)
        else:
            size += math.inf if isinstance(statement, gpu.Barrier) else 1
    return size


def _known(value: Expr) -> bool:
    return value.op == "const"


class _EntryWriter(ControlWriter):
    def __init__(
        self, kernel: GpuKernel, launch: gpu.GridProgram, symbol: str, unaligned: Collection[int]
    ) -> None:
        super().__init__(counts_in_words=True)
        self._kernel, self._launch = kernel, launch
        self._symbol, self._unaligned = symbol, unaligned
        self._tables: dict[Buffer, str] = {}
        self._written: set[str] = set()
        for variable, register in ((launch.block, "ctaid"), (launch.thread, "tid")):
            if variable.op == "var":
                call = self.call("i32", f"nvvm.read.ptx.sreg.{register}.x", [])
                stop = min(sizes.upper(variable.payload), kernel.gpu.largest_grid[0])
                word = self.assign(call.replace("i32", f"range(i32 0, {stop}) i32", 1))
                self.bind(variable, self.assign(f"zext nneg i32 {word} to i64"))
        start = self.typed(launch.scratch_start)
        self._instruction(f"%own = getelementptr i8, {_GLOBAL} %scratch, {start}")

    def finish(self) -> str:
        launch, symbol = self._launch, self._symbol
        names = [*(f"%argument{n}" for n in range(self._kernel.arguments)), "%scratch"]
        parameters = [
            f"{_GLOBAL} {'noalias readonly ' * self._is_invariant(number, name)}{name}"
            for number, name in enumerate(names)
        ]
        if self.sizes.lines:
            assert self._kernel.sizes_argument is not None
            self.entry += self.sizes.prologue(names[self._kernel.sizes_argument], _GLOBAL)
        shared = f"internal addrspace(3) global [{launch.shared_bytes} x i8] undef"
        if self._kernel.dynamic_shared_bytes(launch):
            shared = "external addrspace(3) global [0 x i8]"
        return "\n".join(
            [
                f"@{symbol}_shared = {shared}, align {WIDEST_ACCESS}",
                f"define ptx_kernel void @{symbol}({', '.join(parameters)}, {_GLOBAL} %status)"
                f' convergent nounwind "no-builtins" "nvvm.maxnreg"="{launch.registers}" {{',
                "entry:",
                *self.entry,
                *(_OVERLAP if self._kernel.gpu.overlaps_launches else ()),
                *self.lines,
                "  ret void",
                "}",
            ]
        )

    def _is_invariant(self, number: int, name: str) -> bool:
        """Then its loads become `ld.global.nc`, which no barrier orders.

        Nor does `griddepcontrol.wait`, so where launches overlap it is only for constants.
        """
        may_change = self._kernel.gpu.overlaps_launches and number not in self._kernel.constants
        return not (may_change or name in self._written)

    def _loop_hint(self, loop: b.Loop) -> str:
        # A thread waits for each load by itself unless the loop is unrolled.
        return ", !llvm.loop !0" if _unrolled_size([loop]) <= _MAX_UNROLLED else ""

    def _statement(self, statement: b.Statement) -> None:
        match statement:
            case b.Load(result, buffer, offset, None):
                self._load(result, buffer, offset)
            case b.Store(buffer, offset, value, None):
                self._store(buffer, offset, value)
            case b.Report(code):
                self._instruction(f"store i32 {code}, {_GLOBAL} %status, align 4")
            case gpu.Barrier():
                self._effect("barrier.cta.sync.aligned.all", [("i32", "0")])
            case gpu.Exchange(result, word, distance):
                operands = [("i32", x) for x in ("-1", self.name(word), str(distance), "31")]
                call = self.call("i32", "nvvm.shfl.sync.bfly.i32", operands)
                self.bind(result, self.assign(call))
            case gpu.AsyncCopy():
                self._copy(statement)
            case gpu.Commit():
                self._effect("cp.async.commit.group", [])
            case gpu.Wait(pending):
                self._effect("cp.async.wait.group", [("i32", str(pending))])
            case gpu.LoadMatrices(results, buffer, offset, is_transposed):
                name = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * is_transposed}.b16.p3"
                self._results(results, name, [self._address(buffer, offset)])
            case gpu.MultiplyMatrices():
                self._multiply(statement)
            case _:
                raise TypeError(f"a GPU has no {statement}")

    def _multiply(self, product: gpu.MultiplyMatrices) -> None:
        rows = 4 * len(product.sums)
        depth = 4 * WARP * len(product.factors) // ((rows + 8) * product.dtype.size)
        factors = self._operands(product.factors)
        if product.dtype is DType.FLOAT16:
            factors = [(_HALVES, self.assign(f"bitcast i32 {x} to {_HALVES}")) for _, x in factors]
        name = f"mma.m{rows}n8k{depth}.row.col.{_MMA_TYPES[product.dtype]}"
        self._results(product.results, name, factors + self._operands(product.sums))

    def _operands(self, scalars: Sequence[Expr]) -> list[tuple[str, str]]:
        return [(type_name(each.dtype), self.name(each)) for each in scalars]

    def _effect(self, intrinsic: str, operands: Sequence[tuple[str, str]]) -> None:
        self._instruction(self.call("void", f"nvvm.{intrinsic}", operands))

    def _results(
        self, results: Sequence[Expr], intrinsic: str, operands: Sequence[tuple[str, str]]
    ) -> None:
        kind = f"{{{', '.join(type_name(result.dtype) for result in results)}}}"
        together = self.assign(self.call(kind, f"nvvm.{intrinsic}", operands))
        for number, result in enumerate(results):
            self.bind(result, self.assign(f"extractvalue {kind} {together}, {number}"))

    def _base(self, buffer: Buffer) -> tuple[str, str, int]:
        """The pointer's type and name, and how many bytes after it the buffer starts."""
        match buffer.space:
            case MemorySpace.ARGUMENT:
                return _GLOBAL, f"%argument{buffer.position}", 0
            case MemorySpace.SCRATCH:
                return _GLOBAL, "%own", buffer.position
            case MemorySpace.SHARED:
                return _SHARED, f"@{self._symbol}_shared", buffer.position
        if buffer not in self._tables:
            name = self._tables[buffer] = f"@{self._symbol}_table{len(self._tables)}"
            self.declarations[f"{name} = internal addrspace(1) {table_text(buffer)}"] = None
        return _GLOBAL, self._tables[buffer], 0

    def _address(self, buffer: Buffer, offset: Expr) -> tuple[str, str]:
        # Unrolled accesses differ only in the constant, so they share a base register.
        kind, address, start = self._base(buffer)
        constant = e.linear_form(offset)[1]
        element = type_name(stored_type(buffer.dtype))
        varying = self.typed(offset - constant)
        address = self.assign(f"getelementptr {element}, {kind} {address}, {varying}")
        if fixed := start + constant * buffer.dtype.size:
            address = self.assign(f"getelementptr i8, {kind} {address}, i64 {fixed}")
        return kind, address

    def _alignment(self, buffer: Buffer, offset: Expr) -> int:
        """What the address is sure to be a multiple of. LLVM splits any access that is wider."""
        if buffer.space is MemorySpace.ARGUMENT and buffer.position in self._unaligned:
            return buffer.dtype.size
        atoms, constant = e.linear_form(offset)
        steps = (weight * buffer.dtype.size for weight in (constant, *atoms.values()))
        return functools.reduce(sizes.common_factor, steps, WIDEST_ACCESS)

    def _load(self, result: Expr, buffer: Buffer, offset: Expr) -> None:
        kind = type_name(stored_type(buffer.dtype), result.lanes)
        address = " ".join(self._address(buffer, offset))
        value = self.assign(f"load {kind}, {address}, align {self._alignment(buffer, offset)}")
        self._bind_loaded(result, value)

    def _store(self, buffer: Buffer, offset: Expr, value: Expr) -> None:
        self._written.add(
            "%scratch" if buffer.space is MemorySpace.SCRATCH else self._base(buffer)[1]
        )
        stored = self.typed(e.cast(value, stored_type(buffer.dtype)))
        address = " ".join(self._address(buffer, offset))
        self._instruction(f"store {stored}, {address}, align {self._alignment(buffer, offset)}")

    def _copy(self, copy: gpu.AsyncCopy) -> None:
        (shared, to), (buffer, start) = copy.destination, copy.source
        size = buffer.dtype.size
        piece = min(copy.count * size, self._alignment(shared, to), self._alignment(buffer, start))
        if piece < _NARROWEST_COPY:
            self._copy_now(copy)
            return
        # Only the widest copies can bypass L1.
        name = f"cp.async.{'cg' if piece == WIDEST_ACCESS else 'ca'}.shared.global.{piece}"
        for n in range(0, copy.count, piece // size):
            operands = [self._address(shared, to + n), self._address(buffer, start + n)]
            if _known(copy.is_wanted) and copy.is_wanted.payload:
                self._effect(name, operands)
            else:
                read = self.name(e.select(copy.is_wanted, e.const(piece, DType.INT32), 0))
                self._effect(f"{name}.s", [*operands, ("i32", read)])

    def _copy_now(self, copy: gpu.AsyncCopy) -> None:
        dtype, count = copy.source[0].dtype, copy.count
        held = b.Local(dtype, count)
        loaded, result = (Expr("value", dtype, lanes=count) for _ in range(2))
        load: list[b.Statement] = [b.Load(loaded, *copy.source, None), b.Set(held, loaded)]
        self.block(
            [
                b.Set(held, e.splat(e.const(0, dtype), count)),
                b.Branch(copy.is_wanted, load),
                b.Get(result, held),
                b.Store(*copy.destination, result, None),
            ]
        )

    def _write(self, expr: Expr) -> str:
        kind, args = type_name(expr.dtype, expr.lanes), expr.args
        if expr.op == "pack":
            vector = "poison"
            for lane, scalar in enumerate(map(self.typed, args)):
                vector = self.assign(f"insertelement {kind} {vector}, {scalar}, i32 {lane}")
            return vector
        if expr.op == "intrinsic":
            return self.assign(self.call(kind, expr.payload, self._operands(args)))
        if expr.op == "cast" and DType.FLOAT16 in (expr.dtype, args[0].dtype):
            return self._convert_half(args[0], kind)
        if (narrow := self._in_words(expr)) is not None:
            return narrow if expr.dtype is DType.BOOL else self.assign(f"sext i32 {narrow} to i64")
        return super()._write(expr)

    def _convert_half(self, value: Expr, kind: str) -> str:
        halves = "half" if value.lanes == 1 else f"<{value.lanes} x half>"
        if value.dtype is DType.FLOAT16:
            half = self.assign(f"bitcast {self.typed(value)} to {halves}")
            return self.assign(f"fpext {halves} {half} to {kind}")
        half = self.assign(f"fptrunc {self.typed(value)} to {halves}")
        return self.assign(f"bitcast {halves} {half} to {kind}")

    def _in_words(self, expr: Expr) -> str | None:
        """Index arithmetic in 32 bits wherever it fits, as 64 take several instructions."""
        if not expr.args or not all(map(fits_word, expr.args)):
            return None
        if expr.op == "affine":
            weights, constant = expr.payload
            reach = sum(
                max(-sizes.lower(w), sizes.upper(w)) * max(-x.low, x.high)
                for x, w in zip(expr.args, weights, strict=True)
            )
            if reach + abs(constant) > DType.INT32.highest:
                return None
            total = "0"
            for atom, weight in zip(expr.args, weights, strict=True):
                term = self.assign(f"mul nsw i32 {self._word(atom)}, {self._size_word(weight)}")
                total = self.assign(f"add nsw i32 {total}, {term}")
            return self.assign(f"add nsw i32 {total}, {constant}")
        if expr.op in ("floordiv", "mod") and expr.args[0].low >= 0:
            divide = "udiv" if expr.op == "floordiv" else "urem"
            divisor = sizes.minimum(sizes.maximum(expr.payload, 1), int(DType.INT32.highest))
            operands = self._word(expr.args[0]), self._size_word(divisor)
            return self.assign(f"{divide} i32 {', '.join(operands)}")
        if expr.op in ("lt", "le", "eq", "min", "max"):
            dtype = DType.BOOL if expr.dtype is DType.BOOL else DType.INT32
            return self.name(e.node(expr.op, dtype, tuple(map(_as_word, expr.args))))
        return None

    def _word(self, index: Expr) -> str:
        return self.name(_as_word(index))

    def _size_word(self, size: int) -> str:
        name = self.sizes.name(size)
        return self.assign(f"trunc i64 {name} to i32") if sizes.is_ranged(size) else name


def _as_word(index: Expr) -> Expr:
    return e.cast(index, DType.INT32)
