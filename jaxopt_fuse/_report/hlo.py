"""Counts taken from the text of a compiled program."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

_HEADER = re.compile(r"(ENTRY )?%?([\w.\-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?[\w.\-]+ = .*?[\]})] ([a-z][\w\-]*)\(")
_CALLED = re.compile(
    r"(?:body|condition|to_apply|calls|true_computation|false_computation)=%?([\w.\-]+)"
    r"|branch_computations=\{([^}]*)\}"
)
_TRIP_COUNT = re.compile(r'known_trip_count":\{"n":"(\d+)"')
_ALIAS = re.compile(r"\((\d+), \{[\d, ]*\}, (?:may|must)-alias\)")
_FREE = {"after-all", "bitcast", "constant", "get-tuple-element", "parameter", "tuple"}
_CONTROL = {"async-start", "call", "conditional", "while"}
_COLLECTIVES = ("all-", "collective-", "ragged-all-to-all", "reduce-scatter")


class Kernel(NamedTuple):
    """An instruction that does work.

    Attributes:
        opcode: As XLA names it, such as "fusion".
        runs: How often a call runs it. A branch, or a loop of unknown length, counts as run once.
        in_loop: Whether it is inside a loop.
    """

    opcode: str
    runs: int
    in_loop: bool

    @property
    def is_collective(self) -> bool:
        return self.opcode.startswith(_COLLECTIVES)


def count_kernels(compiled: Any) -> int:
    """How many instructions of a compiled program do work. A loop's body counts once."""
    return len(list(kernels(compiled.as_text())))


def kernels(text: str) -> Iterator[Kernel]:
    """The working instructions of an HLO module, including those in its loops and branches."""
    entry, computations = _parse(text)
    pending = [(entry, 1, False)]
    while pending:
        name, runs, in_loop = pending.pop()
        for opcode, line in computations[name]:
            if opcode in _CONTROL:
                trips = int(match[1]) if (match := _TRIP_COUNT.search(line)) else 1
                inside = in_loop or opcode == "while"
                pending += [(callee, runs * trips, inside) for callee in _callees(line)]
            elif opcode not in _FREE and not opcode.endswith("-done"):
                yield Kernel(opcode, runs, in_loop)


def reused_parameters(text: str) -> list[bool]:
    """For each parameter of an HLO module, whether its memory holds a result."""
    entry, computations = _parse(text)
    count = sum(opcode == "parameter" for opcode, _ in computations[entry])
    aliased = set(map(int, _ALIAS.findall(text.partition("\n")[0])))
    return [position in aliased for position in range(count)]


def _parse(text: str) -> tuple[str, dict[str, list[tuple[str, str]]]]:
    """The name of the entry computation, and each computation's opcodes with their lines."""
    entry = ""
    computations: dict[str, list[tuple[str, str]]] = {}
    for line in text.splitlines():
        if header := _HEADER.match(line):
            instructions = computations[header[2]] = []
            entry = header[2] if header[1] else entry
        elif instruction := _INSTRUCTION.match(line):
            instructions.append((instruction[1], line))
    return entry, computations


def _callees(line: str) -> Iterator[str]:
    for one, many in _CALLED.findall(line):
        yield from re.findall(r"[\w.\-]+", one or many)
