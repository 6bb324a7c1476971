"""Log every step's metrics without making the training loop wait for the device."""

import collections
import numbers
import warnings
from collections.abc import Callable, Hashable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_fuse._host.arguments import require_not_deleted
from jaxopt_fuse._host.batch import Batch, Chunk, Rows, join
from jaxopt_fuse._host.syncs import unlisted
from jaxopt_fuse._host.window import Column


class MetricLog:
    """Collects metrics on the device and brings them to the host in batches.

    `float(loss)` on every step leaves the device idle while the host prepares the next call.
    `add` only queues a copy on the device. Every `every` steps, all that has been queued starts
    towards the host in one transfer, while training goes on. Leaving the `with` block, in any
    way, fetches the rest.

    Args:
        every: The number of steps in a transfer. It is lowered if they would exceed 64 MiB.
        on_flush: Called with the rows of each transfer, in the form of `history`. It runs on the
            caller's thread, inside the first `add` after the rows are ready, or in `flush`.

    Raises:
        ValueError: If `every` is not a positive integer.
        TypeError: If `on_flush` is not callable.

    Example:
        >>> with jf.MetricLog(every=2) as log:
        ...     for step in range(3):
        ...         log.add({"step": step, "train": {"loss": jnp.float32(step) / 2}})
        >>> log.history
        {'step': array([0, 1, 2]), 'train/loss': array([0. , 0.5, 1. ], dtype=float32)}
    """

    def __init__(self, every: int = 100, on_flush: Callable[[Rows], object] | None = None) -> None:
        if isinstance(every, bool) or not isinstance(every, int | np.integer) or every < 1:
            raise ValueError(f"`every` must be a positive whole number of steps, not {every!r}.")
        if on_flush is not None and not callable(on_flush):
            raise TypeError(f"`on_flush` must be a function of the new rows, not {on_flush!r}.")
        self._on_flush = on_flush
        self._signature: Hashable = None
        self._columns: list[Column] = []
        self._columns_by_signature: dict[Hashable, list[Column]] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._batch = Batch(0, int(every))
        self._in_flight: collections.deque[Batch] = collections.deque()
        self._received: list[Chunk] = []
        self._delivering = False
        self._warned_stuck = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        try:
            self.flush()
        except Exception as failure:
            if error is None:
                raise
            error.add_note(f"MetricLog's last flush failed as well: {failure!r}")

    def add(self, metrics: Any) -> None:
        """Record one step's metrics, without waiting for them to be computed.

        The values are copied, so a later call may donate them.

        Args:
            metrics: A pytree of JAX arrays, NumPy arrays and Python numbers. A name may appear on
                only some steps, but always with the same shape.

        Raises:
            ValueError: If a metric had another shape before.
            TypeError: If a value is not a number or an array, or is being traced.
        """
        leaves, structure = jax.tree.flatten(metrics)
        signature = (structure, *map(_type_of, leaves))
        if signature != self._signature:
            self._signature, self._columns = signature, self._find_columns(signature, metrics)
        if self._batch.is_full:  # an interrupt cut the previous call short
            self._send()
        try:
            self._batch.append(self._columns, leaves)
        except (RuntimeError, ValueError):
            for column, leaf in zip(self._columns, leaves, strict=True):
                require_not_deleted(leaf, f"metrics[{column.name!r}]")
            raise
        if self._in_flight:
            self._deliver(wait=False)
        if self._batch.is_full:
            self._send()

    def flush(self) -> None:
        """Fetch all steps added so far, and wait until `history` and `on_flush` have them."""
        self._send()
        self._deliver(wait=True)

    @property
    def history(self) -> Rows:
        """Each metric over the flushed steps that have it, with those as its leading axis.

        Nested names are joined with "/", and a metric with no name is called "value". Reading
        this waits for any transfer under way, but starts none.
        """
        return dict(self._everything().rows)

    @property
    def steps(self) -> Rows:
        """For each metric, the step of each row of its `history`. The first `add` is step 0."""
        return dict(self._everything().steps)

    def _everything(self) -> Chunk:
        self._deliver(wait=True)
        if len(self._received) != 1:
            self._received = [join(self._received)]
        return self._received[0]

    def _find_columns(self, signature: Hashable, metrics: Any) -> list[Column]:
        if signature not in self._columns_by_signature:
            columns = _columns_of(metrics)
            for name, shape, _ in columns:
                if self._shapes.get(name, shape) != shape:
                    raise ValueError(
                        f"Metric {name!r} had shape {self._shapes[name]} and now has shape "
                        f"{shape}. Reduce or pad it to one shape."
                    )
            self._shapes.update((column.name, column.shape) for column in columns)
            self._columns_by_signature[signature] = columns
        return self._columns_by_signature[signature]

    def _send(self) -> None:
        batch, fresh = self._batch, self._batch.following()
        if not batch.is_empty:
            batch.start_transfer()
            self._batch = fresh
            self._in_flight.append(batch)

    def _deliver(self, *, wait: bool) -> None:
        if self._delivering:  # `on_flush` is reading `history`
            return
        try:
            self._delivering = True
            while self._in_flight and (chunk := self._take_oldest(wait)) is not None:
                self._announce(chunk)
        finally:
            self._delivering = False

    def _take_oldest(self, wait: bool) -> Chunk | None:
        batch = self._in_flight[0]
        try:
            if not (wait or batch.is_ready()):
                return None
            with unlisted():
                chunk = batch.read()
        except jax.errors.JaxRuntimeError as error:
            del self._in_flight[0]
            error.add_note(
                f"MetricLog has lost steps {batch.steps[0]} to {batch.steps[-1]}, because one of "
                "them failed on the device. It still has all other steps, and takes new ones."
            )
            raise
        del self._in_flight[0]
        self._received.append(chunk)
        return chunk

    def _announce(self, chunk: Chunk) -> None:
        rows = chunk.rows
        if self._on_flush is not None:
            self._on_flush({name: values.copy() for name, values in rows.items()})
        if not self._warned_stuck and _scale_is_stuck(rows):
            self._warned_stuck = True
            warnings.warn(
                "The loss scale is stuck: a step overflowed at `min_scale`, so it was skipped and "
                "backing off cannot help. Look for a NaN or Inf in the data or the forward pass; "
                "jf.jit(debug=True) names the operation.",
                RuntimeWarning,
                stacklevel=4,
            )


