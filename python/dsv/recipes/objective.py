"""What the loop must know about an objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import ClassVar, NamedTuple

from torch import Tensor

from dsv.recipes.batch import Batch, Draws, Streams, Tensors
from dsv.recipes.family import Family
from dsv.recipes.models import Model
from dsv.v1.job_spec_pb2 import JobSpec

Losses = dict[str, Tensor]
"""The terms of a loss, by the names under which the job reports them. The loss is their sum."""

# By the job's `recipe`: the objective's module, and its class there.
OBJECTIVES = {
    "tune": ("dsv.recipes.tune", "Tune"),
    "distill": ("dsv.recipes.distill", "Distill"),
    "causal": ("dsv.recipes.causal", "Causal"),
    "distill causal": ("dsv.recipes.causal_distill", "CausalDistill"),
}


class Update(NamedTuple):
    """One optimiser step of one model, on the mean of `loss` over the step's clips."""

    model: Model
    loss: Callable[[Batch, Draws], Losses]
    learning_rate: float


class Objective(ABC):
    """Every objective trains a model called the student, which is the one that a run exports."""

    trained: ClassVar[tuple[str, ...]] = ("student",)
    """The names of the models that learn. Each starts as the pretrained model."""
    frozen: ClassVar[tuple[str, ...]] = ()
    """The names of the models that stay the pretrained one."""
    clip_copies: ClassVar[int] = 1
    """The number of copies of a clip that a pass with gradients holds, for planning memory."""
    lower_is_better: ClassVar[bool] = True
    """Whether a lower loss on held-out clips means a better model, and so picks the best one."""
    needs_clips: ClassVar[bool] = True
    """Whether the loss reads a clip's latents. If not, a list of prompts can be the data."""
    watched_term: ClassVar[str] = ""
    """The term that the service watches for divergence as the job's `loss`, if not their sum."""

    def __init__(
        self, spec: JobSpec, family: Family, models: Mapping[str, Model], negative: Tensors
    ) -> None:
        """`negative` is the encoded negative prompt. To sample, `models` has only the student."""
        self.spec = spec
        self.family = family
        self.models = models
        self.student = models["student"]
        self.negative = negative

    @classmethod
    def defaults(cls, spec: JobSpec) -> dict[str, object]:
        """Values for the job keys that a job leaves out. They take precedence over the family's."""
        return {}

    @classmethod
    def trains_with_negative_prompt(cls, spec: JobSpec) -> bool:
        """If not, and the job draws no samples, the text encoder is never loaded."""
        return False

    @abstractmethod
    def loss(self, batch: Batch, draws: Draws) -> Losses:
        """The student's loss on one clip. Validation and gradient checks call it too."""

    def updates(self) -> list[Update]:
        """What one step does, in order."""
        return [Update(self.student, self.loss, self.spec.optimizer.learning_rate)]

    @abstractmethod
    def generate(self, batch: Batch, draws: Draws) -> Streams:
        """Samples a clip of the batch's shape from the student. It is called without gradients."""


def find_objective(spec: JobSpec) -> type[Objective]:
    causal_student = spec.recipe == "distill" and spec.causal.HasField("chunk_frames")
    module, name = OBJECTIVES["distill causal" if causal_student else spec.recipe]
    objective: type[Objective] = getattr(import_module(module), name)
    return objective
