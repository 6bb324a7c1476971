"""A scan together with its operands and results, and the cycles that run through its body."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Sequence

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir.mobility import Kind, kind
from jaxopt_fuse._ir.primitives import MATMULS, REARRANGING
from jaxopt_fuse._ir.ties import close_calls
from jaxopt_fuse._scan.pairing import Pair, live_ys


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    """A scan while it is being rewritten.

    `consts`, `init`, `xs`, `finals` and `ys` are values of the enclosing graph, in the order of
    the body's inputs and outputs. The properties give their counterparts inside the body.

    Attributes:
      auto_sharded: Whether XLA may partition values in ways that their types do not show.
      is_paired: Whether it is the forward or the backward loop of a `Pair`.
      is_edited: Whether it is no longer what its node computes, and so has to be emitted.
      freed: Bytes of residuals that this loop and its partner no longer store.
      compared: Those of `ys` that its backward loop may compare with one another.
    """

    scan: ir.Scan
    body: ir.Graph
    consts: Sequence[ir.Value]
    init: Sequence[ir.Value]
    xs: Sequence[ir.Value]
    finals: Sequence[ir.Value]
    ys: Sequence[ir.Value]
    auto_sharded: bool
    is_paired: bool = False
    is_edited: bool = False
    freed: int = 0
    compared: frozenset[ir.Value] = frozenset()

    @classmethod
    def of(cls, node: ir.Node, graph: ir.Graph, auto_sharded: bool) -> Loop:
        """The scan `node`, without the stacked results that nothing in `graph` reads."""
        scan = ir.Scan.of(node)
        finals, ys = scan.split_outputs(node.outputs)[0], live_ys(graph, scan)
        outputs = [scan.body.outputs[value.index] for value in (*finals, *ys)]
        body = ir.subgraph(scan.body, scan.body.inputs, outputs)
        return cls(scan, body, *scan.split_inputs(node.inputs), finals, ys, auto_sharded)

    @property
    def node(self) -> ir.Node:
        return self.scan.node

    @property
    def length(self) -> int:
        return self.scan.length

    @property
    def operands(self) -> list[ir.Value]:
        return [*self.consts, *self.init, *self.xs]

    @property
    def results(self) -> list[ir.Value]:
        return [*self.finals, *self.ys]

    @property
    def step_consts(self) -> Sequence[ir.Value]:
        return self.body.inputs[: len(self.consts)]

    @functools.cached_property
    def carry_in(self) -> Sequence[ir.Value]:
        return self.body.inputs[len(self.consts) :][: len(self.init)]

    @functools.cached_property
    def carry_out(self) -> Sequence[ir.Value]:
        return self.body.outputs[: len(self.init)]

    @property
    def step_xs(self) -> Sequence[ir.Value]:
        return self.body.inputs[len(self.consts) + len(self.init) :]

    @property
    def step_ys(self) -> Sequence[ir.Value]:
        return self.body.outputs[len(self.init) :]

    @functools.cached_property
    def varying(self) -> set[ir.Value]:
        """The values of the body that can differ from one step to the next."""
        return ir.descendants(self.body, [*self.carry_in, *self.step_xs])

    @functools.cached_property
    def cycles(self) -> dict[ir.Value, int]:
        """Each value that affects its own future, with a label shared by its whole cycle."""
        reads = _carries_read(self.body, self.carry_in)
        reaches = _carries_reached(self.body, self.carry_out)
        history = _closure([reads.get(value, 0) for value in self.carry_out])
        groups = {
            sum(1 << other for other in bits(past) if history[other] >> index & 1)
            for index, past in enumerate(history)
        }
        return {
            value: group
            for value, read in reads.items()
            for group in groups
            if group & read and group & reaches.get(value, 0)
        }

    @property
    def is_on_one_device(self) -> bool:
        meshes = (value.aval.sharding.mesh for value in self.body.inputs)
        return not self.auto_sharded and all(mesh.empty for mesh in meshes)

    @property
    def is_backward(self) -> bool:
        return self.node.is_backward

    @functools.cached_property
    def computes_gradients(self) -> bool:
        """Whether differentiation wrote this loop's sums, or a custom backward rule did.

        `is_backward` misses a nested loop, and takes in a forward one that a checkpoint runs again.
        """
        body = self.scan.body
        readers = map(body.users, self.scan.split_inputs(body.inputs)[1])
        adds_cotangents = any([node.op for node in users] == ["add_any"] for users in readers)
        return adds_cotangents or (self.is_backward and self.scan.reverse)

    @property
    def is_differentiated(self) -> bool:
        """Whether this is one half of a gradient, and so unlikely to be differentiated again."""
        return self.is_paired or self.is_backward

    def is_recurrent(self, node: ir.Node) -> bool:
        return any(value in self.cycles for value in node.outputs)

    @functools.cached_property
    def contenders(self) -> set[ir.Value]:
        return ir.contenders(self.body)

    @functools.cached_property
    def unrepeatable(self) -> set[ir.Value]:
        """The values of which a second copy could break a tie the other way."""
        stored = {x for y, x in zip(self.ys, self.step_ys, strict=True) if y in self.compared}
        return self.contenders | close_calls(self.body, self.contenders) | stored

    def is_cheap(self, value: ir.Value) -> bool:
        """Whether `value` may be computed a second time, with neither a kernel nor a collective."""
        if value in self.unrepeatable:
            return False
        may_communicate = self.auto_sharded and value.op in REARRANGING - {"broadcast_in_dim"}
        return value.node is not None and kind(value.node) is Kind.CHEAP and not may_communicate

    def weight_side(self, node: ir.Node) -> int | None:
        """If `node` multiplies something that varies by something that doesn't, which doesn't."""
        if node.op not in MATMULS:
            return None
        varies = [value in self.varying for value in node.inputs]
        return varies.index(False) if sum(varies) == 1 else None

    @functools.cached_property
    def width(self) -> int:
        """The size of the largest activation: what goes into or comes out of a weight's matmul."""
        dense = [node for node in self.body.nodes if self.weight_side(node) is not None]
        values = [value for node in dense for value in (*node.inputs, *node.outputs)]
        return max((value.size for value in values if value in self.varying), default=0)

    def with_body(self, body: ir.Graph) -> Loop:
        return self if body is self.body else dataclasses.replace(self, body=body)

    def as_scan(self) -> ir.Scan:
        return dataclasses.replace(self.scan, body=self.body, num_consts=len(self.consts))


