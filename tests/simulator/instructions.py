"""The table from opcode to C. A new instruction is a line in `arithmetic.py`, or a function here."""

import re
from dataclasses import dataclass

from . import arithmetic
from .operands import TYPE, Names, Unsupported, bits, c_type, elements

ATOMICS = {
    **arithmetic.INTEGER,
    "exch": "{b}",
    "cas": "{a} == {b} ? {c} : {a}",
    "inc": "{a} >= {b} ? 0 : {a} + 1",
    "dec": "!{a} || {a} > {b} ? {b} : {a} - 1",
}


@dataclass
class Instruction:
    names: Names
    line: int
    opcode: str
    operands: list[str]

    def __post_init__(self):
        self.name, *parts = self.opcode.split(".")
        self.types = [part for part in parts if TYPE.fullmatch(part)]
        self.flags = [part.split("::")[0] for part in parts if part not in self.types]
        self.read, self.write = self.names.read, self.names.write

    def word(self, index, default=None):
        return self.read(self.operands[index], "u32") if index < len(self.operands) else default

    def address(self, index):
        return self.names.address(self.operands[index])

    def pointer(self, index, count):
        """Declares `p`, the checked address of `count` values of the instruction's type."""
        kind, address = self.types[-1], self.address(index)
        if not {"param", "local", "const"} & set(self.flags):
            space = next((flag for flag in self.flags if flag in ("global", "shared")), "generic")
            address = f"{space}_at({self.line}, {address}, {count * bits(kind) // 8})"
        return f"{c_type(kind)} *p = (void *){address};"

    def inputs(self, operand, first=0):
        return "".join(f"self->in[{first + n}] = {self.read(x, 'b32')};" for n, x in enumerate(elements(operand)))

    def outputs(self, targets):
        return "".join(self.write(target.strip(), "b32", f"self->out[{n}]") for n, target in enumerate(targets))

    def vector(self, index):
        is_vector = any(re.fullmatch(r"v\d", flag) for flag in self.flags) or "," not in self.operands[index]
        return elements(self.operands[index]) if is_vector else [self.operands[index]]


def load(i):
    targets = i.vector(0)
    wait = f"poll_memory({i.line});" if {"relaxed", "acquire", "volatile", "cv"} & set(i.flags) else ""
    writes = "".join(i.write(target, i.types[-1], f"p[{n}]") for n, target in enumerate(targets))
    return f"{{ {wait} {i.pointer(1, len(targets))} {writes} }}"


def store(i):
    if "async" in i.flags or "bulk" in i.flags:
        raise Unsupported("unknown opcode")
    values = i.vector(1)
    writes = "".join(f"p[{n}] = {i.read(value, i.types[-1])};" for n, value in enumerate(values))
    return f"{{ {i.pointer(0, len(values))} {writes} {'' if 'shared' in i.flags else 'progress();'} }}"


def atomic(i):
    at, kind = int(i.name == "atom"), i.types[-1]
    if "f16" in kind:
        raise Unsupported("atomics on halves")
    operation = next(flag for flag in i.flags if flag in ATOMICS)
    values = i.vector(at + 1)
    code = (f"poll_memory({i.line});" if at else "") + i.pointer(at, len(values))
    for n, value in enumerate(values):
        other = i.read(i.operands[-1], kind) if operation == "cas" else None
        new = ATOMICS[operation].format(a="old", b=i.read(value, kind), c=other)
        result = i.write(i.vector(0)[n], kind, "old") if at else ""
        code += f"{{ {c_type(kind)} old = p[{n}], new; do new = {new}; while (!__atomic_compare_exchange("
        code += f"p + {n}, &old, &new, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)); if (new != old) progress(); {result} }}"
    return f"{{ {code} }}"


def convert_address(i):
    window = f" {'-' if 'to' in i.flags else '+'} SHARED_WINDOW" if "shared" in i.flags else ""
    return i.write(i.operands[0], i.types[0], i.read(i.operands[1], "u64") + window)


