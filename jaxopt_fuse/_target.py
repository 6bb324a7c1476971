"""What a plan is made for. Nothing else in the package knows one device from another.

A target guides costs and never correctness: a plan made for one runs on any other.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax


class LoopSize(NamedTuple):
    """The rows of a step's matmuls, the steps, and the elements of weights that all steps read."""

    rows: int
    length: int
    reads: int


@dataclasses.dataclass(frozen=True)
class Target:
    """A kind of device, and how XLA compiles for it. The defaults describe neither CPU nor GPU.

    Attributes:
      platform: "cpu", "gpu" or "tpu".
      architecture: Such as "sm_90", if it is a known kind of NVIDIA card.
      processors: How many thread blocks run at once, counting one on each processor.
      shared_bytes: The most shared memory that a block can have.
      largest_cluster: How many blocks can be started together, and write to one another.
      has_mma: Whether warps can multiply tiles of bfloat16, float16 and TensorFloat-32.
      flops: Operations per second of a large matmul.
      bandwidth: Bytes per second.
      memory_seconds: How long a load takes while the memory is fully busy.
      cache_bytes: Arrays up to this size are likely to be in the cache that processors share.
      kernel_seconds: The least that a kernel takes on the device.
      launch_seconds: What the host spends on each iteration of a loop.
      set_up_seconds: What it spends in each call on pointing a kernel at its buffers.
      clock: Cycles per second.
      schedulers: How many warps of a processor issue an instruction in one cycle.
      cycles_per_instruction: Of one thread, most of whose instructions need the one before.
      cycles_per_wait: For a value to pass between threads.
      launches_loops: Whether the host drives loops, so that fewer iterations and kernels pay.
      launches_kernels: Whether a kernel more costs as much as `launch_bytes` of wasted work.
      splits_sums: Whether XLA shares a sum out among processors, with a buffer for the shares.
      allocates_eagerly: Whether XLA runs each operation as soon as its operands exist.
      shares_host_memory: Whether NumPy can read its arrays where they lie.
      keeps_barriers: Whether an `optimization_barrier` stops XLA from fusing.
      has_mixed_matmul: Whether half-precision operands of any layout can give a float32 product.
      tiny_loop: Up to this size, the operations around a thinned loop cost more than it saves.
      tiny_outer_loop: The same for a loop that is in no other.
      cached_rows: Beyond this many rows, a step of a width up to a quarter of their square runs
        faster by itself, in cache, than with its matmuls taken for all steps at once.
      largest_expanded_matrix: Up to this side, elementwise operations beat a library's solver.
      least_recomputed: Fewer bytes of a step's residuals are stored faster than computed again.
    """

    platform: str
    architecture: str | None = None
    processors: int = 1
    shared_bytes: int = 48 << 10
    largest_cluster: int = 1
    has_mma: bool = False
    flops: float = 300e12
    bandwidth: float = 2.5e12
    memory_seconds: float = 1.8e-6
    cache_bytes: int = 24 << 20
    kernel_seconds: float = 2e-6
    launch_seconds: float = 0.0
    set_up_seconds: float = 0.0
    clock: float = 1.7e9
    schedulers: int = 4
    cycles_per_instruction: float = 3.0
    cycles_per_wait: float = 50.0
    launches_loops: bool = False
    launches_kernels: bool = True
    splits_sums: bool = False
    allocates_eagerly: bool = False
    shares_host_memory: bool = False
    keeps_barriers: bool = True
    has_mixed_matmul: bool = True
    tiny_loop: LoopSize = LoopSize(rows=2, length=16, reads=2**16)  # noqa: RUF009
    tiny_outer_loop: LoopSize = tiny_loop
    cached_rows: float = math.inf
    largest_expanded_matrix: int = 0
    least_recomputed: int = 0

    @property
    def launch_bytes(self) -> int:
        """The bytes that pass through memory in the time of one kernel, as a power of two."""
        return 1 << int(self.kernel_seconds * self.bandwidth).bit_length()


# Measured, thinning an RNN is level at a width of 256 for 32 rows, and of 1024 for 64.
CPU = Target(
    "cpu",
    flops=100e9,
    bandwidth=20e9,
    kernel_seconds=1e-6,
    launches_kernels=False,
    allocates_eagerly=True,
    shares_host_memory=True,
    keeps_barriers=False,
    has_mixed_matmul=False,
    cached_rows=16,
    least_recomputed=256,
)
# Measured on an H100. XLA fuses the matmuls of a single row with their neighbours, which leaves few
# kernels to save: 8 steps of one row are level until the weights are large, and 16 gain a quarter.
GPU = Target(
    "gpu",
    processors=132,
    launch_seconds=6e-6,
    set_up_seconds=4.5e-6,
    launches_loops=True,
    splits_sums=True,
    largest_expanded_matrix=8,
    tiny_outer_loop=LoopSize(rows=1, length=15, reads=2**25),
)

# What holds of every CUDA card.
LARGEST_HEAD = 128  # for which cuDNN's attention has a backward pass on every card
WARP = 32
LARGEST_BLOCK = 1024
REGISTERS = 2**16  # for a block
REGISTERS_PER_THREAD = 255

