"""cuDNN's fused attention: when it applies, and the call."""

import jax
import jax.numpy as jnp

from jaxopt_fuse._target import LARGEST_HEAD

PLATFORM = "cuda"

_MIN_COMPUTE_CAPABILITY = 8.0


def available() -> bool:
    """Return whether this process has NVIDIA GPUs, all of them Ampere or newer."""
    try:
        devices = jax.local_devices(backend=PLATFORM)
    except RuntimeError:
        return False
    return all(float(device.compute_capability) >= _MIN_COMPUTE_CAPABILITY for device in devices)


def applies(
    query: jax.Array, key: jax.Array, value: jax.Array, is_causal: bool, *lengths: jax.Array
) -> bool:
    """Return whether cuDNN has a forward and a backward kernel for these operands."""
    steps, key_steps, head_size = query.shape[1], key.shape[1], query.shape[3]
    return (
        query.dtype in (jnp.float16, jnp.bfloat16)
        and not any(map(jax.export.is_symbolic_dim, (*query.shape, *key.shape)))
        and query.size > 0
        and head_size % 8 == 0
        and head_size <= LARGEST_HEAD
        and min(steps, key_steps) > 1
        and (steps == key_steps or not is_causal)
        and _keeps_types((query, key, value), lengths)
        and not _is_partly_manual(query)
        and available()
    )


def attention(
    operands: tuple[jax.Array, ...], lengths: tuple[jax.Array, ...], *, is_causal: bool
) -> jax.Array:
    """Attend with cuDNN. Lengths are at least 1; padded rows of any result are unspecified."""
    query, key, value = map(_with_even_steps, operands)
    output = jax.nn.dot_product_attention(
        query,
        key,
        value,
        query_seq_lengths=lengths[0],
        key_value_seq_lengths=lengths[1],
        is_causal=is_causal,
        implementation="cudnn",
    )
    return output[:, : operands[0].shape[1]]


def _with_even_steps(array: jax.Array) -> jax.Array:
    """JAX refuses to differentiate cuDNN's attention over an odd number of steps."""
    return jnp.pad(array, [(0, 0), (0, 1), (0, 0), (0, 0)]) if array.shape[1] % 2 else array


def _is_partly_manual(array: jax.Array) -> bool:
    """In a `shard_map` that leaves some axes to XLA, a partitioning rule is given no mesh."""
    mesh = jax.typeof(array).sharding.mesh
    return bool(mesh.manual_axes) and not mesh.are_all_axes_manual


def _keeps_types(operands: tuple[jax.Array, ...], lengths: tuple[jax.Array, ...]) -> bool:
    """JAX's cuDNN call drops explicit shardings, and assumes that all varies as the query does."""
    if any(jax.typeof(x).sharding.mesh.explicit_axes for x in (*operands, *lengths)):
        return False
    query, *others = (jax.typeof(x).manual_axis_type for x in operands)
    varying = (jax.typeof(x).manual_axis_type.varying for x in lengths)
    return all(other == query for other in others) and all(x <= query.varying for x in varying)
