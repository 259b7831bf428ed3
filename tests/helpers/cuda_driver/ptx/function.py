"""Writes one kernel as an LLVM function. Each PTX register is a slot on the stack."""

import re

from .syntax import PtxError, bits_of, literal, parse_variable, split_operands

SPECIAL_REGISTERS = [
    *(f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"),
    *("%laneid", "%warpid", "%dynamic_smem_size"),
]
_FLOATS = {"f16": "half", "f32": "float", "f64": "double", "f16x2": "<2 x half>"}
_TYPES = {"pred", "tf32", *_FLOATS}
_TYPES |= {f"{kind}{bits}" for kind in "bsu" for bits in (8, 16, 32, 64)}
_INSTRUCTION = re.compile(r"(?:@(!?[%\w$]+)\s+)?([a-z][\w.:]*)\s*(.*)", re.S)
_NUMBERED = re.compile(r"(.*?)(\d+)")
RULES = {}  # by opcode: a function of (Function, Instruction)


def rule(*opcodes):
    def register(lower):
        RULES.update(dict.fromkeys(opcodes, lower))
        return lower

    return register


def llvm_type(type_):
    return _FLOATS.get(type_) or f"i{bits_of(type_)}"


class Instruction:
    """A rule takes the modifiers that it honours, and any that is left over is an error."""

    def __init__(self, name, operands):
        self.opcode, *words = name.split(".")
        self.types = [word for word in words if word in _TYPES]
        self.modifiers = [word for word in words if word not in _TYPES]
        self.operands = split_operands(operands)

    def take(self, *choices, required=False):
        for choice in choices:
            if choice in self.modifiers:
                self.modifiers.remove(choice)
                return choice
        if required:
            raise PtxError(f"needs one of .{', .'.join(choices)}")
        return None

    def type(self, allowed):
        if len(self.types) != 1 or self.types[0] not in allowed:
            raise PtxError(f"its type must be one of .{', .'.join(allowed)}")
        return self.types[0]

    def expect(self, count):
        if len(self.operands) != count:
            raise PtxError(f"takes {count} operands")
        return self.operands


class Space:
    """Places variables one after another."""

    def __init__(self):
        self.size = 0

    def place(self, variable):
        offset = -(-self.size // variable.alignment) * variable.alignment
        self.size = offset + variable.size
        return offset


class Function:
    def __init__(self, module, kernel, declarations):
        self.module, self.kernel, self.declarations = module, kernel, declarations
        self.spaces = {name: Space() for name in ("param", "shared", "local")}
        self.line = self._values = self._scope_count = 0
        self._lines, self._slots, self._scopes = [], {}, []
        self.symbols = {}  # by name: the space, and the offset in it or the module's index

    def lower(self, name):
        self._place_variables()
        labels = iter(_labels_by_scope(self.kernel.statements))
        for line, statement in self.kernel.statements:
            self.line = line
            try:
                self._statement(statement, labels)
            except PtxError as error:
                text = " ".join(statement.split())
                raise PtxError(f"line {self.line}: {text}: {error}") from None
        slots = [f"{slot} = alloca i{max(bits, 8)}" for slot, bits in self._slots.items()]
        head = f"define internal void {name}(ptr %special, ptr %parameters, ptr %variables) #0 {{"
        exchange = "%exchange = alloca [16 x i32]"
        return "\n".join([head, exchange, *slots, *self._lines, "ret void", "}"])

    def _place_variables(self):
        statements = [statement for _, statement in self.kernel.statements]
        names = set(re.findall(r"[\w$]+", " ".join(statements)))
        own = [parse_variable(s) for s in statements if s[0] == "." and not s.startswith(".reg")]
        in_memory = [v for v in self.module.variables if v.space in ("global", "const")]
        self.symbols = {v.name: (v.space, index) for index, v in enumerate(in_memory)}
        shared = [v for v in self.module.variables if v.space == "shared" and v.name in names]
        # The dynamic shared memory, which has no size, follows the rest.
        for variable in sorted([*self.kernel.parameters, *shared, *own], key=lambda v: not v.size):
            if variable.space not in self.spaces:
                raise PtxError(f"{variable.name}: declare .{variable.space} outside the kernel")
            offset = self.spaces[variable.space].place(variable)
            self.symbols[variable.name] = (variable.space, offset)

    def _statement(self, statement, labels):
        if statement == "{":
            self._scope_count += 1
            self._scopes.append((self._scope_count, {}, next(labels)))
        elif statement == "}":
            self._scopes.pop()
        elif statement[-1] == ":":
            self.start_block(self.label(statement[:-1].strip()))
        elif statement.startswith(".reg"):
            self._declare_registers(statement)
        elif statement[0] != ".":
            self._instruction(statement)

    def _declare_registers(self, statement):
        match = re.fullmatch(r"\.reg\s*\.(\w+)\s+(.*)", statement, re.S)
        if not match or match[1] not in _TYPES:
            raise PtxError("unknown kind of register")
        for declared in split_operands(match[2]):
            name, bracket, count = declared.rstrip(">").partition("<")
            self._scopes[-1][1][name + bracket] = (bits_of(match[1]), int(count or 0))

    def _instruction(self, statement):
        match = _INSTRUCTION.fullmatch(statement)
        instruction = Instruction(match[2], match[3]) if match else None
        if not instruction or instruction.opcode not in RULES:
            raise PtxError("unknown instruction")
        if match[1]:
            taken, skipped = self.new_label(), self.new_label()
            self.emit(f"br i1 {self.read(match[1], 'pred')}, label {taken}, label {skipped}")
            self.emit(f"{taken[1:]}:")
        RULES[instruction.opcode](self, instruction)
        if instruction.modifiers:
            raise PtxError(f"unknown modifier .{instruction.modifiers[0]}")
        if match[1]:
            self.start_block(skipped)

    def require(self, target, version=0):
        """The instruction is for sm_`target` and newer, since that version of the ISA."""
        if self.module.target < target:
            raise PtxError(f"needs .target sm_{target} or higher")
        if self.module.version < version:
            raise PtxError(f"needs .version {version / 10} or later")

    def emit(self, text):
        self._lines.append(text)

    def value(self, text):
        self._values += 1
        self._lines.append(f"%v{self._values} = {text}")
        return f"%v{self._values}"

    def call(self, result, name, *arguments):
        """Each argument is its type and its value, as in "i32 4"."""
        if name not in self.declarations:
            types = ", ".join(argument.rsplit(" ", 1)[0] for argument in arguments)
            self.declarations[name] = f"declare {result} @{name}({types})"
        text = f"call {result} @{name}({', '.join(arguments)})"
        return self.emit(text) if result == "void" else self.value(text)

    def intrinsic(self, name, kind, *values):
        suffix = {llvm: ptx for ptx, llvm in _FLOATS.items()}.get(kind, kind)
        return self.call(kind, f"llvm.{name}.{suffix}", *(f"{kind} {each}" for each in values))

    def select(self, condition, kind, if_true, if_false):
        return self.value(f"select i1 {condition}, {kind} {if_true}, {kind} {if_false}")

    def resize(self, value, bits, new_bits, is_signed=False):
        if bits == new_bits:
            return value
        cast = "trunc" if new_bits < bits else "sext" if is_signed else "zext"
        return self.value(f"{cast} i{bits} {value} to i{new_bits}")

    def new_label(self):
        self._values += 1
        return f"%b{self._values}"

    def label(self, name):
        for number, _, labels in reversed(self._scopes):
            if name in labels:
                return f"%l{number}.{name}"
        raise PtxError(f"there is no label {name}")

    def start_block(self, label):
        self.emit(f"br label {label}\n{label[1:]}:")

    def register(self, name):
        """Its slot and its bits, or None if no register has this name."""
        for number, registers, _ in reversed(self._scopes):
            declared = registers.get(name)
            if not declared and (match := _NUMBERED.fullmatch(name)):
                declared = registers.get(match[1] + "<")
                declared = declared if declared and int(match[2]) < declared[1] else None
            if declared:
                slot = f"%r{number}.{name.replace('%', '.')}"
                self._slots[slot] = declared[0]
                return slot, declared[0]
        return None

    def read(self, operand, type_, may_be_wider=False):
        """Only ld, st and cvt take a register that is wider than their type."""
        kind, bits = llvm_type(type_), bits_of(type_)
        if operand[0] == "!" and type_ == "pred":
            return self.value(f"xor i1 {self.read(operand[1:], type_)}, true")
        if register := self.register(operand):
            _check_width(operand, register[1], bits, may_be_wider)
            return self.value(f"load {kind}, ptr {register[0]}")
        if operand in SPECIAL_REGISTERS and bits <= 32:
            place = f"getelementptr i32, ptr %special, i32 {SPECIAL_REGISTERS.index(operand)}"
            return self.value(f"load {kind}, ptr {self.value(place)}")
        number = 32 if operand == "WARP_SZ" else literal(operand, type_)
        return self.value(f"bitcast i{bits} {number} to {kind}") if type_[0] == "f" else str(number)

    def write(self, operand, type_, value, may_be_wider=False):
        if operand == "_":
            return
        register, kind, bits = self.register(operand), llvm_type(type_), bits_of(type_)
        if not register:
            raise PtxError(f"{operand} is not a declared register")
        slot, room = register
        _check_width(operand, room, bits, may_be_wider)
        if room > bits:
            value = self.value(f"bitcast {kind} {value} to i{bits}")
            value, kind = self.resize(value, bits, room, type_[0] == "s"), f"i{room}"
        self.emit(f"store {kind} {value}, ptr {slot}")

    def sources(self, instruction, *types):
        """The operands after the destination."""
        operands = instruction.expect(len(types) + 1)[1:]
        return [self.read(operand, type_) for operand, type_ in zip(operands, types, strict=True)]


def elements(operand, count=None):
    """Of a vector in braces. Anything else is its own one element."""
    found = split_operands(operand.strip("{}"))
    if count not in (None, len(found)):
        raise PtxError(f"{operand} must have {count} elements")
    return found


def _check_width(operand, room, bits, may_be_wider):
    if room != bits and not (may_be_wider and room > bits):
        raise PtxError(f"{operand} has {room} bits, and the instruction needs {bits}")


def _labels_by_scope(statements):
    scopes, open_scopes = [], []
    for _, statement in statements:
        if statement == "{":
            scopes.append(set())
            open_scopes.append(scopes[-1])
        elif statement == "}":
            open_scopes.pop()
        elif statement[-1] == ":":
            open_scopes[-1].add(statement[:-1].strip())
    return scopes
