"""Steps that read `array[i]`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxopt_fuse as jf
from jaxopt_fuse import _ir as ir
from tests.passes.loops.checks import check, normal, with_gradients

STEPS = 12
ARGS = normal(STEPS, 3, 5, scale=0.5), normal(STEPS, 3, 5, seed=1)


def by_scan(read, indices=np.arange(STEPS), reverse=False):  # noqa: B008
    def model(a, b):
        def step(h, i):
            h = jnp.tanh(read(a, i) * h + b[i])
            return h, h

        return lax.scan(step, b[0], jnp.asarray(indices), reverse=reverse)

    return model


def by_fori_loop(a, b):
    return lax.fori_loop(1, STEPS, lambda i, h: jnp.tanh(a[i] * h + b[i] - b[i - 1]), b[0])


def row(a, i):
    return a[i]


FORMS = {
    "in order": by_scan(row),
    "in reverse": by_scan(row, reverse=True),
    "descending": by_scan(row, np.arange(STEPS)[::-1]),
    "from the end": by_scan(lambda a, i: a[-1 - i]),
    "a part": by_scan(row, np.arange(3, 9)),
    "a part of each row": by_scan(lambda a, i: a[i, :, 1:2]),
    "another axis": lambda a, b: by_scan(lambda a, i: a[:, i])(a.swapaxes(0, 1), b),
    "a counter and its neighbour": by_fori_loop,
    "transposed in the step": by_scan(lambda a, i: a.transpose(2, 0, 1).swapaxes(1, 2)[..., i].T),
    "under vmap": lambda a, b: jax.vmap(by_scan(row), 1)(a, b),
}


def largest_carry(graph):
    scans = [ir.Scan.of(node) for node in graph.nodes if node.op == "scan"]
    return max(x.size for scan in scans for x in scan.split_inputs(scan.node.inputs)[1])


@pytest.mark.parametrize("model", FORMS.values(), ids=FORMS)
def test_the_gradient_carries_no_whole_array(model):
    result = check(with_gradients(model), *ARGS, target="cpu")
    assert "scanned-by-index" in result.codes
    assert largest_carry(result.graph) == ARGS[0][0].size


def test_a_slice_that_is_transposed_before_it_is_added():
    def model(a, b):
        def step(total, i):
            placed = jnp.zeros((5, STEPS, 3)).at[:, i].add(jnp.sin(b[i]).T)
            return total + placed.swapaxes(0, 1).swapaxes(1, 2), None

        return lax.scan(step, a, jnp.arange(STEPS))[0]

    result = check(model, *ARGS, target="cpu")
    scans = [ir.Scan.of(node) for node in result.graph.nodes if node.op == "scan"]
    assert "scanned-by-index" in result.codes
    assert not any(scan.num_carry for scan in scans)


@pytest.mark.parametrize(
    "indices",
    [np.arange(STEPS) // 2, np.arange(STEPS) * 5 % STEPS, np.arange(STEPS) + 1],
    ids=["repeated", "shuffled", "out of bounds"],
)
def test_other_indices_stay_indices(indices):
    result = check(with_gradients(by_scan(row, indices)), *ARGS, target="cpu")
    assert "scanned-by-index" not in result.codes


def test_an_index_that_is_known_only_at_run_time_stays_an_index():
    model = with_gradients(lambda a, b, order: by_scan(row, order)(a, b))
    assert "scanned-by-index" not in check(model, *ARGS, np.arange(STEPS), target="cpu").codes


def test_it_costs_what_a_scan_over_the_arrays_costs():
    def loss(a, b, by_index):
        def step(h, x):
            gate, value = (a[x], b[x]) if by_index else x
            return (gate * h + value,) * 2

        a = jnp.tanh(a)
        return jnp.sum(lax.scan(step, b[0], jnp.arange(STEPS) if by_index else (a, b))[1] ** 2)

    indexed, sliced = (
        jf.explain(jax.grad(lambda a, b, flag=flag: loss(a, b, flag), (0, 1)), *ARGS).after
        for flag in (True, False)
    )
    assert indexed.kernels_per_loop_step <= sliced.kernels_per_loop_step
    assert indexed.temp_bytes <= sliced.temp_bytes
