"""Records a training pass, so that DSV can rerun it to compare the sparse and dense gradients.

DSV cannot see the user's loss function, so it reconstructs one. If a squared error has the value L
and the gradient u at the recorded prediction p0, then p0 is 2L / |u| away from its target, and the
gradient at another prediction p is u + c (p - p0), with the curvature c = |u|^2 / 2L. The replay is
therefore exact for a squared error, and approximate for other losses.
"""

import functools
import math
import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from dsv.attention.gradient_check import Check

# A recorded pass holds copies of its inputs and outputs, so only the latest few are kept.
_MOST_PASSES = 8
# These are distances from a prediction to its target, as fractions of the prediction's norm. No
# denoiser comes as close as the first. The second is typical of a trained one.
_LEAST_RESIDUAL = 0.05
_USUAL_RESIDUAL = 0.25


class Replay:
    """One forward pass of a model, and what the user's backward pass then sent to its outputs."""

    def __init__(self, model: nn.Module, inputs: dict[str, Any]) -> None:
        self.model = model
        self.loss = 0.0
        # Maps each output's index to its value and the loss's gradient with respect to it.
        self.outputs: dict[int, tuple[Tensor, Tensor]] = {}
        self.backward_pass: int | None = None
        self._inputs = pytree.tree_map_only(Tensor, lambda given: given.detach().clone(), inputs)
        self._device = next(model.parameters()).device.type
        self._autocast = (
            torch.get_autocast_dtype(self._device),
            torch.is_autocast_enabled(self._device),
        )
        self._thread = threading.get_ident()

    def watch(self, output: object) -> None:
        """Registers hooks that record the outputs' gradients during the user's backward pass."""
        for place, tensor in enumerate(pytree.tree_leaves(output)):
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                tensor.register_hook(self._keeper(place, tensor.detach().clone()))

    def _keeper(self, place: int, value: Tensor) -> Callable[[Tensor], None]:
        def keep(gradient: Tensor) -> None:
            self.outputs[place] = value.float(), gradient.detach().to(torch.float32, copy=True)
            self.loss = _loss_being_differentiated(self._thread)
            self.backward_pass = torch._C._current_graph_task_id()

        return keep

    def run(self, curvature: float) -> tuple[Tensor, Tensor]:
        """Repeats the pass, and returns the reconstructed loss and the prediction."""
        with torch.autocast(self._device, *self._autocast):
            outputs = pytree.tree_leaves(self.model(**self._inputs))
        terms = []
        for place, (value, gradient) in self.outputs.items():
            # Elements that got no gradient are masked out of the loss.
            change = (outputs[place].float() - value) * (gradient != 0)
            terms.append((change * (gradient + curvature / 2 * change)).sum())
        return torch.stack(terms).sum(), outputs[min(self.outputs)]


class Recording:
    """The forward passes that a step makes before its first backward pass.

    Only one pass is replayed. The others matter because the loss may be a sum over several passes,
    and because a pass may never be differentiated.
    """

    def __init__(self) -> None:
        self.passes: deque[Replay] = deque(maxlen=_MOST_PASSES)

    @property
    def is_complete(self) -> bool:
        return any(each.outputs for each in self.passes)

    def check(self) -> tuple[Check | None, bool]:
        """Returns the check, if a backward pass reached the model, and whether the loss is steep.

        A steep loss changes far faster with the prediction than a denoiser's squared error does.
        DPO's loss is steep, since it multiplies a difference of squared errors by thousands.
        """
        first = next((each for each in self.passes if each.outputs), None)
        if first is None:
            return None, False
        summed = [each for each in self.passes if each.backward_pass == first.backward_pass]
        outputs = [pair for each in summed for pair in each.outputs.values()]
        slope = math.hypot(*(float(gradient.norm()) for _, gradient in outputs))
        size = math.hypot(*(float((value * (gradient != 0)).norm()) for value, gradient in outputs))
        is_steep = 0 < 2 * first.loss < _LEAST_RESIDUAL * size * slope
        if is_steep:
            # The squared errors inside such a loss determine the direction of its gradient.
            curvature = slope / (_USUAL_RESIDUAL * size)
        else:
            curvature = slope * slope / (2 * first.loss) if first.loss > 0 else 0
        learners = [weight for weight in first.model.parameters() if weight.requires_grad]
        return Check(functools.partial(first.run, curvature), learners), is_steep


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
