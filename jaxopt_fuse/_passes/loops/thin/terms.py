"""Turns what a step adds to a sum into one term, so that whatever cancels does so in the step."""

import collections
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir.primitives import ADDITIONS
from jaxopt_fuse._passes.loops.analyse.sums import added_to, find_sums
from jaxopt_fuse._passes.loops.thin.matmuls import addends
from jaxopt_fuse._passes.loops.thin.totals import contract_stacks
from jaxopt_fuse._scan.loop import Loop


def gather(loop: Loop) -> Loop:
    """`total + a + b` as `total + (a + b)`, with one matmul for all the uses of a weight."""
    editor = ir.Editor(loop.body)
    for index, (before, after) in enumerate(zip(loop.carry_in, loop.carry_out, strict=True)):
        if len(terms := added_to(loop, index)) > 1:
            editor.replace([after], editor.call(_add, *terms, before, like=after.node))
    loop = loop.with_body(editor.finish())
    return _join_products(loop) if loop.computes_gradients else loop


def _add(*terms: Any) -> Any:
    return functools.reduce(lax.add, terms)


def _join_products(loop: Loop) -> Loop:
    """Added matmuls of one form become one, which takes their rows in turns."""
    body, totalled = loop.body, find_sums(loop).nodes
    products: dict[ir.Value, ir.Node] = {}  # for each value that follows from just one
    forms: dict[ir.Value, Hashable] = {}
    for node in totalled:
        result, varying = node.outputs[0], [v for v in node.inputs if v in loop.varying]
        if len(node.outputs) > 1 or body.use_count(result) > 1:
            continue
        if node.op == "dot_general":
            products[result], operands = node, [value.aval for value in node.inputs]
        elif len(varying) == 1 and varying[0] in products:
            products[result] = products[varying[0]]
            operands = [forms.get(value, value) for value in node.inputs]
        else:
            continue
        forms[result] = node.op, *operands, *node.params.items()

    editor = ir.Editor(body)
    visited: set[ir.Node] = set()
    for node in reversed(totalled):
        if node.op not in ADDITIONS or node in visited:
            continue
        groups = collections.defaultdict(list)
        for term in addends(node, body, products, visited):
            groups[forms.get(term, term)].append(term)
        if not any(len(group) > 1 and group[0] in products for group in groups.values()):
            continue
        terms = []
        for first, *others in groups.values():
            if others and first in products:
                terms.append(_as_one(editor, loop, first, [products[t] for t in (first, *others)]))
            else:
                terms += [first, *others]
        editor.replace(node.outputs, editor.call(_add, *terms, like=node))
    return loop.with_body(editor.finish())


def _as_one(editor: ir.Editor, loop: Loop, term: ir.Value, dots: Sequence[ir.Node]) -> ir.Value:
    """`term`, computed from the sum of `dots` in place of the first of them."""
    (result,) = dots[0].outputs

    def product(*operands: Any) -> Any:
        left, right = jnp.stack(operands[::2]), jnp.stack(operands[1::2])
        return contract_stacks(dots[0], result.dtype, left, right)

    (total,) = editor.call(product, *(v for dot in dots for v in dot.inputs), like=dots[0])
    return editor.inline(ir.subgraph(loop.body, [result], [term]), total)[0]
