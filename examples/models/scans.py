"""Eight loops that people write with `lax.scan`, none of them a layer with a weight matrix.

A model takes sequences with time first, then any batch axes, so the same code serves one row under
`vmap` and a whole batch by hand. `WORKLOADS` adds their sizes, inputs and gradients:

    workload = WORKLOADS["kalman"]
    function, shapes = workload.program(small=True, form="vmap", unroll=16)
    jax.jit(function)(*workload.arguments(small=True, form="vmap"))
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

FORMS = ("vmap", "batched")


def gae(errors: Array, dones: Array, *, unroll: int = 1) -> Array:
    """Generalized advantage estimates, from temporal-difference errors and the ends of episodes."""
    decay = 0.95  # the discount times lambda

    def step(later: Array, transition: tuple[Array, Array]) -> tuple[Array, Array]:
        error, done = transition
        advantage = error + decay * (1.0 - done) * later
        return advantage, advantage

    last = jnp.zeros_like(errors[0])
    return lax.scan(step, last, (errors, dones), reverse=True, unroll=unroll)[1]


def linear(gates: Array, inputs: Array, *, unroll: int = 1) -> Array:
    """Every state of the recurrence `h = gate * h + input`."""

    def step(state: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        gate, value = pair
        state = gate * state + value
        return state, state

    return lax.scan(step, jnp.zeros_like(inputs[0]), (gates, inputs), unroll=unroll)[1]


def linear_associative(gates: Array, inputs: Array) -> Array:
    """`linear` in logarithmic depth, by composing the steps as affine maps."""

    def compose(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
        (first_gate, first_value), (gate, value) = first, second
        return gate * first_gate, gate * first_value + value

    return lax.associative_scan(compose, (gates, inputs))[1]


def mamba(
    rates: Array, deltas: Array, inputs: Array, writes: Array, reads: Array, *, unroll: int = 1
) -> Array:
    """Mamba's selective scan. `rates`, `writes` and `reads` are its A, B and C."""

    def step(state: Array, token: tuple[Array, ...]) -> tuple[Array, Array]:
        delta, value, write, read = token
        kept, added = _discretize(rates, delta, value, write)
        state = kept * state + added
        return state, _read_out(state, read)

    tokens = (deltas, inputs, writes, reads)
    return lax.scan(step, jnp.zeros_like(rates), tokens, unroll=unroll)[1]


def mamba_associative(
    rates: Array, deltas: Array, inputs: Array, writes: Array, reads: Array
) -> Array:
    """`mamba` in logarithmic depth, which holds the states of all steps at once."""
    return _read_out(linear_associative(*_discretize(rates[None], deltas, inputs, writes)), reads)


def _discretize(rates: Array, delta: Array, value: Array, write: Array) -> tuple[Array, Array]:
    return jnp.exp(delta[..., None] * rates), (delta * value)[..., None] * write[..., None, :]


def _read_out(state: Array, read: Array) -> Array:
    return jnp.sum(state * read[..., None, :], axis=-1)


@jax.custom_jvp
def _fire(excess: Array) -> Array:
    return jnp.where(excess > 0, 1.0, 0.0).astype(excess.dtype)


