"""The parts of the library that take another path on a GPU."""

import pytest
import torch
from torch import distributed
from torch.nn.functional import scaled_dot_product_attention

from dsv import SparseAttention, Sparsity, padded_attention
from dsv.attention import engine
from tests.python.attention.cases import ForeignCheckpoint

pytestmark = pytest.mark.gpu
GRID = (8, 16, 16)


def make_attention():
    sparsity = Sparsity(density=0.25, dense_above=1, max_dense_steps=1, ramp_steps=0)
    return SparseAttention(heads=2, head_dim=128, max_tokens=2048, steps=1000, sparsity=sparsity)


def make_inputs():
    rows = torch.randn(3, 1, 2, 2048, 128, generator=torch.Generator().manual_seed(0))
    return [each.to("cuda", torch.bfloat16).requires_grad_() for each in rows]


def error(ours, exact):
    return (ours.float() - exact.float()).norm() / exact.float().norm()


@pytest.mark.filterwarnings("ignore:sparse attention is being computed a second time")
@pytest.mark.parametrize("way", ["offloaded", "foreign"])
def test_the_device_s_backward_thread_repeats_the_forward_pass(way):
    attention, inputs = make_attention(), make_inputs()
    attention(*inputs, GRID)
    assert attention.step().density <= 0.25
    upstream = torch.randn_like(inputs[0])
    dense = torch.autograd.grad(scaled_dot_product_attention(*inputs), inputs, upstream)
    sparse = torch.autograd.grad(attention(*inputs, GRID), inputs, upstream)
    attention.force_dense = True
    if way == "foreign":
        output = ForeignCheckpoint.apply(lambda *rows: attention(*rows, GRID), *inputs)
    else:
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            output = attention(*inputs, GRID)
    attention.force_dense = False
    output.backward(upstream)
    assert error(inputs[0].grad, dense[0]) < 0.01 < 0.1 < error(sparse[0], dense[0])


def test_padded_float32_inputs_are_computed_in_bf16():
    rows = torch.randn(3, 1, 2100, 2, 128, device="cuda")
    output = padded_attention(make_attention().for_block(0), *rows, [GRID], k_lens=[2048])
    exact = scaled_dot_product_attention(*rows[:, :, :2048].transpose(2, 3)).transpose(1, 2)
    assert 1e-4 < error(output[:, :2048], exact) < 0.01


def test_what_a_step_saw_is_pooled_over_nccl():
    distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        for kind in (None, (torch.device("cuda", 0), torch.bfloat16)):
            facts = engine._StepFacts(kind, optimizer_stepped=True, has_own_timings=False)
            assert engine._of_any_rank(facts, distributed.group.WORLD, None) == facts
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize("ours_first", [False, True])
def test_dense_heads_and_pytorchs_own_attention_do_not_spoil_each_others_gradients(ours_first):
    tokens = 2048 + 128 * ours_first
    inputs = [
        torch.randn(1, 4, tokens, 64, device="cuda").bfloat16().requires_grad_() for _ in "qkv"
    ]
    # The gradient lies token by token, unlike the inputs.
    upstream = torch.randn(1, tokens, 4, 64, device="cuda").transpose(1, 2)
    attention = SparseAttention(heads=4, head_dim=64, max_tokens=tokens, steps=100)
    plain = scaled_dot_product_attention
    calls = [plain, lambda *rows: attention(*rows, (1, 1, tokens), in_token_order=True)]
    expected = torch.autograd.grad(plain(*(rows.float() for rows in inputs)), inputs, upstream)
    for call in reversed(calls) if ours_first else calls:
        found = torch.autograd.grad(call(*inputs), inputs, upstream.bfloat16())
        for ours, theirs in zip(found, expected, strict=True):
            assert (ours - theirs).norm() < 0.01 * theirs.norm()


def test_a_replayed_check_finds_the_loss_from_the_devices_thread():
    from dsv import enable_sparse_attention
    from tests.python.attention.local_wan import draw, make_model

    model = make_model().cuda()
    poor = {
        "density": 0.125,
        "group_size": 32,
        "selector": "window",
        "tail": False,
        "dense_above": 1,
    }
    sparsity = Sparsity(**poor, max_dense_steps=1, ramp_steps=0)
    attention = enable_sparse_attention(model, max_tokens=256, steps=100, sparsity=sparsity)
    inputs, flow = draw(1, (4, 8, 8))

    def loss():
        with torch.autocast("cuda", torch.bfloat16):
            prediction = model(*(tensor.cuda() for tensor in inputs)).sample
        return 30 * (prediction - flow.cuda()).square().mean()

    loss().backward()
    attention.step()
    gradients = []
    for attention.force_dense in (True, False):
        model.zero_grad()
        loss().backward()
        gradients.append(torch.cat([weight.grad.flatten() for weight in model.parameters()]))
    expected = torch.cosine_similarity(*gradients, 0).item()
    assert expected < 0.995
    assert attention.step().gradient_cosine == pytest.approx(expected, abs=1e-3)
