"""Attention masks for the kernels' tests, as token ranges ("segments"); see kernels/segments.h."""

import dataclasses
import itertools
import math
import random
from typing import NamedTuple, Self

import torch
from torch import Tensor

MOST_SPANS = 3


class QuerySegment(NamedTuple):
    places: range
    first_key: int
    visible: tuple[range, ...]

    def visible_keys(self) -> Tensor:
        return torch.cat([torch.arange(span.start, span.stop) for span in self.visible])

    def key_count(self, count: int, keys: int, group_size: int) -> int:
        """Scales a key count, `count` out of `keys`, to the keys that this segment can see."""
        visible = sum(map(len, self.visible))
        return min(visible, max(math.ceil(count * visible / keys), min(count, group_size)))


@dataclasses.dataclass(frozen=True)
class Segments:
    key_lengths: tuple[int, ...]
    queries: tuple[QuerySegment, ...]

    @classmethod
    def whole(cls, queries: int, keys: int) -> Self:
        return cls((keys,), (QuerySegment(range(queries), 0, (range(keys),)),))

    @classmethod
    def random(cls, lengths: tuple[int, ...], seed: int, *, skipped: int = 0) -> Self:
        """Returns a mask in which each segment sees its own range of keys and up to two others.

        The last segment's first `skipped` queries are left out, as if another rank computed them.
        """
        draw = random.Random(seed)
        bounds = [0, *itertools.accumulate(lengths)]
        queries = []
        for own, (first, end) in enumerate(itertools.pairwise(bounds)):
            while True:
                count = draw.randint(1, min(MOST_SPANS, len(bounds) // 2))
                cuts = sorted(draw.sample(range(len(bounds)), 2 * count))
                spans = list(zip(cuts[::2], cuts[1::2], strict=True))
                if any(low <= own < high for low, high in spans):
                    break
            start = first + skipped * (end == bounds[-1])
            visible = tuple(range(bounds[low], bounds[high]) for low, high in spans)
            queries.append(QuerySegment(range(start, end), start, visible))
        return cls(lengths, tuple(queries))

    def __repr__(self) -> str:
        return "+".join(map(str, self.key_lengths))

    def arguments(self) -> dict[str, list[int]]:
        numbers = []
        for places, first_key, visible in self.queries:
            spans = [*visible, *[range(0)] * (MOST_SPANS - len(visible))]
            numbers += [places.start, places.stop, first_key]
            numbers += [bound for span in spans for bound in (span.start, span.stop)]
        return {"key_lengths": list(self.key_lengths), "query_segments": numbers}

    def groups(self, size: int) -> list[tuple[range, QuerySegment]]:
        """Returns each query group's range of positions, and its segment."""
        return [
            (segment.places[first : first + size], segment)
            for segment in self.queries
            for first in range(0, len(segment.places), size)
        ]

    def visible(self, group_size: int) -> Tensor:
        """Which keys each group may see, as bool [groups, keys]."""
        groups = self.groups(group_size)
        mask = torch.zeros(len(groups), sum(self.key_lengths), dtype=torch.bool)
        for row, (_, segment) in zip(mask, groups, strict=True):
            row[segment.visible_keys()] = True
        return mask
