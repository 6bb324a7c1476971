"""A primitive that stands for a plain function, and compiles to something faster where it can.

Generated and vendors' kernels lack rules for derivatives, batching or partitioning,
and cannot be exported. So every transformation and every other platform sees only the function.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxopt_fuse._ir.derivatives import jvp_by
from jaxopt_fuse._ir.trace import is_tracing

Function = Callable[..., Sequence[Any]]


class Opaque:
    """A function as a parameter of a primitive. Its address stays out of a printed jaxpr."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.traced_once = jax.jit(lambda *operands: list(function(*operands)))

    def __call__(self, *operands: Any) -> list[Any]:
        return list(self.function(*operands))

    def __repr__(self) -> str:
        return "<function>"


class StandIn(Primitive):
    """Its parameters include `plain`, an `Opaque`, and `avals`, the types of the results.

    `lower_for_cuda` is a lowering rule that may return None, to have `plain` compiled.
    """

    multiple_results = True

    def __init__(self, name: str, lower_for_cuda: Callable[..., Any]) -> None:
        super().__init__(name)

        def lower(*args: Any, **params: Any) -> Any:
            results = lower_for_cuda(*args, **params)
            return lower_plain(*args, **params) if results is None else results

        self.def_impl(lambda *operands, plain, **_: plain(*operands))
        self.def_abstract_eval(lambda *operands, avals, **_: list(avals))
        mlir.register_lowering(self, lower_plain)
        mlir.register_lowering(self, lower, platform="cuda")
        ad.primitive_jvps[self] = _jvp
        ad.primitive_transposes[self] = _transpose
        batching.primitive_batchers[self] = _batch

    def bind(self, *operands: Any, **params: Any) -> Any:
        """The plain function goes into the jaxpr too. Only `checkify` makes any use of it."""
        if is_tracing():
            params["plain"].traced_once(*operands)
        return super().bind(*operands, **params)


def lower_plain(context: Any, *operands: Any, plain: Opaque, **_: Any) -> Any:
    return mlir.lower_fun(plain, multiple_results=True)(context, *operands)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, plain: Opaque, **_: Any) -> Any:
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
    return jvp_by(plain, primals, moving)


def _transpose(
    cotangents: Sequence[Any], *operands: Any, plain: Opaque, avals: Sequence[Any], **_: Any
) -> list[Any]:
    linear = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}

    floats = [i for i, aval in enumerate(avals) if jnp.issubdtype(aval.dtype, jnp.inexact)]

    def of_linear(given: dict[int, Any]) -> list[Any]:
        results = plain(*(given.get(i, x) for i, x in enumerate(operands)))
        return [results[i] for i in floats]

    given = [ad.instantiate_zeros(cotangents[i]) for i in floats]
    (found,) = jax.linear_transpose(of_linear, linear)(given)
    return [found.get(i) for i in range(len(operands))]


def _batch(operands: Sequence[Any], axes: Sequence[Any], *, plain: Opaque, **_: Any) -> Any:
    results = jax.vmap(plain, tuple(axes))(*operands)
    return results, [0] * len(results)
