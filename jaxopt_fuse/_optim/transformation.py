"""What our wrappers need from the optimizer inside them, and from its state."""

import inspect
from typing import Any

import optax


def require_transformation(tx: Any, caller: str) -> optax.GradientTransformationExtraArgs:
    """`tx`, taking any extra arguments and getting those that it has a use for.

    `optax.with_extra_args_support` goes by the class, and so drops those of `optax.MultiSteps`.
    """
    if not all(callable(getattr(tx, method, None)) for method in ("init", "update")):
        hint = " Call it first, as in optax.adam(1e-3)." if callable(tx) else ""
        raise TypeError(f"{caller} needs an optax transformation as tx; got {tx!r}.{hint}")
    if isinstance(tx, optax.GradientTransformationExtraArgs):
        return tx
    parameters = _parameters(tx.update)
    takes_any = any(x.kind is x.VAR_KEYWORD for x in parameters)
    positional = [x.name for x in parameters if x.kind is not x.KEYWORD_ONLY]
    named = {x.name for x in parameters}.difference(positional[:3])

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> Any:
        taken = {name: x for name, x in extra_args.items() if takes_any or name in named}
        return tx.update(updates, state, params, **taken)

    return optax.GradientTransformationExtraArgs(tx.init, update)


def _parameters(update: Any) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(update).parameters.values())
    except (TypeError, ValueError):
        return []


def inner_field(state: Any, name: str) -> Any:
    """A wrapper's `__getattr__`, so that optax finds a field of the wrapped optimizer's state."""
    inner = state.inner_state
    while name not in (fields := getattr(type(inner), "_fields", ())) and "inner_state" in fields:
        inner = inner.inner_state
    if name in fields:
        return getattr(inner, name)
    raise AttributeError(
        f"{type(state).__name__} has no attribute {name!r}. The state of the optimizer that it "
        "wraps is its `inner_state`."
    )
