"""What a compiled program launches and allocates."""

from typing import Any

import jax

from jaxopt_fuse._report.hlo import count_kernels


def footprint(compiled: jax.stages.Compiled) -> dict[str, int]:
    """Kernels, temporary bytes, and the peak: arguments, outputs and temporaries together."""
    memory: Any = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return {
        "kernels": count_kernels(compiled),
        "temp_bytes": memory.temp_size_in_bytes,
        "peak_bytes": held + memory.temp_size_in_bytes,
    }
