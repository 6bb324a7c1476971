"""From the named axes of a match to the four that cuDNN takes, and back."""

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from jaxopt_fuse._passes.attention.axes import FEATURES, Named, arrange
from jaxopt_fuse._passes.attention.match import Match


@dataclasses.dataclass(frozen=True)
class Layout:
    """Which of the names of a match make the batch and the heads. Grouped queries share a key."""

    batch: Sequence[Hashable]
    heads: Sequence[Hashable]
    groups: Sequence[Hashable]
    queries: Hashable
    keys: Hashable
    sizes: Mapping[Hashable, int]

    @classmethod
    def of(cls, found: Match) -> "Layout":
        query, key = found.operands["query"], found.operands["key"]
        sizes = query.sizes | key.sizes
        order = [x for x in query.sizes if x != FEATURES]
        queries = max(reversed([x for x in order if x not in key.names]), key=sizes.__getitem__)
        shared = [x for x in order if x in key.names]
        heads = [x for x in shared if order.index(x) > order.index(queries)] or shared[1:][-1:]
        learned = [x.present for role, x in found.results if isinstance(role, int)]
        if len(shared) == 1 and any(shared[0] in names for names in learned):
            heads = shared  # cuDNN learns a bias for each head, and none for each row
        groups = [x for x in order if x not in (*shared, queries)]
        return cls([x for x in shared if x not in heads], heads, groups, queries, found.keys, sizes)

    def of_shard(self, shards: Mapping[Hashable, int]) -> "Layout":
        sizes = {x: size // shards.get(x, 1) for x, size in self.sizes.items()}
        return dataclasses.replace(self, sizes=sizes)

    def size(self, names: Sequence[Hashable]) -> int:
        return math.prod(self.sizes[x] for x in names)

    def of_operand(self, array: Named) -> list[Sequence[Hashable]]:
        """The names that make each axis of a query, key or value."""
        if self.keys in array.names:
            return [self.batch, [self.keys], self.heads, [FEATURES]]
        return [self.batch, [self.queries], [*self.heads, *self.groups], [FEATURES]]

    @property
    def of_scores(self) -> list[Sequence[Hashable]]:
        return [self.batch, [*self.heads, *self.groups], [self.queries], [self.keys]]

    def merged(self, array: Any, like: Named, axes: Sequence[Sequence[Hashable]]) -> Any:
        """An axis stays of length one if `like` has none of its names."""
        kept = [[self.sizes[x] if like.present & {*names} else 1 for x in names] for names in axes]
        array = arrange(array, like.names, [x for names in axes for x in names])
        array = jnp.broadcast_to(array, [size for sizes in kept for size in sizes])
        return array.reshape(tuple(map(math.prod, kept)))

    def split(self, array: Any, like: Named) -> Any:
        names = tuple(x for names in self.of_operand(like) for x in names)
        return arrange(array.reshape([self.sizes[x] for x in names]), names, like.names)
