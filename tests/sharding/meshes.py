"""Meshes of four host devices, and what the tests compare on them."""

import collections
import re

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

import jaxopt_fuse as jf
from tests.helpers import assert_within_ulps

_COLLECTIVE = re.compile(
    r"[\]})] (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
)
_CONTROL = re.compile(r" (while|conditional|call)\(")


def make_mesh(kind="Auto"):
    return Mesh(np.array(jax.devices("cpu")), ("x",), axis_types=(AxisType[kind],))


def place(mesh, array, *axes):
    return jax.device_put(array, NamedSharding(mesh, jax.P(*axes)))


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32) / 2


def collectives(compiled):
    """How often a program runs each kind of collective, if every branch is taken."""
    computations = {}
    for part in compiled.as_text().split("\n\n"):
        if header := re.match(r"\s*(ENTRY|%[\w.\-]+) ", part):
            computations[header[1]] = part

    def count(name):
        counts = collections.Counter(_COLLECTIVE.findall(computations[name]))
        for line in filter(_CONTROL.search, computations[name].splitlines()):
            trips = re.search(r'known_trip_count":{"n":"(\d+)', line)
            for inner in set(re.findall(r"%[\w.\-]+", line)) & computations.keys():
                found = count(inner)
                assert trips or not found or " while(" not in line
                counts.update(list(found.elements()) * (int(trips[1]) if trips else 1))
        return counts

    return count("ENTRY")


def assert_same_outcome(actual, expected):
    """The same values in the same places. `actual` may be packed."""
    actual = jf.unpack(actual)
    assert_within_ulps(actual, expected, 16)
    for (path, a), e in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        assert a.sharding.is_equivalent_to(e.sharding, e.ndim), jax.tree_util.keystr(path)
