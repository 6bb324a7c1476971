"""Find the lines that make the host wait for the device.

JAX's transfer guard is silent on CPU and knows nothing of waits, so for the length of a
`find_syncs` block the ways of reading an array are wrapped instead.
"""

import collections
import contextlib
import inspect
import linecache
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxopt_fuse._host.arguments import is_concrete
from jaxopt_fuse._host.warn import package_of

_ARRAY_READS = {
    "__float__": "float",
    "__int__": "int",
    "__index__": "int",
    "__bool__": "bool",
    "__complex__": "complex",
    "item": "item",
    "tolist": "tolist",
    "tobytes": "tobytes",
    "__str__": "print",
    "__repr__": "print",
    "__format__": "print",
    "__array__": "asarray",
    "__buffer__": "asarray",  # which NumPy prefers on a CPU
    "__reduce__": "pickle",
    "block_until_ready": "block_until_ready",
}
_JAX_READS = ("device_get", "block_until_ready", "effects_barrier")
# Before Python 3.12 there is no `__buffer__` to wrap. JAX reads a boolean index with the last two.
_NUMPY_READS = ("array", "asarray", "asanyarray", "nonzero", "where")
_NEVER_THE_USER = ("jax", "jaxlib", "numpy", "jaxopt_fuse")
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}


class Sync(NamedTuple):
    """One read of a device value by the host: how it was read, and where."""

    kind: str
    file: str
    line: int

    def __str__(self) -> str:
        code = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line}: {self.kind}" + (f" in `{code}`" if code else "")


class Syncs(list[Sync]):
    """Host reads in the order they were made. Prints one line for each place, busiest first."""

    def __str__(self) -> str:
        places = collections.Counter(self).most_common()
        return "\n".join(f"{count:>6} x {sync}" for sync, count in places) or "no host reads"


class _Listener(NamedTuple):
    syncs: Syncs
    package: str  # of the code that opened the block: the user's own, even if it is installed


class _ThreadState(threading.local):
    listeners: tuple[_Listener, ...] = ()


_thread = _ThreadState()


@contextlib.contextmanager
def find_syncs() -> Iterator[Syncs]:
    """List the host reads that this thread makes inside a `with` block.

    It sees `float(x)`, `int(x)`, `bool(x)`, `.item()`, `.tolist()`, printing and formatting,
    `np.asarray(x)`, boolean indexing, `jax.device_get`, `block_until_ready` and `effects_barrier`,
    however they were imported, on every backend. It does not see callbacks inside a compiled
    function. Outside the block nothing is wrapped.

    Yields:
        A list that grows by one `Sync`, with `.kind`, `.file` and `.line`, for each read.
        Printing it gives a count for each line.

    Example:
        >>> with jf.find_syncs() as syncs:
        ...     loss = float(jnp.ones(3).sum())
        >>> [sync.kind for sync in syncs]
        ['float']
    """
    opener = sys._getframe(2)  # above this generator and contextlib's __enter__
    listener = _Listener(Syncs(), package_of(opener))
    with _wrappers:
        _thread.listeners += (listener,)
        try:
            yield listener.syncs
        finally:
            _thread.listeners = tuple(x for x in _thread.listeners if x is not listener)


@contextlib.contextmanager
def unlisted() -> Iterator[None]:
    """Hide this thread's reads from `find_syncs`."""
    listeners, _thread.listeners = _thread.listeners, ()
    try:
        yield
    finally:
        _thread.listeners = listeners


class _Wrappers:
    """Keeps the reads wrapped while at least one block is open, on any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open_blocks = 0
        self._originals: list[tuple[object, str, Any]] = []

    def __enter__(self) -> None:
        with self._lock:
            if not self._open_blocks:
                self._install()
            self._open_blocks += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._open_blocks -= 1
            while self._originals and not self._open_blocks:
                setattr(*self._originals.pop())

    def _install(self) -> None:
        with jax.ensure_compile_time_eval():
            array_type = type(jax.device_put(0))
        for name, kind in _ARRAY_READS.items():
            if hasattr(array_type, name):
                self._replace(array_type, name, _listed(getattr(array_type, name), kind))
        if not hasattr(array_type, "__buffer__"):
            for name in _NUMPY_READS:
                self._replace(np, name, _listed(getattr(np, name), "asarray", _is_not_a_sequence))
        for name in _JAX_READS:
            self._divert(inspect.unwrap(getattr(jax, name)), name)

    def _divert(self, function: Any, kind: str) -> None:
        """Change the function itself, since the user may hold it under any name."""
        original = FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__
        )
        original.__kwdefaults__ = defaults = function.__kwdefaults__
        listed = {**(defaults or {}), "_listed_read": _listed(original, kind)}
        self._replace(function, "__kwdefaults__", listed)
        self._replace(function, "__code__", _diverted.__code__)

    def _replace(self, owner: object, name: str, value: Any) -> None:
        self._originals.append((owner, name, getattr(owner, name)))
        setattr(owner, name, value)


_wrappers = _Wrappers()


def _diverted(*args: Any, _listed_read: Callable[..., Any], **kwargs: Any) -> Any:
    return _listed_read(*args, **kwargs)


def _listed(
    read: Callable[..., Any], kind: str, is_leaf: Callable[[Any], bool] | None = None
) -> Callable[..., Any]:
    def listed_read(*args: Any, **kwargs: Any) -> Any:
        if not _thread.listeners:
            return read(*args, **kwargs)
        with unlisted():  # one read is often built on another
            result = read(*args, **kwargs)
        given = [*args, *kwargs.values()]
        if not given or any(map(is_concrete, jax.tree.leaves(given, is_leaf))):
            for listener in _thread.listeners:
                frame = _user_frame(sys._getframe(1), listener.package)
                listener.syncs.append(Sync(kind, frame.f_code.co_filename, frame.f_lineno))
        return result

    return listed_read


def _is_not_a_sequence(node: object) -> bool:
    return not isinstance(node, list | tuple)


def _user_frame(reader: FrameType, user_package: str) -> FrameType:
    """The innermost frame of the user's own code, so that `logging` or tqdm isn't blamed."""
    for frame, _ in traceback.walk_stack(reader):
        if package_of(frame) == user_package or not _is_library(frame):
            return frame
    return reader


def _is_library(frame: FrameType) -> bool:
    package = package_of(frame)
    if package in _NEVER_THE_USER or package in sys.stdlib_module_names:
        return True
    return not _INSTALL_FOLDERS.isdisjoint(frame.f_code.co_filename.split(os.sep))
