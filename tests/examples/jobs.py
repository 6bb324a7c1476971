"""Jobs for `waves`. Their processes import this module, so it stays clear of JAX."""

import os
import threading


def noting(path, name):
    """Writes each thing that it does to a file that all jobs share."""

    def note(event):
        with open(path, "a") as file:
            file.write(f"{event} {name}\n")

    note("prepared")
    yield
    for event in "began", "ended":
        note(event)
        yield event


def failing(how, when):
    def fail():
        if how == "crash":
            os._exit(1)
        if how == "hang":
            threading.Event().wait()
        raise KeyError

    if when == "preparing":
        fail()
    yield
    yield "first"
    fail()
