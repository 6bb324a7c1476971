"""Calls a kernel where a program is compiled for one NVIDIA GPU, and a plain function elsewhere."""

import dataclasses
import functools
import hashlib
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_fuse._host.warn import warn_caller
from jaxopt_fuse._ir.stand_in import Function, Opaque, StandIn
from jaxopt_fuse._ir.versions import is_for_devices
from jaxopt_fuse._kernels.cuda.nvrtc import compile_to_ptx
from jaxopt_fuse._kernels.kernel import NAME, Kernel
from jaxopt_fuse._scan.refusal import Refusal
from jaxopt_fuse._target import Target, local_card

_TARGET = "__gpu$xla.gpu.ptx"
_PROBE = Kernel(f'extern "C" __global__ void {NAME}(const int* x, int* y) {{ *y = *x + 1; }}', 1, 1)
_compilers = ThreadPoolExecutor(4, "nvrtc")
_has_warned = threading.Event()


def launch(kernel: Kernel, plain: Function, avals: Sequence[Any], *operands: Any) -> list[Any]:
    """`plain(*operands)`, whose results have the types `avals`, by `kernel` if that can be."""
    if (card := local_card()) is not None and kernel.runs_on(card):
        _compiling(kernel, card)  # beside the rest of tracing, and beside other kernels
    bind = functools.partial(loop_kernel.bind, kernel=kernel)
    if not kernel.mailbox_bytes:
        return bind(*operands, plain=Opaque(plain), avals=tuple(avals))
    mailbox = jnp.zeros(kernel.mailbox_bytes // 4, jnp.uint32)
    aliases = *kernel.aliases, (len(operands), len(avals))
    return bind(
        *operands,
        mailbox,
        kernel=dataclasses.replace(kernel, aliases=aliases),
        plain=Opaque(lambda *arrays: [*plain(*arrays[:-1]), arrays[-1]]),
        avals=(*avals, jax.typeof(mailbox)),
    )[:-1]


def is_usable() -> bool:
    """False, after one warning, if this process has a GPU on which kernels don't run."""
    if (card := local_card()) is not None and (problem := _problem(card)) is not None:
        _warn(problem)
        return False
    return True


def require_usable() -> None:
    if not is_usable():
        raise Refusal("no-compiler", "generated kernels don't run in this process")


@functools.cache
def _problem(card: Target) -> str | None:
    """A driver that refuses the PTX would say so only once the user's program is running."""
    try:
        with jax.core.eval_context():
            config = _config(_PROBE, card)
            x = jax.device_put(np.int32(1), jax.local_devices(backend="gpu")[0])
            call = jax.ffi.ffi_call(
                _TARGET, x, custom_call_api_version=2, legacy_backend_config=config
            )
            return None if int(jax.jit(call)(x)) == 2 else "a trial kernel gave a wrong result"
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def _warn(problem: str) -> None:
    if not _has_warned.is_set():
        _has_warned.set()
        warn_caller(
            f"jaxopt_fuse cannot run generated kernels ({problem}), so it unrolls loops instead, "
            "which is slower. Install NVRTC with `pip install 'jaxopt-fuse[cuda12]'` or "
            "`[cuda13]`, to match JAX, and use a driver that is no older than it. To silence this, "
            'leave "kernels" out of `passes`.'
        )


def _name(kernel: Kernel) -> str:
    """Each source gets a name of its own, so that a profile and XLA's caches tell them apart."""
    return f"{NAME}_{hashlib.sha256(kernel.source.encode()).hexdigest()[:12]}"


@functools.lru_cache(maxsize=256)
def _compiling(kernel: Kernel, card: Target) -> Future[bytes]:
    source = kernel.source.replace(f" {NAME}(", f" {_name(kernel)}(", 1)
    return _compilers.submit(compile_to_ptx, source, card.architecture or "")


def _config(kernel: Kernel, card: Target) -> str:
    name, data = _name(kernel), "\\" + _compiling(kernel, card).result().hex("\\")
    sizes = {
        "grid_x": kernel.blocks,
        "block_x": kernel.block_size,
        "shared_mem_bytes": kernel.shared_bytes,
    }
    sizes |= dict.fromkeys(("grid_y", "grid_z", "block_y", "block_z"), 1)
    fields = ", ".join(f"{key} = {size}" for key, size in sizes.items())
    return f'{{name = "{name}", kernel_type = "ptx", kernel_data = "{data}", {fields}}}'


def _lower_for_cuda(context: Any, *operands: Any, kernel: Kernel, **_: Any) -> Any:
    card = local_card() if is_for_devices(context, 1) else None
    if card is not None and kernel.runs_on(card) and is_usable():
        try:
            config = _config(kernel, card)
        except RuntimeError as error:
            _warn(str(error))
        else:
            lower = jax.ffi.ffi_lowering(
                _TARGET,
                api_version=2,
                backend_config=config,
                operand_output_aliases=dict(kernel.aliases),
            )
            return lower(context, *operands)
    return None


loop_kernel = StandIn("loop_kernel", _lower_for_cuda)
