"""Takes sums over rows out of a step, such as the gradient of a weight that all rows share.

Each row totals its own terms in the kernel, or stacks the operands of their matmul. What is left of
the sum comes after the loop, so there are no atomics, and two runs give the same bits.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._passes.loops.analyse.sums import CONTRACTIONS, Sums, find_sums, wide
from jaxopt_fuse._passes.loops.thin.terms import gather
from jaxopt_fuse._passes.loops.thin.totals import add_up, over_time, widen
from jaxopt_fuse._scan.loop import Loop


class Split(NamedTuple):
    """`loop` as `inner`, which carries the terms of `sums` and stacks their matmuls' operands."""

    loop: Loop
    inner: Loop
    sums: Sums

    @property
    def stacked_bytes(self) -> int:
        return ir.nbytes(self.inner.ys[len(self.loop.ys) :])

    def run(self, function: Callable[..., list[Any]], *operands: Any) -> list[Any]:
        """The results of `loop`, given a `function` for those of `inner`."""
        loop, sums = self.loop, self.sums
        consts, init, xs = loop.as_scan().split_inputs(operands)
        kept = [index for index in range(len(init)) if index not in sums.terms]
        summed, contracted = _sources(loop, sums)
        zeros = [ir.zeros_of(value.aval, wide(value.dtype)) for value in summed]
        results = function(*consts, *(init[index] for index in kept), *zeros, *xs)
        finals, ys = self.inner.as_scan().split_outputs(results)
        carry = [
            widen(x) if index in sums.terms else finals[kept.index(index)]
            for index, x in enumerate(init)
        ]
        stacks = dict(zip([*loop.step_xs, *contracted], [*xs, *ys[len(loop.ys) :]], strict=True))
        totals = dict(zip(summed, finals[len(kept) :], strict=True))
        products = [value for value in sums.sources if value not in totals]
        totals.update(
            zip(products, over_time(dataclasses.replace(sums, summed=[]), stacks), strict=True)
        )
        factors = ir.emit(ir.subgraph(loop.body, loop.step_consts, sums.factors), *consts)
        fixed = dict(zip(sums.factors, factors, strict=True))
        carry = add_up(sums, loop, carry, [totals[value] for value in sums.sources], fixed)
        return list(map(ir.conform, [*carry, *ys[: len(loop.ys)]], loop.results))


def split_sums(loop: Loop) -> Split | None:
    """None if no sum of `loop` has a reduction or a matmul to leave behind."""
    loop = gather(loop)
    sums = find_sums(loop, by_row=True)
    if not any(node.op == "reduce_sum" or node.op in CONTRACTIONS for node in sums.nodes):
        return None
    kept = [index for index in range(len(loop.init)) if index not in sums.terms]
    summed, contracted = _sources(loop, sums)
    totals = [
        ir.Value(value.aval.update(dtype=jnp.dtype(wide(value.dtype)), weak_type=False))
        for value in summed
    ]
    inputs = [*loop.step_consts, *(loop.carry_in[i] for i in kept), *totals, *loop.step_xs]
    editor = ir.Editor(ir.Graph(inputs, loop.body.nodes, ()))
    added = [
        editor.call(lambda a, b: a + widen(b), *pair)[0]
        for pair in zip(totals, summed, strict=True)
    ]
    body = editor.finish([*(loop.carry_out[i] for i in kept), *added, *loop.step_ys, *contracted])
    stacks = [ir.Value(jax.core.ShapedArray((loop.length, *x.shape), x.dtype)) for x in contracted]
    inner = dataclasses.replace(
        loop,
        scan=dataclasses.replace(loop.scan, num_carry=len(kept) + len(totals)),
        body=body,
        init=[*(loop.init[index] for index in kept), *totals],
        finals=[*(loop.finals[index] for index in kept), *totals],
        ys=[*loop.ys, *stacks],
    )
    return Split(loop, inner, sums)


def _sources(loop: Loop, sums: Sums) -> tuple[list[ir.Value], list[ir.Value]]:
    """What is totalled in the loop, and what has to be stacked."""
    contracted = [value for value in dict.fromkeys(sums.contracted) if value not in loop.step_xs]
    return list(dict.fromkeys(sums.summed)), contracted
