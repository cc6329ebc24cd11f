"""A PTX module as a C file whose `kernel` is one thread's program."""

import re

from .instructions import Instruction, label, to_c
from .operands import Names, Unsupported, bits, elements

STATEMENT = re.compile(
    r"""\s*(?:
      (?P<skip>\.(?:version|target|address_size|loc|file)\b[^\n]* | \.pragma[^;]*; | ;)
    | (?:\.(?:visible|weak|extern)\s+)* (?P<function>\.(?:entry|func)\b[^{;]*[{;])
    | (?P<open>\{) | (?P<close>\})
    | (?P<targets>[\w$]+\s*:\s*\.branchtargets[^;]*);
    | (?P<place>[\w$]+)\s*:(?!:)
    | (?P<declaration>\.[^;]*);
    | (?P<instruction>[^;]+);
    )""",
    re.VERBOSE,
)
OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|\([^)]*\)(?=\s*(?:,|$))|[^,\s][^,]*")
VARIABLE = re.compile(r"\.(\w+)\s+([\w$%]+)\s*(?:\[(\d*)\])?\s*(?:=\s*(.*))?$", re.DOTALL)
SHARED_START = 1024


def describe(ptx, line):
    """A PTX line, with the source line that it came from."""
    lines = ptx.split("\n")
    places = re.findall(r"\.loc\s+(\d+)\s+(\d+)", "\n".join(lines[:line]))
    files = dict(re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', ptx))
    source = f" ({files.get(places[-1][0])}:{places[-1][1]})" if places else ""
    return f"PTX line {line} `{' '.join(lines[line - 1].split())[:120]}`{source}"


class Translation:
    def __init__(self, ptx):
        self.names = Names()
        self.code = ['#include "runtime.h"']
        self.scopes = []  # for each open brace: where its declarations go in `code`, its labels, its variables
        self.static_shared_bytes = 0
        self.stack_bytes = 32768
        self.parameter_count = 0
        text = re.sub(r"//[^\n]*", "", re.split(r"\.section\s+\.debug", ptx)[0])
        self.line, position = 1, 0
        for match in STATEMENT.finditer(text):
            start = match.start(match.lastgroup)
            self.line, position = self.line + text.count("\n", position, start), start
            try:
                getattr(self, match.lastgroup)(match[match.lastgroup].strip())
            except (Unsupported, LookupError, ValueError) as error:
                raise Unsupported(f"{error}: {describe(ptx, self.line)}") from error
        self.static_shared_bytes += -self.static_shared_bytes % 1024
        self.source = f"#define DYNAMIC_SHARED {SHARED_START + self.static_shared_bytes}\n" + "\n".join(self.code)

    def skip(self, text):
        pass

    def function(self, text):
        name = re.match(r"\.\w+\s*(?:\([^)]*\))?\s*([\w$]+)", text)[1]
        parameters = re.findall(r"\.param\s[^,)]*?([\w$]+)\s*(?:\[\d+\]\s*)?[,)]", text)
        is_entry = text.startswith(".entry")
        self.code.append(f"void {'kernel' if is_entry else label(name)}(Self *self, u8 **parameters)")
        if text.endswith(";"):
            self.code.append(";")
            return
        self.open(text)
        self.names.slots = {32: 0, 64: 0}
        self.names.scopes.update({name: f"parameters[{index}]" for index, name in enumerate(parameters)})
        if is_entry:
            self.parameter_count = len(parameters)

    def open(self, text):
        self.scopes.append((len(self.code), [], []))
        self.code.append("")
        self.names.scopes = self.names.scopes.new_child()

    def close(self, text):
        start, labels, variables = self.scopes.pop()
        self.names.scopes = self.names.scopes.parents
        if not self.scopes:
            narrow, wide = self.names.slots.values()
            variables.append(f"Reg32 r[{narrow}]; Reg64 d[{wide}];")
            self.stack_bytes += 4 * narrow + 8 * wide + 8 * len(self.code)  # and the C compiler's temporaries
        if labels or variables:
            self.code[start] = "{" + "".join(f"__label__ {name};" for name in labels) + "".join(variables)
            self.code.append("}")

    def place(self, text):
        self.scopes[-1][1].append(label(text))
        self.code.append(f"{label(text)}:;")

    def targets(self, text):
        name, places = re.split(r"\s*:\s*\.branchtargets", text)
        self.names.scopes[name] = ", ".join(f"&&{label(place)}" for place in elements(places))

    def declaration(self, text):
        if registers := re.fullmatch(r"\.reg\s*\.(\w+)\s+(.*)", text, re.DOTALL):
            for name in elements(registers[2]):
                self.names.scopes[re.sub(r"<\d+>", "<>", name)] = max(32, bits(registers[1]))
            return
        if not (variable := VARIABLE.search(text)) or ".reg" in text:
            raise Unsupported("unknown declaration")
        kind, name, count, values = variable.groups()
        size = int(count or 1) * bits(kind) // 8
        if ".shared" in text:
            self.names.scopes[name] = str(SHARED_START + self.static_shared_bytes) if count != "" else "DYNAMIC_SHARED"
            self.static_shared_bytes += size + -size % 128 if count != "" else 0
            return
        self.names.scopes[name] = label(name)
        definition = f"_Alignas(16) u{bits(kind)} {label(name)}[{count or 1}]"
        if self.scopes:
            self.scopes[-1][2].append(definition + ";")
            self.stack_bytes += size + 16
        else:
            self.code.append(f"static {definition} = {{{(values or '').strip('{}')}}};")

    def instruction(self, text):
        guard, opcode, operands = re.match(r"(?:@(!?\s*[\w$%]+)\s+)?([\w.:]+)(.*)", text, re.DOTALL).groups()
        operands = [operand.strip() for operand in OPERAND.findall(operands)]
        code = to_c(Instruction(self.names, self.line, opcode, operands))
        self.code.append(f"if ({self.names.read(guard.replace(' ', ''), 'pred')}) {{ {code} }}" if guard else code)
