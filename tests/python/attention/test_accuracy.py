"""A loop checks its gradient against dense attention's, and its budgets follow."""

import copy
import functools
import random
import statistics

import numpy as np
import pytest
import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import dsv
from tests.python.attention import cases
from tests.python.attention.local_wan import TOKENS, loss_of, make_model, true_cosine
from tests.support.ranks import run_ranks

SMALL = (4, 8, 8)
# A poor selection, checked at every step.
POOR = dsv.Sparsity(
    density=0.125,
    selector="window",
    tail=False,
    group_size=32,
    dense_above=1,
    max_dense_steps=1,
    ramp_steps=0,
    check_every_steps=1,
)


def train(model, attention, seeds, grid, scale=1):
    optimizer = torch.optim.SGD(model.parameters(), 0.01 / scale)
    for seed in seeds:
        (scale * loss_of(model, seed, grid)).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield attention.step()


def test_with_no_key_named_a_loop_goes_sparse_and_holds_the_target():
    model = make_model()
    attention = dsv.enable_sparse_attention(model, max_tokens=TOKENS, steps=60)
    reports = list(train(model, attention, range(14), (8, 16, 16)))
    assert reports[0].density == 1
    assert reports[-1].density < 0.5
    checked = [report for report in reports if report.gradient_cosine is not None]
    assert len(checked) >= 2
    cosines = [true_cosine(model, attention, seed) for seed in range(100, 105)]
    assert checked[-1].target_cosine < statistics.fmean(cosines) < 1 - 1e-6


@pytest.mark.parametrize("scale", [1, 300])
def test_the_replayed_check_finds_the_true_cosine_whatever_the_losss_scale(scale):
    # With one block, self-attention's weights have a tenth of the squared gradient, and even a poor
    # selection leaves the cosine near 1.
    model = make_model(blocks=3)
    attention = dsv.enable_sparse_attention(model, max_tokens=256, steps=100, sparsity=POOR)
    list(train(model, attention, [0], SMALL, scale))
    (scale * loss_of(model, 1, SMALL)).backward()
    expected = true_cosine(model, attention, 1, SMALL)
    assert expected < 0.99
    assert attention.step().gradient_cosine == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("seeds", [[1], [1, 2, 3, 4]])
def test_the_replay_allows_for_other_passes_before_the_backward_pass(seeds):
    model = make_model(blocks=3)
    attention = dsv.enable_sparse_attention(model, max_tokens=256, steps=100, sparsity=POOR)
    list(train(model, attention, [0], SMALL))
    loss_of(model, 9, SMALL)  # This pass is never differentiated.
    sum(loss_of(model, seed, SMALL) for seed in seeds).backward()
    expected = true_cosine(model, attention, 1, SMALL)
    assert attention.step().gradient_cosine == pytest.approx(expected, abs=1e-4)


def weights_after_training(loop, every):
    """Trains with a closure, and returns the number of checks and the weights."""
    random.seed(0)
    np.random.seed(0)
    model, loss_weight = make_model(), torch.ones((), requires_grad=True)
    weights = [*model.parameters(), loss_weight]
    sparsity = dsv.Sparsity(**vars(POOR) | {"check_every_steps": every})
    attention = dsv.enable_sparse_attention(model, max_tokens=256, steps=100, sparsity=sparsity)
    optimizer = torch.optim.SGD(weights, 0.01)
    if loop == "bucket views":
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    if loop == "updates in hooks":
        for weight in weights:
            weight.register_hook(lambda _: (optimizer.step(), optimizer.zero_grad())[0])

    def loss():
        seed = random.randrange(99) + np.random.randint(99)
        return loss_weight * loss_of(model, seed, SMALL)

    cosines = []
    for _ in range(4):
        loss().backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=loop != "bucket views")
        cosines.append(attention.step(closure=loss, parameters=model.parameters()).gradient_cosine)
    return cosines[1:], [weight.detach() for weight in weights]


def assert_checks_change_no_update(loop):
    (cosines, checked), (_, unchecked) = (weights_after_training(loop, every) for every in (1, 0))
    assert min(cosines) > 0.9
    torch.testing.assert_close(checked, unchecked, rtol=0, atol=0)


@pytest.mark.parametrize("loop", ["plain", "updates in hooks"])
def test_a_closure_may_draw_random_numbers_and_train_other_tensors(loop):
    assert_checks_change_no_update(loop)


def test_a_check_changes_no_update_and_no_random_number():
    def run(every):
        model = make_model()
        sparsity = dsv.Sparsity(**vars(POOR) | {"check_every_steps": every})
        attention = dsv.enable_sparse_attention(model, max_tokens=256, steps=100, sparsity=sparsity)
        checks = 0
        for seed in range(3):
            # Gradients that are still being accumulated must survive too.
            loss_of(model, seed, SMALL).backward()
            checks += attention.step().gradient_cosine is not None
        return checks, [weight.grad for weight in model.parameters()], torch.rand(1)

    (checks, *with_checks), (none, *without) = run(1), run(0)
    assert (checks, none) == (2, 0)
    torch.testing.assert_close(with_checks, without, rtol=0, atol=0)


