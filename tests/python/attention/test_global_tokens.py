"""Global tokens against the definition in fp64, on the CPU and on a GPU's tuned kernels."""

import pytest
import torch

from dsv import SparseAttention, Sparsity, TokenSequence


def dense_attention(query, key, value, seen):
    scores = (query @ key.mT / query.shape[-1] ** 0.5).masked_fill(~seen, -torch.inf)
    return scores.softmax(-1) @ value


def keys_seen(attend, query, key):
    """Which keys each query sees, read from the output for values that are one-hot."""
    tokens, width = key.shape[2:]
    one_hot = torch.eye(tokens, -(-tokens // width) * width).to(key).expand(*key.shape[:2], -1, -1)
    with torch.no_grad():
        weights = [attend(query, key, value.contiguous()) for value in one_hot.split(width, 3)]
    return torch.cat(weights, 3)[..., :tokens] > 0


@pytest.mark.parametrize("density", [None, 0.4])
@pytest.mark.parametrize(("before", "after"), [(0, 77), (40, 0), (13, 150)])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_outputs_and_gradients_match_fp64(device, before, after, density):
    on_gpu = device == "cuda"
    grid, width, dtype = ((7, 18, 21), 128, torch.bfloat16) if on_gpu else ((3, 9, 11), 64, float)
    sequence = TokenSequence(grid, before, after)
    tokens, counts = sequence.video_tokens + before + after, [before + after, 21]
    # The tail's pseudo-keys have tests of their own; without them, attention is dense under a mask.
    sparsity = Sparsity(density=density, tail=False, dense_above=1, max_dense_steps=1, ramp_steps=0)
    attention = SparseAttention(
        heads=2, head_dim=width, max_tokens=sequence.video_tokens, steps=1000, sparsity=sparsity
    )
    torch.manual_seed(0)
    *inputs, upstream = torch.randn(4, 2, 2, tokens, width).to(device, dtype)

    def attend(*rows):
        return attention(*rows, sequence, global_counts=counts)

    attend(*inputs)
    if density:
        assert attention.step().density <= density
    seen = keys_seen(attend, *inputs[:2])
    is_global = torch.ones(tokens, dtype=torch.bool, device=device)
    is_global[before : tokens - after] = False
    is_padding = is_global & (is_global.cumsum(0) > torch.tensor(counts, device=device)[:, None])
    must_see = (is_global | is_global[:, None]) if density else torch.ones_like(seen)
    assert (seen == ~is_padding[:, None, None])[must_see.expand_as(seen)].all()
    if density:
        assert seen[:, :, ~is_global][..., ~is_global].double().mean() < density + 0.02

    ours = [rows.clone().requires_grad_() for rows in inputs]
    exact = [rows.double().clone().requires_grad_() for rows in inputs]
    outputs = attend(*ours), dense_attention(*exact, seen)
    for output in outputs:
        output.backward(upstream.to(output.dtype))
    for got, wanted in [outputs, *((a.grad, b.grad) for a, b in zip(ours, exact, strict=True))]:
        assert (got - wanted).norm() / wanted.norm() < (6e-3 if on_gpu else 1e-12)
