"""`lax.scan` with per-row lengths and bounded memory."""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_fuse._passes.budget.plan import Budget, Costs, Plan, check_budget, longest_block
from jaxopt_fuse._scan.blocks import block_size, scan_blocks
from jaxopt_fuse._sequence.lengths import Lengths
from jaxopt_fuse._sequence.ops import sequence_reverse
from jaxopt_fuse._sequence.scan_budget import Choice, scan_within
from jaxopt_fuse._sequence.scan_costs import scan_costs, sqrt_plan
from jaxopt_fuse._sequence.scan_rows import Rows, is_shared, row_lengths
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
    memory_budget: Budget = None,
) -> tuple[Carry, Any]:
    """Scan `f` over the leading axis of `xs`, like `lax.scan`, with lengths and a memory budget.

    With `lengths`, row `b` gets what `lax.scan` gives on `xs[:lengths[b], b]` alone, in either
    direction. Its outputs are zero beyond that, and its padding reaches no value or gradient.
    Blocks of steps past the longest row are skipped, in the backward pass too.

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
        memory_budget: `None`, `"sqrt"` for one level of blocks, or the most bytes of temporary
            memory that the loop's gradient may take, compiled on its own.

    Returns:
        The last carry and the stacked outputs.

    Raises:
        ValueError: If a leaf has no row for each length, lengths on the host are out of range, or
            the budget cannot be met, in which case the message gives the least that can.
        TypeError: If `lengths` or `memory_budget` has the wrong type.

    Example:
        >>> xs = jnp.array([[1.0, 10.0], [2.0, 20.0], [3.0, jnp.nan]])
        >>> total, running = jf.scan(lambda c, x: (c + x, c + x), jnp.zeros(2), xs, lengths=[3, 2])
        >>> total.tolist(), running.T.tolist()
        ([6.0, 30.0], [[1.0, 3.0, 6.0], [10.0, 30.0, 0.0]])
    """
    budget = check_budget(memory_budget)
    plain = functools.partial(
        lax.scan, f, length=length, reverse=reverse, unroll=1 if unroll is None else unroll
    )
    if lengths is None and budget is None:
        return plain(init, xs)

    # Tracing the plain loop raises its errors, and gives the dtypes that Python scalars settle on.
    traced, (last, ys) = jax.make_jaxpr(plain, return_shape=True)(init, xs)
    init = jax.tree.map(_as_dtype_of, init, last)
    xs = jax.tree.map(jnp.asarray, xs)
    steps = int(length) if length is not None else len(jax.tree.leaves(xs)[0])
    if lengths is not None:
        lengths = row_lengths(lengths, init, xs, ys, steps)
    if steps == 0:
        return plain(init, xs)

    options = _Options(steps, bool(reverse), unroll, budget, is_pure=not traced.effects)
    inputs = jax.tree.leaves((init, xs, lengths, traced.consts))
    if any(isinstance(leaf, jax.core.Tracer) for leaf in inputs) or traced.effects:
        return _scan(f, options, init, xs, lengths)
    return _compiled_scan(f)(options, init, xs, lengths)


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


def _scan(f: Callable[..., Any], options: _Options, init: Any, xs: Any, lengths: Any) -> Any:
    if options.budget is None:
        return _run(f, options, (_skippable_block(options.steps),), init, xs, lengths)
    costs = _costs(f, options, init, xs, lengths)
    min_depth = int(lengths is not None)  # only blocks can be skipped
    if options.budget == "sqrt":
        return _run(f, options, sqrt_plan(costs, min_depth), init, xs, lengths)

    def run(step: Callable[..., Any], choice: Choice, *arguments: Any) -> Any:
        chosen = dataclasses.replace(options, budget="sqrt") if choice.as_sqrt else options
        return _run(step, chosen, choice.plan, *arguments)

    return scan_within(options.budget, costs, min_depth, run, f, (init, xs, lengths))


def _costs(f: Callable[..., Any], options: _Options, init: Any, xs: Any, lengths: Any) -> Costs:
    if lengths is None:
        return scan_costs(f, init, xs, options.steps, is_flipped=False)
    step = Rows.of(lengths, init, xs).freeze(f)
    items = jnp.arange(options.steps, dtype=jnp.int32), xs
    return scan_costs(step, init, items, options.steps, is_flipped=_must_flip(options, init))


def _run(
    f: Callable[..., Any], options: _Options, plan: Plan, init: Any, xs: Any, lengths: Any
) -> Any:
    if lengths is None:
        return _Loop(f, options).run(plan, init, xs, options.steps)
    if _must_flip(options, init):
        return _run_flipped(f, options, plan, init, xs, lengths)
    rows = Rows.of(lengths, init, xs)
    items = jnp.arange(options.steps, dtype=jnp.int32), xs
    return _Loop(rows.freeze(f), options, rows).run(plan, init, items, options.steps)


def _must_flip(options: _Options, init: Any) -> bool:
    return options.reverse and any(is_shared(c.shape, c.dtype) for c in jax.tree.leaves(init))


def _run_flipped(
    f: Callable[..., Any], options: _Options, plan: Plan, init: Any, xs: Any, lengths: Any
) -> Any:
    """Scan in reverse with all rows starting together, so each sees a shared carry from new."""
    for path, x in jax.tree.leaves_with_path(xs):
        if is_shared(x.shape[1:], x.dtype):
            raise ValueError(
                f"In reverse, rows start at different steps, so they cannot share both a carry "
                f"and xs{jax.tree_util.keystr(path)}. Give one of the two a batch axis."
            )

    def flip(tree: Any) -> Any:
        return jax.tree.map(lambda x: sequence_reverse(x, lengths), tree)

    forward = dataclasses.replace(options, reverse=False)
    carry, ys = _run(f, forward, plan, init, flip(xs), lengths)
    return carry, flip(ys)


@dataclasses.dataclass(frozen=True)
class _Loop:
    """A loop cut into nested blocks. With `rows`, its `xs` are pairs of times and inputs."""

    step: Callable[..., Any]
    options: _Options
    rows: Rows | None = None

    def run(self, plan: Plan, carry: Any, xs: Any, steps: int) -> tuple[Any, Any]:
        if not plan:
            return self._innermost(carry, xs, steps)

        def block(carry: Any, xs: Any, _: Any, size: int) -> tuple[Any, Any]:
            return self._unless_ended(lambda c, x: self.run(plan[1:], c, x, size), carry, xs)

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
        times, inputs = xs
        carry, ys = loop(self.step, carry, (times, self.rows.clean(times, inputs)))
        return carry, self.rows.blank(times, ys)

    def _unless_ended(self, run: Callable[..., Any], carry: Any, xs: Any) -> tuple[Any, Any]:
        if self.rows is None:
            return run(carry, xs)
        _, ys = jax.eval_shape(run, carry, xs)
        times, _ = xs
        return lax.cond(
            times[0] < self.rows.longest,
            run,
            lambda carry, _: (carry, jax.tree.map(jnp.zeros_like, ys)),
            carry,
            xs,
        )

    def _unroll(self, steps: int) -> int | bool:
        if self.options.unroll is not None:
            return self.options.unroll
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
