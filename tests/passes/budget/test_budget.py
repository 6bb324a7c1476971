import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxopt_fuse as jf
from jaxopt_fuse._ir import Scan, walk
from tests.helpers import run_passes
from tests.sequence.scan_cells import (
    assert_close,
    least_in,
    normal,
    tanh_cell,
    temporary_bytes,
    total,
)

W, H0 = normal(0, 8, 8, scale=0.3), normal(1, 16, 8)


def budgeted(fun, *args, budget="sqrt", passes=()):
    rewritten, graph, decisions = run_passes(fun, *args, passes=passes, memory_budget=budget)
    return jax.jit(rewritten), graph, [d for d in decisions if d.pass_name == "budget"]


def check(fun, *args, loops=1, budget="sqrt"):
    """Check that `loops` loops were cut, none is left at full length, and the results agree."""
    rewritten, graph, decisions = budgeted(fun, *args, budget=budget)
    assert [decision.applied for decision in decisions] == [True] * loops
    assert max(Scan.of(node).length for node in walk(graph) if node.op == "scan") < 50
    assert_close(*jax.device_get((rewritten(*args), jax.jit(fun)(*args))))
    return decisions


def depth(graph):
    """How deeply the scans of `graph` are nested."""
    return max((1 + depth(Scan.of(n).body) for n in graph.nodes if n.op == "scan"), default=0)


def gradient(cell=tanh_cell, **options):
    def loss(w, init, xs):
        return total(lax.scan(cell(w), init, xs, **options))

    return jax.value_and_grad(loss, (0, 1, 2))


def random_like(shapes):
    return jax.tree.map(lambda leaf: normal(leaf.size, *leaf.shape, scale=0.3), shapes)


def flax_gradient(model, *shape, **options):
    xs = normal(2, *shape)
    variables = random_like(jax.eval_shape(model.init, jax.random.key(0), xs))
    loss = lambda variables, xs: total(model.apply(variables, xs, **options))
    return jax.value_and_grad(loss), variables, xs


@pytest.mark.parametrize(("steps", "options"), [(100, {}), (101, {"reverse": True, "unroll": 2})])
def test_any_length_in_either_direction(strict, steps, options):
    (decision,) = check(gradient(**options), W, H0, normal(2, steps, 16, 8))
    assert decision.code == "cut-into-blocks"
    assert "test_budget.py" in decision.source


@pytest.mark.parametrize("reverse", [False, True])
def test_the_short_block_runs_again_only_once_its_cotangent_is_there(reverse):
    _, graph, _ = budgeted(gradient(reverse=reverse), W, H0, normal(2, 101, 16, 8))
    scans = [Scan.of(node) for node in graph.nodes if node.op == "scan"]
    shortest = min(scan.length for scan in scans)
    _, again, unwound = (scan for scan in scans if scan.length == shortest)
    starts = [x for scan in (again, unwound) for x in scan.split_inputs(scan.node.inputs)[1]]
    (barrier,) = {value.node for value in starts}
    assert barrier.op == "optimization_barrier"


def test_a_gru_on_a_bidirectional_layer():
    simple = lambda: nn.RNN(nn.SimpleCell(4))
    model = nn.Sequential([nn.Bidirectional(simple(), simple()), nn.RNN(nn.GRUCell(4))])
    check(*flax_gradient(model, 16, 64, 3), loops=3)


def test_an_nnx_cell():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    shapes = nnx.eval_shape(lambda: nnx.RNN(nnx.GRUCell(3, 8, rngs=nnx.Rngs(0)), rngs=False))
    structure, params = nnx.split(shapes)
    loss = lambda params, xs: total(nnx.merge(structure, params)(xs, initial_carry=H0))
    check(jax.grad(loss), random_like(params), normal(2, 16, 64, 3))


def test_an_equinox_cell_under_vmap():
    def loss(cell, xs):
        row = lambda xs: lax.scan(lambda h, x: (cell(x, h), None), jnp.zeros(8), xs)[0]
        return total(jax.vmap(row)(xs))

    cell = random_like(eqx.filter_eval_shape(eqx.nn.GRUCell, 3, 8, key=jax.random.key(0)))
    check(jax.grad(loss), cell, normal(2, 16, 64, 3))


def test_dropout_keys_and_counters_in_the_carry_are_replayed():
    def loss(table):
        def step(carry, _):
            h, key, count = carry
            key, subkey = jax.random.split(key)
            h = jnp.tanh(h + table[count % 8]) * jax.random.bernoulli(subkey, 0.9, h.shape)
            return (h, key, count + 1), h.sum()

        return total(lax.scan(step, (H0, jax.random.key(0), 0), length=67)[1])

    check(jax.grad(loss), W)


