"""Notices a training loop that never calls `SparseAttention.step`."""

import warnings
from weakref import WeakSet

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

_OPTIMIZER_STEPS = 3
# A loop that uses no torch optimiser gets the warning after this number of passes. Few loops
# accumulate gradients over more passes than this.
_PASSES = 64


class StepWatch:
    """Counts the optimiser steps and training passes between two calls to `step`."""

    def __init__(self, passes_matter: bool) -> None:
        self.optimizer_stepped = False
        self._optimizer_steps = 0
        self._passes = 0 if passes_matter else _PASSES + 1
        _watches.add(self)

    def count_training_pass(self) -> None:
        self._passes += 1
        stepped, self.optimizer_stepped = self.optimizer_stepped, False
        self._optimizer_steps += stepped
        if stepped and self._optimizer_steps == _OPTIMIZER_STEPS:
            _warn(f"{_OPTIMIZER_STEPS} optimiser steps")
        elif self._passes == _PASSES + 1 and self._optimizer_steps < _OPTIMIZER_STEPS:
            _warn(f"{_PASSES} training passes")


def _warn(after: str) -> None:
    warnings.warn(
        f"attention.step() has not been called in {after}. Call it after each optimiser step: "
        "without it the predictors never learn, and attention never goes sparse",
        stacklevel=1,
    )


@torch.compiler.disable  # type: ignore[untyped-decorator]  # PyTorch leaves it unannotated.
def _after_optimizer_step(*_: object) -> None:
    for watch in _watches:
        watch.optimizer_stepped = True


_watches: WeakSet[StepWatch] = WeakSet()
register_optimizer_step_post_hook(_after_optimizer_step)
