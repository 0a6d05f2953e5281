"""The causal recipes equal plain references, and run as any recipe does."""

import pytest
import torch

from dsv.errors import UsageError
from dsv.recipes import checkpoint
from dsv.recipes.batch import Batch, Draws
from reference import causal_wan
from tests.support.ranks import run_ranks
from tests.support.recipe_runs import SPARSE, build_objective, joined, randomise, train
from tests.support.tiny_models import tiny_transformer
from tests.support.tiny_wan import TEXT_DIM

SHAPE = (5, 6, 8)
CHUNKS = causal_wan.Chunks(2, window=1, sink=1)
STARTS = (0, 2, 4)
KEYS = {"training.precision": "fp64", "training.timestep_shift": 3, "lora.rank": 0}
KEYS |= {"causal.chunk_frames": 2, "causal.window_frames": 1, "causal.sink_frames": 1}
TEXT, NEGATIVE = torch.randn(
    2, 1, 8, TEXT_DIM, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
)


class Recorded(Draws):
    """Keeps its random numbers, so that a reference can use the same ones."""

    def __init__(self, choice=0):
        super().__init__(0)
        self.noises, self.quantiles, self._choice = [], [], choice

    def quantile(self):
        self.quantiles.append(super().quantile())
        return self.quantiles[-1]

    def noise_like(self, streams):
        self.noises.append((noise := super().noise_like(streams))["video"])
        return noise

    def shared_choice(self, count):
        return self._choice


@pytest.fixture
def one_rank():
    with joined():
        yield


def shift(quantile):
    return 3 * quantile / (1 + 2 * quantile)


def make(keys, kind="wan-t2v"):
    """The objective, a plain copy of each of its models, and a clip."""
    objective = build_objective(
        tiny_transformer(kind).double(), KEYS | keys, {"text": NEGATIVE}, SHAPE
    )
    objective.family.data.shape[:] = SHAPE
    plain = {name: tiny_transformer(kind).double() for name in objective.models}
    for seed, (name, model) in enumerate(objective.models.items()):
        randomise(model.weights(), seed)
        plain[name].load_state_dict(model.transformer.state_dict())
    video = torch.randn(1, 16, *SHAPE, dtype=torch.float64)
    return objective, plain, Batch({"video": video}, {"text": TEXT}, {"text": NEGATIVE}, 16)


def assert_same(losses, model, expected, plain):
    """diffusers' blocks round to fp32 in places, whatever the model's dtype."""
    (loss,) = losses.values()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    ours, theirs = (
        torch.cat(
            [gradient.flatten() for gradient in torch.autograd.grad(value, [*each.parameters()])]
        )
        for value, each in ((loss, model.transformer), (expected, plain))
    )
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()


