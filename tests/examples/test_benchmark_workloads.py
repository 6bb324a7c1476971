import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("flax")

from examples.benchmarks import cli, cudnn, data
from examples.benchmarks.workloads import padding_rnn, rnn, step, sweep, update
from examples.models.rnn import StackedRNN

# Unless named here, a workload is represented by its first case, with every contender.
SELECTIONS = {
    "update": ["--case", "gpt2/momentum"],
    "rnn": ["--case", "cpu/gru"],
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
