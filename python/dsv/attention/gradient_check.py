"""Compares a loss's gradient under sparse attention with its gradient under exact attention."""

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, distributed

from dsv.attention.instances import Group

Closure = Callable[[], Tensor | tuple[Tensor, Tensor]]
"""Runs a forward pass, and returns its loss, or its loss and its prediction."""

CheckPass = Literal["exact", "trial"]

# DeepSpeed, Megatron, FSDP 1 and PyTorch's optimiser-in-backward set these attributes on their
# parameters. They use gradients outside `grad`, so an extra backward pass would change an update.
_FOREIGN_MARKS = (
    "ds_id",
    "param_idx_in_group",
    "main_grad",
    "_is_flat_param",
    "_fsdp_flattened",
    "_in_backward_optimizers",
)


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


class CheckPasses:
    """Tells attention which of a check's passes is running, and notices if their inputs differ."""

    def __init__(self) -> None:
        self.running: CheckPass | None = None
        self._first_queries: dict[CheckPass | None, Tensor] = {}

    def observe(self, query: Tensor) -> None:
        """Samples a pass's first queries, which no earlier attention can have affected."""
        if self.running not in self._first_queries:
            sample = query[:, :: query.shape[1] // 16 + 1]
            self._first_queries[self.running] = sample.detach().to(torch.float32, copy=True)

    def had_different_inputs(self) -> bool:
        if len(self._first_queries) < 2:
            return False
        exact, trial = self._first_queries.values()
        return exact.shape != trial.shape or bool((exact - trial).norm() > 0.02 * exact.norm())


class _Result(NamedTuple):
    whole: Tensor
    """A sketch (random projection) of the unsharded gradients, averaged over the ranks."""
    shards: Tensor
    """A sketch of this rank's shards of the sharded gradients."""
    prediction: Tensor | None


def compare_gradients(
    check: Check, passes: CheckPasses, device: torch.device, group: Group
) -> dict[str, float]:
    """Runs the closure with exact and with sparse attention, and returns StepReport fields."""
    results = []
    names: tuple[CheckPass, ...] = ("exact", "trial")
    for name in names:
        passes.running = name
        results.append(_run(check, device, group))
    exact, trial = results

    def products(first: Tensor, second: Tensor) -> Tensor:
        return torch.stack([first @ second, first @ first, second @ second])

    sums = torch.zeros(6, dtype=torch.float64, device=device)
    sums[:3] = products(exact.shards, trial.shards)
    if exact.prediction is not None and trial.prediction is not None:
        sums[3] = (trial.prediction - exact.prediction).square().sum()
        sums[4] = exact.prediction.square().sum()
    sums[5] = passes.had_different_inputs()
    if group is not None:
        distributed.all_reduce(sums, group=group)
    if sums[5] > 0:
        raise ValueError(
            "two calls of the closure gave the model different inputs, so their gradients cannot "
            "be compared. Take the batch, and any noise from your own generator, outside it"
        )
    sums[:3] += products(exact.whole, trial.whole)
    figures = {"gradient_cosine": float((sums[0] / (sums[1] * sums[2]).sqrt()).clamp(-1, 1))}
    if sums[4] > 0:
        figures["prediction_distance"] = float((sums[3] / sums[4]).sqrt())
    return figures


def _run(check: Check, device: torch.device, group: Group) -> _Result:
    with _same_random_numbers(device), torch.enable_grad():
        loss, prediction = loss_and_prediction(check.closure())
        with temporary_gradients(loss, check.parameters):
            loss.backward()
            found = [torch.zeros_like(p) if p.grad is None else p.grad for p in check.parameters]
            shards = _sketch(
                [each.to_local() for each in found if hasattr(each, "to_local")], device
            )
            whole = _sketch([each for each in found if not hasattr(each, "to_local")], device)
    if group is not None and whole.numel() > 0:
        distributed.all_reduce(whole, group=group)
        whole /= group.size()
    kept = None if prediction is None else prediction.detach().float()
    return _Result(whole, shards, kept)


def loss_and_prediction(returned: Tensor | tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor | None]:
    loss, prediction = returned if isinstance(returned, tuple) else (returned, None)
    if not isinstance(loss, Tensor) or not loss.requires_grad:
        raise TypeError(
            f"the function returned {loss!r}; it must return a loss that has not been detached, "
            "and must not call backward itself"
        )
    return loss, prediction


def _sketch(gradients: list[Tensor], device: torch.device) -> Tensor:
    if not gradients:
        return torch.zeros(0, dtype=torch.float64, device=device)
    sketch: Tensor = torch.classes.dsv.SelfAttention.sketch_gradient(gradients)
    return sketch.to(device, torch.float64)


@contextlib.contextmanager
def _same_random_numbers(device: torch.device) -> Iterator[None]:
    """Makes both passes draw the same noise, and leaves the loop's random numbers unchanged."""
    of_python, of_numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


@contextlib.contextmanager
def temporary_gradients(loss: Tensor, parameters: Sequence[Tensor]) -> Iterator[None]:
    """Lets a backward pass from `loss` start from empty gradients, and then undoes its effects.

    This covers `parameters` and every other tensor that the loss trains. Their hooks do not run,
    since optimisers such as LOMO update the weights in a hook.
    """
    with contextlib.ExitStack() as undo:
        for leaf in {*parameters, *_leaves(loss)}:
            held, leaf.grad = leaf.grad, None
            undo.callback(setattr, leaf, "grad", held)
            # With DDP's gradient_as_bucket_view, a backward pass overwrites the old gradient.
            if held is not None and held._is_view() and not hasattr(held, "to_local"):
                undo.callback(held.copy_, held.to("cpu", copy=True))
            for hooks in filter(None, (leaf._backward_hooks, leaf._post_accumulate_grad_hooks)):
                undo.callback(hooks.update, hooks.copy())
                hooks.clear()
        yield


def _leaves(loss: Tensor) -> Iterator[Tensor]:
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            if isinstance(node, torch._C._functions.AccumulateGrad):  # type: ignore[attr-defined]
                yield node.variable
