"""Instructions that compute a register from registers."""

import re

from .operands import HALVES, Unsupported, bits, c_type

# In these tables {a} to {e} are the sources, {n} is the type's width and {s} is 1 if it is signed.
INTEGER = {
    "mov": "{a}",
    "add": "{a} + {b}",
    "sub": "{a} - {b}",
    "mul.lo": "{a} * {b}",
    "mul.hi": "(__int128){a} * {b} >> {n}",
    "mul.wide": "(s64){a} * {b}",
    "mad.lo": "{a} * {b} + {c}",
    "mad.hi": "((__int128){a} * {b} >> {n}) + {c}",
    "mad.wide": "(s64){a} * {b} + {c}",
    "div": "{b} ? {a} / {b} : -1",
    "rem": "{b} ? {a} % {b} : -1",
    "neg": "-{a}",
    "abs": "{a} < 0 ? -{a} : {a}",
    "min": "{a} < {b} ? {a} : {b}",
    "max": "{a} > {b} ? {a} : {b}",
    "and": "{a} & {b}",
    "or": "{a} | {b}",
    "xor": "{a} ^ {b}",
    "not": "~{a}",
    "cnot": "!{a}",
    "shl": "{b} < {n} ? {a} << {b} : 0",
    "shr": "{b} < {n} ? {a} >> {b} : -({a} < 0)",
    "shf.l.wrap": "((u64){b} << 32 | {a}) << ({c} & 31) >> 32",
    "shf.r.wrap": "((u64){b} << 32 | {a}) >> ({c} & 31)",
    "shf.l.clamp": "((u64){b} << 32 | {a}) << ({c} < 32 ? {c} : 32) >> 32",
    "shf.r.clamp": "((u64){b} << 32 | {a}) >> ({c} < 32 ? {c} : 32)",
    "selp": "{c} ? {a} : {b}",
    "prmt": "prmt({a}, {b}, {c})",
    "lop3": "lop3({a}, {b}, {c}, {d})",
    "bfe": "bfe({a}, {b}, {c}, {n}, {s})",
    "bfi": "bfi({a}, {b}, {c}, {d})",
    "brev": "brev({a}, {n})",
    "popc": "__builtin_popcountll({a})",
    "clz": "{n} - 1 - bfind({a})",
    "bfind": "bfind({a} < 0 ? ~{a} : {a})",
    "bfind.shiftamt": "{a} ? {n} - 1 - bfind({a} < 0 ? ~{a} : {a}) : -1",
}
FLOAT = {
    **{name: INTEGER[name] for name in ("mov", "add", "sub", "neg", "selp")},
    "mul": "{a} * {b}",
    "div": "{a} / {b}",
    "fma": "(f64){a} * {b} + {c}",
    "mad": "(f64){a} * {b} + {c}",
    "abs": "__builtin_fabs({a})",
    "min": "__builtin_fmin({a}, {b})",
    "max": "__builtin_fmax({a}, {b})",
    "min.NaN": "{a} != {a} || {a} < {b} ? {a} : {b}",
    "max.NaN": "{a} != {a} || {a} > {b} ? {a} : {b}",
    "copysign": "__builtin_copysign({b}, {a})",
    "rcp": "1 / {a}",
    "rsqrt": "1 / __builtin_sqrt({a})",
    "ex2": "__builtin_exp2({a})",
    "lg2": "__builtin_log2({a})",
    **{name: f"__builtin_{name}({{a}})" for name in ("sqrt", "sin", "cos", "tanh")},
}
COMPARISONS = {
    **{
        name: f"{{a}} {sign} {{b}}"
        for names, sign in {"eq": "==", "neu": "!=", "lt lo": "<", "le ls": "<=", "gt hi": ">", "ge hs": ">="}.items()
        for name in names.split()
    },
    **{name: f"!({{a}} {sign} {{b}})" for name, sign in {"ltu": ">=", "leu": ">", "gtu": "<=", "geu": "<"}.items()},
    "ne": "{a} < {b} || {a} > {b}",
    "equ": "!({a} < {b} || {a} > {b})",
    "nan": "{a} != {a} || {b} != {b}",
    "num": "{a} == {a} && {b} == {b}",
}
SOURCE_TYPES = {"shl": {1: "u32"}, "shr": {1: "u32"}, "selp": {2: "pred"}}  # where they differ from the instruction's
TO_WHOLE = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
DIRECTED = {"rz", "rm", "rp"}
ROUNDINGS = {"rn", "rna", "approx", "full", "ftz", "sat", *DIRECTED}


