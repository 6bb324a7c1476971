"""Makes a CPU run generated kernels, where it would run the plain loop in their place.

Each source is compiled by NVRTC, to see that it can be, and by a C++ compiler, to be run.
"""

import contextlib
import ctypes
import functools
import math
import mmap
import pathlib
import shutil
import subprocess
import tempfile
import threading

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from jaxopt_fuse._ir.stand_in import lower_plain
from jaxopt_fuse._kernels import launch
from jaxopt_fuse._kernels.cuda import nvrtc
from jaxopt_fuse._kernels.kernel import NAME

COMPILER = shutil.which("g++")
_OPTIONS = """-std=c++17 -shared -fPIC -w -fno-strict-aliasing -fno-gnu-unique
    -fsanitize=bounds,signed-integer-overflow,shift -fsanitize-undefined-trap-on-error"""
_lock = threading.Lock()


class TooManyThreads(Exception):
    """The host runs them one after another, which would take minutes."""


@contextlib.contextmanager
def kernels_on_the_host(most_threads=math.inf):
    def rule(context, *operands, kernel, avals, **_):
        if kernel.blocks * kernel.block_size > most_threads:
            raise TooManyThreads
        run = functools.partial(call, kernel, avals)
        return mlir.lower_fun(run, multiple_results=True)(context, *operands)

    mlir.register_lowering(launch.loop_kernel, rule, platform="cpu")
    try:
        yield
    finally:
        mlir.register_lowering(launch.loop_kernel, lower_plain, platform="cpu")


def _is_key(array):
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def call(kernel, avals, *operands):
    function = _compile(kernel, len(operands) + len(avals))

    def run(sizes, operands):
        shapes = [jax.ShapeDtypeStruct((size,), np.uint8) for size in sizes]
        callback = functools.partial(_run, function, kernel, sizes)
        return jax.pure_callback(callback, shapes, *operands)

    # As bytes, since a callback's thread may not have 64-bit types turned on.
    return on_bytes(run, avals, operands)


def on_bytes(run, avals, operands):
    """`run` takes the size of each result and the bytes of each operand, and gives bytes."""
    operands = [_as_bytes(jax.random.key_data(x) if _is_key(x) else x) for x in operands]
    types = [jax.eval_shape(jax.random.key_data, x) if _is_key(x) else x for x in avals]
    sizes = [x.size * x.dtype.itemsize for x in types]
    arrays = map(_from_bytes, run(sizes, operands), types)
    return [
        jax.random.wrap_key_data(x) if _is_key(a) else x for x, a in zip(arrays, avals, strict=True)
    ]


def _as_bytes(array):
    return (array.astype(np.uint8) if array.dtype == bool else array).ravel().view(np.uint8)


def _from_bytes(data, like):
    return (data != 0 if like.dtype == bool else data.view(like.dtype)).reshape(like.shape)


def _run(function, kernel, sizes, *operands):
    """Twice: each buffer starts right after a page that cannot be touched, or ends before one."""
    runs = []
    for at_end in False, True:
        results = [np.full(size, 0xFF * at_end, np.uint8) for size in sizes]
        buffers = [_fenced(np.asarray(x), at_end) for x in (*operands, *results)]
        for source, result in kernel.aliases:
            buffers[len(operands) + result] = buffers[source]
        with _lock:
            function((ctypes.c_void_p * len(buffers))(*(x.ctypes.data for x in buffers)))
        runs.append([x.copy() for x in buffers[len(operands) :]])
    np.testing.assert_equal(*(run[: len(run) - bool(kernel.mailbox_bytes)] for run in runs))
    return runs[0]


def _fenced(data, at_end):
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, (data.size // page + 3) * page), np.uint8)
    for fence in memory[:page], memory[-page:]:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), page, 0) == 0
    inside = memory[page:-page]
    buffer = inside[-data.size :] if at_end else inside[: data.size]
    buffer[:] = data
    return buffer


@functools.cache
def _precompiled_header():
    """The folder that holds it, which goes when the process ends."""
    folder = tempfile.TemporaryDirectory()
    header, compiled = pathlib.Path(__file__).with_name("host.h"), f"{folder.name}/host.h.gch"
    subprocess.run([COMPILER, *_OPTIONS.split(), "-c", header, "-o", compiled], check=True)
    shutil.copy(header, folder.name)
    return folder


@functools.cache
def _compile(kernel, count):
    nvrtc.compile_to_ptx(kernel.source, "sm_90")
    arguments = ", ".join(f"Pointer{{pointers[{n}]}}" for n in range(count))
    main = f"""
        struct Pointer {{ void* to; template <class T> operator T*() {{ return (T*)to; }} }};
        static void** pointers;
        extern "C" void run(void** given) {{
          pointers = given;
          host::run({kernel.blocks}, {kernel.block_size}, {kernel.team}, {kernel.shared_bytes},
                    [] {{ {NAME}({arguments}); }});
        }}"""
    with tempfile.TemporaryDirectory() as folder:
        library = pathlib.Path(folder, "kernel.so")
        includes = ["-include", f"{_precompiled_header().name}/host.h", "-I", str(nvrtc.HEADERS)]
        subprocess.run(
            [COMPILER, *_OPTIONS.split(), *includes, "-o", library, "-x", "c++", "-"],
            input=kernel.source + main,
            text=True,
            check=True,
        )
        return ctypes.CDLL(str(library)).run
