"""One version of a function, compiled for one call and never run."""

import dataclasses
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jaxopt_fuse._ir import versions
from jaxopt_fuse._report import hlo
from jaxopt_fuse._report.findings import Costs
from jaxopt_fuse._step.call.signature import Arguments, Key
from jaxopt_fuse._step.call.stages import jax_stage
from jaxopt_fuse._step.jitted import Jitted


class Buffer(NamedTuple):
    """One array that is passed to the program, and its bytes on each device."""

    argument: Key
    nbytes: int
    offered: bool
    reused: bool


class Program:
    """`jitted`, compiled for `call`. The leaves of `call` may be shapes.

    Attributes:
      refs: The `jax.Ref`s that the function closes over.
    """

    def __init__(self, jitted: Jitted[..., Any], call: Arguments) -> None:
        self.jitted, self.call, self.step = jitted, call, jitted._step
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Some donated buffers")  # the report says so itself
            traced = call.apply(jitted.trace)
            self._compiled: Any = traced.lower().compile()
        constants = versions.open_jaxpr(jax_stage(traced).jaxpr)[1]
        self.refs = [x for x in constants if isinstance(x, jax.Ref)]
        text = self._compiled.as_text()
        self._kernels = list(hlo.kernels(text))
        self.buffers = list(self._buffers(hlo.reused_parameters(text)))

    @property
    def device(self) -> str:
        devices = self._compiled.runtime_executable().local_devices()
        return devices[0].device_kind + (f" x {len(devices)}" if len(devices) > 1 else "")

    @property
    def leaves(self) -> list[Any]:
        """What the call passes for each of `buffers`."""
        hidden = self.step.hide_static_leaves(self.call)
        return self.step.without_static_arguments(hidden).flatten()[0]

    @property
    def donated(self) -> set[Key]:
        return {buffer.argument for buffer in self.buffers if buffer.offered}

    @property
    def reused_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers if buffer.reused)

    @property
    def peak_bytes(self) -> int:
        memory = self._compiled.memory_analysis()
        held = memory.argument_size_in_bytes + memory.output_size_in_bytes
        return held - memory.alias_size_in_bytes + memory.temp_size_in_bytes

    def costs(self, loop_steps: int) -> Costs:
        in_loops = sum(kernel.runs for kernel in self._kernels if kernel.in_loop)
        return Costs(
            kernels=len(self._kernels),
            kernels_per_loop_step=in_loops / loop_steps if loop_steps else None,
            buffers=len(self.buffers),
            temp_bytes=self._compiled.memory_analysis().temp_size_in_bytes,
            peak_bytes=self.peak_bytes,
            collectives=sum(kernel.runs for kernel in self._kernels if kernel.is_collective),
        )

    def _buffers(self, reused: list[bool]) -> Iterator[Buffer]:
        static = self.step.static_keys(self.call)
        keys = [key for key, _ in self.call.items() if key not in static]
        infos = Arguments(*self._compiled.args_info).values()
        leaves = [
            (k, x) for k, tree in zip(keys, infos, strict=True) for x in jax.tree.leaves(tree)
        ]
        # An argument that the program doesn't read has no sharding, and is not a parameter of it.
        if self.refs:
            shardings, following = versions.parameter_shardings(jax_stage(self._compiled))
        else:
            shardings = self._compiled.in_tree.flatten_up_to(self._compiled.input_shardings)
            following = 0
        kept = sum(sharding is not None for sharding in shardings) + following
        parameters = iter(reused[len(reused) - kept :])  # tokens and constants come first
        for (key, info), sharding in zip(leaves, shardings, strict=True):
            shape = info.shape if sharding is None else sharding.shard_shape(info.shape)
            nbytes = math.prod(shape) * info.dtype.itemsize
            yield Buffer(key, nbytes, info.donated, sharding is not None and next(parameters))


def with_options(jitted: Jitted[..., Any], **changes: Any) -> Jitted[..., Any]:
    """The same function under `jit` with some of its `Options` changed."""
    step = jitted._step
    return Jitted(step.fun, dataclasses.replace(step.options, **changes))


def with_donation(jitted: Jitted[..., Any], keys: Sequence[Key] | None) -> Jitted[..., Any]:
    """The same function, donating these arguments; or automatically, for `None`."""
    step = jitted._step
    options = {**step.options.jax_options, "donate_argnums": None, "donate_argnames": None}
    donation = {} if keys is None else step.signature.donating(keys)
    return with_options(jitted, jax_options=options | donation, donate=None)
