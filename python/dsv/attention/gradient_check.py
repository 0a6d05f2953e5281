"""Compares a loss's gradient under sparse attention with its gradient under exact attention."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor, distributed

from dsv.attention.instances import Group

Closure = Callable[[], Tensor | tuple[Tensor, Tensor]]
"""Runs a forward pass, and returns its loss, or its loss and its prediction."""

CheckPass = Literal["exact", "trial"]

# DeepSpeed, Megatron and FSDP 1 set these attributes on their parameters. These libraries
# accumulate gradients outside `grad`, so an extra backward pass would leak into the next update.
_FOREIGN_MARKS = ("ds_id", "param_idx_in_group", "main_grad", "_is_flat_param", "_fsdp_flattened")


class Check(NamedTuple):
    closure: Closure
    parameters: Sequence[Tensor]

    def is_harmless(self) -> bool:
        """Returns whether a backward pass changes only `grad`, which the check can restore."""
        return bool(self.parameters) and not any(
            getattr(parameter, "_post_accumulate_grad_hooks", None)
            or any(hasattr(parameter, mark) for mark in _FOREIGN_MARKS)
            for parameter in self.parameters
        )


class _Result(NamedTuple):
    whole: Tensor
    """A sketch (random projection) of the unsharded gradients, averaged over the ranks."""
    shards: Tensor
    """A sketch of this rank's shards of the sharded gradients."""
    prediction: Tensor | None


def compare_gradients(
    check: Check, set_pass: Callable[[CheckPass | None], None], device: torch.device, group: Group
) -> dict[str, float]:
    """Runs the closure with exact and with sparse attention, and returns StepReport fields."""
    results = []
    passes: tuple[CheckPass, ...] = ("exact", "trial")
    for name in passes:
        set_pass(name)
        try:
            results.append(_run(check, device, group))
        finally:
            set_pass(None)
    exact, trial = results

    def products(first: Tensor, second: Tensor) -> Tensor:
        return torch.stack([first @ second, first @ first, second @ second])

    sums = torch.zeros(5, dtype=torch.float64, device=device)
    sums[:3] = products(exact.shards, trial.shards)
    if exact.prediction is not None and trial.prediction is not None:
        sums[3] = (trial.prediction - exact.prediction).square().sum()
        sums[4] = exact.prediction.square().sum()
    if group is not None:
        distributed.all_reduce(sums, group=group)
    sums[:3] += products(exact.whole, trial.whole)
    figures = {"gradient_cosine": float((sums[0] / (sums[1] * sums[2]).sqrt()).clamp(-1, 1))}
    if sums[4] > 0:
        figures["prediction_distance"] = float((sums[3] / sums[4]).sqrt())
    return figures


def _run(check: Check, device: torch.device, group: Group) -> _Result:
    # Both passes draw the same noise, and the loop's own random numbers stay as they were.
    same_random_numbers = torch.random.fork_rng([device] if device.type == "cuda" else [])
    with _fresh_gradients(check.parameters), same_random_numbers, torch.enable_grad():
        returned = check.closure()
        loss, prediction = returned if isinstance(returned, tuple) else (returned, None)
        if not isinstance(loss, Tensor) or not loss.requires_grad:
            raise TypeError(
                f"the closure returned {loss!r}; it must return a loss that has not been "
                "detached, and must not call backward itself"
            )
        loss.backward()
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in check.parameters]
    shards = [gradient.to_local() for gradient in gradients if hasattr(gradient, "to_local")]
    whole = _sketch([each for each in gradients if not hasattr(each, "to_local")], device)
    if group is not None and whole.numel() > 0:
        distributed.all_reduce(whole, group=group)
        whole /= group.size()
    kept = None if prediction is None else prediction.detach().float()
    return _Result(whole, _sketch(shards, device), kept)


def _sketch(gradients: list[Tensor], device: torch.device) -> Tensor:
    if not gradients:
        return torch.zeros(0, dtype=torch.float64, device=device)
    sketch: Tensor = torch.classes.dsv.SelfAttention.sketch_gradient(gradients)
    return sketch.to(device, torch.float64)


@contextlib.contextmanager
def _fresh_gradients(parameters: Sequence[Tensor]) -> Iterator[None]:
    held = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in zip(parameters, held, strict=True):
            parameter.grad = gradient
