import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("flax")

from examples.benchmarks import cli, cudnn, data
from examples.benchmarks.workloads import attention, padding_rnn, rnn, step, sweep, update
from examples.models import scans
from examples.models.rnn import StackedRNN
from jaxopt_fuse import _ir as ir

# Unless named here, a workload is represented by its first case, with every contender.
SELECTIONS = {
    "update": ["--case", "gpt2/momentum"],
    "rnn": ["--case", "cpu/gru"],
    "scans": ["--case", "gae/vmap", "linear/batched"],
    "overhead": ["--case", "call", "4-leaves"],
}
SLOW_TO_COMPILE = {"padding_rnn", "sweep"}  # these are only traced, below


@pytest.mark.parametrize("name", sorted(set(cli.workload_names()) - SLOW_TO_COMPILE))
def test_contenders_agree_and_compile_once(name, tmp_path):
    path = tmp_path / "results.json"
    first, *_ = cli.cases_of(name, tiny=True)
    selection = SELECTIONS.get(name, ["--case", f"{name}/{first.name}"])
    assert cli.main([name, *selection, "--tiny", "--seconds", "0.001", "--json", str(path)]) == 0
    record = json.loads(path.read_text())["cases"][0]
    measured = [row for row in record["contenders"] if "skipped" not in row]
    assert len(measured) >= 2
    assert [row["late_compiles"] for row in measured] == [0] * len(measured)


@pytest.mark.parametrize(
    ("workload", "name"),
    [
        (step, "nano-gpt"),
        (step, "resnet50"),
        (attention, "haiku"),
        (attention, "window"),
        (attention, "segments"),
        (rnn, "long/optimized-lstm"),
        (rnn, "long/layer-norm-lstm"),
        (padding_rnn, "large"),
        (sweep, "vit"),
        (sweep, "densenet"),
    ],
)
def test_the_other_models_return_what_they_were_given(workload, name):
    (case,) = [case for case in workload.cases(tiny=True) if case.name == name]
    baseline = case.build()[0]
    args = jax.eval_shape(baseline.setup or (lambda *args: args), *baseline.args)
    assert baseline.fn.eval_shape(*args)[0] == args[0]


@pytest.mark.parametrize(
    ("tree", "leaves", "parameters"), [("resnet50", 161, 25_557_032), ("gpt2", 148, 124_439_808)]
)
def test_trees_have_their_published_sizes(tree, leaves, parameters):
    sizes = [leaf.size for leaf in jax.tree.leaves(update.parameter_shapes(tree, tiny=False))]
    assert (len(sizes), sum(sizes)) == (leaves, parameters)


def test_cudnn_gets_the_weights_of_the_flax_model():
    reference = pytest.importorskip("jax.experimental.rnn")
    model, inputs = StackedRNN(4), data.normal((3, 2, 4))
    variables = data.random_variables(model, inputs)
    weights = cudnn.flat_weights(cudnn.layers_of(variables["params"]))

    @jax.jit
    def both(weights, inputs):
        zeros, lengths = jnp.zeros((2, 2, 4)), jnp.full(2, 3)
        unpacked = reference.unpack_lstm_weights(weights, 4, 4, 2, False)
        outputs, _, _ = reference.lstm_ref(
            inputs.swapaxes(0, 1), zeros, zeros, *unpacked, lengths, 4, 4, 2, 0.0, False
        )
        return outputs.swapaxes(0, 1), model.apply(variables, inputs)

    np.testing.assert_allclose(*both(weights, inputs), atol=1e-6)


@pytest.mark.parametrize("name", scans.WORKLOADS)
def test_a_scan_gives_the_same_in_both_forms(name):
    workload = scans.WORKLOADS[name]
    mapped, batched = (
        jax.tree.leaves(
            jax.jit(workload.program(form=form)[0])(*workload.arguments(small=True, form=form))
        )
        for form in scans.FORMS
    )
    for x, by_vmap, by_hand in zip(workload.inputs, mapped, batched, strict=False):
        assert np.isfinite(by_vmap).all() and np.any(by_vmap)
        expected = np.moveaxis(np.asarray(by_hand), x.axes.index("B"), 0)
        np.testing.assert_allclose(by_vmap, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", scans.WORKLOADS)
def test_a_scan_traces_at_full_size_and_unrolls_as_asked(name):
    workload = scans.WORKLOADS[name]
    function, shapes = workload.program(unroll=16)
    loops = [ir.Scan.of(node) for node in ir.walk(ir.trace(function, *shapes)) if node.op == "scan"]
    expected = (workload.full["T"], 16 if workload.can_unroll else 1)
    assert [(x.length, x.unroll) for x in loops] == [expected] * (2 if workload.argnums else 1)


def test_the_associative_mamba_is_the_same_model():
    first = [x[0] for x in scans.WORKLOADS["mamba"].arguments(small=True)]
    expected = jax.jit(scans.mamba)(*first)
    np.testing.assert_allclose(jax.jit(scans.mamba_associative)(*first), expected, atol=1e-5)
