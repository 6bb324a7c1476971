"""A float64 reference for any float32 program."""

import functools

import jax
import numpy as np
from jax import lax

from jaxopt_fuse import _ir as ir

_DTYPES = "dtype", "new_dtype", "preferred_element_type"
_CALLS = "jit", "closed_call", "eval_jaxpr", "remat2", "custom_jvp_call", "custom_vjp_call"


def in_float64(fun, args, options=None):
    """A function that does the float32 operations of `fun(*args)` in float64.

    Tracing `fun` again on float64 arguments would not do: it would draw other random numbers, and
    keep every dtype that it spells out. Narrower floats stay, since their rounding is meant.
    """
    jaxpr, shapes = jax.make_jaxpr(fun, return_shape=True)(*args)
    wide = jax.jit(functools.partial(_run, ir.read(jaxpr)), compiler_options=options)

    def reference(*args):
        with jax.enable_x64(True):
            return jax.tree.unflatten(jax.tree.structure(shapes), wide(*jax.tree.leaves(args)))

    return reference


def _run(graph, *arguments):
    arrays = dict(zip(graph.inputs, arguments, strict=True))

    def look_up(value):
        array = value.data if isinstance(value, ir.Constant) else arrays[value]
        if not isinstance(value.dtype, np.dtype):  # a random key
            return array
        return lax.convert_element_type(array, _widen(value.dtype))

    for node in graph.nodes:
        arrays.update(zip(node.outputs, _apply(node, *map(look_up, node.inputs)), strict=True))
    return list(map(look_up, graph.outputs))


def _apply(node, *operands):
    bodies = [functools.partial(_run, body) for body in ir.bodies(node)]
    if node.op == "scan":
        scan = ir.Scan.of(node)
        consts, init, xs = scan.split_inputs(operands)
        step = lambda carry, x: scan.split_outputs(_run(scan.body, *consts, *carry, *x))
        carry, ys = lax.scan(step, init, xs, scan.length, scan.reverse)
        return [*carry, *ys]
    if node.op == "cond":
        return lax.switch(operands[0], bodies, *operands[1:])
    if node.op in _CALLS:
        return bodies[0](*operands)
    if node.op == "scatter-add":  # it holds a function that adds in float32
        numbers, mode = node.params["dimension_numbers"], node.params["mode"]
        return [lax.scatter_add(*operands, numbers, mode=mode)]
    if bodies or node.op in ("bitcast_convert_type", "pure_callback"):
        return ir.bind(node, *map(ir.conform, operands, node.inputs))
    params = {name: _widen(x) if name in _DTYPES else x for name, x in node.params.items()}
    result = node.primitive.bind(*operands, **params)
    return result if node.primitive.multiple_results else [result]


def _widen(dtype):
    return np.dtype(np.float64) if dtype == np.float32 else dtype
