"""Carries that are only added to, such as weight gradients, and their totals over all steps.

The sum over time moves up the body until it meets a matmul, which takes time as one more axis to
contract. It passes freely through operations that only move elements. Arithmetic and casts stay in
the step, where the user put them: a sum of differences is far more accurate than a difference of
sums. Only a gradient passes those too, to reach its matmul, and is totalled in at least float32.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir import frontier, is_float
from jaxopt_fuse._ir.primitives import ADDITIONS, LINEAR, MATMULS, RELABELLING, SHARD_SUMS
from jaxopt_fuse._scan.loop import Loop

_CAST = "convert_element_type"
CONTRACTIONS = MATMULS | {"scatter-add"}


@dataclasses.dataclass
class Sums:
    """How to total some of a loop's carries once it has run.

    Attributes:
      terms: For the index of each such carry, what a step adds to it.
      nodes: The operations to apply to totals, in the body's order.
      contracted: The values whose stacks go into a matmul or a scatter.
      summed: The values whose stacks are added up over time.
      factors: The invariant values that scale a total.
    """

    terms: dict[int, ir.Value] = dataclasses.field(default_factory=dict)
    nodes: list[ir.Node] = dataclasses.field(default_factory=list)
    contracted: list[ir.Value] = dataclasses.field(default_factory=list)
    summed: list[ir.Value] = dataclasses.field(default_factory=list)
    factors: list[ir.Value] = dataclasses.field(default_factory=list)

    @property
    def sources(self) -> list[ir.Value]:
        """The values from whose totals the others follow."""
        products = [node.outputs[0] for node in self.nodes if node.op in CONTRACTIONS]
        return list(dict.fromkeys([*products, *self.summed]))


def find_sums(loop: Loop, *, by_row: bool = False) -> Sums:
    """The accumulators of `loop` that can be totalled from values no larger than its activations.

    With `by_row`, from values of any size, before the first of several reductions.
    """
    additions = {index: added_to(loop, index) for index in range(len(loop.init))}
    accumulators = {index: terms[0] for index, terms in additions.items() if len(terms) == 1}
    state = [value for index, value in enumerate(loop.carry_out) if index not in accumulators]
    recurrence = ir.ancestors(state)
    movable = {
        index: term
        for index, term in accumulators.items()
        if by_row
        or all(
            v.size <= loop.width
            for v in _trace_back(loop, {index: term}, recurrence, by_row).summed
        )
    }
    sums = _trace_back(loop, movable, recurrence, by_row)
    passed = set(sums.nodes)
    return dataclasses.replace(sums, nodes=[node for node in loop.body.nodes if node in passed])


def added_to(loop: Loop, index: int) -> list[ir.Value]:
    """What a step adds to carry `index`; nothing if the carry is put to any other use."""
    body, value, last = loop.body, loop.carry_in[index], loop.carry_out[index]
    if not is_float(value) or body.users(last) or body.outputs.count(last) > 1:
        return []
    if value.dtype.itemsize < 4 and not loop.computes_gradients:  # it is to round in every step
        return []
    terms = []
    while value is not last:
        users = body.users(value)
        if value in body.returned or len(users) != 1 or users[0].op not in ADDITIONS:
            return []
        terms += [operand for operand in users[0].inputs if operand is not value]
        value = users[0].outputs[0]
    return terms


def _trace_back(
    loop: Loop, terms: dict[int, ir.Value], recurrence: set[ir.Node], by_row: bool
) -> Sums:
    """Follow `terms` back as far as a sum over time can go. The nodes come in no order."""
    sums = Sums(terms)
    pending = list(terms.values())
    passed: set[ir.Node] = set()
    while pending:
        value = pending.pop()
        node = value.node
        if node is None or node in recurrence or not _can_pass(loop, node):
            sums.summed.append(value)
        elif node not in passed:
            passed.add(node)
            sums.nodes.append(node)
            if node.op in CONTRACTIONS:
                sums.contracted += node.inputs[-2:]
            elif node.op == "reduce_sum" and not (by_row and _is_a_sum(node.inputs[0])):
                sums.summed += node.inputs
            else:
                scales = scales_of(loop, node)
                sums.factors += scales
                pending += [operand for operand in node.inputs if operand not in scales]
    return sums


def _can_pass(loop: Loop, node: ir.Node) -> bool:
    if node.op == "scatter-add":  # into zeros: the gradient of an embedding
        is_local = not any(map(ir.is_partitioned, node.inputs))
        return is_local and _is_zero(node.inputs[0]) and node.inputs[1] in loop.varying
    if node.op == "conv_general_dilated" and (
        node.params["feature_group_count"] > 1 or node.params["batch_group_count"] > 1
    ):
        return False
    result = node.outputs[0]
    if result.dtype.itemsize < 2:  # quantised on purpose, which a sum must not skip
        return False
    if node.op in CONTRACTIONS:
        return all(value in loop.varying and is_float(value) for value in node.inputs)
    if node.op in LINEAR or (node.op == "select_n" and scales_of(loop, node)):
        return True
    if not loop.computes_gradients or not all(map(is_float, node.inputs)):
        return False
    if node.op == "reduce_sum" or node.op in SHARD_SUMS:
        return True
    if node.op == _CAST and result.dtype.itemsize > node.inputs[0].dtype.itemsize:
        return result.dtype == wide(node.inputs[0].dtype)  # a total is no wider than that
    if node.op not in (_CAST, *ADDITIONS, "sub") and not scales_of(loop, node):
        return False
    # A cast is also passed on the way to a sum over the batch, as in the gradient of a bias.
    ends = CONTRACTIONS | {"reduce_sum"} if node.op == _CAST else CONTRACTIONS
    sources = frontier(node.inputs, lambda v: v.op in ends or v in loop.cycles)
    products = [v.node for v in sources if v.node and v.op in ends]
    factors = [v for product in products if not loop.is_recurrent(product) for v in product.inputs]
    if node.op == _CAST and result.dtype == jnp.float16 and _is_cast_again(result, loop.body):
        return any(value.dtype == jnp.float16 for value in factors)  # or it is there to clip
    return bool(factors)


def _is_a_sum(value: ir.Value) -> bool:
    while value.node is not None and value.op in LINEAR:
        value = value.node.inputs[0]
    return value.op == "reduce_sum"


def _is_cast_again(value: ir.Value, body: ir.Graph) -> bool:
    return any(user.op == _CAST for user in body.users(value))


def scales_of(loop: Loop, node: ir.Node) -> list[ir.Value]:
    """The invariant operand that makes a product, quotient or selection linear in the others."""
    positions = {"mul": (0, 1), "div": (1,), "select_n": (0,)}.get(node.op, ())
    if node.params.get("out_dtype") is not None:
        return []
    fixed = [node.inputs[i] for i in positions if node.inputs[i] not in loop.varying]
    return fixed if len(fixed) == 1 and node.outputs[0] in loop.varying else []


def _is_zero(value: ir.Value) -> bool:
    while value.node is not None and value.op in ("broadcast_in_dim", *RELABELLING):
        value = value.node.inputs[0]
    return ir.literal(value) == 0


def wide(dtype: Any) -> Any:
    return jnp.float32 if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype
