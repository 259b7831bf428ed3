"""Writes a CPU's kernel as a module of LLVM IR.

The IR is built as text, which is several times quicker than `llvmlite.ir` and can carry
any attribute.
"""

from __future__ import annotations

from collections.abc import Sequence

from packager.ir.dtype import DType
from packager.kernel import builder as b
from packager.kernel import expr as e
from packager.kernel.expr import Expr
from packager.kernel.llvm.control import ControlWriter, stored_type, table_text
from packager.kernel.llvm.legalize import replacement
from packager.kernel.llvm.values import shuffle_mask, type_name, type_suffix
from packager.kernel.maths.gates import AVX512_INTRINSICS
from packager.kernel.memory import Buffer, MemorySpace

# LLVM takes quadratic time in a function's noalias pointers, and in values that are live together.
_MAX_PARAMETERS = 128
_ENTRY_PARAMETERS = "ptr %arguments, ptr %scratch, i32 %t, i32 %p, ptr %common"
_NATIVE_HALVES = {DType.FLOAT16: "half", DType.BFLOAT16: "bfloat"}


def module_text(kernel: b.Kernel, symbol: str) -> str:
    """A module that defines `symbol`, with the signature that the runtime calls."""
    writer = _FunctionWriter(kernel)
    writer.block(kernel.body)
    return writer.finish(symbol)


def _is_lane(vector: Expr) -> bool:
    return vector.op == "shuffle" and len(set(vector.payload)) == 1


