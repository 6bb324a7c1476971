"""`lax.scan` with per-row lengths, masks and resets, and bounded memory."""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_fuse._host.arguments import as_flag, diagnosing, require_function
from jaxopt_fuse._ir import result_types, zeros_of
from jaxopt_fuse._packing.buffers import require_alive
from jaxopt_fuse._passes.budget.plan import Budget, Plan, check_budget, longest_block
from jaxopt_fuse._scan.blocks import block_size, scan_blocks
from jaxopt_fuse._sequence.indexing import permute_rows, valid_first
from jaxopt_fuse._sequence.lengths import Lengths
from jaxopt_fuse._sequence.ops import sequence_reverse
from jaxopt_fuse._sequence.padding import PerStep, count_steps, is_mask
from jaxopt_fuse._sequence.scan_arguments import check_operands, check_unroll
from jaxopt_fuse._sequence.scan_budget import Choice, scan_within
from jaxopt_fuse._sequence.scan_costs import scan_costs, sqrt_plan
from jaxopt_fuse._sequence.scan_rows import Item, Rows, check_rows, is_shared, step_over_items
from jaxopt_fuse._target import locate

Carry = TypeVar("Carry")

# A GPU pays for each trip of a loop. Unrolling by the first of these that divides a block wins
# back the cost of running it twice, and adds little memory.
_GPU_UNROLLS = (4, 5, 6, 7, 3)
_LONG_BLOCK = 16

# Eager calls compile once for each step function, as those of `lax.scan` do.
_compiled: weakref.WeakKeyDictionary[Any, Callable[..., Any]] = weakref.WeakKeyDictionary()


def scan(
    f: Callable[[Carry, Any], tuple[Carry, Any]],
    init: Carry,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool | None = None,
    *,
    lengths: Lengths | None = None,
    mask: PerStep | None = None,
    resets: PerStep | None = None,
    memory_budget: Budget = None,
) -> tuple[Carry, Any]:
    """Scan `f` over the leading axis of `xs`, like `lax.scan`, with masks and a memory budget.

    With `lengths`, row `b` gets what `lax.scan` gives on `xs[:lengths[b], b]` alone, in either
    direction. Its outputs are zero beyond that, and its padding reaches no value or gradient.
    Blocks of steps past the longest row are skipped, in the backward pass too. A `mask` does the
    same for `xs[mask[:, b], b]`, and what is said of `lengths` below holds for it.

    With `memory_budget`, reverse mode keeps the carry once per block of steps and runs each block
    again when it gets there. `k` levels of blocks hold `O(k T ** (1 / (k + 1)))` steps of `T`, for
    `k` more forward passes. The gradients are the same.

    Args:
        f: The step, `(carry, x) -> (carry, y)`. With `lengths`, each leaf of `y` leads with `B`.
        init: The first carry. With `lengths`, each leaf leads with `B`, or is a scalar or a lone
            PRNG key, which all rows share and which advances until the longest row ends.
        xs: Arrays of shape `(T, ...)`. With `lengths`, `(T, B, ...)`, or one scalar or key a step.
        length: `T`, needed only without `xs`.
        reverse: Run from the last step to the first; with `lengths`, from each row's own last.
        unroll: As in `lax.scan`. `None` unrolls blocks a few times on a GPU, unless the budget is
            in bytes, and is 1 otherwise.
        lengths: The count of valid steps in each row, of shape `(B,)`. New values never recompile.
        mask: In place of `lengths`, `(T, B)` booleans. A row skips the steps where it is false.
        resets: `(T, B)` booleans. Where true, the row starts that step from its part of `init`, in
            either direction. A skipped step resets nothing, and shared leaves are never reset.
        memory_budget: `None`, `"sqrt"` for one level of blocks, or the most bytes of temporary
            memory that the loop's gradient may take, compiled on its own.

    Returns:
        The last carry and the stacked outputs.

    Raises:
        ValueError: If a shape doesn't fit the rows, both `lengths` and `mask` are given, lengths on
            the host are out of range, or the budget cannot be met, in which case the message
            gives the least that can.
        TypeError: If `lengths`, `mask`, `resets` or `memory_budget` has the wrong type.

    Example:
        >>> xs = jnp.array([[1.0, 10.0], [2.0, 20.0], [3.0, jnp.nan]])
        >>> total, running = jf.scan(lambda c, x: (c + x, c + x), jnp.zeros(2), xs, lengths=[3, 2])
        >>> total.tolist(), running.T.tolist()
        ([6.0, 30.0], [[1.0, 3.0, 6.0], [10.0, 30.0, 0.0]])
    """
    require_function(f, "f", "(carry, x) -> (carry, y)")
    budget, reverse = check_budget(memory_budget), as_flag(reverse, "reverse")
    check_unroll(unroll)
    plain = functools.partial(
        lax.scan, f, length=length, reverse=reverse, unroll=1 if unroll is None else unroll
    )
    if lengths is None and mask is None and resets is None and budget is None:
        with diagnosing(check_operands, init, xs, length):
            return plain(init, xs)

    # Tracing the plain loop raises its errors, and gives the dtypes that Python scalars settle on.
    with diagnosing(check_operands, init, xs, length):
        traced, (last, ys) = jax.make_jaxpr(plain, return_shape=True)(init, xs)
    require_alive(init, "init")
    require_alive(xs, "xs")
    init = jax.tree.map(_as_dtype_of, init, last)
    xs = jax.tree.map(jnp.asarray, xs)
    steps = int(length) if length is not None else len(jax.tree.leaves(xs)[0])
    valid, resets = check_rows(lengths, mask, resets, (init, xs, ys), steps)
    if steps == 0:
        return plain(init, xs)

    options = _Options(steps, reverse, unroll, budget, is_pure=not traced.effects)
    arguments = init, xs, valid, resets
    inputs = jax.tree.leaves((arguments, traced.consts))
    if any(isinstance(leaf, jax.core.Tracer) for leaf in inputs) or traced.effects:
        return _scan(f, options, *arguments)
    return _compiled_scan(f)(options, *arguments)


