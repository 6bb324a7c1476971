"""Replaces small linear algebra, a library call for each operation, by operations that fuse.

A replacement is wrapped in a `custom_jvp_call` that has the derivative of the node it replaces.
Differentiating the basic operations would not do: `jnp.linalg.solve` factors its matrix behind a
`stop_gradient`, and the rule for `cholesky` reads both triangles of a tangent. The wrapper is gone
once the program is lowered.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxopt_fuse._ir.analysis import is_partitioned, may_be_partitioned
from jaxopt_fuse._ir.bodies import bodies, body, rewrite_bodies
from jaxopt_fuse._ir.derivatives import with_derivative_of
from jaxopt_fuse._ir.editor import Editor
from jaxopt_fuse._ir.emit import bind, emit
from jaxopt_fuse._ir.graph import Graph, Node, Value
from jaxopt_fuse._scan import small_matrices

_Function = Callable[..., Any]

_ALGORITHMS: dict[str, _Function] = {
    "cholesky": small_matrices.cholesky,
    "lu": small_matrices.lu,
    "triangular_solve": small_matrices.triangular_solve,
}
_CALLS = ("closed_call", "custom_jvp_call", "custom_vjp_call", "eval_jaxpr")
_CLAMPING = (lax.GatherScatterMode.CLIP, lax.GatherScatterMode.PROMISE_IN_BOUNDS)


def expand_linalg(graph: Graph, largest: int) -> Graph:
    """`graph` with its small factorizations and solves in basic operations; itself if it has none.

    This covers `cholesky`, `lu`, `lu_pivots_to_permutation`, `triangular_solve` and the
    `custom_linear_solve`s made of them, also inside custom derivatives and the bodies that
    `rewrite_bodies` enters. A node stays if a side of its matrix exceeds `largest`, if its floats
    are not float32 or float64, or if an operand may be partitioned.
    """
    return _expand(graph, largest, differentiable=True)


def _expand(graph: Graph, largest: int, differentiable: bool) -> Graph:
    """`differentiable` is false inside a wrapper, where no derivative ever looks."""
    editor = Editor(graph)
    solves = any(_is_small_solve(node, largest) for node in graph.nodes)
    for node in graph.nodes:
        if node.effects or not _is_whole(node):
            continue
        function = _algorithm(node, largest) or _opened(node, largest)
        if function is not None and differentiable and node.op != "lu_pivots_to_permutation":
            function = with_derivative_of(functools.partial(bind, node), function)
        if function is None and solves:
            function = _reordering(node, largest)
        if function is not None:
            results = editor.call(function, *node.inputs, like=node)
            if list(map(_flavour, results)) == list(map(_flavour, node.outputs)):
                editor.replace(node.outputs, results)
    return rewrite_bodies(editor.finish(), lambda inner: _expand(inner, largest, differentiable))


def _algorithm(node: Node, largest: int) -> _Function | None:
    """The basic operations for one of the primitives, if its operands qualify."""
    if node.op == "lu_pivots_to_permutation":
        if _fits([node.params["permutation_size"], node.inputs[0].shape[-1]], largest):
            return functools.partial(small_matrices.lu_pivots_to_permutation, **node.params)
    elif node.op in _ALGORITHMS:
        matrix = node.inputs[0]
        if matrix.dtype in (np.float32, np.float64) and _fits(matrix.shape[-2:], largest):
            return functools.partial(_ALGORITHMS[node.op], **node.params)
    return None


def _opened(node: Node, largest: int) -> _Function | None:
    """What a call runs when it is not differentiated, if anything in that can be expanded."""
    if node.op == "custom_linear_solve":
        # The operands are the constants of four functions, then the right-hand side.
        counts = node.params["const_lengths"]
        start = counts.matvec + counts.vecmat
        used = [*range(start, start + counts.solve), *range(sum(counts), len(node.inputs))]
        called = body(node.params["jaxprs"].solve)
    elif node.op in _CALLS:
        used = list(range(len(node.inputs)))
        (called,) = bodies(node)
    else:
        return None
    expanded = _expand(called, largest, differentiable=False)
    if expanded is called:
        return None
    return lambda *operands: emit(expanded, *(operands[i] for i in used))


def _reordering(node: Node, largest: int) -> _Function | None:
    """Selects for the gather that permutes a solve's rows, or the sort that inverts their order.

    In a backward pass the permutation is an input, so these go by shape and hold for any indices.
    """
    if node.op == "gather" and _permutes_one_axis(node, largest):
        return functools.partial(_gather, node)
    if node.op == "sort" and len(node.inputs) == 2 and node.params["num_keys"] == 1:
        keys, axis = node.inputs[0], node.params["dimension"]
        if all(x.dtype == np.int32 for x in node.inputs) and _fits([keys.shape[axis]], largest):
            return functools.partial(small_matrices.sort_by_key, axis=axis)
    return None


def _permutes_one_axis(node: Node, largest: int) -> bool:
    (operand, indices), numbers = node.inputs, node.params["dimension_numbers"]
    picked = numbers.start_index_map
    indexed = (*picked, *numbers.operand_batching_dims)
    whole = tuple(1 if axis in indexed else size for axis, size in enumerate(operand.shape))
    return (
        len(picked) == 1
        and tuple(numbers.collapsed_slice_dims) == tuple(picked)
        and tuple(node.params["slice_sizes"]) == whole
        and node.params["mode"] in _CLAMPING
        and node.outputs[0].size == operand.size
        and operand.dtype in (np.float32, np.float64)
        and indices.dtype in (np.int32, np.int64)
        and _fits([operand.shape[picked[0]]], largest)
    )


def _gather(node: Node, operand: jax.Array, indices: jax.Array) -> jax.Array:
    """A gather of whole slices along one axis, as a choice among all of them."""
    numbers, shape = node.params["dimension_numbers"], node.outputs[0].shape
    (picked,) = numbers.start_index_map
    index_axes = [axis for axis in range(len(shape)) if axis not in numbers.offset_dims]
    batch = dict(
        zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    )
    offsets = iter(numbers.offset_dims)
    # Where each of the operand's other axes lies in the result.
    places = {
        axis: index_axes[batch[axis]] if axis in batch else next(offsets)
        for axis in range(operand.ndim)
        if axis != picked
    }
    ordered = lax.transpose(operand, [picked, *sorted(places, key=places.__getitem__)])
    options = [
        lax.broadcast_in_dim(
            lax.index_in_dim(ordered, i, keepdims=False), shape, sorted(places.values())
        )
        for i in range(len(ordered))
    ]
    index = lax.broadcast_in_dim(lax.squeeze(indices, [-1]), shape, index_axes)
    return small_matrices.pick(index, options)


def _is_small_solve(node: Node, largest: int) -> bool:
    return (
        node.op == "triangular_solve" and _is_whole(node) and _algorithm(node, largest) is not None
    )


def _is_whole(node: Node) -> bool:
    return not any(is_partitioned(x) or may_be_partitioned(x.aval) for x in node.inputs)


def _fits(sides: Sequence[Any], largest: int) -> bool:
    """A side is symbolic under `jax.export`, and then no loop over it can be unrolled."""
    return all(isinstance(side, int) and 0 < side <= largest for side in sides)


def _flavour(value: Value) -> tuple[Any, Any]:
    """The parts of a type that basic operations may infer differently from the primitive."""
    return value.aval.weak_type, value.aval.manual_axis_type
