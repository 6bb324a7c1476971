"""A `while_loop` as one kernel, in which each row stops on its own."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir.stand_in import Function
from jaxopt_fuse._kernels.flatten import flatten, require_no_effects
from jaxopt_fuse._kernels.launch import launch, require_usable
from jaxopt_fuse._kernels.mapping import Mapped, map_step
from jaxopt_fuse._kernels.step import Step
from jaxopt_fuse._passes.loops.analyse.surroundings import Site
from jaxopt_fuse._passes.loops.backends import timing
from jaxopt_fuse._passes.loops.backends.kernel.call import require_whole
from jaxopt_fuse._scan.counters import stride_of
from jaxopt_fuse._scan.linalg import expand_linalg
from jaxopt_fuse._scan.refusal import Refusal, all_that_succeed
from jaxopt_fuse._scan.stopping import asks_any_row, with_test_for_each_row
from jaxopt_fuse._target import Target


class _Way(NamedTuple):
    """`call` stands for the loop."""

    mapped: Mapped
    call: Function


def run_as_kernel(editor: ir.Editor, node: ir.Node, site: Site) -> tuple[str, str]:
    """Replace `node`, and return the mapping and the source; or raise a `Refusal`."""
    require_no_effects(node)
    require_whole([*node.inputs, *node.outputs], site)
    test, body = ir.body(node.params["cond_jaxpr"]), ir.body(node.params["body_jaxpr"])
    first = node.params["cond_nconsts"]
    num_consts = first + node.params["body_nconsts"]
    expanded = expand_linalg(body, site.target.largest_expanded_matrix)

    def both(*operands: Any) -> list[Any]:
        """A const that the test and the body share is one value, and so are flags made from it."""
        consts = [operands[node.inputs.index(x)] for x in node.inputs[:num_consts]]
        goes_on = ir.emit(test, *consts[:first], *operands[num_consts:])
        return [*ir.emit(expanded, *consts[first:], *operands[num_consts:]), *goes_on]

    graph = ir.trace(both, *(value.aval for value in (*test.inputs[:first], *body.inputs)))
    flat, plain = flatten(graph), functools.partial(ir.bind, node)
    ways = [functools.partial(_way, flat, num_consts, plain, site.target)]
    if asks_any_row(flat):
        ways.insert(0, functools.partial(_by_rows, flat, graph, num_consts, node, site))
    mapped, call = min(all_that_succeed(ways), key=lambda way: way.mapped.step_seconds)
    if timing.KERNEL_MARGIN * mapped.step_seconds > timing.while_step_seconds(graph, site.target):
        raise Refusal("no-gain", "a kernel of its own would not be faster")
    require_usable()

    def function(*operands: Any) -> list[Any]:
        """A carry that starts weakly typed may not end so."""
        return list(map(ir.conform, call(*operands), node.outputs))

    editor.replace(node.outputs, editor.call(function, *node.inputs, like=node))
    return mapped.description, mapped.kernel.source


def _way(graph: ir.Graph, num_consts: int, plain: Function, target: Target) -> _Way:
    """`graph` maps (consts, carry) to (carry, whether to go on), and `plain` runs all the loop."""
    carry = graph.inputs[num_consts:]
    step = Step.of(graph, num_consts, len(carry), None, reverse=False)
    mapped = map_step(step, target)

    def as_written(*operands: Any) -> Any:
        return list(map(ir.conform, plain(*operands[step.num_consts - num_consts :]), carry))

    def call(*operands: Any) -> list[Any]:
        consts = ir.emit(step.prologue, *operands[:num_consts])
        avals = [x.aval for x in carry]
        return launch(mapped.kernel, as_written, avals, *consts, *operands[num_consts:])

    return _Way(mapped, call)


def _by_rows(flat: ir.Graph, graph: ir.Graph, num_consts: int, node: ir.Node, site: Site) -> _Way:
    """Each row counts its steps. A scalar counter ends as it does in the row that took most.

    `flat` is `graph` as a kernel takes it.
    """
    by_rows = with_test_for_each_row(flat, num_consts)
    carries = zip(node.outputs, by_rows.inputs[num_consts:], by_rows.outputs, strict=False)
    strides = {
        last.index: stride_of(before, after)
        for last, before, after in carries
        if not last.shape and site.graph.use_count(last)
    }
    if None in strides.values():
        raise Refusal("rows-depend", "it returns a scalar that changes until all rows are done")
    zeros = functools.partial(jnp.zeros, by_rows.outputs[-1].shape, jnp.int32)

    def counting(step: ir.Graph, *operands: Any) -> list[Any]:
        *carry, goes_on = ir.emit(step, *operands[:-1])
        return [*carry, operands[-1] + 1, goes_on]

    def plain(*operands: Any) -> list[Any]:
        step = functools.partial(counting, graph, *operands[:num_consts])
        return lax.while_loop(
            lambda carry: step(*carry)[-1],
            lambda carry: step(*carry)[:-1],
            [*operands[num_consts:]],
        )

    avals = [x.aval for x in by_rows.inputs]
    counted = ir.trace(
        functools.partial(counting, by_rows), *avals, ir.trace(zeros).outputs[0].aval
    )
    mapped, call = _way(counted, num_consts, plain, site.target)

    def with_counters(*operands: Any) -> list[Any]:
        *results, steps = call(*operands, zeros())
        for n, stride in strides.items():
            dtype = results[n].dtype
            added = steps.max().astype(dtype) * np.array(stride).astype(dtype)
            results[n] = operands[num_consts + n] + added
        return results

    return _Way(mapped, with_counters)