def test_no_check_is_made_where_a_backward_pass_would_update_the_weights():
    model = make_model()
    next(model.parameters()).register_post_accumulate_grad_hook(lambda _: None)
    attention = dsv.enable_sparse_attention(model, max_tokens=256, steps=100, sparsity=POOR)
    assert not any(report.gradient_cosine for report in train(model, attention, range(3), SMALL))
    with pytest.raises(ValueError, match="only writes `grad`"):
        dsv.trial(attention, model, functools.partial(loss_of, model, grid=SMALL))


def cosine_on_ranks(wrapper):
    model = make_model()
    group = distributed.group.WORLD if wrapper else None
    attention = dsv.enable_sparse_attention(
        model, max_tokens=256, steps=100, sparsity=POOR, context_group=group
    )
    model.enable_gradient_checkpointing()
    if wrapper == "fsdp":
        for module in (*model.blocks, model):
            fully_shard(module)
    elif wrapper == "ddp":
        model = DistributedDataParallel(model)
    return [report.gradient_cosine for report in train(model, attention, range(3), SMALL)][1:]


def cosines_under_both_wrappers():
    assert_checks_change_no_update("bucket views")
    return [cosine_on_ranks(wrapper) for wrapper in ("fsdp", "ddp")]


def test_ranks_find_the_cosine_that_one_does():
    expected = cosine_on_ranks(None)
    for of_rank in run_ranks(2, cosines_under_both_wrappers):
        assert of_rank == [pytest.approx(expected, abs=1e-4)] * 2


def test_the_bare_module_is_cautious_until_it_is_given_a_closure():
    def density(checks):
        attention = cases.make_attention(density=None, dense_above=1, max_dense_steps=6)
        weight = torch.ones(24, dtype=torch.float64, requires_grad=True)

        def loss(seed):
            query, key, value = cases.make_inputs(seed)
            return (attention(query, key, value * weight, cases.GRID) - 1).square().mean()

        for seed in range(7):
            loss(seed).backward()
            given = {"closure": functools.partial(loss, seed), "parameters": [weight]}
            report = attention.step(**given) if checks else attention.step()
        return report.density, report.error

    (cautious, error), (checked, _) = density(checks=False), density(checks=True)
    assert error < 0.04
    assert checked < cautious


def test_a_closure_that_cannot_be_used_is_refused():
    attention = cases.make_attention(check_every_steps=1)
    cases.train(attention, range(2))
    with pytest.raises(TypeError, match="together"):
        attention.step(closure=lambda: torch.zeros(()))
    attention(*cases.make_inputs(3), cases.GRID).sum().backward()
    with pytest.raises(TypeError, match="not been detached"):
        attention.step(closure=lambda: torch.zeros(()), parameters=cases.make_inputs(0))
    batches = map(cases.make_inputs, range(2))
    with pytest.raises(ValueError, match="different inputs"):
        attention.step(
            closure=lambda: attention(*next(batches), cases.GRID).sum(),
            parameters=cases.make_inputs(0),
        )


def test_a_copy_of_a_model_checks_its_own_weights():
    model = make_model()
    dsv.enable_sparse_attention(model, max_tokens=256, steps=100, sparsity=POOR)
    twin = copy.deepcopy(model)
    reports = list(train(twin, dsv.get_sparse_attention(twin), range(2), SMALL))
    assert reports[-1].gradient_cosine is not None
    assert all(weight.grad is None for weight in model.parameters())


def test_a_trial_measures_three_targets_and_changes_nothing():
    model = make_model()
    sparsity = dsv.Sparsity(dense_above=1)
    attention = dsv.enable_sparse_attention(model, max_tokens=512, steps=500, sparsity=sparsity)
    before = copy.deepcopy((model.state_dict(), attention.state_dict()))
    loss_weight = torch.ones((), requires_grad=True)
    report = dsv.trial(attention, model, lambda i: loss_weight * loss_of(model, i, (8, 8, 8)))
    assert all(weight.grad is None for weight in (loss_weight, *model.parameters()))
    torch.testing.assert_close((model.state_dict(), attention.state_dict()), before, rtol=0, atol=0)
    default, strict, loose = report.settings
    assert loose.density <= report.density <= strict.density < 1
    assert loose.density < strict.density
    assert 0.97 < report.gradient_cosine < 1
    assert default.speedup == report.dense_step_seconds / default.step_seconds
    assert "cosine 0.99" in str(report)
