"""Counts taken from the text of a compiled program."""

import re
from typing import Any

_HEADER = re.compile(r"(ENTRY )?%?([\w.\-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?[\w.\-]+ = .*?[\]})] ([a-z][\w\-]*)\(")
_CALLED = re.compile(
    r"(?:body|condition|to_apply|calls|true_computation|false_computation)=%?([\w.\-]+)"
    r"|branch_computations=\{([^}]*)\}"
)
_FREE = {"after-all", "bitcast", "constant", "get-tuple-element", "parameter", "tuple"}
_CONTROL = {"call", "conditional", "while"}


def count_kernels(compiled: Any) -> int:
    """How many instructions of a compiled program do work. A loop's body counts once."""
    computations: dict[str, list[tuple[str, str]]] = {}
    pending = []
    for line in compiled.as_text().splitlines():
        if header := _HEADER.match(line):
            instructions = computations[header[2]] = []
            if header[1]:
                pending.append(header[2])
        elif instruction := _INSTRUCTION.match(line):
            instructions.append((instruction[1], line))
    count = 0
    while pending:
        for opcode, line in computations[pending.pop()]:
            if opcode in _CONTROL:
                for one, many in _CALLED.findall(line):
                    pending += re.findall(r"[\w.\-]+", one or many)
            elif opcode not in _FREE and not opcode.endswith("-done"):
                count += 1
    return count