@dataclasses.dataclass(frozen=True)
class _Options:
    steps: int
    reverse: bool
    unroll: int | bool | None
    budget: Budget
    is_pure: bool


def _compiled_scan(f: Callable[..., Any]) -> Callable[..., Any]:
    if f not in _compiled:
        step = weakref.proxy(f)  # a strong reference would keep its own key alive
        _compiled[f] = jax.jit(lambda *args: _scan(lambda *a: step(*a), *args), static_argnums=0)
    return _compiled[f]


def _scan(
    f: Callable[..., Any], options: _Options, init: Any, xs: Any, valid: Any, resets: Any
) -> Any:
    arguments = init, xs, valid, resets
    if options.budget is None:
        plan = () if valid is None else (_skippable_block(options.steps),)
        return _run(f, options, plan, *arguments)
    loop, items = _Loop.of(f, options, *arguments)
    is_moved = _must_align(options, init, valid)
    costs = scan_costs(loop.step, init, items, options.steps, is_moved=is_moved)
    min_depth = int(valid is not None)  # only blocks can be skipped
    if options.budget == "sqrt":
        return _run(f, options, sqrt_plan(costs, min_depth), *arguments)

    def run(step: Callable[..., Any], choice: Choice, *arguments: Any) -> Any:
        chosen = dataclasses.replace(options, budget="sqrt") if choice.as_sqrt else options
        return _run(step, chosen, choice.plan, *arguments)

    return scan_within(options.budget, costs, min_depth, run, f, arguments)


def _run(
    f: Callable[..., Any],
    options: _Options,
    plan: Plan,
    init: Any,
    xs: Any,
    valid: Any,
    resets: Any,
) -> Any:
    if not _must_align(options, init, valid):
        loop, items = _Loop.of(f, options, init, xs, valid, resets)
        return loop.run(plan, init, items, options.steps)

    _check_no_shared_input(xs, valid)
    if is_mask(valid):
        order, places = valid_first(valid, 0)
        there = functools.partial(permute_rows, source=order, inverse=places, axis=0)
        back = functools.partial(permute_rows, source=places, inverse=order, axis=0)
    else:
        there = back = functools.partial(sequence_reverse, lengths=valid)
        options = dataclasses.replace(options, reverse=False)
    xs, resets = jax.tree.map(there, (xs, resets))
    carry, ys = _run(f, options, plan, init, xs, count_steps(valid, 0), resets)
    return carry, jax.tree.map(back, ys)


