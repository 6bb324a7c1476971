"""Estimates how many kernels a step saves if some of its carries travel in buckets.

A leaf's update is one kernel, and so is a bucket's if the same elementwise operations update all
its leaves. Where they differ, or read one another, each leaf's value takes a kernel after all, and
joining them takes one more.
"""

import collections
import itertools
from collections.abc import Sequence

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir.primitives import ELEMENTWISE, MATMULS, REARRANGING, REDUCTIONS, VIEWS
from jaxopt_fuse._scan.loop import Loop

Bucket = tuple[int, ...]  # indices of carries
_Row = tuple[ir.Value, ...]  # one value for each leaf of a bucket

_PER_BUCKET = 2  # its update, and a copy if the step reads its old value afterwards
_FUSING = ELEMENTWISE | REARRANGING | REDUCTIONS | {"cond", "custom_jvp_call", "pvary"}


def saved_kernels(loop: Loop, buckets: Sequence[Bucket]) -> int:
    """Negative if packing adds kernels."""
    step = _Step(loop, buckets)
    pairs = [(loop.carry_in[i], loop.carry_out[i]) for bucket in buckets for i in bucket]
    before = sum(new is not old and not _is_written_anyway(new) for old, new in pairs)
    pending = [tuple(step.source(loop.carry_out[i]) for i in bucket) for bucket in buckets]
    after, seen = _PER_BUCKET * len(buckets) + len(step.cut_out), set(pending)
    for row in pending:  # grows as we go
        if step.is_at_hand(row):
            continue
        if (operands := step.operand_rows(row)) is None:
            runs = step.runs(row)
            operands = [run for run in runs if len(run) > 1]
            after += 1 + sum(len(run) > 1 or not _is_written_anyway(run[0]) for run in runs)
        if any(value.size > 1 for value in row):  # a factor for each leaf is spread by one kernel
            factors = [r for r in operands if all(value.size == 1 for value in r)]
            after += sum(r not in seen and not step.is_at_hand(r) for r in factors)
            seen.update(factors)
        pending += (operand for operand in dict.fromkeys(operands) if operand not in seen)
        seen.update(operands)
    return before - after


def _is_written_anyway(value: ir.Value) -> bool:
    """Whether `value` has a kernel and a buffer of its own, whatever reads it."""
    while value.node is not None and value.op in VIEWS:
        value = value.node.inputs[0]
    if value.node is not None and value.op in REDUCTIONS:
        return value.node.inputs[0].size > value.size
    return value.op in MATMULS or value.op in ("scan", "scatter-add", "while")


class _Step:
    """How the values of a body, and of its branches, relate to the packed carries.

    Attributes:
      cut_out: The leaves that need a copy, since what reads them cannot read part of a buffer.
    """

    def __init__(self, loop: Loop, buckets: Sequence[Bucket]) -> None:
        leaves = [[loop.carry_in[index] for index in bucket] for bucket in buckets]
        self._places = {v: (n, at) for n, row in enumerate(leaves) for at, v in enumerate(row)}
        self._same: dict[ir.Value, ir.Value] = {}
        self._origins: dict[ir.Value, set[ir.Value]] = {}  # the arrays behind an elementwise result
        self._varying = set(loop.varying)
        self.cut_out: set[ir.Value] = set()
        self._visit(loop.body)

    def source(self, value: ir.Value) -> ir.Value:
        """What `value` is another shape of, or the scalar that it repeats."""
        return self._same.get(value, value)

    def _visit(self, graph: ir.Graph) -> None:
        for node in graph.nodes:
            operands = list(map(self.source, node.inputs))
            if not self._varying.isdisjoint(operands):
                self._varying.update(node.outputs)
            if node.op == "cond":
                for branch in ir.bodies(node):
                    self._same.update(zip(branch.inputs, operands[1:], strict=True))
                    self._visit(branch)
            elif node.op in ("broadcast_in_dim", "reshape", "squeeze"):
                if operands[0].size in (1, node.outputs[0].size):
                    self._same[node.outputs[0]] = operands[0]
            elif node.op in ELEMENTWISE:
                arrays = (v for v in operands if v.size == node.outputs[0].size)
                found = {x for v in arrays for x in self._origins.get(v, {v})} & self._varying
                is_packed = self._places.__contains__
                self._origins[node.outputs[0]] = set(sorted(found, key=is_packed)[-2:])
            elif node.op not in _FUSING:
                self.cut_out.update(value for value in operands if value in self._places)

    def is_at_hand(self, row: _Row) -> bool:
        """Whether a bucket's update reads `row` at no cost: it is scalars, or in a bucket."""
        if all(v.size == 1 and (v is row[0] or v not in self._varying) for v in row):
            return True
        places = [self._places[value] for value in row if value in self._places]
        in_order = len(places) == len(row) and places == sorted(set(places))
        return in_order and places[0][0] == places[-1][0]

    def operand_rows(self, row: _Row) -> list[_Row] | None:
        """The rows from which `row` is computed for all leaves at once, if it can be."""
        nodes = [value.node for value in row if value.node is not None]
        if len(nodes) < len(row) or len(set(row)) < len(row):
            return None
        if nodes[0].op == "cond" and len(set(nodes)) == 1:
            branches = ir.bodies(nodes[0])
            return [tuple(self.source(body.outputs[v.index]) for v in row) for body in branches]
        if not all(map(self._is_widened, row)):
            return None
        kinds = collections.defaultdict(list)
        for node in nodes:
            kinds[node.op, *node.params.items()].append(tuple(map(self.source, node.inputs)))
        if len(kinds) == 1:
            return list(zip(*kinds.popitem()[1], strict=True))
        # Some leaves may take one more step than the rest, as under a weight-decay mask.
        ops = {node.op for node in nodes}
        for extra in sorted(ops & {"add", "mul", "sub"}) if len(kinds) == 2 else ():
            for side in (0, 1):
                inner = [
                    self.source(n.inputs[side]) if n.op == extra else n.outputs[0] for n in nodes
                ]
                others = tuple(self.source(n.inputs[1 - side]) for n in nodes if n.op == extra)
                if {value.op for value in inner} == ops - {extra}:
                    return [tuple(inner), others]
        return None

    def runs(self, row: _Row) -> list[_Row]:
        """The parts to compute apart and then join: neighbours of one kind, or else each value."""

        def kind(value: ir.Value) -> object:
            if value in self._places:
                return self._places[value][0]
            if value.op == "cond":
                return value.node
            return value.op if self._is_widened(value) else value

        runs = [tuple(dict.fromkeys(run)) for _, run in itertools.groupby(row, kind)]
        return runs if len(runs) > 1 else [(value,) for value in row]

    def _is_widened(self, value: ir.Value) -> bool:
        """An elementwise function of two arrays from elsewhere is cheaper to compute per leaf."""
        origins = self._origins.get(value)
        return origins is not None and (len(origins) < 2 or any(v in self._places for v in origins))
