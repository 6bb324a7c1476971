"""Lets each row of a `while_loop` that was batched by hand stop on its own.

Such a loop goes on while any row is active, and masks what its step does to the others. Where the
step provably leaves an inactive row as it is, that row may as well stop. All that is known here
holds of one row, so the caller has to make sure that the step never mixes rows.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir.primitives import ADDITIONS
from jaxopt_fuse._scan.refusal import Refusal

_Known = ir.Value | float  # the number that a value is throughout the row, or a value equal to it
_SPREADING = ("broadcast_in_dim", "reshape", "squeeze")
_DECIDING = {"and": False, "or": True}  # an operand that settles the result


def asks_any_row(step: ir.Graph) -> bool:
    """Whether the last result of `step` is an `any` of some flags, and other conditions."""
    test = step.outputs[-1]
    return not test.shape and sum(_is_any(*term) for term in _conjoined(test, True)) == 1


def with_test_for_each_row(step: ir.Graph, num_consts: int) -> ir.Graph:
    """`step` maps (consts, carry) to (carry, whether to go on), and `asks_any_row`.

    Raises a `Refusal` if an inactive row may change. Scalars in the carry count as a row's own.
    """
    before, (*after, test) = step.inputs[num_consts:], step.outputs
    terms = list(_conjoined(test, True))
    (flags,), active = next(
        (x.node.inputs, truth) for x, truth in terms if x.node and _is_any(x, truth)
    )
    others = [term for term in terms if not _is_any(*term)]
    shape = flags.shape
    while shape[-1:] == (1,):  # as `keepdims` leaves them
        shape = shape[:-1]
    known = _in_an_idle_row(step, before, flags, not active)
    rows = [(old, new) for old, new in zip(before, after, strict=True) if old.shape]
    if flags in ir.descendants(step, [x for x in before if not x.shape]) or not all(
        old.shape[: len(shape)] == shape and known.get(new, new) == known.get(old, old)
        for old, new in rows
    ):
        raise Refusal("rows-depend", "a row that is done may change until all are: mask its step")

    def goes_on(flags: Any, *scalars: Any) -> Any:
        met = (x if truth else ~x for x, (_, truth) in zip(scalars, others, strict=True))
        return functools.reduce(jnp.logical_and, met, (flags if active else ~flags).reshape(shape))

    editor = ir.Editor(step)
    return editor.finish([*after, *editor.call(goes_on, flags, *(x for x, _ in others))])


def _conjoined(test: ir.Value, truth: bool) -> Iterator[tuple[ir.Value, bool]]:
    """Terms, and what each of them has to be for `test` to be `truth`."""
    if test.node is not None and test.op in ("not", "and" if truth else "or"):
        for operand in test.node.inputs:
            yield from _conjoined(operand, truth != (test.op == "not"))
    else:
        yield test, truth


def _is_any(term: ir.Value, truth: bool) -> bool:
    """Whether `term` is `truth` as soon as one of some flags is."""
    return term.op == ("reduce_or" if truth else "reduce_and")


def _in_an_idle_row(
    step: ir.Graph, carry: Sequence[ir.Value], flags: ir.Value, idle: bool
) -> dict[ir.Value, _Known]:
    varying = ir.descendants(step, carry)  # any row may read all of a const
    known: dict[ir.Value, _Known] = {x: truth for x, truth in _implied(flags, idle) if x in varying}
    for node in step.nodes:
        operands = [known.get(x, x if (n := ir.literal(x)) is None else n) for x in node.inputs]
        if (result := _simplified(node, operands)) is not None:
            known.setdefault(node.outputs[0], result)
    return known


def _implied(value: ir.Value, truth: bool) -> Iterator[tuple[ir.Value, bool]]:
    yield value, truth
    op = (value.op or "").removeprefix("reduce_")
    if value.node is not None and (op == "not" or _DECIDING.get(op) == (not truth)):
        for operand in value.node.inputs:
            yield from _implied(operand, truth != (op == "not"))


def _simplified(node: ir.Node, operands: Sequence[_Known]) -> _Known | None:
    numbers = [x for x in operands if not isinstance(x, ir.Value)]
    if not numbers:
        return None
    first, is_logical = operands[0], node.outputs[0].dtype == bool
    if node.op in _SPREADING or (node.op == "convert_element_type" and first in (0, 1)):
        return first
    if node.op == "select_n" and not isinstance(first, ir.Value):
        return operands[1 + int(first)]
    if node.op == "not" and is_logical:
        return not first
    other = operands[-1] if first is numbers[0] else first
    if node.op in _DECIDING and is_logical:
        return _DECIDING[node.op] if _DECIDING[node.op] in numbers else other
    is_added = node.op in ADDITIONS or (node.op == "sub" and isinstance(first, ir.Value))
    return other if is_added and numbers[0] == 0 else None
