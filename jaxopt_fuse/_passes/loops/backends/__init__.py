"""The ways to run a loop. Each is a module with a function `offers`, as `offer.Backend` says."""

from jaxopt_fuse._passes.loops.backends import kernel, packed, staged, unrolled
from jaxopt_fuse._passes.loops.backends.offer import Backend

# Of two equal prices the earlier wins, and the earliest refusal gives a verdict its code.
BACKENDS: tuple[Backend, ...] = (staged, packed, unrolled, kernel)
