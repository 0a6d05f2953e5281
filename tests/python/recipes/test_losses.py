"""Each objective's loss and gradients equal a plain reference on diffusers' own model."""

import statistics

import pytest
import torch
from torch.func import functional_call
from torch.nn.utils import clip_grad_norm_

import dsv
from dsv.attention.pairing import Record
from dsv.recipes import flow, settings
from dsv.recipes.batch import Batch, Draws
from dsv.recipes.optimizer import Optimizer
from dsv.recipes.placement import Mesh
from dsv.recipes.trainer import Trainer
from tests.support.recipe_runs import SPARSE, build_objective, joined, randomise
from tests.support.tiny_models import IMAGE_DIM, tiny_transformer
from tests.support.tiny_wan import TEXT_DIM

SHAPE = (3, 8, 8)
SHIFT, ALPHA = 3, 8


@pytest.fixture(autouse=True)
def one_rank():
    with joined():
        yield


def randn(*shape):
    return torch.randn(1, *shape, dtype=torch.float64)


def make_batch(channels=16, shape=SHAPE, from_image=False, **inputs):
    inputs["text"] = randn(5, TEXT_DIM)
    empty = {"text": randn(1, TEXT_DIM)}
    return Batch({"video": randn(channels, *shape)}, inputs, empty, 16, from_image)


def make_objective(kind, keys, shape=SHAPE):
    keys = {"training.precision": "fp64", "training.timestep_shift": SHIFT} | keys
    if keys["lora.rank"]:
        keys["lora.alpha"] = ALPHA
    transformer = tiny_transformer(kind).double()
    objective = build_objective(transformer, keys, {"text": randn(2, TEXT_DIM)}, shape)
    for seed, model in enumerate(objective.models.values()):
        randomise(model.weights(), seed)
    return objective


class Plain:
    """diffusers' transformer with a model's trained weights, and no PEFT or DSV in it."""

    def __init__(self, kind, model):
        self.base = tiny_transformer(kind).double().requires_grad_(False)
        self.rank = model.family.spec.lora.rank
        self.leaves = {n: w.detach().clone().requires_grad_() for n, w in model.weights().items()}

    def __call__(self, video, timestep, text, image=None):
        weights = dict(self.base.named_parameters()) | ({} if self.rank else self.leaves)
        for name in [name for name in self.leaves if ".lora_A." in name]:
            change = self.leaves[name.replace("lora_A", "lora_B")] @ self.leaves[name]
            adapted = name.replace(".lora_A", "")
            weights[adapted] = weights[adapted] + ALPHA / self.rank * change
        padded = torch.cat([text, text.new_zeros(1, 8 - text.shape[1], TEXT_DIM)], 1)
        timestep = torch.as_tensor(timestep, dtype=torch.float64)
        arguments = video, timestep if timestep.dim() else timestep[None], padded, image
        return functional_call(self.base, weights, arguments).sample

    def clean(self, noisy, sigma, text):
        return noisy - sigma * self(noisy, 1000 * sigma, text)


class Recorded(Draws):
    """Keeps its noises, so that a reference can use the same ones."""

    def __init__(self, quantile, choice=0):
        super().__init__(0, quantile=quantile)
        self.noises, self._choice = [], choice

    def noise_like(self, streams):
        noise = super().noise_like(streams)
        self.noises.append(noise["video"])
        return noise

    def shared_choice(self, count):
        return self._choice


def shift(u):
    return SHIFT * u / (1 + (SHIFT - 1) * u)


def assert_same(losses, model, expected, plain):
    """diffusers' blocks round to fp32 in places, whatever the model's dtype."""
    (loss,) = losses.values()
    loss.backward()
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    ours = torch.cat([weight.grad.flatten() for weight in model.weights().values()])
    theirs = torch.cat([leaf.grad.flatten() for leaf in plain.leaves.values()])
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()


