"""Control flow, barriers, and what a warp does together. c/warps.c does the work."""

from .function import elements, rule
from .memory import address, take_space
from .syntax import PtxError

_WHOLE_WARP = -1
# In c/warps.c's order: the oldest target and version, and a lane's registers of A, B and C.
_PRODUCTS = {
    ("m16n8k8", "f32.f16.f16.f32"): ((75, 65), (2, 1, 4)),
    ("m16n8k16", "f32.f16.f16.f32"): ((80, 70), (4, 2, 4)),
    ("m16n8k8", "f32.tf32.tf32.f32"): ((80, 70), (4, 2, 4)),
    ("m8n8k16", "s32.s8.s8.s32"): ((75, 65), (1, 1, 2)),
    ("m16n8k32", "s32.s8.s8.s32"): ((80, 70), (4, 2, 4)),
}


@rule("bra", "ret", "exit")
def _jump(f, i):
    i.take("uni")
    f.emit(f"br label {f.label(i.expect(1)[0])}" if i.opcode == "bra" else "ret void")
    f.emit(f"{f.new_label()[1:]}:")


@rule("trap")
def _trap(f, i):
    f.call("void", "ptx_trap", f"i32 {f.line}")


@rule("griddepcontrol")
def _depend_on_grids(f, i):
    f.require(90, 78)
    if i.take("wait", "launch_dependents", required=True) == "wait":
        f.call("void", "ptx_wait_for_grids")


@rule("bar", "barrier")
def _barrier(f, i):
    if i.opcode == "bar" and i.take("warp"):
        f.require(30, 60)
        i.take("sync", required=True)
        _together(f, "meet", 0, f.read(i.expect(1)[0], "b32"), [], 0)
        return
    i.take("cta")
    must_converge = i.opcode == "bar" or bool(i.take("aligned")) or f.module.target < 70
    reduces = i.take("sync", "red", required=True) == "red"
    barrier, vote = i.expect(3)[1:] if reduces else (i.expect(1)[0], "0")
    vote = f.resize(f.read(vote, "pred"), 1, 32)
    arguments = (f.read(barrier, "u32"), vote, int(must_converge), f.line)
    tally = f.call("i32", "ptx_barrier", *(f"i32 {each}" for each in arguments))
    if reduces:
        ayes, voters = f.value(f"and i32 {tally}, 65535"), f.value(f"lshr i32 {tally}, 16")
        tests = {"popc": None, "and": f"eq i32 {ayes}, {voters}", "or": f"ne i32 {ayes}, 0"}
        test = tests[i.take(*tests, required=True)]
        type_ = i.type(["pred" if test else "u32"])
        f.write(i.operands[0], type_, f.value(f"icmp {test}") if test else ayes)


def _together(f, operation, variant, members, words, result_count):
    """Hand each lane's 32-bit operands to the warp, and return its results."""
    count = max(len(words), result_count)
    places = [f.value(f"getelementptr i32, ptr %exchange, i32 {n}") for n in range(count)]
    for word, place in zip(words, places, strict=False):
        f.emit(f"store i32 {word}, ptr {place}")
    arguments = (f"i32 {variant}", f"i32 {members}", "ptr %exchange", f"i32 {f.line}")
    f.call("void", f"ptx_{operation}", *arguments)
    return [f.value(f"load i32, ptr {place}") for place in places[:result_count]]


def _variant(f, i, *modes):
    f.require(30, 60)
    i.take("sync", required=True)
    return modes.index(i.take(*modes, required=True))


@rule("shfl")
def _shuffle(f, i):
    variant = _variant(f, i, "up", "down", "bfly", "idx")
    *words, members = f.sources(i, i.type(["b32"]), "b32", "b32", "b32")
    value, is_in_range = _together(f, "shuffle", variant, members, words, 2)
    destination, _, predicate = i.operands[0].partition("|")
    f.write(destination.strip(), "b32", value)
    if predicate:
        f.write(predicate.strip(), "pred", f.resize(is_in_range, 32, 1))


@rule("vote")
def _vote(f, i):
    variant = _variant(f, i, "all", "any", "uni", "ballot")
    type_ = i.type(["b32" if variant == 3 else "pred"])
    vote, members = f.sources(i, "pred", "b32")
    (answer,) = _together(f, "vote", variant, members, [f.resize(vote, 1, 32)], 1)
    f.write(i.operands[0], type_, answer if type_ == "b32" else f.resize(answer, 32, 1))


def _take_all(i, *modifiers):
    for modifier in modifiers:
        i.take(modifier, required=True)


@rule("ldmatrix")
def _load_matrices(f, i):
    f.require(75, 65)
    _take_all(i, "sync", "aligned", "m8n8")
    i.type(["b16"])
    count = int(i.take("x1", "x2", "x4", required=True)[1])
    registers, place = i.expect(2)
    # The low half of a generic address is the offset in shared memory.
    row = f.resize(address(f, place, take_space(i, "shared") or "generic"), 64, 32)
    variant = 2 * count + bool(i.take("trans"))
    loaded = _together(f, "load_matrices", variant, _WHOLE_WARP, [row], count)
    for name, value in zip(elements(registers, count), loaded, strict=True):
        f.write(name, "b32", value)


@rule("mma")
def _multiply_matrices(f, i):
    if [word for word in i.modifiers if word in ("row", "col")] != ["row", "col"]:
        raise PtxError("the stand-in knows only .row.col")
    _take_all(i, "sync", "aligned", "row", "col")
    shape = i.take(*dict.fromkeys(shape for shape, _ in _PRODUCTS), required=True)
    key = shape, ".".join(i.types)
    if key not in _PRODUCTS:
        raise PtxError(f"the stand-in knows no .{shape} of these types")
    needs, (in_a, in_b, in_c) = _PRODUCTS[key]
    f.require(*needs)
    saturates = i.types[0] == "s32" and bool(i.take("satfinite"))
    d, a, b, c = i.expect(4)
    words = [f.read(x, "b32") for x in (*elements(a, in_a), *elements(b, in_b), *elements(c, in_c))]
    variant = 2 * list(_PRODUCTS).index(key) + saturates
    sums = _together(f, "multiply_matrices", variant, _WHOLE_WARP, words, in_c)
    for name, value in zip(elements(d, in_c), sums, strict=True):
        f.write(name, "b32", value)
