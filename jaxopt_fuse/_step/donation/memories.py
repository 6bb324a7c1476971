"""Keeps a donated buffer from becoming a result in another kind of memory, which aborts JAX."""

import collections
from collections.abc import Mapping
from typing import Any

import jax

from jaxopt_fuse._ir import Value

# A value with the sharding that places it, or None; by its position.
Placed = Mapping[int, tuple[Value, Any]]


def within_memories(donated: Mapping[int, int], inputs: Placed, outputs: Placed) -> dict[int, int]:
    """Those of the `donated` inputs, each with its successor, that are safe to donate."""
    stay = {i: o for i, o in donated.items() if memory_kind(*inputs[i]) == memory_kind(*outputs[o])}
    offered = [inputs[index] for index in sorted(stay)]
    # JAX gives each result the next offered buffer of its type, without a look at the memory.
    queues: dict[Any, collections.deque[Any]] = collections.defaultdict(collections.deque)
    for value, option in offered:
        queues[value.shape, value.dtype].append(memory_kind(value, option))
    crossed = set()
    for value, option in outputs.values():
        queue = queues[value.shape, value.dtype]
        if queue and queue.popleft() != memory_kind(value, option):
            crossed.add(value.nbytes)
    # Where it leaves the choice to XLA, any two buffers of one size may be paired.
    if any(x is None and not value.aval.sharding.mesh.empty for value, x in outputs.values()):
        sizes = {
            (value.nbytes, memory_kind(value, x)) for value, x in (*offered, *outputs.values())
        }
        counts = collections.Counter(size for size, _ in sizes)
        crossed.update(size for size, count in counts.items() if count > 1)
    return {i: o for i, o in stay.items() if inputs[i][0].nbytes not in crossed}


def memory_kind(value: Value, option: Any) -> str:
    by_type = "pinned_host" if value.aval.memory_space == jax.memory.Space.Host else "device"
    return getattr(getattr(option, "sharding", option), "memory_kind", None) or by_type
