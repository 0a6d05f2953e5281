"""Records a training pass, so that DSV can rerun it to compare the sparse and dense gradients.

DSV cannot see the user's loss function, so it reconstructs one. If a squared error has the value L
and the gradient u at the recorded prediction p0, its gradient at p is u + c (p - p0), with
c = |u|^2 / 2L. The replay is therefore exact for a squared error, and approximate for other losses.
"""

import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from dsv.attention.gradient_check import Check


class Replay:
    def __init__(self, model: nn.Module, inputs: dict[str, Any]) -> None:
        self._model = model
        self._inputs = pytree.tree_map_only(Tensor, lambda given: given.detach().clone(), inputs)
        self._device = next(model.parameters()).device.type
        self._autocast = (
            torch.get_autocast_dtype(self._device),
            torch.is_autocast_enabled(self._device),
        )
        self._thread = threading.get_ident()
        self._loss = 0.0
        # Maps each output's index to its value and the loss's gradient with respect to it.
        self._outputs: dict[int, tuple[Tensor, Tensor]] = {}

    def watch(self, output: object) -> None:
        """Registers hooks that record the outputs' gradients during the user's backward pass."""
        for place, tensor in enumerate(pytree.tree_leaves(output)):
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                tensor.register_hook(self._keeper(place, tensor.detach().clone()))

    def _keeper(self, place: int, value: Tensor) -> Callable[[Tensor], None]:
        def keep(gradient: Tensor) -> None:
            self._outputs[place] = value.float(), gradient.detach().to(torch.float32, copy=True)
            self._loss = _loss_being_differentiated(self._thread)

        return keep

    def check(self) -> Check | None:
        """Returns None if no backward pass reached the model."""
        learners = [weight for weight in self._model.parameters() if weight.requires_grad]
        return Check(self._run, learners) if self._outputs else None

    def _run(self) -> tuple[Tensor, Tensor]:
        with torch.autocast(self._device, *self._autocast):
            outputs = pytree.tree_leaves(self._model(**self._inputs))
        squared_gradient = sum(gradient.square().sum() for _, gradient in self._outputs.values())
        curvature = squared_gradient / (2 * self._loss) if self._loss > 0 else 0
        terms = []
        for place, (value, gradient) in self._outputs.items():
            # Elements that got no gradient are masked out of the loss.
            change = (outputs[place].float() - value) * (gradient != 0)
            terms.append((change * (gradient + curvature / 2 * change)).sum())
        return torch.stack(terms).sum(), outputs[min(self._outputs)]


def _loss_being_differentiated(thread: int) -> float:
    """Returns the loss from the stack of the thread that called `backward`, or 0 if not found.

    Autograd tells a hook nothing about the loss, and on a GPU it calls the hook on another thread.
    """
    frame = sys._current_frames().get(thread)
    while frame and frame.f_code is not torch.autograd.backward.__code__:
        frame = frame.f_back
    losses = frame.f_locals["tensors"] if frame else ()
    return sum(
        float(loss.detach()) for loss in losses if torch.is_tensor(loss) and loss.numel() == 1
    )
