"""Float32 copies of half-precision parameters."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxopt_fuse._host.arguments import MismatchError
from jaxopt_fuse._optim.diagnosis import diagnosed
from jaxopt_fuse._optim.map_params import skip_gaps_in_tree_map_params
from jaxopt_fuse._optim.transformation import inner_field, require_transformation
from jaxopt_fuse._packing.api import open_tree


class MasterWeightsState(NamedTuple):
    master: optax.Params  # a float32 array for each half-precision parameter, else a MaskedNode
    inner_state: optax.OptState

    def __getattr__(self, name: str) -> Any:
        return inner_field(self, name)


jax.export.register_namedtuple_serialization(
    MasterWeightsState, serialized_name="jaxopt_fuse.MasterWeightsState"
)


def master_weights(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Run `tx` on float32 copies of the float16 and bfloat16 parameters.

    Updates too small to change a parameter add up in its copy, and the state of `tx` is float32
    too. The update that comes back is the float32 distance to the rounded copy, so apply it with
    `optax.apply_updates`, which keeps each parameter's dtype. An element that was changed in some
    other way, by clipping or by loading weights, replaces its copy.

    Args:
      tx: Any optax transformation. `update` needs `params`; extra arguments are passed on.

    >>> tx = jf.master_weights(optax.sgd(1e-4))
    >>> params = jnp.ones(1, jnp.bfloat16)
    >>> updates, state = tx.update(jnp.ones_like(params), tx.init(params), params)
    >>> updates, state.master
    (Array([0.], dtype=float32), Array([0.9999], dtype=float32))
    """
    inner = require_transformation(tx, "master_weights")

    def init(params: optax.Params) -> MasterWeightsState:
        skip_gaps_in_tree_map_params(params)
        params = open_tree(params)
        wide = jax.tree.map(_widen, params)
        return MasterWeightsState(_only_for_halves(params, wide), inner.init(wide))

    def update(
        updates: optax.Updates, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[optax.Updates, MasterWeightsState]:
        if params is None:
            raise MismatchError(
                "master_weights needs params: call tx.update(grads, state, params)."
            )
        params = open_tree(params)
        wide = jax.tree.map_with_path(_current, params, state.master)
        steps, inner_state = inner.update(
            jax.tree.map(_widen, open_tree(updates)), state.inner_state, wide, **extra_args
        )
        master = optax.apply_updates(wide, steps)
        steps = jax.tree.map(_distance, params, master, steps)
        new_state = MasterWeightsState(_only_for_halves(params, master), inner_state)
        return steps, new_state

    return diagnosed(init, update)


def _is_half(leaf: Any) -> bool:
    return getattr(leaf, "dtype", None) in (jnp.float16, jnp.bfloat16)


def _widen(leaf: Any) -> Any:
    return jnp.asarray(leaf, jnp.float32) if _is_half(leaf) else leaf


def _only_for_halves(params: Any, wide: Any) -> Any:
    return jax.tree.map(lambda p, copy: copy if _is_half(p) else optax.MaskedNode(), params, wide)


def _current(path: Any, param: Any, copy: Any) -> Any:
    """The value that `tx` is to see."""
    has_copy = not isinstance(copy, optax.MaskedNode)
    if has_copy != _is_half(param):
        raise MismatchError(
            f"params{jax.tree_util.keystr(path)} is {jnp.result_type(param)}, but master_weights "
            f"was initialised with it {'in' if has_copy else 'not in'} half precision. Apply "
            "updates with optax.apply_updates, which keeps dtypes, or initialise the state again."
        )
    if not has_copy:
        return param
    # Bits are compared because XLA may skip a rounding that is followed by a widening.
    rounded, actual = (
        lax.bitcast_convert_type(x, jnp.uint16) for x in (copy.astype(param.dtype), param)
    )
    return jnp.where((rounded == actual) | ((rounded | actual) == _SIGN_BIT), copy, _widen(param))


_SIGN_BIT = 0x8000  # 0.0 and -0.0 differ in it alone


def _distance(param: Any, copy: Any, step: Any) -> Any:
    return _widen(copy.astype(param.dtype)) - _widen(param) if _is_half(param) else step
