"""What ran on the device, from a profiler trace."""

import collections
import math
import pathlib
import re
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from jaxopt_fuse._kernels.kernel import NAME

_TOP_KERNELS = 15
_GENERATED = re.compile(rf"{NAME}_[0-9a-f]{{12}}")  # XLA's own begin with `loop_` too


class Event(NamedTuple):
    """One kernel or copy."""

    start_ns: float
    duration_ns: float
    name: str


def record(action: Callable[[], Any]) -> list[Event]:
    """Profile `action`, which must wait for the device before it returns."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    options.enable_hlo_proto = False
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            action()
        path = next(pathlib.Path(folder).rglob("*.xplane.pb"))
        return sorted(_device_events(jax.profiler.ProfileData.from_file(str(path))))


def summarize(events: list[Event], calls: int) -> dict[str, Any]:
    """Busy time, launches, the costliest kernels, and the generated ones in order, per call."""
    if not events:
        raise RuntimeError("the profiler recorded no device activity")
    durations = collections.defaultdict(list)
    generated: dict[str, float] = collections.defaultdict(float)
    for event in sorted(events):
        if _GENERATED.match(event.name):
            generated[event.name] += event.duration_ns / 1e3 / calls
        # XLA numbers the fusions of one kind: loop_add_fusion_12, fusion.3.
        durations[re.sub(r"[._]\d+$", "", event.name)].append(event.duration_ns)
    costliest = sorted(durations, key=lambda name: -sum(durations[name]))[:_TOP_KERNELS]
    return {
        "device_us": _busy_ns(events) / 1e3 / calls,
        "launches": len(events) / calls,
        "generated_us": list(generated.values()),
        "top_kernels": [
            {
                "name": name,
                "us": sum(durations[name]) / 1e3 / calls,
                "count": len(durations[name]) / calls,
            }
            for name in costliest
        ],
    }


def _device_events(profile: Any) -> Iterator[Event]:
    on_cpu = jax.default_backend() == "cpu"
    for plane in profile.planes:
        for line in plane.lines:
            is_stream = plane.name.startswith("/device:") and line.name.startswith("Stream")
            if not (on_cpu or is_stream):
                continue
            for event in line.events:
                if is_stream or any(key == "hlo_op" for key, _ in event.stats):
                    yield Event(event.start_ns, event.duration_ns, event.name)


def _busy_ns(events: list[Event]) -> float:
    """The length of the union of the events' intervals: streams overlap."""
    busy, covered_until = 0.0, -math.inf
    for start, duration, _ in sorted(events):
        busy += max(0.0, start + duration - max(start, covered_until))
        covered_until = max(covered_until, start + duration)
    return busy
