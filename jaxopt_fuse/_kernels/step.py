"""What a kernel is made from."""

import dataclasses
from collections.abc import Mapping, Sequence

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._kernels.flatten import flatten
from jaxopt_fuse._scan.refusal import Refusal


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """A loop whose `body` maps (consts, carry, x) to (carry, y), or to (carry, whether to go on).

    Attributes:
      length: The number of steps. None if each row goes on while the body's last result is true of
        the carry that it was given; the step on which it is false is dropped.
      tables: The arrays that the body closed over. They are its first consts.
      layouts: For the position of an x among the inputs, or of a y among the inputs and then the
        outputs: the order in memory of the axes of its stack, if that is not their own.
    """

    body: ir.Graph
    num_consts: int
    num_carry: int
    length: int | None
    reverse: bool = False
    tables: Sequence[ir.Constant] = ()
    layouts: Mapping[int, Sequence[int]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls, body: ir.Graph, num_consts: int, num_carry: int, length: int | None, reverse: bool
    ) -> "Step":
        flat = flatten(body)
        values = [*flat.inputs, *flat.outputs]
        values += [value for node in flat.nodes for value in (*node.inputs, *node.outputs)]
        if any(value.size == 0 for value in values):
            raise Refusal("tiny", "a kernel takes no empty array")
        closed = (x for x in values if isinstance(x, ir.Constant) and ir.literal(x) is None)
        tables = list(dict.fromkeys(closed))
        flat = ir.Graph([*tables, *flat.inputs], flat.nodes, flat.outputs)
        return cls(flat, len(tables) + num_consts, num_carry, length, reverse, tables)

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
