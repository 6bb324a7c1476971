"""Blocks that wait for one another, on a card that has other work too."""

import dataclasses
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxopt_fuse as jf
from jaxopt_fuse._kernels import launch
from jaxopt_fuse._kernels.teams.team import Team
from tests.kernels.checks import forced
from tests.passes.loops.checks import normal

pytestmark = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")


def two_directions(w, xs):
    """Neither loop waits for the other, and each fills most of the card."""
    step = lambda h, x: (jnp.tanh(x + h @ w),) * 2
    return [lax.scan(step, xs[0], xs, reverse=reverse)[1] for reverse in (False, True)]


def prepared():
    args = jax.device_put((normal(1024, 1024, scale=0.02), normal(200, 8, 1024)))
    fun = jf.jit(lambda *args: two_directions(*args))
    with forced():
        text = fun.lower(*args).as_text()
        assert text.count("xla.gpu.ptx") == 2 and "output_operand_aliases" in text
        return lambda: np.asarray(fun(*args)), args


def repeat(count):
    run, args = prepared()
    first = run()
    np.testing.assert_allclose(first, jax.jit(two_directions)(*args), atol=2e-3)
    with ThreadPoolExecutor(2) as threads:
        for result in threads.map(lambda _: run(), range(count)):
            np.testing.assert_array_equal(result, first)


def lose_a_block():
    launching = Team.launching

    def short(*args):
        kernel = launching(*args)
        return dataclasses.replace(kernel, blocks=kernel.blocks - 1)

    Team.launching = short
    compile_to_ptx = launch.compile_to_ptx
    impatient = lambda source, card: compile_to_ptx(f"#define PATIENCE 1e8\n{source}", card)
    launch.compile_to_ptx = impatient
    prepared()[0]()


def process(call):
    command = [sys.executable, "-c", f"from {__name__} import *; {call}"]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def test_two_kernels_from_two_threads_of_two_processes():
    others = [process("repeat(300)") for _ in range(2)]
    for other in others:
        _, errors = other.communicate(timeout=240)
        assert other.returncode == 0, errors


def test_a_wait_for_a_block_that_never_comes_ends_in_an_error():
    other = process("lose_a_block()")
    assert "CUDA_ERROR_LAUNCH_FAILED" in other.communicate(timeout=240)[1]
    assert other.returncode != 0
