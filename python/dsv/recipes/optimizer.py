"""One model's AdamW, with its schedule, gradient clipping and moving average.

An update reads nothing back from the device. The host can therefore queue the next update's passes
while the GPU is still busy with this one.
"""

import math

import torch
from torch import Tensor, distributed
from torch.distributed.tensor import DTensor

from dsv.recipes.batch import Tensors
from dsv.recipes.models import Model


class Optimizer:
    def __init__(self, model: Model, peak_rate: float, ema_decay: float) -> None:
        """Make it once the model is on its device."""
        self._spec = spec = model.family.spec
        self._peak_rate = peak_rate
        self._ema_decay = ema_decay
        self._weights = model.weights()
        self._adamw = torch.optim.AdamW(
            self._weights.values(),
            betas=(spec.optimizer.beta1, spec.optimizer.beta2),
            eps=spec.optimizer.epsilon,
            weight_decay=spec.optimizer.weight_decay,
            fused=True,
        )
        # AdamW would make its state in its first step, but a checkpoint is read into it before.
        for weight in self._weights.values():
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            self._adamw.state[weight] = {"step": torch.zeros((), device=weight.device), **moments}
        averaged = self._weights if ema_decay else {}
        self._average = {name: weight.detach().clone() for name, weight in averaged.items()}

    @property
    def updates(self) -> int:
        """The number of times that the weights have changed."""
        return int(self._count())

    @updates.setter
    def updates(self, count: int) -> None:
        for state in self._adamw.state.values():
            state["step"].fill_(count)

    def learning_rate(self, step: int) -> float:
        """It warms up linearly, and then decays along a cosine."""
        warmup, last_ratio = (
            self._spec.optimizer.warmup_steps,
            self._spec.optimizer.final_rate_ratio,
        )
        if step <= warmup:
            return self._peak_rate * step / warmup
        cosine = (1 + math.cos(math.pi * (step - warmup) / (self._spec.steps - warmup))) / 2
        return self._peak_rate * (last_ratio + (1 - last_ratio) * cosine)

    @torch.no_grad()
    def update(self, step: int) -> Tensor:
        """Applies the gradients and returns their norm. If that is not finite, nothing changes."""
        weights = list(self._weights.values())
        for weight in weights:
            if weight.grad is None:  # A layer that this rank's clips did not reach.
                weight.grad = torch.zeros_like(weight)
        if self._spec.lora.rank:  # FSDP averages the gradients only of the weights that it shards.
            _average_over_ranks([weight.grad for weight in weights if weight.grad is not None])
        limit = self._spec.optimizer.max_gradient_norm or math.inf
        norm = torch.nn.utils.clip_grad_norm_(weights, limit)
        norm = norm.full_tensor() if isinstance(norm, DTensor) else norm
        is_finite = norm.isfinite()

        # The fused AdamW skips its step if this flag is set, as it does for torch.amp.GradScaler.
        vars(self._adamw)["found_inf"] = (~is_finite).float()
        self._adamw.param_groups[0]["lr"] = self.learning_rate(step)
        self._adamw.step()
        self._adamw.zero_grad()

        # The decay starts low, so that the initial weights soon fade from the average.
        count = self._count().to(norm.dtype)
        decay = ((1 + count) / (10 + count)).clamp(max=self._ema_decay)
        share = is_finite * (1 - decay)
        for name, average in self._average.items():
            average.lerp_(self._weights[name], share)
        return norm

    def state(self) -> dict[str, Tensors]:
        """The tensors that a checkpoint holds, by slot and by name. Reading into them resumes."""
        adamw = {name: self._adamw.state[weight] for name, weight in self._weights.items()}
        return {
            "weight": {name: weight.detach() for name, weight in self._weights.items()},
            "moment1": {name: state["exp_avg"] for name, state in adamw.items()},
            "moment2": {name: state["exp_avg_sq"] for name, state in adamw.items()},
            "ema": self._average,
        }

    def _count(self) -> Tensor:
        count: Tensor = next(iter(self._adamw.state.values()))["step"]
        return count


def _average_over_ranks(gradients: list[Tensor]) -> None:
    if (ranks := distributed.get_world_size()) > 1:
        flat = torch.cat([gradient.flatten() for gradient in gradients]) / ranks
        distributed.all_reduce(flat)
        for gradient, mean in zip(
            gradients, flat.split([g.numel() for g in gradients]), strict=True
        ):
            gradient.copy_(mean.view_as(gradient))