@_fire.defjvp
def _fast_sigmoid_slope(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (excess,), (tangent,) = primals, tangents
    return _fire(excess), tangent / jnp.square(10.0 * jnp.abs(excess) + 1.0)


def spiking(currents: Array, *, unroll: int = 1) -> Array:
    """The spikes of leaky integrate-and-fire neurons, with a surrogate gradient."""
    leak, threshold = 0.875, 1.0

    def step(voltage: Array, current: Array) -> tuple[Array, Array]:
        spikes = _fire(voltage - threshold)
        return leak * voltage + current - spikes, spikes

    return lax.scan(step, jnp.zeros_like(currents[0]), currents, unroll=unroll)[1]


def ctc(logits: Array, labels: Array, *, unroll: int = 1) -> Array:
    """`optax.ctc_loss` without padding. Here the batch comes first, as optax wants it.

    The scan is inside optax, so `unroll` cannot reach it and is ignored.
    """
    logits, labels = logits.reshape(-1, *logits.shape[-2:]), jnp.atleast_2d(labels)
    return optax.ctc_loss(logits, jnp.zeros(logits.shape[:2]), labels, jnp.zeros(labels.shape))


def hmm(transitions: Array, emissions: Array, *, unroll: int = 1) -> Array:
    """A hidden Markov model's log-likelihood, by the forward algorithm on log-probabilities."""

    def step(belief: Array, emission: Array) -> tuple[Array, None]:
        return emission + jax.nn.logsumexp(belief[..., None] + transitions, axis=-2), None

    belief, _ = lax.scan(step, jnp.zeros_like(emissions[0]), emissions, unroll=unroll)
    return jax.nn.logsumexp(belief, axis=-1)


def pendulum(torques: Array, *, unroll: int = 1) -> Array:
    """The angles of a damped, driven pendulum, by the classical Runge-Kutta method."""
    dt, damping = 0.01, 0.5

    def step(state: tuple[Array, Array], torque: Array) -> tuple[tuple[Array, Array], Array]:
        def slope(angle: Array, speed: Array) -> tuple[Array, Array]:
            return speed, torque - damping * speed - jnp.sin(angle)

        def advance(rates: Any, time: float) -> Any:
            return jax.tree.map(lambda value, rate: value + time * rate, state, rates)

        k1 = slope(*state)
        k2 = slope(*advance(k1, dt / 2))
        k3 = slope(*advance(k2, dt / 2))
        k4 = slope(*advance(k3, dt))
        total = jax.tree.map(lambda a, b, c, d: a + 2 * b + 2 * c + d, k1, k2, k3, k4)
        angle, speed = advance(total, dt / 6)
        return (angle, speed), angle

    start = jnp.ones_like(torques[0]), jnp.zeros_like(torques[0])
    return lax.scan(step, start, torques, unroll=unroll)[1]


def kalman(dynamics: Array, observations: Array, *, unroll: int = 1) -> Array:
    """The innovations of a Kalman filter that observes the first few of its states."""
    states, observed = dynamics.shape[-1], observations.shape[-1]
    sensor = jnp.eye(observed, states)
    identity = jnp.broadcast_to(jnp.eye(states), dynamics.shape)
    process_noise, sensor_noise = 0.1 * identity, identity[..., :observed, :observed]

    def step(belief: tuple[Array, Array], observation: Array) -> tuple[tuple[Array, Array], Array]:
        mean, covariance = belief
        mean = _apply(dynamics, mean)
        covariance = dynamics @ covariance @ dynamics.mT + process_noise
        innovation = observation - _apply(sensor, mean)
        cross = sensor @ covariance
        spread = cross @ sensor.T + sensor_noise
        gain = jnp.linalg.solve(spread, cross).mT
        return (mean + _apply(gain, innovation), covariance - gain @ spread @ gain.mT), innovation

    prior = jnp.zeros(dynamics.shape[:-1]), identity
    return lax.scan(step, prior, observations, unroll=unroll)[1]


def _apply(matrix: Array, vector: Array) -> Array:
    return jnp.einsum("...ij,...j->...i", matrix, vector)


Draw = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]


class Input(NamedTuple):
    """An argument. Each letter of `axes` names a size: `T` is time and `B` is the batch."""

    axes: str
    draw: Draw
    dtype: Any = np.float32


@dataclasses.dataclass(frozen=True)
class Workload:
    """A model with its inputs. Every input has a batch axis, so rows share nothing.

    In the form `"vmap"` the model is mapped over arguments whose batch axis comes first. In the
    form `"batched"` it is called once, on arguments laid out as `inputs` says.

    Attributes:
        model: Takes the inputs and `unroll`.
        inputs: In the order of the model's arguments.
        full: The size of each axis in the benchmark.
        small: The same for tests.
        argnums: The inputs whose gradients are computed. With none, the model only runs forward.
        loss: Turns the model's result into the scalar that is differentiated.
        can_unroll: Whether the model's own code holds the scan.
        associative: The same model, written with `lax.associative_scan`.
    """

    model: Callable[..., Array]
    inputs: tuple[Input, ...]
    full: Mapping[str, int]
    small: Mapping[str, int]
    argnums: tuple[int, ...] = (0,)
    loss: Callable[[Array], Array] = lambda result: jnp.sum(jnp.square(result))
    can_unroll: bool = True
    associative: Callable[..., Array] | None = None

    def program(
        self, *, small: bool = False, form: str = "vmap", unroll: int = 1
    ) -> tuple[Callable[..., Any], tuple[jax.ShapeDtypeStruct, ...]]:
        """The function that is timed, and the types of its arguments. Nothing is allocated."""
        function = self.timed(functools.partial(self.model, unroll=unroll), form)
        return function, self.shapes(small=small, form=form)

    def timed(self, model: Callable[..., Array], form: str) -> Callable[..., Any]:
        """`model` on a whole batch: its gradients, or its result if there are no `argnums`."""
        whole = jax.vmap(model) if _is_mapped(form) else model
        if not self.argnums:
            return whole
        return jax.grad(lambda *args: self.loss(whole(*args)), self.argnums)

    def shapes(
        self, *, small: bool = False, form: str = "vmap"
    ) -> tuple[jax.ShapeDtypeStruct, ...]:
        """The types of `arguments`."""
        sizes = self.small if small else self.full
        layouts = [
            "B" + x.axes.replace("B", "") if _is_mapped(form) else x.axes for x in self.inputs
        ]
        return tuple(
            jax.ShapeDtypeStruct([sizes[axis] for axis in layout], x.dtype)
            for x, layout in zip(self.inputs, layouts, strict=True)
        )

    def arguments(self, *, small: bool = False, form: str = "vmap") -> tuple[np.ndarray, ...]:
        """Random inputs. Both forms get the same values, each in its own layout."""
        rng = np.random.default_rng(0)
        arrays = []
        for x, typed in zip(self.inputs, self.shapes(small=small, form="batched"), strict=True):
            array = x.draw(rng, typed.shape)
            if _is_mapped(form):
                array = np.moveaxis(array, x.axes.index("B"), 0)
            arrays.append(np.ascontiguousarray(array, x.dtype))
        return tuple(arrays)


