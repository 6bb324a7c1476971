"""What a kernel is made from."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._kernels.flatten import flatten
from jaxopt_fuse._kernels.ops import rules
from jaxopt_fuse._scan.refusal import Refusal

# Weights that are only joined or cast are read from where they are, unless a copy is small.
_READ_THROUGH = "concatenate", "convert_element_type"
_SMALL_BYTES = 32 << 10


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """A loop whose `body` maps (consts, carry, x) to (carry, y), or to (carry, whether to go on).

    Attributes:
      length: The number of steps. None if each row goes on while the body's last result is true of
        the carry that it was given; the step on which it is false is dropped.
      prologue: Maps the loop's consts to the body's. Before those it puts the arrays that the
        body closed over, and weights that it would compute again in every step.
      layouts: For the position of an x among the inputs, or of a y among the inputs and then the
        outputs: the order in memory of the axes of its stack, if that is not their own.
    """

    body: ir.Graph
    num_consts: int
    num_carry: int
    length: int | None
    reverse: bool
    prologue: ir.Graph
    layouts: Mapping[int, Sequence[int]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls, body: ir.Graph, num_consts: int, num_carry: int, length: int | None, reverse: bool
    ) -> "Step":
        if not body.outputs:
            raise Refusal("tiny", "nothing of its step is left for a kernel")
        flat = flatten(body)
        values = [*flat.inputs, *flat.outputs]
        values += [value for node in flat.nodes for value in (*node.inputs, *node.outputs)]
        if any(value.size == 0 for value in values):
            raise Refusal("tiny", "a kernel takes no empty array")
        given, others = flat.inputs[:num_consts], flat.inputs[num_consts:]
        closed = [x for x in values if isinstance(x, ir.Constant) and ir.literal(x) is None]
        consts = list(dict.fromkeys([*closed, *_derived_weights(flat, given, others), *given]))
        body = ir.subgraph(flat, [*consts, *others], flat.outputs)
        return cls(body, len(consts), num_carry, length, reverse, ir.subgraph(flat, given, consts))

    @functools.cached_property
    def in_memory(self) -> set[ir.Value]:
        """What any thread can read anywhere: the consts, their views, and joined weights."""
        found = set(self.consts)
        varying = ir.descendants(self.body, self.body.inputs[self.num_consts :])
        dots = (node for node in self.body.nodes if node.op == "dot_general")
        weights = ir.ancestors([x for node in dots for x in node.inputs], stop=varying)
        for node in self.body.nodes:
            is_free = rules.is_view(node) or (node in weights and node.op in _READ_THROUGH)
            if is_free and found.issuperset(node.inputs):
                found.update(node.outputs)
        return found

    @property
    def consts(self) -> Sequence[ir.Value]:
        return self.body.inputs[: self.num_consts]

    @property
    def carry_in(self) -> Sequence[ir.Value]:
        return self.body.inputs[self.num_consts :][: self.num_carry]

    @property
    def xs(self) -> Sequence[ir.Value]:
        return self.body.inputs[self.num_consts + self.num_carry :]

    @property
    def carry_out(self) -> Sequence[ir.Value]:
        return self.body.outputs[: self.num_carry]

    @property
    def ys(self) -> Sequence[ir.Value]:
        return () if self.length is None else self.body.outputs[self.num_carry :]

    @property
    def test(self) -> ir.Value | None:
        return self.body.outputs[-1] if self.length is None else None


def _derived_weights(
    step: ir.Graph, consts: Sequence[ir.Value], others: Sequence[ir.Value]
) -> list[ir.Value]:
    """Operands of products that follow from `consts` alone, and are no larger than they are."""
    varying, largest = ir.descendants(step, others), sum(x.size for x in consts)
    dots = (node for node in step.nodes if node.op == "dot_general" and node.outputs[0] in varying)
    fixed = (x for node in dots for x in node.inputs if x not in varying)

    def is_copied(weights: ir.Value, x: ir.Value) -> bool:
        is_read_through = x.op in _READ_THROUGH and weights.nbytes > _SMALL_BYTES
        return x.node is not None and not rules.is_view(x.node) and not is_read_through

    sources = (x for w in fixed for x in ir.frontier([w], functools.partial(is_copied, w)))
    return [x for x in sources if x.node is not None and x.size <= largest]
