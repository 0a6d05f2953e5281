"""One training step and one validation, for any objective and any family."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

import dsv
from dsv.attention import StepReport
from dsv.recipes.batch import Batch, Draws
from dsv.recipes.objective import Losses, Objective
from dsv.recipes.optimizer import Optimizer
from dsv.recipes.placement import Mesh
from dsv.v1.sparsity_spec_pb2 import INFERENCE_SPARSE

_VALIDATION_LEVELS = 4


class Trainer:
    def __init__(self, objective: Objective, mesh: Mesh) -> None:
        self.spec = objective.spec
        self.objective = objective
        self.mesh = mesh
        self.attention = dsv.get_sparse_attention(objective.student.transformer)
        # Attention takes several optimiser steps in a row for a loop that has forgotten it.
        warnings.filterwarnings("ignore", r"attention\.step\(\) has not been called")
        self.optimizers: dict[str, Optimizer] = {}
        for model, _, rate in objective.updates():
            if model.name not in self.optimizers:
                decay = self.spec.training.ema_decay if model is objective.student else 0
                self.optimizers[model.name] = Optimizer(model, rate, decay)

    def step(self, step: int, batches: Sequence[Batch]) -> tuple[dict[str, float], StepReport]:
        """Trains on this rank's share of the step's clips. Returns the step's metrics."""
        terms: defaultdict[str, list[Tensor]] = defaultdict(list)
        norms = []
        for index, update in enumerate(self.objective.updates()):
            for batch in batches:
                losses = update.loss(batch, self._draws(step, index, batch))
                (_total(losses) / len(batches)).backward()
                for name, loss in losses.items():
                    terms[name].append(loss.detach())
            norms.append(self.optimizers[update.model.name].update(step))

        # Now and then, attention calls this twice to compare the student's sparse and dense
        # gradients. It sets the density from their cosine.
        def student_loss() -> Tensor:
            return _total(self.objective.loss(batches[0], self._draws(step, 0, batches[0])))

        student = self.objective.student
        report = self.attention.step(closure=student_loss, parameters=student.weights().values())

        # Reading these makes the host wait for the GPU, so it comes after the step is queued.
        means, all_norms = self._means(terms), torch.stack(norms).tolist()
        metrics = {
            "loss": sum(means.values()) if math.isfinite(sum(all_norms)) else math.nan,
            "gradient_norm": all_norms[0],
            "learning_rate": self.optimizers[student.name].learning_rate(step),
        }
        return metrics | (means if len(means) > 1 else {}), report

    def validate(self, batches: Sequence[Batch], clips: int) -> float:
        """The student's mean loss on `clips` held-out clips, of which this rank has a share.

        Each clip is scored at four noise levels, with the same noise in every run. A batch whose
        number is `clips` or more is not counted: it only keeps this rank in step with the others.
        """
        total = torch.zeros((), device=self.mesh.device, dtype=torch.float64)
        with self.inference():
            for batch in batches:
                for band in range(_VALIDATION_LEVELS):
                    quantile = (band + (batch.number % clips + 0.5) / clips) / _VALIDATION_LEVELS
                    draws = Draws(("validation", batch.number, band), band, quantile)
                    loss = _total(self.objective.loss(batch, draws))
                    if batch.number < clips:
                        total += loss
        return self.mesh.mean({"sum": total})["sum"] * self.mesh.groups / clips / _VALIDATION_LEVELS

    @contextmanager
    def inference(self) -> Iterator[None]:
        """Runs the models without gradients, and with the attention of `sparsity.inference`."""
        before = self.attention.force_dense
        self.attention.force_dense = before or self.spec.sparsity.inference != INFERENCE_SPARSE
        try:
            with torch.no_grad():
                yield
        finally:
            self.attention.force_dense = before

    def _draws(self, step: int, update: int, batch: Batch) -> Draws:
        return Draws((self.spec.seed, batch.number, update), (self.spec.seed, step, update))

    def _means(self, terms: Mapping[str, list[Tensor]]) -> dict[str, float]:
        return self.mesh.mean({name: torch.stack(values).mean() for name, values in terms.items()})


def _total(losses: Losses) -> Tensor:
    return torch.stack(list(losses.values())).sum()
