"""Learn which outputs of a loop reach the loss, when the backward pass is traced.

`custom_vjp` could tell, but would forbid forward mode. This is an identity on tangents instead.
"""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Report = Callable[[tuple[int, ...]], None]


def watch_cotangents(tangents: Sequence[Any], report: Report) -> Sequence[Any]:
    """Return `tangents`. Transposing this calls `report` with the positions that get a gradient."""
    return _watch.bind(*tangents, report=report)


def _transpose(cotangents: Sequence[Any], *tangents: Any, report: Report) -> list[Any]:
    reached = tuple(i for i, x in enumerate(cotangents) if not isinstance(x, ad.Zero))
    if reached:
        report(reached)
    pairs = zip(cotangents, tangents, strict=True)
    return [cotangent if ad.is_undefined_primal(x) else None for cotangent, x in pairs]


_watch = Primitive("watch_cotangents")
_watch.multiple_results = True
_watch.def_impl(lambda *arrays, report: arrays)
_watch.def_abstract_eval(lambda *avals, report: avals)
mlir.register_lowering(_watch, lambda _, *values, report: values)
ad.primitive_transposes[_watch] = _transpose
ad.primitive_jvps[_watch] = lambda primals, tangents, report: (
    watch_cotangents(primals, report),
    list(tangents),
)
batching.primitive_batchers[_watch] = lambda arrays, axes, report: (
    watch_cotangents(arrays, report),
    axes,
)
