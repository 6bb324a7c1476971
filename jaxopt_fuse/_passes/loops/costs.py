"""Decides whether a loop is worth rewriting, and how much memory that may take."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir import versions
from jaxopt_fuse._ir.primitives import MATMULS
from jaxopt_fuse._passes.loops.kinds import is_float, is_movable
from jaxopt_fuse._passes.loops.loop import Loop, nbytes
from jaxopt_fuse._passes.loops.room import Room
from jaxopt_fuse._passes.record import Context

_PROMISED_SHARE = 0.1  # of memory that is in use anyway
_SPARE_SHARE = 0.08  # the part of that which stacked arrays may take
_NEGLIGIBLE_BYTES = 32 << 10
LARGEST_CELL = 4000  # operations, in one step or in one unrolled turn

# A CPU gains by not going over the weights in every step, and loses by going over the activations
# once more. The more rows a step's matmuls have, the less the first counts: measured, the two are
# level at a width of up to 256 for 32 rows, and 1024 for 64. With few rows it gains.
_FEW_ROWS = 16
_LEVEL_WIDTH_PER_SQUARED_ROW = 1 / 4

# A whole loop can be too little work to pay for the operations that the rewrite puts around it.
# A CPU breaks even at these bounds.
_TINY_ROWS = 2
_TINY_LENGTH = 16
_TINY_READS = 2**16  # elements of the weights, over all steps

# A GPU fuses the matmuls of a single row with their neighbours, which leaves few kernels to save.
# Measured, 8 steps of one row are level until the weights are large, and 16 steps gain a quarter.
_SHORTEST_SINGLE_ROW = 16
_SINGLE_ROW_READS = 2**25


@dataclasses.dataclass(frozen=True)
class Surroundings:
    """What is known about the memory of the program around a loop.

    Attributes:
      resident: Bytes that the program holds at some point in any case.
      has_backward_loop: Whether the program holds the gradient of some loop.
      nested: Whether we are in the body of another operation.
      repeated: Whether one of those is a loop.
      freed: Bytes of residuals that the loops of this graph no longer store.
      headroom: Bytes that one of those loops may take beyond that, scratch memory included.
      forward, backward: What those loops have left between them in each pass.
    """

    resident: int
    has_backward_loop: bool
    nested: bool = False
    repeated: bool = False
    freed: int = 0
    headroom: int = 0
    forward: Room = dataclasses.field(default_factory=Room)
    backward: Room = dataclasses.field(default_factory=Room)

    @classmethod
    def of(cls, program: ir.Graph) -> Surroundings:
        scans = [node for node in ir.walk(program) if node.op == "scan"]
        bodies = [program, *(body for node in ir.walk(program) for body in ir.bodies(node))]
        read = {value for body in bodies for value in body.outputs}  # XLA drops all others
        read.update(value for node in ir.walk(program) for value in node.inputs)
        held = [nbytes({*node.inputs, *_stacked_results(node)} & read) for node in scans]
        return cls(
            max([nbytes(read.intersection(program.inputs)), *held]),
            any(node.is_backward for node in scans),
        )

    def with_gradient(self, graph: ir.Graph, loops: Sequence[Loop]) -> Surroundings:
        """A backward pass starts with the residuals of all `loops`, so it gains what each freed."""
        backward = [loop for loop in loops if loop.is_backward]
        freed = sum(loop.freed for loop in backward)
        arrays = (value for loop in backward for value in (*loop.consts, *loop.xs, *loop.finals))
        held = freed + nbytes({*graph.inputs, *arrays})
        headroom = max(int(_PROMISED_SHARE * held), self.spare)
        # The forward pass does not hold the cotangents yet.
        later = [nbytes({x for x in loop.xs if x.node and x.node.is_backward}) for loop in backward]
        limit = max((self.spare_for(loop) - loop.freed for loop in loops), default=0) + freed
        before = Room(limit + max(later, default=0))
        return dataclasses.replace(
            self, freed=freed, headroom=headroom, forward=before, backward=Room(limit)
        )

    @property
    def spare(self) -> int:
        """Bytes that a rewrite may add."""
        return max(int(_SPARE_SHARE * self.resident), _NEGLIGIBLE_BYTES)

    @property
    def negligible(self) -> int:
        """The part of `spare` that a small gradient may not spend on blocks."""
        return self.spare - int(_SPARE_SHARE * self.resident) if self.has_backward_loop else 0

    def spare_for(self, loop: Loop) -> int:
        if loop.freed or not (self.nested and self.has_backward_loop):
            return self.spare + loop.freed
        # One block of a longer loop. Its backward pass stores more than this for the same steps.
        products = [node.outputs[0] for node in loop.body.nodes if node.op in MATMULS]
        return self.spare + loop.length * nbytes(v for v in products if v.size <= loop.width)


def _stacked_results(scan: ir.Node) -> tuple[ir.Value, ...]:
    return scan.outputs[versions.scan_counts(scan.params)[1] :]


def has_weights(loop: Loop) -> bool:
    """Whether every step multiplies by the same matrix, which makes a loop a candidate."""
    return loop.length > 1 and any(loop.weight_side(node) is not None for node in loop.body.nodes)


def objection(loop: Loop, graph: ir.Graph, context: Context, around: Surroundings) -> str | None:
    """Why a candidate is not a recurrent network that gains from the rewrite, if it isn't."""
    body = loop.body
    if any(node.op in ("scan", "while") for node in ir.walk(body)):
        return "it holds another loop, which is considered on its own"
    for node in loop.scan.body.nodes:
        if not is_movable(node):
            return f"its body calls {node.op}, which is not known to be safe to move"
    readers = {user for y in loop.ys for user in graph.users(y) if user.op == "scan"}
    if any(map(_rematerialises, [loop.node, *readers])):
        return "its body is under jax.checkpoint, which asks for memory to be saved"
    invariant = ir.Graph((), (n for n in body.nodes if n.outputs[0] not in loop.varying), ())
    if any(node.op == "custom_vjp_call" for node in ir.walk(invariant)):
        return "a weight has a custom gradient, which must see each step's share"
    if len(body.nodes) > LARGEST_CELL:
        return f"its body has over {LARGEST_CELL} operations, too many for a recurrent cell"

    state = [value for value in loop.carry_in if is_float(value) and value in loop.cycles]
    affected = ir.descendants(body, state)
    matmuls = [node for node in body.nodes if node.op in MATMULS]
    if affected.isdisjoint([*loop.step_ys, *(node.outputs[0] for node in matmuls)]):
        return "no step depends on the one before, so the loop is there to bound memory"
    for node in filter(loop.is_recurrent, matmuls):
        if any(value in loop.varying and value not in affected for value in node.inputs):
            return "each step has weights of its own, as in a scan over layers"
    return _size_objection(loop, context.platform, around) if loop.is_on_one_device else None