def _must_align(options: _Options, init: Any, valid: Any) -> bool:
    """Say whether rows must be moved into step, so that each sees a shared carry from new."""
    is_staggered = valid is not None and (options.reverse or is_mask(valid))
    return is_staggered and any(is_shared(c.shape, c.dtype) for c in jax.tree.leaves(init))


def _check_no_shared_input(xs: Any, valid: jax.Array) -> None:
    cause = "With mask, rows skip" if is_mask(valid) else "In reverse, rows start at"
    for path, x in jax.tree.leaves_with_path(xs):
        if is_shared(x.shape[1:], x.dtype):
            raise ValueError(
                f"{cause} different steps, so they cannot share both a carry and "
                f"xs{jax.tree_util.keystr(path)}. Give one of the two a batch axis."
            )


@dataclasses.dataclass(frozen=True)
class _Loop:
    """A loop cut into nested blocks. Its `xs` are an `Item` of stacked steps."""

    step: Callable[..., Any]
    options: _Options
    rows: Rows | None

    @classmethod
    def of(
        cls, f: Callable[..., Any], options: _Options, init: Any, xs: Any, valid: Any, resets: Any
    ) -> tuple["_Loop", Item]:
        rows = None if valid is None else Rows.of(valid, init, xs, options.steps, options.reverse)
        items = Item(None if rows is None else rows.marks, resets, xs)
        return cls(step_over_items(f, init, rows), options, rows), items

    def run(self, plan: Plan, carry: Any, xs: Any, steps: int) -> tuple[Any, Any]:
        if not plan:
            return self._innermost(carry, xs, steps)

        def block(carry: Any, xs: Any, _: Any, size: int) -> tuple[Any, Any]:
            return self._unless_empty(lambda c, x: self.run(plan[1:], c, x, size), carry, xs)

        # Lengths alone use checkpoints too: stacking residuals through a `cond` costs more than
        # recomputing them, and fills them with zeros for each skipped block. Effects must run once.
        return scan_blocks(
            block,
            carry,
            xs,
            length=steps,
            span=plan[0],
            reverse=self.options.reverse,
            checkpoint=self.options.is_pure or self.options.budget is not None,
        )

    def _innermost(self, carry: Any, xs: Any, steps: int) -> tuple[Any, Any]:
        loop = functools.partial(
            lax.scan, length=steps, reverse=self.options.reverse, unroll=self._unroll(steps)
        )
        if self.rows is None:
            return loop(self.step, carry, xs)
        carry, ys = loop(self.step, carry, self.rows.clean(xs))
        return carry, self.rows.blank(xs, ys)

    def _unless_empty(self, run: Callable[..., Any], carry: Any, xs: Any) -> tuple[Any, Any]:
        if self.rows is None:
            return run(carry, xs)
        _, ys = result_types(run, carry, xs)
        return lax.cond(
            self.rows.has_work(xs),
            run,
            lambda carry, _: (carry, jax.tree.map(zeros_of, ys)),
            carry,
            xs,
        )

    def _unroll(self, steps: int) -> int | bool:
        if self.options.unroll is not None:
            return self.options.unroll
        if self.rows is None and self.options.budget is None:  # resets alone need no blocks
            return 1
        # Short blocks without lengths are mostly stacks of layers, whose steps are large.
        is_recurrent = self.rows is not None or steps >= _LONG_BLOCK
        if not locate().launches_loops or isinstance(self.options.budget, int):
            return 1
        return next((n for n in _GPU_UNROLLS if steps % n == 0), 4) if is_recurrent else 1


def _skippable_block(steps: int) -> int:
    """Balance the work wasted in the last block run against the cost of skipping the others."""
    return block_size(steps, longest_block(steps))


def _as_dtype_of(value: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
    array = jnp.asarray(value)
    return array if array.dtype == like.dtype else array.astype(like.dtype)