class _FunctionWriter(ControlWriter):
    def __init__(self, kernel: b.Kernel) -> None:
        super().__init__(counts_in_words=kernel.target.is_32_bit)
        self.kernel = kernel
        self.entry += ["  %status = alloca i32", "  store i32 0, ptr %status"]
        self.tables: list[str] = []
        self.pointers: dict[Buffer, str] = {}
        self.parameters: dict[str, str] = {}  # of the body: how the entry point gets each
        self.bind(kernel.previous_task, "%previous")
        if kernel.task.op == "var":
            self.bind(kernel.task, "%task")

    def finish(self, symbol: str) -> str:
        if self.sizes.lines:
            assert self.kernel.sizes_argument is not None
            pointer = self._base(
                Buffer(DType.INT64, MemorySpace.ARGUMENT, self.kernel.sizes_argument), True
            )
            self.entry += self.sizes.prologue(pointer)
        # The body is a function of its own so that its pointers can be declared noalias.
        declared = "".join(f"ptr noalias {name}, " for name in self.parameters)
        passed = "".join(f"ptr {name}, " for name in self.parameters)
        bits = 32 * self.kernel.lanes
        # Windows walks a stack only by tables, and MSVC's linker knows no hidden symbols.
        is_windows = "windows" in self.kernel.target.llvm_triple
        scope, unwinding = (
            ("dso_local", "nounwind uwtable") if is_windows else ("hidden", "nounwind")
        )
        return "\n".join(
            [
                f'target triple = "{self.kernel.target.llvm_triple}"',
                *self.tables,
                f"define internal i32 @body({declared}i64 %task, i64 %previous) alwaysinline #0 {{",
                "entry:",
                *self.entry,
                *self.lines,
                "  %result = load i32, ptr %status",
                "  ret i32 %result",
                "}",
                f"define {scope} i32 @{symbol}({_ENTRY_PARAMETERS}) #0 {{",
                *self.parameters.values(),
                "  %task = zext i32 %t to i64",
                "  %previous = sext i32 %p to i64",
                f"  %result = call i32 @body({passed}i64 %task, i64 %previous)",
                "  ret i32 %result",
                "}",
                *self.declarations,
                f'attributes #0 = {{ {unwinding} "no-builtins" "prefer-vector-width"="{bits}"'
                f' "min-legal-vector-width"="{bits}" }}',
                "",
            ]
        )

    def _statement(self, statement: b.Statement) -> None:
        match statement:
            case b.Load():
                self._load(statement)
            case b.Store():
                self._store(statement)
            case b.Prefetch(buffer, offset, level):
                hints = [("i32", "0"), ("i32", str(4 - level)), ("i32", "1")]
                address = ("ptr", self._address(buffer, offset))
                self._instruction(self.call("void", "prefetch.p0", [address, *hints]))
            case b.Fence():
                self._instruction('call void asm sideeffect "", "~{memory}"()')
            case b.Report(status):
                self._instruction(f"store i32 {status}, ptr %status")

    def _write(self, expr: Expr) -> str:
        target = self.kernel.target
        if (other := replacement(expr, target)) is not None:
            return self.name(other)
        if expr.op in AVX512_INTRINSICS:
            (name, fixed), kind = AVX512_INTRINSICS[expr.op], type_name(expr.dtype, expr.lanes)
            operands = [(kind, self.name(arg)) for arg in expr.args]
            return self.assign(self.call(kind, name, [*operands, *fixed]))
        if expr.op == "intrinsic":
            operands = list(map(self._natively_typed, expr.args))
            return self.assign(self.call(type_name(expr.dtype, expr.lanes), expr.payload, operands))
        if expr.op == "pinned":
            kind, register = (
                type_name(expr.dtype, expr.lanes),
                "w" if "neon" in target.features else "v",
            )
            operand = self.typed(expr.args[0])
            return self.assign(f'call {kind} asm sideeffect "", "={register},0"({operand})')
        if expr.op == "cast" and expr.args[0].dtype is DType.FLOAT16 and target.widens_half:
            source = " ".join(self._natively_typed(expr.args[0]))
            return self.assign(f"fpext {source} to {type_name(expr.dtype, expr.lanes)}")
        # ARMv7 fuses only when told to, and its fused instruction takes no lane.
        if expr.op == "fma" and "vfp4" in target.features and not _is_lane(expr.args[0]):
            kind, suffix = type_name(expr.dtype, expr.lanes), type_suffix(expr.dtype, expr.lanes)
            operands = [(kind, self.name(arg)) for arg in expr.args]
            return self.assign(self.call(kind, f"fma.{suffix}", operands))
        return super()._write(expr)

    def _natively_typed(self, value: Expr) -> tuple[str, str]:
        """Its type and name. Elsewhere, 16-bit floats are integers to LLVM."""
        kind = type_name(value.dtype, value.lanes)
        if value.dtype not in _NATIVE_HALVES:
            return kind, self.name(value)
        native = kind.replace("i16", _NATIVE_HALVES[value.dtype])
        return native, self.assign(f"bitcast {self.typed(value)} to {native}")

    def _base(self, buffer: Buffer, is_parameter: bool = False) -> str:
        if buffer in self.pointers:
            return self.pointers[buffer]
        is_crowded = len(self.parameters) >= _MAX_PARAMETERS and not is_parameter
        if buffer.space is MemorySpace.ARGUMENT and is_crowded:
            self.parameters["%slots"] = "  %slots = getelementptr ptr, ptr %arguments, i32 0"
            slot = self.assign(f"getelementptr ptr, ptr %slots, i32 {buffer.position}")
            return self.assign(f"load volatile ptr, ptr {slot}")  # or it is hoisted out of loops
        space = f"%{buffer.space.name.lower()}"
        name = f"{space}{buffer.position}"
        if buffer.space is MemorySpace.ARGUMENT:
            self.parameters[name] = (
                f"  {name}.slot = getelementptr ptr, ptr %arguments, i32 {buffer.position}\n"
                f"  {name} = load ptr, ptr {name}.slot"
            )
        elif buffer.space in (MemorySpace.SCRATCH, MemorySpace.COMMON):
            self.parameters[name] = (
                f"  {name} = getelementptr i8, ptr {space}, i64 {buffer.position}"
            )
        elif buffer.space is MemorySpace.STACK:
            name = self.fresh("%stack")
            size = buffer.position * buffer.dtype.size
            self.entry.append(f"  {name} = alloca [{size} x i8], align 64")
        else:
            name = self.fresh("@table")
            self.tables.append(f"{name} = private unnamed_addr {table_text(buffer)}")
        self.pointers[buffer] = name
        return name

    def _address(self, buffer: Buffer, offset: Expr) -> str:
        # Unrolled accesses differ only in the constant, so they share a base register.
        constant = e.linear_form(offset)[1]
        step = f"getelementptr {type_name(stored_type(buffer.dtype))}, ptr"
        address = self.assign(f"{step} {self._base(buffer)}, {self.typed(offset - constant)}")
        return self.assign(f"{step} {address}, i64 {constant}") if constant else address

    def _mask(self, mask: b.Mask, lanes: int) -> tuple[str, str]:
        vector = mask if isinstance(mask, Expr) else e.iota(lanes) < (mask or lanes)
        return type_name(DType.BOOL, lanes), self.name(vector)

    def _load(self, load: b.Load) -> None:
        dtype, lanes = stored_type(load.buffer.dtype), load.result.lanes
        kind, suffix = type_name(dtype, lanes), type_suffix(dtype, lanes)
        alignment = f"align {dtype.size}"
        zero = (kind, "zeroinitializer")
        if load.offset.lanes > 1:
            step = f"getelementptr {type_name(dtype)}, ptr {self._base(load.buffer)}"
            addresses = self.assign(f"{step}, {self.typed(load.offset)}")
            args = [(f"<{lanes} x ptr>", f"{alignment} {addresses}"), self._mask(load.mask, lanes)]
            value = self.assign(
                self.call(kind, f"masked.gather.{suffix}.v{lanes}p0", [*args, zero])
            )
        else:
            address = self._address(load.buffer, load.offset)
            if load.mask is None:
                verb = "load volatile" if load.is_volatile else "load"
                value = self.assign(f"{verb} {kind}, ptr {address}, {alignment}")
            elif isinstance(load.mask, int) and load.mask == 1:
                # LLVM aborts on widening a loaded vector of one element.
                scalar = type_name(dtype)
                first = self.assign(f"load {scalar}, ptr {address}, {alignment}")
                value = self.assign(f"insertelement {' '.join(zero)}, {scalar} {first}, i32 0")
            elif isinstance(load.mask, int) and not self.kernel.target.has_mask_registers:
                short = f"<{load.mask} x {type_name(dtype)}>"
                part = self.assign(f"load {short}, ptr {address}, {alignment}")
                value = self._resize(short, part, [min(i, load.mask) for i in range(lanes)])
            else:
                args = [("ptr", f"{alignment} {address}"), self._mask(load.mask, lanes), zero]
                value = self.assign(self.call(kind, f"masked.load.{suffix}.p0", args))
        self._bind_loaded(load.result, value)

    def _store(self, store: b.Store) -> None:
        dtype, lanes = stored_type(store.buffer.dtype), store.value.lanes
        kind, value = type_name(dtype, lanes), self.name(e.cast(store.value, dtype))
        alignment = f"align {dtype.size}"
        address = self._address(store.buffer, store.offset)
        if store.mask is None:
            self._instruction(f"store {kind} {value}, ptr {address}, {alignment}")
        elif isinstance(store.mask, int) and not self.kernel.target.has_mask_registers:
            part = self._resize(kind, value, range(store.mask))
            short = f"<{store.mask} x {type_name(dtype)}>"
            self._instruction(f"store {short} {part}, ptr {address}, {alignment}")
        else:
            args = [(kind, value), ("ptr", f"{alignment} {address}"), self._mask(store.mask, lanes)]
            name = f"masked.store.{type_suffix(dtype, lanes)}.p0"
            self._instruction(self.call("void", name, args))

    def _resize(self, kind: str, vector: str, picks: Sequence[int]) -> str:
        """Pick lanes of `vector`; those past its end are zero."""
        chosen = shuffle_mask(picks)
        return self.assign(f"shufflevector {kind} {vector}, {kind} zeroinitializer, {chosen}")