def number(i, operand, kind, half=0):
    """A source as a C number; of a pair, the given half."""
    value, single = i.read(operand, kind), kind.removesuffix("x2")
    if single in HALVES:
        return f"from_{single}({value} >> {16 * half})"
    if single != kind:
        return f"({single})({value} >> {16 * half})"
    if kind == "f32" and "ftz" in i.flags:
        value = f"flushed({value})"
    return f"(f64){value}" if kind == "f32" and DIRECTED & set(i.flags) else value


def rounded(i, kind, value):
    """A C number as it is stored in a register of the type."""
    if "f" not in kind:
        return value
    if "sat" in i.flags or "relu" in i.flags:
        value = f"clamped({value}, 0, {1 if 'sat' in i.flags else '__builtin_inf()'})"
    for mode in DIRECTED & set(i.flags):
        if (kind, mode) == ("bf16", "rz"):
            return f"BITS(round_rz({value})) >> 16"
        if kind != "f32":
            raise Unsupported("directed rounding to this type")
        value = f"round_{mode}({value})"
    if kind == "tf32":
        return f"BITS(to_tf32({value}))"
    return f"to_{kind}({value})" if kind in HALVES else f"flushed({value})" if "ftz" in i.flags else value


def compute(i):
    kind, (target, *sources) = i.types[-1], i.operands
    is_float = "f" in kind
    name = ".".join([i.name, *(flag for flag in i.flags if not (is_float and flag in ROUNDINGS))])
    template = "!{a}" if (name, kind) == ("not", "pred") else (FLOAT if is_float else INTEGER).get(name)
    if template is None:
        raise Unsupported("unknown opcode")
    result = f"{kind[0]}{2 * bits(kind)}" if "wide" in i.flags else kind
    kinds = [SOURCE_TYPES.get(name, {2: result}).get(index, kind) for index in range(len(sources))]

    def evaluate(half):
        values = {letter: number(i, *source, half) for letter, *source in zip("abcde", sources, kinds, strict=False)}
        return rounded(i, kind.removesuffix("x2"), template.format(**values, n=bits(kind), s=int(kind[0] == "s")))

    pair = kind.endswith("x2")
    return i.write(target, result, f"(u16)({evaluate(0)}) | (u32)({evaluate(1)}) << 16" if pair else evaluate(0))


def setp(i):
    targets, a, b, *other = i.operands
    kind, code = i.types[0], ""
    for index, target in enumerate(targets.split("|")):
        half = index if kind.endswith("x2") else 0
        test = COMPARISONS[i.flags[0]].format(a=number(i, a, kind, half), b=number(i, b, kind, half))
        test = f"{'!' * (index - half)}({test})"
        if other:
            test = INTEGER[i.flags[1]].format(a=test, b=i.read(other[0], "pred"))
        code += i.write(target.strip(), "pred", test)
    return code


def cvt(i):
    if len(i.types) != 2 or set(i.flags) - {*ROUNDINGS, *TO_WHOLE, "relu"}:
        raise Unsupported("unknown conversion")
    (to, source), (target, *sources) = i.types, i.operands
    values = [number(i, operand, source) for operand in sources]
    if to.endswith("x2"):
        high, low = (rounded(i, to[:-2], value) for value in values)
        return i.write(target, to, f"(u32)({high}) << 16 | ({low})")
    value = values[0]
    for flag in TO_WHOLE.keys() & set(i.flags):
        value = f"__builtin_{TO_WHOLE[flag]}({value})"
    if re.fullmatch(r"[su]\d+", to) and ("f" in source or "sat" in i.flags):
        signed = to[0] == "s"
        low, high = -signed * 2 ** (bits(to) - 1), 2 ** (bits(to) - signed) - 1
        value = f"{value} >= {high}.0 ? ({c_type(to)}){high}ULL : ({c_type(to)})clamped({value}, {low}.0, {high}.0)"
    return i.write(target, to, rounded(i, to, value))
