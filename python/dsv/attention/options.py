"""The settings of sparse attention. The C++ library holds their defaults and limits."""

import dataclasses
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Sparsity:
    """The `sparsity` keys that docs/job-file.md describes. None selects a key's default."""

    rule: Literal["gradient", "error", "budget", "mass"] | None = None
    gradient_cosine: float | None = None
    check_every_steps: int | None = None
    exact_forward: bool | None = None
    density: float | None = None
    mass: float | None = None
    tolerance: float | None = None
    selector: Literal["low_rank", "full_rank", "window"] | None = None
    grouping: Literal["content", "position"] | None = None
    group_size: int | None = None
    tail: bool | None = None
    predictor_loss: Literal["cross_entropy", "cosine"] | None = None
    min_dense_steps: int | None = None
    max_dense_steps: int | None = None
    ramp_steps: int | None = None
    inference: Literal["dense", "sparse"] | None = None
    dense_finish_steps: int | None = None
    dense_above: float | None = None
    min_kept_mass: float | None = None


def as_settings(sparsity: Sparsity) -> dict[str, str]:
    """Returns the fields that are not None, with their values written as in a job file."""
    named = dataclasses.asdict(sparsity).items()
    return {name: _spell(value) for name, value in named if value is not None}


def _spell(value: str | float) -> str:
    if isinstance(value, str):
        return value
    return str(value).lower() if isinstance(value, bool) else str(float(value)).removesuffix(".0")
