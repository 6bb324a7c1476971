"""Chooses which carries share a buffer, and runs a scan that carries those buffers."""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir import conform, is_float, nbytes, primitives
from jaxopt_fuse._packing import flat
from jaxopt_fuse._packing.layout import fill_buckets
from jaxopt_fuse._passes.loops.backends.packed.savings import Bucket, saved_kernels
from jaxopt_fuse._passes.loops.backends.unrolled import scan_unrolled
from jaxopt_fuse._scan.loop import Loop, bits

_FEWEST_LEAVES = 8
_FEWEST_STEPS = 4  # over which to win back the packing and unpacking
_LARGEST_FAMILY = 8
_ALWAYS_AFFORDABLE = 1 << 20


def choose_buckets(loop: Loop, spare: int, *, only_given: bool) -> list[Bucket]:
    """The carries to pack together.

    Those that arrive in buckets stay in them. Others need a copy, so unless `only_given` the
    smallest are packed, up to `spare` bytes. A bucket that saves no kernel is left out, unless it
    was given and there is no room to copy its leaves out.
    """
    if len(loop.init) < _FEWEST_LEAVES or loop.length < _FEWEST_STEPS:
        return []
    room = max(spare, _ALWAYS_AFFORDABLE)
    buckets = _given_buckets(loop)
    taken = set(itertools.chain(*buckets))
    required = list(buckets) if nbytes(loop.carry_in[index] for index in taken) > room else []
    if not only_given and not loop.is_backward:
        loose = [i for i in range(len(loop.init)) if i not in taken and _can_pack(loop, i)]
        shapes = [value.shape for value in loop.carry_in]
        for role in _roles(loop, _affordable(loop, loose, room)):
            buckets += fill_buckets(role, shapes)
    buckets = _worthwhile(loop, buckets, required)
    return buckets if sum(map(len, buckets)) >= _FEWEST_LEAVES else []


def _worthwhile(loop: Loop, buckets: list[Bucket], required: list[Bucket]) -> list[Bucket]:
    """Buckets gain from one another, so each is judged by what the step would lose without it."""
    saved = saved_kernels(loop, buckets)
    for bucket in sorted(buckets, key=len):
        others = [other for other in buckets if other != bucket]
        if bucket not in required and (without := saved_kernels(loop, others)) >= saved:
            buckets, saved = others, without
    return buckets if saved > saved_kernels(loop, required) else required


def _given_buckets(loop: Loop) -> list[Bucket]:
    """Groups of carries that start as all the pieces of one flat array."""
    pieces: dict[ir.Node, dict[int, int]] = collections.defaultdict(dict)
    for index, value in enumerate(loop.init):
        if value.node is not None and value.op == "reshape":
            value = value.node.inputs[0]
        if value.node is not None and value.op == "split" and value.ndim == 1:
            pieces[value.node].setdefault(value.index, index)
    return [
        tuple(found[position] for position in sorted(found))
        for split, found in pieces.items()
        if len(found) == len(split.outputs) and not ir.is_partitioned(split.inputs[0])
    ]


def _can_pack(loop: Loop, index: int) -> bool:
    value = loop.carry_in[index]
    return (
        isinstance(value.dtype, np.dtype)
        and value.nbytes > 0
        and value is not loop.carry_out[index]
        and not ir.is_partitioned(value)
    )


def _affordable(loop: Loop, indices: Sequence[int], room: int) -> list[int]:
    """The carries up to the largest size at which all of them fit in `room` bytes."""
    largest = max((loop.carry_in[index].size for index in indices), default=0)
    if _only_collects(loop):
        largest = 1
    by_size = collections.defaultdict(list)
    for index in indices:
        by_size[loop.carry_in[index].size].append(index)
    chosen: list[int] = []
    for size in sorted(by_size):
        room -= nbytes(loop.carry_in[index] for index in by_size[size])
        if room >= 0 and size <= largest:
            chosen += by_size[size]
    return sorted(chosen)


