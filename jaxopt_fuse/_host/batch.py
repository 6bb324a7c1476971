"""Consecutive steps of a `MetricLog`, which go to the host together whatever each one logs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxopt_fuse._host.window import Column, Window

Rows = dict[str, np.ndarray]


class Chunk(NamedTuple):
    """Each metric's values, and the steps that they belong to."""

    rows: Rows
    steps: Rows


class Batch:
    """Up to `capacity` steps from number `start` on, in a window for each set of columns."""

    def __init__(self, start: int, capacity: int) -> None:
        self._next, self._stop, self._capacity = start, start + capacity, capacity
        self._start = start
        self._windows: dict[int, Window] = {}  # by the identity of their columns, which they hold
        self._latest: Window | None = None

    @property
    def is_empty(self) -> bool:
        return not any(map(len, self._windows.values()))

    @property
    def is_full(self) -> bool:
        return self._latest is not None and (self._next >= self._stop or self._latest.is_full)

    @property
    def steps(self) -> range:
        return range(self._start, self._next)

    def following(self) -> "Batch":
        return Batch(self._next, self._capacity)

    def append(self, columns: Sequence[Column], leaves: Sequence[Any]) -> None:
        if id(columns) not in self._windows:
            self._windows[id(columns)] = Window(columns, self._capacity)
        self._latest = self._windows[id(columns)]
        self._next += 1  # first, so that an interrupt can't give two rows one number
        self._latest.append(self._next - 1, leaves)

    def start_transfer(self) -> None:
        for window in self._windows.values():
            window.start_transfer()

    def is_ready(self) -> bool:
        return all(window.is_ready() for window in self._windows.values())

    def read(self) -> Chunk:
        """Wait for the transfer."""
        read = [(window.read(), window.steps) for window in self._windows.values() if len(window)]
        rows, steps = join([Chunk(rows, dict.fromkeys(rows, steps)) for rows, steps in read])
        if len(read) > 1:
            for name, order in ((name, np.argsort(steps[name])) for name in list(rows)):
                rows[name], steps[name] = rows[name][order], steps[name][order]
        return Chunk(rows, steps)


def join(chunks: Sequence[Chunk]) -> Chunk:
    """One chunk after another. A metric may be missing from some."""
    joined = Chunk({}, {})
    for name in dict.fromkeys(name for chunk in chunks for name in chunk.rows):
        having = [chunk for chunk in chunks if name in chunk.rows]
        joined.rows[name] = np.concatenate([chunk.rows[name] for chunk in having])
        joined.steps[name] = np.concatenate([chunk.steps[name] for chunk in having])
    return joined
