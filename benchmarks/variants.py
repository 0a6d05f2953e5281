"""Copies a run's sparse attention with other settings, keeping its trained predictors."""

from collections.abc import Callable

import torch

from dsv.attention import SparseAttention, Sparsity

Factory = Callable[[Sparsity], SparseAttention]


def copy_under(sparsity: Sparsity, learnt: SparseAttention, make: Factory) -> SparseAttention:
    copy = make(sparsity)
    copy.load_state_dict(learnt.state_dict())
    return copy


def tail_variants(
    density: float, learnt: SparseAttention, make: Factory
) -> dict[str, SparseAttention]:
    """Returns two frozen copies at one density, with and without the learnt `tail_gains`."""
    sparsity = Sparsity(density=density, ramp_steps=0, dense_above=1)
    state = learnt.state_dict()
    plain = make(sparsity)
    plain.load_state_dict(state | {"tail_gains": torch.zeros_like(state["tail_gains"])})
    return {"tail_terms": copy_under(sparsity, learnt, make).freeze(), "plain_tail": plain.freeze()}
