"""DMD2 teaches a student a distribution that is known exactly.

Each value of a toy clip is a draw from a mixture of two Gaussians, whose true velocity has a closed
form. The student and the critic each add a small network to that velocity.
"""

import torch
from dsv.v1.checkpoint_pb2 import DataSummary
from torch import nn

from dsv.recipes import families, settings, setup
from dsv.recipes.batch import Batch, Draws
from dsv.recipes.distill import Distill
from dsv.recipes.family import Family
from dsv.recipes.models import Adapters, Model
from dsv.recipes.optimizer import Optimizer
from dsv.recipes.tune import Tune

MEANS, WEIGHTS, DEVIATION = torch.tensor([-0.5, 1.0]), torch.tensor([0.65, 0.35]), 0.35


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        layers = nn.Linear(2, 32), nn.SiLU(), nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 1)
        self.change = nn.Sequential(*layers)
        for weight in layers[-1].parameters():
            nn.init.zeros_(weight)

    def forward(self, noisy, level):
        variance = ((1 - level) * DEVIATION) ** 2 + level**2
        offsets = noisy - (1 - level) * MEANS
        shares = (WEIGHTS.log() - offsets**2 / (2 * variance)).softmax(-1)
        velocities = (level - (1 - level) * DEVIATION**2) / variance * offsets - MEANS
        inputs = torch.cat([2 * noisy, torch.full_like(noisy, 8 * level - 4)], -1)
        return (shares * velocities).sum(-1, keepdim=True) + self.change(inputs)


class Toy(Family):
    def predict(self, transformer, noisy, level, batch):
        return {"video": transformer(noisy["video"], level)}


def blank(values):
    return Batch({"video": torch.zeros(1, values, 1)}, {}, {}, fps=0)


@torch.no_grad()
def distance_from_mixture(objective, values=8192):
    """The Wasserstein distance, which in one dimension compares the sorted draws."""
    generator = torch.Generator().manual_seed(0)
    truth = MEANS[torch.multinomial(WEIGHTS, values, replacement=True, generator=generator)]
    truth += DEVIATION * torch.randn(values, generator=generator)
    drawn = objective.generate(blank(values), Draws("sample"))["video"].flatten()
    return float((drawn.sort().values - truth.sort().values).abs().mean())


def distil(keys):
    """The distances of the teacher's 4-step samples, and of the student's before and after."""
    keys = {"recipe": "distill", "training.timestep_shift": 3, "samples.denoising_steps": 4} | keys
    family = setup.open_family(settings.job_spec(keys), DataSummary(), {"_class_name": "Toy"})
    torch.manual_seed(family.spec.seed)
    models = {}
    for name in ("student", "critic", "teacher"):
        denoiser = Denoiser()
        models[name] = Model(name, family, denoiser, Adapters(denoiser), name != "teacher")
    distill, teacher = (
        Distill(family.spec, family, models, {}),
        Tune(family.spec, family, models, {}),
    )
    distances = [distance_from_mixture(teacher), distance_from_mixture(distill)]

    optimizers = {model: Optimizer(model, rate, 0) for model, _, rate in distill.updates()}
    for step in range(1, family.spec.steps + 1):
        for index, (model, loss, _) in enumerate(distill.updates()):
            seed = family.spec.seed, step, index
            sum(loss(blank(256), Draws(seed, seed)).values()).backward()
            optimizers[model].update(step)
    return *distances, distance_from_mixture(distill)


def test_a_student_learns_the_teachers_distribution(monkeypatch):
    monkeypatch.setitem(families.FAMILIES, "Toy", (__name__, "Toy"))
    teacher, untrained, student = distil({"steps": 200, "optimizer.learning_rate": 1e-3})
    assert student < min(teacher, untrained) / 2
