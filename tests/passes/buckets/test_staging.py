"""Small pieces of a bucket are copied out together, so that their readers are alike."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jaxopt_fuse import _ir as ir
from tests.helpers import assert_trees_equal, run_passes
from tests.passes.loops.checks import QUICK, evaluate, normal

X = normal(3, 4)


def biases(bucket, x):
    for bias in lax.split(bucket, [4] * (bucket.size // 4)):
        x = jnp.tanh(x + bias)
    return x


def weights_of_a_loop(bucket, x):
    matrices = [piece.reshape(2, 2) for piece in lax.split(bucket, [4] * (bucket.size // 4))]

    def step(h, _):
        for matrix in matrices:
            h = jnp.tanh(h @ matrix)
        return h, None

    return lax.scan(step, x.reshape(-1, 2), length=3)[0]


def staged(fun, pieces, target):
    args = normal(4 * pieces), X
    rewritten, graph, _ = run_passes(fun, *args, passes=("buckets",), target=target)
    return rewritten, graph, args


@pytest.mark.parametrize("target", ["cpu", "gpu"])
@pytest.mark.parametrize("fun", [biases, weights_of_a_loop])
def test_each_piece_keeps_its_values_and_few_pieces_are_left_alone(fun, target):
    rewritten, graph, args = staged(fun, 16, target)
    assert str(graph) != str(ir.trace(fun, *args))
    assert_trees_equal(evaluate(rewritten, *args), evaluate(fun, *args))
    _, graph, args = staged(fun, 15, target)
    assert str(graph) == str(ir.trace(fun, *args))


@pytest.mark.parametrize("fun", [biases, weights_of_a_loop])
def test_a_gpu_cuts_all_pieces_from_one_choice_that_it_cannot_see_through(fun):
    _, graph, _ = staged(fun, 16, "gpu")
    (choice,) = graph.users(graph.inputs[0])
    assert (choice.op, choice.inputs[0].op) == ("select_n", "optimization_barrier")
    slices = graph.users(choice.outputs[0])
    (barrier,) = {user for node in slices for user in graph.users(node.outputs[0])}
    assert (barrier.op, len(barrier.inputs)) == ("optimization_barrier", 16)


def compiled_text(fun, *args):
    return jax.jit(fun).lower(*args).compile(QUICK).as_text()


@pytest.mark.usefixtures("on_cpu")
def test_a_cpu_fuses_no_slice_into_a_layer():
    def layers_that_slice(text):
        return sum(" tanh(" in part and " slice(" in part for part in text.split("\n\n"))

    rewritten, _, args = staged(biases, 16, "cpu")
    assert layers_that_slice(compiled_text(biases, *args))
    assert not layers_that_slice(compiled_text(rewritten, *args))


@pytest.mark.usefixtures("on_cpu")
def test_a_cpu_compiles_no_offset_into_the_copies_for_a_loop():
    def offsets(fun):
        return set(re.findall(r"slice=\{\[(\d+):", compiled_text(fun, *args)))

    rewritten, _, args = staged(weights_of_a_loop, 16, "cpu")
    assert len(offsets(weights_of_a_loop)) == 16
    assert not offsets(rewritten)
