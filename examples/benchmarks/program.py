"""Compiles a contender from shapes alone, and starts it on real data later."""

import time
from typing import Any

import jax

import jaxopt_fuse as jf
from examples.benchmarks.case import Contender, Runner
from examples.benchmarks.footprint import footprint

_SETTLING_CALLS = 20  # in its first calls, `jf.jit` learns what a loop does with plain state


class Program:
    """A traced contender. Tracing holds the GIL; `compile` releases it and may run in a thread."""

    def __init__(self, contender: Contender) -> None:
        self._contender = contender
        self._setup = self._unpack = None
        self._helpers = []

        shapes = jax.tree.map(_shape_of, contender.args)
        if contender.setup is not None:
            self._setup = jax.jit(contender.setup)
            self._helpers.append(self._setup.lower(*shapes))
            shapes = self._setup.eval_shape(*shapes)

        start = time.perf_counter()
        self._lowered = contender.fn.lower(*shapes)
        self._trace_seconds = time.perf_counter() - start

        output = jax.tree.map(_shape_of, self._lowered.out_info)
        if contender.result is not None and _holds_packed(output):
            self._unpack = jax.jit(jf.unpack)
            self._helpers.append(self._unpack.lower(output))

    def compile(self) -> dict[str, Any]:
        """Fill JAX's cache, so that `start` compiles nothing, and describe the executable."""
        start = time.perf_counter()
        compiled = self._lowered.compile()
        compile_seconds = time.perf_counter() - start
        for helper in self._helpers:
            helper.compile()
        return {"trace_s": self._trace_seconds, "compile_s": compile_seconds, **footprint(compiled)}

    def start(self, check_calls: int) -> Runner:
        """Put the arguments on the device and make the calls whose results are compared."""
        contender = self._contender
        args = list(jax.device_put(contender.args, may_alias=False))
        if self._setup is not None:
            args[:] = self._setup(*args)
        output = _call_repeatedly(contender, args, check_calls)

        def run(calls: int) -> None:
            if contender.loop is None:
                jax.block_until_ready(_call_repeatedly(contender, args, calls))
            else:
                args[:] = contender.loop(contender.fn, args, calls)
                jax.block_until_ready(args)

        result = self._result(output)
        del output  # `jf.jit` copies a state that is kept
        if contender.carry and contender.loop is None:
            run(_SETTLING_CALLS)
        return Runner(run, result)

    def _result(self, output: Any) -> Any:
        if self._contender.result is None:
            return None
        if self._unpack is not None:
            output = self._unpack(output)
        # On CPU `device_get` gives views, and a live view stops its buffer from being donated.
        result = self._contender.result(jax.device_get(output))
        return jax.tree.map(lambda leaf: leaf.copy(), result)


def _call_repeatedly(contender: Contender, args: list[Any], calls: int) -> Any:
    """The last output. Only `args` holds the state, since `jf.jit` copies one that is kept."""
    fn, carry = contender.fn, contender.carry
    for _ in range(calls):
        output = fn(*args)
        if carry:
            args[:carry], output = output[:carry], output[carry:]
    return (*args[:carry], *output) if carry else output


def _shape_of(leaf: Any) -> jax.ShapeDtypeStruct:
    aval = leaf if hasattr(leaf, "weak_type") else jax.typeof(leaf)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def _holds_packed(tree: Any) -> bool:
    def is_packed(node: Any) -> bool:
        return isinstance(node, jf.Packed)

    return any(map(is_packed, jax.tree.leaves(tree, is_leaf=is_packed)))
