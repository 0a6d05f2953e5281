"""dsv.SparseAttention, and its use in diffusers' Wan transformer."""

import copy

import pytest
import torch
from safetensors.torch import load, save
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from dsv.attention import SparseAttention, Sparsity, from_token_order, to_token_order
from dsv.diffusers import enable_sparse_attention

GRID = (5, 9, 11)
TOKENS = 5 * 9 * 11


def make_attention(**settings):
    defaults = {"density": 0.55, "dense_above": 0.4, "group_size": 32, "max_dense_steps": 2}
    sparsity = Sparsity(**(defaults | {"ramp_steps": 0} | settings))
    return SparseAttention(heads=3, head_dim=24, max_tokens=TOKENS, steps=9, sparsity=sparsity)


def make_inputs(seed, dtype=torch.float64):
    """Row-major tokens. Head 0 is diffuse; the others attend to their neighbours in the video."""
    generator = torch.Generator().manual_seed(seed)
    query, key, value = torch.randn(3, 2, 3, TOKENS, 24, generator=generator, dtype=dtype)
    angles = torch.cartesian_prod(*map(torch.arange, GRID)) * 0.28
    place = torch.nn.functional.pad(torch.cat([angles.cos(), angles.sin()], 1), (0, 18))
    place = place * torch.tensor([0.0, 10, 13]).view(3, 1, 1)
    return [rows.requires_grad_() for rows in (0.2 * query + place, 0.2 * key + place, value)]


def train(attention, seeds, call=lambda attention, *arguments: attention(*arguments)):
    for seed in seeds:
        call(attention, *make_inputs(seed), GRID).square().sum().backward()
        report = attention.step()
    return report


def assert_same_state(first, second):
    assert first.state_dict()
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=1e-9, atol=1e-12)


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
    assert [head.density == 1 for head in report.heads[0]] == [True, False, False]

    sparse = attention(*inputs, GRID)
    torch.testing.assert_close(sparse[:, 0], dense[:, 0])
    assert 0 < (sparse - dense).norm() / dense.norm() < 0.05
    upstream = torch.randn_like(dense)
    gradients = [torch.autograd.grad(output, inputs, upstream) for output in (sparse, dense)]
    for ours, exact in zip(*gradients, strict=True):
        assert (ours - exact).norm() / exact.norm() < 0.2
    attention.force_dense = True
    torch.testing.assert_close(attention(*inputs, GRID), dense)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_teaches_the_predictors_nothing_twice(reentrant):
    plain, recomputed = make_attention(), make_attention()
    assert train(plain, range(3)).predictor_loss > 0
    train(recomputed, range(3), lambda *call: checkpoint(*call, use_reentrant=reentrant))
    assert_same_state(recomputed, plain)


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
    copied = copy.deepcopy(original)
    for attention in (original, resumed, copied):
        assert train(attention, [2, 3]).stage == "sparse"
        assert_same_state(attention, original)

    other = SparseAttention(heads=4, head_dim=24, max_tokens=TOKENS, steps=9)
    with pytest.raises(RuntimeError, match="this model's is"):
        other.load_state_dict(original.state_dict())


def test_it_follows_autocast_and_runs_in_a_compiled_model():
    attention = make_attention(max_dense_steps=0, dense_above=1)
    inputs = make_inputs(1, torch.float32)
    expected = attention(*inputs, GRID).sin()
    compiled = torch.compile(lambda *rows: attention(*rows, GRID).sin(), backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs), expected)
    with torch.autocast("cpu", torch.bfloat16):
        output = attention(*inputs, GRID)
        assert attention.step().stage == "sparse"
    assert output.dtype == torch.bfloat16
    output.sum().backward()
    assert inputs[0].grad.isfinite().all()


def _train_one_rank(rank, folder):
    torch.distributed.init_process_group(
        "gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2
    )
    attention = make_attention()
    train(attention, range(3), lambda attend, *call: attend(*(x[[rank]] for x in call[:3]), GRID))
    (folder / f"{rank}.safetensors").write_bytes(save(attention.state_dict()))


def test_ranks_pool_what_they_see(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # A forked child cannot use its parent's thread pool.
    try:
        torch.multiprocessing.start_processes(_train_one_rank, (tmp_path,), 2, start_method="fork")
    finally:
        torch.set_num_threads(threads)
    alone, rank = make_attention(), make_attention()
    train(alone, range(3))
    rank.load_state_dict(load((tmp_path / "1.safetensors").read_bytes()))
    assert_same_state(rank, alone)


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
    with pytest.raises(RuntimeError, match="before any forward"):
        attention.step()
    with pytest.raises(ValueError, match=r"must be \[batch, heads, tokens, head_dim\]"):
        attention(query.transpose(1, 2), key, value, GRID)
    with pytest.raises(ValueError, match="must be alike"):
        attention(query, key.float(), value, GRID)
    with pytest.raises(IndexError, match="block is 1"):
        attention(query, key, value, GRID, block=1)


@pytest.fixture
def wan():
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 8, "ffn_dim": 32, "num_layers": 2}
    return diffusers.WanTransformer3DModel(num_attention_heads=2, attention_head_dim=16, **sizes)


def wan_results(model, clips):
    """The outputs for clips of several sizes, and the gradients of one backward pass over all."""
    outputs = [
        model(video, timestep=time, encoder_hidden_states=text).sample
        for video, time, text in clips
    ]
    model.zero_grad()
    sum(output.square().mean() for output in outputs).backward()
    return outputs, {name: weight.grad for name, weight in model.named_parameters()}


@pytest.mark.parametrize("recompute", [False, True])
def test_wan_is_unchanged_until_it_goes_sparse(wan, recompute):
    clips = [
        (torch.randn(2, 4, 5, 18, 22), torch.tensor([300.0, 700.0]), torch.randn(2, 3, 8)),
        (torch.randn(1, 4, 3, 14, 12), 1000 * torch.rand(1, 3 * 7 * 6), torch.randn(1, 3, 8)),
    ]
    expected = wan_results(wan, clips)
    names = list(wan.state_dict())
    if recompute:
        wan.enable_gradient_checkpointing()
    sparsity = Sparsity(density=0.3, dense_above=1, max_dense_steps=1)
    attention = enable_sparse_attention(wan, max_tokens=TOKENS, steps=9, sparsity=sparsity)
    torch.testing.assert_close(wan_results(wan, clips), expected, rtol=1e-4, atol=1e-5)
    assert list(wan.state_dict()) == names

    assert attention.step().density == pytest.approx(0.3, abs=0.01)
    outputs, gradients = wan_results(wan, clips)
    assert 1e-4 < (outputs[0] - expected[0][0]).norm() / expected[0][0].norm() < 0.1
    assert gradients["blocks.0.attn1.to_k.weight"].norm() > 0


def test_other_models_and_a_second_call_are_refused(wan):
    with pytest.raises(TypeError, match="the model is a Linear"):
        enable_sparse_attention(torch.nn.Linear(1, 1), max_tokens=TOKENS, steps=9)
    enable_sparse_attention(wan, max_tokens=TOKENS, steps=9)
    with pytest.raises(ValueError, match="already enabled"):
        enable_sparse_attention(wan, max_tokens=TOKENS, steps=9)