def find_loops(graph: ir.Graph, pairs: Iterable[Pair], auto_sharded: bool) -> list[Loop]:
    """The scans among the nodes of `graph`."""
    paired = {scan.node for pair in pairs for scan in (pair.forward, *pair.backwards)}
    loops = (Loop.of(node, graph, auto_sharded) for node in graph.nodes if node.op == "scan")
    return [dataclasses.replace(loop, is_paired=loop.node in paired) for loop in loops]


def holds_scan(graph: ir.Graph) -> bool:
    return any(node.op == "scan" for node in ir.walk(graph))


# Sets of carries are held as bit masks: bit `i` stands for carry number `i`.


def bits(mask: int) -> list[int]:
    return [index for index in range(mask.bit_length()) if mask >> index & 1]


def _carries_read(body: ir.Graph, carry_in: Sequence[ir.Value]) -> dict[ir.Value, int]:
    reads = {value: 1 << index for index, value in enumerate(carry_in)}
    for node in body.nodes:
        mask = functools.reduce(int.__or__, (reads.get(value, 0) for value in node.inputs), 0)
        reads.update(dict.fromkeys(node.outputs, mask))
    return reads


def _carries_reached(body: ir.Graph, carry_out: Sequence[ir.Value]) -> dict[ir.Value, int]:
    reaches: dict[ir.Value, int] = {}
    for index, value in enumerate(carry_out):
        reaches[value] = reaches.get(value, 0) | 1 << index
    for node in reversed(body.nodes):
        mask = functools.reduce(int.__or__, (reaches.get(value, 0) for value in node.outputs), 0)
        for value in node.inputs:
            reaches[value] = reaches.get(value, 0) | mask
    return reaches


def _closure(direct: list[int]) -> list[int]:
    """From the carries that each one reads in a step, to those it reads in any number of steps."""
    masks = list(direct)
    for middle in range(len(masks)):
        masks = [mask | masks[middle] if mask >> middle & 1 else mask for mask in masks]
    return masks
