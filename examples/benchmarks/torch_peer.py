"""Helpers for torch contenders. torch is optional, so it is imported only when one starts."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from examples.benchmarks.case import Runner


def on_gpu() -> bool:
    """Whether JAX, and so its peers, run on a GPU."""
    return jax.default_backend() == "gpu"


def to_torch(array: np.ndarray, dtype: Any = None) -> Any:
    """A copy on the device that JAX uses. NumPy's bfloat16 needs a `dtype`."""
    import torch

    if dtype is not None:
        array = array.astype(np.float32)
    device = "cuda" if on_gpu() else "cpu"
    return torch.tensor(np.ascontiguousarray(array), dtype=dtype, device=device)


def to_numpy(tensor: Any) -> np.ndarray:
    """A float32 copy on the host."""
    return tensor.detach().float().cpu().numpy().copy()


def torch_runner(call: Callable[[], Any], result: Any) -> Runner:
    """Time `call` as the JAX contenders are timed: many calls, then one wait."""
    import torch

    def run(calls: int) -> None:
        for _ in range(calls):
            call()
        if on_gpu():
            torch.cuda.synchronize()

    return Runner(run, result)


def as_cuda_graph(call: Callable[[], Any]) -> Callable[[], Any]:
    """Record `call` once. The result replays it and returns the same output tensors each time."""
    import torch

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):  # cuDNN allocates its handles and plans on the first calls
            call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    # JAX's threads may call CUDA meanwhile, which would spoil a capture in the global mode.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        output = call()

    def replay(keep_inputs_alive: Any = call) -> Any:
        graph.replay()
        return output

    return replay
