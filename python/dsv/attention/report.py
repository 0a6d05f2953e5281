"""The reports that `SparseAttention.step` returns."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class HeadReport:
    sparsity: float
    """One minus the fraction of the keys that hold 90% of a query's softmax weight."""
    density: float
    """The fraction of the visible keys that a query attends to. It is 1 for a dense head."""
    kept_mass: float
    """The fraction of exact attention's softmax weight that lies on the selected keys."""
    error: float
    """The relative error of the head's output, against exact attention."""


@dataclass(frozen=True)
class StepReport:
    """Says what was measured in the step that has just ended, and how the next step will run."""

    stage: Literal["dense", "sparse"]
    """The next step's stage."""
    heads: list[list[HeadReport]]
    """The heads' figures for the next step, indexed by block and then by head."""
    rebalanced: bool
    """Whether attention's work has been redistributed over the context-parallel ranks."""
    seconds_saved: float
    """The time saved against dense attention in the whole run, estimated from kernel timings."""
    last_density: float | None = None
    """The mean density of the step that has just ended, or None if it was a dense step."""
    compute_seconds: float = field(default=0, compare=False)
    """The time that this rank spent computing attention in the step, not counting waits."""
    error: float | None = None
    """The relative error of attention's output. It is set after sparse steps."""
    predictor_loss: float | None = None
    """The loss of the predictors, which score the keys. Only some steps measure it."""
    gradient_cosine: float | None = None
    """The cosine between the sparse and the dense gradient, if this step compared them."""
    prediction_distance: float | None = None
    """The relative distance between the sparse and the dense prediction, in that comparison."""
    target_cosine: float | None = None
    """The target for `gradient_cosine`. It is set only with that field, under the default rule."""
    check_seconds: float = field(default=0, compare=False)
    """The time that this step spent on comparing the gradients."""

    @property
    def density(self) -> float:
        """The mean density of the heads, leaving out any block that has never run."""
        # A head has a sparsity of 0 only if it has never been measured.
        ran = [block for block in self.heads if any(head.sparsity > 0 for head in block)]
        densities = [head.density for block in ran or self.heads for head in block]
        return sum(densities) / len(densities)
