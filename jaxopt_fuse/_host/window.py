"""The metrics of steps that log the same names, as rows of bytes in one buffer on the device.

A metric may be donated by the very next call, so it has to be copied, and a copy is a dispatch.
This module makes that dispatch as cheap as one can be: a single kernel that writes in place,
allocates nothing and takes no value from the host.
"""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

MAX_WINDOW_BYTES = 64 * 2**20
# A row number is passed as two digits, so that few scalars need to be kept on the device.
_BASE = 128


class Column(NamedTuple):
    """The name and type of one metric. One that is already on the host has no dtype."""

    name: str
    shape: tuple[int, ...]
    dtype: Any

    @property
    def nbytes(self) -> int:
        """The room that the metric takes in a row on the device."""
        return 0 if self.dtype is None else math.prod(self.shape) * self.dtype.itemsize


class Window:
    """Room for up to `steps` rows of `columns`, filled by `append` and fetched in one transfer."""

    def __init__(self, columns: Sequence[Column], steps: int) -> None:
        self._columns = columns
        self._row_bytes = sum(column.nbytes for column in columns)
        self._capacity = max(1, min(steps, MAX_WINDOW_BYTES // max(1, self._row_bytes)))
        self._host_rows: list[tuple[int, list[np.ndarray]]] = []  # each with its step
        self._buffer: list[Any] = []  # empty until a row has values on a device

    def __len__(self) -> int:
        return len(self._host_rows)

    @property
    def is_full(self) -> bool:
        return len(self._host_rows) == self._capacity

    @property
    def steps(self) -> np.ndarray:
        return np.array([step for step, _ in self._host_rows], np.int64)

    def append(self, step: int, leaves: Sequence[Any]) -> None:
        """Queue a copy of one step's metrics, in the order of the columns."""
        on_host, on_device = [], []
        for column, leaf in zip(self._columns, leaves, strict=True):
            if column.dtype is None:
                on_host.append(np.array(leaf))
            else:
                on_device.append(leaf)
        if self._row_bytes:
            with _outside_any_mesh():
                self._write(on_device)
        self._host_rows.append((step, on_host))

    def start_transfer(self) -> None:
        for buffer in self._buffer:
            buffer.copy_to_host_async()

    def is_ready(self) -> bool:
        """Whether the device has written every row."""
        return all(buffer.is_ready() for buffer in self._buffer)

    def read(self) -> dict[str, np.ndarray]:
        """Wait for the transfer, and give each metric with steps as its leading axis."""
        steps = len(self)
        rows = np.asarray(self._buffer[0]) if self._buffer else np.empty((steps, 0), np.uint8)
        host_columns = zip(*(row for _, row in self._host_rows), strict=True)
        metrics, start = {}, 0
        for column in self._columns:
            if column.dtype is None:
                metrics[column.name] = np.stack(next(host_columns))
                continue
            data = rows[:steps, start : start + column.nbytes].flatten()
            metrics[column.name] = data.view(column.dtype).reshape(steps, *column.shape)
            start += column.nbytes
        return metrics

    def _write(self, arrays: list[jax.Array]) -> None:
        if not self._buffer:
            shape = (self._capacity, self._row_bytes)
            self._buffer.append(_allocator(shape, _local_copy(arrays[0]).sharding)())
        home = self._buffer[0].sharding
        arrays = [x if x.sharding == home else _move(x, home) for x in arrays]
        high, low = divmod(len(self._host_rows), _BASE)
        arguments = (self._buffer[0], _digit(high, home), _digit(low, home), *arrays)
        # Python raises KeyboardInterrupt between bytecodes. With `buffer = _write_row(...)` it
        # could do so after the donation and before the assignment, losing the whole window.
        # Here the call and the assignment are a single bytecode.
        self._buffer[:] = map(_write_row, *zip(arguments))


@functools.partial(jax.jit, donate_argnums=0)
def _write_row(buffer: jax.Array, high: jax.Array, low: jax.Array, *arrays: jax.Array) -> jax.Array:
    row = jnp.concatenate([_as_bytes(x) for x in arrays])
    return jax.lax.dynamic_update_index_in_dim(buffer, row, high * _BASE + low, axis=0)


def _as_bytes(x: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(x):
        x = jnp.stack([x.real, x.imag], axis=-1)
    if x.dtype == bool:
        return x.astype(jnp.uint8).ravel()
    return jax.lax.bitcast_convert_type(x, jnp.uint8).ravel()


@functools.lru_cache(maxsize=64)
def _allocator(shape: tuple[int, int], home: Sharding) -> Any:
    def metric_window() -> jax.Array:
        return jnp.zeros(shape, jnp.uint8)

    return jax.jit(metric_window, out_shardings=home)


@functools.lru_cache(maxsize=2 * _BASE)
def _digit(value: int, home: Sharding) -> jax.Array:
    return jax.device_put(np.int32(value), home)


def _outside_any_mesh() -> contextlib.AbstractContextManager[Any]:
    """Under `jax.set_mesh`, JAX refuses a computation on just one device."""
    if jax.sharding.get_abstract_mesh().empty:
        return contextlib.nullcontext()
    return jax.set_mesh(None)


def _move(x: jax.Array, home: Sharding) -> jax.Array:
    x = _local_copy(x)
    return x if x.sharding == home else jax.device_put(x, home)


def _local_copy(x: jax.Array) -> jax.Array:
    """All of `x` on one device of this process. Free, unless `x` is partitioned."""
    if not x.is_fully_replicated:
        x = _gatherer(x.sharding)(x)
    return x.addressable_data(0)


@functools.lru_cache(maxsize=64)
def _gatherer(sharding: NamedSharding) -> Any:
    def gather_metric(x: jax.Array) -> jax.Array:
        return x

    return jax.jit(gather_metric, out_shardings=NamedSharding(sharding.mesh, PartitionSpec()))
