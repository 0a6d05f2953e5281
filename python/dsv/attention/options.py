"""The settings of sparse attention. The C++ library holds their defaults and limits."""

import dataclasses
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Sparsity:
    """The `sparsity` keys that docs/job-file.md describes. None selects a key's default.

    A head's density is the fraction of the keys that each of its queries attends to.
    """

    rule: Literal["gradient", "error", "budget", "mass"] | None = None
    """Which target sets the densities: `gradient_cosine`, `tolerance`, `density` or `mass`."""
    gradient_cosine: float | None = None
    """The target for the cosine similarity between the sparse and the dense gradient."""
    check_every_steps: int | None = None
    """The number of steps between comparisons of the sparse and dense gradients; 0 means never."""
    exact_forward: bool | None = None
    """If true, the forward pass is dense and only the backward pass is sparse."""
    density: float | None = None
    """Under the rule "budget", the mean density over all heads."""
    mass: float | None = None
    """Under the rule "mass", the fraction of attention probability that selected keys cover."""
    tolerance: float | None = None
    """Under the rule "error", the relative error allowed in attention's output."""
    selector: Literal["low_rank", "full_rank", "window"] | None = None
    """How keys are scored: by learnt predictors, by full dot products, or by nearness."""
    grouping: Literal["content", "position"] | None = None
    """Whether the queries that share a selection of keys are similar or neighbouring tokens."""
    group_size: int | None = None
    """The number of queries that share a selection of keys: 32, 64, 128 or 256."""
    tail: bool | None = None
    """If true, unselected keys are approximated by means over 64 keys instead of being dropped."""
    predictor_loss: Literal["cross_entropy", "cosine"] | None = None
    """The loss that trains the predictors, the small projections that score keys."""
    min_dense_steps: int | None = None
    """The minimum number of dense steps at the start, in which the predictors learn."""
    max_dense_steps: int | None = None
    """The maximum number of dense steps at the start, even if the predictors are inaccurate."""
    ramp_steps: int | None = None
    """The number of steps after the dense start over which density falls to its target."""
    inference: Literal["dense", "sparse"] | None = None
    """The attention that you will use for inference; validation and the last steps use it too."""
    dense_finish_steps: int | None = None
    """The number of dense steps at the end of training, if `inference` is dense."""
    dense_above: float | None = None
    """A head runs dense if it needs a higher density than this; 1 forces sparse attention."""
    min_kept_mass: float | None = None
    """A head runs dense if its selected keys would cover less attention probability than this."""


def as_settings(sparsity: Sparsity) -> dict[str, str]:
    """Returns the fields that are not None, with their values written as in a job file."""
    named = dataclasses.asdict(sparsity).items()
    return {name: _spell(value) for name, value in named if value is not None}


def _spell(value: str | float) -> str:
    if isinstance(value, str):
        return value
    return str(value).lower() if isinstance(value, bool) else str(float(value)).removesuffix(".0")
