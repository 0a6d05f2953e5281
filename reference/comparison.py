"""Compares sets of named tensors."""

from collections.abc import Mapping

import torch

# With these optimiser settings, a checkpoint's first moment is the last step's gradient.
GRADIENT_IN_MOMENT = {"beta1": 0, "max_gradient_norm": 0}
# The ways to keep activations for the backward pass. All of them must give the same gradients.
CHECKPOINTING = {
    "recomputed": {"recompute": "RECOMPUTE_ALL"},
    "offloaded": {"recompute": "RECOMPUTE_ALL", "offload_blocks": 2},
    "kept": {"recompute": "RECOMPUTE_NONE"},
}


def worst_error(
    actual: Mapping[str, torch.Tensor], expected: Mapping[str, torch.Tensor]
) -> tuple[float, str]:
    """Returns the largest relative L2 error of any tensor, and its name. NaN counts as largest."""
    if actual.keys() != expected.keys() or not expected:
        raise ValueError(f"the names differ: {sorted(actual.keys() ^ expected.keys())}")
    errors = []
    for name, tensor in expected.items():
        reference = tensor.detach().cpu().double().flatten()
        difference = (actual[name].detach().cpu().double().flatten() - reference).norm()
        error = difference / reference.norm() if difference != 0 else difference
        errors.append((error.nan_to_num(torch.inf).item(), name))
    return max(errors)


def assert_close(
    actual: Mapping[str, torch.Tensor], expected: Mapping[str, torch.Tensor], tolerance: float
) -> None:
    error, name = worst_error(actual, expected)
    print(f"largest error {error:.2g}, in {name}")
    if error > tolerance:
        raise AssertionError(f"{name} is off by {error:.3g}; allowed: {tolerance:.3g}")