def _only_collects(loop: Loop) -> bool:
    """Whether the carry just gathers results, such as gradients, in a loop that bounds memory."""
    affected = ir.descendants(loop.body, filter(is_float, loop.carry_in))
    work = [node for node in loop.body.nodes if _has_matmul(node)]
    return bool(work) and not any(value in affected for node in work for value in node.inputs)


def _has_matmul(node: ir.Node) -> bool:
    return any(inner.op in primitives.MATMULS for inner in ir.walk(ir.Graph((), [node], ())))


def _roles(loop: Loop, indices: Sequence[int]) -> list[list[int]]:
    """Groups such as parameters, first moments and second moments, all in matching order.

    A carry has no paths. But a parameter and its moments form a family, whose updates read one
    another element by element, and members at the same place in their families share a role.
    """
    roles = collections.defaultdict(list)
    for family in _families(loop, indices):
        for place, index in enumerate(family):
            aval = loop.carry_in[index].aval
            roles[len(family), place, aval.dtype, aval.weak_type, aval.manual_axis_type].append(
                index
            )
    return list(roles.values())


def _families(loop: Loop, indices: Sequence[int]) -> list[list[int]]:
    reads = {
        loop.carry_in[index]: 1 << index for index in indices if is_float(loop.carry_in[index])
    }
    _follow_elements(loop.body, reads)

    family_of = {index: {index} for index in indices}
    for index in indices:
        relatives = [index, *bits(reads.get(loop.carry_out[index], 0))]
        family = set().union(*(family_of[relative] for relative in relatives))
        if len(family) <= _LARGEST_FAMILY:
            family_of.update(dict.fromkeys(family, family))
    return [sorted(family_of[index]) for index in indices if index == min(family_of[index])]


def _follow_elements(graph: ir.Graph, reads: dict[ir.Value, int]) -> None:
    """Add to `reads` which carries each value of `graph` reads element by element."""
    for node in graph.nodes:
        links = []
        if node.op in primitives.ELEMENTWISE:
            links = [(value, node.outputs[0]) for value in node.inputs]
        for branch in ir.bodies(node) if node.op == "cond" else ():
            ports = zip(branch.inputs, node.inputs[1:], strict=True)
            reads.update({inner: reads.get(outer, 0) for inner, outer in ports})
            _follow_elements(branch, reads)
            links += zip(branch.outputs, node.outputs, strict=True)
        for value, result in links:
            if value.shape == result.shape:
                reads[result] = reads.get(result, 0) | reads.get(value, 0)


def run_packed(loop: Loop, buckets: Sequence[Bucket], unroll: int, *operands: Any) -> list[Any]:
    """The results of `loop` on `operands`, from a scan that carries `buckets`."""
    scan = loop.as_scan()
    consts, init, xs = scan.split_inputs(operands)
    packed = set(itertools.chain(*buckets))

    def pack(carry: Sequence[Any]) -> tuple[list[Any], dict[int, Any]]:
        carry = [conform(leaf, value) for leaf, value in zip(carry, loop.carry_in, strict=True)]
        loose = {index: leaf for index, leaf in enumerate(carry) if index not in packed}
        return [flat.join([carry[index] for index in bucket]) for bucket in buckets], loose

    def unpack(state: tuple[list[Any], dict[int, Any]]) -> list[Any]:
        leaves = dict(state[1])
        for bucket, buffer in zip(buckets, state[0], strict=True):
            shapes = [loop.carry_in[index].shape for index in bucket]
            leaves.update(zip(bucket, flat.cut(buffer, shapes), strict=True))
        return [leaves[index] for index in range(len(init))]

    def step(state: Any, x: list[Any]) -> tuple[Any, list[Any]]:
        carry, ys = scan.split_outputs(ir.emit(scan.body, *consts, *unpack(state), *x))
        return pack(carry), ys

    state, ys = scan_unrolled(step, pack(init), xs, scan, scan.length, unroll)
    return [conform(a, value) for a, value in zip([*unpack(state), *ys], loop.results, strict=True)]