@pytest.mark.parametrize(
    ("kind", "rank"), [("wan-t2v", 4), ("wan-t2v", 0), ("wan-i2v", 4), ("wan-5b", 4)]
)
def test_tuning_is_flow_matching(kind, rank):
    objective = make_objective(kind, {"recipe": "tune", "lora.rank": rank})
    inputs = {"mask": randn(1, *SHAPE).abs()}
    if kind == "wan-i2v":
        inputs |= {"condition": randn(20, *SHAPE), "image": randn(5, IMAGE_DIM)}
    batch = make_batch(48 if kind == "wan-5b" else 16, from_image=kind == "wan-5b", **inputs)
    losses = objective.loss(batch, draws := Recorded(quantile=0.3))

    plain, clean, sigma = Plain(kind, objective.student), batch.latents["video"], shift(0.3)
    noisy, timestep = (1 - sigma) * clean + sigma * draws.noises[0], 1000 * sigma
    first = 0
    if kind == "wan-i2v":
        noisy = torch.cat([noisy, inputs["condition"]], 1)
    if kind == "wan-5b":
        noisy[:, :, 0], first = clean[:, :, 0], 1
        timestep = torch.tensor([[0.0] * 16 + [timestep] * 32], dtype=torch.float64)
    prediction = plain(noisy, timestep, batch.inputs["text"], inputs.get("image"))
    errors = (prediction - (draws.noises[0] - clean)).square() * inputs["mask"]
    assert_same(losses, objective.student, errors[:, :, first:].mean(), plain)


def reference_rollout(student, noises, text, last_step):
    sigmas, noisy = [shift(u) for u in (1, 0.75, 0.5, 0.25)], noises[0]
    for step in range(last_step):
        clean = student.clean(noisy, sigmas[step], text).detach()
        noisy = (1 - sigmas[step + 1]) * clean + sigmas[step + 1] * noises[step + 1]
    return student.clean(noisy, sigmas[last_step], text)


@pytest.mark.parametrize(("rank", "last_step"), [(4, 0), (4, 3), (0, 2)])
def test_distillation_is_dmd2(rank, last_step):
    keys = {"recipe": "distill", "lora.rank": rank, "distill.guidance": 3.5}
    objective, batch = make_objective("wan-t2v", keys), make_batch()
    models, text = objective.models, batch.inputs["text"]
    student, critic, teacher = (Plain("wan-t2v", model) for model in models.values())
    low, high = (level / (SHIFT - (SHIFT - 1) * level) for level in (0.02, 0.98))
    sigma = shift(low + 0.6 * (high - low))

    losses = objective.loss(batch, draws := Recorded(0.6, last_step))
    clip = reference_rollout(student, draws.noises, text, last_step)
    with torch.no_grad():
        noisy = (1 - sigma) * clip + sigma * draws.noises[-1]
        unconditional = teacher.clean(noisy, sigma, objective.negative["text"])
        real = unconditional + 3.5 * (teacher.clean(noisy, sigma, text) - unconditional)
        target = clip - (critic.clean(noisy, sigma, text) - real) / (clip - real).abs().mean()
    assert_same(losses, models["student"], 0.5 * (clip - target).square().mean(), student)
    assert all(weight.grad is None for weight in models["critic"].weights().values())

    for weight in models["student"].weights().values():
        weight.grad = None
    losses = objective.critic_loss(batch, draws := Recorded(0.6, last_step))
    clip, noise = (
        reference_rollout(student, draws.noises, text, last_step).detach(),
        draws.noises[-1],
    )
    prediction = critic((1 - sigma) * clip + sigma * noise, 1000 * sigma, text)
    assert_same(losses, models["critic"], (prediction - (noise - clip)).square().mean(), critic)
    assert all(weight.grad is None for weight in models["student"].weights().values())


@pytest.mark.parametrize("rank", [4, 0])
def test_the_three_models_share_attention_and_with_loras_their_base(rank):
    objective = make_objective("wan-t2v", {"recipe": "distill", "lora.rank": rank})
    transformers = {model.transformer for model in objective.models.values()}
    assert len(transformers) == (1 if rank else 3)
    assert len({dsv.get_sparse_attention(transformer) for transformer in transformers}) == 1