def _rematerialises(scan: ir.Node) -> bool:
    return any(node.op == "remat2" for node in ir.Scan.of(scan).body.nodes)


def _size_objection(loop: Loop, platform: str, around: Surroundings) -> str | None:
    weights = activations = rows = 0
    for node in loop.body.nodes:
        if (side := loop.weight_side(node)) is None:
            continue
        weight, x, product = node.inputs[side], node.inputs[1 - side], node.outputs[0]
        # These gain more than time: accuracy, or a far better kernel.
        if weight.dtype.itemsize < 4 or node.op != "dot_general":
            return None
        weights += weight.size
        activations += max(x.size, product.size)
        summed = math.prod(weight.shape[i] for i in node.params["dimension_numbers"][0][side])
        rows = max(rows, product.size * summed // max(weight.size, 1))
    width = rows * weights / max(activations, 1)
    if platform == "cpu" and rows > _FEW_ROWS and width <= _LEVEL_WIDTH_PER_SQUARED_ROW * rows**2:
        return "its batch is large beside its weights, and a CPU runs that faster step by step"
    if _is_tiny(loop.length, rows, weights, platform, around):
        return "it is so short and small that it runs faster step by step"
    return None


def _is_tiny(length: int, rows: int, weights: int, platform: str, around: Surroundings) -> bool:
    reads = length * weights
    if platform == "gpu" and not around.repeated:
        return rows == 1 and length < _SHORTEST_SINGLE_ROW and reads <= _SINGLE_ROW_READS
    return rows <= _TINY_ROWS and length <= _TINY_LENGTH and reads <= _TINY_READS