def test_the_loss_is_teacher_forcing_with_a_noise_level_for_each_chunk(one_rank):
    objective, plain, batch = make({"recipe": "causal"})
    losses = objective.loss(batch, draws := Recorded())

    assert len(set(draws.quantiles)) == 3
    sigmas = torch.tensor(
        [shift(draws.quantiles[frame // 2]) for frame in range(5)], dtype=torch.float64
    )
    clean, noise = batch.latents["video"], draws.noises[0]
    noisy = (1 - sigmas[:, None, None]) * clean + sigmas[:, None, None] * noise
    prediction = causal_wan.teacher_forced_pass(
        plain["student"], clean, noisy, 1000 * sigmas[None], TEXT, CHUNKS
    )
    assert_same(
        losses, objective.student, (prediction - (noise - clean)).square().mean(), plain["student"]
    )


@pytest.mark.parametrize("guidance", [1, 3])
@torch.no_grad()
def test_the_sampler_denoises_each_chunk_given_the_finished_ones(guidance, one_rank):
    keys = {"recipe": "causal", "samples.guidance": guidance, "samples.denoising_steps": 2}
    objective, plain, batch = make(keys)
    ours = objective.generate(batch, draws := Recorded())["video"]

    video = ours[:, :, :0]
    for first in STARTS:
        chunk = draws.noises[0][:, :, first : first + 2]
        for sigma, following in [(1, shift(0.5)), (shift(0.5), 0)]:
            wanted, unwanted = (
                causal_wan.next_chunk_pass(
                    plain["student"], video, chunk, 1000 * sigma, text, CHUNKS
                )
                for text in (TEXT, NEGATIVE)
            )
            chunk = chunk - (sigma - following) * (unwanted + guidance * (wanted - unwanted))
        video = torch.cat([video, chunk], 2)
    torch.testing.assert_close(ours, video, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_clips_that_roll_out_together_equal_those_that_roll_out_alone(one_rank):
    objective, _, _ = make({"recipe": "causal", "samples.denoising_steps": 2})
    noise, text = torch.randn(2, 16, *SHAPE, dtype=torch.float64), torch.cat([TEXT, NEGATIVE])

    def roll_out(clips):
        batch, draws = Batch({"video": noise[clips]}, {"text": text[clips]}, {}, 16), Draws(0)
        draws.noise_like = lambda streams: streams
        return objective.roll_out(batch, draws, objective.denoise)["video"]

    alone = torch.cat([roll_out([0]), roll_out([1])])
    torch.testing.assert_close(roll_out([0, 1]), alone, rtol=1e-4, atol=1e-4)


@pytest.fixture
def quick_compiler():
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend="aot_eager"):
        yield


@pytest.mark.parametrize(("last_step", "compiled"), [(0, True), (2, False)])
def test_distilling_a_causal_student_is_self_forcing(last_step, compiled, one_rank, quick_compiler):
    keys = {"recipe": "distill", "distill.guidance": 1, "training.compile": compiled}
    objective, plain, batch = make(keys)
    losses = objective.loss(batch, draws := Recorded(last_step))

    noises, sigmas = iter(draws.noises), [shift(quantile) for quantile in (1, 0.75, 0.5)]
    start, video = next(noises), batch.latents["video"][:, :, :0]
    for first in STARTS:
        noisy = start[:, :, first : first + 2]
        for step, sigma in enumerate(sigmas[: last_step + 1]):
            velocity = causal_wan.next_chunk_pass(
                plain["student"], video.detach(), noisy, 1000 * sigma, TEXT, CHUNKS
            )
            clean = noisy - sigma * velocity
            if step < last_step:
                noisy = (1 - sigmas[step + 1]) * clean.detach() + sigmas[step + 1] * next(noises)
        video = torch.cat([video, clean], 2)

    low, high = (level / (3 - 2 * level) for level in (0.02, 0.98))
    sigma = shift(low + draws.quantiles[0] * (high - low))
    with torch.no_grad():
        noisy, timestep = (
            (1 - sigma) * video + sigma * next(noises),
            video.new_tensor([1000 * sigma]),
        )
        real, fake = (
            noisy - sigma * plain[name](noisy, timestep, TEXT).sample
            for name in ("teacher", "critic")
        )
        target = video - (fake - real) / (video - real).abs().mean()
    assert_same(losses, objective.student, (video - target).square().mean() / 2, plain["student"])


def test_every_rollout_in_distillation_makes_the_same_number_of_passes(one_rank):
    objective, _, batch = make({"recipe": "distill"})
    passes = []
    objective.student.transformer.register_forward_hook(lambda *_: passes.append(1))
    for frames in (5, 1):
        clip = Batch({"video": batch.latents["video"][:, :, :frames]}, batch.inputs, {}, 16)
        objective.critic_loss(clip, Recorded())
    assert len(passes) == 2 * (3 + 2)


@pytest.mark.parametrize(
    ("kind", "keys"), [("wan-i2v", {}), ("wan-5b", {"training.image_share": 0.5})]
)
def test_a_model_that_starts_from_an_image_is_refused(kind, keys, one_rank):
    with pytest.raises(UsageError, match="from text"):
        make({"recipe": "causal"} | keys, kind)


RUN = SPARSE | {"training.precision": "fp64", "steps": 3, "optimizer.epsilon": 1e-4}
RUN |= {"causal.chunk_frames": 1, "lora.rank": 4}
DISTILL = {"recipe": "distill", "distill.critic_updates": 1, "distill.student_steps": 2}
CASES = {
    "teacher forcing, one clip split": {"recipe": "causal"},
    "rollouts, two clips at once": DISTILL | {"training.batch_size": 2},
}


def train_cases(folder, job):
    for name, keys in CASES.items():
        train(folder / name, job | RUN | keys, until=2)
    # Rollouts are not split, and then only the critic's passes teach the predictors.
    dense = {"attention": "dense", "steps": 1}
    train(folder / "rollouts, one clip split", job | RUN | DISTILL | dense)


def test_two_ranks_equal_one_across_a_resume(wan_job, tmp_path):
    run_ranks(2, train_cases, tmp_path / "two", wan_job)
    split = {"rollouts, one clip split": DISTILL | {"attention": "dense", "steps": 1}}
    for name, keys in (CASES | split).items():
        runs = [tmp_path / ranks / name for ranks in ("one", "two")]
        unbroken, resumed = (train(run, wan_job | RUN | keys) for run in runs)
        assert resumed[-1]["stage"] == ("sparse" if name in CASES else "dense")
        for ours, theirs in zip(resumed, unbroken, strict=True):
            for key in ("loss", "metrics"):
                assert ours.get(key, 0) == pytest.approx(theirs.get(key, 0), rel=1e-5), name
            assert ours["gradient_norm"] == pytest.approx(theirs["gradient_norm"], rel=1e-5), name
        weights = [checkpoint.read_student(run / "checkpoint") for run in runs]
        torch.testing.assert_close(*weights, rtol=0, atol=1e-5)
