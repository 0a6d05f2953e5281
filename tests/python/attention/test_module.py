"""dsv.SparseAttention, in a loop of one's own."""

import copy
import pickle
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load, save
from torch.autograd import forward_ad
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.nn.functional import scaled_dot_product_attention

from dsv.attention import SparseAttention, TokenSequence, from_token_order, to_token_order
from tests.python.attention.cases import (
    GRID,
    TOKENS,
    assert_same_state,
    make_attention,
    make_inputs,
    train,
)


def test_token_order_is_undone_with_its_gradient():
    tokens = torch.randn(2, TOKENS, requires_grad=True)
    ordered = to_token_order(tokens, 1, GRID)
    assert not ordered.equal(tokens)
    assert from_token_order(ordered, 1, GRID).equal(tokens)
    assert torch.autograd.grad(ordered, tokens, ordered.detach())[0].equal(tokens)


def test_it_is_dense_at_first_and_then_close_to_dense_within_the_budget():
    attention = make_attention(selector="full_rank", min_dense_steps=2)
    inputs = make_inputs(9)
    dense = scaled_dot_product_attention(*inputs)
    torch.testing.assert_close(attention(*inputs, GRID), dense)
    assert train(attention, [1]).stage == "dense"
    report = train(attention, [2])
    assert report.stage == "sparse"
    assert report.density <= 0.55
    (dense_head,) = (index for index, head in enumerate(report.heads[0]) if head.density == 1)

    sparse = attention(*inputs, GRID)
    torch.testing.assert_close(sparse[:, dense_head], dense[:, dense_head])
    assert 0 < (sparse - dense).norm() / dense.norm() < 0.05
    upstream = torch.randn_like(dense)
    gradients = [torch.autograd.grad(output, inputs, upstream) for output in (sparse, dense)]
    for ours, exact in zip(*gradients, strict=True):
        assert (ours - exact).norm() / exact.norm() < 0.2
    attention.force_dense = True
    torch.testing.assert_close(attention(*inputs, GRID), dense)


def test_evaluation_changes_nothing_even_if_it_comes_first():
    plain, evaluated = make_attention(), make_attention()
    for seed in range(3):
        with torch.inference_mode():
            evaluated.eval()(*make_inputs(7), GRID)
        train(evaluated.train(), [seed])
        train(plain, [seed])
    assert_same_state(evaluated, plain)


def test_a_saved_state_and_a_copy_go_on_as_the_original_does():
    original, resumed = make_attention(), make_attention()
    train(original, [1])
    resumed.load_state_dict(load(save(original.state_dict())))
    copies = copy.deepcopy(original), pickle.loads(pickle.dumps(original))
    for attention in (original, resumed, *copies):
        assert train(attention, [2, 3]).stage == "sparse"
        assert_same_state(attention, original)

    other = SparseAttention(heads=4, head_dim=24, max_tokens=TOKENS, steps=9)
    with pytest.raises(RuntimeError, match="this model's is"):
        other.load_state_dict(original.state_dict())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("inside_a_model", [False, True])
def test_a_distributed_checkpoint_resumes_it_exactly(inside_a_model, tmp_path):
    original, resumed = make_attention(), make_attention()
    train(original, range(3))
    if inside_a_model:
        # The wrapper puts a prefix before every name.
        old, new = (torch.compile(torch.nn.Sequential(module)) for module in (original, resumed))
        dcp.save(get_model_state_dict(old), checkpoint_id=tmp_path)
        dcp.load(state := get_model_state_dict(new), checkpoint_id=tmp_path)
        set_model_state_dict(new, state)
    else:
        dcp.save({"attention": original}, checkpoint_id=tmp_path)
        dcp.load({"attention": resumed}, checkpoint_id=tmp_path)
    assert train(resumed, [3, 4]) == train(original, [3, 4])
    torch.testing.assert_close(resumed.state_dict(), original.state_dict(), rtol=0, atol=0)


def test_a_state_saved_before_any_step_starts_afresh():
    fresh, used = make_attention(), make_attention()
    train(used, range(3))
    used.load_state_dict(fresh.state_dict())
    assert train(used, [1]) == train(fresh, [1])


def test_a_loop_that_trains_in_eval_mode_teaches_the_predictors():
    plain, forgetful = make_attention(), make_attention().eval()
    assert train(forgetful, range(2)).predictor_loss == train(plain, range(2)).predictor_loss > 0
    assert_same_state(forgetful, plain)