def _type_of(leaf: Any) -> tuple[tuple[int, ...], Any]:
    """The shape of a metric, and its dtype if it is on a device."""
    if isinstance(leaf, jax.core.Tracer):
        raise TypeError(
            "MetricLog.add was called under a JAX transformation such as jit. Return the metrics "
            "from the compiled step, and add them in the Python loop around it."
        )
    if isinstance(leaf, jax.Array):
        return leaf.shape, leaf.dtype
    return getattr(leaf, "shape", ()), None


def _columns_of(metrics: Any) -> list[Column]:
    columns: dict[str, Column] = {}
    for path, leaf in jax.tree.leaves_with_path(metrics):
        name = jax.tree_util.keystr(path, simple=True, separator="/") or "value"
        if name in columns:
            raise ValueError(f"Two metrics would both be called {name!r}. Rename one of them.")
        _check_loggable(name, leaf)
        columns[name] = Column(name, *_type_of(leaf))
    return list(columns.values())


def _check_loggable(name: str, leaf: Any) -> None:
    if not isinstance(leaf, jax.Array):
        if not isinstance(leaf, numbers.Number | np.generic | np.ndarray):
            raise TypeError(
                f"Metric {name!r} is a {type(leaf).__name__}, not a number or array. Leave it out "
                "of metrics."
            )
    elif jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        raise TypeError(f"Metric {name!r} is a PRNG key. Log jax.random.key_data(key) instead.")
    elif leaf.dtype != bool and jax.dtypes.itemsize_bits(leaf.dtype) < 8:
        raise TypeError(f"Metric {name!r} is {leaf.dtype}. Cast it to a dtype of 8 bits or more.")


def _scale_is_stuck(rows: Rows) -> bool:
    """Whether the rows hold the fields of a `loss_scale_status`, with `stuck` set on some step."""
    prefixes = [name.removesuffix("stuck") for name in rows if name.endswith("stuck")]
    return any(rows[f"{p}stuck"].any() for p in prefixes if f"{p}total_skipped" in rows)
