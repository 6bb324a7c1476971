"""Train in two processes joined by jax.distributed, and check the result against one process.

    python -m examples.train_two_processes

Each process has two CPU devices and feeds its own half of every batch. The state is packed but for
one matrix, which is partitioned over all four devices. One row of one batch overflows float16, and
both processes skip that step. Halfway, training goes on from an Orbax checkpoint.

On a cluster, only the call to `jax.distributed.initialize` changes.
"""

import argparse
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding

import jaxopt_fuse as jf

PROCESSES = 2
BATCH_SIZE, FEATURES, WIDTH = 32, 8, 32
OVERFLOW_STEP = 3
TIMEOUT = 300  # seconds

History = dict[str, np.ndarray]

tx = jf.loss_scaled(optax.adam(2e-2), initial_scale=2.0**10)


def loss_fn(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
    half = jax.tree.map(lambda leaf: leaf.astype(jnp.float16), params)
    hidden = jax.nn.relu(x.astype(jnp.float16) @ half["w1"] + half["b1"])
    return jnp.mean(((hidden @ half["w2"] + half["b2"]).astype(jnp.float32) - y) ** 2)


@jf.jit
def train_step(state: Any, x: jax.Array, y: jax.Array) -> tuple[Any, dict[str, Any]]:
    params, opt_state = state
    loss, grads = jf.scaled_value_and_grad(loss_fn, opt_state)(params, x, y)
    updates, opt_state = tx.update(grads, opt_state, params)
    metrics = {"loss": loss, "scaler": jf.loss_scale_status(opt_state)}
    return (optax.apply_updates(params, updates), opt_state), metrics


def initial_state(mesh: Mesh) -> jf.Packed:
    """Placed first and packed after, so that `pack` sees which leaves are partitioned."""
    rng = np.random.default_rng(0)
    shapes = {"w1": (FEATURES, WIDTH), "b1": (WIDTH,), "w2": (WIDTH, 1), "b2": (1,)}
    params = {name: rng.normal(0, 0.2, shape).astype(np.float32) for name, shape in shapes.items()}

    def place(leaf: Any) -> jax.Array:
        spec = jax.P(None, "data") if leaf.shape == shapes["w1"] else jax.P()
        sharding = NamedSharding(mesh, spec)
        return jax.make_array_from_callback(leaf.shape, sharding, np.asarray(leaf).__getitem__)

    return jf.pack(jax.tree.map(place, (params, tx.init(params))))


def load_batch(mesh: Mesh, step: int) -> list[jax.Array]:
    x = np.random.default_rng(step).normal(size=(BATCH_SIZE, FEATURES)).astype(np.float32)
    y = x[:, :1] - np.abs(x[:, 1:2])
    if step == OVERFLOW_STEP:
        x[-1] = 1e6
    rows = NamedSharding(mesh, jax.P("data"))
    mine = (np.split(array, jax.process_count())[jax.process_index()] for array in (x, y))
    return [jax.make_array_from_process_local_data(rows, array) for array in mine]


def train(steps: int, checkpoint: Path | None = None) -> History:
    mesh = Mesh(np.array(jax.devices("cpu")), ("data",))
    state = initial_state(mesh)
    with jf.MetricLog(every=10) as log:
        for step in range(steps):
            if checkpoint is not None and step == steps // 2:
                with ocp.StandardCheckpointer() as checkpointer:
                    checkpointer.save(checkpoint, state)
                    checkpointer.wait_until_finished()
                    state = checkpointer.restore(checkpoint, initial_state(mesh))
            state, metrics = train_step(state, *load_batch(mesh, step))
            log.add(metrics)
    return log.history


def work(process: int, address: str, folder: Path, steps: int) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address,
        PROCESSES,
        process,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    history: dict[str, Any] = train(steps, folder / "checkpoint")
    np.savez(folder / f"history-{process}.npz", **history)


def launch(steps: int) -> list[History]:
    """Run the workers on this machine, and return what each of them logged."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "examples.train_two_processes", "--steps", str(steps)]
        workers = [
            subprocess.Popen(
                [*command, "--worker", str(process), address, folder], cwd=Path(__file__).parents[1]
            )
            for process in range(PROCESSES)
        ]
        try:
            for process, worker in enumerate(workers):
                if worker.wait(TIMEOUT):
                    raise SystemExit(f"Process {process} ended with status {worker.returncode}.")
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
        return [dict(np.load(Path(folder, f"history-{i}.npz"))) for i in range(PROCESSES)]


def main(argv: Sequence[str] | None = None) -> list[History]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args(argv)
    if options.steps < 1:
        parser.error(f"--steps must be at least 1; got {options.steps}")
    if options.worker:
        process, address, folder = options.worker
        work(int(process), address, Path(folder), options.steps)
        return []

    histories = [*launch(options.steps), train(options.steps)]
    for name, history in zip(("process 0", "process 1", "alone"), histories, strict=True):
        losses, skipped = history["loss"], np.flatnonzero(history["scaler/skipped"])
        print(f"{name:10} loss {losses[0]:.4f} -> {losses[-1]:.4f}   skipped steps {skipped}")
    return histories


if __name__ == "__main__":
    main()