def _is_mapped(form: str) -> bool:
    if form not in FORMS:
        raise ValueError(f"form must be one of {FORMS}, not {form!r}")
    return form == "vmap"


def _normal(scale: float = 1.0) -> Draw:
    return lambda rng, shape: scale * rng.standard_normal(shape, np.float32)


def _uniform(scale: float = 1.0) -> Draw:
    return lambda rng, shape: scale * rng.random(shape, np.float32)


def _episode_ends(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return rng.random(shape) < 1 / 50


def _log_stochastic(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    weights = rng.lognormal(size=shape)
    return np.log(weights / weights.sum(-1, keepdims=True))


_CLASSES = 32  # of which the first is CTC's blank


def _labels(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return rng.integers(1, _CLASSES, shape)


# A small T leaves a remainder when it is unrolled by 16, and no two small axes are equally long.
WORKLOADS = {
    "gae": Workload(
        gae,
        (Input("TB", _normal()), Input("TB", _episode_ends)),
        full={"T": 2048, "B": 1024},
        small={"T": 35, "B": 6},
        argnums=(),
    ),
    "linear": Workload(
        linear,
        (Input("TBC", _uniform()), Input("TBC", _normal())),
        full={"T": 4096, "B": 128, "C": 64},
        small={"T": 35, "B": 3, "C": 5},
        argnums=(0, 1),
        associative=linear_associative,
    ),
    "mamba": Workload(
        mamba,
        (
            Input("BCS", _uniform(-1.0)),
            Input("TBC", _uniform(0.1)),
            Input("TBC", _normal()),
            Input("TBS", _normal()),
            Input("TBS", _normal()),
        ),
        full={"T": 2048, "B": 256, "C": 16, "S": 16},
        small={"T": 35, "B": 3, "C": 5, "S": 4},
        argnums=(0, 1, 2, 3, 4),
        associative=mamba_associative,
    ),
    "spiking": Workload(
        spiking,
        (Input("TBC", _normal()),),
        full={"T": 500, "B": 256, "C": 256},
        small={"T": 35, "B": 3, "C": 5},
    ),
    "ctc": Workload(
        ctc,
        (Input("BTV", _normal()), Input("BL", _labels, np.int32)),
        full={"T": 500, "B": 32, "V": _CLASSES, "L": 100},
        small={"T": 35, "B": 3, "V": _CLASSES, "L": 5},
        loss=jnp.sum,
        can_unroll=False,
    ),
    "hmm": Workload(
        hmm,
        (Input("BSS", _log_stochastic), Input("TBS", _normal())),
        full={"T": 2000, "B": 64, "S": 16},
        small={"T": 35, "B": 3, "S": 4},
        argnums=(0, 1),
        loss=jnp.sum,
    ),
    "pendulum": Workload(
        pendulum,
        (Input("TB", _normal()),),
        full={"T": 2000, "B": 1024},
        small={"T": 35, "B": 6},
    ),
    "kalman": Workload(
        kalman,
        (Input("BSS", _normal(0.3)), Input("TBO", _normal())),
        full={"T": 500, "B": 256, "S": 4, "O": 2},
        small={"T": 35, "B": 3, "S": 4, "O": 2},
    ),
}
