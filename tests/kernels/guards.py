"""Puts bands of NaN around each buffer of a kernel on a GPU. The host's lie between fences.

A result that is read from a band or never written is NaN, and so are all after a write to a band.
"""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from jaxopt_fuse._ir.stand_in import Opaque, StandIn
from jaxopt_fuse._kernels import launch
from jaxopt_fuse._kernels.kernel import NAME
from tests.kernels import host

_BAND = 2**16  # bytes
_FILL = np.uint8(0xFF)
_banded = StandIn("banded_kernel", launch._lower_for_cuda)


def guard_all_kernels():
    """For the rest of the process."""

    def rule(context, *operands, kernel, avals, **_):
        call = functools.partial(call_guarded, kernel, avals)
        return mlir.lower_fun(call, multiple_results=True)(context, *operands)

    mlir.register_lowering(launch.loop_kernel, rule, platform="cuda")


def call_guarded(kernel, avals, *operands):
    return host.on_bytes(functools.partial(_run, kernel), avals, operands)


def _run(kernel, sizes, operands):
    """Every buffer goes in with its bands, and comes out again in its place."""
    results = [jnp.full(size, _FILL) for size in sizes]
    for source, result in kernel.aliases:
        results[result] = operands[source]
    buffers = [jnp.pad(x, _BAND, constant_values=_FILL) for x in (*operands, *results)]
    kernel, avals = _between_bands(kernel, len(buffers)), tuple(map(jax.typeof, buffers))
    if jax.default_backend() == "gpu":
        buffers = _banded.bind(*buffers, kernel=kernel, avals=avals, plain=Opaque(_not_launched))
    else:
        buffers = host.call(kernel, avals, *buffers)
    bands = jnp.stack([band for x in buffers for band in (x[:_BAND], x[-_BAND:])])
    is_intact = (bands == _FILL).all()
    return [jnp.where(is_intact, x[_BAND:-_BAND], _FILL) for x in buffers[len(operands) :]]


def _not_launched(*buffers):
    return [jnp.full_like(x, _FILL) for x in buffers]


def _between_bands(kernel, count):
    found = re.search(rf" {NAME}\((.*?)\) {{", kernel.source, re.DOTALL)
    names = re.findall(r"\* (?:__restrict__ )?(\w+)", re.sub(r"/\*.*?\*/", "", found[1]))
    moves = "".join(f"{name} = (decltype({name}))((char*){name} + {_BAND});" for name in names)
    head = f" {NAME}({found[1]}{', void*' * count}) {{{moves}"
    aliases = tuple((n, n) for n in range(count))
    source = kernel.source.replace(found[0], head)
    return dataclasses.replace(kernel, source=source, aliases=aliases, mailbox_bytes=0)