def barrier(i):
    if "cluster" in i.flags:
        raise Unsupported("clusters")
    if "red" not in i.flags:
        return f"barrier({i.line}, {i.word(0)}, {i.word(1, 0)}, {int('arrive' not in i.flags)}, 0);"
    threads, vote = i.word(2) if len(i.operands) == 4 else 0, i.read(i.operands[-1], "pred")
    result = "self->out[0]" + (" == self->out[1]" if "and" in i.flags else " > 0" if "or" in i.flags else "")
    return f"barrier({i.line}, {i.word(1)}, {threads}, 1, {vote});" + i.write(i.operands[0], "u32", result)


def shuffle(i):
    call = f"shuffle({i.line}, SHFL_{i.flags[1].upper()}, {', '.join(map(i.word, range(1, 5)))});"
    return call + i.outputs(i.operands[0].split("|"))


def vote(i):
    mine, mask = i.read(i.operands[1], "pred"), i.word(2)
    value, test = {
        "ballot": (mine, ""),
        "any": (mine, "!= 0"),
        "all": (f"!{mine}", "== 0"),
        "uni": (f"{mine} != (ballot({i.line}, {mine}, {mask}) != 0)", "== 0"),
    }[i.flags[1]]
    return i.write(i.operands[0], "u32", f"ballot({i.line}, {value}, {mask}) {test}")


def redux(i):
    call = f"redux({i.line}, REDUX_{i.flags[1].upper()}, {int(i.types == ['s32'])}, {i.word(1)}, {i.word(2)})"
    return i.write(i.operands[0], "u32", call)


def elect(i):
    choice = f"self->out[0] = __builtin_ctz(ballot({i.line}, 1, {i.word(1)}));"
    return choice + "self->out[1] = self->out[0] == self->laneid;" + i.outputs(i.operands[0].split("|"))


def move_matrices(i):
    if "m8n8" not in i.flags:
        raise Unsupported("unknown shape")
    storing = int(i.name == "stmatrix")
    registers = elements(i.operands[storing])
    call = f"move_matrices({i.line}, {i.address(1 - storing)}, {len(registers)}, {int('trans' in i.flags)}, {storing});"
    return i.inputs(i.operands[1]) + call if storing else call + i.outputs(registers)


def mma(i):
    d, a, b, c = i.operands
    if len(i.types) != 4 or i.types[0] not in ("f32", "s32") or i.types[1] != i.types[2] or "m16n8" not in i.opcode:
        raise Unsupported("unknown shape or type")
    call = f"mma({i.line}, {i.types[1].upper()}, {len(elements(b))});"
    return i.inputs(a) + i.inputs(b, 4) + i.inputs(c, 6) + call + i.outputs(elements(d))


def wgmma(i):
    d, a, b, add, *options = i.operands
    if i.types not in (["f32", "bf16", "bf16"], ["f32", "f16", "f16"]) or options[:2] != ["1", "1"]:
        raise Unsupported("unknown type or scale")
    sums, in_registers = elements(d), a[0] == "{"
    source = "1, 0" if in_registers else f"0, {i.read(a, 'u64')}"
    return (
        f"{{ u32 sums[] = {{{', '.join(i.read(x, 'b32') for x in sums)}}}; {i.inputs(a) if in_registers else ''}"
        f"wgmma({i.line}, {i.types[1].upper()}, {2 * len(sums)}, sums, {source}, {i.read(b, 'u64')}, "
        f"{i.read(add, 'pred')}, {0 if in_registers else options[2]}, {options[-1]});"
        f"{''.join(i.write(x, 'b32', f'sums[{n}]') for n, x in enumerate(sums))} }}"
    )


def copy_async(i):
    size = i.word(2)
    has_source_size = len(i.operands) - ("cache_hint" in i.opcode) > 3
    return f"copy_async({i.line}, {i.address(0)}, {i.address(1)}, {size}, {i.word(3) if has_source_size else size});"


def mbarrier_arrive(i):
    arrivals, size = (1, i.word(2)) if "expect_tx" in i.flags else (i.word(2, 1), 0)
    return i.write(i.operands[0], "u64", f"mbarrier_update({i.line}, {i.address(1)}, {arrivals}, {size})")


