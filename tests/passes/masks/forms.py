"""Ways to write masking one slice at a time, and near misses. `x` is `(B, T, F)`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

B, T, F = 4, 6, 3
LENGTHS = np.array([2, 0, 6, 5], np.int32)


def masked_step(row, t, lengths):
    return jnp.where((t < lengths)[:, None], row, 0)


def masked_row(row, length):
    return jnp.where((jnp.arange(len(row)) < length)[:, None], row, -1)


def over_time(step, start=0, stop=None):
    """A `fori_loop` of `step(x, t, lengths)`."""
    return lambda x, n: lax.fori_loop(start, stop or x.shape[1], lambda t, x: step(x, t, n), x)


def unrolled(step, times=range(T)):
    def fun(x, lengths):
        for t in times:
            x = step(x, t, lengths)
        return x

    return fun


def in_place(x, t, n):
    return x.at[:, t].set(masked_step(x[:, t], t, n))


def dynamic_slices(x, t, n):
    row = lax.dynamic_index_in_dim(x, t, 1, keepdims=False)
    return lax.dynamic_update_index_in_dim(x, masked_step(row, t, n), t, 1)


def times_float_mask(x, t, n):
    return x.at[:, t].set(x[:, t] * (t < n)[:, None].astype(x.dtype))


def mask_from_the_data(x, t, n):
    return x.at[:, t].set(jnp.where(x[:, t, :1] > 0, x[:, t], -x[:, t]))


def tiled_mask(x, t, n):
    return x.at[:, t].set(jnp.where(jnp.tile((t < n)[:, None], (1, F)), x[:, t], 0))


def stacked_masks(x, t, n):
    return x.at[:, t].set(jnp.where(jnp.stack([t + i < n for i in range(F)], 1), x[:, t], 0))


def one_row(x, i, n):
    return x.at[i].set(masked_row(x[i], n[i]))


def one_feature(x, t, n):
    return x.at[:, t, 1].set(jnp.where(t < n, x[:, t, 1], 0))


def into_zeros(x, n):
    step = lambda t, out: out.at[:, t].set(masked_step(x[:, t], t, n))
    return lax.fori_loop(0, T, step, jnp.zeros_like(x))


def copying(x, n, out):
    for t in range(T):
        out = out.at[:, t].set(masked_step(x[:, t], t, n))
    return out


def scan_with_counter(x, n):
    return lax.scan(lambda t, row: (t + 1, masked_step(row, t, n)), 0, x.swapaxes(0, 1))[1]


def reverse_scan_with_countdown(x, n):
    step = lambda left, row: (left - 1, masked_step(row, 0, left))
    return lax.scan(step, n, x.swapaxes(0, 1), reverse=True)[1]


def scan_over_indices(x, n):
    return lax.scan(lambda x, t: (in_place(x, t, n), None), x, jnp.arange(T))[0]


def fill_tails(x, n):
    for i, length in enumerate(LENGTHS.tolist()):
        x = x.at[i, length:].set(-2.5)
    return x


def fill_both_ends_time_major(x, n):
    x = x.swapaxes(0, 1)
    for i, length in enumerate(LENGTHS.tolist()):
        x = x.at[length:, i].set(0).at[: i // 2, i].set(0)
    return x


def stack_rows(x, n):
    return jnp.stack([masked_row(row, length) for row, length in zip(x, n, strict=True)])


def stack_many_steps(x, n):
    x = jnp.tile(x, (1, 3, 1))  # JAX concatenates and splits more than 16 pieces in stages
    return jnp.concatenate([masked_step(x[:, t], t, 3 * n)[:, None] for t in range(3 * T)], 1)


def stack_filled_rows(x, n):
    return jnp.stack([x[i].at[length:].set(7) for i, length in enumerate(LENGTHS.tolist())])


MASKING = {
    "fori_loop over time": over_time(in_place),
    "fori_loop over batch": over_time(one_row, stop=B),
    "fori_loop of dynamic slices": over_time(dynamic_slices),
    "fori_loop over some steps": over_time(in_place, 2, 5),
    "fori_loop backwards": over_time(lambda x, t, n: in_place(x, T - 1 - t, n)),
    "fori_loop times a float mask": over_time(times_float_mask),
    "fori_loop over one feature": over_time(one_feature),
    "fori_loop with a mask from the data": over_time(mask_from_the_data),
    "fori_loop with a tiled mask": over_time(tiled_mask),
    "fori_loop into zeros": into_zeros,
    "fori_loop under a checkpoint": jax.checkpoint(over_time(in_place)),
    "scan with a counter": scan_with_counter,
    "reverse scan with a countdown": reverse_scan_with_countdown,
    "scan over indices": scan_over_indices,
    "map over rows": lambda x, n: lax.map(lambda row: masked_row(*row), (x, n)),
    "unrolled over time": unrolled(in_place),
    "unrolled with a tiled mask": unrolled(tiled_mask),
    "unrolled over batch": unrolled(one_row, range(B)),
    "unrolled backwards over some steps": unrolled(in_place, [4, 3, 2]),
    "unrolled into zeros": lambda x, n: copying(x, n, jnp.zeros_like(x)),
    "unrolled twice": unrolled(in_place, [0, 1, 2, 0, 1, 2, 3]),
    "unrolled dynamic slices": unrolled(dynamic_slices),
    "unrolled with host lengths": unrolled(lambda x, t, n: in_place(x, t, LENGTHS)),
    "unrolled times a float mask": unrolled(times_float_mask),
    "unrolled with a mask from the data": unrolled(mask_from_the_data),
    "fills of tails": fill_tails,
    "fills of both ends": fill_both_ends_time_major,
    "stack of rows": stack_rows,
    "stack of many steps": stack_many_steps,
    "stack of filled rows": stack_filled_rows,
}


def reads(offset):
    return lambda x, t, n: x.at[:, t].set(masked_step(x[:, t + offset], t, n))


def reads_a_fixed_slice(x, t, n):
    return x.at[:, t].set(masked_step(x[:, 1], t, n))


def reads_across(x, t, n):
    return x.at[:3, t].set(masked_step(x[t, :3], t, n[:3]))


def reads_everything(x, t, n):
    return x.at[:, t].set(jnp.where((x > 0).any(1), x[:, t], 0))


def holds_last_valid(x, n):
    step = lambda held, t: (jnp.where((t < n)[:, None], x[:, t], held),) * 2
    return lax.scan(step, x[:, 0], jnp.arange(T))[1]


def stack_of_held(x, n):
    held = [x[:, 0]]
    for t in range(1, T):
        held.append(jnp.where((t < n)[:, None], x[:, t], held[-1]))
    return jnp.stack(held[1:])


def projects(x, t, n):
    return x.at[:, t].set(masked_step(x[:, t] @ jnp.ones((F, F), x.dtype), t, n))


def compares_all_pairs(x, i, n):
    row = x[i].ravel()
    return x.at[i].set(jnp.where((row[:, None] < row).any(0), row, 0).reshape(T, F))


def blends(x, t, n):
    return x.at[:, t].set(masked_step(x[:, t] * 0.3 + 0.1, t, n))


# Each with the code of the reason that the pass gives.
NEAR_MISSES = {
    "loop reads the previous slice": (over_time(reads(-1), 1), "steps-depend"),
    "loop reads the next slice": (over_time(reads(1), 0, T - 1), "steps-depend"),
    "loop reads a fixed slice": (over_time(reads_a_fixed_slice), "steps-depend"),
    "loop reads along another axis": (over_time(reads_across, stop=3), "steps-depend"),
    "loop reads everything": (over_time(reads_everything), "steps-depend"),
    "loop holds the last valid step": (holds_last_valid, "steps-depend"),
    "loop runs past the end": (over_time(dynamic_slices, 0, T + 2), "unknown-index"),
    "loop repeats a slice": (
        over_time(lambda x, t, n: in_place(x, jnp.minimum(t, 3), n)),
        "irregular-slices",
    ),
    "loop has run-time indices": (
        over_time(lambda x, t, n: in_place(x, t + n[0], n), 0, 3),
        "unknown-index",
    ),
    "loop has a run-time bound": (
        lambda x, n: lax.fori_loop(0, n[0], lambda t, x: in_place(x, t, n), x),
        "unknown-length",
    ),
    "loop multiplies matrices": (over_time(projects), "not-masking"),
    "loop has large temporaries": (over_time(compares_all_pairs, stop=B), "no-room"),
    "loop could use a fused multiply-add": (over_time(blends), "rounding"),
    "loop accumulates products": (
        over_time(lambda x, t, n: x.at[:, t].add(0.3 * masked_step(x[:, t], t, n))),
        "rounding",
    ),
    "unrolled reads the previous slice": (unrolled(reads(-1), range(1, T)), "steps-depend"),
    "unrolled reads the next slice": (unrolled(reads(1), range(T - 1)), "steps-depend"),
    "unrolled multiplies matrices": (unrolled(projects), "steps-differ"),
    "stack holds the last valid step": (stack_of_held, "steps-differ"),
}
