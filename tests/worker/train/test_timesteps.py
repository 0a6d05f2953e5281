"""The trainer draws the timesteps that docs/training.md describes."""

from statistics import NormalDist

import pytest
import torch

from reference.flow import Samples, shifted
from reference.torch_wan import random_wan
from reference.trainer import train
from tests.worker.train.conftest import CONFIG

SHIFT, LEAST, MOST, BOUNDARY = 3, 0.3, 0.95, 0.7
LOGITS = NormalDist(-0.5, 1.3)
LOGIT_NORMAL = {"timestep_sampling": "logit_normal", "logit_mean": -0.5, "logit_std": 1.3}


def timestep(quantile, least, most, *, logit_normal):
    ends = torch.tensor([shifted(end, 1 / SHIFT) for end in (least, most)], dtype=torch.float64)
    if not logit_normal:
        return shifted(ends[0].lerp(ends[1], quantile).item(), SHIFT)
    first, last = map(LOGITS.cdf, ends.logit().tolist())
    logit = LOGITS.inv_cdf(first + (last - first) * quantile)
    return shifted(torch.tensor(logit, dtype=torch.float64).sigmoid().item(), SHIFT)


@pytest.mark.parametrize(("logit_normal", "expert"), [(False, ""), (True, ""), (True, "high")])
def test_losses_are_those_of_the_chosen_timesteps(make_job, data, tmp_path, logit_normal, expert):
    training = {"timestep_shift": SHIFT, "min_timestep": LEAST, "max_timestep": MOST}
    job = make_job(
        training=training | (LOGIT_NORMAL if logit_normal else {}),
        model={"experts": expert, "expert_boundary": BOUNDARY} if expert else {},
        optimizer={"learning_rate": 1e-300},
    )
    model = random_wan(CONFIG).double()
    expected = []
    for step in range(1, job["steps"] + 1):
        # With no shift, the reference's timestep is the quantile.
        [sample] = Samples(data, seed=7).of_step(step)
        least = BOUNDARY if expert else LEAST
        sample.sigma = timestep(sample.sigma, least, MOST, logit_normal=logit_normal)
        assert least < sample.sigma < MOST
        expected.append(sample.loss(model, torch.float64).item())
    assert train(job, tmp_path / "run").figures("loss") == pytest.approx(expected, rel=1e-6)