def mbarrier_test(i):
    return i.write(i.operands[0], "pred", f"mbarrier_test({i.line}, {i.address(1)}, {i.word(2)})")


def call(i):
    function = next(operand for operand in i.operands if operand[0] != "(")
    if function == "__assertfail":
        return f'fail({i.line}, "device assertion failed");'
    if function == "vprintf":
        raise Unsupported("printing")
    arguments = [i.names.lookup(name) for group in i.operands if group[0] == "(" for name in elements(group)]
    return f"{label(function)}(self, (u8 *[]){{{', '.join(f'(u8 *){name}' for name in arguments)}}});"


def branch_by_index(i):
    return f"goto *((void *[]){{{i.names.lookup(i.operands[1])}}})[{i.word(0)}];"


def label(name):
    return "ptx_" + re.sub(r"\W", "_", name)


def nothing(i):
    return ";"


# The longest dotted prefix of an opcode decides; anything else is looked up in `arithmetic`.
TABLE = {
    "setp": arithmetic.setp,
    "cvt": arithmetic.cvt,
    "cvta": convert_address,
    "ld": load,
    "ldu": load,
    "st": store,
    "atom": atomic,
    "red": atomic,
    "bra": lambda i: f"goto {label(i.operands[0])};",
    "brx.idx": branch_by_index,
    "call": call,
    "ret": lambda i: "return;",
    "exit": lambda i: "exit_thread();",
    "trap": lambda i: f'fail({i.line}, "trap");',
    "nanosleep": lambda i: f"poll_memory({i.line});",
    "bar": barrier,
    "barrier": barrier,
    "bar.warp.sync": lambda i: f"warp_sync({i.line}, {i.word(0)});",
    "shfl.sync": shuffle,
    "vote.sync": vote,
    "redux.sync": redux,
    "elect.sync": elect,
    "ldmatrix": move_matrices,
    "stmatrix": move_matrices,
    "mma.sync": mma,
    "wgmma.mma_async.sync": wgmma,
    "cp.async.ca": copy_async,
    "cp.async.cg": copy_async,
    "cp.async.commit_group": lambda i: "copy_commit();",
    "cp.async.wait_group": lambda i: f"copy_wait({i.word(0)});",
    "cp.async.wait_all": lambda i: "copy_commit(); copy_wait(0);",
    "cp.async.mbarrier.arrive": lambda i: f"copy_arrive({i.line}, {i.address(0)}, {int('noinc' not in i.flags)});",
    "cp.async.bulk.shared.global": lambda i: (
        f"copy_bulk({i.line}, {i.address(0)}, {i.address(1)}, {i.word(2)}, {i.address(3)});"
    ),
    "mbarrier.init": lambda i: f"mbarrier_init({i.line}, {i.address(0)}, {i.word(1)});",
    "mbarrier.inval": lambda i: f"*(u64 *)shared_at({i.line}, {i.address(0)}, 8) = -1;",
    "mbarrier.arrive": mbarrier_arrive,
    "mbarrier.expect_tx": lambda i: f"mbarrier_update({i.line}, {i.address(0)}, 0, {i.word(1)});",
    "mbarrier.try_wait": mbarrier_test,
    "mbarrier.test_wait": mbarrier_test,
    "createpolicy": lambda i: i.write(i.operands[0], "u64", "0"),
    **dict.fromkeys(("fence", "membar", "prefetch", "prefetchu", "cp.async.bulk.prefetch", "griddepcontrol"), nothing),
    **dict.fromkeys(("wgmma.fence", "wgmma.commit_group", "wgmma.wait_group", "setmaxnreg"), nothing),
}


def to_c(instruction):
    parts = [instruction.name, *instruction.flags]
    prefixes = (".".join(parts[:length]) for length in range(len(parts), 0, -1))
    translate = next((TABLE[prefix] for prefix in prefixes if prefix in TABLE), None)
    if translate is None and not instruction.types:
        raise Unsupported("unknown opcode")
    return (translate or arithmetic.compute)(instruction)
