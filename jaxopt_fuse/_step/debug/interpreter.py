"""Run a function one operation at a time, to say where it goes wrong."""

import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir import versions
from jaxopt_fuse._ir.primitives import CALLS
from jaxopt_fuse._step.debug.origins import (
    Origin,
    Site,
    Tracked,
    chosen_parts,
    earliest,
    part_of,
    trace_back,
)

_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep


def run_debug(fun: Callable[..., Sequence[jax.Array]], *flat_args: Any) -> list[jax.Array]:
    """Call `fun` operation by operation, waiting for each and donating nothing.

    An exception from an operation gets a note with the operation, its source line and the steps
    of the loops around it. Under a JAX transformation there are no values to look at, and `fun`
    is simply traced.

    Raises:
        FloatingPointError: If a result holds a NaN, naming the operation that made it. A NaN that
            is masked before it reaches a result, as on a skipped step, gives a RuntimeWarning.
    """
    graph = ir.trace(fun, *flat_args)
    if _is_being_traced(graph, flat_args):
        return ir.emit(graph, *flat_args)

    interpreter = _Interpreter()
    results = interpreter.run(graph, [Tracked(x) for x in flat_args], Site())
    if origin := earliest(result.nan for result in results):
        raise FloatingPointError(f"A result holds a NaN. {origin.story}")
    if origin := interpreter.first_nan:
        warnings.warn(f"{origin.story} It reached no result.", RuntimeWarning, stacklevel=2)
    return [
        result.array if isinstance(result.array, jax.Array) else jnp.asarray(result.array)
        for result in results
    ]


def _is_being_traced(graph: ir.Graph, args: Sequence[Any]) -> bool:
    used = [*graph.outputs, *(value for node in graph.nodes for value in node.inputs)]
    constants = [value.data for value in used if isinstance(value, ir.Constant)]
    probe = jnp.negative(np.float32(0))  # an outer `jit` stages even this
    return any(isinstance(x, jax.core.Tracer) for x in (*args, *constants, probe))


class _Interpreter:
    def __init__(self) -> None:
        self.first_nan: Origin | None = None
        self._time = 0

    def run(self, graph: ir.Graph, args: Sequence[Tracked], outer: Site) -> list[Tracked]:
        live = dict(zip(graph.inputs, args, strict=True))

        def look_up(value: ir.Value) -> Tracked:
            return Tracked(value.data) if isinstance(value, ir.Constant) else live[value]

        for node in graph.nodes:
            results = self._step(node, list(map(look_up, node.inputs)), _site_of(node, outer))
            live.update(zip(node.outputs, results, strict=True))
            for value in node.inputs:
                if graph.users(value)[-1] is node and value not in graph.returned:
                    live.pop(value, None)
        return list(map(look_up, graph.outputs))

    def _step(self, node: ir.Node, args: list[Tracked], site: Site) -> list[Tracked]:
        if node.op == "scan" and node.params["length"]:
            return self._scan(ir.Scan.of(node), args, site)
        if node.op == "while" and not ir.body(node.params["cond_jaxpr"]).outputs[0].shape:
            return self._while(node, args, site)
        if node.op == "cond":
            return self.run(ir.bodies(node)[int(args[0].array)], args[1:], site)
        if node.op in CALLS and node.op != "shard_map" and not _jax_function_name(node):
            return self.run(ir.bodies(node)[0], args, site)
        return self._operation(node, args, site)

    def _scan(self, scan: ir.Scan, args: list[Tracked], site: Site) -> list[Tracked]:
        consts, carry, xs = scan.split_inputs(args)
        ys: list[list[Tracked]] = [[] for _ in range(scan.length)]
        for step in range(scan.length)[:: -1 if scan.reverse else 1]:
            x = [part_of(whole, _take(whole.array, step)) for whole in xs]
            results = self.run(scan.body, [*consts, *carry, *x], site.inside("scan", step))
            carry, ys[step] = scan.split_outputs(results)
        return [*carry, *map(_stack, zip(*ys, strict=True))]

    def _while(self, node: ir.Node, args: list[Tracked], site: Site) -> list[Tracked]:
        test, body = ir.body(node.params["cond_jaxpr"]), ir.body(node.params["body_jaxpr"])
        first = node.params["cond_nconsts"]
        second = first + node.params["body_nconsts"]
        carry, step = args[second:], 0
        while self.run(test, [*args[:first], *carry], site.inside("while loop", step))[0].array:
            carry = self.run(body, [*args[first:second], *carry], site.inside("while loop", step))
            step += 1
        return carry

    def _operation(self, node: ir.Node, args: list[Tracked], site: Site) -> list[Tracked]:
        try:
            arrays = _run_and_wait(node, [arg.array for arg in args])
        except Exception as error:
            error.add_note(f"The error arose in {site}.")
            if origin := earliest(arg.nan for arg in args):
                error.add_note(f"An operand held a NaN. {origin.story}")
            raise
        self._time += 1
        sources = chosen_parts(*args) if node.op == "select_n" else args
        results = [trace_back(array, sources, site, self._time) for array in arrays]
        if self.first_nan is None:
            self.first_nan = earliest(x.nan for x in results if x.nan and x.nan.computed)
        return results


def _run_and_wait(node: ir.Node, operands: list[Any]) -> Sequence[Any]:
    if node.op == "shard_map":  # JAX cannot run every body eagerly
        results = jax.jit(lambda *xs: list(ir.bind(node, *xs)))(*operands)
    else:
        results = ir.bind(node, *operands)
    jax.block_until_ready([x for x in results if not isinstance(x, jax.Ref)])
    if node.effects:
        jax.effects_barrier()
    return results


def _site_of(node: ir.Node, outer: Site) -> Site:
    return Site(
        operation=_jax_function_name(node) or node.op,
        source=ir.source_line(node) or outer.source,
        loops=outer.loops,
        backward=outer.backward or node.is_backward,
    )


def _jax_function_name(node: ir.Node) -> str | None:
    """The name of a call to one of JAX's own functions, which counts as a single operation."""
    if node.op not in CALLS or node.op == "shard_map":
        return None
    jaxpr = next(filter(versions.is_jaxpr, node.params.values()))
    info = versions.open_jaxpr(jaxpr)[0].debug_info
    return info.func_name if (info.func_filename or "").startswith(_JAX_FOLDER) else None


def _take(array: Any, step: int) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(array, step, keepdims=False)


def _stack(steps: Sequence[Tracked]) -> Tracked:
    array = jnp.stack([step.array for step in steps])
    return Tracked(array, earliest(s.nan for s in steps), earliest(s.inf for s in steps))