# How XLA's GPU back end cuts up work, on any card.
MATMUL_TILE = 128
PADDED_TILES = 32, 128, 256, 512  # that the summed axis of a matmul is divided by
SHORTEST_SPLIT_MATMUL = 20  # terms of the sum, for each tile of the result
COLUMNS_PER_BLOCK = 32  # of a sum over rows
LONGEST_UNSPLIT_SUM = 4096  # rows
LIBRARY_WORKSPACE = 32 << 20  # bytes for a float32 matmul, should XLA hand it to cuBLAS
MOST_STACKED = 10  # operands of a concatenation; more are copied an element at a time
# Its CPU back end reduces a wider row in a kernel of its own.
WIDEST_FUSED_ROW = 32


class _Card(NamedTuple):
    """From a data sheet: processors, dense half-precision TFLOPS, TB/s, and KiB for a block."""

    processors: int
    flops: float
    bandwidth: float
    shared: int


# A typical card of each compute capability. Only its ratios to the H100 are used.
_CARDS = {
    70: _Card(80, 125, 0.9, 96),  # V100
    75: _Card(40, 65, 0.32, 64),  # T4
    80: _Card(108, 312, 2.0, 163),  # A100
    86: _Card(72, 125, 0.6, 99),  # A10
    89: _Card(142, 362, 0.86, 99),  # L40S
    90: _Card(132, 989, 3.35, 227),  # H100
    100: _Card(148, 2250, 8.0, 227),  # B200
    120: _Card(170, 209, 1.79, 99),  # RTX 5090
}
_ARCHITECTURES = tuple(f"sm_{number}" for number in sorted({*_CARDS, 72, 87, 103, 110, 121}))


def check_target(target: Any) -> str | None:
    """Validate the `target` argument of `jit` and `rewrite`."""
    if target is None or (isinstance(target, str) and target in ("cpu", "gpu", *_ARCHITECTURES)):
        return target
    raise ValueError(
        f'target must be None for where the call runs, "cpu", "gpu" for any GPU, or a CUDA '
        f"architecture: {', '.join(_ARCHITECTURES)}. Got {target!r}."
    )


def named(name: str) -> Target:
    """The target of an architecture, or of any device of a platform as JAX names them."""
    if name.startswith("sm_"):
        return _card(int(name.removeprefix("sm_")))
    return {"cpu": CPU, "gpu": GPU, "cuda": GPU, "rocm": GPU}.get(name) or Target(name)


def locate(shardings: Iterable[Any] = (), chosen: Any = None) -> Target:
    """Where a call with these `shardings` will run, unless a device or backend was `chosen`."""
    if chosen is None:
        for sharding in shardings:
            if target := _of_sharding(sharding):
                return target
        if target := _of_mesh(jax.sharding.get_abstract_mesh()):
            return target
    place = chosen or jax.config.jax_default_device  # type: ignore[attr-defined]
    return _of_device(place if isinstance(place, jax.Device) else jax.local_devices(None, place)[0])


def local_card() -> Target | None:
    """This process's first GPU, if it has one from NVIDIA."""
    try:
        target = _of_device(jax.local_devices(backend="gpu")[0])
    except RuntimeError:
        return None
    return target if target.architecture else None


def _of_sharding(sharding: Any) -> Target | None:
    sharding = getattr(sharding, "sharding", sharding)  # of a `Format`
    if not isinstance(sharding, jax.sharding.Sharding):
        return None
    mesh = getattr(sharding, "mesh", None)
    if isinstance(mesh, jax.sharding.AbstractMesh):
        return _of_mesh(mesh)
    return next(map(_of_device, sharding.device_set), None)


def _of_mesh(mesh: jax.sharding.AbstractMesh) -> Target | None:
    """An abstract mesh names only the kind of its devices."""
    if mesh.abstract_device is None:
        return None
    kind = mesh.abstract_device.device_kind
    if (device := jax.local_devices()[0]).device_kind == kind:
        return _of_device(device)
    return named(next((x for x in ("cpu", "tpu") if kind.lower().startswith(x)), "gpu"))


@functools.cache
def _of_device(device: Any) -> Target:
    major, _, minor = str(getattr(device, "compute_capability", "")).partition(".")
    if device.platform != "gpu" or not (major + minor).isdigit():
        return named(device.platform)
    typical = _card(int(major + minor))
    processors = getattr(device, "core_count", typical.processors)
    flops = typical.flops * processors / typical.processors
    return dataclasses.replace(typical, processors=processors, flops=flops)


def _card(capability: int) -> Target:
    card = _CARDS[max((number for number in _CARDS if number <= capability), default=min(_CARDS))]
    return dataclasses.replace(
        GPU,
        architecture=f"sm_{capability}",
        processors=card.processors,
        shared_bytes=card.shared << 10,
        largest_cluster=8 if capability >= 90 else 1,
        has_mma=capability >= 80,
        flops=GPU.flops * (card.flops / _CARDS[90].flops),
        bandwidth=GPU.bandwidth * (card.bandwidth / _CARDS[90].bandwidth),
    )