def test_it_never_goes_sparse_with_nothing_learnt():
    attention = make_attention().eval()
    for seed in range(4):
        with torch.no_grad():
            attention(*make_inputs(seed), GRID)
        with pytest.warns(UserWarning, match="nothing to learn from"):
            report = attention.step()
        assert report.stage == "dense"
        assert report.predictor_loss is None


def test_a_missing_step_is_noticed_but_accumulating_gradients_is_not():
    attention = make_attention(blocks=2)
    inputs = make_inputs(1, torch.float32)
    optimizer = torch.optim.SGD(inputs, lr=0)

    def run(steps, passes, end):
        for _ in range(steps):
            for _ in range(passes):
                sum(attention(*inputs, GRID, block).sum() for block in range(2)).backward()
            optimizer.step()
            end()

    with warnings.catch_warnings(action="error"):
        run(2, 4, attention.step)
    with pytest.warns(UserWarning, match=r"step\(\) has not been called in 3 optimiser steps"):
        run(4, 1, lambda: None)


def test_a_noise_level_may_be_a_number_a_list_or_a_tensor():
    modules = []
    for level in (torch.tensor([0.7, 0.7]), 0.7, [0.7, 0.7], torch.tensor(0.7)):
        modules.append(attention := make_attention())
        attention(*make_inputs(0), GRID, noise_level=level)
        attention.step()
        assert_same_state(attention, modules[0])


def test_scale_multiplies_the_logits():
    attention, inputs = make_attention(), make_inputs(0)
    outputs = (
        attention(*inputs, GRID, scale=0.05),
        scaled_dot_product_attention(*inputs, scale=0.05),
    )
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(out.sin().sum(), inputs) for out in outputs))


@pytest.mark.parametrize("in_token_order", [False, True])
def test_forward_mode_derivatives_are_refused(in_token_order):
    attention, inputs = make_attention(), tuple(rows.detach() for rows in make_inputs(0))

    def attend(*rows):
        return attention(*rows, GRID, in_token_order=in_token_order)

    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(attend, inputs, inputs)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        attend(*(forward_ad.make_dual(rows, rows) for rows in inputs))


def test_it_follows_autocast():
    attention = make_attention(max_dense_steps=0, dense_above=1)
    inputs = make_inputs(1, torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        output = attention(*inputs, GRID)
        assert attention.step().stage == "sparse"
    assert output.dtype == torch.bfloat16
    output.sum().backward()
    assert inputs[0].grad.isfinite().all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"density": 12}, "density is 12; it must be above 0 and at most 1"),
        ({"selector": "lowrank"}, "selector is 'lowrank'; allowed: low_rank, full_rank, window"),
        ({"group_size": 48}, "group_size is 48; allowed: 32, 64, 128, 256"),
        ({"ramp_steps": 1.5}, "ramp_steps is 1.5; it must be a whole number"),
    ],
)
def test_bad_settings_are_refused_at_once(settings, message):
    with pytest.raises(ValueError, match=message):
        make_attention(**settings)


def test_bad_calls_are_refused():
    attention = make_attention()
    query, key, value = make_inputs(1)
    with pytest.raises(ValueError, match=r"must be \[batch, heads, tokens, head_dim\]"):
        attention(query.transpose(1, 2), key, value, GRID)
    with pytest.raises(ValueError, match="must have the same dtype and device"):
        attention(query, key.float(), value, GRID)
    with pytest.raises(IndexError, match="block is 1"):
        attention(query, key, value, GRID, block=1)
    sequence, inputs = TokenSequence(GRID, after=3), make_inputs(1, after=3)
    with pytest.raises(ValueError, match=r"must be bool or integer \[batch, global tokens\]"):
        attention(*inputs, sequence, global_mask=torch.zeros(2, 3))
    with pytest.raises(ValueError, match=r"global_counts is \(1,\)"):
        attention(*inputs, sequence, global_counts=[2])
    with pytest.raises(ValueError, match="one for each of the 2 clips"):
        attention(*inputs, sequence, noise_level=torch.rand(3))
    for counts in ([3, 4], torch.tensor([-1, 2])):
        with pytest.raises(ValueError, match=r"global_counts is \[.*\]; each must be from 0 to 3"):
            attention(*inputs, sequence, global_counts=counts)
    for level in (700, -0.1, float("nan"), [0.5, 2], torch.tensor([700, 300])):
        with pytest.raises(ValueError, match=r"noise_level is .*; it must be from 0 \(clean\)"):
            attention(*inputs, sequence, noise_level=level)
    with pytest.raises(TypeError, match="must be a process group"):
        make_attention(context_group=2)
