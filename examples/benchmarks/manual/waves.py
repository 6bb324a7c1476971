"""Runs jobs in processes of their own: many prepare at once, then each has the machine to itself.

A job is a picklable generator function. It prepares, yields `None`, and then yields its results.
Whether it raises, crashes or hangs, the others go on.
"""

import contextlib
import multiprocessing
import time
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, TypeVar

Job = Callable[[], Iterator[Any]]
Key = TypeVar("Key", bound=Hashable)

USUAL_TURN_SECONDS = 12.0


class Failure(NamedTuple):
    """Stands in for a job's next result."""

    reason: str


def run(
    jobs: Mapping[Key, Job], width: int, deadline: float, turn_seconds: float
) -> Iterator[tuple[Key, Any]]:
    """Each result or `Failure` as it comes, until `time.monotonic()` reaches `deadline`.

    Jobs start in waves of `width`. No turn begins while another job is preparing or has its turn,
    and none lasts longer than `turn_seconds`.
    """
    keys = list(jobs)
    for start in range(0, len(keys), width):
        if time.monotonic() + USUAL_TURN_SECONDS > deadline:
            return
        with contextlib.ExitStack() as stack:
            wave = {
                key: stack.enter_context(contextlib.closing(_Worker(jobs[key])))
                for key in keys[start : start + width]
            }
            yield from _wait_until_ready(wave, deadline)
            for key, worker in wave.items():
                limit = min(deadline, time.monotonic() + turn_seconds)
                yield from ((key, result) for result in worker.take_turn(limit))


def _wait_until_ready(wave: dict[Key, "_Worker"], deadline: float) -> Iterator[tuple[Key, Failure]]:
    """Drops from `wave` those that fail, or that would leave the others no time for their turns."""
    preparing = {worker.pipe: key for key, worker in wave.items()}
    while preparing:
        limit = deadline - USUAL_TURN_SECONDS * (len(wave) - len(preparing))
        for pipe in wait(list(preparing), max(0.0, limit - time.monotonic())) or list(preparing):
            key = preparing.pop(pipe)
            if isinstance(message := wave[key].receive(limit), Failure):
                wave.pop(key).close()
                yield key, message


class _Worker:
    def __init__(self, job: Job) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(job, theirs), daemon=True)
        self._process.start()
        theirs.close()

    def receive(self, limit: float) -> Any:
        try:
            if self.pipe.poll(max(0.0, limit - time.monotonic())):
                return self.pipe.recv()
        except (EOFError, OSError):
            return Failure("crashed")
        return Failure("out of time")

    def take_turn(self, limit: float) -> Iterator[Any]:
        with contextlib.suppress(OSError):  # if it has died, `receive` says so
            self.pipe.send(None)
        while (message := self.receive(limit)) is not None:
            yield message
            if isinstance(message, Failure):
                break
        self.close()

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self.pipe.close()


def _serve(job: Job, pipe: Connection) -> None:
    """Sends `None` when it is ready, and again after its last result."""
    try:
        results = job()
        pipe.send(next(results))
        pipe.recv()
        for result in results:
            pipe.send(result)
        pipe.send(None)
    except Exception as error:
        traceback.print_exc()
        pipe.send(Failure(type(error).__name__))
