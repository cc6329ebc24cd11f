"""PTX names and operands as C expressions."""

import re
from collections import ChainMap

SPECIAL = {
    **{
        f"%{name}.{axis}": f"self->{name}[{i}]"
        for name in ("tid", "ntid", "ctaid", "nctaid")
        for i, axis in enumerate("xyz")
    },
    **{f"%{name}": f"self->{name}" for name in ("laneid", "warpid", "smid")},
    **dict.fromkeys(("%clock", "%clock64", "%globaltimer", "%globaltimer_lo"), "nanoseconds()"),
    "%globaltimer_hi": "(nanoseconds() >> 32)",
    "%lanemask_eq": "(1u << self->laneid)",
    "%lanemask_lt": "((1u << self->laneid) - 1)",
    "%lanemask_le": "((2u << self->laneid) - 1)",
    "%lanemask_ge": "(-1u << self->laneid)",
    "%lanemask_gt": "(-2u << self->laneid)",
    "WARP_SZ": "32",
}
HALVES = ("bf16", "f16")
TYPE = re.compile(r"[bus](8|16|32|64)|f(32|64)|b?f16(x2)?|[us]16x2|tf32|pred")


class Unsupported(Exception):
    """PTX that the simulator has no translation for."""


def bits(kind):
    return 32 if kind == "pred" or kind.endswith("x2") else int(re.search(r"\d+", kind)[0])


def c_type(kind):
    """The C type in which a value is stored: halves and pairs are kept as their bits."""
    return kind if re.fullmatch(r"[su]\d+|f32|f64", kind) else f"u{bits(kind)}"


def elements(operand):
    return [part.strip() for part in operand.strip("{}()").split(",") if part.strip()]


class Names:
    """The registers and variables in scope. A register gets its slot, in `r` or in the 64-bit `d`, on first use."""

    def __init__(self):
        self.scopes = ChainMap()  # name: C text, or the width of a register without a slot; "%r<>" is a family
        self.slots = {32: 0, 64: 0}

    def lookup(self, name):
        family = name.rstrip("0123456789") + "<>"
        for scope in self.scopes.maps:
            found = scope.get(name, scope.get(family))
            if isinstance(found, int):
                scope[name] = f"{'r' if found == 32 else 'd'}[{self.slots[found]}]"
                self.slots[found] += 1
            if found:
                return scope[name]
        if name not in SPECIAL:
            raise Unsupported(f"unknown name {name}")
        return SPECIAL[name]

    def read(self, operand, kind):
        stored = c_type(kind)
        if operand[0] == "!":
            return "!" + self.read(operand[1:], kind)
        if operand[0] == "{":
            parts = elements(operand)
            width = bits(kind) // len(parts)
            shifted = (f"(u64){self.read(part, f'u{width}')} << {i * width}" for i, part in enumerate(parts))
            return f"({' | '.join(shifted)})"
        if re.match(r"0[fFdD]", operand):
            literal = "0x" + operand[2:]
            return f"F{4 * len(operand[2:])}({literal})" if stored[0] == "f" else f"({stored}){literal}"
        if re.match(r"[-(~\d]", operand):
            return f"(({operand}) != 0)" if kind == "pred" else f"({stored})({operand})"
        found = self.lookup(operand)
        if found[:2] == "d[" or (found[:2] == "r[" and bits(kind) <= 32):
            return f"{found}.{stored}"
        return f"({stored}){found}" + (".u32" if found[:2] == "r[" else "")

    def write(self, operand, kind, value):
        if operand == "_":
            return f"(void)({value});"
        if operand[0] == "{":
            parts = elements(operand)
            width = bits(kind) // len(parts)
            writes = "".join(self.write(part, f"u{width}", f"whole >> {i * width}") for i, part in enumerate(parts))
            return f"{{ u64 whole = {value}; {writes} }}"
        found, stored = self.lookup(operand), c_type(kind)
        if stored[0] == "f":
            return f"{found}.{stored} = {value};"
        return f"{found}.u{64 if found[0] == 'd' else 32} = ({stored})({value});"  # narrow values are extended

    def address(self, operand):
        base, _, offset = operand.strip("[] ").partition("+")
        return f"({self.read(base.strip(), 'u64')} + ({offset or 0}))"