def test_teacher_and_critic_share_their_keys_in_training_and_in_a_check(monkeypatch):
    """The critic is nearly the teacher, as it is early in a run."""
    shape, cosines = (4, 24, 24), {}
    for shares in (True, False):
        keys = {"recipe": "distill", "lora.rank": 4, "distill.guidance": 1, "steps": 100}
        keys |= {"distill.critic_updates": 1, "distill.student_steps": 1}
        keys |= SPARSE | {"sparsity.check_every_steps": 1, "optimizer.learning_rate": 1e-30}
        objective = make_objective("wan-t2v", keys | {"sparsity.density": 0.3}, shape)
        for name, weight in objective.models["critic"].weights().items():
            weight.data *= 0.1 if ".lora_B." in name else 1
        if not shares:
            monkeypatch.setattr(dsv, "paired", torch.no_grad, raising=False)
        trainer, batch = Trainer(objective, Mesh(objective.spec)), make_batch(shape=shape)
        _, report = [trainer.step(step, [batch]) for step in (1, 2)][-1]
        assert report.last_density < 0.6
        cosines[shares] = report.gradient_cosine
    print(cosines)
    assert 1 - cosines[True] < (1 - cosines[False]) / 2


def test_the_two_passes_of_guided_sampling_share_their_keys(monkeypatch):
    keys = SPARSE | {"recipe": "tune", "lora.rank": 4, "steps": 100}
    keys |= {"samples.guidance": 3, "samples.denoising_steps": 2}
    objective, batch = make_objective("wan-t2v", keys), make_batch()
    trainer, shared = Trainer(objective, Mesh(objective.spec)), []
    trainer.step(1, [batch])
    monkeypatch.setattr(Record, "share_with", lambda record, _: shared.append(1) or record.kept)
    with trainer.inference():
        objective.generate(batch, Draws(0))
    assert len(shared) == 2 * len(objective.student.transformer.blocks)


def test_an_update_is_adamw_with_clipping_and_an_average_unless_a_gradient_is_not_finite():
    keys = {"recipe": "tune", "lora.rank": 4, "steps": 10, "optimizer.max_gradient_norm": 0.5}
    student = make_objective("wan-t2v", keys).student
    optimizer, options = Optimizer(student, 0.01, ema_decay=0.3), student.family.spec.optimizer
    weights = list(student.weights().values())
    plain, averages = ([weight.detach().clone() for weight in weights] for _ in range(2))
    betas = options.beta1, options.beta2
    adamw = torch.optim.AdamW(plain, 0, betas, options.epsilon, options.weight_decay)
    # The last decay is the limit of 0.3. A step with no decay has a gradient that is not finite.
    for step, decay in enumerate([None, 2 / 11, 3 / 12, None, 0.3], start=1):
        for ours, theirs in zip(weights, plain, strict=True):
            theirs.grad = torch.randn_like(theirs)
            ours.grad = theirs.grad.clone()
        if decay is None:
            weights[-1].grad[0, 0] = torch.nan if step == 1 else torch.inf
            assert not optimizer.update(step).isfinite()
            continue
        torch.testing.assert_close(optimizer.update(step), clip_grad_norm_(plain, 0.5))
        adamw.param_groups[0]["lr"] = optimizer.learning_rate(step)
        adamw.step()
        averages = [
            decay * old + (1 - decay) * new for old, new in zip(averages, plain, strict=True)
        ]
    assert optimizer.updates == 3
    torch.testing.assert_close(weights, plain)
    torch.testing.assert_close(list(optimizer.state()["ema"].values()), averages)


@pytest.mark.parametrize("sampling", ["uniform", "logit_normal"])
def test_noise_levels_fill_their_range_in_order(sampling):
    keys = {"min_timestep": 0.2, "max_timestep": 0.9, "timestep_sampling": sampling}
    keys |= {"logit_mean": 0.5, "logit_std": 2}
    training = settings.job_spec({f"training.{key}": value for key, value in keys.items()}).training
    levels = [flow.training_level(training, index / 100, SHIFT) for index in range(101)]
    assert levels == sorted(levels)
    assert (levels[0], levels[-1]) == pytest.approx((0.2, 0.9))

    draws = torch.rand(200_000, generator=torch.Generator().manual_seed(0))
    if sampling == "logit_normal":
        draws = (0.5 + 2 * torch.special.ndtri(draws)).sigmoid()
    kept = [level for level in shift(draws).tolist() if 0.2 <= level <= 0.9]
    assert levels[50] == pytest.approx(statistics.median(kept), abs=0.005)
