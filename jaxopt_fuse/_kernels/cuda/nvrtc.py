"""CUDA C++ to PTX, with NVIDIA's run-time compiler. It needs no GPU."""

import importlib.resources
import re
from typing import Any

HEADERS = importlib.resources.files(__package__)


def compile_to_ptx(source: str, architecture: str) -> bytes:
    """Raises ImportError or RuntimeError if there is no NVRTC, and RuntimeError if it fails."""
    from cuda.bindings import nvrtc

    def checked(status: Any, *results: Any) -> Any:
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"NVRTC gave {status.name}")
        return results[0] if results else None

    def fetch(size: Any, get: Any) -> bytes:
        data = b"\0" * checked(*size(program))
        checked(*get(program, data))
        return data.rstrip(b"\0")

    files = [file for file in HEADERS.iterdir() if file.name.endswith(".cuh")]
    headers = len(files), [x.read_bytes() for x in files], [x.name.encode() for x in files]
    program = checked(*nvrtc.nvrtcCreateProgram(source.encode(), b"loop.cu", *headers))
    try:
        virtual = architecture.replace("sm_", "compute_")
        options = [f"--gpu-architecture={virtual}".encode(), b"--std=c++17", b"--disable-warnings"]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            raise RuntimeError(f"NVRTC gave {status.name}: {log.decode(errors='replace')}")
        return _without_relu(fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX))
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _without_relu(ptx: bytes) -> bytes:
    """Writes each integer `max(x, 0)` as a mask.

    For sm_90 the assembler fuses it with a `min` into VIMNMX.RELU, and then gets a comparison with
    the upper bound wrong. That is how a step finds the element at a clamped index.
    """
    mask = rb"{ .reg .b\1 m; shr.s\1 m, \3, 63; not.b\1 m, m; and.b\1 \2, \3, m; }"
    return re.sub(rb"max\.s(16|32)\s+(%\w+), (%\w+), 0;", mask, ptx)