def test_two_backward_passes_share_the_checkpoints():
    def both(w, xs):
        ys, pullback = jax.vjp(lambda w: lax.scan(tanh_cell(w), H0, xs)[1], w)
        return pullback(ys), pullback(xs)

    check(both, W, normal(2, 64, 16, 8))


def test_a_loop_inside_gradient_accumulation():
    def accumulate(w, batches):
        return lax.scan(lambda g, xs: (g + gradient()(w, H0, xs)[1][0], None), 0 * w, batches)[0]

    check(accumulate, W, normal(2, 2, 64, 16, 8))


def test_the_rewritten_gradient_can_be_differentiated():
    args = W, H0, normal(2, 53, 16, 8)
    curvature = lambda fun: jax.jit(jax.grad(lambda *args: fun(*args)[1][2].sum(), 2))(*args)
    assert_close(curvature(budgeted(gradient(), *args)[0]), curvature(gradient()))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch_gains_no_gathers(axis_type):
    mesh = Mesh(np.array(jax.devices("cpu")[:4]), ("data",), axis_types=(axis_type,))
    shardings = [NamedSharding(mesh, spec) for spec in (P(), P("data"), P(None, "data"))]
    with jax.set_mesh(mesh):
        args = jax.device_put([W, H0, normal(2, 64, 16, 8)], shardings)
        rewritten, _, (decision,) = budgeted(gradient(), *args)
        compiled = rewritten.lower(*args).compile()
        actual, expected = compiled(*args), jax.jit(gradient())(*args)
    assert decision.applied
    assert_close(*jax.device_get((actual, expected)))
    assert actual[1][2].sharding.is_equivalent_to(shardings[2], 3)
    assert "all-gather" not in compiled.as_text()


def test_a_flax_lstm_needs_under_a_third_of_its_memory_at_a_prime_length():
    fun, *args = flax_gradient(nn.RNN(nn.OptimizedLSTMCell(128)), 32, 997, 16)
    rewritten, *_ = budgeted(fun, *args, passes=("loops",))
    assert temporary_bytes(rewritten, *args) <= 0.3 * temporary_bytes(jax.jit(fun), *args)


@pytest.mark.usefixtures("on_cpu")
def test_stacked_layers_share_a_budget_in_bytes_and_nest_to_meet_it():
    def loss(w, xs):
        def layer(xs):
            step = lambda h, x: (jnp.tanh(h @ w + x[:, None]), h.mean(1))
            return lax.scan(step, jnp.zeros((256, 8)), xs)[1]

        return total(layer(layer(xs)))

    fun, args = jax.grad(loss), (W, normal(2, 216, 256))
    with pytest.raises(ValueError, match="cannot be met for these 2 scans together") as error:
        budgeted(fun, *args, budget=1000)
    least = least_in(error)
    with pytest.raises(ValueError, match=f"is {least} bytes"):
        jf.jit(fun, memory_budget=least - 1)(*args)
    rewritten, graph, decisions = budgeted(fun, *args, budget=least, passes=("loops",))
    assert [decision.code for decision in decisions] == ["cut-into-blocks"] * 2
    assert sum(depth(Scan.of(node).body) >= 2 for node in graph.nodes if node.op == "scan") >= 2
    assert temporary_bytes(rewritten, *args) <= least
    assert_close(rewritten(*args), jax.jit(fun)(*args))


def printing(w):
    def step(h, x):
        jax.debug.print("{}", h[0, 0])
        return tanh_cell(w)(h, x)

    return step


def calling_back(w):
    def step(h, x):
        return tanh_cell(w)(h, x + jax.pure_callback(np.sin, H0, lax.stop_gradient(h)))

    return step


@pytest.mark.parametrize(
    ("fun", "steps", "budget", "code"),
    [
        (gradient(printing), 64, "sqrt", "has-effects"),
        (gradient(calling_back), 64, "sqrt", "unknown-operation"),
        (gradient(), 64, 2**30, "fits-budget"),
        (gradient(), 2, "sqrt", "saves-nothing"),
        (lambda w, h, xs: lax.scan(tanh_cell(w), h, xs), 64, 1, "no-residuals"),
    ],
)
def test_it_declines_and_says_why(fun, steps, budget, code):
    _, graph, (decision,) = budgeted(fun, W, H0, normal(2, steps, 16, 8), budget=budget)
    assert not decision.applied
    assert decision.code == code
    assert {Scan.of(node).length for node in walk(graph) if node.op == "scan"} == {steps}


def test_a_loop_that_cannot_be_cut_counts_in_full_against_a_budget_in_bytes():
    with pytest.raises(ValueError, match="keeps every step, as its step has side effects"):
        budgeted(gradient(printing), W, H0, normal(2, 64, 16, 8), budget=50_000)
