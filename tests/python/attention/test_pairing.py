"""What subtracts one pass from another stays near dense attention, with no sparsity key named."""

import contextlib
import copy
import gc

import pytest
import torch
from peft import LoraConfig

import dsv
import dsv.diffusers
from dsv.attention.engine import Engine
from tests.python.attention.local_wan import TOKENS, draw, loss_of, make_model


@pytest.fixture(scope="module")
def trained():
    model = make_model()
    attention = dsv.enable_sparse_attention(model, max_tokens=TOKENS, steps=30)
    for seed in range(7):
        loss_of(model, seed).backward()
        report = attention.step()
    assert report.density < 0.5
    return model


@pytest.fixture
def model(trained):
    return copy.deepcopy(trained)


def nudge(model, size):
    """Moves every weight as one step of Adam does."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            weight += size * torch.randn(weight.shape, generator=generator).sign()


def sparse_and_dense(model, compute):
    results = []
    for dense in (False, True):
        dsv.get_sparse_attention(model).force_dense = dense
        results.append(compute())
    return results


def error(sparse, dense):
    return float((sparse - dense).norm() / dense.norm())


@pytest.mark.parametrize("batched", [False, True])
@torch.no_grad()
def test_guidance_follows_the_dense_difference(model, batched):
    (noisy, timestep, text), _ = draw(50)
    # Text reaches self-attention only from the second block on, so here it shifts the input too.
    model.condition_embedder.register_forward_hook(
        lambda _, inputs, outputs: (
            outputs[0],
            outputs[1] + 0.003 * inputs[1].mean((1, 2))[:, None],
            *outputs[2:],
        )
    )

    def difference():
        if batched:
            both = model(torch.cat([noisy] * 2), timestep.repeat(2), torch.cat([text, text + 1]))
            return both.sample[:1] - both.sample[1:]
        return model(noisy, timestep, text).sample - model(noisy, timestep, text + 1).sample

    assert error(*sparse_and_dense(model, difference)) < 0.1


@pytest.mark.parametrize("loaded", [False, True])
def test_dpos_logit_is_near_the_dense_one(model, loaded, tmp_path):
    reference = copy.deepcopy(model)
    if loaded:
        dsv.get_sparse_attention(model).save(tmp_path)
        dsv.get_sparse_attention(reference).load(tmp_path)
    nudge(model, 1e-5)

    def logit():
        dsv.get_sparse_attention(reference).force_dense = dsv.get_sparse_attention(
            model
        ).force_dense
        winner, loser = (loss_of(model, seed) for seed in (60, 61))
        with torch.no_grad():
            before = loss_of(reference, 60) - loss_of(reference, 61)
        return 5000 * (winner - loser - before).item()

    sparse, dense = sparse_and_dense(model, logit)
    assert sparse == pytest.approx(dense, rel=0.2, abs=0.005)


@pytest.mark.parametrize("reference_is", ["without adapters", "a copy", "without DSV"])
@pytest.mark.filterwarnings("ignore:attention runs dense")
def test_a_dpo_loop_goes_sparse_and_its_logits_stay_near_dense_ones(reference_is, caplog):
    gc.collect()  # Earlier tests' models have seen the same clips without gradients.
    policy, reference, grid = make_model(), make_model(), (8, 8, 8)
    policy.add_adapter(LoraConfig(r=4, target_modules=["to_q", "to_k", "to_v"]))
    sparsity = dsv.Sparsity(dense_above=1)
    attention = dsv.enable_sparse_attention(policy, max_tokens=512, steps=30, sparsity=sparsity)
    if reference_is != "without DSV":
        reference = copy.deepcopy(policy) if reference_is == "a copy" else policy

    def logit(seed):
        margin = loss_of(policy, seed, grid) - loss_of(policy, seed + 1, grid)
        policy.disable_adapters()
        with torch.no_grad():
            before = loss_of(reference, seed, grid) - loss_of(reference, seed + 1, grid)
        policy.enable_adapters()
        return 2500 * (before - margin)

    optimizer = torch.optim.AdamW(policy.parameters(), 1e-5)
    reports = []
    for seed in range(200, 218, 2):
        sparse, dense = sparse_and_dense(policy, lambda seed=seed: logit(seed))
        attention.force_dense = False
        assert sparse.item() == pytest.approx(dense.item(), rel=0.2, abs=0.005)
        (-torch.nn.functional.logsigmoid(sparse)).backward()
        optimizer.step()
        optimizer.zero_grad()
        reports.append(attention.step())
    assert reports[-1].last_density < 1
    assert min(report.gradient_cosine or 1 for report in reports) > 0.97
    assert ("forward passes are now exact" in caplog.text) == (reference is not policy)


@pytest.mark.parametrize("reference_has_dsv", [True, False])
def test_a_dpo_loop_that_declares_its_pairs_keeps_sparse_forward_passes(reference_has_dsv, caplog):
    policy, grid = make_model(), (4, 8, 8)
    sparsity = dsv.Sparsity(dense_above=1, check_every_steps=1)
    attention = dsv.enable_sparse_attention(policy, max_tokens=256, steps=10, sparsity=sparsity)
    reference = policy if reference_has_dsv else make_model()
    for seed in range(4):
        with dsv.paired():
            loss = loss_of(policy, seed, grid)
            with torch.no_grad():
                before = loss_of(reference, seed, grid)
        (-torch.nn.functional.logsigmoid(2500 * (before - loss))).backward()
        report = attention.step()
    assert report.gradient_cosine
    assert ("forward passes are now exact" in caplog.text) != reference_has_dsv


def test_a_clip_is_recognised_after_a_cast_to_bf16():
    (noisy, timestep, _), _ = draw(0)
    marks = [dsv.attention.fingerprints(clip, timestep) for clip in (noisy, noisy.bfloat16())]
    assert marks[0] == marks[1]


def test_a_reference_that_never_steps_follows_its_policy_into_the_dense_finish(model):
    reference = copy.deepcopy(model)
    attention = dsv.get_sparse_attention(model)
    optimizer = torch.optim.SGD(model.parameters(), 0)
    for _ in range(21):
        optimizer.step()
        attention.step()
    assert attention.stage == "sparse"
    loss = loss_of(model, 60)
    with torch.no_grad():
        assert loss_of(reference, 60) == pytest.approx(loss.item(), rel=1e-7)
        assert loss_of(make_model(), 60) == pytest.approx(loss.item(), rel=1e-6)


def test_grpos_ratios_are_those_of_dense_attention(caplog):
    model = make_model()
    attention = dsv.enable_sparse_attention(model, max_tokens=TOKENS, steps=30)
    plain = make_model()

    def log_ratios(policy, seeds, end_step):
        """Rolls out some clips, and then updates the policy on each in turn."""
        with torch.no_grad():
            rollouts = [loss_of(policy, seed) for seed in seeds]
        ratios = []
        for seed, rollout in zip(seeds, rollouts, strict=True):
            loss = loss_of(policy, seed)
            ratios.append(float(rollout - loss.detach()))
            loss.backward()
            nudge(policy, 1e-5)
            end_step()
        return ratios

    for seeds in (range(3), range(3, 6), range(6, 9)):
        ratios = log_ratios(model, seeds, attention.step)
        assert ratios == pytest.approx(log_ratios(plain, seeds, lambda: None), abs=2e-6)
    assert attention.step().density < 0.5
    assert caplog.text.count("forward passes are now exact") == 1


@pytest.mark.parametrize("size", [1e-4, 1e-2])
@torch.no_grad()
def test_one_call_pairs_passes_whose_inputs_differ(model, size):
    (noisy, *others), _ = draw(70)
    moved = noisy + size * torch.randn(noisy.shape, generator=torch.Generator().manual_seed(1))

    def difference(context):
        with context():
            return model(moved, *others).sample - model(noisy, *others).sample

    paired, dense = sparse_and_dense(model, lambda: difference(dsv.paired))
    assert error(paired, dense) < 0.25
    if size > 1e-3:
        apart, _ = sparse_and_dense(model, lambda: difference(contextlib.nullcontext))
        assert error(apart, dense) > 2 * error(paired, dense)


@torch.no_grad()
def test_different_clips_are_not_paired(model, trained):
    loss_of(model, 80)
    after_another = loss_of(model, 81)
    dsv.get_sparse_attention(model).step()
    assert after_another == loss_of(copy.deepcopy(trained), 81)


@torch.no_grad()
def test_a_declared_noise_level_gives_the_same_output_without_reading_the_clip(model, monkeypatch):
    (noisy, timestep, text), _ = draw(50)
    levels, attend = [], Engine.forward

    def record_level(engine, call, *others):
        levels.append(call.noise_level.item())
        return attend(engine, call, *others)

    monkeypatch.setattr(Engine, "forward", record_level)
    with dsv.diffusers.at_noise_level(timestep.item() / 1000), monkeypatch.context() as inside:
        inside.delattr("dsv.diffusers.enable.fingerprints")
        declared = model(noisy, timestep, text).sample
    assert torch.equal(declared, model(noisy, timestep, text).sample)
    model(noisy, timestep / 2, text)
    assert levels == pytest.approx([timestep.item() / scale for scale in (1000, 1000, 2000)])


@torch.no_grad()
def test_one_declared_noise_level_serves_a_whole_batch(model):
    (noisy, timestep, text), _ = draw(50)
    batch = torch.cat([noisy, -noisy]), timestep.repeat(2), torch.cat([text] * 2)
    with dsv.diffusers.at_noise_level(timestep.item() / 1000):
        declared = model(*batch).sample
    assert torch.equal(declared, model(*batch).sample)
