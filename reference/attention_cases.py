"""Random sparse attention problems, and their answers straight from the definition.

The kernels first put the tokens in an order, and a token's *place* is its index in that order. The
order moves a token only within its *cell*, a block of CELL consecutive tokens. Queries at
consecutive places form a *group*, and all the queries of a group attend to the same selected keys.
Every query also attends to the *global keys*, such as a caption's, which are not selected from.

The *tail* approximates the keys that a group did not select. Each *run* of RUN consecutive keys in
the order adds one pseudo-key, which has the run's mean key and mean value, and is weighted by the
number of the run's unselected keys. Three *gains* correct the tail: the *lift* and the *power*
adjust the pseudo-keys' logits, and the third scales the *slope*, the covariance of keys and values
around their runs' means. docs/method.md explains them.

A *segment* is a range of queries that a mask allows to see the same ranges of keys.
"""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from reference.segment_cases import Segments

RUN = 64
CELL = 8192
NAMES = ("output", "d_query", "d_key", "d_value")


@dataclasses.dataclass(frozen=True)
class Case:
    queries: int
    keys: int
    # For each head, the number of keys that a group selects.
    key_counts: tuple[int, ...]
    group_size: int = 256
    dim: int = 128
    batch: int = 1
    tail: bool = True
    # Each group selects a random number of keys up to its head's count.
    uneven: bool = False
    # No group selects more keys than this, whatever its head's count.
    most_selected: int | None = None
    # Queries and keys are each multiplied by this.
    gain: float = 1.0
    # Keys repeat with this period, so that logits tie.
    distinct_keys: int | None = None
    # Whether the tensors' memory is laid out as [batch, tokens, heads, dim].
    token_major: bool = True
    # The number of global keys. They follow the other keys, and about a third are padding.
    global_keys: int = 0
    # Queries and keys are each in a random order, within their cells.
    ordered: bool = False
    # With `ordered`, the number of queries at the end of the order that are not computed.
    idle_queries: int = 0
    # With segments, there are as many queries as keys.
    segments: Segments | None = None
    # For each query head, the key and value head that it reads.
    key_heads: tuple[int, ...] = ()
    # The tail has random gains, and values follow their keys, so that its slope is far from zero.
    tail_gains: bool = False

    def __str__(self) -> str:
        changed = (f for f in dataclasses.fields(self) if getattr(self, f.name) != f.default)
        return ",".join(f"{f.name}={getattr(self, f.name)}" for f in changed).replace(" ", "")

    @property
    def places(self) -> int:
        return self.queries - self.idle_queries

    @property
    def layout(self) -> Segments:
        return self.segments or Segments.whole(self.places, self.keys)

    def pattern(self, device: torch.device) -> dict[str, Tensor]:
        """The operator's optional tensors; they are the same on every call."""
        generator = torch.Generator().manual_seed(1)

        def order(rows: int) -> Tensor:
            noise = torch.rand(self.batch, len(self.key_counts), rows, generator=generator)
            segments = torch.arange(rows).split(self.layout.key_lengths if self.segments else rows)
            cells = [cell for segment in segments for cell in segment.split(CELL)]
            starts = torch.cat([cell[:1].expand_as(cell) for cell in cells])
            return (noise.double() + starts).argsort().int()

        tensors = {}
        if self.global_keys:
            tensors["global_mask"] = (
                torch.rand(self.batch, self.global_keys, generator=generator) > 1 / 3
            )
        if self.ordered:
            tensors["query_order"] = order(self.queries)[..., : self.places]
            tensors["key_order"] = order(self.keys)
            tensors["key_places"] = tensors["key_order"].argsort().int()
        if self.tail_gains:
            tensors["tail_gains"] = torch.rand(
                self.batch, len(self.layout.queries), len(self.key_counts), 3, generator=generator
            )
        return {name: tensor.to(device) for name, tensor in tensors.items()}

    def tensors(self, dtype: torch.dtype, device: str) -> list[Tensor]:
        """Query, key, value and the output's gradient."""

        def draw(tokens: int, heads: int = len(self.key_counts)) -> Tensor:
            shape = (self.batch, tokens, heads, self.dim)
            return torch.randn(shape, dtype=torch.float64, device=device).transpose(1, 2)

        key_heads = max(self.key_heads, default=len(self.key_counts) - 1) + 1
        key = draw(self.keys + self.global_keys, key_heads)
        if self.distinct_keys:
            key = key[:, :, torch.arange(key.shape[2]) % self.distinct_keys]
        drawn = (
            draw(self.queries) * self.gain,
            key * self.gain,
            draw(key.shape[2], key_heads),
            draw(self.queries),
        )
        if self.tail_gains:
            drawn[2].add_(key.roll(1, 3))
        return [(x if self.token_major else x.contiguous()).to(dtype) for x in drawn]

    def selected(self, device: str) -> Tensor:
        groups = self.layout.groups(self.group_size)
        limits = [
            [segment.key_count(count, self.keys, self.group_size) for _, segment in groups]
            for count in self.key_counts
        ]
        counts = torch.tensor(limits, device=device).expand(self.batch, -1, -1)
        shape = counts.shape
        if self.uneven:
            counts = (torch.rand(shape, device=device) * (counts + 1)).long()
        if self.most_selected is not None:
            counts = counts.clamp_max(self.most_selected)
        ranks = torch.rand(*shape, self.keys, device=device).argsort(-1)
        if self.segments:
            hidden = ~self.segments.visible(self.group_size).to(device)
            ranks = (ranks + self.keys * hidden).argsort().argsort()
        return ranks < counts.unsqueeze(-1)

    def attend(
        self, selected: Tensor, query: Tensor, key: Tensor, value: Tensor, **options: object
    ) -> tuple[Tensor, Tensor]:
        options |= self.pattern(query.device)
        options |= self.segments.arguments() if self.segments else {}
        options["key_heads"] = self.key_heads
        if self.tail_gains and query.dtype == torch.float64:
            options["tail_gains"] = self.pattern(query.device)["tail_gains"].double()
        selection = torch.ops.dsv.pack_selection(selected)
        output, log_sum_exp = torch.ops.dsv.sparse_attention(
            query, key, value, selection, self.key_counts, self.group_size, self.tail, **options
        )
        return output, floor_tail(log_sum_exp) if self.tail_gains else log_sum_exp

    def gains(self, device: torch.device) -> Tensor:
        """Each group's lift, power and slope's gain, as [3, batch, heads, groups, 1]."""
        if not self.tail_gains:
            return torch.zeros(3, device=device)
        segments = [
            self.layout.queries.index(own) for _, own in self.layout.groups(self.group_size)
        ]
        return (
            self.pattern(device)["tail_gains"][:, segments].double().permute(3, 0, 2, 1)[..., None]
        )

    def first_order_term(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """The slope's term for each query. `key` and `value` must end with the pseudo-keys."""
        pattern, lengths = self.pattern(key.device), self.layout.key_lengths
        in_place = torch.arange(self.keys, device=key.device).view(1, 1, -1)
        runs = [len(run) for part in in_place[0, 0].split(lengths) for run in part.split(RUN)]
        run_of_place = torch.repeat_interleave(torch.tensor(runs, device=key.device))
        run_of_key = run_of_place[pattern.get("key_places", in_place)][..., None]
        key, value = (
            x[:, :, : self.keys] - x[:, :, -len(runs) :].take_along_dim(run_of_key, 2)
            for x in (key, value)
        )
        term = torch.zeros_like(query)
        for segment, gains in zip(
            self.layout.queries, pattern["tail_gains"].unbind(1), strict=True
        ):
            visible = [key for span in segment.visible for key in span]
            own = lengths[bisect.bisect(list(itertools.accumulate(lengths)), segment.first_key)]
            sample = visible[:: len(visible) // max(min(own // 8, 1024), own // 32, 1) | 1]
            slope = key[:, :, sample].mT @ value[:, :, sample] / len(sample)
            rows = pattern.get("query_order", torch.arange(self.queries, device=key.device))
            rows = rows[..., segment.places].long().expand(*query.shape[:2], -1)
            chosen = torch.zeros_like(query[..., 0]).scatter(2, rows, 1)
            term = term + chosen[..., None] * gains[..., 2, None, None] * (query @ slope)
        return term / math.sqrt(self.dim)

    def as_dense(
        self, selected: Tensor, key: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The keys, values and additive mask with which dense attention gives the same result."""
        pattern = self.pattern(key.device)
        if self.key_heads:
            key, value = key[:, self.key_heads], value[:, self.key_heads]
        bias = selected.double().log()
        if self.global_keys:
            seen = pattern["global_mask"].double().log()[:, None, None]
            bias = torch.cat([bias, seen.expand(*bias.shape[:3], -1)], -1)
        if self.tail:
            order = pattern.get(
                "key_order", torch.arange(self.keys, device=key.device).view(1, 1, -1)
            )
            segments = order.long().split(self.layout.key_lengths, -1)
            runs = [run for segment in segments for run in segment.split(RUN, -1)]
            rest = self.layout.visible(self.group_size).to(key.device) & ~selected
            left_out = [rest.take_along_dim(run[:, :, None], 3).sum(-1) for run in runs]
            left = torch.stack(left_out, -1).double()
            lift, power, _ = self.gains(key.device)
            shares = left.clamp_min(1) / left.new_tensor([run.shape[2] for run in runs])
            bias = torch.cat([bias, left.log() + lift + power * shares.log()], -1)
            key, value = (
                torch.cat(
                    [x, *(x.take_along_dim(run[..., None], 2).mean(2, True) for run in runs)], 2
                )
                for x in (key, value)
            )
        # A last row stands for the places that are in no group.
        group_of_place = torch.full((self.places,), -1)
        for group, (places, _) in enumerate(self.layout.groups(self.group_size)):
            group_of_place[places.start : places.stop] = group
        bias = torch.nn.functional.pad(bias, (0, 0, 0, 1), value=-math.inf)[:, :, group_of_place]
        if self.ordered:
            rows = pattern["query_order"].long()[..., None].expand_as(bias)
            unseen = bias.new_full((*bias.shape[:2], self.queries, bias.shape[3]), -math.inf)
            bias = unseen.scatter(2, rows, bias)
        return key, value, bias

    def by_definition(
        self, selected: Tensor, query: Tensor, key: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor]:
        key, value, bias = self.as_dense(selected, key, value)
        logits = query @ key.mT / math.sqrt(self.dim) + bias
        empty = bias.isneginf().all(-1, keepdim=True)
        weights = logits.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)
        output = weights @ value
        if self.tail_gains:
            share = weights[..., self.keys + self.global_keys :].sum(-1, keepdim=True)
            output = output + share * self.first_order_term(query, key, value)
        return output, self.log_sum_exp(logits.detach())

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        whole, of_tail = (logits[..., n:].logsumexp(-1) for n in (0, self.keys + self.global_keys))
        return floor_tail(torch.stack([whole, of_tail])) if self.tail_gains else whole


def floor_tail(log_sum_exp: Tensor) -> Tensor:
    """A tail with next to none of a query's attention may underflow, so all such count as equal."""
    return log_sum_exp.maximum(log_sum_exp[0] - 20)


def with_gradients(
    attend: Callable[..., tuple[Tensor, Tensor]],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    upstream: Tensor,
) -> tuple[list[Tensor], Tensor]:
    """The results of `attend` in the order of NAMES, and its log-sum-exp."""
    inputs = [x.detach().requires_grad_() for x in (query, key, value)]
    output, log_sum_exp = attend(*inputs)
    return [output.detach(), *torch.autograd.grad(output, inputs, upstream)], log_sum_exp


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.double() - expected).norm() / expected.norm().clamp_min(1e-30))
