"""The loss scaler's state, and how to find it in a larger one."""

import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import optax

from jaxopt_fuse._host.warn import is_called_by
from jaxopt_fuse._optim.transformation import inner_field
from jaxopt_fuse._packing.layout import Layout
from jaxopt_fuse._packing.packed import Packed, assemble, is_packed, plain_leaves

COUNTS = "clean_streak", "overflow_streak", "total_skipped", "skipped", "stuck"


class LossScaleState(NamedTuple):
    """The state of `loss_scaled`. Checkpoints store these names, their order and the dtypes.

    Attributes:
        scale: A float32 scalar.
        counts: An int32 scalar for each name in `COUNTS`. A streak ends with a step of the other
            kind or a change of scale; `skipped` and `stuck` are 0 or 1. They have one dtype and a
            dict of their own so that `pack` gives them one buffer, where fields would take five.
        inner_state: That of the wrapped optimizer.
    """

    scale: jax.Array
    counts: dict[str, jax.Array]
    inner_state: Any

    def __getattr__(self, name: str) -> Any:
        return inner_field(self, name)

    def __repr__(self) -> str:
        """Optax quotes a state when it finds a key twice, as it does `scale` for a plateau."""
        fields = ", ".join(f"{name}={value!r}" for name, value in self._asdict().items())
        fix = " (to leave out the loss scaler's own fields, pass state.inner_state)"
        return f"LossScaleState({fields}){fix if is_called_by('optax') else ''}"


class LossScaleStatus(NamedTuple):
    """What `loss_scale_status` returns. `MetricLog` knows it by the last two names."""

    scale: jax.Array
    skipped: jax.Array
    total_skipped: jax.Array
    stuck: jax.Array


for _kind in LossScaleState, LossScaleStatus:
    jax.export.register_namedtuple_serialization(
        _kind, serialized_name=f"jaxopt_fuse.{_kind.__name__}"
    )


def loss_scale_status(opt_state: Any) -> LossScaleStatus:
    """Read the loss scaler, without waiting for the device.

    It is free inside a compiled step. Outside, it is one small dispatch, and gives copies that
    later donation leaves alone.

    Args:
        opt_state: Any pytree, packed or plain, that holds the state of one `loss_scaled` optimizer.

    Returns:
        A named tuple of device scalars: the `scale` of the next step, whether the last step was
        `skipped`, the `total_skipped`, and whether the last step overflowed at `min_scale` and so
        is `stuck`.

    Raises:
        ValueError: If `opt_state` has no scaler, or several, or one inside `optax.MultiSteps`.

    Example:
        >>> status = jf.loss_scale_status(jf.loss_scaled(optax.adam(1e-3)).init(jnp.ones(3)))
        >>> float(status.scale), bool(status.skipped)
        (65536.0, False)
    """
    scaler = _the_only(list(_find_scalers(opt_state)))
    if scaler.packed is None:
        return _copy(scaler.fields)
    return _copy_from_packed(_only_holders(scaler.packed, scaler.fields), scaler.fields)


def scale_holders(opt_state: Any) -> list[Any]:
    """The array that holds the scale of each scaler in `opt_state`, or the `Packed` that does."""
    return [
        scaler.fields[0] if scaler.packed is None else scaler.packed
        for scaler in _find_scalers(opt_state)
    ]


class _Scaler(NamedTuple):
    path: str
    fields: tuple[Any, ...]  # of the status: arrays, or positions among `packed`'s plain leaves
    accumulated: bool  # inside MultiSteps
    packed: Packed | None = None


_scalers_by_layout: weakref.WeakKeyDictionary[Layout, list[_Scaler]] = weakref.WeakKeyDictionary()


def _find_scalers(tree: Any, prefix: str = "", accumulated: bool = False) -> Iterator[_Scaler]:
    for keys, node in jax.tree.leaves_with_path(tree, is_leaf=_is_landmark):
        if not _is_landmark(node):
            continue
        path = prefix + jax.tree_util.keystr(keys)
        if isinstance(node, LossScaleState):
            # flax nnx wraps each array of an optimizer's state in a pytree of its own.
            counts = [node.counts[name] for name in LossScaleStatus._fields[1:]]
            fields = jax.tree.leaves([node.scale, counts])
            yield _Scaler(path, tuple(fields), accumulated)
            yield from _find_scalers(node.inner_state, f"{path}.inner_state", accumulated)
        elif is_packed(node):
            for found in _scalers_in(node._layout):
                yield _Scaler(
                    path + found.path, found.fields, accumulated or found.accumulated, node
                )
        else:
            yield from _find_scalers(node.inner_opt_state, f"{path}.inner_opt_state", True)


def _is_landmark(node: Any) -> bool:
    return isinstance(node, (LossScaleState, optax.MultiStepsState, Packed))


def _scalers_in(layout: Layout) -> list[_Scaler]:
    if layout not in _scalers_by_layout:
        tree = layout.stand_in()
        positions = {id(leaf): index for index, leaf in enumerate(jax.tree.leaves(tree))}
        _scalers_by_layout[layout] = [
            scaler._replace(fields=tuple(positions[id(field)] for field in scaler.fields))
            for scaler in _find_scalers(tree)
        ]
    return _scalers_by_layout[layout]


def _the_only(scalers: Sequence[_Scaler]) -> _Scaler:
    if not scalers:
        raise ValueError(
            "`opt_state` holds no loss scaler. Build the optimizer as tx = jf.loss_scaled(tx), and "
            "pass the state from its `init` or `update`."
        )
    if len(scalers) > 1:
        paths = " and ".join(f"opt_state{scaler.path}" for scaler in scalers)
        raise ValueError(
            f"`opt_state` holds {len(scalers)} loss scalers, at {paths}, and a loss has one scale. "
            "Wrap the whole optimizer once, or pass only the state of the optimizer that you mean."
        )
    if scalers[0].accumulated:
        raise ValueError(
            f"The loss scaler at opt_state{scalers[0].path} is inside optax.MultiSteps, where one "
            "Inf would stay in the accumulated gradient for good. Swap the two: "
            "jf.loss_scaled(optax.MultiSteps(tx, ...))."
        )
    return scalers[0]


def _only_holders(packed: Packed, positions: Sequence[int]) -> Packed:
    """`packed`, with None for each array that holds none of the leaves at `positions`."""
    layout, wanted = packed._layout, set(positions)
    contents = [*(bucket.members for bucket in layout.buckets), *((i,) for i in layout.loose)]
    arrays = zip(contents, packed._arrays, strict=True)
    return assemble(layout, [None if wanted.isdisjoint(held) else x for held, x in arrays])


@jax.jit
def _copy(fields: Sequence[jax.Array]) -> LossScaleStatus:
    scale, skipped, total_skipped, stuck = fields
    return LossScaleStatus(scale, skipped != 0, total_skipped, stuck != 0)


@functools.partial(jax.jit, static_argnums=1)
def _copy_from_packed(packed: Packed, positions: tuple[int, ...]) -> LossScaleStatus:
    leaves = plain_leaves(packed, positions)
    return _copy([leaves[position] for position in positions])
