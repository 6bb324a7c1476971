"""Calls a function on many tasks in worker processes, and outlives a worker that dies or hangs."""

import contextlib
import math
import multiprocessing
import pkgutil
import signal
import time
import traceback
from multiprocessing.connection import wait
from typing import Any, NamedTuple

_TASKS_PER_WORKER = 100  # a compiled program holds memory mappings, of which a process has few


class Outcome(NamedTuple):
    """What the function returned on `task`; or a `failure` in one line, and its `details`."""

    task: tuple
    result: Any = None
    failure: str = ""
    details: str = ""


def run_all(function, tasks, jobs, patience, seconds=math.inf):
    """Yields an `Outcome` for each task, in the order in which they end.

    `function` is a name like "module:function", which only the workers import. A task that takes
    more than `patience` seconds fails. After `seconds`, those not yet done are dropped.
    """
    pending, end = list(tasks)[::-1], time.monotonic() + seconds
    workers = [_Worker(function) for _ in range(min(jobs, len(pending)))]
    try:
        while workers and time.monotonic() < end:
            timeout = min(end, *(worker.due for worker in workers)) - time.monotonic()
            wait([worker.pipe for worker in workers], min(max(timeout, 0), 60))
            for worker in [x for x in workers if x.pipe.poll() or x.due <= time.monotonic()]:
                if (outcome := worker.collect()) is not None:
                    yield outcome
                # A fault on a GPU spoils every later call of its process.
                is_spent = outcome and (outcome.failure or worker.done == _TASKS_PER_WORKER)
                if pending and not is_spent:
                    worker.give(pending.pop(), patience)
                    continue
                worker.stop()
                workers.remove(worker)
                workers += [_Worker(function)] if pending else []
    finally:
        for worker in workers:
            worker.stop()


class _Worker:
    """Its first message says that it is ready, and each later one is an outcome."""

    def __init__(self, function):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(function, theirs), daemon=True)
        self.process.start()
        theirs.close()
        self.task, self.due, self.done = None, math.inf, 0

    def give(self, task, patience):
        self.task, self.due, self.done = task, time.monotonic() + patience, self.done + 1
        with contextlib.suppress(OSError):  # `collect` will find that it has died
            self.pipe.send(task)

    def collect(self):
        if not self.pipe.poll():
            return Outcome(self.task, failure="hung, and its worker was ended")
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            self.process.join()
        if self.task is None:
            raise RuntimeError(f"A worker could not start: exit code {self.process.exitcode}.")
        return Outcome(self.task, failure=f"crashed with exit code {self.process.exitcode}")

    def stop(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()


def _serve(function, pipe):
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which ends us
    function, outcome = pkgutil.resolve_name(function), None
    while True:
        try:
            pipe.send(outcome)
            task = pipe.recv()
        except (EOFError, OSError):  # the parent is gone
            return
        try:
            outcome = Outcome(task, function(*task))
        except Exception as error:
            line = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            outcome = Outcome(task, failure=line, details=traceback.format_exc())
