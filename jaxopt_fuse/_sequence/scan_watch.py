"""Learn, as a backward pass is traced, that it has reached some value.

`custom_vjp` could tell, but would forbid forward mode. This is an identity on a tangent instead.
"""

from collections.abc import Callable
from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def when_reached(tangent: Any, report: Callable[[Any], None]) -> Any:
    """Return `tangent`. Transposing this gives `report` its cotangent, if it has one."""
    return _watch.bind(tangent, report=report)


def _transpose(cotangent: Any, _: Any, *, report: Callable[[Any], None]) -> list[Any]:
    if not isinstance(cotangent, ad.Zero):
        report(cotangent)
    return [cotangent]


_watch = Primitive("when_reached")
_watch.def_impl(lambda array, report: array)
_watch.def_abstract_eval(lambda aval, report: aval)
mlir.register_lowering(_watch, lambda _, value, report: [value])
ad.deflinear2(_watch, _transpose)
batching.defvectorized(_watch)
