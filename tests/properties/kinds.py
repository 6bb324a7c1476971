"""Checks one generated program of any kind, on JAX's default device."""

import contextlib
import dataclasses
import os
from unittest import mock

import jax

from jaxopt_fuse._ir import verify_rewrite
from jaxopt_fuse._passes import pipeline
from tests.kernels import bodies
from tests.kernels.checks import forced
from tests.kernels.host import TooManyThreads, kernels_on_the_host
from tests.passes.attention import checks as attention_checks
from tests.passes.attention.forcing import fused_at_any_size
from tests.properties import attention, programs, totals
from tests.properties.check import check, watching_passes


class NoProgram(Exception):
    """Plain JAX cannot trace it either."""


def _check_program(program):
    try:
        check(program, jax.default_backend())
    except Exception:
        try:
            jax.jit(program.outside(program.fun)).lower(*program.args)
        except Exception as error:
            raise NoProgram from error
        raise


def _step(seed):
    _check_program(programs.generate(seed))


def _card(seed):
    """The same programs planned for an H100, where each loop that can be a kernel is one."""
    with forced(is_by_rows=seed // 6 % 2 == 0):
        _check_program(dataclasses.replace(programs.generate(seed), target="sm_90"))


def _total(seed):
    totals.generate(seed).check()


def _attention(seed):
    fun, args = attention.generate(seed)
    with fused_at_any_size():
        attention_checks.assert_as_accurate(attention_checks.planned(fun, *args).fun, fun, args)


KINDS = {
    "step": _step,
    "card": _card,
    "kernel": bodies.check_seed,
    "total": _total,
    "attention": _attention,
}


def run(kind, seed):
    """Raises if the program disagrees. Returns what acted on it, and the CPU seconds it took."""
    start = _cpu_seconds()
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.default_matmul_precision("highest"))
        if jax.default_backend() != "gpu":
            stack.enter_context(kernels_on_the_host(most_threads=2**14))
        fired = stack.enter_context(watching_passes())
        stack.enter_context(mock.patch.object(pipeline, "_verify", verify_rewrite))
        try:
            KINDS[kind](seed)
        except NoProgram:
            fired = {"skipped, since JAX cannot trace it"}
        except TooManyThreads:
            fired = {"skipped, since its kernel is too large for the host"}
    return fired, _cpu_seconds() - start


def _cpu_seconds():
    """With those of the C++ compiler."""
    return sum(os.times()[:4])
